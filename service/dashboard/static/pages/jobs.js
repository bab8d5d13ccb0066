// The list of jobs.
import { address, may, useData } from "../api.js";
import { count, fields, short, speedup, titleOf } from "../format.js";
import { Badge, Choice, Code, Empty, Heading, Labels, Pager, Pending, Problem, Table, Time, Timing, When } from "../parts.js";
import { server, withToken } from "../usage.js";
import { html, useEffect, useQuery, useState, useTitle } from "../view.js";

const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];

export const isLive = (job) => job.state === "queued" || job.state === "running";

export const NewJobLink = () => may("user") && html`<a class="button primary" href="/new" aria-keyshortcuts="n">New job</a>`;

export function Search({ value, label, search }) {
  const [typed, setTyped] = useState(value ?? "");
  useEffect(() => {
    const timer = setTimeout(() => typed !== (value ?? "") && search(typed), 200);
    return () => clearTimeout(timer);
  }, [typed]);
  return html`
    <input type="search" class="search" aria-label="Search" aria-keyshortcuts="/" placeholder=${label} maxlength="200"
      value=${typed} onInput=${(event) => setTyped(event.target.value)} />`;
}

export const Cursors = ({ cursor, next, go }) => html`
  <${Pager} labels=${["Newest", "Older"]} back=${cursor && (() => go(""))} forward=${next && (() => go(next))} />`;

export function Progress({ job }) {
  const total = job.budget.trials * Math.max(job.results.length, 1);
  const spent = job.budget.seconds && job.started_at ? (Date.now() - new Date(job.started_at)) / 1000 / job.budget.seconds : 0;
  const share = Math.min(Math.max(total ? job.trials_done / total : 0, spent), 1);
  return html`
    <span class="nowrap">${count(job.trials_done)}${total > 0 && html`<span class="muted"> / ${count(total)}</span>`}</span>
    ${isLive(job) && html`<progress value=${share} aria-label="Share of the budget spent"></progress>`}`;
}

export function JobTable({ jobs }) {
  const lines = (job, show) => (job.results.length ? job.results.map((result) => html`<div>${show(result)}</div>`) : "–");
  const rows = jobs.map((job) => ({
    key: job.id,
    cells: [
      html`<a class="strong" href="/jobs/${job.id}">${titleOf(job)} <span class="id">${short(job.id)}</span></a>
        <div class="muted small">${fields(job.operator)}</div>
        <${Labels} labels=${job.labels} />`,
      html`<${Badge} state=${job.state} />${job.waiting_for && html`<div class="muted small">waiting for ${job.waiting_for}</div>`}`,
      html`<${Progress} job=${job} />`,
      lines(job, (result) => html`<b>${speedup(result.speedup)}</b><${Timing} timing=${result.timing} />
        ${!result.confirmed && html`<div class="muted small">unconfirmed</div>`}`),
      lines(job, (result) => html`<${Time} seconds=${result.best_seconds} timing=${result.timing} />`),
      job.results.length ? lines(job, (result) => result.device_class) : job.devices.join(", ") || "–",
      html`<${When} at=${job.created_at} />`,
    ],
  }));
  return html`<${Table} label="Jobs" columns=${["Job", "State", "Trials", ">Speed-up", "~>Best time", "~Device", "~Submitted"]} rows=${rows} />`;
}

export function Jobs() {
  useTitle("Jobs");
  const [query, change] = useQuery();
  const { q, state, cursor } = query;
  const { data, error } = useData(address("/v1/dashboard/jobs", { q, state, cursor, limit: 25 }), {
    every: (page) => (page.items.some(isLive) ? 1000 : 4000),
  });
  const nothing = q || state || cursor
    ? html`<${Empty} title="No job matches"><p>Try fewer words, or <a href="/">show all jobs</a>.</p><//>`
    : html`
      <${Empty} title="No jobs yet">
        <p>A job searches for the fastest kernel for your operator and your lengths. <a href="/new">Start one here</a>, or from a terminal${withToken()}:</p>
        <${Code} label="the command" text="ragtune tune workload.json --lengths lengths.csv ${server}" />
      <//>`;
  return html`
    <${Heading} title="Jobs" detail="Speed-ups are over the default schedule."><${NewJobLink} /><//>
    <div class="filters">
      <${Search} value=${q} label="Search by operator, model, device, label, id or hash" search=${(q) => change({ q, cursor: "" })} />
      <${Choice} label="State" value=${state} choose=${(state) => change({ state, cursor: "" })}
        options=${[["", "all"], ...STATES.map((name) => [name, name])]} />
    </div>
    ${!data ? html`<${Pending} error=${error} />` : html`
      <${Problem} error=${error} />
      <div class="card flush">${data.items.length ? html`<${JobTable} jobs=${data.items} />` : nothing}</div>
      <${Cursors} cursor=${cursor} next=${data.next} go=${(cursor) => change({ cursor })} />`}`;
}

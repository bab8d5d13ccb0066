// A job: is it faster, why, and what is it waiting for?
import { address, download, post, session, useData } from "../api.js";
import { count, duration, fields, marked, percent, plural, quoted, sentence, short, speedup, words } from "../format.js";
import { Gains, Rewrites } from "../gains.js";
import { Action, Badge, Bars, Card, Choice, Empty, Heading, Knobs, Labels, Pending, Problem, Stale, Stat, Time, Timing, When } from "../parts.js";
import { Usage } from "../usage.js";
import { html, useQuery, useTitle, useWholeId } from "../view.js";
import { BestSoFar, Importance, Predictions } from "./job-charts.js";
import { Calibration, Graph, kernelName, TimeByKernel } from "./job-model.js";
import { Quality } from "./job-quality.js";
import { Trials } from "./job-trials.js";
import { isLive, Progress } from "./jobs.js";

const STRATEGIES = { model: "cost-model search", random: "random search" };
const PHASES = {
  search: "Proposing schedules, and training the cost model",
  build: "Generating and compiling code",
  prepare: "Making inputs and the reference result",
  load: "Loading libraries",
  plan: "Choosing each layer's precision",
  check: "Comparing results with the reference",
  wait: "Waiting for free cores",
  time: "Timing",
  baselines: "Timing the winner beside its baselines, and measuring the peak",
};

export function Job({ id }) {
  const [query, change] = useQuery();
  const { data: job, error, reload } = useData(`/v1/jobs/${id}`, { every: (job) => isLive(job) && 1000 });
  const version = job && `${job.state} ${job.trials_done} ${job.frontier.length} ${job.results.map((result) => result.best_seconds)}`;
  const found = useData(job && address(`/v1/dashboard/jobs/${id}`, { device: query.device, kernel: query.kernel, calls: query.calls }), { version });
  useTitle(job && `${found.data?.model?.name ?? words(job.operator.kind)} ${short(job.id)}`);
  useWholeId(job?.id);
  if (!job) return html`<${Pending} error=${error} />`;
  const { task, model } = found.data ?? {};
  const kernel = task && model?.kernels[task.kernel];
  const choose = (kernel) => change({ kernel: String(kernel), page: "", knob: "" });
  const shownClass = found.data?.device_class ?? query.device ?? job.results[0]?.device_class;
  const result = job.results.find((result) => result.device_class === shownClass);
  const schedule = (model ? kernel : result)?.schedule;
  const usage = task?.call && html`<${Usage} kind=${job.operator.kind} call=${task.call} fetch=${(file) => fetching(job, file)} />`;
  const hasSearched = task && (isLive(job) || task.timed > 0 || task.failures.length > 0);
  const threads = plural(job.threads, "thread");
  const detail = html`${[fields(job.operator), threads, STRATEGIES[job.strategy]].filter(Boolean).join(" · ")} · submitted <${When} at=${job.created_at} />`;
  return html`
    <${Heading} title=${model?.name ?? words(job.operator.kind)} badge=${html`<${Badge} state=${job.state} />`} detail=${detail}
      trail=${html`<a href="/">Jobs</a> / <a href="/jobs/${job.id}" title=${job.id}>${short(job.id)}</a>`}>
      <a class="button" href="/workloads/${job.workload_hash}">Workload</a>
      ${job.trials_done > 0 && html`
        <${Action} label="Export CSV" act=${() => download(address("/v1/history", { job: id, format: "csv" }), `trials-${short(id)}.csv`)} />`}
      ${job.results.length > 0 && html`
        <${Action} label="Download bundle" kind="primary" act=${() => download(`/v1/jobs/${id}/bundle`, `${job.operator.kind}.ragtune`)} />`}
      ${isLive(job) && html`
        <${Action} label="Cancel job" role="user" kind="danger" ask="Cancel this job?" act=${() => post(`/v1/jobs/${id}/cancel`).then(reload)}>
          <p>It stops at once. Its trials and its best schedule so far are kept.</p>
        <//>`}
    <//>
    <${Labels} labels=${job.labels} />
    <${Problem} error=${error ?? found.error} />
    <${Problem} error=${job.error && { message: job.error }} />
    ${job.note && html`<p class="notice warn">Note: ${job.note}.</p>`}
    ${task?.stale && result && html`<${Stale} />`}
    ${isLive(job) && html`<${Activity} job=${job} task=${model ?? task} />`}
    ${found.data?.device_classes.length > 1 && html`
      <div class="filters">
        <${Choice} label="Device class" value=${found.data.device_class} choose=${(device) => change({ device, page: "" })}
          options=${found.data.device_classes.map((name) => [name, name])} />
      </div>`}
    ${result && html`<${Gains} found=${result} seconds=${result.best_seconds} />`}
    <${Figures} job=${job} task=${!model && task} result=${result} />
    <${Quality} job=${job} live=${isLive(job)} />
    ${!found.data && !found.error && html`<${Pending} />`}
    ${task && html`
      <div class="grid">
        ${model && html`
          <${TimeByKernel} model=${model} chosen=${kernel} choose=${choose} />
          <${Graph} model=${model} chosen=${kernel} choose=${choose} query=${query} change=${change} />
          ${model.calibration.length > 0 && html`<${Calibration} layers=${model.calibration} />`}
          ${usage}
          <h2 class="wide part">The search for kernel ${kernelName(kernel)}</h2>`}
        ${task.lost_final && html`<${LostFinal} ...${task.lost_final} base=${task.default_schedule} />`}
        <${BestSoFar} task=${task} live=${isLive(job)} query=${query} change=${change} />
        ${schedule && task.best_trial_id && html`<${Winner} task=${task} schedule=${schedule} />`}
        ${hasSearched && html`
          <${Importance} task=${task} query=${query} change=${change} />
          <${Predictions} task=${task} strategy=${job.strategy} />`}
        <${Phases} phases=${task.phases} />
        <${Failures} task=${task} />
        ${!model && usage}
        ${hasSearched && html`<${Trials} job=${job} task=${task} version=${version} query=${query} change=${change} />`}
      </div>`}`;
}

function fetching(job, file) {
  const header = session.open ? "" : ' -H "Authorization: Bearer $RAGTUNE_TOKEN"';
  return `curl --fail${header} -o ${file} ${quoted(`${location.origin}/v1/jobs/${job.id}/bundle`)}`;
}

function LostFinal({ leader, final, winner, base }) {
  const ratio = (trial) => marked(speedup(1 / trial.relative), trial.timing);
  const isDefault = Object.entries(winner.schedule).every(([name, value]) => base?.[name] === value);
  const fate = !final ? "" : final.relative ? `, where it ran at ${ratio(final)}` : `, where it failed (${words(final.status)})`;
  return html`
    <p class="notice warn wide">Trial ${leader.number} led the search at ${ratio(leader)}, but lost the final round on held-out batches${fate}.
      ${" "}The result is ${isDefault ? "the default schedule" : `another schedule, at ${ratio(winner)}`}.
      ${final?.relative < winner.relative && " A gain within 1% or the noise does not replace what is served."}</p>`;
}

function Activity({ job, task }) {
  if (job.waiting_for) {
    return html`<p class="notice warn" role="status">Waiting for ${job.waiting_for}. <a href="/devices">See the devices</a>.</p>`;
  }
  if (job.operator.quality && !job.layers.length) return html`<p class="notice live" role="status">Choosing each layer's precision…</p>`;
  const doing = { searching: "Building, checking and timing schedules", finishing: "Timing the finalists on batches that the search never saw" };
  return html`<p class="notice live" role="status">${doing[task?.state] ?? "Building and checking the default schedule"}…</p>`;
}

function Figures({ job, task, result }) {
  const failed = task && task.failures.reduce((sum, failure) => sum + failure.count, 0);
  const elapsed = job.started_at && (new Date(job.finished_at ?? Date.now()) - new Date(job.started_at)) / 1000;
  const certainty = result?.confirmed ? "confirmed on held-out batches" : "unconfirmed: no final round has timed it";
  return html`
    <dl class="stats">
      <${Stat} label="Speed-up over default" note=${result ? certainty : isLive(job) ? "nothing is timed yet" : "nothing was timed"}>
        <span class=${result?.speedup > 1.005 ? "gain" : ""}>${speedup(result?.speedup)}</span><${Timing} timing=${result?.timing} />
      <//>
      <${Stat} label="Best" note=${result && `a batch, on ${result.device}`}><${Time} seconds=${result?.best_seconds} timing=${result?.timing} /><//>
      <${Stat} label="Default" note=${result && (isLive(job) ? "a batch, as first timed" : "a batch, timed in turns with it")}><${Time} seconds=${result?.default_seconds} timing=${result?.timing} /><//>
      <${Stat} label="Trials" note=${task && (failed ? `${count(failed)} failed` : "none failed")}><${Progress} job=${job} /><//>
      <${Stat} label="Elapsed" note=${job.budget.seconds && `of ${duration(job.budget.seconds)}`}>${duration(elapsed)}<//>
    </dl>`;
}

function Winner({ task, schedule }) {
  const compare = address(`/workloads/${task.workload_hash}`, { a: "default", b: task.best_trial_id });
  return html`
    <${Card} wide title="What the best schedule changes" hint="Its knobs that differ from the default's on ${task.device_class}, and any rewrites that it applies."
      tools=${html`<a class="button" href="${compare}#compare">Compare loop nests</a>`}>
      <${Knobs} schedule=${schedule} base=${task.default_schedule} />
      <${Rewrites} lines=${task.rewrites} />
    <//>`;
}

function Phases({ phases }) {
  const total = Object.values(phases).reduce((sum, seconds) => sum + seconds, 0);
  const bars = Object.entries(phases)
    .sort((a, b) => b[1] - a[1])
    .map(([name, size]) => ({ name, size, help: PHASES[name], text: `${duration(size)} · ${percent(size / total)}` }));
  return html`
    <${Card} title="Time by phase" hint="Summed over processes, some of which run at once.">
      ${total ? html`<${Bars} bars=${bars} />` : html`<${Empty} title="No time spent yet" />`}
    <//>`;
}

function Failures({ task }) {
  const reason = ({ status, count: total, latest }) => html`
    <details key=${status}>
      <summary><${Badge} state=${status} /> ${plural(total, "trial")}</summary>
      ${latest.map((trial) => html`
        <div class="failure" key=${trial.id}>
          <p class="small"><b>${trial.number ? `Trial ${trial.number}` : sentence(trial.role)}</b> on ${trial.device ?? "no board"}</p>
          <${Knobs} schedule=${trial.schedule} base=${task.default_schedule} />
          <pre tabindex="0">${trial.detail}</pre>
        </div>`)}
      ${total > latest.length && html`<p class="muted small">These are the latest. Choose “failed” under Trials for the rest.</p>`}
    </details>`;
  return html`
    <${Card} title="Failures" hint="By reason. Open one for its logs.">
      ${task.failures.length ? task.failures.map(reason) : html`
        <${Empty} title="No failures"><p>A schedule fails if it does not build, crashes, hangs or gives a wrong result.</p><//>`}
    <//>`;
}

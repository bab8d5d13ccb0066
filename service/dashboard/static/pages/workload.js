// A workload: its lengths, what is served for it, and how that came about.
import { address, download, post, useData } from "../api.js";
import { axis, chart, guide, Histogram, line, Plot, range, speedupAxis } from "../charts.js";
import { clock, count, duration, fields, marked, percent, placeOf, plural, quoted, short, speedup, titleOf } from "../format.js";
import { Gains, Rewrites } from "../gains.js";
import { Action, Badge, Card, Choice, Code, Empty, Heading, Note, Pending, Problem, Stale, Stat, Table, Time, When } from "../parts.js";
import { server, Usage } from "../usage.js";
import { html, useQuery, useState, useTitle, useWholeId } from "../view.js";
import { Compare } from "./compare.js";
import { isLive, JobTable } from "./jobs.js";

const CHANGES = {
  final: "won a job",
  partial: "led a cancelled job",
  promote: "promoted",
  pin: "pinned",
  unpin: "unpinned",
  rollback: "rolled back",
  import: "imported",
};

export function Workload({ id }) {
  const [query, change] = useQuery();
  const [whole, setWhole] = useState();
  const jobs = useData(whole && address("/v1/jobs", { workload_hash: whole, limit: 10 }), { every: (page) => (page.items.some(isLive) ? 1000 : 5000) });
  const record = useData(`/v1/workloads/${id}/bests?limit=50`, { every: () => 2000 });
  const version = [jobs.data?.items.map((job) => job.state), record.data?.items.map((row) => `${row.id} ${row.withdrawn}`)].join();
  const { data: workload, error, reload } = useData(record.data && `/v1/dashboard/workloads/${id}`, { version });
  useTitle(workload && `${titleOf(workload)} ${short(workload.hash)}`);
  useWholeId(workload?.hash);
  if (workload && !whole) setWhole(workload.hash);
  if (!workload) return html`<${Pending} error=${error ?? record.error ?? jobs.error} />`;
  const { operator, lengths, hash, changes } = workload;
  /** `place` has a device class and threads. The change is refused unless what this page shows is still served there. */
  const operate = (verb, place, more) => (form) => {
    const shown = workload.served.find((best) => placeOf(best) === placeOf(place));
    const where = { device: place.device_class, threads: place.threads, expected_change: shown?.id ?? 0 };
    return post(`/v1/workloads/${hash}/${verb}`, { ...where, ...more, note: form.note || null, ...(form.pin && { pin: true }) }).then(reload);
  };
  const exported = (format) => () => download(address("/v1/history", { workload_hash: hash, format }), `${operator.kind}-${short(hash)}.${format}`);
  const isLong = Object.values(operator).some((value) => typeof value === "object");
  return html`
    <${Heading} title=${titleOf(workload)} detail=${fields(operator)} trail=${html`<a href="/workloads">Workloads</a> / <a href="/workloads/${hash}" title=${hash}>${short(hash)}</a>`}>
      <${Action} label="Export CSV" act=${exported("csv")} />
      <${Action} label="Export history" act=${exported("jsonl")} />
    <//>
    <${Problem} error=${error ?? record.error} />
    <${Figures} lengths=${lengths} />
    <div class="grid">
      <${Served} workload=${workload} operate=${operate} />
      ${workload.served.map((best) => html`<${Gained} key=${placeOf(best)} best=${best} />`)}
      ${lengths.arguments.map((one) => html`
        <${Card} title=${lengths.arguments.length > 1 ? `Lengths by ${one.name}` : "Lengths"}
          hint=${one.count ? `A sample of ${count(one.count)}.` : "From a parametric distribution."}><${Histogram} lengths=${one} /><//>`)}
      <${OverTime} changes=${changes} byTime=${query.y === "time"} choose=${(y) => change({ y })} />
      ${isLong && html`<${Card} wide title="Operator"><${Code} label="the operator" text=${spelled(operator)} /><//>`}
      ${workload.choices.length > 0 && html`<${Compare} workload=${workload} query=${query} change=${change} operate=${operate} />`}
      ${workload.call && html`<${Usage} kind=${operator.kind} call=${workload.call} fetch=${fetching(workload)} />`}
      ${changes.length > 0 && html`<${Record} changes=${changes} />`}
      ${jobs.data?.items.length > 0 && html`
        <${Card} wide title="Jobs" tools=${html`<a class="button" href=${address("/", { q: hash })}>All its jobs</a>`}><${JobTable} jobs=${jobs.data.items.map((job) => ({ ...job, model_name: workload.model_name }))} /><//>`}
    </div>`;
}

/** JSON with a line for each field, and for each statement. */
function spelled(operator) {
  const text = (name, value) => (name === "compute" ? `[\n   ${value.map((line) => JSON.stringify(line)).join(",\n   ")}]` : JSON.stringify(value));
  return `{${Object.entries(operator).map(([name, value]) => `"${name}": ${text(name, value)}`).join(",\n ")}}`;
}

function Figures({ lengths }) {
  const [first] = lengths.arguments;
  const sizes = Object.keys(lengths.batch_sizes);
  return html`
    <dl class="stats">
      <${Stat} label="Padding would waste" note="of the rows of a padded batch">${percent(lengths.padding_waste)}<//>
      <${Stat} label="Median length" note="mean ${first.mean.toFixed(1)}">${count(first.median)}<//>
      <${Stat} label="Range" note="95% are up to ${count(first.p95)}">${count(first.min)} – ${count(first.max)}<//>
      <${Stat} label="Batch size" note=${sizes.length > 1 && plural(sizes.length, "size")}>${sizes.length > 3 ? `${sizes[0]} – ${sizes.at(-1)}` : sizes.join(", ")}<//>
    </dl>`;
}

function Served({ workload, operate }) {
  const pinToo = html`<label class="check"><input type="checkbox" name="pin" />Pin it too, so that no job undoes this</label>`;
  const row = (best) => {
    const place = { device: best.device_class, threads: best.threads };
    const verb = (name, label, ask, text, more) => html`
      <${Action} key=${name} label=${label} role="user" ask=${ask} act=${operate(name, best)}>
        <p>Served now: <b>${speedup(best.speedup)}</b> on ${placeOf(best)}, from job ${short(best.job_id)}.</p>
        <p>${text}</p>${more}<${Note} /><//>`;
    const save = () => download(address(`/v1/workloads/${workload.hash}/bundle`, place), `${workload.operator.kind}.ragtune`);
    return {
      key: placeOf(best),
      cells: [
        html`<span class="strong">${placeOf(best)}</span> ${best.pinned && html`<${Badge} state="pinned" />`} ${best.stale && html`<${Badge} state="stale" />`}
          <div class="muted small">from <a href="/jobs/${best.job_id}">job ${short(best.job_id)}</a>, on ${best.device}</div>`,
        html`<b class=${best.speedup > 1.005 ? "gain" : ""}>${speedup(best.speedup)}</b>`,
        html`<${Time} seconds=${best.seconds} timing=${best.timing} />`,
        html`<div class="actions end">
          ${best.pinned
            ? verb("unpin", "Unpin", "Unpin this schedule?", "It is still served, until a job finds a faster one.")
            : verb("pin", "Pin", "Pin this schedule?", "No job or import replaces it until it is unpinned.")}
          ${best.can_roll_back && verb("rollback", "Roll back", "Roll back?", "The schedule that was served before this one is served again.", pinToo)}
          <${Action} key="save" label="Download" kind="primary" act=${save} />
        </div>`,
      ],
    };
  };
  return html`
    <${Card} wide title="Served" hint="The best schedule for each device class and thread count.">
      ${workload.served.length
        ? html`<${Table} label="Served schedules" columns=${["Device class", ">Speed-up", ">Time", ""]} rows=${workload.served.map(row)} />`
        : html`<${Empty} title="Nothing is served yet"><p>The winner of this workload's first job will be.</p><//>`}
      ${workload.served.some((best) => best.stale) && html`<${Stale} />`}
    <//>`;
}

function Gained({ best }) {
  if (!Object.keys({ ...best.baselines, ...best.not_measured }).length && !best.rewrites.length) return null;
  return html`
    <${Card} wide title="Gains on ${placeOf(best)}" hint="As timed when it won its job, and any rewrites that it applies.">
      <${Gains} found=${best} seconds=${best.seconds} />
      <${Rewrites} lines=${best.rewrites} />
    <//>`;
}

function OverTime({ changes, byTime, choose }) {
  const valueOf = (row) => (byTime ? row.seconds : row.speedup);
  function make(colors) {
    const name = (row) => marked(placeOf(row), row.timing);
    const oldestFirst = changes.filter((row) => row.seconds).reverse();
    const moments = oldestFirst.map((row) => +new Date(row.created_at));
    const margin = Math.max((moments.at(-1) - moments[0]) * 0.08, 30_000);
    const [min, max] = [moments[0] - margin, moments.at(-1) + margin];
    const datasets = [...new Set(oldestFirst.map(name))].map((label, at) => {
      const points = oldestFirst.filter((row) => name(row) === label).map((row) => ({
        x: +new Date(row.created_at),
        y: valueOf(row),
        tip: `${marked(duration(row.seconds), row.timing)}, ${speedup(row.speedup)}: ${CHANGES[row.reason] ?? row.reason}, ${clock(row.created_at)}`,
      }));
      const pointRadius = [...points.map(() => 4), 0];
      return line(label, colors.series(at), [...points, { x: max, y: points.at(-1).y }], { stepped: "before", pointRadius });
    });
    const style = max - min > 2 * 86_400_000 ? { month: "short", day: "numeric" } : { timeStyle: max - min > 600_000 ? "short" : "medium" };
    const x = axis(colors, "", (moment) => new Date(moment).toLocaleString(undefined, style), { min, max, ticks: { maxTicksLimit: 5 } });
    const span = range(oldestFirst.map(valueOf));
    const y = byTime ? axis(colors, "time a batch", duration, span) : speedupAxis(colors, "speed-up", span);
    if (!byTime) datasets.push(guide("default schedule", colors, [min, max].map((x) => ({ x, y: 1 }))));
    return chart(colors, "scatter", datasets, { x, y }, { legend: true });
  }
  const tools = html`<${Choice} label="Vertical axis" value=${byTime ? "time" : ""} choose=${choose} options=${[["", "speed-up"], ["time", "time"]]} />`;
  return html`
    <${Card} title="Best over time" hint="What was served, for each device class." tools=${tools}>
      ${changes.length ? html`<${Plot} label="The served schedule over time" make=${make} watch=${[changes, byTime]} />` : html`<${Empty} title="No history yet" />`}
    <//>`;
}

function fetching({ hash, served }) {
  const several = new Set(served.map((best) => best.device_class)).size > 1;
  return (file) => `ragtune best ${hash}${several ? ` --device ${quoted(served[0].device_class)}` : ""} ${server} --out ${file}`;
}

function Record({ changes }) {
  const row = (change) => ({
    key: change.id,
    cells: [
      html`<${When} at=${change.created_at} />`,
      html`${CHANGES[change.reason] ?? change.reason} ${change.withdrawn && html`<${Badge} state="withdrawn" />`}`,
      change.actor ?? html`<a href="/jobs/${change.job_id}">job ${short(change.job_id)}</a>`,
      placeOf(change),
      speedup(change.speedup),
      html`<${Time} seconds=${change.seconds} timing=${change.timing} />`,
      change.note,
    ],
  });
  return html`
    <${Card} wide title="Record of changes">
      <${Table} label="Changes" columns=${["When", "What", "Who", "~Device class", ">Speed-up", "~>Time", "Note"]} rows=${changes.map(row)} />
    <//>`;
}

// A job's table of trials.
import { address, useData } from "../api.js";
import { count, speedup } from "../format.js";
import { Badge, Card, Choice, Empty, Knobs, Pager, Pending, Table, Time } from "../parts.js";
import { html } from "../view.js";

const PAGE = 15;

export function Trials({ job, task, version, query, change }) {
  const page = Number(query.page) || 0;
  const asked = { device: task.device_class, kernel: task.kernel, order: query.order, offset: page * PAGE, limit: PAGE };
  const { data, error } = useData(address(`/v1/dashboard/jobs/${job.id}/trials`, asked), { version });
  const row = (trial) => ({
    key: trial.id,
    cells: [
      count(trial.number),
      html`<${Badge} state=${trial.withdrawn ? "withdrawn" : trial.status} />`,
      html`<${Time} seconds=${trial.seconds} timing=${trial.timing} />`,
      html`<b>${speedup(trial.relative && 1 / trial.relative)}</b>`,
      speedup(trial.predicted),
      html`<${Knobs} schedule=${trial.schedule} base=${task.default_schedule} />
        ${trial.detail && html`<details><summary class="small">Log</summary><pre tabindex="0">${trial.detail}</pre></details>`}`,
      trial.device,
      html`<a aria-label="Compare trial ${trial.number}" href="${address(`/workloads/${task.workload_hash}`, { a: "default", b: trial.id })}#compare">Compare</a>`,
    ],
  });
  const turn = (by) => () => change({ page: page + by });
  const tools = html`
    <${Choice} label="Trials to show" value=${query.order} choose=${(order) => change({ order, page: "" })}
      options=${[["", "fastest"], ["newest", "newest"], ["failed", "failed"]]} />`;
  return html`
    <${Card} wide title="Trials" hint="A board's speed varies, so each trial is timed in turns with the default, and ranked by its speed-up." tools=${tools}>
      ${!data ? html`<${Pending} error=${error} />` : !data.items.length ? html`<${Empty} title="No such trials" />` : html`
        <${Table} label="Trials" rows=${data.items.map(row)}
          columns=${[">Trial", "Status", ">Time", ">Speed-up", "~>Predicted", "Changes from the default", "~Board", ""]} />`}
      ${data && html`
        <${Pager} back=${page > 0 && turn(-1)} forward=${(page + 1) * PAGE < data.total && turn(1)}>
          ${count(page * PAGE + 1)} to ${count(page * PAGE + data.items.length)} of ${count(data.total)}
        <//>`}
    <//>`;
}

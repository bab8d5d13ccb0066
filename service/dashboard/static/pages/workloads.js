// The list of workloads.
import { address, useData } from "../api.js";
import { count, fields, placeOf, short, speedup, titleOf } from "../format.js";
import { Badge, Choice, Empty, Heading, Pager, Pending, Table, Time, When } from "../parts.js";
import { html, useQuery, useTitle } from "../view.js";
import { NewJobLink, Search } from "./jobs.js";

const PAGE = 25;

function row(workload) {
  const best = (best) => html`
    <div><b>${speedup(best.speedup)}</b> · <${Time} seconds=${best.seconds} timing=${best.timing} />
      <span class="muted"> on ${placeOf(best)} </span>
      ${best.pinned && html`<${Badge} state="pinned" />`}</div>`;
  return {
    key: workload.hash,
    cells: [
      html`<a class="strong" href="/workloads/${workload.hash}">${titleOf(workload)} <span class="id">${short(workload.hash)}</span></a>
        <div class="muted small">${fields(workload.operator)}</div>`,
      workload.bests.length ? workload.bests.map(best) : html`<span class="muted">not tuned</span>`,
      count(workload.jobs),
      html`<${When} at=${workload.created_at} />`,
    ],
  };
}

export function Workloads() {
  useTitle("Workloads");
  const [query, change] = useQuery();
  const page = Number(query.page) || 0;
  const { data, error } = useData(address("/v1/dashboard/workloads", { q: query.q, kernels: query.kernels, offset: page * PAGE, limit: PAGE }), { every: () => 5000 });
  const turn = (by) => () => change({ page: page + by });
  return html`
    <${Heading} title="Workloads" detail="An operator with its lengths, and the schedules that are served for it."><${NewJobLink} /><//>
    <div class="filters">
      <${Search} value=${query.q} label="Search by operator, model, device or hash" search=${(q) => change({ q, page: "" })} />
      <${Choice} label="Workloads to show" value=${query.kernels} choose=${(kernels) => change({ kernels, page: "" })}
        options=${[["", "submitted"], ["true", "with models' kernels"]]} />
    </div>
    ${!data ? html`<${Pending} error=${error} />` : html`
      <div class="card flush">
        ${data.items.length
          ? html`<${Table} label="Workloads" columns=${["Workload", "Served", "~>Jobs", "~First seen"]} rows=${data.items.map(row)} />`
          : html`<${Empty} title=${query.q ? "No workload matches" : "No workloads yet"}>
              <p>A workload appears with its first job. <a href="/new">Start one</a>, or <a href="/history">import history</a>.</p><//>`}
      </div>
      <${Pager} back=${page > 0 && turn(-1)} forward=${data.more && turn(1)} />`}`;
}

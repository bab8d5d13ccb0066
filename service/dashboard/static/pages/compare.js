// Two schedules of a workload, knob by knob and loop by loop.
import { address, useData } from "../api.js";
import { duration, marked, placeOf, sentence, short, speedup } from "../format.js";
import { Action, Badge, Card, Field, Note, Pending, Table, Time } from "../parts.js";
import { html, useEffect } from "../view.js";

const nameOf = (trial) =>
  `${trial.number ? `trial ${trial.number}` : trial.role} of job ${short(trial.job_id)} · ${marked(duration(trial.seconds), trial.timing)} · ${placeOf(trial)}`;

export function Compare({ workload, query, change, operate }) {
  const asked = { a: query.a ?? "default", b: query.b ?? String(workload.served[0]?.trial_id ?? workload.choices[0].id) };
  const { data, error } = useData(address(`/v1/dashboard/workloads/${workload.hash}/compare`, asked));
  useEffect(() => {
    if (data && location.hash === "#compare") document.getElementById("compare").scrollIntoView();
  }, [Boolean(data)]);
  const linked = [data?.a.trial, data?.b.trial].filter(Boolean);
  const trials = [...new Map([...workload.choices, ...linked].map((trial) => [trial.id, trial])).values()];
  const isServed = (trial) => workload.served.some((best) => best.trial_id === trial.id);
  const picker = (side) => html`
    <${Field} label="Schedule ${side.toUpperCase()}">
      <select value=${asked[side]} onChange=${(event) => change({ ...asked, [side]: event.target.value })}>
        <option value="default" disabled=${asked[side === "a" ? "b" : "a"] === "default"}>the default schedule</option>
        ${trials.map((trial) => html`<option key=${trial.id} value=${trial.id}>${isServed(trial) ? "served: " : ""}${nameOf(trial)}</option>`)}
      </select>
    <//>`;
  const summary = ({ trial, seconds, timing, speedup: ratio }) => html`
    <div class="verdict">
      <span><b><${Time} seconds=${seconds} timing=${timing} /></b> <span class="muted">${speedup(ratio)} the default</span></span>
      ${trial && (isServed(trial) ? html`<${Badge} state="served" />` : trial.objection ? html`<span class="muted small" title=${trial.objection}>cannot be served</span>` : html`
        <${Action} label="Promote" role="user" kind="small" ask="Serve this schedule?" act=${operate("promote", trial, { trial: trial.id })}>
          <p>${sentence(nameOf(trial))}</p>
          <p>It becomes the best for ${placeOf(trial)}, until a job finds a faster one.</p><${Note} />
        <//>`)}
    </div>`;
  const nest = (side) => html`
    <pre class="nest" tabindex="0" aria-label="Loop nest ${side.toUpperCase()}">${data[side].nest.map(({ text, differs }) => html`<span class=${differs ? `differs ${side}` : ""}>${text}</span>`)}</pre>`;
  const value = (given) => (given === null ? "–" : String(given));
  const row = (knob) => ({ key: knob.name, tone: knob.a === knob.b ? "same" : "differs", cells: [knob.name, value(knob.a), value(knob.b), html`<span class="muted">${knob.help}</span>`] });
  return html`
    <${Card} wide id="compare" title="Compare schedules" hint="What differs is highlighted.">
      <div class="pair">${["a", "b"].map((side) => html`<div>${picker(side)}${data && summary(data[side])}${data && nest(side)}</div>`)}</div>
      ${data ? html`<${Table} slim label="Knobs" columns=${["Knob", "A", "B", "~Meaning"]} rows=${data.knobs.map(row)} />` : html`<${Pending} error=${error} />`}
    <//>`;
}

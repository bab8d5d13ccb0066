// A model's job: where its time goes, and its graph.
import { duration, marked, percent, plural, speedup } from "../format.js";
import { Badge, Bars, Card, Choice, Empty } from "../parts.js";
import { html } from "../view.js";

const [WIDTH, LEFT, BOX, HEIGHT, PITCH] = [540, 86, 400, 26, 40];

const cut = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const sum = (items) => items.reduce((total, item) => total + (item.seconds ?? 0), 0);
export const kernelName = (kernel) => `${kernel.kernel} · ${cut(kernel.label, 30)}`;

export function TimeByKernel({ model, chosen, choose }) {
  const total = sum(model.kernels) + (model.between_seconds ?? 0);
  const bars = [...model.kernels].sort((a, b) => b.seconds - a.seconds).map((kernel) => ({
    name: kernelName(kernel),
    help: `${kernel.label} → ${kernel.shape}`,
    size: kernel.seconds ?? 0,
    text: total ? `${marked(duration(kernel.seconds), kernel.timing)} · ${percent(kernel.seconds / total)}` : "not timed yet",
  }));
  if (model.between_seconds !== null) {
    const text = `${duration(model.between_seconds)} · ${percent(model.between_seconds / total)}`;
    bars.push({ name: "between kernels", help: "The whole model's time, less its kernels'", size: model.between_seconds, text, plain: true });
  }
  const fact = (label, value) => html`<div><span class="muted">${label}</span><b>${value}</b></div>`;
  const { check } = model;
  return html`
    <${Card} title="Time by kernel" hint="All of a kernel's calls in one batch, timed inside the model. Choose one for its search.">
      <${Bars} bars=${bars} chosen=${kernelName(chosen)} choose=${(name) => choose(parseInt(name))} />
      <div class="aside top-up">
        <p class="small anywhere"><a href="/workloads/${chosen.workload_hash}">Kernel ${chosen.kernel}</a>: ${chosen.label} → ${chosen.shape} <${Badge} state=${chosen.state} /></p>
        <div class="values">
          ${fact("calls", chosen.calls)}
          ${fact("default", marked(duration(chosen.default_seconds), chosen.timing))}
          ${fact("speed-up", speedup(chosen.seconds && chosen.default_seconds / chosen.seconds))}
          ${fact("trials", chosen.trials_done)}
          ${fact("earlier trials", chosen.stored_trials ?? "–")}
        </div>
      </div>
      <div class="aside top-up">
        ${!check ? html`<${Empty} title="Not checked yet"><p>A bundle is offered once the whole model agrees with the original.</p><//>` : html`
          <p class="small">The whole model agrees with the original: ${check.reference}.</p>
          <div class="values">${fact("largest error", check.error.toExponential(1))}${fact("least cosine", check.least_cosine.toFixed(6))}</div>`}
      </div>
    <//>`;
}

export const Calibration = ({ layers }) => html`
  <${Card} wide title="Error by layer" hint="What int8 changes in each layer's product on the calibration samples, as a share of its norm.">
    <${Bars} bars=${layers.map(({ layer, error }) => ({ name: cut(layer, 80), help: layer, size: error, text: `${(error * 100).toFixed(2)}%` }))} />
  <//>`;

export function Graph({ model, chosen, choose, query, change }) {
  const { nodes, edges, layer } = model.graph;
  const [total, most] = [sum(nodes) + (model.between_seconds ?? 0), Math.max(...nodes.map((node) => node.seconds ?? 0))];
  const top = (at) => 6 + at * PITCH;
  const edge = ([from, to]) => {
    if (to === from + 1) return html`<path class="edge" marker-end="url(#arrow)" d="M${LEFT + BOX / 2} ${top(from) + HEIGHT}V${top(to)}" />`;
    const bend = LEFT - 14 - 64 * (1 - 1 / Math.sqrt(to - from - 1)) - 12;
    const [start, end] = [top(from) + HEIGHT * 0.65, top(to) + HEIGHT * 0.35];
    return html`<path class="edge" marker-end="url(#arrow)" d="M${LEFT} ${start}C${bend} ${start} ${bend} ${end} ${LEFT} ${end}" />`;
  };
  const node = ({ label, shape, kernel, seconds, timing }, at) => {
    const isCall = kernel !== undefined;
    return html`
      <g class="node ${isCall ? "call" : ""} ${kernel === chosen.kernel ? "chosen" : ""}" transform="translate(${LEFT} ${top(at)})" onClick=${isCall && (() => choose(kernel))}>
        <title>${label} → ${shape}${seconds ? `: ${marked(duration(seconds), timing)}` : ""}</title>
        <rect class="box" width=${BOX} height=${HEIGHT} rx=${isCall ? 5 : HEIGHT / 2} />
        ${seconds > 0 && html`<rect class="heat" width=${(BOX * seconds) / most} height=${HEIGHT} rx="5" />`}
        <text x="12" y="17">${isCall ? `${kernel} · ` : ""}${cut(label, 34)}</text>
        <text class="faint" x=${BOX - 12} y="17" text-anchor="end">${shape}${seconds ? ` · ${marked(percent(seconds / total), timing)}` : ""}</text>
      </g>`;
  };
  const tools = (layer || query.calls) && html`
    <${Choice} label="Calls to show" value=${query.calls} choose=${(calls) => change({ calls })} options=${[["", "one layer"], ["all", "every call"]]} />`;
  return html`
    <${Card} title="Graph" hint="Calls in the order in which they run, shaded by their time." tools=${tools}>
      <div class="graph" tabindex="0" role="img" aria-label="The model's graph, of ${plural(nodes.length, "node")}">
        <svg viewBox="0 0 ${WIDTH} ${top(nodes.length) - 6}">
          <marker id="arrow" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="5" markerHeight="5" orient="auto"><path d="M0 0L6 3L0 6z" /></marker>
          ${layer && html`
            <rect class="layer" x=${LEFT - 8} y=${top(layer.start) - 6} width=${BOX + 58} height=${layer.size * PITCH - 2} rx="8" />
            <text class="times" x=${LEFT + BOX + 25} y=${top(layer.start + layer.size / 2) - 2} text-anchor="middle">× ${layer.times}</text>`}
          ${edges.map(edge)}${nodes.map(node)}
        </svg>
      </div>
    <//>`;
}

// A model's job with a quality: what was asked and measured, the plans that were timed, and each layer's precision.
import { axis, chart, dots, guide, Plot } from "../charts.js";
import { count, duration, percent, plural, speedup } from "../format.js";
import { Card, Empty, Stat, Table } from "../parts.js";
import { html } from "../view.js";

/** A block's number, as in `encoder.layer.3.output`. */
const NUMBER = /(?<![^._/])\d+(?=[._/])/;
/** Float32 differs from itself by 0, which a logarithmic axis cannot show. */
const LEAST_LOSS = 1e-7;

const closeness = (value) => (value === null ? "–" : value.toFixed(6));
const loss = (quality) => Math.max(1 - quality, LEAST_LOSS);

export function Quality({ job, live }) {
  if (!job.quality) return null;
  const metric = job.quality.metric ?? "quality";
  const { asked, measured, top10_overlap: overlap, held_out: heldOut } = job.quality;
  const note = measured === null ? "not measured yet" : `${metric} to float32, on ${count(heldOut)} held-out texts`;
  return html`
    <dl class="stats">
      ${asked && html`<${Stat} label="Quality asked" note="the least that the bundle may have">${asked}<//>`}
      <${Stat} label="Quality measured" note=${note}><span class=${asked && measured >= asked ? "gain" : ""}>${closeness(measured)}</span><//>
      <${Stat} label="Top-10 overlap" note="of float32's ten best matches, those that stay">${overlap === null ? "–" : percent(overlap)}<//>
    </dl>
    ${asked && html`
      <div class="grid">
        <${Frontier} plans=${job.frontier} asked=${asked} metric=${metric} live=${live} />
        <${Precisions} layers=${job.layers} />
      </div>`}`;
}

function Frontier({ plans, asked, metric, live }) {
  const slowest = Math.max(...plans.map((plan) => plan.seconds));
  function make(colors) {
    const point = ({ name, seconds, quality }) => ({
      x: loss(quality),
      y: slowest / seconds,
      tip: `${name}: ${duration(seconds)}, ${metric} ${closeness(quality)}`,
    });
    const points = plans.map(point);
    const top = 1.1 * Math.max(...points.map(({ y }) => y));
    const losses = [loss(asked), ...points.map(({ x }) => x)].map(Math.log10);
    const [low, high] = [Math.floor(Math.min(...losses) + 1e-6), Math.floor(Math.max(...losses) + 1e-6) + 1];
    const afterBuildTicks = (scale) => (scale.ticks = Array.from({ length: high - low + 1 }, (_, at) => ({ value: 10 ** (low + at) })));
    const datasets = [
      { ...dots("chosen", colors.good, points.filter((_, at) => plans[at].chosen)), backgroundColor: colors.good, pointRadius: 7, pointHoverRadius: 8, order: 0, clip: false },
      { ...dots("other plans", colors.accent, points.filter((_, at) => !plans[at].chosen)), pointRadius: 4.5, clip: false },
      guide(`asked: ${asked}`, colors, [0, top].map((y) => ({ x: loss(asked), y }))),
    ];
    const label = (value) => (value < 1.5 * LEAST_LOSS ? "≤ " : "") + value.toExponential(0);
    const x = axis(colors, `1 − ${metric}`, label, { type: "logarithmic", min: 10 ** low, max: 10 ** high, afterBuildTicks, ticks: { maxTicksLimit: 9 } });
    return chart(colors, "scatter", datasets, { x, y: axis(colors, "speed over the slowest plan", (ratio) => `${ratio}×`, { min: 0, max: top }) });
  }
  const rows = [...plans].sort((a, b) => b.seconds - a.seconds).map(({ name, seconds, quality, chosen }, key) => ({
    key,
    cells: [chosen ? html`<b>${name} (chosen)</b>` : name, duration(seconds), speedup(slowest / seconds), closeness(quality)],
  }));
  return html`
    <${Card} title="Speed against quality" hint="Plans that were timed on the board, with their quality on the search's texts. Higher is faster, and left is closer to float32.">
      ${!plans.length ? html`<${Empty} title=${live ? "No plan is timed yet" : "No plan was timed"} />` : html`
        <${Plot} label="Speed against quality, for ${plural(plans.length, "plan")}" make=${make} watch=${[JSON.stringify(plans), metric]} />
        <${Table} slim label="Plans" columns=${["Plan", "~>Time", ">Speed", ">Quality"]} rows=${rows} />`}
    <//>`;
}

/** A row for the layers whose names differ only in their block's number. */
function Precisions({ layers }) {
  const rows = Map.groupBy(layers, ({ layer }) => layer.replace(NUMBER, "*"));
  const counts = [...Map.groupBy(layers, ({ precision }) => precision)];
  const cell = ({ layer, precision, smoothing }) => {
    const told = `${layer}: ${precision}${smoothing === null ? "" : `, smoothing ${smoothing}`}`;
    return html`<span class="precision ${precision}" role="img" title=${told} aria-label=${told}>${layer.match(NUMBER)?.[0] ?? "•"}</span>`;
  };
  return html`
    <${Card} title="Precision by layer" hint="Each product and attention, numbered by its block. Point at one for its smoothing.">
      ${!layers.length ? html`<${Empty} title="No plan is chosen yet" />` : html`
        <p class="precisions">${counts.map(([name, some]) => html`<span class="precision ${name}">${name}: ${count(some.length)}</span>`)}</p>
        ${[...rows].map(([name, some]) => html`
          <div key=${name}><p class="small anywhere">${name}</p><p class="precisions">${some.map(cell)}</p></div>`)}`}
    <//>`;
}

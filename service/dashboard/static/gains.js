// What a schedule gained, and the rewrites that it owes some of that to.
import { duration, marked, percent, speedup } from "./format.js";
import { Stat, Timing } from "./parts.js";
import { html } from "./view.js";

const BASELINES = {
  padded: ["Over padding", "with each batch padded to its longest"],
  onnxruntime: ["Over ONNX Runtime", "at its best"],
  pytorch: ["Over PyTorch", "at its best"],
};

/** `found` is a job's result or a served schedule, whose time is `seconds`. Nothing, until a final round has ended. */
export function Gains({ found, seconds }) {
  const { baselines, peak_share: share, not_measured: reasons, timing } = found;
  const missing = (name, label) => name in reasons && html`<${Stat} key=${name} label=${label} note=${reasons[name]}><span class="muted">not measured</span><//>`;
  const over = ([name, [label, whose]]) => !(name in baselines) ? missing(name, label) : html`
    <${Stat} key=${name} label=${label} note="against ${marked(duration(baselines[name]), timing)} ${whose}">
      <span class=${baselines[name] > 1.005 * seconds ? "gain" : ""}>${speedup(baselines[name] / seconds)}</span><${Timing} timing=${timing} />
    <//>`;
  const peak = share === null ? missing("peak_share", "Share of peak") : html`
    <${Stat} key="peak_share" label="Share of peak" note="of what the device's arithmetic and memory allow">${percent(share)}<//>`;
  const stats = [...Object.entries(BASELINES).map(over), peak].filter(Boolean);
  return stats.length > 0 && html`<dl class="stats gains">${stats}</dl>`;
}

export const Rewrites = ({ lines }) =>
  lines.length > 0 && html`<ul class="rewrites" aria-label="Rewrites">${lines.map((line) => html`<li>${line}</li>`)}</ul>`;

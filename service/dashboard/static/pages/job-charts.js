// A job's charts. The service gives each trial's time over the default's, which compares across rounds and boards.
import { axis, chart, dots, guide, line, Plot, range, speedupAxis } from "../charts.js";
import { count, duration, marked, percent, plural, speedup } from "../format.js";
import { Bars, Card, Choice, Empty, Timing } from "../parts.js";
import { html } from "../view.js";

const KNOBS_SHOWN = 7;

export function BestSoFar({ task, live, query, change }) {
  const byTime = query.x === "time";
  const unit = task.default_seconds;
  function make(colors) {
    const along = (trial) => (byTime ? trial.elapsed : trial.number);
    const point = (trial) => ({
      x: along(trial),
      y: trial.relative * unit,
      tip: `Trial ${count(trial.number)}: ${marked(duration(trial.relative * unit), task.timing)}, ${speedup(1 / trial.relative)}`,
    });
    const [points, leaders, end] = [task.points.map(point), task.leaders.map(point), along(task.end)];
    const datasets = [
      line("best so far", colors.good, [...leaders, { x: end, y: leaders.at(-1).y }], { stepped: "before", borderWidth: 2.5 }),
      guide("default schedule", colors, [{ x: 0, y: unit }, { x: end, y: unit }]),
      dots("trials", colors.accent, points),
    ];
    datasets[2].clip = false;
    const x = axis(colors, byTime ? "time since the start" : "trial", byTime ? duration : count, { min: 0, max: end, ticks: { precision: 0, maxTicksLimit: 10 } });
    const y = axis(colors, marked("time a batch", task.timing), duration, range([unit, ...points.map((one) => one.y)]));
    return chart(colors, "scatter", datasets, { x, y });
  }
  const thinned = task.timed > task.points.length ? ` The dots are ${count(task.points.length)} of ${count(task.timed)} trials; the line is exact.` : "";
  const tools = html`<${Choice} label="Horizontal axis" value=${query.x} choose=${(x) => change({ x })} options=${[["", "by trial"], ["time", "by time"]]} />`;
  return html`
    <${Card} wide title=${html`Best so far<${Timing} timing=${task.timing} />`} hint="Lower is faster. Times are scaled so that the default, timed beside each trial, stays level.${thinned}" tools=${tools}>
      ${task.points.length
        ? html`<${Plot} size="tall" label="Best time so far, over ${plural(task.timed, "trial")}" make=${make} watch=${[task, byTime]} />`
        : html`<${Empty} title=${live ? "No schedule is timed yet" : "No trials to show"}>
            <p>${live ? "Trials appear here as they finish." : "This job timed no new schedule, or its trials were pruned."}</p><//>`}
    <//>`;
}

export function Importance({ task, query, change }) {
  const knob = task.knobs.find((knob) => knob.name === query.knob) ?? task.knobs[0];
  const bars = task.knobs.slice(0, KNOBS_SHOWN).map(({ name, share, help }) => ({ name, help, size: share, text: percent(share) }));
  return html`
    <${Card} title="Which knobs mattered" hint="Each knob's share of the differences in time that knobs explain.">
      ${!knob ? html`<${Empty} title="No knob stands out"><p>This takes a dozen timed trials or more, with times that differ.</p><//>` : html`
        <${Bars} bars=${bars} chosen=${knob.name} choose=${(name) => change({ knob: name })} />
        <div class="aside">
          <p class="small">Median speed-up by <b>${knob.name}</b>${knob.help && html`<span class="muted"> (${knob.help})</span>`}</p>
          <div class="values">
            ${knob.values.map((one) => html`
              <div title=${plural(one.count, "trial")}><span class="muted">${String(one.value)}</span><b>${speedup(one.speedup)}</b></div>`)}
          </div>
        </div>`}
    <//>`;
}

export function Predictions({ task, strategy }) {
  const trials = task.points.filter((trial) => trial.predicted !== null);
  function make(colors) {
    const points = trials.map(({ number, predicted, relative }) => ({
      x: predicted,
      y: 1 / relative,
      tip: `Trial ${count(number)}: predicted ${speedup(predicted)}, ${task.timing ?? "measured"} ${speedup(1 / relative)}`,
    }));
    const ends = [Math.min, Math.max].map((pick) => pick(...points.map(({ x }) => x)));
    const datasets = [dots("trials", colors.accent, points), guide("a perfect prediction", colors, ends.map((x) => ({ x, y: x })))];
    const y = speedupAxis(colors, `${task.timing ?? "measured"} speed-up`);
    return chart(colors, "scatter", datasets, { x: speedupAxis(colors, "predicted speed-up"), y });
  }
  const rank = task.correlation === null ? "" : ` Rank correlation: ${task.correlation.toFixed(2)}.`;
  const why = strategy === "random" ? "A random search makes no predictions." : "The cost model starts to predict once it has trials to learn from.";
  return html`
    <${Card} title="Predicted against measured" hint="How well the cost model foresaw each trial.${rank}">
      ${trials.length
        ? html`<${Plot} label="Predicted against measured speed-up.${rank}" make=${make} watch=${[task]} />`
        : html`<${Empty} title="No predictions"><p>${why}</p><//>`}
    <//>`;
}

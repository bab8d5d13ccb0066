// Chart.js in the page's theme.
import { count, percent, speedup } from "./format.js";
import { html, useEffect, useRef } from "./view.js";

function palette() {
  const style = getComputedStyle(document.documentElement);
  const color = (name) => style.getPropertyValue(`--${name}`).trim();
  const named = Object.fromEntries(["text", "muted", "line", "accent", "good", "warn", "bad"].map((name) => [name, color(name)]));
  const series = ["accent", "teal", "warn", "pink", "good", "bad"].map(color);
  Object.assign(Chart.defaults, { color: named.muted, borderColor: named.line, animation: false, maintainAspectRatio: false });
  Object.assign(Chart.defaults.font, { family: getComputedStyle(document.body).fontFamily, size: 12 });
  return { ...named, series: (at) => series[at % series.length] };
}

/** `make(palette)` gives Chart.js its configuration. It runs again when the theme, or anything in `watch`, changes. */
export function Plot({ label, make, watch, size = "" }) {
  const canvas = useRef();
  const chart = useRef();
  useEffect(() => {
    function draw() {
      const config = make(palette());
      if (!chart.current) return void (chart.current = new Chart(canvas.current, config));
      Object.assign(chart.current, { data: config.data, options: config.options }).update();
    }
    draw();
    addEventListener("themechange", draw);
    return () => removeEventListener("themechange", draw);
  }, watch);
  useEffect(() => () => chart.current?.destroy(), []);
  return html`<div class="plot ${size}"><canvas ref=${canvas} role="img" aria-label=${label}></canvas></div>`;
}

export function axis(colors, title, format, { ticks, ...more } = {}) {
  return {
    title: { display: Boolean(title), text: title, color: colors.muted },
    grid: { color: colors.line, tickLength: 6, tickColor: "transparent" },
    border: { display: false },
    ticks: { color: colors.muted, maxTicksLimit: 7, maxRotation: 0, autoSkipPadding: 14, includeBounds: false, ...(format && { callback: format }), ...ticks },
    ...more,
  };
}

/** Ticks are no finer than their labels, which would otherwise repeat. */
export const speedupAxis = (colors, title, more = {}) => axis(colors, title, speedup, { ...more, ticks: { precision: 2, ...more.ticks } });

/** Logarithmic, with a few round ticks, if the values span so much that the small ones would be squashed. */
export function range(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  if (high < 4 * low) return { type: "linear", grace: "6%" };
  const steps = high > 300 * low ? [1] : high > 20 * low ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const afterBuildTicks = (scale) => {
    const powers = Array.from({ length: 24 }, (_, at) => 10 ** (Math.floor(Math.log10(low)) - 1 + at));
    const round = powers.flatMap((power) => steps.map((step) => step * power));
    scale.ticks = round.filter((value) => value >= scale.min && value <= scale.max).map((value) => ({ value }));
  };
  return { type: "logarithmic", min: low / 1.12, max: high * 1.12, afterBuildTicks, ticks: { maxTicksLimit: 12 } };
}

export const dots = (label, color, data) => ({
  label,
  data,
  backgroundColor: color + (data.length > 500 ? "40" : "88"),
  borderWidth: 0,
  pointRadius: data.length > 500 ? 2 : 3.5,
  pointHoverRadius: 5,
  order: 2,
});

export const line = (label, color, data, more) => ({
  label,
  data,
  showLine: true,
  borderColor: color,
  backgroundColor: color,
  borderWidth: 2,
  pointRadius: 0,
  pointStyle: more?.pointRadius ? "circle" : "line",
  order: 1,
  ...more,
});

export const guide = (label, colors, data) => line(label, colors.muted, data, { borderDash: [5, 4], borderWidth: 1.5 });

/** A point's `tip` is its tooltip. */
export function chart(colors, type, datasets, scales, { labels, legend = datasets.length > 1 } = {}) {
  const key = { usePointStyle: true, boxHeight: 7, color: colors.muted };
  const tooltip = { displayColors: false, filter: (item) => item.raw.tip, callbacks: { title: () => "", label: (item) => item.raw.tip } };
  const interaction = type === "bar" ? { mode: "index", intersect: false } : { mode: "nearest", intersect: true };
  const plugins = { legend: { display: legend, position: "bottom", labels: key }, tooltip };
  return { type, data: { labels, datasets }, options: { scales, plugins, interaction } };
}

export function Histogram({ lengths, size }) {
  const { name, start, width, shares } = lengths;
  function make(colors) {
    const data = shares.map((y, at) => {
      const low = start + at * width;
      return { x: count(low), y, tip: `${count(low)}${width > 1 ? ` to ${count(low + width - 1)}` : ""}: ${percent(y)}` };
    });
    const bars = { data, backgroundColor: colors.accent, borderRadius: 2, categoryPercentage: 1, barPercentage: 0.86, maxBarThickness: 60 };
    const x = axis(colors, name === "offsets" ? "length" : `length by ${name}`, null, { grid: { display: false }, ticks: { maxTicksLimit: 10 } });
    return chart(colors, "bar", [bars], { x, y: axis(colors, "share of sequences", (share) => `${+(share * 100).toFixed(1)}%`) });
  }
  return html`<${Plot} label="Histogram of lengths, from ${lengths.min} to ${lengths.max}" make=${make} watch=${[lengths]} size=${size} />`;
}

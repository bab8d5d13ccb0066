// Numbers and names as people read them.
const DASH = "–";
const DIGESTS = ["digest", "calibration", "texts"];
const digits = (value, count = 3) => Number(value.toPrecision(count)).toLocaleString("en", { maximumFractionDigits: 6 });

export const count = (value) => value.toLocaleString("en");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${(share * 100).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
export const speedup = (ratio) => (ratio ? `${ratio.toFixed(2)}×` : DASH);
export const short = (id) => id.slice(0, 8);
export const words = (name) => name.replaceAll("_", " ");
export const sentence = (text) => text[0].toUpperCase() + text.slice(1);
/** Of a job or a workload. */
export const titleOf = (row) => row.model_name ?? words(row.operator.kind);
export const placeOf = (row) => `${row.device_class}${row.threads > 1 ? `, ${row.threads} threads` : ""}`;

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return DASH;
  if (seconds === 0) return "0";
  const units = [[1e-3, 1e6, "µs"], [1, 1e3, "ms"], [120, 1, "s"], [7200, 1 / 60, "min"], [Infinity, 1 / 3600, "h"]];
  const [, scale, unit] = units.find(([limit]) => seconds < limit);
  return `${digits(seconds * scale)} ${unit}`;
}

/** For text that cannot hold a badge, such as a chart's. */
export const marked = (text, timing) => (!timing || timing === "measured" ? text : `${text} (${timing})`);

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), 4);
  return `${digits(size / 1024 ** power)} ${["bytes", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function ago(moment) {
  const seconds = (Date.now() - new Date(moment)) / 1000;
  if (seconds < 60) return "just now";
  if (seconds > 30 * 86400) return new Date(moment).toLocaleDateString(undefined, { dateStyle: "medium" });
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([size]) => seconds >= size);
  return `${plural(Math.floor(seconds / size), unit)} ago`;
}

export const clock = (moment) => new Date(moment).toLocaleString(undefined, { dateStyle: "short", timeStyle: "short" });

/** An operator's short fields. Longer ones, such as an expression's, are shown in full on its workload's page. */
export function fields(operator) {
  const named = Object.entries(operator).filter(([name, value]) => name !== "kind" && (typeof value !== "object" || name === "window"));
  const shown = (name, value) => (DIGESTS.includes(name) ? short(value) : Array.isArray(value) ? `[${value.map(String).join(", ")}]` : value);
  const parts = named.map(([name, value]) => (value === true ? name : `${name} ${shown(name, value)}`));
  return [...parts, ...(operator.compute?.slice(-1) ?? [])].join(" · ");
}

/** One word of a shell command. */
export const quoted = (text) => (/^[\w./:@=-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

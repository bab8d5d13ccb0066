// What pages are made of.
import { may } from "./api.js";
import { ago, duration, words } from "./format.js";
import { html, useEffect, useId, useRef, useState } from "./view.js";

const TONES = {
  good: ["succeeded", "ok", "online", "idle", "served"],
  live: ["running", "busy"],
  warn: ["queued", "draining", "drained", "timeout", "pinned", "stale"],
  bad: ["failed", "build_error", "wrong_result", "crash", "quarantined", "revoked", "withdrawn"],
};

export function Badge({ state }) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "plain";
  return html`<span class="badge ${tone}">${words(state)}</span>`;
}

export const Timing = ({ timing }) =>
  timing && timing !== "measured" && html` <span class="mark" title="Not measured on real hardware">${timing}</span>`;

export const Time = ({ seconds, timing }) =>
  html`<span class="nowrap">${duration(seconds)}</span>${seconds ? html`<${Timing} timing=${timing} />` : null}`;

export const When = ({ at }) => html`<time class="nowrap" datetime=${at} title=${new Date(at).toLocaleString()}>${ago(at)}</time>`;

export const Heading = ({ title, detail, trail, badge, children }) => html`
  <div class="heading">
    <div>
      ${trail && html`<p class="trail">${trail}</p>`}
      <h1>${title} ${badge}</h1>
      ${detail && html`<p class="muted">${detail}</p>`}
    </div>
    <div class="actions">${children}</div>
  </div>`;

export function Card({ title, hint, tools, wide, id, children }) {
  const label = useId();
  return html`
    <section class="card ${wide ? "wide" : ""}" id=${id} aria-labelledby=${label}>
      <header>
        <div><h2 id=${label}>${title}</h2>${hint && html`<p class="muted small">${hint}</p>`}</div>
        ${tools && html`<div class="actions">${tools}</div>`}
      </header>
      ${children}
    </section>`;
}

export const Stat = ({ label, note, children }) => html`
  <div class="stat"><dt>${label}</dt><dd class="value">${children}</dd><dd class="muted small">${note}</dd></div>`;

export const Empty = ({ title, children }) => html`<div class="empty"><strong>${title}</strong>${children}</div>`;

/** A message may start with a name, so its case is kept. One of several lines may point into the line above. */
export const Problem = ({ error }) =>
  error && html`<p class="notice bad ${error.message.includes("\n") ? "log" : ""}" role="alert">${error.message}</p>`;

export const Stale = () => html`
  <p class="notice warn">Stale: another release's code generator built this. Its bundle still runs, and a new job builds with today's.</p>`;

/** What stands in for data that has not come. */
export const Pending = ({ error }) =>
  error ? html`<${Problem} error=${error} />` : html`<p class="loading" role="status">Loading…</p>`;

/**
 * A heading that starts with > is a column of numbers.
 * A narrow layout leaves out one that starts with ~, and unless the table is `slim`, folds each row into a block.
 */
export function Table({ label, columns, rows, slim }) {
  const names = columns.map((name) => name.replace(/^~?>?/, ""));
  const kind = (at) => `${/^~?>/.test(columns[at]) ? "number" : ""} ${columns[at].startsWith("~") ? "spare" : ""}`;
  return html`
    <div class="scroll" role="group" aria-label=${label} tabindex="0">
      <table class=${slim ? "" : "folds"}>
        <thead><tr>${names.map((name, at) => html`<th scope="col" class=${kind(at)}>${name}</th>`)}</tr></thead>
        <tbody>
          ${rows.map(({ key, cells, tone }) => html`
            <tr key=${key} class=${tone}>${cells.map((cell, at) => html`<td class=${kind(at)} data-label=${names[at]}>${cell}</td>`)}</tr>`)}
        </tbody>
      </table>
    </div>`;
}

export const Choice = ({ label, options, value, choose }) => html`
  <div class="choice" role="group" aria-label=${label}>
    ${options.map(([key, text]) => html`
      <button type="button" aria-pressed=${key === (value ?? "")} onClick=${() => choose(key)}>${text}</button>`)}
  </div>`;

export function Field({ label, hint, wide, children }) {
  const id = useId();
  return html`
    <div class="field ${wide ? "wide" : ""}">
      <label for=${id}>${label}</label>
      ${preact.cloneElement(children, { id, "aria-describedby": hint ? `${id}-hint` : undefined })}
      ${hint && html`<p class="muted small" id="${id}-hint">${hint}</p>`}
    </div>`;
}

export const Note = () => html`<${Field} label="Note" hint="Optional. It is recorded with your name."><input name="note" maxlength="500" /><//>`;

export const Pager = ({ back, forward, labels = ["Previous", "Next"], children }) => (back || forward) && html`
  <div class="pager">
    <span class="muted small">${children}</span>
    <button disabled=${!back} onClick=${back}>${labels[0]}</button>
    <button disabled=${!forward} onClick=${forward}>${labels[1]}</button>
  </div>`;

export function Code({ text, label }) {
  const [copied, setCopied] = useState(false);
  const block = useRef();
  async function copy() {
    // Browsers have no clipboard object on plain HTTP to another machine.
    getSelection().selectAllChildren(block.current);
    await (navigator.clipboard?.writeText(text).catch(() => document.execCommand("copy")) ?? document.execCommand("copy"));
    setCopied(true);
    setTimeout(() => setCopied(false), 1500);
  }
  return html`
    <div class="code">
      <pre ref=${block}>${text}</pre>
      <button type="button" class="small" aria-label="Copy ${label}" onClick=${copy}>${copied ? "Copied" : "Copy"}</button>
    </div>`;
}

/** `run(work)` keeps track of whether the work is going on, and of how it failed. */
export function useWork() {
  const [state, setState] = useState({});
  async function run(work) {
    setState({ busy: true });
    try {
      await work();
      setState({});
    } catch (error) {
      setState({ error });
    }
  }
  return { ...state, run };
}

export const submitting = (work, act) => (event) => {
  event.preventDefault();
  const fields = Object.fromEntries(new FormData(event.currentTarget));
  if (!work.busy) work.run(() => act(fields));
};

/**
 * A button that needs a role. With `ask`, a dialog asks first, and `act` gets the fields among the children.
 * What is confirmed is what was asked, whatever the page has learnt since.
 */
export function Action({ label, role = "reader", kind = "", ask, act, children }) {
  const [open, setOpen] = useState(false);
  const work = useWork();
  const start = () => (ask ? setOpen({ act, children }) : work.run(act));
  const close = () => (setOpen(false), work.run(() => {}));
  const confirm = submitting(work, async (fields) => (await open.act(fields), setOpen(false)));
  return html`
    <button type="button" class=${kind} disabled=${!may(role)} aria-busy=${work.busy} onClick=${start}
      title=${may(role) ? undefined : `This needs a token with the ${role} role`}>${label}</button>
    ${(open || work.error) && html`
      <${Dialog} title=${ask ?? label} close=${close}>
        <form onSubmit=${confirm}>
          ${open && open.children}
          <${Problem} error=${work.error} />
          <div class="actions end">
            <button type="button" onClick=${close}>Back</button>
            ${ask && html`<button class="primary ${kind.includes("danger") ? "danger" : ""}" aria-busy=${work.busy}>${label}</button>`}
          </div>
        </form>
      <//>`}`;
}

function Dialog({ title, close, children }) {
  const dialog = useRef();
  useEffect(() => {
    const opener = document.activeElement;
    dialog.current.showModal();
    return () => setTimeout(() => opener.focus());
  }, []);
  return html`<dialog ref=${dialog} aria-label=${title} onClose=${close}><h2>${title}</h2>${children}</dialog>`;
}

/** Shares of a whole, as labelled bars. With `choose`, each that is not `plain` is a button. */
export function Bars({ bars, chosen, choose }) {
  const most = Math.max(...bars.map((bar) => bar.size)) || 1;
  const bar = ({ name, size, text, help, plain }) => {
    const pressing = choose && !plain ? { "aria-pressed": name === chosen, onClick: () => choose(name) } : null;
    return html`
      <${pressing ? "button" : "div"} key=${name} class="bar" title=${help} ...${pressing}>
        <span class="name">${name}</span>
        <span class="track"><span style=${{ width: `${(100 * size) / most}%` }}></span></span>
        <span class="number">${text}</span>
      <//>`;
  };
  const hasLongNames = bars.some(({ name }) => name.length > 16);
  return html`<div class="bars ${hasLongNames ? "long" : ""}">${bars.map(bar)}</div>`;
}

export function Labels({ labels }) {
  const label = ([key, value]) => html`<span key=${key}>${key}=<b>${value}</b></span>`;
  return Object.keys(labels).length > 0 && html`
    <div class="knobs labels" role="group" aria-label="Labels">${Object.entries(labels).map(label)}</div>`;
}

/** The knobs of a schedule; with `base`, only those that differ from it. */
export function Knobs({ schedule, base }) {
  const shown = Object.entries(schedule).filter(([name, value]) => base?.[name] !== value);
  if (!shown.length) return html`<span class="muted">the default schedule</span>`;
  return html`<span class="knobs">${shown.map(([name, value]) => html`<span>${name} <b>${String(value)}</b></span>`)}</span>`;
}

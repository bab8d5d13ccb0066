// The form that starts a job.
import { address, get, may, post, send, useData } from "../api.js";
import { Histogram } from "../charts.js";
import { useDraft } from "../draft.js";
import { count, percent, words } from "../format.js";
import { Card, Empty, Field, Heading, Pending, Problem, submitting, useWork } from "../parts.js";
import { html, useEffect, useRef, useState, useTitle } from "../view.js";
import { fieldsOf, OperatorField, operatorOf } from "./operator-fields.js";

function batchSizeOf(text) {
  const parts = text.split(",").map((part) => part.split(":").map((number) => Number(number.trim() || NaN)));
  if (parts.flat().some(Number.isNaN)) throw new Error(`the batch size takes 32, 1,8,64 or 1:90,64:10, not “${text}”`);
  return Object.fromEntries(parts.map(([size, weight]) => [size, weight ?? 1]));
}

function labelsOf(text) {
  const labels = new Map();
  for (const line of text.split("\n").filter((line) => line.trim())) {
    const at = line.indexOf("=");
    if (at < 0) throw new Error(`a label is KEY=VALUE, not “${line}”`);
    const key = line.slice(0, at).trim();
    if (labels.has(key)) throw new Error(`the label “${key}” is given twice`);
    labels.set(key, line.slice(at + 1).trim());
  }
  return Object.fromEntries(labels);
}

const described = (file, used) => `${file.name}${used.length ? `, column${used.length > 1 ? "s" : ""} ${used.join(" and ")}` : ""}`;

async function readLengths(form) {
  const file = form.file.name ? form.file : form.pasted.trim() && new File([form.pasted], "the pasted text");
  if (!file) return undefined;
  const pairs = form.column.includes("=") ? form.column.split(",").map((pair) => pair.split("=").map((name) => name.trim())) : [];
  const columns = pairs.length ? { argument: pairs.map((pair) => pair[0]), column: pairs.map((pair) => pair[1]) } : { column: form.column };
  const answer = await send(address("/v1/dashboard/lengths", { name: file.name, ...columns }), { method: "POST", body: file });
  return { shapes: await answer.json(), source: described(file, JSON.parse(answer.headers.get("Ragtune-Columns"))) };
}

/** The last texts that were sent. The service tokenises them, which is too slow to repeat for each edit. */
let sent = {};

async function readTexts(form) {
  const [file, model] = [form.texts, form["operator.digest"]];
  if (!file?.name) return undefined;
  if (!model) throw new Error("choose or upload the model, whose tokenizer gives the texts' lengths");
  if (form.pair_column.trim() && !form.text_column.trim()) throw new Error("for pairs, name both of their columns");
  const column = [form.text_column.trim(), form.pair_column.trim()].filter(Boolean);
  const path = address(`/v1/dashboard/models/${model}/texts`, { name: file.name, column });
  const key = [path, file.size, file.lastModified].join();
  if (sent.key !== key) sent = { key, answer: post(path, file) };
  const found = await sent.answer.catch((error) => {
    sent = {};
    throw error;
  });
  return { ...found, source: `the ${found.pairs ? "pairs" : "texts"} in ${described(file, column)}` };
}

/** The form's workload, and where its lengths came from. Nothing if it has none. Lengths replace the texts' own. */
async function read(schema, form) {
  const texts = await readTexts(form);
  if (form.quality && !texts) throw new Error("a quality is measured on your texts: choose a file of them");
  const found = (await readLengths(form)) ?? texts;
  if (!found) return {};
  const shapes = { ...found.shapes, ...(form.batch_size.trim() && { batch_size: batchSizeOf(form.batch_size) }) };
  const operator = { ...operatorOf(schema, form), texts: texts?.digest, quality: form.quality ? Number(form.quality) : undefined };
  return { workload: { operator, shapes }, source: found.source };
}

const Texts = ({ edited }) => html`
  <${Card} wide title="Texts" hint="They give the lengths, int8's calibration, and the samples on which a quality is measured.">
    <div class="fields" onChange=${edited}>
      <${Field} wide label="File of texts" hint="One a line, CSV, JSON, JSON lines or Parquet."><input type="file" name="texts" /><//>
      <${Field} label="Text column"><input name="text_column" placeholder="automatic" /><//>
      <${Field} label="Second column" hint="For pairs, as a reranker takes."><input name="pair_column" placeholder="none" /><//>
      <${Field} label="Quality" hint="The least cosine to float32, such as 0.999. The search then picks the precisions.">
        <input type="number" name="quality" min="0" max="1" step="any" placeholder="none" />
      <//>
    </div>
  <//>`;

function Preview({ lengths, source, error, busy }) {
  if (busy) return html`<p class="loading" role="status">Reading the texts…</p>`;
  if (error) return html`<${Problem} error=${error} />`;
  if (!lengths) return html`<${Empty} title="No lengths yet"><p>Choose a file or paste some, and their histogram shows here.</p><//>`;
  const [first] = lengths.arguments;
  return html`
    <${Histogram} lengths=${first} />
    <p role="status">${first.count ? `${count(first.count)} lengths` : "Lengths"} from ${count(first.min)} to ${count(first.max)}.
      ${" "}Padding would waste <b>${percent(lengths.padding_waste)}</b> of the rows.</p>
    <p class="muted small anywhere">From ${source}.</p>`;
}

export function NewJob() {
  useTitle("New job");
  const { data: schema, error } = useData("/v1/dashboard/operators");
  const boards = useData("/v1/devices?limit=1000").data?.items.filter((board) => board.state !== "offline") ?? [];
  const [preview, setPreview] = useState({});
  const [edits, setEdits] = useState(0);
  const edited = () => setEdits((count) => count + 1);
  const form = useRef();
  const draft = useDraft("new job", form, edited);
  const [kind, setKind] = useState(draft.kept.values.kind ?? "attention");
  const uploaded = useData(kind === "model" && "/v1/models?limit=1000");
  const uploading = useRef();
  const work = useWork();
  const typed = () => Object.fromEntries(new FormData(form.current));
  useEffect(() => {
    if (!edits) return;
    let current = true;
    const slow = typed().texts?.name && setTimeout(() => current && setPreview({ busy: true }), 300);
    read(schema, typed())
      .then(async ({ workload, source }) => ({ source, lengths: workload && (await post("/v1/dashboard/preview", workload)) }))
      .catch((error) => ({ error }))
      .finally(() => clearTimeout(slow))
      .then((found) => current && setPreview(found));
    return () => void (current = false);
  }, [edits]);
  if (!may("user")) return html`<p class="notice warn">Starting a job needs a token with the user role.</p>`;
  if (!schema) return html`<${Pending} error=${error} />`;

  async function upload(file) {
    uploading.current = true;
    const name = file.name.replace(/\.(onnx|zip)$/i, "").slice(0, 200);
    const { digest } = await get(address("/v1/models", { name }), { method: "POST", body: file, pack: false }).finally(() => (uploading.current = false));
    draft.choose(form.current, "operator.digest", digest);
    uploaded.reload();
  }
  const models = { items: uploaded.data?.items ?? [], upload };
  const submit = submitting(work, async (form) => {
    if (uploading.current) throw new Error("the model is still being uploaded: start the job when it shows in the list");
    const { workload } = await read(schema, form);
    if (!workload) throw new Error(`choose ${kind === "model" ? "a file of texts or " : ""}a length file, or paste some lengths`);
    const number = (text) => (text === "" ? null : Number(text));
    const budget = { trials: number(form.trials), seconds: number(form.seconds) };
    const search = { budget, devices: form.device ? [form.device] : [], threads: Number(form.threads), strategy: form.strategy };
    const request = { workload, ...search, compare: Boolean(form.compare), labels: labelsOf(form.labels) };
    const job = await post("/v1/jobs", request, { "Idempotency-Key": draft.idempotencyKey(request) });
    draft.save({ sent: true });
    location.assign(`/jobs/${job.id}`);
  });
  const { file, pasted } = form.current?.elements ?? {};
  function dropFile() {
    const { file } = form.current.elements;
    if (!file.value) return;
    file.value = "";
    draft.note(file);
    edited();
  }
  const group = (label, names) => names.length > 0 && html`<optgroup label=${label}>${names.map((name) => html`<option value=${name}>${name}</option>`)}</optgroup>`;
  return html`
    <${Heading} title="New job" trail=${html`<a href="/">Jobs</a> / new`} detail="Search for the fastest kernel for one operator, on the lengths that it will meet." />
    <form class="grid" ref=${form} onSubmit=${submit} onInput=${(event) => draft.note(event.target)}>
      <${Card} wide title="Operator">
        <div class="fields" onChange=${edited}>
          <${Field} label="Kind">
            <select name="kind" value=${kind} onChange=${(event) => setKind(event.target.value)}>
              ${Object.keys(schema.discriminator.mapping).map((name) => html`<option value=${name}>${words(name)}</option>`)}
            </select>
          <//>
          ${fieldsOf(schema, kind).map((field) => html`<${OperatorField} key="${kind}.${field.name}" models=${models} ...${field} />`)}
        </div>
      <//>
      ${kind === "model" && html`<${Texts} edited=${edited} />`}
      <${Card} title="Lengths" hint=${kind === "model" && "Without texts, or to replace their lengths."}>
        <div class="fields" onChange=${edited}>
          <${Field} wide label="Length file" hint="Text, CSV, JSON, .npy or Parquet, or a kernel's own record."><input type="file" name="file" /><//>
          <${Field} wide label="Or paste lengths"><textarea name="pasted" rows="2" placeholder="12, 40, 7, 31" onInput=${dropFile}></textarea><//>
          ${file?.value && pasted.value.trim() && html`
            <p class="notice warn wide" role="status">The file is used, and not what is pasted. <button type="button" class="small" onClick=${dropFile}>Use what is pasted</button></p>`}
          <${Field} label="Column" hint="A name, or ARGUMENT=COLUMN pairs."><input name="column" placeholder="automatic" /><//>
          <${Field} label="Batch size" hint="32, or 1,8,64, or 1:90,64:10."><input name="batch_size" placeholder="automatic" /><//>
        </div>
      <//>
      <${Card} title="Preview"><${Preview} ...${preview} /><//>
      <${Card} wide title="Search" hint="It ends with whichever budget runs out first.">
        <div class="fields">
          <${Field} label="Trials"><input type="number" name="trials" min="0" defaultValue="64" /><//>
          <${Field} label="Seconds"><input type="number" name="seconds" min="1" placeholder="no limit" /><//>
          <${Field} label="Threads"><input type="number" name="threads" min="1" defaultValue="1" required /><//>
          <${Field} label="Device">
            <select name="device">
              <option value="">any</option>
              ${group("Classes", [...new Set(boards.map((board) => board.device_class))])}
              ${group("Boards", boards.map((board) => board.name))}
            </select>
          <//>
          <${Field} label="Strategy"><select name="strategy"><option value="model">cost model</option><option>random</option></select><//>
          <label class="check wide"><input type="checkbox" name="compare" />Compare the winner with ONNX Runtime and PyTorch</label>
          <${Field} wide label="Labels" hint="Optional, to find the job by. KEY=VALUE, one a line.">
            <textarea name="labels" rows="2" spellcheck=${false} placeholder="team=search"></textarea>
          <//>
        </div>
      <//>
      <div class="wide"><${Problem} error=${work.error} /><button class="primary" aria-busy=${work.busy}>Start job</button></div>
    </form>`;
}

// The form that starts a job. An operator's fields come from the service's schema.
import { address, may, post, useData } from "../api.js";
import { Histogram } from "../charts.js";
import { count, percent, short, words } from "../format.js";
import { Card, Empty, Field, Heading, Pending, Problem, submitting, useWork } from "../parts.js";
import { html, useEffect, useRef, useState, useTitle } from "../view.js";

const SUGGESTED = {
  heads: 8,
  head_dim: 64,
  in_features: 384,
  out_features: 1536,
  features: 384,
  groups: 8,
  dims: '{"i": "offsets", "d": 128}',
  inputs: '{"x": ["i", "d"]}',
  compute: '["out[b,d] = mean(i, x[i,d] * x[i,d])"]',
};

/** The fields of one kind of operator, required ones first. */
function fieldsOf(schema, kind) {
  const resolved = (node) => (node.$ref ? schema.$defs[node.$ref.split("/").pop()] : node);
  const { properties, required } = resolved({ $ref: schema.discriminator.mapping[kind] });
  const fields = Object.entries(properties).filter(([name]) => name !== "kind").map(([name, property]) => {
    const node = resolved((property.anyOf ?? [property]).find((node) => node.type !== "null") ?? { const: null });
    return { name, node, fallback: property.default, required: required.includes(name) };
  });
  const rank = ({ required, node }) => (required ? 0 : node.type === "boolean" ? 2 : 1);
  return fields.filter(({ node }) => !("const" in node)).sort((a, b) => rank(a) - rank(b));
}

const isNumber = (node) => node.type === "integer" || node.type === "number";

function ModelField(common) {
  const models = useData("/v1/models?limit=1000").data?.items ?? [];
  return html`
    <${Field} label="Model" hint="One that ragtune model, or POST /v1/models, has uploaded.">
      <select ...${common}>${models.map((model) => html`<option value=${model.digest}>${model.name} (${short(model.digest)})</option>`)}</select>
    <//>`;
}

function OperatorField({ name, node, fallback, required }) {
  const common = { name: `operator.${name}`, required };
  if (name === "digest") return html`<${ModelField} ...${common} />`;
  if (node.type === "boolean") {
    return html`<label class="check"><input type="checkbox" name=${common.name} defaultChecked=${fallback} />${name}</label>`;
  }
  const options = node.enum?.filter((value) => value !== fallback).map((value) => html`<option>${value}</option>`);
  const input = options ? html`<select ...${common}>${!required && html`<option value="">${fallback ?? "automatic"}</option>`}${options}</select>`
    : isNumber(node) ? html`<input ...${common} type="number" step=${node.type === "integer" ? 1 : "any"} min=${node.minimum}
        placeholder=${fallback ?? "automatic"} defaultValue=${required ? SUGGESTED[name] : undefined} />`
    : node.type === "string" ? html`<input ...${common} placeholder="none" />`
    : html`<textarea ...${common} rows="2" spellcheck=${false} defaultValue=${SUGGESTED[name] ?? ""}></textarea>`;
  return html`<${Field} label=${name} wide=${input.type === "textarea"} hint=${input.type === "textarea" && "As JSON."}>${input}<//>`;
}

function operatorOf(schema, form) {
  const operator = { kind: form.kind };
  for (const { name, node } of fieldsOf(schema, form.kind)) {
    const text = form[`operator.${name}`];
    try {
      if (node.type === "boolean") operator[name] = Boolean(text);
      else if (text) operator[name] = isNumber(node) ? Number(text) : node.type === "string" ? text : JSON.parse(text);
    } catch (error) {
      throw new Error(`the field ${name} is not valid JSON: ${error.message}`);
    }
  }
  return operator;
}

function batchSizeOf(text) {
  const parts = text.split(",").map((part) => part.split(":").map((number) => Number(number.trim() || NaN)));
  if (parts.flat().some(Number.isNaN)) throw new Error(`the batch size takes 32, 1,8,64 or 1:90,64:10, not “${text}”`);
  return Object.fromEntries(parts.map(([size, weight]) => [size, weight ?? 1]));
}

async function workloadOf(schema, form) {
  const file = form.file.name ? form.file : form.pasted.trim() && new File([form.pasted], "the pasted text");
  if (!file) return null;
  const pairs = form.column.includes("=") ? form.column.split(",").map((pair) => pair.split("=").map((name) => name.trim())) : [];
  const columns = pairs.length ? { argument: pairs.map((pair) => pair[0]), column: pairs.map((pair) => pair[1]) } : { column: form.column };
  const shapes = await post(address("/v1/dashboard/lengths", { name: file.name, ...columns }), file);
  if (form.batch_size.trim()) shapes.batch_size = batchSizeOf(form.batch_size);
  return { operator: operatorOf(schema, form), shapes };
}

function Preview({ lengths, error }) {
  if (error) return html`<${Problem} error=${error} />`;
  if (!lengths) return html`<${Empty} title="No lengths yet"><p>Choose a file or paste some, and their histogram shows here.</p><//>`;
  const [first] = lengths.arguments;
  return html`
    <${Histogram} lengths=${first} />
    <p role="status">${first.count ? `${count(first.count)} lengths` : "Lengths"} from ${count(first.min)} to ${count(first.max)}.
      ${" "}Padding would waste <b>${percent(lengths.padding_waste)}</b> of the rows.</p>`;
}

export function NewJob() {
  useTitle("New job");
  const { data: schema, error } = useData("/v1/dashboard/operators");
  const boards = useData("/v1/devices?limit=1000").data?.items.filter((board) => board.state !== "offline") ?? [];
  const [kind, setKind] = useState("attention");
  const [preview, setPreview] = useState({});
  const [edits, setEdits] = useState(0);
  const form = useRef();
  const work = useWork();
  useEffect(() => {
    if (!edits) return;
    let current = true;
    workloadOf(schema, Object.fromEntries(new FormData(form.current)))
      .then(async (workload) => ({ lengths: workload && (await post("/v1/dashboard/preview", workload)) }))
      .catch((error) => ({ error }))
      .then((found) => current && setPreview(found));
    return () => void (current = false);
  }, [edits]);
  if (!may("user")) return html`<p class="notice warn">Starting a job needs a token with the user role.</p>`;
  if (!schema) return html`<${Pending} error=${error} />`;

  const submit = submitting(work, async (form) => {
    const workload = await workloadOf(schema, form);
    if (!workload) throw new Error("choose a length file, or paste some lengths");
    const number = (text) => (text === "" ? null : Number(text));
    const budget = { trials: number(form.trials), seconds: number(form.seconds) };
    const devices = form.device ? [form.device] : [];
    const job = await post("/v1/jobs", { workload, budget, devices, threads: Number(form.threads), strategy: form.strategy });
    location.assign(`/jobs/${job.id}`);
  });
  const edited = () => setEdits((count) => count + 1);
  const group = (label, names) => names.length > 0 && html`<optgroup label=${label}>${names.map((name) => html`<option value=${name}>${name}</option>`)}</optgroup>`;
  return html`
    <${Heading} title="New job" trail=${html`<a href="/">Jobs</a> / new`} detail="Search for the fastest kernel for one operator, on the lengths that it will meet." />
    <form class="grid" ref=${form} onSubmit=${submit}>
      <${Card} wide title="Operator">
        <div class="fields" onChange=${edited}>
          <${Field} label="Kind">
            <select name="kind" value=${kind} onChange=${(event) => setKind(event.target.value)}>
              ${Object.keys(schema.discriminator.mapping).map((name) => html`<option value=${name}>${words(name)}</option>`)}
            </select>
          <//>
          ${fieldsOf(schema, kind).map((field) => html`<${OperatorField} key="${kind}.${field.name}" ...${field} />`)}
        </div>
      <//>
      <${Card} title="Lengths">
        <div class="fields" onChange=${edited}>
          <${Field} wide label="Length file" hint="Text, CSV, JSON, .npy or Parquet, or a kernel's own record."><input type="file" name="file" /><//>
          <${Field} wide label="Or paste lengths"><textarea name="pasted" rows="2" placeholder="12, 40, 7, 31"></textarea><//>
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
        </div>
      <//>
      <div class="wide"><${Problem} error=${work.error} /><button class="primary" aria-busy=${work.busy}>Start job</button></div>
    </form>`;
}

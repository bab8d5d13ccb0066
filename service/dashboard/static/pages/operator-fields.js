// An operator's fields in the form for a new job. They come from the service's schema.
import { short } from "../format.js";
import { Field, Problem, useWork } from "../parts.js";
import { html } from "../view.js";

const SUGGESTED = {
  heads: 8,
  head_dim: 64,
  in_features: 384,
  out_features: 1536,
  features: 384,
  groups: 8,
  page_size: 16,
  experts: 8,
  top_k: 2,
  hidden: 768,
  rows: 100000,
  dims: '{"i": "offsets", "d": 128}',
  inputs: '{"x": ["i", "d"]}',
  compute: '["out[b,d] = mean(i, x[i,d] * x[i,d])"]',
};

/** Left empty, these are off. The others that have no default follow from the rest. */
const OPTIONAL = ["weights", "softcap", "window"];

/** The form fills these from a file of texts, and the quality beside it. */
const FROM_TEXTS = ["calibration", "texts", "quality"];

/** The fields of one kind of operator, required ones first. */
export function fieldsOf(schema, kind) {
  const resolved = (node) => (node.$ref ? schema.$defs[node.$ref.split("/").pop()] : node);
  const { properties, required } = resolved({ $ref: schema.discriminator.mapping[kind] });
  const fields = Object.entries(properties).filter(([name]) => name !== "kind" && !FROM_TEXTS.includes(name)).map(([name, property]) => {
    const node = resolved((property.anyOf ?? [property]).find((node) => node.type !== "null") ?? { const: null });
    return { name, node, fallback: property.default, required: required.includes(name) };
  });
  const rank = ({ required, node }) => (required ? 0 : node.type === "boolean" ? 2 : 1);
  return fields.filter(({ node }) => !("const" in node)).sort((a, b) => rank(a) - rank(b));
}

const isNumber = (node) => node.type === "integer" || node.type === "number";

/** `models` has the list, and `upload` for one more. */
function ModelField({ models, ...common }) {
  const work = useWork();
  const upload = ({ target }) => target.files[0] && work.run(() => models.upload(target.files[0]).finally(() => (target.value = "")));
  return html`
    <${Field} label="Model" hint=${models.items.length ? "One that has been uploaded." : "None has been uploaded yet."}>
      <select ...${common}>${models.items.map((model) => html`<option key=${model.digest} value=${model.digest}>${model.name} (${short(model.digest)})</option>`)}</select>
    <//>
    <${Field} wide label="Or upload one" hint=${work.busy ? "Uploading and importing it. A large one takes minutes…" : "An ONNX file, or a zip of a Hugging Face folder."}>
      <input type="file" accept=".onnx,.zip" disabled=${work.busy} aria-busy=${work.busy} onChange=${upload} />
    <//>
    ${work.error && html`<div class="wide"><${Problem} error=${work.error} /></div>`}`;
}

export function OperatorField({ name, node, fallback, required, models }) {
  const common = { name: `operator.${name}`, required };
  if (name === "digest") return html`<${ModelField} models=${models} ...${common} />`;
  if (node.type === "boolean") {
    return html`<label class="check"><input type="checkbox" name=${common.name} defaultChecked=${fallback} />${name}</label>`;
  }
  const unset = fallback ?? (OPTIONAL.includes(name) ? "none" : "automatic");
  const options = node.enum?.filter((value) => value !== fallback).map((value) => html`<option>${value}</option>`);
  const input = options ? html`<select ...${common}>${!required && html`<option value="">${unset}</option>`}${options}</select>`
    : isNumber(node) ? html`<input ...${common} type="number" step=${node.type === "integer" ? 1 : "any"} min=${node.minimum}
        placeholder=${unset} defaultValue=${required ? SUGGESTED[name] : undefined} />`
    : node.type === "string" ? html`<input ...${common} placeholder="none" />`
    : html`<textarea ...${common} rows="2" spellcheck=${false} defaultValue=${SUGGESTED[name] ?? ""}></textarea>`;
  return html`<${Field} label=${name} wide=${input.type === "textarea"} hint=${input.type === "textarea" && "As JSON."}>${input}<//>`;
}

export function operatorOf(schema, form) {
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

// The commands and the lines of Python that pages offer for copying.
import { session } from "./api.js";
import { quoted } from "./format.js";
import { Card, Code } from "./parts.js";
import { html } from "./view.js";

export const server = `--server ${quoted(location.origin)}`;
export const withToken = () => (session.open ? "" : ", with your token in RAGTUNE_TOKEN");

const TEXT_CALLS = {
  embed: 'vectors = model.embed(["a text", "another"])',
  score: 'scores = model.score([("a query", "a passage")])',
  classify: 'labels = model.classify(["a text", "another"])',
  tag: 'entities = model.tag(["a text", "another"])',
  embed_sparse: 'weights = model.embed_sparse(["a text", "another"])',
  embed_tokens: 'vectors = model.embed_tokens(["a text", "another"])',
};

function named(names) {
  const isPlain = names.every((name) => /^[A-Za-z_]\w*$/.test(name));
  return isPlain ? names.map((name) => `${name}=${name}`).join(", ") : `**{name: inputs[name] for name in ${JSON.stringify(names)}}`;
}

/** `fetch` gives the command that saves the bundle in a file. */
export function Usage({ kind, call, fetch }) {
  const [file, loaded] = [`${kind}.ragtune`, kind === "model" ? "model" : "kernel"];
  const load = `ragtune.load("${file}"${call.device ? `, device="${call.device}"` : ""})`;
  const python = [
    "import ragtune",
    `${loaded} = ${load}${call.constants.length ? `.bind(${named(call.constants)})` : ""}`,
    `out = ${loaded}(${named(call.arguments)}${call.out ? `, out=${call.out}` : ""})`,
    TEXT_CALLS[call.text_method],
  ];
  return html`
    <${Card} wide title="Use it" hint="Fetch the bundle${withToken()}. It then runs with no compiler and no server.">
      <${Code} label="the command" text=${fetch(file)} />
      <${Code} label="the Python lines" text=${python.filter(Boolean).join("\n")} />
    <//>`;
}

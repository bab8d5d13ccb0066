// Moving history in and out, and pruning it.
import { address, download, may, post } from "../api.js";
import { bytes, count, plural } from "../format.js";
import { Action, Card, Code, Field, Heading, Problem, submitting, useWork } from "../parts.js";
import { html, useState, useTitle } from "../view.js";

const NeedsAdmin = () => html`<p class="notice warn">This needs a token with the admin role.</p>`;

function Export() {
  const save = (format) => () => download(address("/v1/history", { format }), `ragtune-history.${format}`);
  return html`
    <${Card} wide title="Export" hint="JSON lines hold finished jobs, their trials, and the bests with their binaries. CSV has a row for each trial.">
      <div class="actions"><${Action} label="Export history" kind="primary" act=${save("jsonl")} /><${Action} label="Export CSV" act=${save("csv")} /></div>
      <${Code} label="the command" text="ragtune export --server ${location.origin} --out history.jsonl.gz" />
    <//>`;
}

function Import() {
  const [added, setAdded] = useState();
  const work = useWork();
  const submit = submitting(work, async ({ file }) => {
    setAdded(null);
    setAdded(await post(address("/v1/history", { name: file.name }), file));
  });
  const parts = Object.entries(added ?? {}).filter(([, total]) => total).map(([name, total]) => `${name} ${count(total)}`);
  return html`
    <${Card} title="Import" hint="What is here already is left as it is. A history holds native code: import only one that you trust.">
      ${!may("admin") ? html`<${NeedsAdmin} />` : html`
        <form class="stack" onSubmit=${submit}>
          <${Field} label="History file" hint="An export, plain or in gzip."><input type="file" name="file" required /><//>
          <div><button aria-busy=${work.busy}>Import</button></div>
          <${Problem} error=${work.error} />
          ${added && html`<p class="notice good" role="status">${parts.length ? `Added: ${parts.join(", ")}.` : "Nothing was added: all of it is here already."}</p>`}
        </form>`}
    <//>`;
}

function Prune() {
  const [state, setState] = useState({});
  const work = useWork();
  const preview = submitting(work, async (form) => {
    const request = { older_than_days: Number(form.days), keep_trials: Boolean(form.keep) };
    setState({ request, found: await post("/v1/history/prune", { ...request, dry_run: true }) });
  });
  const { request, found } = state;
  const amounts = found && `${plural(found.trials, "trial")} and ${count(found.binaries)} ${found.binaries === 1 ? "binary" : "binaries"} (${bytes(found.bytes)})`;
  return html`
    <${Card} title="Prune" hint="Every best, past or present, stays with its binary, and so does each job's result.">
      ${!may("admin") ? html`<${NeedsAdmin} />` : html`
        <form class="stack" onSubmit=${preview} onInput=${() => setState({})}>
          <${Field} label="Jobs that ended more than this many days ago"><input type="number" name="days" min="0" step="any" defaultValue="30" required /><//>
          <label class="check"><input type="checkbox" name="keep" />Keep the trials, and delete only their binaries</label>
          <div><button aria-busy=${work.busy}>Preview</button></div>
        </form>
        <${Problem} error=${work.error} />
        ${found && html`<p class="notice ${request ? "warn" : "good"}" role="status">${request ? "This would delete" : "Deleted"} ${amounts}.</p>`}
        ${request && found.trials + found.binaries > 0 && html`
          <div><${Action} label="Prune" role="admin" kind="danger" ask="Delete them for good?" act=${async () => setState({ found: await post("/v1/history/prune", request) })}>
            <p>${amounts} will be deleted. Later searches cannot learn from deleted trials.</p>
          <//></div>`}`}
    <//>`;
}

export function History() {
  useTitle("History");
  return html`
    <${Heading} title="History" detail="Move results between services, and keep the database small." />
    <div class="grid"><${Export} /><${Import} /><${Prune} /></div>`;
}

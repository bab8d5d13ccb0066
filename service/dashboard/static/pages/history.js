// Moving history in and out, and pruning it.
import { address, download, may, post } from "../api.js";
import { bytes, count, plural, short } from "../format.js";
import { Action, Card, Code, Field, Heading, Problem, submitting, useWork } from "../parts.js";
import { server, withToken } from "../usage.js";
import { html, useState, useTitle } from "../view.js";

const JOBS_SHOWN = 30;

const NeedsAdmin = () => html`<p class="notice warn">This needs a token with the admin role.</p>`;

function Export() {
  const save = (format) => () => download(address("/v1/history", { format }), `ragtune-history.${format}`);
  return html`
    <${Card} wide title="Export" hint="JSON lines hold finished jobs, their trials, and the bests with their binaries. CSV has a row for each trial.">
      <div class="actions"><${Action} label="Export history" kind="primary" act=${save("jsonl")} /><${Action} label="Export CSV" act=${save("csv")} /></div>
      <p class="muted small">From a terminal${withToken()}:</p>
      <${Code} label="the command" text="ragtune export ${server} --out history.jsonl.gz" />
    <//>`;
}

function Imported({ skipped_trials, skipped_changes, ...added }) {
  const parts = Object.entries(added).filter(([, total]) => total).map(([name, total]) => `${name} ${count(total)}`);
  const skipped = [
    skipped_trials && `Skipped ${plural(skipped_trials, "trial")}, pruned here.`,
    skipped_changes && `Skipped ${plural(skipped_changes, "change")} to what is served (a pin, a promotion or a rollback), as other changes were made here.`,
  ].filter(Boolean);
  const gain = parts.length ? `Added: ${parts.join(", ")}.` : `Nothing was added${skipped.length ? "" : ": all of it is here already"}.`;
  return html`<p class="notice ${skipped.length ? "warn" : "good"}" role="status">${[gain, ...skipped].join(" ")}</p>`;
}

function Import() {
  const [added, setAdded] = useState();
  const work = useWork();
  const submit = submitting(work, async ({ file }) => {
    setAdded(null);
    setAdded(await post(address("/v1/history", { name: file.name }), file));
  });
  return html`
    <${Card} title="Import" hint="What is here already is left as it is. A history holds native code: import only one that you trust.">
      ${!may("admin") ? html`<${NeedsAdmin} />` : html`
        <form class="stack" onSubmit=${submit}>
          <${Field} label="History file" hint="An export, plain or in gzip."><input type="file" name="file" required /><//>
          <div><button aria-busy=${work.busy}>Import</button></div>
          <${Problem} error=${work.error} />
          ${added && html`<${Imported} ...${added} />`}
        </form>`}
    <//>`;
}

const Skipped = ({ ids }) => html`
  <p class="small">${plural(ids.length, "job")} left alone, since a job is tuning the same operator:
    ${ids.slice(0, JOBS_SHOWN).map((id) => html`${" "}<a href="/jobs/${id}">${short(id)}</a>`)}${ids.length > JOBS_SHOWN && " …"}</p>`;

function Prune() {
  const [state, setState] = useState({});
  const work = useWork();
  const preview = submitting(work, async (form) => {
    const request = { older_than_days: Number(form.days), keep_trials: Boolean(form.keep), details: true };
    setState({ request, found: await post("/v1/history/prune", { ...request, dry_run: true }) });
  });
  const { request, found } = state;
  const amounts = found && `${plural(found.trials, "trial")} and ${count(found.binaries)} ${found.binaries === 1 ? "binary" : "binaries"} (${bytes(found.bytes)})`;
  const models = found?.deleted_models.map((model) => `${model.name} (${short(model.digest)})`) ?? [];
  const uploads = models.length > 0 && ` That includes ${plural(models.length, "uploaded model")} with no result: ${models.join(", ")}.`;
  const prune = async () => {
    const expected = { trials: found.trials, models: found.deleted_models.map((model) => model.digest) };
    setState({ found: await post("/v1/history/prune", { ...request, expected }) });
  };
  return html`
    <${Card} title="Prune" hint="Every best, past or present, stays with its binary, and so does each job's result.">
      ${!may("admin") ? html`<${NeedsAdmin} />` : html`
        <form class="stack" onSubmit=${preview} onInput=${() => setState({})}>
          <${Field} label="Jobs that ended more than this many days ago"><input type="number" name="days" min="0" step="any" defaultValue="30" required /><//>
          <label class="check"><input type="checkbox" name="keep" />Keep the trials, and delete only their binaries</label>
          <div><button aria-busy=${work.busy}>Preview</button></div>
        </form>
        <${Problem} error=${work.error} />
        ${found && html`<p class="notice ${request ? "warn" : "good"}" role="status">${request ? "This would delete" : "Deleted"} ${amounts}.${uploads}</p>`}
        ${found?.skipped_jobs.length > 0 && html`<${Skipped} ids=${found.skipped_jobs} />`}
        ${request && found.trials + found.binaries + found.models > 0 && html`
          <div><${Action} label="Prune" role="admin" kind="danger" ask="Delete them for good?" act=${prune}>
            <p>${amounts} will be deleted.${uploads} Later searches cannot learn from deleted trials.</p>
          <//></div>`}`}
    <//>`;
}

export function History() {
  useTitle("History");
  return html`
    <${Heading} title="History" detail="Move results between services, and keep the database small." />
    <div class="grid"><${Export} /><${Import} /><${Prune} /></div>`;
}

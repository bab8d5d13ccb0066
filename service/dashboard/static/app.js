// The frame around every page, and signing in.
import { get, session } from "./api.js";
import { Devices } from "./pages/devices.js";
import { History } from "./pages/history.js";
import { Job } from "./pages/job.js";
import { Jobs } from "./pages/jobs.js";
import { NewJob } from "./pages/new-job.js";
import { Workload } from "./pages/workload.js";
import { Workloads } from "./pages/workloads.js";
import { Code, Field, Pending, Problem, submitting, useWork } from "./parts.js";
import { html, render, useEffect, useState, useTitle } from "./view.js";

const root = document.getElementById("app");
const [section, key] = location.pathname.split("/").slice(1);
const SECTIONS = { jobs: Jobs, workloads: Workloads, devices: Devices, history: History };
const Page = key ? { jobs: Job, workloads: Workload }[section] : { ...SECTIONS, new: NewJob }[section || "jobs"];

function SignIn({ enter, why }) {
  useTitle("Sign in");
  const work = useWork();
  const submit = submitting(work, async (fields) => {
    const token = fields.token.trim();
    if (!/^[!-~]+$/.test(token)) throw new Error("the token holds characters that no token has");
    const caller = await get("/v1/whoami", { token });
    localStorage.setItem("token", token);
    enter(caller);
  });
  return html`
    <form class="card narrow" onSubmit=${submit}>
      <h1>Sign in</h1>
      ${why && !work.error && html`<p class="notice warn" role="alert">${why}</p>`}
      <${Field} label="Token" hint="It stays in this browser until you sign out.">
        <input name="token" type="password" autocomplete="off" required autofocus />
      <//>
      <${Problem} error=${work.error} />
      <button class="primary">Sign in</button>
      <p class="muted small">An admin makes one, on the service's machine:</p>
      <${Code} label="the command" text="ragtune token create --role user --name NAME" />
    </form>`;
}

async function whoIsCalling() {
  const { needs_token } = await get("/session");
  return needs_token && !localStorage.getItem("token") ? {} : get("/v1/whoami");
}

/** The page goes first: until the reload, it would go on asking without a token. */
function signOut() {
  render(null, root);
  localStorage.removeItem("token");
  location.reload();
}

function switchTheme() {
  localStorage.setItem("theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  dispatchEvent(new Event("themechoice"));
}

function App() {
  const [caller, setCaller] = useState();
  const [error, setError] = useState();
  useEffect(() => {
    addEventListener("signedout", () => {
      const why = localStorage.getItem("token") ? "Your token has been revoked, or is unknown here. Sign in with another." : "This service now needs a token.";
      localStorage.removeItem("token");
      setCaller((last) => ({ why: last?.why ?? why }));
    });
    whoIsCalling().then(setCaller, setError);
  }, []);
  Object.assign(session, caller);
  const current = section in SECTIONS ? section : "jobs";
  const link = (name) => html`
    <a href=${name === "jobs" ? "/" : `/${name}`} aria-current=${name === current && "page"}>${name[0].toUpperCase() + name.slice(1)}</a>`;
  return html`
    <a class="skip" href="#main">Skip to the content</a>
    <header class="top">
      <a class="brand" href="/"><img src="/static/logo.svg" alt="" width="26" height="26" />ragtune</a>
      <nav aria-label="Sections">${Object.keys(SECTIONS).map(link)}</nav>
      <div class="actions">
        ${caller?.role && !caller.open && html`
          <span class="muted small who">${caller.name} · ${caller.role}</span>
          <button class="quiet" onClick=${signOut}>Sign out</button>`}
        <button class="quiet icon" aria-label="Switch between light and dark" title="Light or dark" onClick=${switchTheme}>
          <svg viewBox="0 0 20 20" width="18" height="18" aria-hidden="true">
            <circle cx="10" cy="10" r="7.5" fill="none" stroke="currentColor" stroke-width="1.6" />
            <path d="M10 2.5a7.5 7.5 0 0 1 0 15z" fill="currentColor" />
          </svg>
        </button>
      </div>
    </header>
    <main id="main" tabindex="-1">
      ${!caller ? html`<${Pending} error=${error} />` : caller.role ? html`<${Page} id=${key} />` : html`<${SignIn} enter=${setCaller} why=${caller.why} />`}
    </main>`;
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, textarea, select, dialog")) return;
  const target = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (!target) return;
  event.preventDefault();
  target.matches("input") ? target.focus() : target.click();
});

render(html`<${App} />`, root);

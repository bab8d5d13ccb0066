// Calls to the service.
import { useEffect, useRef, useState } from "./view.js";

const RETRY_MS = 3000;

export const session = { role: null, name: null, open: false };
const ROLES = ["reader", "user", "admin"];
export const may = (role) => ROLES.indexOf(session.role) >= ROLES.indexOf(role);

export function address(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((one) => [name, one]));
  const given = pairs.filter(([, value]) => value !== undefined && value !== null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** In gzip, a much larger file fits within the limit on a request. */
async function packed(file) {
  const [first, second] = new Uint8Array(await file.slice(0, 2).arrayBuffer());
  if (first === 0x1f && second === 0x8b) return file;
  return new Response(file.stream().pipeThrough(new CompressionStream("gzip"))).blob();
}

export async function send(path, { method = "GET", body, token = localStorage.getItem("token"), headers = {}, pack = true } = {}) {
  if (token) headers.Authorization = `Bearer ${token}`;
  if (body) headers["Content-Type"] = body instanceof Blob ? "application/octet-stream" : "application/json";
  const content = !(body instanceof Blob) ? JSON.stringify(body) : pack ? await packed(body) : body;
  const response = await fetch(path, { method, headers, body: content }).catch(() => {
    throw new Error("the service does not answer");
  });
  if (response.ok) return response;
  if (response.status === 401 && token === localStorage.getItem("token")) dispatchEvent(new Event("signedout"));
  const problem = await response.json().catch(() => ({}));
  throw Object.assign(new Error(problem.detail ?? `the service answered ${response.status}`), { status: response.status });
}

export const get = async (path, options) => (await send(path, options)).json();
export const post = (path, body, headers) => get(path, { method: "POST", body, headers });

/** A plain link could not carry the token. */
export async function download(path, name) {
  const href = URL.createObjectURL(await (await send(path)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * What a path answers. It is asked again `every(data)` milliseconds later, when `version` changes, and on `reload()`.
 * The last answer stays on show meanwhile, and only one request is out at a time. A page holds still under a dialog.
 */
export function useData(path, { every = () => null, version } = {}) {
  const [state, setState] = useState({});
  const reload = useRef(() => {});
  useEffect(() => {
    let timer, busy, again, left;
    async function load() {
      clearTimeout(timer);
      if (!path || left) return;
      if (busy) return void (again = true);
      [busy, again] = [true, false];
      const started = performance.now();
      let pause;
      try {
        const data = await get(path);
        if (!left) setState({ data });
        pause = every(data);
      } catch (error) {
        const lasting = error.status < 500 && error.status !== 429;
        if (!left) setState((last) => ({ data: lasting ? undefined : last.data, error }));
        pause = lasting ? null : RETRY_MS;
      }
      busy = false;
      if (again) timer = setTimeout(load, performance.now() - started);
      else if (pause) timer = setTimeout(whenVisible, pause);
    }
    const whenVisible = () => ((document.hidden || document.querySelector("dialog[open]")) && !left ? (timer = setTimeout(whenVisible, 500)) : load());
    reload.current = load;
    load();
    return () => void (left = true);
  }, [path]);
  const seen = useRef(version);
  useEffect(() => {
    if (seen.current !== version) reload.current();
    seen.current = version;
  }, [version]);
  return { ...state, reload: () => reload.current() };
}

// Preact, with htm's templates in place of a build step. What is put into a template becomes text, never markup.
export const html = htm.bind(preact.h);
export const { render } = preact;
export const { useEffect, useId, useRef, useState } = preactHooks;

/** The address's query as state, so that a link shows what its sender saw. */
export function useQuery() {
  const read = () => Object.fromEntries(new URLSearchParams(location.search));
  const [query, setQuery] = useState(read);
  const change = (changes) => {
    const kept = Object.entries({ ...read(), ...changes }).filter(([, value]) => value);
    history.replaceState(null, "", location.pathname + (kept.length ? `?${new URLSearchParams(kept)}` : ""));
    setQuery(read());
  };
  return [query, change];
}

export function useTitle(title) {
  useEffect(() => {
    if (title) document.title = `${title} · ragtune`;
  }, [title]);
}

/** A page that was reached by a short id shows the whole one in its address. */
export function useWholeId(id) {
  useEffect(() => {
    if (id) history.replaceState(null, "", location.pathname.replace(/[^/]+$/, id) + location.search + location.hash);
  }, [id]);
}

// What has been typed into a form. It outlives the fields, the page and a sign-in, until the tab is closed.
import { useEffect, useRef } from "./view.js";

const LARGEST_FILE = 1 << 19;

const random = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const isFresh = () => performance.getEntriesByType("navigation")[0]?.type === "navigate";

/** FNV-1a. Browsers have no digest on plain HTTP to another machine. */
function fingerprint(text) {
  let hash = 0x811c9dc5;
  for (let at = 0; at < text.length; at++) hash = Math.imul(hash ^ text.charCodeAt(at), 0x01000193);
  return hash >>> 0;
}

/** A file as JSON. A large one is not kept, and must be chosen again. */
async function packed(file) {
  if (!file || file.size > LARGEST_FILE) return undefined;
  return { name: file.name, bytes: Array.from(new Uint8Array(await file.arrayBuffer()), (byte) => String.fromCharCode(byte)).join("") };
}

function unpacked({ name, bytes }) {
  const chosen = new DataTransfer();
  chosen.items.add(new File([Uint8Array.from(bytes, (character) => character.charCodeAt(0))], name));
  return chosen.files;
}

class Draft {
  constructor(name) {
    this.name = name;
    const stored = JSON.parse(sessionStorage.getItem(name));
    this.kept = stored && !(stored.sent && isFresh()) ? stored : { values: {}, nonce: random() };
    this.filled = new WeakSet();
    this.reopen();
    addEventListener("pageshow", () => this.reopen());
  }

  /** Whoever comes back to a form that was sent, and sends it again, means to. */
  reopen() {
    if (this.kept.sent) this.save({ sent: false, nonce: random() });
  }

  save(changes) {
    Object.assign(this.kept, changes);
    try {
      sessionStorage.setItem(this.name, JSON.stringify(this.kept));
    } catch {
      sessionStorage.removeItem(this.name); // Too much was pasted to keep, and an older draft would mislead.
    }
  }

  async note(field) {
    if (!field.name) return;
    this.filled.add(field);
    const value = field.type === "file" ? await packed(field.files[0]) : field.type === "checkbox" ? field.checked : field.value;
    this.save({ values: { ...this.kept.values, [field.name]: value } });
  }

  /** Give a field this value, as soon as it can take it. */
  choose(form, name, value) {
    this.filled.delete(form.elements[name]);
    this.save({ values: { ...this.kept.values, [name]: value } });
  }

  /** Fill the fields that are new, and say whether there were any. A list waits until it has the option. */
  restore(form) {
    let isChanged = false;
    for (const field of form.elements) {
      const value = this.kept.values[field.name];
      if (value === undefined || this.filled.has(field)) continue;
      if (field.options && ![...field.options].some((option) => option.value === value)) continue;
      if (field.type === "file") field.files = unpacked(value);
      else field[field.type === "checkbox" ? "checked" : "value"] = value;
      this.filled.add(field);
      isChanged = true;
    }
    return isChanged;
  }

  /** The same for the same request, so that sending it again after a lost answer does nothing twice. */
  idempotencyKey(request) {
    this.save({});
    return `${this.kept.nonce}-${fingerprint(JSON.stringify(request))}`;
  }
}

/** `restored` is called when fields of the form have been filled from the draft. */
export function useDraft(name, form, restored) {
  const draft = useRef();
  draft.current ??= new Draft(name);
  useEffect(() => void (form.current && draft.current.restore(form.current) && restored()));
  return draft.current;
}

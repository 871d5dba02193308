// The page's one error message. It stands under the field that it is about, or else under the form.

import { ApiError } from "./api.js";

const byId = (id) => document.getElementById(id);
const [message, settings] = ["error", "settings"].map(byId);
const labelOf = (field) => field.labels[0].firstChild.textContent.trim();
let shown = null; // The error on show, and its field.

// Whether the server is away. Under a proxy, that is an error status.
export const isOutage = (error) => !(error instanceof ApiError) || [502, 503, 504].includes(error.status);

export const current = () => shown?.error;

export function show(error) {
  clear();
  const field = fieldOf(error);
  shown = { error, field };
  (field ?? byId("ask")).after(message);
  message.textContent = textOf(error);
  if (field) {
    byId("unlock").hidden &&= field.id !== "key";
    settings.parentElement.open ||= settings.contains(field);
    field.ariaInvalid = "true";
    field.setAttribute("aria-errormessage", message.id);
    field.focus();
  }
  message.scrollIntoView({ block: "nearest" });
}

export function clear() {
  if (shown?.field) shown.field.ariaInvalid = null;
  shown = null;
  message.textContent = "";
}

function fieldOf({ status, param, code }) {
  if (status === 401) return byId("key");
  const [name] = (param ?? "").split(".");
  if (name === "messages" || (!name && code === "context_length_exceeded")) return byId("prompt");
  return settings.elements.namedItem(name === "trace" ? "gen_length" : name);
}

function textOf(error) {
  if (!(error instanceof ApiError)) return `The server cannot be reached (${error.message}). Is it running?`;
  if (error.status === 401) {
    const cause = byId("key").value.trim() ? "The server refuses this API key." : "The server needs its API key.";
    return `${cause} Enter the one that it was started with.`;
  }
  if (error.param === "trace") return "The canvas is too long to trace (--max_reply_bytes). Shorten it, or lower Tries.";
  // The page's labels replace the API's field names, but not the server's flags.
  return error.message.replace(/(?<![-\w])[a-z_]+(\.\d+)?/g, (word) => {
    const field = settings.elements.namedItem(word.split(".")[0]);
    return field ? labelOf(field) : word;
  });
}

document.addEventListener("input", (event) => event.target === shown?.field && clear());

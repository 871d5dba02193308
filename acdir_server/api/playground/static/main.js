// The forms, and the run of one prompt under two methods.

import { ApiError, about, traced } from "./api.js";
import { Pane, element } from "./pane.js";
import { Player } from "./player.js";
import * as settings from "./settings.js";
import { compare } from "./trace.js";

const byId = (id) => document.getElementById(id);
const [prompt, key] = ["prompt", "key"].map(byId);
const player = new Player();
let server = null; // What the server last said of itself.
let running = null; // The AbortController of the run under way.
let typed = ""; // The user's own prompt, while an example stands in its place.

function report(error) {
  const isKnown = error instanceof ApiError;
  let message = isKnown ? error.message : `The server cannot be reached (${error.message}). Is it running?`;
  if (error.status === 401) {
    message = key.value ? "The server refuses this API key. Enter the one that it was started with." : "";
    byId("unlock").hidden = false;
    key.focus();
  }
  byId("error").textContent = message;
  byId("error").scrollIntoView({ block: "nearest" });
}

// The server may have restarted with other flags, so this comes before every run.
async function refresh() {
  const now = await about(key.value);
  byId("unlock").hidden = true;
  if (JSON.stringify(now) === JSON.stringify(server)) return;
  server = now;
  byId("model").textContent = now.model + (now.is_demo ? " · a small demo model, for arithmetic word problems only" : "");
  settings.offer(now);
  const buttons = now.examples.map((each) => element("button", each.name, { type: "button", onclick: () => tryExample(each) }));
  byId("examples").replaceChildren(...buttons);
  showNote();
}

async function connect() {
  try {
    await refresh();
    byId("error").textContent = "";
    prompt.focus();
  } catch (error) {
    report(error);
  }
}

const currentExample = () => server?.examples.find((each) => each.prompt === prompt.value);

// What an example says of the critic holds only under the default settings.
function showNote() {
  const example = currentExample();
  const notes = [example?.answer && `The right answer is ${example.answer}.`, settings.areDefaults() && example?.note];
  byId("note").textContent = notes.filter(Boolean).join(" ");
  byId("undo").hidden = !(example && typed);
}

function tryExample(example) {
  if (!currentExample()) typed = prompt.value.trim() && prompt.value;
  prompt.value = example.prompt;
  showNote();
  if (byId("ask").reportValidity()) run();
}

function setRunning(controller) {
  running = controller;
  byId("run").ariaDisabled = String(Boolean(controller));
  if (!controller && document.activeElement === byId("stop")) byId("run").focus();
  byId("stop").disabled = !controller;
}

async function run() {
  running?.abort();
  const mine = new AbortController();
  setRunning(mine);
  byId("error").textContent = byId("verdict").textContent = "";
  let panes = [];
  try {
    await refresh();
    mine.signal.throwIfAborted();
    // Both methods get one seed, so that under sampling too they differ only by what was remasked.
    const seed = Math.floor(Math.random() * 2 ** 31);
    const request = { seed, ...settings.read(), messages: [{ role: "user", content: prompt.value }] };
    panes = showPanes(request);
    // One after the other: in one batch each would slow the other, and in 16 bits it could change its answer.
    for (const pane of panes) {
      const alone = pane.method === "actor_only" && { max_tries: 1, trace_scores: false };
      for await (const choice of traced({ ...request, remask_method: pane.method, ...alone }, key.value, mine.signal)) {
        mine.signal.throwIfAborted();
        pane.take(choice);
        player.grow();
      }
    }
    conclude(panes);
  } catch (error) {
    for (const pane of panes) if (!pane.stats) pane.abandon(mine.signal.aborted ? "stopped" : "failed");
    if (!mine.signal.aborted) {
      byId("results").hidden = !panes[0]?.steps.length;
      report(error);
    }
  }
  if (running === mine) {
    setRunning(null);
    player.settle();
  }
}

function showPanes(request) {
  const methods = [...new Set([request.remask_method, "actor_only"])];
  const panes = methods.map((method) => new Pane(method, (count) => player.seek(count)));
  byId("panes").replaceChildren(...panes.map((pane) => pane.root));
  byId("seed").textContent = `Seed ${request.seed}`;
  byId("results").hidden = false;
  player.follow(panes);
  return panes;
}

function conclude([first, second]) {
  if (!second) {
    const hasCritic = server.remask_methods.includes("count_set");
    byId("verdict").textContent = hasCritic ? "Done." : "Done. This server has no critic to compare with.";
    return;
  }
  const pieces = compare(first.text, second.text);
  [first, second].forEach((pane, index) => pane.markDifferences(pieces[index]));
  const more = (name) => first.stats[name] - second.stats[name];
  const signed = (value, digits) => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(digits);
  const cost = `Passes ${signed(more("forward_passes"), 0)} and time ${signed(more("generation_elapsed_s"), 2)} s`;
  const outcome = first.text === second.text ? "The answers are the same." : "The answers differ where they are marked.";
  byId("verdict").textContent = `${outcome} ${cost}, against actor only.`;
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  if (!running) run();
};
byId("ask").oninput = showNote;
byId("stop").onclick = () => running?.abort();
byId("undo").onclick = () => {
  prompt.value = typed;
  showNote();
  prompt.focus();
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  connect();
};
prompt.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
};
// A failure here is left for the next run to report.
window.onfocus = () => server && refresh().catch(() => {});
connect();

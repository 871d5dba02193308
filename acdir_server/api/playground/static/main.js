// The forms, and the run of one prompt under two methods.

import { about, plan, traced } from "./api.js";
import { Pane, element } from "./pane.js";
import { Player } from "./player.js";
import * as problems from "./problems.js";
import * as settings from "./settings.js";
import { compare } from "./trace.js";

const RETRY_MS = 2000;
const TYPING_PAUSE_MS = 150;

const byId = (id) => document.getElementById(id);
const [prompt, key] = ["prompt", "key"].map(byId);
const player = new Player();
let server = null; // What the server last said of itself.
let running = null; // The AbortController of the run under way.
let typed = ""; // The user's own prompt, while an example stands in its place.
let inserted = null; // The prompt of the example that was last put in.
let planning = null; // The timer of the latest request for defaults.

// The server may have restarted with other flags, so this comes before every run.
async function refresh() {
  const now = await about(key.value);
  byId("unlock").hidden = true;
  const error = problems.current();
  if (error && (error.status === 401 || problems.isOutage(error))) problems.clear();
  if (JSON.stringify(now) === JSON.stringify(server)) return;
  server = now;
  // What another server answered or refused must not stand under this one's name.
  problems.clear();
  byId("results").hidden = true;
  Object.assign(byId("model"), { textContent: describe(now), title: now.checkpoint ?? "" });
  settings.offer(now);
  const buttons = now.examples.map((each) => element("button", each.name, { type: "button", onclick: () => tryExample(each) }));
  byId("examples").replaceChildren(...buttons);
  showForm();
}

// A model id may name only the critic, or be any name, so the actor's family and checkpoint stand beside it.
function describe({ model, family, checkpoint, is_demo: isDemo }) {
  if (isDemo) return `${model} · a small demo model, for arithmetic word problems only`;
  const name = checkpoint.split("/").findLast(Boolean);
  return [model, family, !model.includes(name) && name].filter(Boolean).join(" · ");
}

async function connect() {
  try {
    await refresh();
    prompt.focus();
  } catch (error) {
    problems.show(error);
  }
}

// Catches up with the server in the background. Any failure but a missing key is left for the next run to report.
function follow() {
  if (running || document.hidden || !byId("unlock").hidden) return;
  refresh().catch((error) => error.status === 401 && problems.show(error));
}

const readRequest = (content) => ({ ...settings.read(), messages: [{ role: "user", content }] });

// Updates all that depends on the prompt and the settings.
function showForm() {
  // What an example says of the critic holds only under the default settings.
  const example = server?.examples.find((each) => each.prompt === prompt.value);
  const notes = [example?.answer && `The right answer is ${example.answer}.`, settings.areDefaults() && example?.note];
  byId("note").textContent = notes.filter(Boolean).join(" ");
  byId("undo").hidden = !typed;
  if (server) askForDefaults();
}

// A default can depend on the prompt and on the other settings, so the server's planner is asked after each change.
function askForDefaults() {
  clearTimeout(planning);
  byId("settings").ariaBusy = "true";
  const mine = (planning = setTimeout(async () => {
    const planned = await plan({ seed: 0, ...readRequest(prompt.value || "?") }, key.value).catch(() => null);
    if (planning !== mine) return;
    settings.showDefaults(planned);
    byId("settings").ariaBusy = "false";
  }, TYPING_PAUSE_MS));
}

function tryExample(example) {
  if (prompt.value !== inserted && prompt.value.trim()) typed = prompt.value;
  prompt.value = inserted = example.prompt;
  showForm();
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
  problems.clear();
  const lastVerdict = byId("verdict").textContent;
  byId("verdict").textContent = "";
  let panes = [];
  try {
    await refresh();
    mine.signal.throwIfAborted();
    // Both methods get one seed, so that under sampling too they differ only by what the method did.
    const seed = Math.floor(Math.random() * 2 ** 31);
    const request = { seed, ...readRequest(prompt.value) };
    const requests = new Map([[settings.chosenMethod(), request], ["actor_only", settings.forActorAlone(request)]]);
    const methods = [...requests.keys()];
    // One after the other: in one batch each would slow the other, and in 16 bits it could change its answer.
    for (const [index, method] of methods.entries()) {
      const choices = await traced(requests.get(method), key.value, mine.signal);
      if (index === 0) panes = showPanes(methods, request.seed); // So a refusal leaves the last result in place.
      for await (const choice of choices) {
        mine.signal.throwIfAborted();
        panes[index].take(choice);
        player.grow();
      }
    }
    conclude(panes);
  } catch (error) {
    for (const pane of panes) if (!pane.stats) pane.abandon(mine.signal.aborted ? "stopped" : "failed");
    if (!panes.length && running === mine) byId("verdict").textContent = lastVerdict;
    if (!mine.signal.aborted) problems.show(error);
  }
  if (running === mine) {
    setRunning(null);
    player.settle();
  }
}

function showPanes(methods, seed) {
  const panes = methods.map((method) => new Pane(method, server.defaults, (count) => player.seek(count)));
  byId("panes").replaceChildren(...panes.map((pane) => pane.root));
  byId("seed").textContent = `Seed ${seed}`;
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
byId("ask").oninput = showForm;
byId("stop").onclick = () => running?.abort();
byId("undo").onclick = () => {
  [prompt.value, typed] = [typed, ""];
  showForm();
  prompt.focus();
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  connect();
};
prompt.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
};
window.onfocus = document.onvisibilitychange = follow;
// After an error that is no refusal, the server may come back at any moment.
setInterval(() => problems.current() && !(problems.current().status < 500) && follow(), RETRY_MS);
connect();

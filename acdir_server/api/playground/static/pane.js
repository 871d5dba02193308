// One method's answer on the page. Whatever comes from the server enters it as text nodes, never as markup.

import { Canvas, quoted } from "./canvas.js";
import { NO_REMASKING, isActorAlone } from "./settings.js";
import { fillToolbar } from "./toolbar.js";
import { bansOf, doubtScale, isRestored, revisionsOf } from "./trace.js";

const TITLES = { count_set: "With the critic", [NO_REMASKING]: "With the critic", actor_only: "Actor only" };
const counted = (count, one, many) => `${count} ${count === 1 ? one : many}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const isJudged = (record) => typeof record.answer_score === "number";

export function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

export class Pane {
  steps = [];
  text = "";
  stats = null;
  #canvas;
  #shown = null;
  #held; // Parts that never shrink from pass to pass, since all that follows them would jump.
  #listedTry = null; // The try whose revisions are listed.

  // `defaults` are the server's settings. `seek` takes the number of passes to show.
  constructor(method, defaults, seek) {
    this.method = method;
    this.seek = seek;
    this.root = document.getElementById("pane").content.firstElementChild.cloneNode(true);
    this.root.dataset.method = method;
    this.#name(TITLES[method] ?? `Remasking by ${method}`);
    this.#canvas = new Canvas(this.#part(".canvas"), this.steps, doubtScale(method, defaults));
    this.#held = [".canvas", ".remasks", ".events"].map((selector) => this.#part(selector));
    // At another width they need other heights.
    new ResizeObserver(() => this.#held.forEach((part) => (part.style.minHeight = ""))).observe(this.#part(".heading"));
    this.#say("waiting");
  }

  // The player's positions: one for each pass, and one more where an earlier try than the last was returned.
  get frames() {
    const last = this.steps.at(-1);
    return this.steps.length + Number(last?.kept_try < last?.try);
  }

  take(choice) {
    if (choice.delta.content) {
      this.text += choice.delta.content;
      this.#part(".answer").append(choice.delta.content);
    }
    if (choice.acdir?.step) {
      this.steps.push(choice.acdir.step);
      this.root.classList.remove("empty");
      this.#say(`${counted(this.steps.length, "pass", "passes")} so far`);
    } else if (choice.finish_reason) {
      this.#finish(choice.acdir);
    }
  }

  // `how` is "stopped" or "failed".
  abandon(how) {
    this.#say(how);
    this.#part(".placeholder").textContent = "This run did not start.";
    this.#part(".answer-title").textContent = `Unfinished answer: ${how}`;
    this.#part(".answer").classList.add("unfinished");
  }

  markDifferences(pieces) {
    const answer = this.#part(".answer");
    answer.replaceChildren();
    for (const { text, differs } of pieces) answer.append(differs ? element("mark", text) : text);
  }

  show(count) {
    const shown = Math.min(count, this.steps.length + 1); // Every count past its last pass looks the same.
    const step = this.steps[shown - 1];
    const state = `${shown} ${Boolean(step)} ${Boolean(this.stats)}`;
    if (!this.steps.length || state === this.#shown) return;
    this.#shown = state;
    this.#canvas.draw(shown);
    const [isPast, last] = [shown > this.steps.length, this.steps.at(-1)];
    const tryIndex = (isPast ? (last.kept_try ?? last.try) : step?.try) ?? 0;
    const returned = this.frames > this.steps.length ? `. Try ${tryIndex + 1} was returned, and is shown` : "";
    const past = `${this.stats ? "Ended after" : "Nothing since"} pass ${this.steps.length}${returned}`;
    const present = step && last.try ? `This pass, in try ${tryIndex + 1}` : "This pass";
    this.#part(".pass-title").textContent = isPast ? past : shown ? present : "Before the first pass";
    this.#listEvents(step);
    if (this.stats && tryIndex !== this.#listedTry) this.#showTry(tryIndex);
    const heights = this.#held.map((part) => part.getBoundingClientRect().height);
    this.#held.forEach((part, index) => (part.style.minHeight = `${heights[index]}px`));
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }

  #name(title) {
    this.root.ariaLabel = this.#part("h2").textContent = title;
  }

  #say(state) {
    this.#part(".figures").textContent = state;
  }

  #finish(stats) {
    this.stats = stats;
    const figures = [counted(stats.forward_passes, "pass", "passes"), `${stats.generation_elapsed_s.toFixed(2)} s`];
    if (stats.remask_method !== "actor_only") {
      figures.push(counted(stats.remask_count, "remask", "remasks"), `${stats.effective_change_count} changed`);
    }
    if (stats.edit_count) figures.push(counted(stats.edit_count, "edit", "edits"));
    if (stats.finish_reason === "length") figures.push("cut at the canvas's end");
    this.#say(figures.join(" · "));
    if (!["autoregressive", "renoise"].includes(stats.algorithm)) this.#part(".decoding").textContent = describeDecoding(stats);
    if (isActorAlone(stats)) this.#name(TITLES.actor_only); // The form can turn off both the gate and the tries.
    const title = stats.tries > 1 ? `Answer of try ${stats.kept_try + 1}` : "Answer";
    if (isJudged(stats)) this.#part(".answer-title").textContent = `${title}, ${percent(stats.answer_score)} likely right by the critic`;
    this.#listTries(stats);
    this.#listBans();
    this.#part(".remasks").hidden = !revisionsOf(this.steps).length;
  }

  #listTries(stats) {
    const judged = this.steps.filter(isJudged);
    if (judged.length < 2) return;
    const buttons = judged.map((step) => {
      const label = `Try ${step.try + 1}: ${percent(step.answer_score)}${step.try === stats.kept_try ? ", returned" : ""}`;
      return element("button", label, { onclick: () => this.#goTo(step.pass, 0) });
    });
    fillToolbar(this.#part(".tries .row"), buttons);
    this.#part(".tries").hidden = false;
  }

  #listBans() {
    const buttons = [...bansOf(this.steps)].map(([index, { try: origin, pass, position, token, replacement }]) => {
      const label = `Try ${index + 1}, from try ${origin + 1} at position ${position}: ${quoted(token)} → ${replacement ? quoted(replacement.token) : "mask"}`;
      return element("button", label, { onclick: () => this.#goTo(pass, position) });
    });
    fillToolbar(this.#part(".bans .row"), buttons);
    this.#part(".bans").hidden = !buttons.length;
  }

  // Marks the try's button, and lists its revisions.
  #showTry(index) {
    this.#listedTry = index;
    this.root.querySelectorAll(".tries button").forEach((button, at) => (button.ariaCurrent = String(at === index)));
    const buttons = revisionsOf(this.steps.filter((step) => (step.try ?? 0) === index)).map(({ pass, position, token, refill, edited }) => {
      const label = `Pass ${pass + 1}: ${quoted(token)} → ${refill ? quoted(refill.token) : "mask"}${edited ? " (edit)" : ""}`;
      return element("button", label, { onclick: () => this.#goTo(pass, position) });
    });
    fillToolbar(this.#part(".remasks .row"), buttons);
    const whose = this.stats.tries > 1 ? ` of try ${index + 1}, which was ${index === this.stats.kept_try ? "returned" : "discarded"}` : "";
    this.#part(".remasks h3").textContent = `Revisions${whose}: ${buttons.length.toLocaleString("en")}`;
  }

  #goTo(pass, position) {
    this.seek(pass + 1);
    this.#canvas.reveal(position);
  }

  #listEvents(step) {
    const row = (...cells) => {
      const line = element("tr", "");
      line.append(...cells.map((text) => element("td", text, { colSpan: cells.length === 1 ? 5 : 1 })));
      return line;
    };
    const gateScore = (each) => (each.score ? `gate ${each.score.toFixed(3)}` : "");
    const event = (action, each, token, score = gateScore(each)) => row(action, each.position, token, each.confidence.toFixed(3), score);
    const lines = step ? [...describeReturn(step, this.steps[step.pass - 1]), ...describeVerdict(step)] : [];
    const remasks = (step?.remasks ?? []).map((each) => event("remask", each, quoted(each.token), each.score?.toFixed(2) ?? ""));
    const replacement = (action, each, was = each.previous_token) => event(action, each, `${quoted(was)} → ${quoted(each.token)}`);
    const ban = step?.try ? bansOf(this.steps).get(step.try) : undefined;
    const commits = (step?.commits ?? []).filter((each) => !isRestored(each)).map((each) => {
      if (each === ban?.replacement) return replacement("replace", each, ban.token);
      return "previous_token" in each ? replacement("refill", each) : event("commit", each, quoted(each.token));
    });
    const edits = (step?.edits ?? []).map((each) => replacement("edit", each));
    const rows = [...lines.map((line) => row(line)), ...remasks, ...edits, ...commits];
    if (step && !rows.length) rows.push(row("A check that changed nothing."));
    this.#part("tbody").replaceChildren(...rows);
    this.#part("thead").hidden = !(remasks.length || edits.length || commits.length);
    this.#part(".events").inert = !rows.length;
  }
}

// The two panes' defaults can differ, so each names what it ran with.
function describeDecoding({ unmask_policy: policy, confidence_threshold: threshold, max_tries: tries, retry }) {
  const order = `${policy} order${["threshold", "critic"].includes(policy) ? ` at ${threshold}` : ""}`;
  return tries > 1 ? `${order} · up to ${tries} tries, by ${retry}` : order;
}

// What the first pass of a try that backtracks begins with.
function describeReturn(step, previous) {
  if (!previous?.banned) return [];
  const { try: origin, token } = previous.banned;
  const restored = step.commits.filter(isRestored).length;
  return [
    `Try ${step.try + 1} keeps what try ${origin + 1} had committed before ${quoted(token)}.`,
    restored && `${counted(restored, "token comes", "tokens come")} back from try ${origin + 1}.`,
  ].filter(Boolean);
}

function describeVerdict(step) {
  const { banned } = step;
  const whose = banned?.try === step.try ? "" : ` of the earlier try ${banned?.try + 1}`;
  const isEarlier = "kept_try" in step && step.kept_try !== step.try;
  return [
    isJudged(step) && `${step.try === undefined ? "This answer" : `Try ${step.try + 1}`} is ${percent(step.answer_score)} likely right.`,
    banned && `The critic blames ${quoted(banned.token)} at position ${banned.position}${whose}, and bans it there.`,
    step.reopened && `${counted(step.reopened.length, "token is", "tokens are")} masked for the next try.`,
    isEarlier && `Try ${step.kept_try + 1} was better, and is returned.`,
  ].filter(Boolean);
}

// The canvas of one pane. A pass redraws only the tokens that it changed, which keeps a long canvas smooth.

import { Replay } from "./trace.js";

const PART_LENGTH = 128; // The browser lays out and paints each part alone, and skips those out of view.
const LONGEST_DRAWN_WHOLE = 1024; // A longer canvas is drawn only as far as decoding has come.

export const quoted = (token) => JSON.stringify(token);

export class Canvas {
  #replay;
  #drawn = []; // For each position, its span and the cell and classes that the span shows.
  #rest = document.createElement("span"); // It counts the masks that are not drawn.
  #followed = 0; // The block that was last brought into view.

  // `doubtOf` turns a check's score into a doubt from 0 to 1.
  constructor(root, steps, doubtOf) {
    this.root = root;
    this.steps = steps;
    this.#replay = new Replay(steps, doubtOf);
    root.appendChild(this.#rest).className = "quiet rest";
  }

  // Shows the canvas after `count` passes. One more than there are shows the try that was returned.
  draw(count) {
    const step = this.steps[count - 1];
    const block = (step ?? this.steps[count - 2] ?? this.steps[0]).block;
    const [start, stop] = this.#boundsOf(block);
    const cells = this.#replay.cellsAfter(count);
    this.#extend(Math.max(stop, cells.length));
    this.#drawn.forEach((drawn, position) => {
      const isCurrent = Boolean(step) && start <= position && position < stop;
      const cell = cells[position];
      const isActive = cell ? (cell.restoredAt ?? cell.pass) === step?.pass : isCurrent;
      if (drawn.cell !== cell || drawn.isActive !== isActive) this.#drawToken(drawn, cell, isActive);
    });
    if (block !== this.#followed && start < stop) this.#bringIntoView(this.#drawn[start].span);
    this.#followed = block;
  }

  reveal(position) {
    this.#drawn[position].span.scrollIntoView({ block: "nearest" });
  }

  #boundsOf(block) {
    const { block_length: blockLength, block_offset: offset = 0 } = this.steps[0].canvas;
    const length = this.#length();
    return [block, block + 1].map((each) => Math.min(Math.max(each * blockLength - offset, 0), length));
  }

  // A sampler plug-in may grow the canvas.
  #length() {
    return this.steps.reduce((longest, step) => Math.max(longest, step.length ?? 0), this.steps[0].canvas.length);
  }

  #extend(reach) {
    const length = this.#length();
    const wanted = length <= LONGEST_DRAWN_WHOLE ? length : Math.min(Math.ceil(reach / PART_LENGTH) * PART_LENGTH, length);
    if (wanted <= this.#drawn.length) return;
    // All are inserted at once: under dir="auto", each insertion makes the browser search the canvas for text.
    const parts = document.createDocumentFragment();
    for (let position = this.#drawn.length; position < wanted; position++) {
      if (position % PART_LENGTH === 0) parts.appendChild(document.createElement("span")).className = "part";
      const part = parts.lastChild ?? this.#drawn.at(-1).span.parentNode;
      this.#drawn.push({ span: part.appendChild(document.createElement("span")) });
    }
    this.#rest.before(parts);
    this.#rest.textContent = wanted < length ? `and ${(length - wanted).toLocaleString("en")} more masks` : "";
  }

  // An active token is one of this pass, and an active mask one of this pass's block.
  #drawToken(drawn, cell, isActive) {
    const { span } = Object.assign(drawn, { cell, isActive });
    const isEnd = (token) => this.steps[0].canvas.end_token_ids.includes(token.token_id);
    const textOf = (token) => (isEnd(token) ? "∎" : token.token);
    const kinds = cell ? [kindOf(cell, isActive), isEnd(cell) && "end", cell.doubt && "scored"] : ["mask", isActive && "current"];
    const className = ["token", ...kinds].filter(Boolean).join(" ");
    if (span.className !== className) span.className = className;
    const text = cell ? textOf(cell) : "";
    if (span.textContent !== text) span.textContent = text;
    if (cell?.banned) span.dataset.banned = cell.banned.map((each) => textOf(each).trim() || "␣").join(" ");
    else delete span.dataset.banned;
    const title = cell ? describe(cell) : "";
    if (span.title !== title) span.title = title;
    if (cell?.doubt) span.style.setProperty("--doubt", cell.doubt);
  }

  // Scrolls only the canvas, so that the page stays where the user has put it.
  #bringIntoView(span) {
    const below = span.getBoundingClientRect().top - this.root.getBoundingClientRect().top;
    const height = this.root.clientHeight;
    if (below < 0 || below > height / 2) this.root.scrollTop += below - height / 4;
  }
}

function kindOf(cell, isFresh) {
  if (cell.blamed) return "blamed";
  if (cell.undone) return "undone";
  if (cell.remasked) return "remasked";
  if (isFresh && "restoredAt" in cell) return "restored";
  if (cell.banned) return "changed";
  if (cell.edited) return "edited";
  if (cell.refilled) return cell.token_id === cell.first.token_id ? "kept" : "changed";
  return isFresh && "fresh";
}

function describe(cell) {
  const facts = [`position ${cell.position}`, `pass ${cell.pass + 1}`, `confidence ${cell.confidence.toFixed(3)}`];
  if (cell.gateScore) facts.push(`gate score ${cell.gateScore.toFixed(3)}`);
  if (typeof cell.score === "number") facts.push(`${cell.remasked ? "remasked with score" : "score"} ${cell.score.toFixed(2)}`);
  if (cell.refilled && !cell.remasked) facts.push(`first ${quoted(cell.first.token)}`);
  if (cell.banned) facts.push(`in place of the banned ${cell.banned.map((each) => quoted(each.token)).join(" and ")}`);
  if (cell.blamed || cell.undone) facts.push(cell.blamed ? "blamed, and banned in the next try" : "undone in the next try");
  return `${quoted(cell.token)}: ${facts.join(", ")}`;
}

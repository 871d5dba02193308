// The canvas of one pane. A pass redraws only the tokens that it changed, which keeps a long canvas smooth.

import { Replay } from "./trace.js";

const PART_LENGTH = 128; // The browser lays out and paints each part alone, and skips those out of view.

export const quoted = (token) => JSON.stringify(token);

export class Canvas {
  #replay;
  #drawn = []; // For each position, the cell and the classes that its span shows.

  constructor(root, steps) {
    this.root = root;
    this.steps = steps;
    this.#replay = new Replay(steps);
  }

  // Shows the canvas after `count` passes. `step` is the pass to highlight, if any.
  draw(count, step) {
    const { block_length: blockLength, block_offset: offset = 0, end_token_ids: ends } = this.steps[0].canvas;
    this.#replay.cellsAfter(count).forEach((cell, position) => {
      const isEnd = ends.includes(cell?.token_id);
      const isCurrent = Math.floor((position + offset) / blockLength) === step?.block;
      const kinds = cell ? [kindOf(cell, step), isEnd && "end", "doubt" in cell && "scored"] : ["mask", isCurrent && "current"];
      const className = ["token", ...kinds].filter(Boolean).join(" ");
      const drawn = (this.#drawn[position] ??= { span: this.#addSpan(position), cell: null });
      if (drawn.className !== className) drawn.span.className = drawn.className = className;
      if (drawn.cell === cell) return;
      drawn.cell = cell;
      const text = isEnd ? "∎" : (cell?.token ?? "");
      if (drawn.span.textContent !== text) drawn.span.textContent = text;
      drawn.span.title = cell ? describe(cell) : "";
      if (cell && "doubt" in cell) drawn.span.style.setProperty("--doubt", cell.doubt);
    });
    const latest = step?.remasks[0] ?? step?.commits[0];
    if (latest) this.#keepInView(this.#drawn[latest.position].span);
  }

  #addSpan(position) {
    if (position % PART_LENGTH === 0) this.root.appendChild(document.createElement("span")).className = "part";
    return this.root.lastChild.appendChild(document.createElement("span"));
  }

  // Scrolls only the canvas, so that the page stays where the user has put it.
  #keepInView(span) {
    const below = span.getBoundingClientRect().top - this.root.getBoundingClientRect().top;
    const height = this.root.clientHeight;
    if (below < 0 || below > height * 0.8) this.root.scrollTop += below - height / 3;
  }

  reveal(position) {
    this.#drawn[position].span.scrollIntoView({ block: "nearest" });
  }
}

function kindOf(cell, step) {
  if (cell.remasked) return "remasked";
  if (cell.edited) return "edited";
  if (cell.refilled) return cell.token_id === cell.first.token_id ? "kept" : "changed";
  return cell.pass === step?.pass && "fresh";
}

function describe(cell) {
  const facts = [`position ${cell.position}`, `pass ${cell.pass + 1}`, `confidence ${cell.confidence.toFixed(3)}`];
  if (typeof cell.score === "number") facts.push(`${cell.remasked ? "remasked with score" : "score"} ${cell.score.toFixed(2)}`);
  if (cell.refilled && !cell.remasked) facts.push(`first ${quoted(cell.first.token)}`);
  return `${quoted(cell.token)}: ${facts.join(", ")}`;
}

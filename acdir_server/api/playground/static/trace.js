// What can be read from a trace and from two answers. Nothing here touches the page.

// The canvas after any number of passes. A cell that a pass leaves alone stays the same object.
export class Replay {
  #cells = null;
  #count = 0;
  #tries = []; // The canvas of each judged try.

  constructor(steps) {
    this.steps = steps;
  }

  // The cell of each position: undefined for a mask that was never filled.
  cellsAfter(count) {
    if (!this.#cells || count < this.#count) [this.#cells, this.#count] = [new Array(this.steps[0].canvas.length).fill(undefined), 0];
    while (this.#count < count) this.#apply(this.steps[this.#count++]);
    return this.#cells;
  }

  #apply(step) {
    // A try's canvas stays on show for the pass that judges it.
    for (const position of this.steps[step.pass - 1]?.reopened ?? []) this.#cells[position] = undefined;
    const cells = this.#cells;
    for (const position of step.rejected ?? []) cells[position] = undefined;
    for (const [written, edited] of [[step.commits, false], [step.edits ?? [], true]]) {
      for (const commit of written) {
        const earlier = cells[commit.position];
        cells[commit.position] = { ...commit, pass: step.pass, first: earlier?.first ?? commit, refilled: Boolean(earlier), edited };
      }
    }
    // A score is the log-odds that the token is wrong.
    for (const { position, score } of step.answer_token_scores?.map((score, position) => ({ position, score })) ?? step.scores ?? []) {
      if (cells[position]) cells[position] = { ...cells[position], score, doubt: 1 / (1 + Math.exp(-score)) };
    }
    for (const remask of step.remasks) {
      cells[remask.position] = { ...cells[remask.position], ...remask, pass: step.pass, remasked: true };
    }
    if ("answer_score" in step) this.#tries[step.try ?? 0] = [...cells];
    if ("kept_try" in step) this.#cells = [...this.#tries[step.kept_try]];
  }
}

// Every remask and edit, with its pass and, once there is one, its `refill`.
export function revisionsOf(steps) {
  const all = [];
  const waiting = new Map();
  for (const { pass, commits, edits = [], remasks } of steps) {
    for (const commit of commits) {
      if (waiting.has(commit.position)) waiting.get(commit.position).refill = commit;
      waiting.delete(commit.position);
    }
    for (const edit of edits) all.push({ position: edit.position, token: edit.previous_token, pass, refill: edit, edited: true });
    for (const remask of remasks) {
      all.push({ ...remask, pass });
      waiting.set(remask.position, all.at(-1));
    }
  }
  return all;
}

// Each text as pieces {text, differs}. A piece differs if it is outside their longest common run of words and signs.
export function compare(left, right) {
  const [a, b] = [left, right].map((text) =>
    (text.match(/\s+|\p{Ideographic}|[\p{L}\p{M}\p{N}]+|./gsu) ?? []).map((piece) => ({ text: piece, differs: false })),
  );
  const [x, y] = [a, b].map((pieces) => pieces.filter((piece) => piece.text.trim()));
  const common = Array.from({ length: x.length + 1 }, () => new Uint16Array(y.length + 1));
  for (let i = x.length - 1; i >= 0; i--) {
    for (let j = y.length - 1; j >= 0; j--) {
      common[i][j] = x[i].text === y[j].text ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  for (let i = 0, j = 0; i < x.length || j < y.length; ) {
    if (x[i]?.text === y[j]?.text) [i, j] = [i + 1, j + 1];
    else if (j === y.length || (i < x.length && common[i + 1][j] >= common[i][j + 1])) x[i++].differs = true;
    else y[j++].differs = true;
  }
  return [a, b];
}

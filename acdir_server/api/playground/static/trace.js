// What can be read from a trace and from two answers. Nothing here touches the page.

// The canvas after any number of passes. A cell that a pass leaves alone stays the same object.
export class Replay {
  #cells = null;
  #count = 0;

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
    const cells = this.#cells;
    for (const commit of step.commits) {
      const earlier = cells[commit.position];
      cells[commit.position] = { ...commit, pass: step.pass, first: earlier?.first ?? commit, refilled: Boolean(earlier) };
    }
    // Scores have no common scale, so `doubt` is each one's share of the check's highest, after a softmax.
    const highest = Math.max(...(step.scores ?? []).map((each) => each.score));
    for (const { position, score } of step.scores ?? []) {
      if (cells[position]) cells[position] = { ...cells[position], score, doubt: Math.exp(score - highest) };
    }
    for (const remask of step.remasks) {
      cells[remask.position] = { ...cells[remask.position], ...remask, pass: step.pass, remasked: true };
    }
  }
}

// Every remask and edit, with its pass and, once there is one, its `refill`. A retry's remasks are left out.
export function revisionsOf(steps) {
  const all = [];
  const waiting = new Map();
  for (const step of steps) {
    for (const commit of step.commits) {
      const { position } = commit;
      if (commit.edit) all.push({ position, token: commit.previous_token, pass: step.pass, refill: commit });
      else if (waiting.has(position)) waiting.get(position).refill = commit;
      waiting.delete(position);
    }
    for (const remask of typeof step.answer_score === "number" ? [] : step.remasks) {
      all.push({ ...remask, pass: step.pass });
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

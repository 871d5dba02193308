// What can be read from a trace and from two answers. Nothing here touches the page.

const LEAST_DOUBT = 0.1; // A token that the critic gives a lower chance of being wrong is not marked.
const MOST_COMPARED_PAIRS = 2 ** 24; // Of words. Comparing takes time and memory for each pair.

function criticDoubt(logOdds) {
  const doubt = 1 / (1 + Math.exp(-logOdds));
  return doubt >= LEAST_DOUBT ? doubt : 0;
}

// Returns the function that turns a method's score into a doubt from 0, for none, to 1.
export function doubtScale(method, { remask_threshold: threshold }) {
  if (method === "count_set") return criticDoubt;
  // Its score is the negative log of the token's present probability.
  if (method === "low_confidence") return (score) => (Math.exp(-score) < threshold ? 1 - Math.exp(-score) : 0);
  return () => 0; // Random scores are noise, and a plug-in's have no known scale.
}

// The canvas after any number of passes. A cell that a pass leaves alone stays the same object.
export class Replay {
  #cells = [];
  #count = 0;
  #tries = []; // The canvas of each judged try.
  #ban = null; // The present try's ban, until its position is written again.

  constructor(steps, doubtOf) {
    this.steps = steps;
    this.doubtOf = doubtOf;
  }

  // The cell of each position up to the last that was filled: undefined for a mask.
  // A count past the last pass gives the try that was returned.
  cellsAfter(count) {
    if (count < this.#count) [this.#cells, this.#count, this.#ban] = [[], 0, null];
    while (this.#count < Math.min(count, this.steps.length)) this.#apply(this.steps[this.#count++]);
    if (count > this.steps.length) return this.#tries[this.steps.at(-1).kept_try] ?? this.#cells;
    return this.steps[count - 1]?.banned ? withBlame(this.#cells, this.steps[count - 1]) : this.#cells;
  }

  #apply(step) {
    // A try's canvas stays on show for the pass that judges it.
    const { reopened = [], banned } = this.steps[step.pass - 1] ?? {};
    const cells = this.#cells;
    for (const position of reopened) cells[position] = undefined;
    if (banned) this.#ban = banned;
    for (const position of step.rejected ?? []) cells[position] = undefined;
    for (const [written, edited] of [[step.commits, false], [step.edits ?? [], true]]) {
      for (const commit of written) {
        cells[commit.position] = isRestored(commit)
          ? { ...this.#tries[banned.try][commit.position], restoredAt: step.pass }
          : this.#written(commit, step.pass, edited);
      }
    }
    const judged = step.answer_token_scores?.map((score, position) => ({ position, score })); // Always log-odds.
    for (const { position, score } of judged ?? step.scores ?? []) {
      if (cells[position]) cells[position] = { ...cells[position], score, doubt: judged ? criticDoubt(score) : this.doubtOf(score) };
    }
    for (const remask of step.remasks) {
      cells[remask.position] = { ...cells[remask.position], ...remask, pass: step.pass, remasked: true };
    }
    if ("answer_score" in step) this.#tries[step.try ?? 0] = [...cells];
  }

  // A commit's `score` is the gate's, and a cell's is that of the latest check.
  #written({ score: gateScore, ...commit }, pass, edited) {
    const earlier = this.#cells[commit.position];
    let banned = earlier?.banned;
    if (this.#ban?.position === commit.position) {
      banned = [...(this.#tries[this.#ban.try][commit.position].banned ?? []), this.#ban];
      this.#ban = null;
    }
    return { ...commit, gateScore, pass, first: earlier?.first ?? commit, refilled: Boolean(earlier), edited, banned };
  }
}

export const isRestored = (commit) => "restored_from_pass" in commit;

// A judged try's cells, with those marked that the next try undoes. The blamed token may be an earlier try's.
function withBlame(cells, { try: index, reopened, banned }) {
  const marked = [...cells];
  for (const position of reopened) {
    marked[position] = { ...cells[position], [banned.try === index && banned.position === position ? "blamed" : "undone"]: true };
  }
  return marked;
}

// The ban that began each try after the first, by try, with the `pass` and the commit of its `replacement`, if any.
export function bansOf(steps) {
  const bans = new Map();
  for (const step of steps) {
    const ban = bans.get(step.try);
    const replacement = ban && !ban.replacement && step.commits.find((each) => each.position === ban.position);
    if (replacement) Object.assign(ban, { replacement, pass: step.pass });
    if (step.banned) bans.set(step.try + 1, { ...step.banned, pass: step.pass });
  }
  return bans;
}

// Every remask and edit of one try's steps, with its pass and, once there is one, its `refill`.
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
// In very long texts, all that follows the first difference differs.
export function compare(left, right) {
  const [a, b] = [left, right].map((text) =>
    (text.match(/\s+|\p{Ideographic}|[\p{L}\p{M}\p{N}]+|./gsu) ?? []).map((piece) => ({ text: piece, differs: false })),
  );
  const words = [a, b].map((pieces) => pieces.filter((piece) => piece.text.trim()));
  let same = 0;
  while (same < words[0].length && words[0][same].text === words[1][same]?.text) same++;
  const [x, y] = words.map((each) => each.slice(same));
  if (x.length * y.length > MOST_COMPARED_PAIRS) {
    for (const piece of x.concat(y)) piece.differs = true;
    return [a, b];
  }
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

// The scrubber, and a playback that follows the passes as they arrive, at a pace that the eye can follow.

const [button, scrubber, position, pace] = ["play", "scrubber", "position", "pace"].map((id) => document.getElementById(id));

export class Player {
  #panes = [];
  #cursor = 0; // Passes shown; fractional while it plays.
  #playing = false;
  #growing = false;
  #frame = null;

  constructor() {
    if (matchMedia("(prefers-reduced-motion: reduce)").matches) pace.value = "Infinity";
    scrubber.oninput = () => this.seek(scrubber.valueAsNumber);
    button.onclick = () => {
      if (!this.#playing && !this.#growing && this.#cursor >= this.#length) this.#cursor = 0;
      this.#play(!this.#playing);
    };
  }

  follow(panes) {
    [this.#panes, this.#cursor, this.#growing] = [panes, 0, true];
    this.#play(true);
  }

  // More passes have arrived. While it plays, the next frame draws them.
  grow() {
    if (!this.#playing || document.hidden) this.draw();
  }

  // No more passes will arrive.
  settle() {
    this.#growing = false;
    this.draw();
  }

  seek(count) {
    this.#cursor = count;
    this.#play(false);
  }

  draw() {
    const count = Math.floor(this.#cursor);
    scrubber.max = this.#length;
    scrubber.value = count;
    const passes = Math.max(0, ...this.#panes.map((pane) => pane.steps.length));
    scrubber.ariaValueText = position.textContent = count > passes ? "Returned try" : `Pass ${count} of ${passes}`;
    for (const pane of this.#panes) pane.show(count);
  }

  get #length() {
    return Math.max(0, ...this.#panes.map((pane) => pane.frames));
  }

  #play(playing) {
    this.#playing = playing;
    button.textContent = playing ? "Pause" : "Play";
    cancelAnimationFrame(this.#frame);
    this.draw();
    if (playing) this.#schedule(performance.now());
  }

  #schedule(last) {
    this.#frame = requestAnimationFrame((now) => {
      const seconds = Math.max(now - last, 1) / 1000;
      this.#cursor = Math.min(this.#cursor + Number(pace.value) * seconds, this.#length);
      if (this.#cursor === this.#length && !this.#growing) return this.#play(false);
      this.draw();
      this.#schedule(now);
    });
  }
}

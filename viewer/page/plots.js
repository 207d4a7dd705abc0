// An episode's numbers over time. The cursor lies on top, so playing redraws no plot.

import { get } from "./api.js";
import { MARGIN, colour, draw, lines, stepAxis } from "./charts.js";
import { $, element, empty, grouped, rounded, swatch } from "./dom.js";

// The features that the user has picked for the two plots stay from one episode to the next.
const picked = [];
// Nobody reads numbers faster, and painting them costs as much as a camera.
const LEGEND_MS = 120;

class Plot {
  #step = 0;
  #loaded = null;
  #writtenAt = 0;

  constructor(slot, episode, { numbers, length }, signal, seek) {
    Object.assign(this, { episode, length, signal, seek });
    this.choice = element("select", { ariaLabel: "Feature" }, numbers.map((name) => new Option(name, name)));
    this.choice.value = numbers.includes(picked[slot]) ? picked[slot] : numbers[slot];
    this.choice.onchange = () => {
      picked[slot] = this.choice.value;
      this.choice.blur();
      this.#load();
    };
    this.remark = element("small.clipped");
    this.head = element("div.row", {}, this.choice, this.remark);
    this.card = element("div.card.plot");
    this.#load();
  }

  show(step, isPlaying) {
    this.#step = step;
    if (!this.#loaded) return;
    const { cursor, outputs, columns, stride } = this.#loaded;
    const share = this.length > 1 ? step / (this.length - 1) : 0.5;
    cursor.style.transform = `translateX(calc(${share} * (100cqw - ${MARGIN.l + MARGIN.r}px)))`;
    if (isPlaying && performance.now() < this.#writtenAt + LEGEND_MS) return;
    this.#writtenAt = performance.now();
    outputs.forEach((output, number) => {
      output.textContent = (step % stride ? "≈ " : "") + rounded(columns[number][Math.floor(step / stride)]);
    });
  }

  async #load() {
    const feature = this.choice.value;
    this.#loaded = null;
    this.remark.textContent = "";
    this.card.replaceChildren(this.head, empty("Loading…", "loading"));
    try {
      const answer = await get("plot", { episode: this.episode, feature }, this.signal);
      if (feature === this.choice.value && !this.signal.aborted) await this.#build(answer);
    } catch (error) {
      if (feature === this.choice.value) this.card.replaceChildren(this.head, empty(error.message, "error"));
    }
  }

  async #build({ names, columns, width, stride, not_finite }) {
    const chart = element("div.chart");
    const cursor = element("div.cursor", { style: `inset: ${MARGIN.t}px auto ${MARGIN.b}px ${MARGIN.l}px` });
    const area = element("div.area", {}, chart, cursor);
    area.onpointerdown = area.onpointermove = (event) => {
      if (!(event.buttons & 1)) return;
      area.setPointerCapture(event.pointerId);
      const { left, width } = area.getBoundingClientRect();
      this.seek(Math.round(((event.clientX - left - MARGIN.l) / (width - MARGIN.l - MARGIN.r)) * (this.length - 1)));
    };
    const traces = lines(columns[0].map((_, row) => row * stride), columns, this.length < 20);
    let alone = null;
    const redraw = () => draw(chart, alone === null ? traces : [traces[alone]], { x: stepAxis(0, this.length - 1) });
    const outputs = names.map(() => element("output", { ariaLive: "off" }));
    const entries = names.map((name, number) => {
      const onclick = () => {
        alone = alone === number ? null : number;
        entries.forEach((entry, other) => entry.classList.toggle("off", alone !== null && other !== alone));
        redraw();
      };
      const title = `${name}: click to see it alone`;
      return element("button", { onclick, title }, swatch(colour(number)), element("span.clipped", {}, name), outputs[number]);
    });
    this.remark.textContent = [
      not_finite.length && `NaN or infinity, first at step ${not_finite[0]}`,
      width > names.length && `the first ${names.length} of ${grouped(width)} columns`,
      stride > 1 && `one step in ${stride}`,
    ].filter(Boolean).join(", ");
    this.remark.className = not_finite.length ? "clipped chip error" : "clipped";
    // Both legends get one width, so that the cursors line up.
    const { style } = $("#plots");
    style.setProperty("--letters", Math.max(style.getPropertyValue("--letters"), ...names.map((name) => name.length + 2)));
    this.card.replaceChildren(this.head, area, element("div.legend.scroll", {}, entries));
    this.#loaded = { cursor, outputs, columns, stride };
    this.show(this.#step);
    await redraw();
  }
}

export class Plots {
  constructor(episode, described, signal, seek) {
    this.all = described.numbers.slice(0, 2).map((_, slot) => new Plot(slot, episode, described, signal, seek));
    const none = element("p.card.empty", {}, "This episode has no numbers to plot.");
    $("#plots").replaceChildren(...(this.all.length ? this.all.map((plot) => plot.card) : [none]));
  }

  show(step, isPlaying) {
    for (const plot of this.all) plot.show(step, isPlaying);
  }
}

// An episode's cameras. Each fetches its frames ahead, and all of them change step together.

import { request } from "./api.js";
import { $, element, empty } from "./dom.js";

const BLOCK = 8;
const BLOCKS_AHEAD = 5;
const BLOCKS_KEPT = 80;
const DECODED_AHEAD = 6;
const COARSE_PIXELS = 130;

/** A frame is a bitmap, or the text of an error. */
class Camera {
  #blocks = new Map();
  #frames = new Map();
  #step = 0;
  #isFetching = false;

  constructor(name, episode, length, signal, onFrame) {
    Object.assign(this, { name, episode, length, signal, onFrame });
    this.canvas = element("canvas");
    this.cover = empty("Loading…", "loading");
    const caption = element("figcaption.clipped", { title: name }, name.replace(/^observation\.(images\.)?/, ""));
    this.figure = element("figure", {}, this.canvas, this.cover, caption);
    signal.addEventListener("abort", () => this.#forgetOutside(0, -1));
  }

  has = (step) => Boolean(this.#frames.get(step));

  want(step) {
    this.#step = step;
    this.#forgetOutside(step, step + DECODED_AHEAD);
    this.#decode();
    if (!this.#isFetching) this.#fetch();
  }

  /** A failed request may succeed the next time. */
  forgetFailures() {
    for (const [number, block] of this.#blocks) if (block.hasFailed) this.#blocks.delete(number);
  }

  draw(step) {
    const frame = this.#frames.get(step);
    const { canvas, cover } = this;
    cover.hidden = typeof frame !== "string";
    canvas.dataset.step = step;
    if (!cover.hidden) return Object.assign(cover, { className: "empty error", textContent: frame });
    if (canvas.width !== frame.width || canvas.height !== frame.height) {
      Object.assign(canvas, { width: frame.width, height: frame.height });
      canvas.classList.toggle("coarse", frame.height < COARSE_PIXELS);
    }
    canvas.getContext("2d", { alpha: false }).drawImage(frame, 0, 0);
  }

  #forgetOutside(first, last) {
    for (const [step, frame] of this.#frames) {
      if (step >= first && step <= last) continue;
      frame?.close?.();
      this.#frames.delete(step);
    }
  }

  #decode() {
    for (let step = this.#step; step <= this.#step + DECODED_AHEAD; step++) {
      const file = this.#blocks.get(Math.floor(step / BLOCK))?.[step % BLOCK];
      if (!file || this.#frames.has(step)) continue;
      this.#frames.set(step, null);
      const decoding = typeof file === "string" ? Promise.resolve(file) : createImageBitmap(file);
      decoding.catch(() => "The browser cannot decode this frame.").then((frame) => {
        if (this.#frames.get(step) !== null) return frame.close?.();
        this.#frames.set(step, frame);
        this.onFrame();
      });
    }
  }

  /** One request at a time and in order, which is how a video decodes fastest. */
  async #fetch() {
    this.#isFetching = true;
    for (let number; !this.signal.aborted && (number = this.#firstMissing()) !== undefined; ) {
      const query = { episode: this.episode, camera: this.name, first: number * BLOCK, count: BLOCK };
      const block = await request("frames", query, this.signal)
        .then(async (response) => filesIn(await response.arrayBuffer()))
        .catch((error) => Object.assign(Array(BLOCK).fill(error.message), { hasFailed: true }));
      if (this.signal.aborted) return;
      this.#blocks.set(number, block);
      if (this.#blocks.size > BLOCKS_KEPT) this.#blocks.delete(this.#blocks.keys().next().value);
      this.#decode();
    }
    this.#isFetching = false;
  }

  #firstMissing() {
    const numbers = Array.from({ length: BLOCKS_AHEAD }, (_, ahead) => Math.floor(this.#step / BLOCK) + ahead);
    return numbers.find((number) => number * BLOCK < this.length && !this.#blocks.has(number));
  }
}

/** Each file follows its size, and a negative size stands before an error's text. */
function filesIn(buffer) {
  const files = [];
  for (let start = 0; start < buffer.byteLength; ) {
    const size = new DataView(buffer).getInt32(start, true);
    const bytes = new Uint8Array(buffer, start + 4, Math.abs(size));
    files.push(size < 0 ? new TextDecoder().decode(bytes) : new Blob([bytes]));
    start += 4 + bytes.length;
  }
  return files;
}

export class Cameras {
  #wanted = null;
  #shown = null;

  constructor(episode, { cameras, length }, signal) {
    this.all = cameras.map((name) => new Camera(name, episode, length, signal, () => this.#drawIfReady()));
    $("#recording").dataset.cameras = cameras.length;
    $("#cameras").style.setProperty("--across", Math.ceil(cameras.length / Math.ceil(cameras.length / 4)) || 1);
    $("#cameras").replaceChildren(...this.all.map((camera) => camera.figure));
  }

  have = (step) => this.all.every((camera) => camera.has(step));

  show(step, isPlaying) {
    this.#wanted = step;
    for (const camera of this.all) {
      if (!isPlaying) camera.forgetFailures();
      camera.want(step);
    }
    this.#drawIfReady();
  }

  #drawIfReady() {
    const step = this.#wanted;
    if (step !== this.#shown && this.have(step)) {
      for (const camera of this.all) camera.draw(step);
      this.#shown = step;
    }
    const ariaBusy = String(this.#shown !== null && step !== this.#shown);
    for (const { canvas } of this.all) if (canvas.ariaBusy !== ariaBusy) canvas.ariaBusy = ariaBusy;
  }
}

// What the model gets at the open step, beside what was recorded.

import { go, link, place } from "./address.js";
import { get } from "./api.js";
import { colour, draw, lines, stepAxis } from "./charts.js";
import { $, all, chip, counted, element, empty, grouped, press, rounded, say, swatch } from "./dom.js";

const SIDES = { raw: "Recorded", given: "The model gets" };
const unfolded = new Set();
let wanted = null;
let shown = null;
let isLoading = false;

export const hasSample = () => !isLoading;

export function clearSample() {
  wanted = shown = null;
  $("#windows").replaceChildren(empty("Building the sample. The first one also fits the statistics.", "loading"));
  $("#batch").replaceChildren();
}

/** Episodes that are held out get no augmentation, unless the user asks for it. */
export async function showSample(split) {
  const stage = place.stage || (["val", "test"].includes(split) ? "eval" : "train");
  press(all("[data-stage]"), (own) => own.stage === stage);
  wanted = JSON.stringify({ episode: place.episode, step: place.step, stage, draw: place.draw });
  if (isLoading) return;
  isLoading = true;
  $("#windows").ariaBusy = $("#batch").ariaBusy = String(shown !== null);
  while (wanted && wanted !== shown) {
    const asked = wanted;
    const sample = await get("sample", JSON.parse(asked)).catch((error) => ({ error: error.message }));
    if (!wanted || JSON.parse(wanted).episode !== JSON.parse(asked).episode) continue;
    shown = asked;
    await show(sample, JSON.parse(asked));
  }
  $("#windows").ariaBusy = $("#batch").ariaBusy = "false";
  isLoading = false;
}

export const drawAgain = () => go({ view: "model", stage: "train", draw: place.draw + 1 });

async function show({ error, collator, steps, caveat, nearest, windows, batch }, { step, draw }) {
  const pipeline = error ? "" : [...steps, collator].join(" → ");
  Object.assign($("#pipeline"), { textContent: pipeline, title: pipeline });
  say($("#caveat"), caveat && `Training would stop, so this sample is built as with skip_broken. ${caveat}`);
  const drawings = [];
  const sections = windows && arranged(windows).map((each) => section(each, drawings));
  const { scrollTop } = $("#windows");
  $("#windows").replaceChildren(...(sections ?? [error ? empty(error, "error") : noSample(step, nearest)]));
  $("#windows").scrollTop = scrollTop;
  $("#batch").replaceChildren(...(batch?.map(leaf) ?? [empty("There is no batch at this step.")]));
  await Promise.allSettled(drawings.map((drawing) => drawing()));
  Object.assign($("#windows").dataset, { step, draw });
}

/** Single frames of cameras that are alike share a row, and chunks come early, to fit a small screen. */
function arranged(windows) {
  const rows = new Map();
  for (const each of windows) {
    const { kind, feature, steps, is_pad, shape, raw_shape, dtype, raw, given } = each;
    const captions = steps.map((step, row) => `step ${step}${is_pad[row] ? ", padding" : ""}`);
    const name = kind === "pictures" && steps.length === 1 ? JSON.stringify([steps, shape, raw_shape, dtype]) : each;
    const first = rows.get(name);
    const cameras = [...(first?.cameras ?? []), feature.split(".").at(-1)];
    const joined = first && { feature: "Cameras", key: "Cameras", captions: cameras, raw: [...first.raw, ...raw], given: [...first.given, ...given] };
    rows.set(name, { ...each, captions, cameras, ...joined });
  }
  const order = ({ kind, steps }) => ["pictures", "numbers", "text"].indexOf(kind) + (steps.length < 3 && kind === "numbers") / 2;
  return [...rows.values()].sort((a, b) => order(a) - order(b));
}

function noSample(step, nearest) {
  if (nearest === null) return empty("This episode gives no sample: it is too short for the collator, or idle throughout.");
  const why = `No sample is anchored at step ${step}: its window does not fit, or a transform leaves the step out. `;
  return element("p.empty", {}, why, element("a", link({ step: nearest }), `Go to step ${nearest}`), ", the nearest that has one.");
}

const shapeOf = (shape) => `(${shape.join(", ")})`;

function section(window, drawings) {
  const { feature, key, steps, is_pad, mode, kind } = window;
  const padded = is_pad.filter(Boolean).length;
  const reach = steps.length > 1 ? `${steps.length} steps, from ${steps[0]} to ${steps.at(-1)}` : `step ${steps[0]}`;
  const heading = element("h3", {},
    element("span.clipped", {}, feature),
    element("small", {}, key === feature ? reach : `in “${key}”, ${reach}`),
    padded > 0 && chip(`${counted(padded, "step")} of padding`, "warning"),
    mode && chip(`normalized: ${mode.mode ?? mode}`),
  );
  const pair = (content) => element("div.pair", {}, Object.entries(SIDES).map(([side, title]) => {
    const facts = side === "raw" ? `${window.raw_dtype} ${shapeOf(window.raw_shape)}` : `${window.dtype} ${shapeOf(window.shape)}`;
    return element("div", {}, element("h4", {}, title, element("code", {}, facts.replace("object", "text"))), content(side));
  }));
  const made = element("section.window", {}, heading);
  made.dataset.feature = feature;
  if (kind === "pictures") made.append(pair((side) => pictures(window[side], window)));
  else if (kind === "text") made.append(pair((side) => window[side].map((text) => element("p", {}, text))));
  else if (steps.length < 3) made.append(pair((side) => values(window, side)));
  else {
    const tables = element("div.pair", {}, Object.keys(SIDES).map((side) => values(window, side)));
    made.append(pair((side) => chart(window, side, drawings)), folded(`${key} ${feature}`, "details", element("summary", {}, "Values"), tables));
  }
  return made;
}

/** It stays open from one step to the next. */
function folded(name, kind, ...children) {
  const ontoggle = ({ target }) => (target.open ? unfolded.add(name) : unfolded.delete(name));
  return element(kind, { open: unfolded.has(name), ontoggle }, ...children);
}

function pictures(sources, { captions, is_pad } = {}) {
  const figures = sources.map((src, row) => {
    const image = element("img", { src, alt: "", onload: () => image.classList.toggle("coarse", image.naturalHeight < 100) });
    const caption = captions && element("figcaption", {}, captions[row]);
    return element(is_pad?.[row % is_pad.length] ? "figure.pad" : "figure", {}, image, caption);
  });
  const more = captions?.length > sources.length && element("small", {}, `and ${captions.length - sources.length} more`);
  return element("div.pictures", {}, figures, more);
}

/** Nothing was recorded at a step of padding. */
const columnsOf = (window, side) =>
  window[side].columns.map((column) => column.map((value, row) => (side === "raw" && window.is_pad[row] ? null : value)));

const leftOut = ({ names, width }) => width > names.length && element("small", {}, `The first ${names.length} of ${grouped(width)} columns.`);

function values(window, side) {
  const columns = columnsOf(window, side);
  const head = element("tr", {}, ["step", ...window[side].names].map((name) => element("th", {}, name)));
  const rows = window.steps.map((step, row) =>
    element(window.is_pad[row] ? "tr.pad" : "tr", {}, element("th", {}, String(step)), columns.map((column) => element("td", {}, rounded(column[row] ?? "–")))),
  );
  return element("div.values.scroll", {}, element("table", {}, head, rows), leftOut(window[side]));
}

function chart(window, side, drawings) {
  const { steps, is_pad } = window;
  const target = element("div.chart");
  const half = Math.abs(steps[1] - steps[0]) / 2 || 0.5;
  const shapes = [];
  for (const [row, step] of steps.entries()) {
    if (is_pad[row] && is_pad[row - 1]) shapes.at(-1).x1 = step + half;
    else if (is_pad[row]) shapes.push({ type: "rect", x0: step - half, x1: step + half, yref: "paper", y0: 0, y1: 1, fillcolor: "#fdf3d9", line: { width: 0 }, layer: "below" });
  }
  const x = stepAxis(Math.min(...steps) - half, Math.max(...steps) + half, shapes.length ? "step (padding is shaded)" : "step");
  drawings.push(() => draw(target, lines(steps, columnsOf(window, side), steps.length <= 20), { x, shapes }));
  const keys = window[side].names.map((name, number) => element("span.key", {}, swatch(colour(number)), name));
  return [target, element("div.keys", {}, keys), leftOut(window[side])];
}

function leaf({ path, dtype, shape, range, text, pictures: sources }) {
  const reach = range && (range[0] === range[1] ? rounded(range[0]) : `from ${rounded(range[0])} to ${rounded(range[1])}`);
  const facts = [shape ? `${dtype} ${shapeOf(shape)}` : dtype, reach ?? text?.slice(0, 80)].filter(Boolean).join(" · ");
  const summary = element("summary", {}, element("code", {}, path), element("small.clipped", {}, facts));
  return folded(path, "details.leaf", summary, sources ? pictures(sources) : element("pre.scroll", {}, text));
}

$("#draw").onclick = drawAgain;
for (const button of all("[data-stage]")) button.onclick = () => go({ stage: button.dataset.stage });

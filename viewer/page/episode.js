// The open episode: its facts, its step, and playing. The recording or the sample follows the step.

import { go, link, note, place } from "./address.js";
import { newest } from "./api.js";
import { Cameras } from "./cameras.js";
import { $, counted, element, grouped, say } from "./dom.js";
import { idsShown, opening, splitChip } from "./episodes.js";
import { labelsReceiver, openLabels } from "./labels.js";
import { Plots } from "./plots.js";
import { clearSample, hasSample, showSample } from "./sample.js";

const USUAL_FPS = 20;
const CATCH_UP_SECONDS = 0.25;
const askEpisode = newest("episode");
const askRemarks = newest("remarks");

let open = null; // {id, described, controller, recording, playsAtOnce}
let loading = Promise.resolve();
let playing = null;
// The episodes that ↑ and ↓ go through, as the table was when it was left. So a turn waits for no
// server, which would give the next key's label to the wrong episode, and no label reorders them.
let tour = null; // {ids, isWhole}
let held = null; // What keys have asked for since a turn began to wait for the whole tour.

export function endTour() {
  close();
  tour = null;
}

function close() {
  pause();
  openLabels(null);
  open?.controller.abort();
  open = held = null;
}

export function enterEpisode() {
  if (open?.id === place.episode) return open.described && showView();
  close();
  open = { id: place.episode, controller: new AbortController() };
  if (!tour?.ids.includes(open.id)) tour = { ids: idsShown(), isWhole: false };
  loading = load(open);
}

async function load(own) {
  Object.assign($("#episode-id"), { textContent: own.id, title: own.id });
  for (const part of ["#recording", "#model", "#instruction"]) $(part).hidden = true;
  for (const part of ["#facts", "#problems", "#step"]) $(part).replaceChildren();
  Object.assign($("#no-episode"), { hidden: false, className: "card empty loading", textContent: "Opening the episode…" });
  $("#labels").hidden = false;
  showTurns();
  clearSample();
  openLabels(own.id);
  refreshRemarks();
  const outcome = await askEpisode({ episode: own.id, where: place.where, sort: place.sort, lists: Number(!tour.isWhole) });
  if (!outcome || own !== open) return;
  own.described = outcome.answer ?? { error: outcome.error.message };
  own.isUnanswered = Boolean(outcome.error && !outcome.error.status);
  const { row, position, matching, length, ids, page, error } = own.described;
  if (ids) tour = { ids, isWhole: true };
  showTurns();
  $("#labels").hidden = !row;
  $("#transport").hidden = !length;
  $("#no-episode").className = "card empty error";
  say($("#no-episode"), length ? null : error);
  if (row) {
    note({ page });
    const among = position ? `${grouped(position)} of ${grouped(matching)}` : "outside the filter";
    const success = typeof row.success === "boolean" && (row.success ? "succeeded" : "failed");
    const facts = [among, length && counted(length, "step"), success].filter(Boolean).join(" · ");
    $("#facts").replaceChildren(row.split ? splitChip(row.split) : "", facts);
  }
  showView();
  if (own.playsAtOnce) playOrPause();
}

export function openAgainIfUnanswered() {
  if (!open?.isUnanswered) return;
  close();
  enterEpisode();
}

/** Labels and findings may change while the episode is open. */
export async function refreshRemarks() {
  const own = open;
  const receive = labelsReceiver();
  const answer = own && (await askRemarks({ episode: own.id }))?.answer;
  if (!answer || own !== open) return;
  receive(answer.labels);
  await loading;
  if (own !== open || !own.described?.length) return;
  const { error } = own.described;
  const problems = error ? [{ severity: "error", kind: "instruction", message: error }, ...answer.problems] : answer.problems;
  $("#problems").replaceChildren(...problems.map(problem));
}

function problem({ severity, kind, feature, message, step, steps }) {
  const jump = steps > 0 && element("a", link({ step }), steps > 1 ? `${grouped(steps)} steps, from step ${step}` : `step ${step}`);
  return element(`p.message.${severity}`, {}, element("strong", {}, kind), ` ${feature ?? ""}: `.replace(" :", ":"), message, jump);
}

function showView() {
  const { id, described, controller } = open;
  if (!described.length) return;
  pause();
  $("#recording").hidden = place.view !== "episode";
  $("#model").hidden = place.view !== "model";
  $("#scrubber").max = described.length - 1;
  if (place.view === "episode" && !open.recording) {
    const { signal } = controller;
    open.recording = { cameras: new Cameras(id, described, signal), plots: new Plots(id, described, signal, seek) };
  }
  showStep(place.step);
}

function showStep(wanted) {
  const { length, fps, instructions, row } = open.described;
  const step = Math.max(0, Math.min(wanted, length - 1));
  note({ step });
  $("#scrubber").value = step;
  $("#step").textContent = `step ${step} of ${length - 1}` + (fps ? ` · ${(step / fps).toFixed(2)} s` : "");
  const instruction = instructions.findLast(([first]) => first <= step)?.[1];
  const hasAny = instructions.some(([, text]) => text);
  say($("#instruction"), hasAny ? instruction || "none at this step" : row.task?.toString());
  if (place.view === "model") return showSample(row.split);
  open.recording.cameras.show(step, playing !== null);
  open.recording.plots.show(step, playing !== null);
}

export function seek(step) {
  if (!open?.described?.length) return;
  pause();
  showStep(step);
}

function neighbour(direction) {
  const at = tour.ids.indexOf(open.id);
  return at >= 0 && tour.ids[at + (direction === "next" ? 1 : -1)];
}

function showTurns() {
  for (const direction of ["previous", "next"]) $(`#${direction}`).disabled = !neighbour(direction);
}

export function turn(direction) {
  const id = open && neighbour(direction);
  if (id) return go({ ...opening(id), view: place.view });
  if (!open || open.described || tour.isWhole) return;
  const acts = (held = [() => turn(direction)]);
  loading.finally(() => {
    if (held !== acts) return;
    held = null;
    for (const act of acts) inOrder(act);
  });
}

/** What follows a key that opens a box is text, and must not pass for further keys. */
export function inOrder(act, opensBox = false) {
  if (!held) return act();
  if (!held.isTyping) held.push(act);
  held.isTyping ||= opensBox;
}

function pause() {
  if (playing === null) return;
  cancelAnimationFrame(playing);
  playing = null;
  open.recording?.plots.show(Number($("#scrubber").value));
  $("#play").textContent = "Play";
}

/** Time waits for frames that are late, and skips steps only where the screen cannot show all. */
export function playOrPause() {
  if (open && !open.described) return (open.playsAtOnce = !open.playsAtOnce);
  if (playing !== null || !open?.described?.length) return pause();
  const last = open.described.length - 1;
  const isReady = (step) => (place.view === "model" ? hasSample() : open.recording.cameras.have(step));
  if (place.step === last) showStep(0);
  let before = null;
  let owed = 0;
  const tick = (now) => {
    const rate = (open.described.fps ?? USUAL_FPS) * Number($("#speed").value);
    const most = Math.ceil(rate / 50);
    owed = Math.min(owed + ((now - (before ?? now)) * rate) / 1000, most + rate * CATCH_UP_SECONDS);
    before = now;
    let step = place.step;
    while (step - place.step < Math.min(most, Math.floor(owed)) && step < last && isReady(step + 1)) step++;
    owed -= step - place.step;
    if (step > place.step) showStep(step);
    if (step === last) pause();
    else playing = requestAnimationFrame(tick);
  };
  playing = requestAnimationFrame(tick);
  $("#play").textContent = "Pause";
}

$("#play").onclick = playOrPause;
$("#back").onclick = () => seek(place.step - 1);
$("#forward").onclick = () => seek(place.step + 1);
$("#scrubber").oninput = () => seek($("#scrubber").valueAsNumber);
$("#speed").onchange = () => $("#speed").blur();
$("#previous").onclick = () => turn("previous");
$("#next").onclick = () => turn("next");

// The open episode's labels. Changes are saved one by one in order, and stay here until they are.

import { post } from "./api.js";
import { $, all, counted, element, press } from "./dom.js";

const TYPING_MS = 250;

const unsaved = []; // {episode, field, value}; a note also has the text that it began from, as `was`.
let episode = null;
let saved = {};
let sending = null;
let failure = null;
let saves = 0;
let savesHere = 0;
let path = "";
let typing = null;

const labelsNow = () => ({ ...saved, ...Object.fromEntries(pendingHere().map(({ field, value }) => [field, value])) });
const pendingHere = () => unsaved.filter((change) => change.episode === episode);

export function openLabels(id) {
  if (typing) saveNote();
  $("#note").blur();
  [episode, saved] = [id, {}];
  show();
}

/** Takes labels from the server, unless a save of the same episode has overtaken the request for them. */
export function labelsReceiver() {
  const then = savesHere;
  return (labels) => {
    if (savesHere !== then || typing) return;
    saved = labels;
    show();
  };
}

export function showLabelsPath(given) {
  if (path !== (path = given)) showState();
}

export function setLabel(field, value) {
  if (!episode || $("#labels").hidden) return;
  const waiting = pendingHere().find((change) => change.field === field && change !== sending);
  if (waiting) waiting.value = value;
  else unsaved.push({ episode, field, value, was: field === "note" ? labelsNow().note : null });
  show();
  save();
}

function saveNote() {
  clearTimeout(typing);
  typing = null;
  setLabel("note", $("#note").value.trim() || null);
}

/** A change that fails holds up only later ones of the same cell. */
async function save() {
  if (sending) return;
  failure = null;
  const failed = [];
  const isFree = (change) => !failed.some((other) => isSameCell(change, other));
  while ((sending = unsaved.find(isFree))) {
    const change = sending;
    showState();
    try {
      const labels = await post("label", { ...change, path });
      unsaved.splice(unsaved.indexOf(change), 1);
      saves++;
      if (change.episode === episode) savesHere++;
      // A note from elsewhere must not pass for the one that the text in the box began from.
      if (change.episode === episode) saved = typing && change.field !== "note" ? { ...labels, note: saved.note } : labels;
      for (const later of unsaved) if (isSameCell(later, change) && change.field === "note") later.was = labels.note;
    } catch (error) {
      failed.push(change);
      failure ??= { change, error };
    }
  }
  showFailure();
  showState();
  show();
}

const isSameCell = (one, other) => one.episode === other.episode && one.field === other.field;

function show() {
  const { keep, score, note } = labelsNow();
  press(all("[data-keep]"), (own) => [true, false, 0, 1].includes(keep) && String(Boolean(keep)) === own.keep);
  press(all("[data-score]"), (own) => Number(own.score) === score);
  const isSame = $("#note").value.trim() === (note ?? "");
  const isBeingWritten = typing || (document.activeElement === $("#note") && pendingHere().length);
  if (!isSame && !isBeingWritten) $("#note").value = note ?? "";
}

function showState() {
  const state = sending ? "saving" : failure ? "failed" : saves ? "saved" : "idle";
  const name = path.split(/[\\/]/).at(-1);
  const texts = { idle: `Labels go to ${name}`, saving: "Saving…", saved: `Saved in ${name}`, failed: "Not saved" };
  Object.assign($("#saving"), { textContent: texts[state], title: path }).dataset.state = state;
}

function showFailure() {
  $("#unsaved").hidden = !failure;
  if (!failure) return;
  const { change, error } = failure;
  const button = (text, onclick) => element("button", { onclick }, text);
  if (error.status !== 409) {
    const text = `${counted(unsaved.length, "change")} could not be saved. ${error.message}`;
    const discard = () => {
      unsaved.splice(0, Infinity, ...unsaved.filter((other) => other === sending || !isSameCell(other, change)));
      save();
    };
    const label = unsaved.length > 1 ? "Discard the first" : "Discard";
    return $("#unsaved").replaceChildren(element("span", {}, text), button("Try again", save), button(label, discard));
  }
  const theirs = error.answer.note;
  const settle = (choose) => () => {
    const own = unsaved.filter((other) => isSameCell(other, change));
    for (const each of own) unsaved.splice(unsaved.indexOf(each), 1);
    const value = choose(own.at(-1).value);
    unsaved.push({ ...change, value, was: theirs });
    if (change.episode === episode) $("#note").value = value ?? "";
    save();
  };
  $("#unsaved").replaceChildren(
    element("span", {}, `Your note on ${change.episode} is not saved: it was changed elsewhere, to “${theirs ?? ""}”.`),
    button("Keep both", settle((mine) => [theirs, mine].filter(Boolean).join("; "))),
    button("Keep mine", settle((mine) => mine)),
    button("Keep theirs", settle(() => theirs)),
  );
}

export const hasUnsavedLabels = () => unsaved.length > 0;
export const retryLabels = save;

for (const button of all("[data-keep], [data-score]")) {
  const [[field, text]] = Object.entries(button.dataset);
  button.onclick = () => setLabel(field, button.ariaPressed === "true" ? null : JSON.parse(text));
}
$("#note").oninput = () => (typing ??= setTimeout(saveNote, TYPING_MS));
$("#note").onblur = () => typing && saveNote();
$("#note").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#note").blur();
};
// A tab may be closed or discarded without a `beforeunload`.
for (const name of ["visibilitychange", "pagehide"]) addEventListener(name, () => typing && saveNote());
addEventListener("beforeunload", (event) => {
  if (typing) saveNote();
  // The request that is under way outlives the page.
  if (failure || unsaved.some((change) => change !== sending)) event.preventDefault();
});

// The keyboard, and the dialog that explains it.

import { go, place } from "./address.js";
import { $, all, element } from "./dom.js";
import { inOrder, playOrPause, seek, turn } from "./episode.js";
import { setLabel } from "./labels.js";
import { drawAgain } from "./sample.js";

const stride = (event) => (event.shiftKey ? 10 : 1);
const NAMES = { " ": "Space", ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓", Escape: "Esc" };

// Each with its keys, its line in the dialog, and what it does.
const IN_AN_EPISODE = [
  [[" "], "Play or pause", playOrPause],
  [["ArrowLeft", "ArrowRight"], "Step back or on; ten steps with Shift", (event) => seek(place.step + stride(event) * (event.key === "ArrowLeft" ? -1 : 1))],
  [["Home", "End"], "The first or the last step", ({ key }) => seek(key === "Home" ? 0 : Infinity)],
  [["ArrowUp", "ArrowDown"], "The previous or the next episode in the table", ({ key }) => turn(key === "ArrowUp" ? "previous" : "next")],
  [["K"], "Keep", () => setLabel("keep", true)],
  [["D"], "Drop", () => setLabel("keep", false)],
  [["U"], "Undecided: neither keep nor drop", () => setLabel("keep", null)],
  [[..."123450"], "The score; 0 takes it away", ({ key }) => setLabel("score", Number(key) || null)],
  [["N"], "Write a note; Enter ends it", () => $("#note").focus()],
  [["M"], "What the model gets, and back", () => go({ view: place.view === "model" ? "episode" : "model" })],
  [["A"], "A new draw of the augmentation", drawAgain],
  [["Escape"], "Back to the table", () => go({ view: "episodes" })],
];
const ANYWHERE = [
  [["/"], "Write a filter", () => (go({ view: "episodes" }), $("#where").select())],
  [["?"], "This list", () => $("#keys").showModal()],
];

let clicked = null;
addEventListener("pointerdown", ({ target }) => (clicked = target));
addEventListener("focusout", ({ target }) => target === clicked && (clicked = null));

/** A list keeps the focus after the mouse has closed it, and then the keys are the page's. */
function isForList(list, key) {
  if (CSS.supports("selector(:open)") && list.matches(":open")) return true;
  return key === " " || (list !== clicked && key.startsWith("Arrow"));
}

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || $("dialog[open]")) return;
  if (target.matches("textarea, input:not([type=range])")) return key === "Escape" && target.blur();
  if (target.matches("select") && isForList(target, key)) return;
  const known = place.view === "episodes" ? ANYWHERE : [...IN_AN_EPISODE, ...ANYWHERE];
  const [, , act] = known.find(([keys]) => keys.includes(key.length > 1 ? key : key.toUpperCase())) ?? [];
  if (!act) return;
  event.preventDefault();
  // Some browsers would also click the button that has the focus.
  if (key === " " || target.matches("select")) target.blur();
  if (key === "Escape") return act(event);
  if (!event.repeat || key.startsWith("Arrow")) inOrder(() => act(event), "N/".includes(key.toUpperCase()));
});

for (const [keys, meaning] of [...IN_AN_EPISODE, ...ANYWHERE]) {
  $("#keys dl").append(element("dt", {}, keys.map((key) => element("kbd", {}, NAMES[key] ?? key))), element("dd", {}, meaning));
}
$("#show-keys").onclick = () => $("#keys").showModal();
for (const button of all("[data-close]")) button.onclick = () => button.closest("dialog").close();

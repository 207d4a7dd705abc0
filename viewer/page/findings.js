// What `robofeed check` finds, as it finds it.

import { link } from "./address.js";
import { get, post } from "./api.js";
import { $, all, chip, counted, element, empty, grouped } from "./dom.js";
import { opening } from "./episodes.js";

const WITHOUT_FINDINGS = {
  idle: "The check reads every step of every episode, so for this dataset it waits to be asked.",
  running: "Nothing so far.",
  stopped: "Nothing in the episodes that were read.",
  done: "The check found nothing wrong.",
};
let listed;

export async function showFindings({ state, error, done, total, found }) {
  const isRunning = state === "running";
  const progress = `${grouped(done)} of ${counted(total, "episode")}`;
  $("#check-state").textContent = { running: progress, stopped: `stopped at ${progress}` }[state] ?? "";
  $("#check-state").className = isRunning ? "loading" : "";
  const onclick = () => post("check", { run: !isRunning }).then(showFindings, () => {});
  Object.assign($("#check"), { hidden: state === "done", textContent: isRunning ? "Stop" : "Run the check", onclick });
  if (listed === `${state} ${found}`) return;
  const groups = found ? await get("findings") : [];
  listed = `${state} ${found}`;
  const open = new Set(all("#findings details[open]").map((each) => each.title));
  const lists = groups.map((each) => group(each, open));
  if (error) lists.unshift(element("p.message.error", {}, error));
  $("#findings").replaceChildren(...(lists.length ? lists : [empty(WITHOUT_FINDINGS[state])]));
}

function group({ count, findings }, open) {
  const [{ severity, kind, feature }] = findings;
  const title = `${severity}: ${kind} ${feature ?? ""}`.trim();
  const summary = element("summary.clipped", {}, chip(grouped(count), severity), kind, " ", element("small", {}, feature));
  const lines = findings.map(({ episode, step, message }) =>
    element("p", {}, episode && element("a", link(opening(episode, step)), episode), " ", message),
  );
  const more = count > findings.length && element("p", {}, `And ${grouped(count - findings.length)} more. robofeed check lists all.`);
  return element("details", { title, open: open.has(title) }, summary, lines, more);
}

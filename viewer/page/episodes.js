// The table of episodes, its filter, and that filter as config.

import { go, link, note, place } from "./address.js";
import { newest } from "./api.js";
import { $, all, chip, counted, element, grouped, rounded, say } from "./dom.js";
import { showSummary } from "./summary.js";

const SPLITS = ["train", "val", "test"];
const askPage = newest("episodes");
const askConfig = newest("config");
let shown = null;
let filterInBox = null;

export const opening = (episode, step = 0) => ({ view: "episode", episode, step: step ?? 0, stage: "", draw: 0 });

/** The episode that was open last, or else the page's first. */
export function episodeAtHand() {
  return place.episode || shown?.rows[0]?.[0];
}

export const idsShown = () => shown?.rows.map(([id]) => id) ?? [];

export const leaveEpisodes = () => (filterInBox = null);

export function enterEpisodes() {
  if (filterInBox !== place.where) $("#where").value = filterInBox = place.where;
  $("#rows").ariaBusy = String(shown !== null);
  refreshEpisodes(true);
}

export async function refreshEpisodes(hasMoved = false) {
  const { where, sort, page } = place;
  const outcome = await askPage({ where, sort, page });
  if (!outcome) return;
  const { answer, error } = outcome;
  say($("#filter-error"), error?.message);
  $("#where").ariaInvalid = String(Boolean(error));
  $("#rows").ariaBusy = String(Boolean(error && shown));
  $("#show-config").disabled = Boolean(error) || !where;
  $("#clear-filter").disabled = !where;
  $("#no-rows").classList.remove("loading");
  if (error) return say($("#no-rows"), shown ? null : "Correct the filter, or clear it.");
  shown = answer;
  if (place.view === "episodes" && answer.page !== page) note({ page: answer.page });
  showTable(answer);
  if (hasMoved) $("#rows").scrollTop = 0;
  if (hasMoved) $("#rows [aria-current]")?.scrollIntoView({ block: "center" });
  showSummary(answer.summary, answer.matching);
}

function showTable({ columns, rows, problems, first, matching, total }) {
  const kinds = columns.map((_, column) => (rows.some((row) => typeof row[column] === "number") ? "number" : ""));
  $("#rows thead").replaceChildren(element("tr", {}, columns.map((name, column) => heading(name, kinds[column])), element("th")));
  $("#rows tbody").replaceChildren(
    ...rows.map(([id, ...values], number) => {
      const cells = values.map((value, column) => cell(columns[column + 1], value, kinds[column + 1]));
      const name = element("td", { title: id }, element("a", link(opening(id)), id), badge(problems[number]));
      const ariaCurrent = id === place.episode ? "true" : null;
      return element("tr", { ariaCurrent, onclick: () => go(opening(id)) }, name, cells, element("td"));
    }),
  );
  say($("#no-rows"), rows.length ? null : "No episode meets this condition.");
  const range = rows.length < matching ? `${grouped(first + 1)}–${grouped(first + rows.length)} of ` : "";
  const among = place.where ? `, filtered from ${grouped(total)}` : "";
  $("#count").textContent = range + counted(matching, "episode") + among;
  for (const button of all("[data-turn]")) {
    button.hidden = rows.length === matching;
    button.disabled = ["first", "previous"].includes(button.dataset.turn) ? !first : first + rows.length >= matching;
  }
}

function heading(name, className) {
  const ariaSort = new Map([[`+${name}`, "ascending"], [`-${name}`, "descending"]]).get(sortInForce()) ?? null;
  const onclick = () => go({ sort: ariaSort === "ascending" ? `-${name}` : name, page: 0, episode: "" });
  return element("th", { className, ariaSort }, element("button", { onclick, title: `Sort by ${name}` }, name));
}

const sortInForce = () => (place.sort.startsWith("-") ? place.sort : `+${place.sort || "id"}`);

function cell(name, value, className) {
  if (name === "keep" && [true, false, 0, 1].includes(value)) {
    return element("td", {}, value ? chip("keep", "good") : chip("drop", "error"));
  }
  if (name === "split" && value) return element("td", {}, splitChip(value));
  return element("td", { className, title: String(value ?? "") }, rounded(value));
}

export const splitChip = (split) => chip(split, SPLITS.includes(split) ? split : "plain");

function badge(problems) {
  const worst = problems.find(({ severity }) => severity === "error") ?? problems[0];
  const more = problems.length > 1 ? ` +${problems.length - 1}` : "";
  return worst && chip(worst.kind + more, worst.severity, problems.map(({ message }) => message).join("\n"));
}

async function showConfig() {
  const verdict = (className, text) => Object.assign($("#config-verdict"), { className, textContent: text });
  $("#config-text").textContent = "";
  Object.assign($("#copy"), { disabled: true, textContent: "Copy" });
  verdict("message loading", "Trying these options…");
  $("#config").showModal();
  const outcome = await askConfig({ where: place.where });
  if (!outcome) return;
  const { text, refusal, chosen, differing, unopened, replaced } = outcome.answer ?? { refusal: outcome.error.message };
  $("#config-text").textContent = text ?? "";
  $("#copy").disabled = !text;
  if (refusal) return verdict("message error", `Training would refuse this. ${refusal}`);
  const chooses = `These options choose ${counted(chosen, "episode")}`;
  if (unopened) return verdict("message warning", `${chooses}. Training also needs skip_broken or exclude, since ${counted(unopened, "episode")} cannot be read.`);
  if (replaced) return verdict("message warning", `${chooses}. They replace the config's labels, ${replaced}.`);
  if (differing) return verdict("message warning", `${chooses}, which differ from the table's in ${grouped(differing)}. Other options have a say too, and a mixture filters each dataset on its own.`);
  verdict("message good", `${chooses}, the same as the table shows. Their split is drawn anew, unless split_method is hash.`);
}

async function copyConfig() {
  getSelection().selectAllChildren($("#config-text"));
  const copied = navigator.clipboard.writeText($("#config-text").textContent);
  $("#copy").textContent = await copied.then(() => "Copied", () => "Press Ctrl+C");
}

$("#filter").onsubmit = (event) => {
  event.preventDefault();
  go({ where: $("#where").value.trim(), page: 0, episode: "" });
};
$("#clear-filter").onclick = () => go({ where: "", page: 0 });
$("#show-config").onclick = showConfig;
$("#copy").onclick = copyConfig;
for (const button of all("[data-turn]")) {
  button.onclick = () => {
    const pages = { first: 0, previous: shown.page - 1, next: shown.page + 1, last: shown.matching };
    go({ page: pages[button.dataset.turn] });
  };
}

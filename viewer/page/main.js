// Shows the view that the address names, and keeps up with other tabs and with the check.

import { follow, go, place } from "./address.js";
import { get } from "./api.js";
import { $, all, press, say } from "./dom.js";
import { enterEpisode, endTour, openAgainIfUnanswered, refreshRemarks } from "./episode.js";
import { enterEpisodes, episodeAtHand, leaveEpisodes, refreshEpisodes } from "./episodes.js";
import { showFindings } from "./findings.js";
import "./keys.js";
import { hasUnsavedLabels, retryLabels, showLabelsPath } from "./labels.js";

const POLL_MS = 1000;
let title = "";
let seen = null;

function showView() {
  const isList = place.view === "episodes";
  $("#episodes").hidden = !isList;
  $("#episode").hidden = isList;
  press(all("[data-view]"), (own) => own.view === place.view);
  showTitle();
  if (!isList) return leaveEpisodes(), enterEpisode();
  endTour();
  enterEpisodes();
}

function showTitle() {
  document.title = [place.view !== "episodes" && place.episode, title, "robofeed"].filter(Boolean).join(" · ");
}

async function poll() {
  const status = await get("status").catch(() => null);
  const wasOffline = !$("#offline").hidden;
  $("#offline").hidden = status !== null;
  if (!status) return;
  const isAnotherViewer = seen && seen.labels.path !== status.labels.path;
  if (isAnotherViewer) return hasUnsavedLabels() ? retryLabels() : location.assign("/");
  Object.assign($("#title"), { textContent: (title = status.title), title });
  showTitle();
  showLabelsPath(status.labels.path);
  say($("#notice"), status.labels.error ?? status.notice);
  if (wasOffline) retryLabels();
  openAgainIfUnanswered();
  const hasChanged = seen && (seen.labels.version !== status.labels.version || seen.check.found !== status.check.found);
  seen = status;
  if (hasChanged || wasOffline) await (place.view === "episodes" ? refreshEpisodes() : refreshRemarks());
  await showFindings(status.check);
}

async function keepPolling() {
  try {
    if (!document.hidden || !seen) await poll();
  } finally {
    setTimeout(keepPolling, POLL_MS);
  }
}

for (const button of all("[data-view]")) {
  button.onclick = () => {
    const [{ view }, episode] = [button.dataset, episodeAtHand()];
    if (view === "episodes") go({ view });
    else if (episode) go({ view, episode, step: episode === place.episode ? place.step : 0 });
  };
}
// The first status comes before the first view, so that no later change goes unnoticed.
keepPolling().finally(() => follow(showView));

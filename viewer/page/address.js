// Where the user is. All of it is in the address, so that a link or a reload comes back to it.

const DEFAULTS = { view: "episodes", episode: "", step: 0, stage: "", draw: 0, where: "", sort: "", page: 0 };
// Browsers limit how often a page may rewrite its address.
const REWRITE_MS = 400;

export const place = {};
let listener, timer, writtenAt = -REWRITE_MS;

function read() {
  const query = new URLSearchParams(location.search);
  for (const [name, usual] of Object.entries(DEFAULTS)) {
    const given = query.get(name);
    place[name] = typeof usual === "number" ? Math.max(0, parseInt(given) || 0) : given ?? usual;
  }
  place.view = !place.episode ? "episodes" : place.view === "model" ? "model" : "episode";
}

export function addressOf(changes = {}) {
  const { view, ...wanted } = { ...place, ...changes };
  const names = view === "episodes" ? ["where", "sort", "page"] : ["episode", "step", "where", "sort"];
  const query = new URLSearchParams(view === "model" ? { view } : {});
  for (const name of view === "model" ? [...names, "stage", "draw"] : names) {
    if (wanted[name] !== DEFAULTS[name] || name === "step") query.set(name, wanted[name]);
  }
  return `/?${query}`.replace(/\?$/, "");
}

function rewrite() {
  clearTimeout(timer);
  timer = null;
  writtenAt = performance.now();
  history.replaceState(null, "", addressOf());
}

/** Go somewhere that the back button returns from. */
export function go(changes) {
  if (timer) rewrite();
  Object.assign(place, changes);
  if (addressOf() !== location.pathname + location.search) history.pushState(null, "", addressOf());
  listener();
}

/** Note a change that its view has made already. */
export function note(changes) {
  Object.assign(place, changes);
  const wait = writtenAt + REWRITE_MS - performance.now();
  if (wait <= 0) rewrite();
  else timer ??= setTimeout(rewrite, wait);
}

/** The properties of a link that moves within the page, and also opens in a new tab. */
export function link(changes) {
  const onclick = (event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  };
  return { href: addressOf(changes), onclick };
}

export function follow(onMove) {
  listener = onMove;
  addEventListener("popstate", () => {
    clearTimeout(timer);
    timer = null;
    const { episode } = place;
    read();
    place.episode ||= episode; // The table marks the row that was open.
    listener();
  });
  read();
  listener();
}

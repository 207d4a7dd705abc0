// Building elements and wording numbers. Text only ever enters the page as text nodes.

export const $ = (selector) => document.querySelector(selector);
export const all = (selector) => [...document.querySelectorAll(selector)];

/** `element("p.a.b", {title}, ...children)`. Children that are null or false are left out. */
export function element(kind, properties = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes);
  made.append(...children.flat().filter((child) => child != null && child !== false));
  return made;
}

export const empty = (text, kind) => element(kind ? `p.empty.${kind}` : "p.empty", {}, text);
export const chip = (text, kind = "plain", title = "") => element(`span.chip.${kind}`, { title }, text);
export const swatch = (colour) => element("i.swatch", { style: `background: ${colour}` });

/** Show a text, or hide its element if there is none. */
export function say(target, text) {
  if (target.textContent !== (text ?? "")) target.textContent = text ?? "";
  target.hidden = !text;
}

export function press(buttons, isPressed) {
  for (const button of buttons) button.ariaPressed = String(isPressed(button.dataset));
}

export const grouped = (count) => count.toLocaleString("en-US");
export const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

export function rounded(value) {
  if (typeof value !== "number" || Number.isInteger(value)) return String(value ?? "");
  return String(Number(Math.abs(value) < 100 ? value.toPrecision(4) : value.toFixed(1)));
}

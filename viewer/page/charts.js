// Plotly, which is large and so loads after the first view. It gets no text from a dataset, since
// it would take that for markup.

import { element } from "./dom.js";

export const MARGIN = { l: 46, r: 10, t: 6, b: 32 };
const COLOURS = ["#2f5fd0", "#e8710a", "#1a9a5b", "#d43a3a", "#8a55d1", "#0e9db5", "#d1479f", "#8c6239", "#8a9a12", "#5d6878"];
const AXIS = { fixedrange: true, zeroline: false, gridcolor: "#eceff4" };

export const colour = (number) => COLOURS[number] ?? `hsl(${(number * 137) % 360} 60% ${35 + (number % 3) * 10}%)`;

let loading;
function plotly() {
  return (loading ??= new Promise((resolve, reject) => {
    const onerror = () => {
      loading = null;
      reject(new Error("The plotting library did not load."));
    };
    document.head.append(element("script", { src: "/page/plotly.min.js", onload: () => resolve(window.Plotly), onerror }));
  }));
}

const resizes = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    const { width, height } = contentRect;
    if (!target.isConnected) {
      resizes.unobserve(target);
      window.Plotly.purge(target);
    } else if (width && (target.layout.width !== width || target.layout.height !== height)) {
      window.Plotly.relayout(target, { width, height });
    }
  }
});

export async function draw(target, traces, { x = {}, y = {}, ...more } = {}) {
  const library = await plotly();
  if (!target.isConnected) return;
  const { width, height } = target.getBoundingClientRect();
  const layout = {
    ...(width ? { width, height } : {}),
    margin: { ...MARGIN, autoexpand: false },
    showlegend: false,
    font: { size: 10.5, color: "#626d7f", family: getComputedStyle(target).fontFamily },
    xaxis: { ...AXIS, ...x },
    yaxis: { ...AXIS, ...y },
    ...more,
  };
  await library.react(target, traces, layout, { staticPlot: !more.hovermode, displayModeBar: false });
  resizes.observe(target);
}

/** A line for each column. What is not a number leaves a gap. */
export function lines(steps, columns, hasMarkers) {
  return columns.map((column, number) => ({
    x: steps,
    y: column.map((value) => (typeof value === "number" ? value : null)),
    mode: hasMarkers ? "lines+markers" : "lines",
    line: { color: colour(number), width: 1.4 },
    marker: { size: 4 },
  }));
}

export const titled = (text) => ({ text, standoff: 3, font: { size: 11 } });

/** An axis of whole steps. */
export function stepAxis(first, last, text = "step") {
  const range = last > first ? [first, last] : [first - 1, first + 1];
  return { range, title: titled(text), tickformat: ",d", ...(last - first < 9 ? { dtick: 1 } : {}) };
}

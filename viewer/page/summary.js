// The split, the labels and the histograms of the episodes that meet the filter.

import { draw, titled } from "./charts.js";
import { $, counted, element, empty, grouped } from "./dom.js";

let drawn;

export function showSummary({ steps, splits, kept, dropped, lengths, tasks, task_count }, matching) {
  const { train = 0, val = 0, test = 0 } = splits;
  $("#steps").textContent = `${counted(matching, "episode")}, ${counted(steps, "step")}`;
  const broken = matching - train - val - test;
  const sides = [["train", train, "#2f5fd0"], ["val", val, "#0e9db5"], ["test", test, "#8a55d1"]];
  showShares($("#split"), broken ? [...sides, ["broken", broken, "#d43a3a"]] : sides);
  const open = ["undecided", matching - kept - dropped, "#cbd2dc"];
  showShares($("#labelled"), [["keep", kept, "#1a9a5b"], ["drop", dropped, "#d43a3a"], open]);
  showTasks(tasks, task_count, matching);
  if (drawn !== (drawn = JSON.stringify(lengths))) showLengths(lengths);
}

function showShares(target, shares) {
  const parts = shares.filter(([, count]) => count);
  target.replaceChildren(
    element("div.shares", {}, parts.map(([, count, colour]) => element("i", { style: `flex: ${count}; background: ${colour}` }))),
    ...shares.map(([name, count, colour]) =>
      element("span.key", {}, element("i", { style: `background: ${colour}` }), `${name} ${grouped(count)}`),
    ),
  );
}

function showTasks(tasks, count, matching) {
  const shown = count > tasks.length ? `the ${tasks.length} most frequent of ` : "";
  $("#task-count").textContent = count ? shown + grouped(count) : "";
  const bars = tasks.map(([task, episodes]) => {
    const style = `--share: ${(100 * episodes) / tasks[0][1]}%`;
    return element("div.task", { style, title: task }, element("span.clipped", {}, String(task)), grouped(episodes));
  });
  const none = empty(matching ? "These episodes store no instruction." : "No episodes.");
  $("#tasks").replaceChildren(...(bars.length ? bars : [none]));
}

function showLengths(bins) {
  if (!bins.length) return $("#lengths").replaceChildren(empty("No episodes."));
  const chart = element("div.chart", {}, empty("Drawing…", "loading"));
  $("#lengths").replaceChildren(chart);
  const bars = {
    type: "bar",
    x: bins.map(([first, last]) => (first + last) / 2),
    y: bins.map(([, , count]) => count),
    width: 0.88 * (bins[0][1] - bins[0][0] + 1),
    hovertext: bins.map(([first, last, count]) => `${first}${last > first ? `–${last}` : ""} steps: ${counted(count, "episode")}`),
    hoverinfo: "text",
    marker: { color: "#6d8fe0" },
  };
  const whole = (reach) => ({ tickformat: ",d", ...(reach < 7 ? { dtick: 1 } : {}) });
  const margin = 2 * bars.width;
  const x = { title: titled("steps"), range: [bars.x[0] - margin, bars.x.at(-1) + margin] };
  const y = { title: titled("episodes"), ...whole(Math.max(...bars.y)), tickformat: "~s" };
  // The table gets painted first.
  setTimeout(async () => {
    try {
      await draw(chart, [bars], { x: { ...x, ...whole(x.range[1] - x.range[0]) }, y, hovermode: "x" });
      chart.querySelector(".loading")?.remove();
    } catch (error) {
      chart.replaceChildren(empty(error.message, "error"));
    }
  }, 50);
}

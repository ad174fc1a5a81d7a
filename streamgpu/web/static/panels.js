// The tables and lists beneath the graph.

import { bar, byId, empty, h, s, show } from "./dom.js";
import { bytes, clock, count, duration, exact, percent, plural } from "./format.js";
import { HELD } from "./graph.js";

const ROWS_IN_SIGHT = 10, TENANT_COLOURS = 5, CHECKPOINT_BARS = 30;

function table(heads, rows, attributes) {
  const cells = heads.map(([title, kind]) => h("th", { class: kind, scope: "col" }, title));
  return h("table", attributes, h("thead", {}, h("tr", {}, cells)), h("tbody", {}, rows));
}

const share = (value, kind) => h("td", {}, h("div", { class: "share" }, bar([value, kind]), h("span", {}, percent(value))));
const number = (text) => h("td", { class: "number" }, text);
const load = (each, blamed) => [number(count(each.rows_per_second)), share(each.busy, blamed ? "blamed" : "busy"), share(each.backpressure, "waiting"), number(bytes(each.queued_bytes))];

export function drawStages(job, chosen) {
  const heads = [["Stage"], ["Tasks", "number"], ["Runs on"], ["Rows/s", "number"], ["Busy"], ["Backpressure"], ["Queued", "number"], ["State", "number"]];
  const stages = Object.entries(job.stages);
  if (stages.length > ROWS_IN_SIGHT) stages.sort(([a], [b]) => (b === job.bottleneck) - (a === job.bottleneck));
  const rows = stages.map(([name, stage]) => {
    const blamed = name === job.bottleneck, places = Map.groupBy(stage.tasks, (task) => `${task.device} on ${task.node}`);
    const chips = [...places].map(([place, tasks]) => h("span", { class: "chip" }, places.size > 1 ? `${tasks.length} × ${place}` : place));
    const tag = blamed ? h("span", { class: "pill bad" }, "bottleneck") : stage.backpressure > HELD && h("span", { class: "pill warning" }, "held");
    const tasks = stage.tasks.map((task, index) =>
      h("tr", { class: "task" }, h("td", { colspan: 2 }, `task ${index}`), h("td", {}, `${task.device}, worker ${task.worker}, node ${task.node}`), load(task, blamed), h("td")));
    const holder = stage.watermark_holder != null && h("tr", { class: "task" }, h("td", { colspan: heads.length }, `The watermark follows partition ${stage.watermark_holder}`));
    return [
      h("tr", { class: name === chosen ? "stage chosen" : "stage", "data-stage": name, tabindex: 0, "aria-expanded": String(name === chosen) },
        h("td", {}, h("i", { class: `dot ${stage.kind}`, title: stage.kind }), h("b", {}, name), stage.bolts.length > 0 && h("span", { class: "muted" }, ` + ${stage.bolts.join(", ")}`), tag),
        number(stage.parallelism), h("td", {}, chips), load(stage, blamed), number(bytes(stage.state_bytes))),
      name === chosen && [tasks, holder],
    ];
  });
  show(byId("stages"), rows.length ? table(heads, rows) : empty("It has no tasks."));
}

export function drawDevices(devices, jobs) {
  const colour = (each) => `tenant${jobs.findIndex((job) => job.name === each.job) % TENANT_COLOURS}`;
  const groups = [...Map.groupBy(devices, (each) => `${each.device} · ${each.worker}`)].sort(([a], [b]) => a.startsWith("cpu") - b.startsWith("cpu") || a.localeCompare(b));
  show(byId("devices"), groups.length ? groups.map(([title, tenants]) => {
    const busy = tenants.reduce((sum, each) => sum + each.busy, 0), capacity = Math.max(...tenants.map((each) => each.capacity_bytes ?? 0));
    const used = tenants.reduce((sum, each) => sum + (each.memory_bytes ?? 0), 0);
    return h("div", { class: "device" },
      h("div", { class: "spread" }, h("b", {}, title), h("span", { class: "muted" }, `${busy.toFixed(2)} s of work a second`)),
      h("div", { class: "meter" }, h("span", {}, "time"), bar(...tenants.map((each) => [each.busy / Math.max(1, Math.ceil(busy)), colour(each)]))),
      capacity > 0 && h("div", { class: "meter" }, h("span", {}, "memory"), bar(...tenants.map((each) => [each.memory_bytes / Math.max(capacity, used), colour(each)]))),
      tenants.map((each) => h("div", { class: "spread tenant" },
        h("span", {}, h("i", { class: `dot ${colour(each)}` }), each.job, each.priority !== "normal" && h("span", { class: "chip" }, each.priority)),
        h("span", { class: "muted" }, percent(each.busy), each.capacity_bytes && ` · ${each.memory_bytes ? bytes(each.memory_bytes) : "0 B"} of ${bytes(each.capacity_bytes)}`))));
  }) : empty("No built-in bolt is running."));
}

export function drawCheckpoints(checkpoints) {
  if (!checkpoints) return show(byId("checkpoints"), empty("None are taken. With --checkpoint, state and output survive a crash."));
  const { completed, failed, pending } = checkpoints, history = checkpoints.history.slice(-CHECKPOINT_BARS);
  const longest = Math.max(0.001, ...history.map((each) => each.seconds));
  const bars = history.map((each, index) => {
    const height = Math.max(2, (40 * each.seconds) / longest);
    return s("rect", { class: each.error ? "blamed" : "busy", x: 10 * index, y: 40 - height, width: 7.5, height, rx: 1.5 }, s("title", {}, `${each.number}: ${duration(each.seconds)}`));
  });
  show(byId("checkpoints"),
    h("div", { class: "spread" }, h("b", {}, `${exact(completed)} completed`, failed > 0 && `, ${exact(failed)} failed`),
      h("span", { class: "muted" }, pending ? `${pending.number} under way for ${duration(pending.seconds)}` : `longest ${duration(longest)}`)),
    s("svg", { class: "columns", viewBox: `0 0 ${10 * CHECKPOINT_BARS} 40`, preserveAspectRatio: "none" }, bars),
    h("ul", {}, history.slice(-3).reverse().map((each) => h("li", { class: "spread" },
      h("span", { class: each.error && "error" }, `Checkpoint ${each.number}`, each.error && ` failed: ${each.error}`),
      h("span", { class: "muted" }, `${duration(each.seconds)} · ${clock(each.at)}`)))));
}

export function drawRebalances(moves) {
  const items = moves.toReversed().map((move) => h("li", {}, h("div", {}, move.reason.replaceAll(" -> ", " → ")), h("div", { class: "muted" }, `${clock(move.at)} · took ${duration(move.seconds)}`)));
  show(byId("rebalances"), items.length ? h("ul", {}, items) : empty("None so far. Each will show here, with its reason."));
}

/** `samples` are by sink or by spout. It shows the chosen one, or else the first. */
export function drawSamples(id, samples, chosen, none) {
  const names = Object.keys(samples), name = names.includes(chosen) ? chosen : names[0];
  show(byId(`${id}-tabs`), names.map((each) => h("button", { "data-tab": each, "aria-pressed": String(each === name) }, each)));
  if (!names.length) return show(byId(id), empty(none));
  const { columns, rows, at } = samples[name];
  const body = rows.map((row) => h("tr", {}, row.map((cell) => h("td", { class: cell == null && "muted", title: cell }, cell ?? "null"))));
  show(byId(id), table(columns.map((column) => [column]), body, { class: "rows" }), h("p", { class: "foot" }, `A sample of ${plural(rows.length, "row")}, the latest at ${clock(at)}`));
}

// The topology's stages, where the server has placed them, with what each is doing now.

import { byId, s, show } from "./dom.js";
import { clip, count, percent, plural } from "./format.js";

export const HELD = 0.2;

export function drawGraph(job, drawing, chosen) {
  const { width, height, node } = drawing, rates = new Map(job.edges.map((edge) => [`${edge.from}\n${edge.to}`, edge]));
  const edges = drawing.edges.map((line) => {
    const edge = rates.get(`${line.from}\n${line.to}`), [source, target] = [job.stages[line.from], job.stages[line.to]];
    // Of a stage that is held up, the edges to blame are those into a stage that is itself held up, or at its limit.
    const held = source.backpressure > HELD && (target.backpressure > HELD || line.to === job.bottleneck);
    return { ...line, edge, kind: held ? "held" : edge.rows_per_second ? "flow" : "still" };
  });
  const order = { still: 0, flow: 1, held: 2 };
  show(byId("graph"), s("svg", { viewBox: `0 0 ${width} ${height}`, width, role: "group", "aria-label": "The topology", class: node.compact && "compact" },
    s("defs", {}, Object.keys(order).map((kind) =>
      s("marker", { id: `arrow-${kind}`, class: kind, markerWidth: 7, markerHeight: 8, refX: 6, refY: 4, markerUnits: "userSpaceOnUse" }, s("path", { d: "M0,0L7,4L0,8z" })))),
    s("g", {}, edges.toSorted((a, b) => order[a.kind] - order[b.kind]).map(({ path, edge, kind }) =>
      s("path", { class: `edge ${kind}`, d: path, "marker-end": `url(#arrow-${kind})` },
        s("title", {}, `${edge.from} to ${edge.to}: ${edge.grouping}, ${count(edge.rows_per_second)} rows/s`)))),
    s("g", {}, !node.compact && edges.map(edgeLabel)),
    s("g", {}, drawing.nodes.map((box) => stageBox(box, node, job, chosen)))));
}

/** An edge from a stage's main output shows its rate, and any other its stream's name. */
function edgeLabel({ label: [x, y], edge }) {
  const text = edge.stream ? clip(edge.stream, 10) : `${count(edge.rows_per_second)}/s`, width = 6.2 * text.length + 10;
  return s("g", { class: "label", transform: `translate(${x - 2},${y})` }, s("rect", { x: -width / 2, y: -9, width, height: 18, rx: 9 }), s("text", { y: 4 }, text));
}

function stageBox({ name, x, y }, { width, height, compact }, job, chosen) {
  const stage = job.stages[name], blamed = name === job.bottleneck, held = stage.backpressure > HELD, many = stage.parallelism > 1;
  const problem = job.problems.find((each) => each.stage === name);
  const flag = problem ? (problem.kind === "watermark" ? "holds the watermark" : "stalled") : blamed && "bottleneck";
  const classes = ["node", stage.kind, flag && "blamed", held && "held", name === chosen && "chosen"].filter(Boolean).join(" ");
  const devices = [...new Set(stage.tasks.map((task) => task.device))].join(", "), rate = `${count(stage.rows_per_second)}/s`;
  const pad = compact ? 9 : 13, room = width - 2 * pad, barY = height - (compact ? 9 : 14), right = width - pad;
  const load = held ? `held ${percent(stage.backpressure)}` : `busy ${percent(stage.busy)}`;
  const kind = stage.bolts.length ? `${stage.kind} + ${stage.bolts.length > 1 ? plural(stage.bolts.length, "bolt") : stage.bolts[0]}` : stage.kind;
  return s("g", { class: classes, transform: `translate(${x},${y})`, "data-stage": name, tabindex: 0, role: "button" },
    s("title", {}, `${stage.kind} ${[name, ...stage.bolts].join(" + ")}\n${plural(stage.parallelism, "task")} ${devices}, ${rate}, ${load}`),
    s("rect", { class: "box", width, height, rx: compact ? 7 : 10 }),
    s("circle", { class: "kind", cx: pad + 4, cy: compact ? 12.5 : 18, r: compact ? 3.5 : 4 }),
    s("text", { class: "name", x: pad + 13, y: compact ? 16.5 : 23 }, clip(name, !compact ? 19 : many ? 10 : 14)),
    compact
      ? [many && s("text", { class: "small", x: right, y: 16.5, "text-anchor": "end" }, `×${stage.parallelism}`),
         s("text", { class: "small rate", x: pad, y: 30 }, rate)]
      : [s("text", { class: "small", x: pad, y: 40 }, clip(`${kind} · ${stage.parallelism} × ${devices || "task"}`, 33)),
         s("text", { class: "rate", x: pad, y: 65 }, rate)],
    s("text", { class: "small load", x: right, y: compact ? 30 : 65, "text-anchor": "end" }, load),
    s("rect", { class: "track", x: pad, y: barY, width: room, height: 4, rx: 2 }),
    s("rect", { class: "waiting", x: pad, y: barY, width: room * Math.min(1, stage.busy + stage.backpressure), height: 4, rx: 2 }),
    s("rect", { class: "busy", x: pad, y: barY, width: room * stage.busy, height: 4, rx: 2 }),
    flag && s("g", { class: "flag", transform: `translate(${width / 2},${compact ? -4 : 0})` },
      s("rect", { x: -3.5 * flag.length - 7, y: -8, width: 7 * flag.length + 14, height: 16, rx: 8 }),
      s("text", { y: 3.5 }, flag.toUpperCase())));
}

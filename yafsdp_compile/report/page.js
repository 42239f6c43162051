"use strict";
// Names come from the user's model, so they reach the page only as text nodes and as text on the canvas.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function element(tag, children, className = "") {
  const node = document.createElement(tag);
  node.append(...[children].flat());
  node.className = className;
  return node;
}

function fill(parent, nodes) {
  parent.replaceChildren();
  for (const node of nodes) parent.append(node);
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function seconds(value) {
  return value >= 1 ? `${value.toFixed(2)} s` : `${(value * 1e3).toFixed(value >= 0.01 ? 1 : 2)} ms`;
}

function showSummary() {
  const { planned, unoptimized } = data;
  document.title = `${data.title}: yafsdp report`;
  byId("title").textContent = data.title;
  byId("setting").textContent = data.setting;
  byId("simulation").textContent = `Simulation on ${data.hardware}, not a measurement`;
  byId("schedule").textContent = data.schedule;
  const total = (text) => (data.is_complete ? text : "No total");
  const tiles = [
    ["Forward and backward", total(seconds(planned.step_seconds)), data.is_complete ? `unoptimized: ${seconds(unoptimized.step_seconds)}` : "code runs outside graphs"],
    ["Exposed communication", seconds(planned.exposed_seconds), `unoptimized: ${seconds(unoptimized.exposed_seconds)}`],
    ["Peak memory per rank", total(size(planned.peak_bytes)), `shards and AdamW: ${size(data.resident)}`],
    ["Arena", size(planned.arena_bytes), "for full weights and gradients"],
    ["Sent per rank", size(planned.bytes_sent), `unoptimized: ${size(unoptimized.bytes_sent)}`],
  ];
  const tile = ([name, value, note]) => element("div", [element("p", name), element("strong", value), element("p", note)], "tile");
  fill(byId("tiles"), tiles.map(tile));
  fill(byId("findings"), data.findings.map((line) => element("li", line)));
}

// The chart is a list of rows, and a row a list of boxes whose `top` and `bottom` are shares of its height.

function shape(tag, attributes, text = "") {
  const node = document.createElementNS(byId("shapes").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function drawCurve({ curve, chosen }) {
  const [least, most] = [curve[0][0], curve.at(-1)[0]];
  const slowest = Math.max(...curve.map(([, time]) => time)) || 1;
  const x = (peak) => 70 + (400 * (peak - least)) / (most - least || 1);
  const y = (time) => 170 - (155 * time) / slowest;
  const svg = shape("svg", { viewBox: "0 0 500 210", role: "img", "aria-label": "Step time against peak memory" });
  svg.append(
    shape("path", { d: "M60 10V170H480", class: "axis" }),
    shape("polyline", { points: curve.map(([peak, time]) => `${x(peak)},${y(time)}`).join(" ") }),
    shape("text", { x: 54, y: 19, "text-anchor": "end" }, seconds(slowest)),
    shape("text", { x: 54, y: 174, "text-anchor": "end" }, "0"),
    shape("text", { x: x(least), y: 186, "text-anchor": "middle" }, size(least)),
    shape("text", { x: x(most), y: 186, "text-anchor": "middle" }, size(most)),
    shape("text", { x: 270, y: 204, "text-anchor": "middle" }, "Simulated step against peak memory"),
  );
  for (const [peak, time] of curve) {
    const dot = shape("circle", { cx: x(peak), cy: y(time), r: peak === chosen ? 6 : 3.5 });
    dot.classList.toggle("chosen", peak === chosen);
    dot.append(shape("title", {}, `${size(peak)}: ${seconds(time)}`));
    svg.append(dot);
  }
  return svg;
}

function showPlans() {
  fill(byId("plans"), data.plans.map((plan) => {
    const words = [element("h2", [plan.heading]), element("ul", plan.lines.map((line) => element("li", [line])))];
    return element("section", [element("div", words), drawCurve(plan)], "plan");
  }));
}

function laneRows(title, timeline) {
  const box = (span) => {
    const direction = span.backward ? "backward" : "forward";
    const kind = span.lane === "compute" ? direction : span.lane;
    return { ...span, top: 0, bottom: 1, color: kind, tip: `${kind}, ${seconds(span.end - span.start)}` };
  };
  const rows = ["compute", "gather", "reduce", "all_reduce", "tokens", "upload", "download"].map((name) => {
    const spans = timeline.spans.filter(({ lane }) => (lane === "wait" ? "compute" : lane) === name);
    return { name, height: 26, boxes: spans.map(box) };
  });
  return [{ title: `${title}: ${seconds(timeline.step_seconds)}` }, ...rows.filter((row) => row.boxes.length)];
}

function memoryRows({ occupancy, arena_bytes: arena, memory, peak_bytes: peak }) {
  const extent = occupancy.reduce((most, part) => Math.max(most, part.offset + part.nbytes), arena);
  const parts = occupancy.map((part) => ({
    ...part,
    top: 1 - (part.offset + part.nbytes) / extent,
    bottom: 1 - part.offset / extent,
    color: part.kind === "weights" ? "gather" : "reduce",
    tip: `${size(part.nbytes)} of ${part.kind}, at offset ${size(part.offset)}`,
  }));
  const levels = memory.map(([end, bytes], index) => {
    const start = index ? memory[index - 1][0] : 0;
    return { start, end, top: 1 - bytes / peak, bottom: 1, color: "memory", label: "", tip: size(bytes), solid: true };
  });
  return [
    { title: "Memory of one rank under the planned schedule" },
    { name: "arena", note: size(extent), height: 190, boxes: parts },
    { name: "in all", note: size(peak), height: 56, boxes: levels },
  ];
}

class Chart {
  static LEFT = 78;
  static AXIS = 20;

  constructor(canvas, rows, end) {
    Object.assign(this, { canvas, rows, end, from: 0, to: end, hovered: null, drag: null });
    this.height = Chart.AXIS;
    for (const row of rows) {
      row.y = this.height;
      this.height += row.title ? 28 : row.height + 4;
    }
    canvas.style.height = `${this.height}px`;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.drag = [event.offsetX, event.offsetX];
    };
    canvas.onpointermove = (event) => this.move(event);
    canvas.onpointerup = () => this.release();
    canvas.onpointerleave = canvas.onpointercancel = () => this.leave();
    canvas.ondblclick = byId("reset").onclick = () => this.zoom(0, end);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(canvas);
    this.draw();
  }

  x(time) {
    return Chart.LEFT + ((time - this.from) / (this.to - this.from)) * (this.width - Chart.LEFT);
  }

  time(x) {
    const share = Math.min(1, Math.max(0, (x - Chart.LEFT) / (this.width - Chart.LEFT)));
    return this.from + share * (this.to - this.from);
  }

  zoom(from, to) {
    if (to - from > 1e-8) Object.assign(this, { from, to });
    byId("reset").disabled = this.from === 0 && this.to === this.end;
    this.draw();
  }

  release() {
    const [left, right] = (this.drag ?? [0, 0]).sort((a, b) => a - b);
    this.drag = null;
    if (right - left > 4) this.zoom(this.time(left), this.time(right));
  }

  leave() {
    this.hovered = this.drag = null;
    byId("tip").hidden = true;
    this.draw();
  }

  move({ offsetX, offsetY, clientX, clientY }) {
    const row = this.rows.find((one) => one.boxes && one.y <= offsetY && offsetY < one.y + one.height);
    const [time, share] = [this.time(offsetX), row && (offsetY - row.y) / row.height];
    const under = (box) => box.start <= time && time <= box.end && box.top <= share && share <= box.bottom;
    const [before, tip] = [this.hovered, byId("tip")];
    this.hovered = (!this.drag && offsetX >= Chart.LEFT && row?.boxes.find(under)) || null;
    tip.hidden = !this.hovered;
    if (this.hovered) {
      tip.textContent = `${this.hovered.label}\n${this.hovered.tip}`.trim();
      tip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
      tip.style.top = `${clientY + 16}px`;
    }
    if (this.drag) this.drag[1] = offsetX;
    if (this.drag || this.hovered !== before) this.draw();
  }

  draw() {
    const { canvas } = this;
    this.width = canvas.clientWidth;
    if (this.width <= Chart.LEFT || !this.end) return;
    canvas.width = this.width * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.textBaseline = "middle";
    this.style = getComputedStyle(document.body);
    this.colors = {};
    this.drawAxis();
    for (const row of this.rows) {
      if (row.title) this.write(row.title, 0, row.y + 15, "ink", "600 13px");
      else this.drawRow(row);
    }
    if (this.drag) {
      this.pen.globalAlpha = 0.15;
      this.paint("ink", this.drag[0], 0, this.drag[1] - this.drag[0], this.height);
    }
  }

  drawAxis() {
    const rough = ((this.to - this.from) * 110) / (this.width - Chart.LEFT);
    const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough * 0.8);
    const [scale, unit] = step >= 0.1 ? [1, "s"] : [1e3, "ms"];
    for (let tick = Math.ceil(this.from / step); this.x(tick * step) < this.width - 50; tick++) {
      this.paint("rule", this.x(tick * step), 0, 1, Chart.AXIS);
      this.write(`${+(tick * step * scale).toPrecision(10)} ${unit}`, this.x(tick * step) + 5, 8, "muted");
    }
    this.paint("rule", Chart.LEFT, Chart.AXIS - 1, this.width, 1);
  }

  drawRow(row) {
    this.write(row.name, 0, row.y + 13, "muted", "12px");
    if (row.note) this.write(row.note, 0, row.y + 29, "muted");
    this.paint("lane", Chart.LEFT, row.y, this.width, row.height);
    for (const box of row.boxes.filter(({ start, end }) => end > this.from && start < this.to)) {
      const left = Math.max(Chart.LEFT, this.x(box.start));
      const width = Math.min(this.width, this.x(box.end)) - left;
      const [top, height] = [row.y + box.top * row.height, (box.bottom - box.top) * row.height];
      // Pointing at a bucket picks it out in every row.
      this.pen.globalAlpha = this.hovered?.label && box.label !== this.hovered.label && !box.solid ? 0.3 : 1;
      const gap = box.solid ? -0.6 : width > 4 ? 0.7 : 0;
      this.paint(box.color, left, top, width - gap, Math.max(height - (height > 4 && !box.solid), 0.8));
      if (width > 30 && height > 13 && box.color !== "wait") {
        this.write(this.fit(box.label, width - 8), left + 4, top + height / 2, "white");
      }
    }
    this.pen.globalAlpha = 1;
  }

  // Shortens "layers.3.mlp.up .. down" to "3.mlp.up .. down", then to "3.mlp.up…" and "3.mlp…".
  fit(label, width) {
    this.pen.font = `11px ${this.style.fontFamily}`;
    const brief = label.replace(/^[^ ]*?\.(?=\d+\.)/, "");
    const cuts = [...brief.matchAll(/(?<=[^. ])(?<!^\d+)[. ]/g)].map(({ index }) => `${brief.slice(0, index)}…`).reverse();
    return [label, brief, ...cuts].find((text) => this.pen.measureText(text).width <= width) ?? "";
  }

  paint(color, ...rectangle) {
    this.pen.fillStyle = this.color(color);
    this.pen.fillRect(...rectangle);
  }

  write(text, x, y, color, font = "11px") {
    this.pen.font = `${font} ${this.style.fontFamily}`;
    this.pen.fillStyle = this.color(color);
    this.pen.fillText(text, x, y);
  }

  color(name) {
    return (this.colors[name] ??= this.style.getPropertyValue(`--${name}`) || name);
  }
}

function showBuckets() {
  const query = byId("bucket-search").value.toLowerCase();
  const row = (use) => {
    const counts = [use.forward_gathers, use.backward_gathers, use.kept, use.reduces];
    const cells = [use.label, use.region, use.bucket, use.weights.length, size(use.nbytes), ...counts];
    return Object.assign(element("tr", cells.map((cell) => element("td", cell))), { title: use.weights.join("\n") });
  };
  const matches = (use) => use.weights.some((name) => name.toLowerCase().includes(query));
  fill(byId("buckets"), data.buckets.filter(matches).map(row));
}

// Hunt and Szymanski's longest common subsequence, which is quick when few lines repeat.
function diff(before, after) {
  const places = new Map();
  before.forEach((line, place) => places.set(line, [place, ...(places.get(line) ?? [])]));
  const tails = [];
  after.forEach((line, newPlace) => {
    for (const oldPlace of places.get(line) ?? []) {
      let [low, high] = [0, tails.length];
      while (low < high) {
        const middle = (low + high) >> 1;
        if (tails[middle].oldPlace < oldPlace) low = middle + 1;
        else high = middle;
      }
      if (tails[low]?.oldPlace !== oldPlace) tails[low] = { oldPlace, newPlace, previous: tails[low - 1] };
    }
  });
  const rows = [];
  let [old, current] = [before.length - 1, after.length - 1];
  for (let match = tails.at(-1); ; match = match.previous) {
    while (current > (match?.newPlace ?? -1)) rows.push({ kind: "added", line: after[current--] });
    while (old > (match?.oldPlace ?? -1)) rows.push({ kind: "removed", line: before[old--] });
    if (!match) return rows.reverse();
    rows.push({ kind: "", line: after[current--] });
    old--;
  }
}

const MOST_LINES = 4000;

function showCode() {
  const { stages } = data.graphs[byId("graph").selectedIndex];
  const [stage, direction] = [byId("stage").selectedIndex, byId("direction").value];
  const [query, onlyChanges] = [byId("graph-search").value.toLowerCase(), byId("changes").checked];
  let rows = diff(stages[Math.max(stage - 1, 0)][1][direction], stages[stage][1][direction]);
  const changed = rows.some((row) => row.kind);
  rows = rows.filter((row, place) =>
    onlyChanges ? [-1, 0, 1].some((near) => rows[place + near]?.kind) : row.kind !== "removed",
  );
  rows = rows.filter(({ line }) => data.lines[line].toLowerCase().includes(query));
  const nodes = rows.slice(0, MOST_LINES).map(({ kind, line }) => {
    const text = data.lines[line];
    const start = text.toLowerCase().indexOf(query);
    const end = start + query.length;
    const parts = query ? [text.slice(0, start), element("mark", text.slice(start, end)), text.slice(end)] : [text];
    return element("div", [{ added: "+ ", removed: "- " }[kind] ?? "  ", ...parts], kind);
  });
  if (rows.length > MOST_LINES) nodes.push(element("div", `${rows.length - MOST_LINES} more lines: search to see them.`, "skipped"));
  if (!rows.length) nodes.push(element("div", onlyChanges && !changed ? "No change to this graph." : "No line matches.", "skipped"));
  byId("matches").textContent = `${rows.length} lines`;
  fill(byId("code"), nodes);
}

function offer(id, names) {
  fill(byId(id), names.map((name) => element("option", name)));
}

function showGraph() {
  const { stages } = data.graphs[byId("graph").selectedIndex];
  offer("stage", stages.map(([name], place) => (place ? `after ${name}` : name)));
  offer("direction", Object.keys(stages[0][1]));
  byId("stage").selectedIndex = stages.length - 1;
  showCode();
}

showSummary();
showPlans();
new Chart(
  byId("chart"),
  [
    ...laneRows("Planned schedule", data.planned),
    ...laneRows("Unoptimized, with each weight gathered and reduced while compute waits", data.unoptimized),
    ...memoryRows(data.planned),
  ],
  Math.max(data.planned.step_seconds, data.unoptimized.step_seconds),
);
byId("bucket-search").oninput = showBuckets;
showBuckets();
byId("graphs").hidden = !data.graphs.length;
if (data.graphs.length) {
  offer("graph", data.graphs.map(({ label, calls }) => (calls > 1 ? `${label} (${calls} calls)` : label)));
  byId("graph").oninput = showGraph;
  for (const id of ["direction", "stage", "changes", "graph-search"]) byId(id).oninput = showCode;
  showGraph();
}

"use strict";
const report = JSON.parse(document.getElementById("data").textContent);
const { settings, candidates, metric, sign } = report;
const PALETTE = ["#2f74d0", "#e8791e", "#1f9e72", "#c84fa0", "#8462d6", "#1aa7c4", "#b8960f", "#9a6244", "#d94848", "#7a8699"];
const byId = (id) => document.getElementById(id);
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

// Plotly reads tags and links in any string, and %{...} in templates.
const plain = (text) => text.replace(/[&<>%$]/g, (char) => `&#${char.charCodeAt(0)};`);
const shorten = (text, width) => (text.length > width ? `${text.slice(0, width - 1)}…` : text);

function draw(id, traces, xaxis, yaxis, more = {}) {
  const axis = { gridcolor: theme("--line"), zeroline: false, automargin: true, exponentformat: "e" };
  const layout = {
    margin: { l: 50, r: 12, t: 22, b: 44 },
    paper_bgcolor: theme("--card"),
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, color: theme("--muted"), size: 12 },
    showlegend: false,
    hovermode: "closest",
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...more,
  };
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "autoScale2d", "resetScale2d"]];
  return Plotly.react(id, traces, layout, { responsive: true, displaylogo: false, showSendToCloud: false, modeBarButtons });
}

const titled = (text) => ({ title: { text: plain(text), standoff: 8 } });
const ranked = settings.filter((setting) => setting.judged);
const names = [...new Set(settings.map((setting) => setting.candidate))];
const colourOf = (name) => PALETTE[names.indexOf(name) % PALETTE.length];
const legendAbove = () => ({ showlegend: true, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", font: { color: theme("--ink") } } });
const namedRows = (labels) => ({
  tickvals: labels.map((_, place) => place),
  ticktext: labels.map((label) => plain(shorten(label, 38))),
  range: [labels.length - 0.4, -0.6],
  ticklabelstandoff: 8,
  tickfont: { color: theme("--ink") },
});
const errorBars = (group, color) => ({ array: group.map((s) => s.margin ?? 0), color, thickness: 1.5, width: 0 });

function drawRanking() {
  const leaders = ranked.slice(0, 10);
  const traces = leaders.flatMap((setting, place) => {
    const color = colourOf(setting.candidate);
    const hover = (what) => `${plain(setting.label)}<br>${what}: %{x:.5~g}<extra></extra>`;
    const seeds = { x: setting.seeds, y: setting.seeds.map(() => place + 0.25), hovertemplate: hover("one seed") };
    const mean = { x: [setting.mean], y: [place], error_x: errorBars([setting], color), hovertemplate: hover("mean") };
    return [
      { ...seeds, mode: "markers", visible: setting.seeds.length > 1, marker: { color, size: 5, opacity: 0.55 } },
      { ...mean, mode: "markers", marker: { color, size: 9 } },
    ];
  });
  return draw("ranking-chart", traces, titled(`final ${metric}`), namedRows(leaders.map((setting) => setting.label)));
}

const rated = settings.filter((setting) => setting.rate > 0 && setting.rated);

function drawRates() {
  const traces = names.flatMap((name) => {
    const color = colourOf(name);
    const own = rated.filter((setting) => setting.candidate === name);
    const [done, failed] = [own.filter((s) => !s.failed), own.filter((s) => s.failed)];
    // The settings come best first.
    const best = done.filter((s, index) => done.findIndex((other) => other.rate === s.rate) === index);
    best.sort((a, b) => a.rate - b.rate);
    const points = (group, value = "%{y:.5~g}") => ({
      x: group.map((s) => s.rate),
      y: group.map((s) => s.mean),
      hovertemplate: group.map((s) => `${plain(s.label)}<br>${value}<extra></extra>`),
      mode: "markers",
      legendgroup: name,
      showlegend: false,
    });
    const line = { name: plain(name), showlegend: true, mode: "lines+markers", line: { color } };
    const inStrip = { y: failed.map(() => names.indexOf(name)), yaxis: "y2", cliponaxis: false };
    return [
      { ...points(done.filter((s) => !best.includes(s))), marker: { color, size: 6, opacity: 0.4 } },
      { ...points(best), ...line, marker: { size: 8 }, error_y: errorBars(best, color) },
      { ...points(failed, "failed"), ...inStrip, marker: { color, symbol: "x", size: 9 } },
    ];
  });
  const rates = [...new Set(rated.map((setting) => setting.rate))];
  const ticks = rates.length <= 9 ? { tickvals: rates, tickformat: ".3~g" } : { dtick: highest(rates) > 100 * lowest(rates) ? 1 : "D2", tickformat: ".1~g" };
  const means = rated.filter((s) => !s.failed).map((s) => s.mean);
  const wide = lowest(means) > 0 && highest(means) > 10 * lowest(means);
  const strip = rated.some((setting) => setting.failed) ? 0.1 : 0;
  const yaxis = { ...titled(metric), type: wide ? "log" : "linear", domain: sign > 0 ? [0, 1 - strip] : [strip, 1] };
  return draw("rate-chart", traces, { ...titled(report.rateName), type: "log", anchor: "free", position: 0, ...ticks }, yaxis, {
    yaxis2: { domain: sign > 0 ? [0.92, 1] : [0, 0.08], visible: false, fixedrange: true },
    ...legendAbove(),
  });
}

const timed = candidates.filter((candidate) => candidate.speedups.length);

function drawSpeedups() {
  const traces = ["in updates", "in seconds"].map((name, index) => {
    const texts = timed.map((candidate) => candidate.speedups[index].text);
    return {
      name, type: "bar", orientation: "h", hoverinfo: "skip",
      x: timed.map((candidate) => candidate.speedups[index].factor),
      y: timed.map((_, place) => place),
      text: texts, textposition: "outside", constraintext: "none", cliponaxis: false,
      marker: {
        color: theme(index ? "--muted" : "--ink"),
        opacity: index ? 0.5 : 0.8,
        pattern: { shape: texts.map((text) => (/^[0-9]/.test(text) ? "" : "/")), bgcolor: theme("--card") },
      },
    };
  });
  const xaxis = { ticksuffix: "×", range: [0, 1.3 * highest(traces.flatMap((trace) => trace.x))] };
  const even = { type: "line", yref: "paper", x0: 1, x1: 1, y0: 0, y1: 1, layer: "below", line: { color: theme("--muted"), width: 1, dash: "dash" } };
  return draw("speedup-chart", traces, xaxis, namedRows(timed.map((candidate) => candidate.name)), { ...legendAbove(), shapes: [even] });
}

function drawLengths() {
  const traces = candidates.map(({ name, lengths }) => ({
    name: plain(name), mode: "lines+markers", line: { color: colourOf(name) }, marker: { size: 8 },
    x: lengths.map((point) => point.updates),
    y: lengths.map((point) => point.mean),
    error_y: errorBars(lengths, colourOf(name)),
    hovertemplate: `${plain(name)}<br>%{y:.5~g} after %{x:,~f}<extra></extra>`,
  }));
  const tickvals = [...new Set(traces.flatMap((trace) => trace.x))];
  return draw("length-chart", traces, { ...titled("updates"), type: "log", tickvals }, titled(metric), legendAbove());
}

function drawLadder() {
  const traces = report.ladder.flatMap(({ name, rungs, fit, forecast }, place) => {
    const color = colourOf(name);
    const common = { legendgroup: name, showlegend: false, hovertemplate: `${plain(name)}<br>%{y:.5~g} at %{x:.2~e} FLOPs<extra></extra>` };
    const measured = { x: rungs.map((rung) => rung.flops), y: rungs.map((rung) => rung.mean), error_y: errorBars(rungs, color) };
    const dots = { ...common, ...measured, name: plain(name), showlegend: true, mode: fit ? "markers" : "lines+markers", marker: { color, size: 8 } };
    if (!fit) return [dots];
    const [low, high] = forecast.interval;
    const error_y = { array: [high - forecast.mean], arrayminus: [forecast.mean - low], color, thickness: 1.5, width: 5 + 3 * place };
    return [
      dots,
      { ...common, ...fit, mode: "lines", hovertemplate: null, hoverinfo: "skip", line: { color, dash: "dash", width: 1.4 } },
      { ...common, x: [forecast.flops], y: [forecast.mean], error_y, mode: "markers", marker: { color, size: 11, symbol: "diamond" } },
    ];
  });
  return draw("ladder-chart", traces, { ...titled("training FLOPs"), type: "log", exponentformat: "power" }, titled(metric), legendAbove());
}

function drawCurves(id, key, along) {
  if (!byId(id)) return null;
  const traces = [];
  const [all, sound] = [[], []];
  for (const setting of settings.filter((s) => s.selected)) {
    for (const run of setting.runs) {
      const curve = run.curves[key];
      if (!curve) continue;
      const late = byId("late").checked && key !== "lr";
      const from = late ? curve.steps.findIndex((step) => step >= curve.steps.at(-1) / 2) : 0;
      const [x, y, color] = [curve[along].slice(from), curve.values.slice(from), setting.colour];
      const text = `${plain(setting.label)}<br>run ${plain(run.name)}, ${run.status}`;
      const common = { hovertemplate: `${text}<br>%{y:.5~g} at %{x:,~f}<extra></extra>` };
      const dash = run.status === "finished" ? "solid" : "dot";
      const finite = y.filter((value) => value !== null);
      const mode = finite.length > 1 ? "lines" : "markers";
      traces.push({ ...common, x, y, mode, opacity: 0.85, marker: { color }, line: { color, dash, width: 1.4 } });
      const last = y.findLastIndex((value) => value !== null);
      if (run.failed && last >= 0) {
        traces.push({ ...common, x: [x[last]], y: [y[last]], mode: "markers", marker: { color, symbol: "x", size: 9 } });
      }
      all.push(...finite);
      if (!run.failed) sound.push(...finite);
    }
  }
  const log = byId("log").checked && highest(all) > 0;
  const yaxis = { type: log ? "log" : "linear" };
  // A failed run that blew up would flatten all others into a line, so it may leave the view.
  const [low, high] = [lowest(sound), highest(sound)];
  if (key !== "lr" && !log && high > low && highest(all) > 2 * high - low) {
    yaxis.range = [low - 0.06 * (high - low), high + 0.06 * (high - low)];
  }
  const target = {
    type: "line", xref: "paper", x0: 0, x1: 1, y0: report.target, y1: report.target,
    line: { color: theme("--muted"), width: 1, dash: "dash" },
    label: { text: "target", textposition: "start", yanchor: "bottom", padding: 4 },
  };
  const shapes = key === metric && report.target !== null && traces.length ? [target] : [];
  return draw(id, traces.reverse(), titled(along === "steps" ? "updates" : "seconds of training"), yaxis, { shapes });
}

const boxes = [...document.querySelectorAll("input[data-setting]")];

function drawSelection() {
  const selected = settings.filter((setting) => setting.selected);
  // A setting keeps its colour while it is drawn; a newcomer takes the least used one.
  for (const setting of settings) if (!setting.selected) setting.colour = undefined;
  // Each candidate's best has the colour that the candidate has in the charts above.
  for (const name of names) {
    const best = selected.find((s) => s === settings.find((other) => other.candidate === name));
    if (best) best.colour = colourOf(name);
  }
  for (const setting of selected.filter((s) => !s.colour)) {
    const uses = PALETTE.map((colour) => selected.filter((s) => s.colour === colour).length);
    setting.colour = PALETTE[uses.indexOf(lowest(uses))];
  }
  boxes.forEach((box, index) => {
    box.checked = settings[index].selected;
    box.style.accentColor = settings[index].colour ?? "";
  });
  byId("all").checked = selected.length === settings.length;
  const entries = selected.slice(0, 30).map((setting) => {
    const entry = document.createElement("li");
    entry.textContent = setting.label;
    entry.style.setProperty("--colour", setting.colour);
    return entry;
  });
  byId("key").replaceChildren(...entries, selected.length > 30 ? `and ${selected.length - 30} more` : "");
  return Promise.all([
    drawCurves("metric-steps", metric, "steps"),
    drawCurves("metric-seconds", metric, "seconds"),
    drawCurves("loss-steps", "train/loss", "steps"),
    drawCurves("loss-seconds", "train/loss", "seconds"),
    drawCurves("lr-steps", "lr", "steps"),
  ]);
}

function sortBy(header) {
  const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentElement.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const body = header.closest("table").tBodies[0];
  const value = (row) => row.cells[header.cellIndex].dataset.sort ?? row.cells[header.cellIndex].textContent;
  const order = (a, b) => (isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  // Empty cells go last in either direction.
  body.append(...[...body.rows].sort((a, b) => !value(a) - !value(b) || direction * order(value(a), value(b))));
}

function drawAll() {
  const charts = { "ranking-chart": drawRanking, "rate-chart": drawRates, "speedup-chart": drawSpeedups, "length-chart": drawLengths, "ladder-chart": drawLadder };
  return Promise.all([...Object.entries(charts).map(([id, drawChart]) => byId(id) && drawChart()), drawSelection()]);
}

const rateWasSwept = names.some((name) => new Set(rated.filter((s) => s.candidate === name).map((s) => s.rate)).size > 1);
if (ranked.length < 2) byId("ranking-chart").parentElement.remove();
if (!rateWasSwept || rated.every((setting) => setting.failed)) byId("rate-chart").parentElement.remove();
if (timed.length < 2) byId("speedup-chart").parentElement.remove();
if (candidates.every((candidate) => candidate.lengths.length < 2)) byId("length-chart").parentElement.remove();

boxes.forEach((box, index) => box.addEventListener("change", () => {
  settings[index].selected = box.checked;
  drawSelection();
}));
byId("all").addEventListener("change", (event) => {
  for (const setting of settings) setting.selected = event.target.checked;
  drawSelection();
});
for (const id of ["late", "log"]) byId(id).addEventListener("change", drawSelection);
for (const button of document.querySelectorAll("th button")) button.addEventListener("click", () => sortBy(button.parentElement));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll().then(() => { document.body.dataset.drawnAfterMs = Math.round(performance.now()); });

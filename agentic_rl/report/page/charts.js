// Drawing with Plotly. A chart is drawn only while it is in view, so that any number stay quick.

const PLOTLY_CONFIG = { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false };

// Plotly reads some tags in its labels.
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

class Charts {
  #charts = new Map();
  #observer = new IntersectionObserver((entries) => this.#sighted(entries), { rootMargin: "100px" });

  // `figure` gives its traces and layout. `events` are Plotly's, by name.
  add(title, figure, events = {}) {
    const [plot, remark] = [el("div.plot"), el("span.faint")];
    this.#charts.set(plot, { figure, events, remark, isStale: true });
    this.#observer.observe(plot);
    return el("figure", {}, el("figcaption", {}, el("b", {}, title), remark), plot);
  }

  redraw() {
    for (const [plot, chart] of this.#charts) {
      chart.isStale = true;
      if (chart.isInView) this.#draw(plot, chart);
    }
  }

  #sighted(entries) {
    for (const { target, isIntersecting } of entries) {
      const chart = this.#charts.get(target);
      chart.isInView = isIntersecting;
      if (!isIntersecting) continue;
      if (target.on) Plotly.Plots.resize(target); // the window may have changed while it was hidden
      if (chart.isStale) this.#draw(target, chart);
    }
  }

  #draw(plot, chart) {
    const { traces, layout, remark } = chart.figure();
    const isNew = !plot.on;
    Plotly.react(plot, traces, themedLayout(layout), PLOTLY_CONFIG);
    if (isNew) for (const [name, listener] of Object.entries(chart.events)) plot.on(name, listener);
    fill(chart.remark, remark);
    chart.isStale = false;
  }
}

function themedLayout(layout) {
  const axis = { gridcolor: themed("--line"), zeroline: false, automargin: true, ticklabelstandoff: 4, exponentformat: "e" };
  return {
    margin: { l: 44, r: 12, t: 6, b: 26 },
    font: { family: themed("--sans"), size: 11, color: themed("--faint") },
    hoverlabel: { bgcolor: themed("--panel"), font: { color: themed("--text") }, namelength: -1 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, fixedrange: true, ...layout.yaxis },
  };
}

// A moving average without a pull towards zero at the start, as TensorBoard's.
function smoothed(values, weight) {
  let [total, mass] = [0, 0];
  return values.map((value) => {
    if (value == null) return null;
    [total, mass] = [weight * total + value, weight * mass + 1];
    return total / mass;
  });
}

function lineTraces(run, { x, y }, smoothing) {
  const isSparse = x.length <= 30;
  const isAlone = y.map((_, n) => y[n - 1] == null && y[n + 1] == null);
  const trace = {
    x,
    y,
    name: plain(run.name),
    meta: run.index,
    mode: isSparse || isAlone.includes(true) ? "lines+markers" : "lines",
    line: { color: run.colour, width: 1.8 },
    marker: { size: isAlone.map((alone) => (alone || isSparse ? 5 : 0)), opacity: 1, line: { width: 0 } },
    hovertemplate: "%{y:.4~g}",
  };
  if (!smoothing) return [trace];
  const raw = { ...trace, opacity: 0.2, line: { ...trace.line, width: 1 }, hovertemplate: null, hoverinfo: "skip" };
  const hovertemplate = "%{customdata:.4~g} (smoothed %{y:.4~g})";
  return [raw, { ...trace, y: smoothed(y, smoothing), customdata: y, hovertemplate }];
}

// Of the points within `steps`, where Plotly's own choice would be poor: it ignores zooming, and centres a flat line.
function valueRange(curves, steps) {
  const isShown = (step) => !steps || (steps[0] <= step && step <= steps[1]);
  const values = curves.flatMap(({ x, y }) => y.filter((value, n) => value != null && isShown(x[n])));
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (!values.length || (!steps && low < high)) return { autorange: true };
  if (low === high) [low, high] = [Math.min(0, low), high ? Math.max(0, high) : 1];
  return { range: [low - 0.06 * (high - low), high + 0.06 * (high - low)] };
}

// A bar for each run. `parts` are `{name, colour, of(run)}`.
function stackedBars(runs, parts, format) {
  const traces = parts.map((part) => ({
    type: "bar",
    orientation: "h",
    name: plain(part.name),
    x: runs.map(part.of),
    y: runs.map((_, n) => n),
    width: runs.length > 1 ? 0.6 : 0.35,
    marker: { color: part.colour },
    hovertemplate: `%{x:${format}}`,
  }));
  const names = { tickvals: runs.map((_, n) => n), ticktext: runs.map((run) => plain(run.name.slice(-16))) };
  const layout = {
    barmode: "stack",
    showlegend: true,
    legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { fixedrange: true, tickformat: format, tickangle: 0, nticks: 6 },
    yaxis: { ...names, range: [runs.length - 0.5, -0.5], showgrid: false },
  };
  return { traces, layout };
}

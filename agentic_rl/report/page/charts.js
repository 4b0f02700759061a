// Drawing with Plotly. A chart is drawn only while it is in view, so that any number stay quick.

const DOUBLE_CLICK_MS = 400;
const CLICK_REACH = 30; // pixels
const PLOTLY_CONFIG = { displayModeBar: false, responsive: true, doubleClick: "autosize", doubleClickDelay: DOUBLE_CLICK_MS, showTips: false };

// Plotly reads some tags in its labels.
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

class Charts {
  #charts = new Map();
  #observer = new IntersectionObserver((entries) => this.#sighted(entries), { rootMargin: "100px" });

  // `figure` gives its traces and layout. `listen` is given the plot when that is first drawn.
  add(title, figure, listen) {
    const [plot, remark] = [el("div.plot"), el("span.faint")];
    this.#charts.set(plot, { figure, listen, remark, isStale: true });
    this.#observer.observe(plot);
    return el("figure", {}, el("figcaption", {}, el("b", { title }, title), remark), plot);
  }

  redraw() {
    for (const [plot, chart] of this.#charts) {
      chart.isStale = true;
      if (chart.isInView) this.#draw(plot, chart);
    }
  }

  close() {
    this.#observer.disconnect();
    for (const plot of this.#charts.keys()) Plotly.purge(plot);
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
    if (isNew) chart.listen?.(plot);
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

// For each curve, how many later ones lie on it for much of the shorter one's length, and so would hide it.
function coverings(curves) {
  const values = curves.flatMap(({ y }) => y.filter((value) => value != null));
  const unseen = 0.005 * (values.reduce((a, b) => Math.max(a, b), -Infinity) - values.reduce((a, b) => Math.min(a, b), Infinity));
  const byStep = curves.map(({ x, y }) => new Map(x.map((step, n) => [step, y[n]])));
  return curves.map(({ x, y }, index) => {
    const covers = (other) => {
      const meets = (n) => y[n] != null && other.get(x[n]) != null && Math.abs(other.get(x[n]) - y[n]) <= unseen;
      if (x.length === 1 || other.size === 1) return x.some((_, n) => meets(n));
      return x.filter((_, n) => meets(n) && meets(n + 1)).length >= (Math.min(x.length, other.size) - 1) / 4;
    };
    return byStep.slice(index + 1).filter(covers).length;
  });
}

// The traces of runs and of means over seeds. A trace's `meta` is the index of the run that a click on it opens.
function lineTraces(series, key, smoothing) {
  const covered = coverings(series.map((own) => own.curves[key]));
  const widening = Math.min(3, 12 / Math.max(1, ...covered)); // a line that others cover shows on both sides of them
  const faint = (run, colour, y) => ({
    ...lineTrace(run, colour, run.curves[key].x, y, 1), opacity: 0.3, hoverinfo: "skip",
  });
  const behind = series.flatMap((own) => {
    if (!own.members) return smoothing ? [faint(own, own.colour, own.curves[key].y)] : [];
    return [...bandTraces(own, key, smoothing), ...own.members.map((run) => faint(run, own.colour, smoothed(run.curves[key].y, smoothing)))];
  });
  const lines = series.map((own, n) => {
    const { x, y, spread } = own.curves[key];
    const value = `%{customdata:.4~g}${spread ? " ± %{text}" : ""}`;
    return {
      ...lineTrace(own, own.colour, x, smoothed(y, smoothing), 1.8 + widening * covered[n]),
      customdata: y,
      text: spread?.map(number),
      hovertemplate: smoothing ? `${value} (smoothed %{y:.4~g})` : value,
    };
  });
  return [...behind, ...lines];
}

function lineTrace({ label, index }, color, x, y, width) {
  const isSparse = x.length <= 30;
  const isAlone = y.map((_, n) => y[n - 1] == null && y[n + 1] == null);
  return {
    x,
    y,
    name: plain(label),
    meta: index,
    mode: isSparse || isAlone.includes(true) ? "lines+markers" : "lines",
    line: { color, width },
    marker: { size: isAlone.map((alone) => (alone || isSparse ? width + 3 : 0)), opacity: 1, line: { width: 0 } },
  };
}

// One standard deviation to either side of a mean. Each stretch between gaps is a shape of its own.
function bandTraces({ curves, colour }, key, smoothing) {
  const [middle, spread] = [curves[key].y, curves[key].spread].map((values) => smoothed(values, smoothing));
  const stretches = [[]];
  middle.forEach((value, n) => (value == null || spread[n] == null ? stretches.push([]) : stretches.at(-1).push(n)));
  const outline = stretches.flatMap((own) => [
    ...own.map((n) => [curves[key].x[n], middle[n] + spread[n]]),
    ...own.map((n) => [curves[key].x[n], middle[n] - spread[n]]).reverse(),
    [null, null],
  ]);
  const [x, y] = [0, 1].map((axis) => outline.map((point) => point[axis]));
  return [{ x, y, name: "spread", mode: "lines", line: { width: 0 }, fill: "toself", fillcolor: `${colour}26`, hoverinfo: "skip" }];
}

// The run's index and the step of the point that is nearest to the pointer, if one is near.
function pointAt(plot, { clientX, clientY }) {
  const box = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const share = (value, { range }) => (value - range[0]) / (range[1] - range[0]);
  let nearest = { distance: CLICK_REACH };
  for (const { x, y, meta } of plot.data.filter((trace) => trace.meta != null)) {
    for (const [n, step] of x.entries()) {
      const across = box.left + box.width * share(step, plot.layout.xaxis) - clientX;
      const distance = Math.hypot(across, box.bottom - box.height * share(y[n], plot.layout.yaxis) - clientY);
      if (y[n] != null && distance < nearest.distance) nearest = { distance, index: meta, step };
    }
  }
  return nearest.step == null ? null : nearest;
}

// Plotly reports both clicks of a double click, so a click counts only once no other has come near it in time.
function onSingleClick(plot, act) {
  let [timer, pressed, isSecond] = [null, null, false];
  plot.addEventListener("pointerdown", (event) => {
    clearTimeout(timer);
    [isSecond, pressed] = [pressed != null && event.timeStamp - pressed.timeStamp < DOUBLE_CLICK_MS, event];
  }, true);
  plot.on("plotly_click", () => {
    const point = !isSecond && pointAt(plot, pressed);
    clearTimeout(timer);
    if (point) timer = setTimeout(() => plot.offsetParent && act(point), DOUBLE_CLICK_MS);
  });
}

// Of the points within `steps`, where Plotly's own choice would be poor: it ignores zooming, and centres a flat line.
function valueRange(traces, steps) {
  const isShown = (step) => !steps || (steps[0] <= step && step <= steps[1]);
  const values = traces.flatMap(({ x, y }) => y.filter((value, n) => value != null && isShown(x[n])));
  let [low, high] = [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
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
    width: 0.35,
    marker: { color: part.colour },
    hovertemplate: `%{x:${format}}`,
  }));
  const above = { xref: "paper", x: 0, xanchor: "left", yanchor: "bottom", showarrow: false };
  const layout = {
    barmode: "stack",
    margin: { l: 12, r: 16, t: 6, b: 26 },
    annotations: runs.map((run, n) => ({ ...above, y: n - 0.17, text: plain(run.label) })),
    showlegend: true,
    legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { fixedrange: true, tickformat: format, tickangle: 0, nticks: 6 },
    yaxis: { visible: false, range: [runs.length - 0.7, -0.7] },
  };
  return { traces, layout };
}

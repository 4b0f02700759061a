// The curves: a chart for each metric, with a line for each run.

// A key that ends in "/" stands for all those under it, and a "*" for a data set's name.
const SECTIONS = {
  Reward: {
    "reward/mean": "Training reward",
    "eval/reward": "Held-out reward",
    "eval/success": "Held-out success rate",
    "eval/graded_reward": "Held-out reward, without failed episodes",
    "eval/failed": "Failed held-out episodes",
    "reward/std": "Spread of rewards",
    "groups/without_signal": "Groups with equal rewards",
  },
  "Data sets": { "eval/*/reward": "Held-out: ", "train/*/reward": "Training: " },
  "Reward parts": { "reward/parts/": "Training: ", "eval/parts/": "Held-out: " },
  Policy: {
    "policy/entropy": "Entropy",
    "policy/kl": "KL from the reference",
    "distillation/kl": "KL from the teacher",
    "logprob_gap/max": "Log-prob gap, largest",
    "logprob_gap/mean": "Log-prob gap, mean",
    "policy/loss": "Loss",
    "policy/grad_norm": "Gradient norm",
    "policy/clip_fraction": "Clipped tokens",
  },
  Lengths: {
    "length/sampled": "Sampled tokens an episode",
    "length/total": "All tokens an episode",
    "episodes/turns": "Turns an episode",
    "agent/tool_calls": "Tool calls an episode",
  },
  "Stop reasons": {
    "stop/ok": "Finished",
    "stop/truncated": "Truncated",
    "stop/failed": "Failed",
    "episodes/failed/": "Failures: ",
  },
  Time: {
    "time/step": "Step, s",
    "time/rollout": "Rollout, s",
    "time/train": "Training, s",
    "time/sync": "Weight sync, s",
    "time/record": "Recording, s",
    "time/eval": "Evaluation, s",
  },
};
const SHARES = /^stop\/|^policy\/clip_fraction$/;
const DERIVED = /^(stop|length)\//; // not keys of metrics.jsonl
const STOPS = [["finished", "#59a14f"], ["truncated", "#edb120"], ["failed", "#e15759"]];
const PHASES = [["rollout", "#4e79a7"], ["train", "#f28e2b"], ["sync", "#76b7b2"], ["record", "#b07aa1"], ["eval", "#9c9ca4"]];

class CurvesTab {
  #charts = new Charts();
  #hidden = new Set();
  #range = null;

  constructor(runs, openStep) {
    Object.assign(this, { runs, openStep });
    const value = runs.some((run) => run.steps > 50) ? 0.8 : 0;
    const oninput = () => this.#charts.redraw();
    this.smoothing = el("input", { type: "range", name: "smoothing", min: 0, max: 0.99, step: 0.01, value, oninput });
    this.search = el("input", { type: "search", name: "metric", oninput: () => this.#filter() });
    const sections = this.#sections();
    const hint = el("span.faint", {}, "Drag to zoom, double-click to reset, click a point for its episodes.");
    const controls = el("div.controls", {}, field("Smoothing", this.smoothing), field("Find a metric", this.search), hint);
    const body = sections.length ? [controls, this.#pooling(), sections] : empty("No step has finished yet.");
    this.node = el("div", {}, summaryTable(runs, (run, isShown) => this.#toggle(run, isShown)), body);
    matchMedia("(prefers-color-scheme: dark)").onchange = oninput;
  }

  get #shown() {
    return this.runs.filter((run) => !this.#hidden.has(run));
  }

  #sections() {
    const left = new Set(this.runs.flatMap((run) => Object.keys(run.curves)).sort());
    const charts = (key, title) => {
      const pattern = new RegExp(`^${key.replace("*", "(?!parts/|agent/)(.+)").replace(/\/$/, "/(.+)")}$`, "s");
      return [...left]
        .filter((own) => pattern.test(own) && left.delete(own))
        .map((own) => this.#lineChart(own, title + (own.match(pattern)[1] ?? "")));
    };
    const overviews = { "Stop reasons": () => this.#stopBars(), Time: () => this.#phaseBars() };
    const sections = Object.entries(SECTIONS).map(([name, titles]) => {
      const figures = Object.entries(titles).flatMap(([key, title]) => charts(key, title));
      return figures.length ? section(name, [overviews[name]?.(), figures]) : null;
    });
    const others = [...left].map((key) => this.#lineChart(key, key));
    return [...sections, others.length ? section("Other metrics", others) : null].filter(Boolean);
  }

  #lineChart(key, title) {
    const events = {
      plotly_relayout: (changed) => this.#zoom(changed),
      plotly_click: ({ points: [point] }) => this.openStep(this.runs[point.data.meta], point.x, key.startsWith("eval/")),
    };
    const figure = this.#charts.add(title, () => this.#lines(key, title), events);
    figure.dataset.key = key;
    return figure;
  }

  #lines(key, title) {
    const runs = this.#shown.filter((run) => run.curves[key]);
    const smoothing = key.split("/").includes("eval") || key.endsWith("/max") ? 0 : +this.smoothing.value;
    const curves = runs.map((run) => run.curves[key]);
    const gaps = curves.flatMap((curve) => curve.y).filter((value) => value == null).length;
    const yaxis = { tickformat: SHARES.test(key) ? ".1~%" : "", ...valueRange(curves, this.#range) };
    const lastStep = Math.max(...runs.map((run) => run.steps));
    const xaxis = { range: this.#range && [...this.#range], autorange: !this.#range, hoverformat: "d", showgrid: false };
    return {
      traces: runs.flatMap((run) => lineTraces(run, run.curves[key], smoothing)),
      layout: { hovermode: "x unified", xaxis: { ...xaxis, dtick: lastStep < 8 ? 1 : null }, yaxis },
      remark: gaps ? el("span.down", {}, `${number(gaps)} not finite`) : key !== title && !DERIVED.test(key) && key,
    };
  }

  #stopBars() {
    const share = (run, name) => {
      const [total, truncated, failed] = ["total", "truncated", "failed"].map((key) => run.totals[`episodes/${key}`] ?? 0);
      return { finished: total - truncated - failed, truncated, failed }[name] / total;
    };
    const parts = STOPS.map(([name, colour]) => ({ name, colour, of: (run) => share(run, name) }));
    return this.#charts.add("How episodes ended", () => stackedBars(this.#shown, parts, ".1~%"));
  }

  #phaseBars() {
    const parts = PHASES.map(([name, colour]) => ({ name, colour, of: (run) => run.totals[`time/${name}`] / run.steps }));
    return this.#charts.add("Seconds a step, by phase", () => stackedBars(this.#shown, parts, ".3~g"));
  }

  #pooling() {
    return this.runs.map((run) => {
      const pooled = Math.max(1, ...Object.values(run.curves).map((curve) => curve.pooled));
      return pooled > 1 && notice(`${run.name}: a point is the mean of up to ${pooled} steps, or for a maximum their largest.`);
    });
  }

  #zoom(changed) {
    if (!changed["xaxis.autorange"] && !("xaxis.range[0]" in changed)) return;
    this.#range = changed["xaxis.autorange"] ? null : [changed["xaxis.range[0]"], changed["xaxis.range[1]"]];
    this.#charts.redraw();
  }

  #toggle(run, isShown) {
    this.#hidden[isShown ? "delete" : "add"](run);
    this.#charts.redraw();
  }

  #filter() {
    const wanted = this.search.value.toLowerCase();
    for (const figure of this.node.querySelectorAll("figure")) {
      figure.hidden = !`${figure.dataset.key ?? ""} ${figure.querySelector("b").textContent}`.toLowerCase().includes(wanted);
    }
  }
}

const section = (name, figures) => el("section", {}, el("h2", {}, name), el("div.charts", {}, figures));

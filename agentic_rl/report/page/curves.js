// The curves: a chart for each metric, with a line for each run.

// A key that ends in "/" stands for all those under it, and a "*" for the name of a data set or a role.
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
  Roles: {
    "roles/*/reward": "Training: ",
    "eval/roles/*/reward": "Held-out: ",
    "roles/*/groups_without_signal": "Groups with equal rewards: ",
    "roles/*/sampled_tokens": "Sampled tokens: ",
  },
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
const UNSMOOTHED = /^eval\/|^time\/eval$|\/max$/;
const NO_DATA_SET = /^eval\/(parts|agent)\/|^eval\/roles\/.+\//s;
const DERIVED = /^(stop|length)\//; // not keys of metrics.jsonl
const STOPS = [["finished", "#59a14f"], ["truncated", "#edb120"], ["failed", "#e15759"]];
const PHASES = [["rollout", "#4e79a7"], ["train", "#f28e2b"], ["sync", "#76b7b2"], ["record", "#b07aa1"], ["eval", "#9c9ca4"]];

// A run's line, or for runs that differ only in their seeds, one for their mean.
function withSeedsAveraged(runs) {
  const averaged = runs.flatMap((run) => run.seeds?.runs ?? []);
  const shown = runs.filter((run) => run.seeds || !averaged.includes(run.index));
  return shown.map((run, n) => {
    const colour = COLOURS[n % COLOURS.length];
    if (!run.seeds) return { ...run, colour };
    const members = run.seeds.runs.map((index) => runs[index]);
    const label = `Mean of ${members.length} seeds${shown.length > 1 ? `, as ${run.label}` : ""}`;
    const steps = Math.min(...members.map((own) => own.steps));
    return { name: run.name, config: run.config, label, colour, members, steps, curves: run.seeds.curves, totals: {} };
  });
}

class CurvesTab {
  #charts = new Charts();
  #summary = el("div");

  constructor(node, view, runs) {
    Object.assign(this, { node, view, runs });
    const update = () => this.#update();
    const value = runs.some((run) => run.steps > 50) ? 0.8 : 0;
    this.smoothing = view.input("smoothing", { type: "range", min: 0, max: 0.99, step: 0.01, value }, update);
    const seeds = runs.some((run) => run.seeds) && view.select("seeds", [["mean", "mean and spread"], ["each", "a line for each"]], update);
    const controls = el("div.controls", {},
      field("Smoothing", this.smoothing),
      seeds && field("Seeds", seeds),
      field("Find a metric", view.input("metric", { type: "search" }, () => this.#filter())),
      el("span.faint", {}, "Drag to zoom, double-click to reset, click a point to open its step."));
    const sections = this.#sections();
    fill(node, this.#summary, sections.length ? [controls, this.#pooling(), sections] : empty("No step has finished yet."));
    this.theme = Object.assign(matchMedia("(prefers-color-scheme: dark)"), { onchange: update });
    this.#filter();
    update();
  }

  close() {
    this.theme.onchange = null;
    this.#charts.close();
  }

  get #series() {
    return this.view.text("seeds") === "each" ? this.runs : withSeedsAveraged(this.runs);
  }

  get #shown() {
    const series = this.#series;
    return series.filter((own) => series.length === 1 || !this.view.all("hide").includes(own.name));
  }

  get #range() {
    const [from, to] = [this.view.number("from"), this.view.number("to")];
    return from != null && to != null && from < to ? [from, to] : null;
  }

  #smoothingOf(key) {
    return UNSMOOTHED.test(key) ? 0 : +this.smoothing.value;
  }

  #update() {
    const checkbox = ({ name }) => {
      const onchange = ({ target }) => {
        this.view.set({ hide: [...this.view.all("hide").filter((own) => own !== name), target.checked ? null : name] });
        this.#charts.redraw();
      };
      return el("input", { type: "checkbox", checked: !this.view.all("hide").includes(name), onchange });
    };
    fill(this.#summary, summaryTable(this.#series, (key) => this.#smoothingOf(key), checkbox));
    this.#charts.redraw();
  }

  #sections() {
    const left = new Set(this.runs.flatMap((run) => Object.keys(run.curves)).sort());
    const charts = (key, title) => {
      const pattern = new RegExp(`^${key.replace("*", "(.+)").replace(/\/$/, "/(.+)")}$`, "s");
      return [...left]
        .filter((own) => pattern.test(own) && !(key === "eval/*/reward" && NO_DATA_SET.test(own)) && left.delete(own))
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
    const figure = this.#charts.add(title, () => this.#lines(key, title), (plot) => {
      plot.on("plotly_relayout", (changed) => this.#zoom(changed, plot.layout.xaxis.range));
      onSingleClick(plot, ({ index, step }) => this.#openStep(this.runs[index], step, key));
    });
    figure.dataset.key = key;
    return figure;
  }

  #openStep(run, step, key) {
    const tab = key.startsWith("eval/") ? "held-out" : key.startsWith("time/") && run.timelines.count ? "timeline" : "episodes";
    location.hash = addressOf(tab, { ...(this.runs.length > 1 && { run: run.name }), ...TABS[tab].Tab.paramsFor(run, step) });
  }

  #lines(key, title) {
    // Where the seeds have no step of this metric in common, each has its own line.
    const apart = (own) => (own.members ?? []).map((run) => ({ ...run, colour: own.colour }));
    const series = this.#shown.flatMap((own) => (own.curves[key] ? own : apart(own))).filter((own) => own.curves[key]);
    const traces = lineTraces(series, key, this.#smoothingOf(key));
    const gaps = series.flatMap((own) => own.members ?? own).flatMap((run) => run.curves[key].y).filter((value) => value == null).length;
    const yaxis = { tickformat: SHARES.test(key) ? ".1~%" : "", ...valueRange(traces, this.#range) };
    const lastStep = Math.max(...this.runs.map((run) => run.steps));
    const xaxis = { range: this.#range, autorange: !this.#range, hoverformat: "d", showgrid: false };
    return {
      traces,
      layout: { hovermode: "x unified", xaxis: { ...xaxis, dtick: lastStep < 8 ? 1 : null }, yaxis },
      remark: gaps ? el("span.down", {}, `${number(gaps)} not finite`) : key !== title && !DERIVED.test(key) && key,
    };
  }

  #bars(title, parts, format) {
    const figure = this.#charts.add(title, () => stackedBars(this.#shown.flatMap((own) => own.members ?? own), parts, format));
    figure.lastChild.style.minHeight = `${70 + 36 * this.runs.length}px`;
    return figure;
  }

  #stopBars() {
    const share = (run, name) => {
      const [total, truncated, failed] = ["total", "truncated", "failed"].map((key) => run.totals[`episodes/${key}`] ?? 0);
      return { finished: total - truncated - failed, truncated, failed }[name] / total;
    };
    return this.#bars("How episodes ended", STOPS.map(([name, colour]) => ({ name, colour, of: (run) => share(run, name) })), ".1~%");
  }

  #phaseBars() {
    const parts = PHASES.map(([name, colour]) => ({ name, colour, of: (run) => run.totals[`time/${name}`] / run.trainedSteps }));
    return this.#bars("Seconds a step, by phase", parts, ".3~g");
  }

  #pooling() {
    const pooled = Math.max(1, ...this.runs.flatMap((run) => Object.values(run.curves).map((curve) => curve.pooled)));
    return pooled > 1 && notice(`In a long curve, a point is the mean of up to ${pooled} steps, or for a maximum their largest.`);
  }

  #zoom(changed, range) {
    if (!changed["xaxis.autorange"] && !Object.keys(changed).some((name) => name.startsWith("xaxis.range["))) return;
    const [from, to] = changed["xaxis.autorange"] ? [] : range.map((step) => +step.toFixed(2));
    this.view.set({ from, to });
    this.#charts.redraw();
  }

  #filter() {
    const wanted = this.view.text("metric").toLowerCase();
    for (const figure of this.node.querySelectorAll("figure")) {
      figure.hidden = !`${figure.dataset.key ?? ""} ${figure.querySelector("b").textContent}`.toLowerCase().includes(wanted);
    }
  }
}

const section = (name, figures) => el("section", {}, el("h2", {}, name), el("div.charts", {}, figures));

// A step over time: what the rollout and the trainer did, and for whom each of them waited.

// Each kind of span has a lane, a label and a colour. Where two of one lane overlap, the earlier here is shown.
const SPANS = {
  sample: ["rollout", "this step's episodes", "#4e79a7"],
  eval: ["rollout", "evaluation", "#59a14f"],
  later: ["rollout", "later steps' episodes", "#86aed6"],
  accumulate: ["trainer", "gradients of finished groups", "#f2a95b"],
  learn: ["trainer", "training", "#e8790f"],
  handover: ["trainer", "taking the devices", "#c9a227"],
  sync: ["trainer", "weight sync", "#3fa39b"],
  best: ["trainer", "saving the best model", "#b07aa1"],
  save: ["trainer", "starting a checkpoint", "#8e63ce"],
  record: ["driver", "writing episodes", "#9c755f"],
};
const TIMELINE_ORDERS = {
  newest: (timeline) => -timeline.step,
  oldest: (timeline) => timeline.step,
  slowest: (timeline) => -timeline.seconds,
};

const secondsText = (seconds) => `${number(+seconds.toFixed(3))} s`;
const lengthOf = (stretches) => sum(stretches.map(({ from, to }) => to - from));
const samplingEnd = (timeline) => timeline.spans.sample?.at(-1)?.[1] ?? 0;

// Each lane as stretches of time: `{from, to}`, with the `span` that it ran or else the lane that it `waitsFor`.
const lanesOf = remembered((timeline) => {
  const { later, seconds } = timeline;
  const [lastTime, lastCount] = later?.finished.at(-1) ?? [];
  const spans = { ...timeline.spans, later: later?.count ? [[samplingEnd(timeline), lastCount === later.count ? lastTime : seconds]] : [] };
  const edges = unique([0, seconds, ...Object.values(spans).flat(2)]).sort((a, b) => a - b);
  const lanes = { rollout: [], trainer: [], driver: [] };
  for (const [n, to] of edges.slice(1).entries()) {
    const from = edges[n];
    const running = Object.keys(SPANS).filter((name) => spans[name]?.some(([start, end]) => start <= from && to <= end));
    // The loop does not wait for later steps. What no span covers is its own work, such as metrics and guards.
    const awaited = SPANS[running.find((name) => name !== "later")]?.[0] ?? "driver";
    for (const [lane, stretches] of Object.entries(lanes)) {
      const span = running.find((name) => SPANS[name][0] === lane);
      const isKnown = lane === "trainer" || (lane === "rollout" && later);
      const waitsFor = !span && isKnown ? awaited : undefined;
      const last = stretches.at(-1);
      if (last?.to === from && last.span === span && last.waitsFor === waitsFor) last.to = to;
      else if (span || waitsFor) stretches.push({ from, to, span, waitsFor });
    }
  }
  return lanes;
});

// The seconds for which a lane waited for another, or null if that is not known.
function waited(timeline, lane, other) {
  if (lane === "rollout" && !timeline.later) return null;
  const stretches = lanesOf(timeline)[lane];
  const drawn = lengthOf(stretches.filter(({ waitsFor }) => waitsFor === other));
  if (lane !== "trainer" || other !== "rollout") return drawn;
  // The record of a step with many parts leaves out its shortest spans and gaps, but its totals are exact.
  const parts = ["accumulate", "handover"];
  const excess = lengthOf(stretches.filter(({ span }) => parts.includes(span))) - sum(parts.map((name) => timeline.totals[name] ?? 0));
  return Math.max(0, drawn + excess);
}

class TimelineTab {
  constructor(node, view, runs) {
    Object.assign(this, { view, runs });
    const filter = () => (view.set({ step: null }), this.#update());
    const controls = el("div.controls", {},
      view.runField(runs, this.#run, filter),
      field("Step", view.bounds("step", filter)),
      field("Order", view.select("order", Object.keys(TIMELINE_ORDERS), filter)));
    this.browser = new Browser(node, view, runs, controls);
    this.#update();
  }

  static paramsFor(_, step) {
    return { step };
  }

  get #run() {
    return this.view.run(this.runs, this.runs.find((run) => run.timelines.count));
  }

  #update() {
    const [{ view }, run] = [this, this.#run];
    const { steps, count } = run.timelines;
    const rank = TIMELINE_ORDERS[view.choice("order", Object.keys(TIMELINE_ORDERS))];
    const found = view.withKept(run, steps, (a, b) => a.step === b.step).filter((own) => view.allows("step", own.step));
    const share = (own, ...lanes) => (waited(own, ...lanes) == null ? "–" : percent(waited(own, ...lanes) / own.seconds));
    const items = found.sort((a, b) => rank(a) - rank(b)).map((own) => ({
      step: own.step,
      params: { step: own.step },
      data: [own],
      cells: () => [String(own.step), secondsText(own.seconds), share(own, "trainer", "rollout"), share(own, "rollout", "trainer")],
      detail: () => timelineView(own),
    }));
    const step = view.number("step");
    const asked = items.find((item) => item.step === step);
    const isStandIn = step != null && !asked;
    this.browser.show({
      run,
      notices: [
        steps.length < count && `This is a sample: ${number(steps.length)} of ${number(count)} steps, with the slowest. For another, use agentic_rl report --step N.`,
        isStandIn && items.length > 0 && `Step ${step} is not in this list, so the nearest is open.`,
      ],
      count: el("p.count.faint", {}, counted(items.length, "step")),
      heads: ["Step", "Took", "Trainer waited", "Rollout waited"],
      items,
      current: isStandIn ? nearestTo(step, items) : asked,
      isStandIn,
      nothing: count ? "No step on this page matches." : "No step of this run has a timeline. The curves have the time of each phase.",
    });
  }
}

function timelineView(timeline) {
  const { groups, later, seconds } = timeline;
  const lanes = lanesOf(timeline);
  const position = (time) => `${(100 * time) / seconds}%`;
  const row = (name, ...content) => [el("div.faint", {}, name), el("div.lane", {}, content)];

  function bar({ from, to, span, waitsFor }) {
    const label = span ? SPANS[span][1] : `waits for the ${waitsFor}`;
    const style = `left: ${position(from)}; width: ${position(to - from)}; ${span ? `background: ${SPANS[span][2]}` : ""}`;
    const title = `${label}: ${secondsText(to - from)}, from ${secondsText(from)}`;
    return el(span ? "div.bar" : "div.bar.waiting", { style, title }, el("span", {}, label));
  }

  // A staircase of the groups that had not finished.
  function unfinished({ count, finished }, from, to, span) {
    const heights = [0, ...finished.map(([, done]) => (100 * done) / count)];
    const times = [from, ...finished.map(([time]) => time), to];
    const stairs = heights.flatMap((height, n) => [times[n], times[n + 1]].map((time) => `${position(time)} ${height}%`));
    const outline = [`${position(from)} 100%`, ...stairs, `${position(to)} 100%`];
    return el("div.stairs", { style: `background: ${SPANS[span][2]}; clip-path: polygon(${outline.join(", ")})` });
  }

  const ticks = [0, 0.25, 0.5, 0.75, 1].map((part) => el("span", {}, secondsText(part * seconds)));
  const spans = Object.keys(SPANS).filter((name) => timeline.totals[name] > 0);
  const swatch = (name) => el("span.run", {}, el("span.swatch", { style: `background: ${SPANS[name][2]}` }), SPANS[name][1]);
  const totals = spans.map((name) => tableRow([swatch(name), secondsText(timeline.totals[name]), percent(timeline.totals[name] / seconds)]));
  return [
    el("h2", {}, `Step ${timeline.step}`),
    el("p.waits", {}, waitsInWords(timeline).filter(Boolean).join(" ")),
    el("div.panel.timeline", {},
      groups.finished.length > 0 && row(`Unfinished, of ${counted(groups.count, "group")}`, unfinished(groups, 0, samplingEnd(timeline), "sample")),
      later?.count > 0 && row(`Unfinished, of ${number(later.count)} for later steps`, unfinished(later, samplingEnd(timeline), seconds, "later")),
      Object.entries({ Rollout: lanes.rollout, Trainer: lanes.trainer, Driver: lanes.driver }).map(([name, own]) => row(name, own.map(bar))),
      el("div"), el("div.ticks.faint", {}, ticks)),
    el("div.panel.spans", {}, table(["Part", "Took", "Of the step"], totals)),
  ];
}

function waitsInWords(timeline) {
  const { groups, later, seconds } = timeline;
  const wait = (lane, other) => {
    const own = waited(timeline, lane, other);
    return `The ${lane} waited ${secondsText(own)} for the ${other}, which is ${percent(own / seconds)} of the step.`;
  };
  const half = groups.count > 1 && groups.finished.find(([, done]) => 2 * done >= groups.count);
  return [
    wait("trainer", "rollout"),
    later ? wait("rollout", "trainer") : "This kind of run does not record whether its rollout went on meanwhile.",
    half && `Half of the groups had finished after ${secondsText(half[0])}, and all after ${secondsText(samplingEnd(timeline))}.`,
    later?.count > 0 && `Of ${counted(later.count, "group")} then under way for later steps, ${number(later.finished.at(-1)?.[1] ?? 0)} finished before this one ended. ` +
      "Those on samplers that share the trainer's devices sleep while it works.",
  ];
}

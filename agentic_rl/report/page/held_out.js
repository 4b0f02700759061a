// The same held-out task in two evaluations.

const OUTCOMES = {
  any: () => true,
  better: (pair) => pair.gain > 0,
  worse: (pair) => pair.gain < 0,
  unchanged: (pair) => pair.gain === 0,
  "still wrong": (pair) => pair.isStillWrong,
  failed: (pair) => failures(pair.before) + failures(pair.after) > 0,
};
const TASK_ORDERS = {
  "largest gain": (pair) => -pair.gain,
  "largest loss": (pair) => +pair.gain,
  "lowest reward": (pair) => +pair.rewards[1],
  "as in the data": () => 0,
};

function scoresOf(pair) {
  return [pair.before, pair.after].map((group, n) => number(pair.rewards[n]) + (failures(group) ? ` (${failures(group)} failed)` : ""));
}

class HeldOutTab {
  #choices = el("span.pair");

  constructor(node, view, runs) {
    Object.assign(this, { view, runs });
    const filter = () => (view.set({ task: null }), this.#update());
    const changeRun = () => (view.set({ before: null, after: null }), this.#chooseEvaluations(), this.#update(this.#openTask));
    const controls = el("div.controls", {},
      view.runField(runs, this.#run, changeRun),
      this.#choices,
      field("Outcome", view.select("outcome", Object.keys(OUTCOMES), filter)),
      field("Reward after", view.bounds("reward", filter)),
      Search.field(view, filter),
      field("Order", view.select("order", Object.keys(TASK_ORDERS), filter)),
      field("Show", view.select("show", ["messages", "tokens"], () => this.#update())));
    this.browser = new Browser(node, view, runs, controls);
    this.#chooseEvaluations();
    this.#update();
  }

  static paramsFor(_, step) {
    return { after: step };
  }

  get #run() {
    return this.view.run(this.runs, this.runs.find((run) => run.heldOut.groups.length));
  }

  get #openTask() {
    return JSON.stringify(this.view.kept?.items[0].task);
  }

  // The two that the address names. By default they are the last, and the first that was scored alike.
  #chooseEvaluations() {
    const { view } = this;
    this.groups = view.withKept(this.#run, this.#run.heldOut.groups, isSameGroup);
    const steps = unique(this.groups.map((group) => group.step)).sort((a, b) => a - b);
    const from = (step) => steps.find((own) => own >= step) ?? steps.at(-1);
    const after = from(view.number("after") ?? Infinity);
    const before = from(view.number("before") ?? comparableFrom(this.#run, "eval/reward", after));
    const update = () => (view.set({ before: this.before.value, after: this.after.value }), this.#update(this.#openTask));
    [this.before, this.after] = Object.entries({ before, after }).map(([name, step]) =>
      view.select(name, steps.map((own) => [own, `step ${own}`]), update, step));
    fill(this.#choices, steps.length > 0 && [field("Before", this.before), field("After", this.after)]);
  }

  get #isComparable() {
    const [before, after] = [this.before, this.after].map((choice) => comparableFrom(this.#run, "eval/reward", +choice.value));
    return before === after;
  }

  // By the task itself, as the data may have changed between the two.
  #pairs() {
    const at = (choice) => this.groups.filter((group) => group.step === +choice.value);
    const rewards = this.groups.flatMap((group) => group.episodes.map((episode) => episode.reward ?? 0));
    // What a failed episode counts as, on both sides. The page may lack the run's lowest reward.
    const miss = [...rewards, ...(this.#run.curves["eval/miss_reward"]?.y ?? [])].reduce((least, value) => Math.min(least, value ?? 0), 0);
    const score = (group) => mean(group.episodes.map((episode) => (episode.failure ? miss : episode.reward)));
    const best = [...at(this.before), ...at(this.after)].flatMap((group) => group.episodes).reduce((most, own) => Math.max(most, own.reward), 0);
    const isWrong = (reward) => reward <= 0 || (reward < best && !isClose(reward, best));
    const earlier = new Map();
    for (const group of at(this.before)) {
      const key = JSON.stringify(group.task);
      earlier.set(key, [...(earlier.get(key) ?? []), group]);
    }
    return at(this.after).flatMap((after) => {
      const task = JSON.stringify(after.task);
      const before = earlier.get(task)?.shift();
      if (!before) return [];
      const rewards = [before, after].map(score);
      const gain = rewards.includes(null) || !this.#isComparable ? null : isClose(...rewards) ? 0 : rewards[1] - rewards[0];
      return [{ task, before, after, rewards, gain, isStillWrong: gain != null && rewards.every(isWrong) }];
    });
  }

  // The task that is open stays open, even if the filters no longer find it. `task` is that, if its number may have changed.
  #update(task) {
    const { view, groups } = this;
    const [run, search, pairs] = [this.#run, new Search(view), this.#pairs()];
    const hasOutcome = OUTCOMES[view.choice("outcome", Object.keys(OUTCOMES))];
    const rank = TASK_ORDERS[view.choice("order", Object.keys(TASK_ORDERS))];
    const isFound = (pair) => [pair.before, pair.after].some((group) => group.episodes.some((episode) => hasText(episode, group, search)));
    const found = pairs.filter((pair) => hasOutcome(pair) && view.allows("reward", pair.rewards[1]) && isFound(pair));
    const itemOf = remembered((pair) => ({
      params: { before: pair.before.step, after: pair.after.step, task: pair.after.id },
      data: unique([pair.before, pair.after]),
      cells: () => [pair.after.id, taskLine(pair.after), scoresOf(pair).join(" → "), change(pair.gain)],
      detail: () => this.#detail(pair, search),
    }));
    const id = view.text("task");
    const candidates = task ? pairs.filter((pair) => pair.task === task) : pairs;
    const asked = candidates.find((pair) => pair.after.id === id) ?? (task && candidates[0]);
    const absent = ["before", "after"].map((name) => view.number(name)).filter((step) => step != null && !groups.some((own) => own.step === step));
    const isLost = id && !asked;
    const sample = `This is a sample: ${number(episodeCount(run.heldOut.groups))} of ${number(run.totals["eval/episodes"])} held-out episodes, ` +
      "from the first tasks of a few evaluations. The curves count every episode, and eval/ holds them all.";
    this.browser.show({
      run,
      notices: [
        run.heldOut.isSampled && sample,
        !this.#isComparable && "The scoring changed between these evaluations, so their rewards are not compared. run.json says how.",
        ...absent.map((step) => `The evaluation at step ${step} is not on this page. ${howToGet(step)}`),
        isLost && `This page does not have task ${id} in both of these evaluations.`,
      ],
      count: this.#count(pairs, found),
      heads: ["No.", "Task", "Reward", ""],
      items: found.sort((a, b) => rank(a) - rank(b)).map(itemOf),
      current: asked ? itemOf(asked) : undefined,
      isStandIn: absent.length > 0 || (isLost && !task),
      nothing: pairs.length ? "No task on this page matches." : groups.length ? "These evaluations have no task in common." : "This run has no evaluations. They need data.eval.",
    });
  }

  #count(pairs, found) {
    const having = (outcome) => `${number(pairs.filter(OUTCOMES[outcome]).length)} ${outcome}`;
    const [before, after] = ["before", "after"].map((side) => sum(pairs.map((pair) => failures(pair[side]))));
    return el("p.count.faint", {},
      counted(pairs.length, "task"),
      this.#isComparable && `: ${["better", "worse", "still wrong"].map(having).join(", ")}`,
      before + after > 0 && `. Failed episodes: ${number(before)} before, ${number(after)} after`,
      found.length < pairs.length && `. The filters leave ${number(found.length)}`);
  }

  #detail(pair, search) {
    const [before, after] = scoresOf(pair);
    const side = (name, group, score) => el("div.side", {},
      el("h2", {}, `${name}: step ${group.step} `, el("span.faint", {}, `reward ${score}`)),
      groupView(group, this.view.text("show") === "tokens", search));
    return [
      el("h2", {}, `Task ${pair.after.id}`),
      taskView(pair.after, search),
      el("div.sides", {}, side("Before", pair.before, before), pair.after !== pair.before && side("After", pair.after, after)),
    ];
  }
}

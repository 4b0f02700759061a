// The same held-out task in two evaluations.

function scoresOf(pair) {
  return [pair.before, pair.after].map((group, n) => number(pair.rewards[n]) + (failures(group) ? ` (${failures(group)} failed)` : ""));
}

class HeldOutTab {
  #controls = el("div.controls");
  #notices = el("div");
  #list = el("div.list");
  #detail = el("div.detail");
  #pair = null;

  constructor(runs) {
    this.runs = runs;
    this.run = runSelect(runs, () => this.showStep(this.#run));
    this.view = viewSelect(() => this.#pair && this.#open(this.#pair));
    this.view.value = "messages";
    this.node = el("div", {}, this.#controls, this.#notices, el("div.browser", {}, this.#list, this.#detail));
    this.showStep(runs.find((run) => run.heldOut.groups.length) ?? runs[0]);
  }

  get #run() {
    return this.runs[this.run.value];
  }

  // Compares the first evaluation from `step` on, or else the last, with the first that was scored alike.
  showStep(run, step) {
    const steps = unique(run.heldOut.groups.map((group) => group.step));
    const options = steps.map((own) => [own, `step ${own}`]);
    const update = () => this.#update();
    this.run.value = run.index;
    const after = steps.slice(1).find((own) => own >= step) ?? steps.at(-1);
    const since = comparableFrom(run, "eval/reward", after);
    this.before = steps.length > 0 && select("before", options, update, steps.find((own) => own >= since));
    this.after = steps.length > 0 && select("after", options, update, after);
    const choices = steps.length > 0 && [field("Before", this.before), field("After", this.after), field("Show", this.view)];
    fill(this.#controls, this.runs.length > 1 && field("Run", this.run), choices);
    update();
    if (step != null && this.after && !steps.includes(step)) {
      this.#notices.append(notice(`The evaluation at step ${step} is not on this page. For it, use agentic_rl report --step ${step}.`));
    }
  }

  // What a failed episode counts as, on both sides. The page may lack the run's lowest reward.
  #miss() {
    const shown = this.#run.heldOut.groups.flatMap((group) => group.episodes.map((episode) => episode.reward));
    return [...shown, ...(this.#run.curves["eval/miss_reward"]?.y ?? [])].reduce((least, value) => Math.min(least, value ?? 0), 0);
  }

  get #isComparable() {
    const [before, after] = [this.before, this.after].map((choice) => comparableFrom(this.#run, "eval/reward", +choice.value));
    return before === after;
  }

  // By the task itself, as the data may have changed between the two.
  #pairs() {
    const at = (choice) => this.#run.heldOut.groups.filter((group) => group.step === +choice.value);
    const miss = this.#miss();
    const score = (group) => mean(group.episodes.map((episode) => (episode.failure ? miss : episode.reward)));
    const earlier = new Map();
    for (const group of at(this.before)) {
      const key = JSON.stringify(group.task);
      earlier.set(key, [...(earlier.get(key) ?? []), group]);
    }
    return at(this.after).flatMap((after) => {
      const before = earlier.get(JSON.stringify(after.task))?.shift();
      if (!before) return [];
      const rewards = [before, after].map(score);
      return [{ before, after, rewards, gain: rewards.includes(null) || !this.#isComparable ? null : rewards[1] - rewards[0] }];
    });
  }

  #update() {
    const { groups, isSampled } = this.#run.heldOut;
    const pairs = this.#pairs().sort((a, b) => b.gain - a.gain);
    const items = pairs.map((pair) => ({
      cells: [String(pair.after.id), taskLine(pair.after), scoresOf(pair).join(" → "), change(pair.gain)],
      open: () => this.#open(pair),
    }));
    const [better, worse] = [1, -1].map((sign) => pairs.filter((pair) => Math.sign(pair.gain) === sign).length);
    const sample = `This is a sample: ${number(episodeCount(groups))} of ${number(this.#run.totals["eval/episodes"])} held-out episodes, ` +
      "from the first tasks of a few evaluations. The curves count every episode, and eval/ holds them all.";
    this.#pair = null;
    const rescored = "The scoring changed between these evaluations, so their rewards are not compared. run.json says how.";
    fill(this.#notices, isSampled && notice(sample), !this.#isComparable && notice(rescored));
    fill(this.#detail, empty(groups.length ? "These evaluations have no task in common." : "This run has no evaluations. They need data.eval."));
    const count = el("p.count.faint", {}, counted(pairs.length, "task"), this.#isComparable && `: ${better} better, ${worse} worse`);
    fill(this.#list, count, picker(["No.", "Task", "Reward", ""], items));
  }

  #open(pair) {
    const [before, after] = scoresOf(pair);
    const side = (name, group, score) => el("div.side", {},
      el("h2", {}, `${name}: step ${group.step} `, el("span.faint", {}, `reward ${score}`)),
      groupView(group, this.view.value === "tokens"));
    this.#pair = pair;
    fill(this.#detail, el("h2", {}, `Task ${pair.after.id}`), taskView(pair.after),
      el("div.sides", {}, side("Before", pair.before, before), pair.after !== pair.before && side("After", pair.after, after)));
  }
}

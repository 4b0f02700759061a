// The browser of training episodes.

const MOST_DOTS = 16;
const ORDERS = {
  newest: (group) => -group.step,
  oldest: (group) => group.step,
  "lowest reward": (group) => meanReward(group) ?? -Number.MAX_VALUE,
  "highest reward": (group) => -(meanReward(group) ?? -Number.MAX_VALUE),
  longest: (group) => -Math.max(...group.episodes.map((episode) => sum(episode.turns.map((turn) => turn.length)))),
};

const runSelect = (runs, onchange) => select("run", runs.map((run) => [run.index, run.name]), onchange);
const viewSelect = (onchange) => select("view", [["tokens", "tokens"], ["messages", "messages"]], onchange);
const episodeCount = (groups) => sum(groups.map((group) => group.episodes.length));

function searchable(episode, group) {
  const replies = episode.turns.flatMap((turn) => [turn.text ?? turn.tokens.join(""), ...turn.calls.flat()]);
  const texts = [group.task.flat(), episode.messages.map((message) => message.text), replies, Object.values(episode.failure ?? {})];
  return texts.flat().join("\n").toLowerCase();
}

function isWithin(value, [least, most]) {
  if (least.value === "" && most.value === "") return true;
  return value != null && !(value < least.valueAsNumber) && !(value > most.valueAsNumber);
}

class EpisodesTab {
  #notices = el("div");
  #list = el("div.list");
  #detail = el("div.detail");
  #group = null;

  constructor(runs) {
    const update = () => this.#update();
    const bounds = (name) => ["from", "to"].map((end) => el("input", { type: "number", step: "any", name: `${name}-${end}`, placeholder: end, oninput: update }));
    this.runs = runs;
    this.run = runSelect(runs, update);
    [this.steps, this.rewards] = [bounds("step"), bounds("reward")];
    this.status = select("status", [["", "any"], ...["ok", "truncated", "failed"].map((name) => [name, name])], update);
    this.text = el("input", { type: "search", name: "text", oninput: update });
    this.order = select("order", Object.keys(ORDERS).map((name) => [name, name]), update);
    this.view = viewSelect(() => this.#group && this.#open(this.#group));
    const controls = el("div.controls", {},
      runs.length > 1 && field("Run", this.run), field("Step", this.steps), field("Reward", this.rewards),
      field("Status", this.status), field("Text", this.text), field("Order", this.order), field("Show", this.view));
    this.node = el("div", {}, controls, this.#notices, el("div.browser", {}, this.#list, this.#detail));
    update();
  }

  get #run() {
    return this.runs[this.run.value];
  }

  // Or the nearest that the page has.
  showStep(run, step) {
    const steps = unique(run.training.groups.map((group) => group.step));
    const [nearest = step] = steps.sort((a, b) => Math.abs(a - step) - Math.abs(b - step));
    this.run.value = run.index;
    for (const input of [...this.rewards, this.status, this.text]) input.value = "";
    for (const input of this.steps) input.value = nearest;
    this.#update();
    if (nearest !== step) this.#notices.append(notice(`Step ${step} is not on this page; ${nearest} is the nearest.`));
  }

  #matches(episode, group) {
    const text = this.text.value.toLowerCase();
    if (!isWithin(group.step, this.steps) || !isWithin(episode.reward, this.rewards)) return false;
    if (this.status.value && episode.status !== this.status.value) return false;
    return !text || (episode.searchable ??= searchable(episode, group)).includes(text);
  }

  #update() {
    const { groups, isSampled } = this.#run.training;
    const matching = (group) => group.episodes.filter((episode) => this.#matches(episode, group)).length;
    const rank = ORDERS[this.order.value];
    const isUnfinished = (group) => group.step > this.#run.steps;
    const found = groups.filter(matching).sort((a, b) => isUnfinished(a) - isUnfinished(b) || rank(a) - rank(b));
    const items = found.map((group) => ({
      cells: [String(group.step), taskLine(group), number(meanReward(group)), this.#dots(group)],
      open: () => this.#open(group),
    }));
    this.#group = null;
    fill(this.#notices, isSampled && notice(this.#sampleNote()));
    fill(this.#detail, empty(groups.length ? "No episode on this page matches." : "This run has no training episodes yet."));
    const count = el("p.count.faint", {}, `${counted(sum(found.map(matching)), "episode")} in ${counted(found.length, "group")}`);
    fill(this.#list, count, picker(["Step", "Task", "Reward", ""], items));
  }

  #sampleNote() {
    const { training, totals, steps } = this.#run;
    const shownSteps = unique(training.groups.map((group) => group.step)).length;
    return `This is a sample: ${number(episodeCount(training.groups))} of ${number(totals["episodes/total"])} episodes, from ${number(shownSteps)} of ${number(steps)} steps. ` +
      "It has their first groups, and some with a failure; the curves count every episode. For another step, use agentic_rl report --step N.";
  }

  // One for each episode, darker for a higher reward.
  #dots(group) {
    const rewards = group.episodes.map((episode) => episode.reward).filter((reward) => reward != null);
    const [low, high] = [Math.min(0, ...rewards), Math.max(1, ...rewards)];
    return group.episodes.slice(0, MOST_DOTS).map((episode) => el("i.dot", {
      className: `dot ${episode.status}`,
      style: `--tint: ${0.15 + (0.85 * (episode.reward - low)) / (high - low)}`,
      title: `${episode.status}, reward ${number(episode.reward)}`,
    }));
  }

  #open(group) {
    const showsTokens = this.view.value === "tokens" && hasTokens(group);
    const unmarked = group.step > this.#run.steps ? "This step had not finished, so no token is marked as trained."
      : "This step has no record of advantages, so its trained tokens are not marked.";
    this.#group = group;
    fill(this.#detail,
      el("h2", {}, `Step ${group.step}, group ${group.id}`),
      taskView(group),
      showsTokens && !this.#run.hasTokenizer && notice("No tokenizer.json was found for this run, so each reply is shown whole."),
      showsTokens && (group.hasAdvantages ? legend(group) : notice(unmarked)),
      groupView(group, showsTokens, (episode) => !this.#matches(episode, group)));
  }
}

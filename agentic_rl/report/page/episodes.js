// The browser of training episodes.

const MOST_DOTS = 16;
const STATUSES = ["any", "ok", "truncated", "failed"];
// Each is given a group and those of its episodes that match.
const EPISODE_ORDERS = {
  newest: (group) => -group.step,
  oldest: (group) => group.step,
  "lowest reward": (_, episodes) => meanReward(episodes) ?? -Number.MAX_VALUE,
  "highest reward": (_, episodes) => -(meanReward(episodes) ?? -Number.MAX_VALUE),
  longest: (_, episodes) => -Math.max(...episodes.map((episode) => sum(episode.turns.map((turn) => turn.length)))),
};

class EpisodesTab {
  constructor(node, view, runs) {
    const update = () => this.#update();
    const filter = () => (view.set({ step: null, group: null }), update());
    const controls = el("div.controls", {},
      view.runField(runs, view.run(runs), filter),
      field("Step", view.bounds("step", filter)),
      field("Reward", view.bounds("reward", filter)),
      field("Status", view.select("status", STATUSES, filter)),
      Search.field(view, filter),
      field("Order", view.select("order", Object.keys(EPISODE_ORDERS), filter)),
      field("Show", view.select("show", ["tokens", "messages"], update)));
    Object.assign(this, { view, runs, browser: new Browser(node, view, runs, controls) });
    update();
  }

  // The address's names for a step's episodes, or for the nearest that the page has.
  static paramsFor(run, step) {
    const nearest = nearestTo(step, run.training.groups)?.step ?? step;
    return { "step-from": nearest, "step-to": nearest, step };
  }

  #update() {
    const { view } = this;
    const [run, search, status] = [view.run(this.runs), new Search(view), view.choice("status", STATUSES)];
    const groups = view.withKept(run, run.training.groups, isSameGroup);
    const matches = (episode, group) =>
      view.allows("reward", episode.reward) && [episode.status, "any"].includes(status) && hasText(episode, group, search);
    const order = EPISODE_ORDERS[view.choice("order", Object.keys(EPISODE_ORDERS))];
    const found = groups
      .filter((group) => view.allows("step", group.step))
      .map((group) => ({ group, step: group.step, episodes: group.episodes.filter((episode) => matches(episode, group)) }))
      .filter(({ episodes }) => episodes.length)
      .map((own) => ({ ...own, rank: order(own.group, own.episodes) }))
      .sort((a, b) => (a.step > run.steps) - (b.step > run.steps) || a.rank - b.rank); // an unfinished step comes last
    const items = found.map(({ group, step, episodes }) => ({
      step,
      params: { step, group: group.id },
      data: [group],
      cells: () => [String(step), taskLine(group), number(meanReward(episodes)), dots(group, episodes)],
      detail: () => this.#detail(run, group, episodes, search),
    }));
    const [step, id] = [view.number("step"), view.text("group")];
    const asked = items.find((item) => item.step === step && (!id || item.params.group === id));
    const isStandIn = step != null && !asked;
    const missing = `${id ? `Group ${id} of step` : "Step"} ${step} is not in this list, so the nearest is open. ${howToGet(step)}`;
    const isPartial = found.some(({ group, episodes }) => episodes.length < group.episodes.length);
    this.browser.show({
      run,
      notices: [run.training.isSampled && sampleNote(run), isStandIn && items.length > 0 && missing],
      count: el("p.count.faint", {}, `${counted(episodeCount(found), "episode")} in ${counted(found.length, "group")}`),
      heads: ["Step", "Task", isPartial ? "Mean of matches" : "Mean reward", ""],
      items,
      current: isStandIn ? nearestTo(step, items) : asked,
      isStandIn,
      nothing: groups.length ? "No episode on this page matches." : "This run has no training episodes yet.",
    });
  }

  #detail(run, group, matching, search) {
    const showsTokens = this.view.text("show") !== "messages" && hasTokens(group);
    const unmarked = group.step > run.steps ? "This step had not finished, so no token is marked as trained."
      : "This step has no record of advantages, so its trained tokens are not marked.";
    return [
      el("h2", {}, `Step ${group.step}, group ${group.id}`),
      taskView(group, search),
      showsTokens && !run.hasTokenizer && notice("No tokenizer.json was found for this run, so each reply is shown whole."),
      showsTokens && (group.hasAdvantages ? legend(group) : notice(unmarked)),
      groupView(group, showsTokens, search, (episode) => !matching.includes(episode)),
    ];
  }
}

function sampleNote({ training, totals, trainedSteps }) {
  const shownSteps = unique(training.groups.map((group) => group.step)).length;
  return `This is a sample: ${number(episodeCount(training.groups))} of ${number(totals["episodes/total"])} episodes, from ${number(shownSteps)} of ${number(trainedSteps)} steps. ` +
    "It has their first groups, and some with a failure; the curves count every episode. For another step, use agentic_rl report --step N.";
}

// One for each episode, darker for a higher reward. Those that do not match come last, and are small.
function dots(group, matching) {
  const rewards = group.episodes.map((episode) => episode.reward).filter((reward) => reward != null);
  const [low, high] = [Math.min(0, ...rewards), Math.max(1, ...rewards)];
  return unique([...matching, ...group.episodes]).slice(0, MOST_DOTS).map((episode) => el("i", {
    className: `dot ${episode.status} ${matching.includes(episode) ? "" : "unmatched"}`,
    style: `--tint: ${0.15 + (0.85 * (episode.reward - low)) / (high - low)}`,
    title: `${episode.status}, reward ${number(episode.reward)}`,
  }));
}

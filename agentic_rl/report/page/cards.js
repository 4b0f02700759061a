// A group's episodes side by side, as tokens or as messages.

const LEAST_TINT = 0.12;

const meanReward = (episodes) => mean(episodes.map((episode) => episode.reward));
const failures = (group) => group.episodes.filter((episode) => episode.failure).length;
const episodeCount = (groups) => sum(groups.map((group) => group.episodes.length));
const isSameGroup = (a, b) => a.step === b.step && a.id === b.id;
const taskLine = (group) => group.task.map(([, value]) => value.slice(0, 200)).join(" · ").slice(0, 200);
const hasTokens = (group) => group.episodes.some((episode) => episode.turns.some((turn) => turn.length));
const advantagesOf = (turn) => (Array.isArray(turn.advantages) ? turn.advantages : Array(turn.length).fill(turn.advantages));

function largestAdvantage(group) {
  const values = group.episodes.flatMap((episode) => episode.turns.flatMap((turn) => turn.advantages));
  return values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
}

// What a search reads: each text that a card shows, with the part of the episode that it is in.

const inPart = (part, texts) => texts.flat(Infinity).filter(Boolean).map((text) => [text, part]);
const callTexts = (calls) => calls.map(([name, json]) => [name, callArguments(json)]);
const roleOf = (message) => (message.name ? `${message.role}: ${message.name}` : message.role);
const partsOf = (message) => (message.isReply ? ["thinking", "answer"] : ["context", "context"]);
const namedValues = (episode) => Object.entries({ ...episode.parts, ...episode.roles, ...episode.metrics }).map(([name, value]) => `${name}\u00a0${number(value)}`);

const replyOf = remembered((turn) => {
  const { tokens, thinkingTokens, calls } = turn;
  const texts = tokens && { reasoning: tokens.slice(0, thinkingTokens).join(""), text: tokens.slice(thinkingTokens).join("") };
  return { role: "assistant", isReply: true, calls, ...(texts || { reasoning: turn.reasoning, text: turn.text }) };
});

function messageTexts(message) {
  const [thinking, answer] = partsOf(message);
  return [...inPart("context", [roleOf(message)]), ...inPart(thinking, [message.reasoning]), ...inPart(answer, [message.text, callTexts(message.calls)])];
}

const turnTexts = (turn) => [...inPart("context", [turn.context, turn.role]), ...messageTexts(replyOf(turn))];

const episodeTexts = remembered((episode) => [
  ...inPart("context", [episode.status, namedValues(episode), Object.values(episode.failure ?? {})]),
  ...episode.messages.flatMap(messageTexts),
  ...episode.turns.flatMap(turnTexts),
]);

const hasText = (episode, group, search) => search.isEmpty || search.findsIn(inPart("task", group.task)) || search.findsIn(episodeTexts(episode));

// The views.

function taskView(group, search) {
  return el("dl.task", {}, group.task.map(([key, value]) => [el("dt", {}, search.marked(key, "task")), el("dd", {}, search.shown(value, "task"))]));
}

// What the episodes begin with is shown once, above them.
function groupView(group, wantsTokens, search, isDimmed = () => false) {
  const showsTokens = wantsTokens && hasTokens(group);
  const view = showsTokens ? tokensView(group, search) : messagesView(group, search);
  const shared = view.shared && el("div.card.shared", {}, el("header.faint", {}, "Every episode begins with"), view.shared);
  const isMarkedAbove = search.findsIn(inPart("task", group.task)) || (shared && shared.querySelector("mark"));
  const ordered = inContrast(group.episodes).sort((a, b) => isDimmed(a) - isDimmed(b));
  const cards = ordered.map((episode) => {
    const { failure } = episode;
    const cause = failure && el("div.failure", {}, el("b", {}, search.marked(failure.cause, "context")), search.shown(failure.detail, "context"));
    const card = el("article.card", {}, cardHead(episode, group, search), cause, view.body(episode));
    if (!isMarkedAbove && !card.querySelector("mark") && search.findsIn(episodeTexts(episode))) {
      card.firstChild.after(notice(`The match is in this episode's ${showsTokens ? "messages" : "tokens"}.`));
    }
    card.classList.toggle("dimmed", isDimmed(episode));
    return card;
  });
  return [shared, el("div.cards", {}, cards)];
}

// The best beside the worst, then the next of each, and failures last.
function inContrast(episodes) {
  const ranked = episodes.filter((episode) => episode.reward != null).sort((a, b) => b.reward - a.reward);
  const paired = ranked.map((_, n) => ranked.at(n % 2 ? -(n + 1) / 2 : n / 2));
  const isEven = isClose(ranked[0]?.reward ?? 0, ranked.at(-1)?.reward ?? 0);
  return [...(isEven ? ranked : paired), ...episodes.filter((episode) => episode.reward == null)];
}

function cardHead(episode, group, search) {
  const total = (count) => sum(episode.turns.map(count));
  const [calls, tokens, thinking] = [total((turn) => turn.calls.length), total((turn) => turn.length), total((turn) => turn.thinkingTokens ?? 0)];
  const facts = [
    episode.overflowed && "overflowed, so it has its group's lowest reward",
    episode.turns.length && counted(episode.turns.length, "turn"),
    tokens && counted(tokens, "token") + (thinking ? ` (${number(thinking)}\u00a0thinking)` : ""),
    calls && counted(calls, "tool call"),
    ...namedValues(episode).map((text) => search.marked(text, "context")),
    `line\u00a0${episode.line}`,
  ];
  const status = el("span", { className: `status ${episode.status}` }, search.marked(episode.status, "context"));
  return el("header", {},
    el("b", {}, episode.failure ? "no reward" : `reward ${number(episode.reward)}`),
    group.hasAdvantages && advantageLabel(episode),
    el("div.faint", {}, status, facts.filter(Boolean).map((fact, n) => [n > 0 && " · ", fact])));
}

function advantageLabel(episode) {
  const values = episode.turns.flatMap(advantagesOf).filter((value) => value != null);
  if (!values.length) return el("span.advantage.faint", {}, "not trained");
  return el("span.advantage", {}, unique(values).length > 1 ? "mean advantage " : "advantage ", change(mean(values)));
}

const thinkingView = (content) => el("div.thinking", {}, el("div.role", {}, "thinking"), content);

function tokensView(group, search) {
  const firsts = group.episodes.filter((episode) => episode.turns.length).map((episode) => episode.turns[0]);
  const isShared = firsts.length > 1 && firsts[0].context && unique(firsts.map((turn) => turn.context)).length === 1;
  const style = { scale: largestAdvantage(group), isRecorded: group.hasAdvantages };
  const turnView = (turn, n, turns) => [
    turn.role !== turns[n - 1]?.role
      ? el("div.branch", {}, "The role ", search.marked(turn.role ?? "policy", "context"))
      : n > 0 && turn.parent !== n - 1 && el("div.branch", {}, `A new branch, from ${turn.parent == null ? "the start" : `reply ${turn.parent + 1}`}`),
    !(n === 0 && isShared) && contextView(turn, search),
    replyOf(turn).reasoning && thinkingView(el("div.reply", {}, replyView(turn, "thinking", style, search))),
    el("div.reply", {}, replyView(turn, "answer", style, search), turn.isCut && el("span.cut", {}, "cut off")),
    turn.calls.map((call) => callView(call, "answer", search)),
  ];
  return {
    shared: isShared && contextView(firsts[0], search),
    body: ({ turns }) => search.listed(turns, turnTexts, FOLDS.turns, (turn, n) => turnView(turn, n, turns)),
  };
}

function contextView(turn, search) {
  const pictures = turn.pictures.map((png) => el("img", { src: `data:image/png;base64,${png}`, alt: "a picture in the prompt" }));
  const text = turn.context == null ? `[${counted(turn.contextLength, "token")} of context]` : search.shown(turn.context, "context");
  return el("div.context", {}, text, pictures);
}

// The tokens of a reply's thinking or of its answer, coloured by their advantages.
function replyView(turn, part, { scale, isRecorded }, search) {
  const advantages = advantagesOf(turn);
  const fate = (value) => (value != null ? `advantage ${signed(value)}` : isRecorded ? "not trained" : "sampled");
  const text = replyOf(turn)[part === "thinking" ? "reasoning" : "text"];
  const ranges = search.ranges(text, part);
  if (!turn.tokens) {
    const whole = mean(advantages);
    const draw = (from, to) => tokenView(text.slice(from, to), whole, scale, `The whole reply: ${fate(whole)}`, marked(text, from, to, ranges));
    return folded(text.length, ranges, FOLDS[part], draw);
  }
  const [start, stop] = part === "thinking" ? [0, turn.thinkingTokens] : [turn.thinkingTokens, turn.tokens.length];
  return folded(text.length, ranges, FOLDS[part], (from, to) => {
    const views = [];
    // `first` is the first of the tokens that spell one piece of text.
    for (let [n, first, at] = [start, start, 0]; n < stop && at < to; n++) {
      const piece = turn.tokens[n];
      if (!piece) continue;
      if (at >= from) {
        const own = advantages.slice(first, n + 1);
        const lines = own.map((value, k) => fate(value) + (turn.logprobs ? `, log-prob ${turn.logprobs[first + k]}` : ""));
        views.push(tokenView(piece, mean(own), scale, lines.join("\n"), marked(text, at, at + piece.length, ranges)));
      }
      [first, at] = [n + 1, at + piece.length];
    }
    return views;
  });
}

function tokenView(text, advantage, scale, title, content = text) {
  const spec = /^\n+$/.test(text) ? "span.token.newline" : "span.token";
  if (advantage == null) return el(spec, { title }, content);
  const tint = LEAST_TINT + 0.38 * (scale ? Math.abs(advantage) / scale : 0);
  const side = advantage > 0 ? "positive" : advantage < 0 ? "negative" : "zero";
  return el(`${spec}.trained.${side}`, { title, style: `--tint: ${tint.toFixed(2)}` }, content);
}

function legend(group) {
  const scale = largestAdvantage(group);
  const samples = (scale ? [-scale, -scale / 3, 0, scale / 3, scale] : [0]).map((value) => tokenView(` ${signed(value)} `, value, scale, ""));
  return el("div.legend", {},
    el("span.faint", {}, "Trained, by advantage"), el("span.reply", {}, samples),
    el("span.reply", {}, el("span.token", {}, "sampled, not trained")), el("span.context", {}, "context"));
}

function messagesView(group, search) {
  const all = group.episodes.map((episode) => episode.messages).filter((messages) => messages.length);
  const isCommon = (message, n) => !message.isReply && all.every((own) => JSON.stringify(own[n]) === JSON.stringify(message));
  const common = all.length > 1 ? [...all[0].map(isCommon), false].indexOf(false) : 0;
  const listed = (messages) => search.listed(messages, messageTexts, FOLDS.messages, (message) => messageView(message, search));
  return {
    shared: common > 0 && listed(all[0].slice(0, common)),
    // A plugin's episode may have only its turns.
    body: (episode) => listed(episode.messages.length ? episode.messages.slice(common) : episode.turns.map(replyOf)),
  };
}

function messageView(message, search) {
  const [thinking, answer] = partsOf(message);
  const node = el("div.message", {},
    el("div.role", {}, search.marked(roleOf(message), "context")),
    message.reasoning && thinkingView(search.shown(message.reasoning, thinking)),
    message.text && search.shown(message.text, answer),
    message.calls.map((call) => callView(call, answer, search)));
  node.dataset.role = message.role;
  return node;
}

// Pairs of a name and a text.
function callArguments(json) {
  let parsed;
  try {
    parsed = JSON.parse(json);
  } catch {
    return [["not JSON", json]];
  }
  const spelled = ([name, value]) => [name, typeof value === "string" ? value : JSON.stringify(value)];
  return parsed?.constructor === Object ? Object.entries(parsed).map(spelled) : [["", json]];
}

function callView([name, json], part, search) {
  const lines = callArguments(json).map(([key, value]) => [el("dt", {}, search.marked(key, part)), el("dd", {}, search.shown(value, part))]);
  return el("div.call", {}, el("span.faint", {}, "calls "), el("b", {}, search.marked(name, part)), el("dl", {}, lines));
}

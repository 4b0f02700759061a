// A group's episodes side by side, as tokens or as messages.

const FOLDED_FROM = 700; // characters
const LEAST_TINT = 0.12;

const meanReward = (group) => mean(group.episodes.map((episode) => episode.reward));
const failures = (group) => group.episodes.filter((episode) => episode.failure).length;
const taskLine = (group) => group.task.map(([, value]) => value).join(" · ").slice(0, 200);
const hasTokens = (group) => group.episodes.some((episode) => episode.turns.some((turn) => turn.length));
const advantagesOf = (turn) => (Array.isArray(turn.advantages) ? turn.advantages : Array(turn.length).fill(turn.advantages));

function largestAdvantage(group) {
  const values = group.episodes.flatMap((episode) => episode.turns.flatMap((turn) => turn.advantages));
  return values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
}

function taskView(group) {
  return el("dl.task", {}, group.task.map(([key, value]) => [el("dt", {}, key), el("dd", {}, folded(value))]));
}

// What the episodes begin with is shown once, above them.
function groupView(group, wantsTokens, isDimmed = () => false) {
  const scale = largestAdvantage(group);
  const view = wantsTokens && hasTokens(group) ? tokensView(group, scale) : messagesView(group);
  const ordered = inContrast(group.episodes).sort((a, b) => isDimmed(a) - isDimmed(b));
  const cards = ordered.map((episode) => {
    const failure = episode.failure && el("div.failure", {}, el("b", {}, episode.failure.cause), folded(episode.failure.detail));
    const card = el("article.card", {}, cardHead(episode, group), failure, view.body(episode));
    card.classList.toggle("dimmed", isDimmed(episode));
    return card;
  });
  const shared = view.shared && el("div.card.shared", {}, el("header.faint", {}, "Every episode begins with"), view.shared);
  return [shared, el("div.cards", {}, cards)];
}

// The best beside the worst, then the next of each, and failures last.
function inContrast(episodes) {
  const ranked = episodes.filter((episode) => episode.reward != null).sort((a, b) => b.reward - a.reward);
  const paired = ranked.map((_, n) => ranked.at(n % 2 ? -(n + 1) / 2 : n / 2));
  const [first, last] = [ranked[0]?.reward ?? 0, ranked.at(-1)?.reward ?? 0];
  const isEven = Math.abs(first - last) <= Math.max(1e-12, 1e-10 * Math.max(Math.abs(first), Math.abs(last))); // as in core/rewards.py
  return [...(isEven ? ranked : paired), ...episodes.filter((episode) => episode.reward == null)];
}

function cardHead(episode, group) {
  const calls = sum(episode.turns.map((turn) => turn.calls.length));
  const tokens = sum(episode.turns.map((turn) => turn.length));
  const facts = [
    episode.overflowed && "overflowed, so it has its group's lowest reward",
    counted(episode.turns.length, "turn"),
    tokens && counted(tokens, "token"),
    calls && counted(calls, "tool call"),
    ...Object.entries({ ...episode.parts, ...episode.roles }).map(([name, value]) => `${name}\u00a0${number(value)}`),
    `line\u00a0${episode.line}`,
  ];
  return el("header", {},
    el("b", {}, episode.failure ? "no reward" : `reward ${number(episode.reward)}`),
    group.hasAdvantages && advantageLabel(episode),
    el("div.faint", {}, el("span", { className: `status ${episode.status}` }, episode.status), facts.filter(Boolean).join(" · ")));
}

function advantageLabel(episode) {
  const values = episode.turns.flatMap(advantagesOf).filter((value) => value != null);
  if (!values.length) return el("span.advantage.faint", {}, "not trained");
  return el("span.advantage", {}, unique(values).length > 1 ? "mean advantage " : "advantage ", change(mean(values)));
}

function tokensView(group, scale) {
  const firsts = group.episodes.filter((episode) => episode.turns.length).map((episode) => episode.turns[0]);
  const isShared = firsts.length > 1 && firsts[0].context && unique(firsts.map((turn) => turn.context)).length === 1;
  const turnView = (turn, n, turns) => [
    turn.role !== turns[n - 1]?.role
      ? el("div.branch", {}, `The role ${turn.role}`)
      : n > 0 && turn.parent !== n - 1 && el("div.branch", {}, `A new branch, from ${turn.parent == null ? "the start" : `reply ${turn.parent + 1}`}`),
    !(n === 0 && isShared) && contextView(turn),
    el("div.reply", {}, replyView(turn, scale, group.hasAdvantages), turn.isCut && el("span.cut", {}, "cut off")),
    turn.calls.map(callView),
  ];
  return { shared: isShared && contextView(firsts[0]), body: (episode) => episode.turns.map(turnView) };
}

function contextView(turn) {
  const pictures = turn.pictures.map((png) => el("img", { src: `data:image/png;base64,${png}`, alt: "a picture in the prompt" }));
  return el("div.context", {}, folded(turn.context ?? `[${counted(turn.contextLength, "token")} of context]`), pictures);
}

function replyView(turn, scale, isRecorded) {
  const advantages = advantagesOf(turn);
  const fate = (value) => (value != null ? `advantage ${signed(value)}` : isRecorded ? "not trained" : "sampled");
  if (!turn.tokens) return tokenView(turn.text, mean(advantages), scale, `The whole reply: ${fate(mean(advantages))}`);
  let first = 0; // of the tokens that spell one piece of text
  return turn.tokens.map((text, n) => {
    if (!text) return null;
    const own = advantages.slice(first, n + 1);
    const lines = own.map((value, k) => fate(value) + (turn.logprobs ? `, log-prob ${turn.logprobs[first + k]}` : ""));
    first = n + 1;
    return tokenView(text, mean(own), scale, lines.join("\n"));
  });
}

function tokenView(text, advantage, scale, title) {
  const spec = /^\n+$/.test(text) ? "span.token.newline" : "span.token";
  if (advantage == null) return el(spec, { title }, text);
  const tint = LEAST_TINT + 0.38 * (scale ? Math.abs(advantage) / scale : 0);
  const side = advantage > 0 ? "positive" : advantage < 0 ? "negative" : "zero";
  return el(`${spec}.trained.${side}`, { title, style: `--tint: ${tint.toFixed(2)}` }, text);
}

function legend(group) {
  const scale = largestAdvantage(group);
  const samples = (scale ? [-scale, -scale / 3, 0, scale / 3, scale] : [0]).map((value) => tokenView(` ${signed(value)} `, value, scale, ""));
  return el("div.legend", {},
    el("span.faint", {}, "Trained, by advantage"), el("span.reply", {}, samples),
    el("span.reply", {}, el("span.token", {}, "sampled, not trained")), el("span.context", {}, "context"));
}

function messagesView(group) {
  const all = group.episodes.map((episode) => episode.messages).filter((messages) => messages.length);
  const isCommon = (message, n) => message.role !== "assistant" && all.every((own) => JSON.stringify(own[n]) === JSON.stringify(message));
  const common = all.length > 1 ? [...all[0].map(isCommon), false].indexOf(false) : 0;
  // A plugin's episode may have only its turns.
  const replies = (episode) => episode.turns.map((turn) => ({ role: "assistant", text: turn.text ?? turn.tokens.join(""), calls: turn.calls }));
  return {
    shared: common > 0 && all[0].slice(0, common).map(messageView),
    body: (episode) => (episode.messages.length ? episode.messages.slice(common) : replies(episode)).map(messageView),
  };
}

function messageView(message) {
  const node = el("div.message", {},
    el("div.role", {}, message.name ? `${message.role}: ${message.name}` : message.role),
    message.reasoning && el("div.context", {}, folded(message.reasoning)),
    message.text && (message.role === "assistant" ? el("div.text", {}, message.text) : folded(message.text)),
    message.calls.map(callView));
  node.dataset.role = message.role;
  return node;
}

function callView([name, json]) {
  let entries;
  try {
    const parsed = JSON.parse(json);
    entries = parsed?.constructor === Object ? Object.entries(parsed) : [["", json]];
  } catch {
    entries = [["not JSON", json]];
  }
  const spelled = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const lines = entries.map(([key, value]) => [el("dt", {}, key), el("dd", {}, folded(spelled(value)))]);
  return el("div.call", {}, el("span.faint", {}, "calls "), el("b", {}, name), el("dl", {}, lines));
}

// Long text shows its two ends until it is asked for.
function folded(text) {
  if (text.length < FOLDED_FROM) return el("div.text", {}, text);
  const [characters, end] = [[...text], 160];
  const button = el("button.unfold", { onclick: () => fill(node, text) }, `${number(characters.length - 2 * end)} more characters`);
  const node = el("div.text", {}, characters.slice(0, end).join(""), button, characters.slice(-end).join(""));
  return node;
}

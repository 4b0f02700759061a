// Finding text in episodes, marking it, and folding what is long around the marks.

// For each choice of "in": the parts of an episode that it searches.
const SCOPES = {
  everything: ["task", "context", "thinking", "answer"],
  replies: ["thinking", "answer"],
  thinking: ["thinking"],
  answers: ["answer"],
  tasks: ["task"],
};
const MOST_MARKS = 500; // in one text
const MOST_UNFOLDED_MATCHES = 10;
// How much of each end is shown, how much around a match, and the least that is worth a fold.
const FOLDS = {
  context: { end: 160, margin: 80, least: 380, unit: "character" },
  thinking: { end: 300, margin: 120, least: 380, unit: "character" },
  answer: { end: 1000, margin: 120, least: 1000, unit: "character" },
  turns: { end: 3, margin: 0, least: 4, unit: "turn" },
  messages: { end: 6, margin: 0, least: 8, unit: "message" },
};

class Search {
  #pattern;
  #parts;

  // Case is ignored, and any blanks stand for any others, so that text copied from the page is found.
  constructor(view) {
    const words = view.text("text").split(/\s+/).filter(Boolean);
    const source = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("\\s+");
    this.#pattern = source ? new RegExp(source, "giu") : null;
    this.#parts = SCOPES[view.choice("in", Object.keys(SCOPES))];
  }

  static field(view, onchange) {
    const scope = view.select("in", Object.keys(SCOPES), onchange);
    return el("span.pair", {}, field("Text", view.input("text", { type: "search" }, onchange)), field("in", scope));
  }

  get isEmpty() {
    return !this.#pattern;
  }

  // `texts` are pairs of a text and its part.
  findsIn(texts) {
    return !this.isEmpty && texts.some(([text, part]) => this.#parts.includes(part) && text.search(this.#pattern) >= 0);
  }

  // The start and the end of each match.
  ranges(text, part) {
    const found = [];
    for (const match of this.#pattern && this.#parts.includes(part) ? text.matchAll(this.#pattern) : []) {
      if (found.push([match.index, match.index + match[0].length]) === MOST_MARKS) break;
    }
    return found;
  }

  marked(text, part) {
    return marked(text, 0, text.length, this.ranges(text, part));
  }

  // The text with its marks, folded if it is long.
  shown(text, part) {
    const ranges = this.ranges(text, part);
    const whole = (index) => index + /^[\udc00-\udfff]/.test(text[index] ?? ""); // not within a character
    const draw = (from, to) => marked(text, whole(from), whole(to), ranges);
    return el("div.text", {}, folded(text.length, ranges, FOLDS[part] ?? FOLDS.context, draw));
  }

  // The items, each drawn by `draw`. Of many, only the first, the last and those with a match.
  listed(items, textsOf, fold, draw) {
    const ranges = items.flatMap((item, n) => (this.findsIn(textsOf(item)) ? [[n, n + 1]] : []));
    return folded(items.length, ranges, fold, (from, to) => items.slice(from, to).map((item, n) => draw(item, from + n)));
  }
}

// A slice of the text, as strings and marks.
function marked(text, from, to, ranges) {
  const pieces = [];
  for (const [start, end] of ranges) {
    if (end <= from || start >= to) continue;
    pieces.push(text.slice(from, Math.max(from, start)), el("mark", {}, text.slice(Math.max(from, start), Math.min(to, end))));
    from = Math.min(to, end);
  }
  return [...pieces, text.slice(from, to)];
}

// What `draw(from, to)` makes of the two ends and of the `ranges`. A button stands for each stretch between them.
function folded(length, ranges, { end, margin, least, unit }, draw) {
  const around = ranges.slice(0, MOST_UNFOLDED_MATCHES).map(([from, to]) => [from - margin, to + margin]);
  const pieces = [];
  let [from, to] = [0, end];
  for (const [start, stop] of [...around, [length - end, length]].sort((a, b) => a[0] - b[0])) {
    if (start - to >= least) {
      const hidden = [to, start];
      const button = el("button.unfold", {}, `${number(start - to)} more ${unit}s`);
      button.onclick = () => button.replaceWith(fill(document.createDocumentFragment(), draw(...hidden)));
      pieces.push(draw(from, to), button);
      from = start;
    }
    to = Math.max(to, stop);
  }
  return [...pieces, draw(from, length)];
}

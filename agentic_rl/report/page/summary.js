// The runs in brief. A reward here is the first and the last point of its line in the chart below.

// `series` are runs, or means that have `members`. `smoothingOf(key)` is that of the key's chart.
function summaryTable(series, smoothingOf, checkbox) {
  const reward = (name, key) => name + (smoothingOf(key) ? ", smoothed" : "");
  const heads = ["Run", "Model", "Method", "Steps", "Episodes", "Failed", reward("Training reward", "reward/mean"), "Held-out reward", "Held-out failed"];
  const row = (own, name, properties) => labelledRow([
    name,
    modelOf(own.config),
    own.config["algorithm.name"],
    number(own.steps),
    number(own.totals["episodes/total"]),
    number(own.totals["episodes/failed"]),
    ...["reward/mean", "eval/reward"].map((key) => firstAndLast(own, key, smoothingOf(key))),
    failedFirstAndLast(own.curves["eval/failed"]),
  ].map((cell, n) => [cell, heads[n]]), properties);
  const fullName = (run) => run.label !== run.name && el("div.faint.name", {}, run.name);
  const rows = series.map((own) => [
    row(own, [el("label", {}, series.length > 1 && checkbox(own), runLabel(own)), !own.members && fullName(own)]),
    own.members?.map((run) => row(run, [run.label, fullName(run)], { className: "member" })),
  ]);
  return el("div.panel.summary", {}, table(heads, rows));
}

// An embodied run has a policy instead, which is the user's own class or one of a kind.
function modelOf(config) {
  const ownClass = config["policy.path"]?.match(/:(\w+)$/)?.[1];
  return config["model.path"]?.split("/").slice(-2).join("/") ?? ownClass ?? config["policy.kind"];
}

// `cells` are pairs of a content and its column's head, which a phone shows beside it.
function labelledRow(cells, properties) {
  const row = tableRow(cells.map(([content]) => content), properties);
  cells.forEach(([, head], n) => (row.cells[n].dataset.head = head));
  return row;
}

function failedFirstAndLast(curve) {
  const counts = curve?.y ?? [];
  return counts.length < 2 ? number(counts[0]) : `${number(counts[0])} → ${number(counts.at(-1))}`;
}

// The first step whose score was measured in the same way as at `step`.
function comparableFrom(run, key, step = Infinity) {
  return Math.max(0, ...(run.rescoredFrom[key] ?? []).filter((first) => first <= step));
}

function firstAndLast(series, key, smoothing) {
  const curve = series.curves[key];
  const since = Math.max(...(series.members ?? [series]).map((run) => comparableFrom(run, key)));
  const [first, last] = [curve?.x.findIndex((step) => step >= since) ?? -1, curve?.x.length - 1];
  if (first < 0) return "–";
  const [values, spreads] = [curve.y, curve.spread ?? []].map((own) => smoothed(own, smoothing));
  const score = (n) => values[n] == null ? el("span.down", {}, "not finite")
    : [number(values[n]), spreads[n] != null && el("span.faint", {}, ` ± ${number(spreads[n])}`)];
  const gain = values[first] == null || values[last] == null ? 0 : values[last] - values[first];
  return el("span", { title: `At steps ${curve.x[first]} and ${curve.x[last]}` },
    first < last && [score(first), " → "], score(last), gain !== 0 && [" ", change(gain)],
    el("span.faint", {}, since > 0 && ` from step ${since}`, curve.x[last] < series.steps && ` at step ${curve.x[last]}`));
}

// The runs in brief, and their settings.

const STEPS_AT_EACH_END = 10;

function summaryTable(runs, toggle) {
  const heads = ["Run", "Model", "Method", "Steps", "Episodes", "Failed", "Training reward", "Held-out reward", "Held-out failed"];
  const rows = runs.map((run) => {
    const onchange = (event) => toggle(run, event.target.checked);
    return tableRow([
      el("label", {}, runs.length > 1 && el("input", { type: "checkbox", checked: true, onchange }), runLabel(run)),
      run.config["model.path"]?.split("/").slice(-2).join("/"),
      run.config["algorithm.name"],
      number(run.steps),
      number(run.totals["episodes/total"]),
      number(run.totals["episodes/failed"]),
      firstAndLast(run, "reward/mean", STEPS_AT_EACH_END),
      firstAndLast(run, "eval/reward", 1),
      failedFirstAndLast(run.curves["eval/failed"]),
    ]);
  });
  return el("div.panel.summary", {}, table(heads, rows));
}

function failedFirstAndLast(curve) {
  const counts = curve?.y.filter((value) => value != null) ?? [];
  return counts.length < 2 ? number(counts[0]) : `${number(counts[0])} → ${number(counts.at(-1))}`;
}

// The first step whose score was measured in the same way as at `step`.
function comparableFrom(run, key, step = Infinity) {
  return Math.max(0, ...(run.rescoredFrom[key] ?? []).filter((first) => first <= step));
}

function firstAndLast(run, key, most) {
  const [curve, since] = [run.curves[key], comparableFrom(run, key)];
  const values = curve?.y.filter((value, n) => value != null && curve.x[n] >= since) ?? [];
  if (values.length < 2) return number(values[0]);
  const count = Math.min(most, Math.ceil(values.length / 5));
  const [first, last] = [mean(values.slice(0, count)), mean(values.slice(-count))];
  const title = count > 1 ? `Means of the first and the last ${count} points` : "The first and the last";
  return el("span", { title }, `${number(first)} → ${number(last)} `, last !== first && change(last - first),
    since > 0 && el("span.faint", {}, ` from step ${since}`));
}

class ConfigTab {
  constructor(runs) {
    const keys = unique(runs.flatMap((run) => Object.keys(run.config)));
    const differs = (key) => unique(runs.map((run) => run.config[key])).length > 1;
    const listing = (name, keys) => {
      const rows = keys.map((key) => tableRow([key, ...runs.map((run) => run.config[key] ?? "–")]));
      return keys.length > 0 && [el("h2", {}, name), el("div.panel.config", {}, table(["Key", ...runs.map(runLabel)], rows))];
    };
    const same = listing(runs.length > 1 ? "What they share" : "Settings", keys.filter((key) => !differs(key)));
    this.node = el("div", {}, listing("What differs", keys.filter(differs)), same, !keys.length && empty("There is no config.yaml."));
  }
}

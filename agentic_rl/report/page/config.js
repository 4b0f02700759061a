// The runs' settings.

class ConfigTab {
  constructor(node, view, runs) {
    const keys = unique(runs.flatMap((run) => Object.keys(run.config)));
    const differs = (key) => unique(runs.map((run) => run.config[key])).length > 1;
    const listings = el("div");

    // A narrow page has no head, so there each value names its run.
    function listing(name, keys, columns) {
      const value = (run, key) => [columns.length > 1 && runLabel(run), el("div", {}, run.config[key] ?? "–")];
      const rows = keys.map((key) => tableRow([key, ...columns.map((run) => value(run, key))]));
      const heads = ["Key", ...(columns.length > 1 ? columns.map(runLabel) : ["Value"])];
      return keys.length > 0 && [el("h2", {}, name), el("div.panel.config", {}, table(heads, rows))];
    }

    function update() {
      const found = keys.filter((key) => key.toLowerCase().includes(view.text("key").toLowerCase()));
      fill(listings,
        listing("What differs", found.filter(differs), runs),
        listing(runs.length > 1 ? "What they share" : "Settings", found.filter((key) => !differs(key)), runs.slice(0, 1)),
        !found.length && empty(keys.length ? "No key matches." : "There is no config.yaml."));
    }

    fill(node, el("div.controls", {}, field("Find a key", view.input("key", { type: "search" }, update))), listings);
    update();
  }
}

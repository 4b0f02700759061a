// What a tab shows. All of it is in the page's address, as in "#episodes?run=a&status=failed".

class View {
  #params;
  #onchange;
  scrollY = 0;
  // What is open, as `{run, items}`. It outlives a reload, after which the page may hold another sample.
  kept = null;

  constructor(tab, query, onchange) {
    this.tab = tab;
    this.#params = new URLSearchParams(query);
    this.#onchange = onchange;
  }

  get address() {
    return addressOf(this.tab, this.#params);
  }

  text(name) {
    return this.#params.get(name) ?? "";
  }

  all(name) {
    return this.#params.getAll(name);
  }

  number(name) {
    const value = parseFloat(this.text(name));
    return Number.isFinite(value) ? value : null;
  }

  choice(name, values) {
    return values.includes(this.text(name)) ? this.text(name) : values[0];
  }

  run(runs, usual = runs[0]) {
    return runs.find((run) => run.name === this.text("run")) ?? usual;
  }

  // Whether `value` is within the two inputs of `bounds`.
  allows(name, value) {
    const [least, most] = [this.number(`${name}-from`), this.number(`${name}-to`)];
    return (least == null && most == null) || (value != null && value >= (least ?? value) && value <= (most ?? value));
  }

  // A value may be a list. Null or "" takes the name out of the address.
  set(changes) {
    for (const [name, given] of Object.entries(changes)) {
      const values = [given].flat().filter((value) => value != null && value !== "");
      if (values.length !== 1) this.#params.delete(name);
      for (const value of values) this.#params[values.length === 1 ? "set" : "append"](name, value);
    }
    this.#onchange();
  }

  // The run's `items`, with any that were open before a reload and are no longer on the page.
  withKept(run, items, isSame) {
    const kept = this.kept?.run === run.name ? this.kept.items : [];
    const gone = kept.filter((own) => !items.some((item) => isSame(item, own)));
    return [...items, ...gone.map((own) => Object.assign(own, { isKept: true }))];
  }

  input(name, properties, onchange) {
    const node = el("input", { name, ...properties });
    node.value = this.text(name) || (properties.value ?? "");
    node.oninput = () => (this.set({ [name]: node.value }), onchange());
    return node;
  }

  bounds(name, onchange) {
    return ["from", "to"].map((end) => this.input(`${name}-${end}`, { type: "number", step: "any", placeholder: end }, onchange));
  }

  // `options` are values, or pairs of a value and its label.
  select(name, options, onchange, value) {
    const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
    const node = el("select", { name }, pairs.map(([value, label]) => el("option", { value }, label)));
    node.value = value ?? this.choice(name, pairs.map(([value]) => value));
    node.onchange = () => (this.set({ [name]: node.value }), onchange());
    return node;
  }

  runField(runs, run, onchange) {
    return runs.length > 1 && field("Run", this.select("run", runs.map((own) => [own.name, own.label]), onchange, run.name));
  }
}

function addressOf(tab, params) {
  const query = String(new URLSearchParams(params));
  return query ? `#${tab}?${query}` : `#${tab}`;
}

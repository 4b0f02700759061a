// A list beside the item that is open in it. A click or an arrow key opens another.

const ROWS_AT_A_TIME = 200;
const LEFT_THE_SAMPLE = "The report has been rewritten with another sample, which lacks this. It is kept from before the reload.";

class Browser {
  #notices = el("div");
  #list = el("div.list");
  #detail = el("div.detail");
  #view;
  #run;
  #isOneOfSeveral;

  constructor(node, view, runs, controls) {
    [this.#view, this.#isOneOfSeveral] = [view, runs.length > 1];
    fill(node, controls, this.#notices, el("div.browser", {}, this.#list, this.#detail));
  }

  // An item has `cells()`, `detail()`, the `params` that name it in the address, and the `data` that it shows.
  // `current` need not be in the list. If it is a `standIn` for what the address names, the address stays.
  show({ run, notices, count, heads, items, current = items[0], isStandIn, nothing }) {
    const asked = this.#view.text("run");
    const isAbsent = asked && asked !== run.name;
    const all = [isAbsent && `The run ${asked} is not on this page, so this is ${run.name}.`, ...notices];
    this.#run = run;
    fill(this.#notices, all.filter(Boolean).map(notice));
    fill(this.#list, count);
    this.#addPicker(heads, items, items.indexOf(current));
    if (current) this.#open(current, isStandIn || isAbsent);
    else fill(this.#detail, empty(nothing));
  }

  #open(item, isStandIn) {
    if (!isStandIn) this.#view.set({ run: this.#isOneOfSeveral ? this.#run.name : null, ...item.params });
    this.#view.kept = { run: this.#run.name, items: item.data };
    fill(this.#detail, item.data.some((own) => own.isKept) && notice(LEFT_THE_SAMPLE), item.detail());
    for (const card of this.#detail.querySelectorAll(".card")) {
      const mark = card.querySelector("mark");
      if (mark) card.scrollTop = mark.getBoundingClientRect().top - card.getBoundingClientRect().top - card.clientHeight / 2;
    }
    const hidden = document.querySelector("body > header").offsetHeight + 12 - this.#detail.getBoundingClientRect().top;
    if (hidden > 0) scrollBy(0, -hidden);
  }

  #addPicker(heads, items, current) {
    const list = table(heads, []);
    const body = list.tBodies[0];
    const more = el("button", { onclick: () => extend(body.rows.length) }, "Show more");

    function extend(index) {
      const first = body.rows.length;
      const coming = items.slice(first, index + ROWS_AT_A_TIME);
      body.append(...coming.map((item, n) => tableRow(item.cells(), { onclick: () => open(first + n) })));
      more.hidden = body.rows.length === items.length;
    }

    function highlight(index) {
      if (index >= body.rows.length) extend(index);
      body.rows[current]?.classList.remove("open");
      const row = body.rows[(current = index)];
      row.classList.add("open");
      // Not `scrollIntoView`, which would also scroll the page.
      const [lowest, highest] = [row.offsetTop + row.offsetHeight - picker.clientHeight, row.offsetTop - list.tHead.offsetHeight];
      picker.scrollTop = Math.min(Math.max(picker.scrollTop, lowest), highest);
    }

    const open = (index) => {
      highlight(index);
      this.#open(items[index]);
    };

    function onkeydown(event) {
      const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!move) return;
      event.preventDefault();
      if (items[current + move]) open(current + move);
    }

    const picker = el("div.picker", { tabIndex: 0, onkeydown }, list, more);
    this.#list.append(picker);
    extend(0);
    if (current >= 0) highlight(current);
  }
}

const nearestTo = (step, items) => items.reduce((best, own) => (Math.abs(own.step - step) < Math.abs(best.step - step) ? own : best), items[0]);
const howToGet = (step) => `For it, use agentic_rl report --step ${step}.`;

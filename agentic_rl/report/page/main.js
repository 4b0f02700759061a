// Unpacking the data, and the tabs. The address says which is open, and each is built from its address.

const COLOURS = ["#3b7dd8", "#f0851f", "#2ca470", "#d6456b", "#8e63ce", "#17a8bd", "#a5783c", "#d668c4", "#8a9a1b", "#7b8494"];
const TABS = {
  curves: { label: "Curves", Tab: CurvesTab },
  episodes: { label: "Episodes", Tab: EpisodesTab },
  "held-out": { label: "Before and after", Tab: HeldOutTab },
  timeline: { label: "Timeline", Tab: TimelineTab },
  videos: { label: "Videos", Tab: VideosTab },
  config: { label: "Config", Tab: ConfigTab },
};
const BEFORE_RELOAD = `agentic_rl report ${location.pathname}`;

async function unpack(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length).map((_, n) => text.charCodeAt(n));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

class Page {
  #tabs = new Map(); // by name: its `link`, its `view` once it has one, and its `node` and `tab` once it is built
  #current = null;
  #retry;

  constructor(runs) {
    this.runs = runs;
    const names = Object.keys(TABS).filter((name) => name !== "videos" || runs.some((run) => run.videos.length));
    for (const name of names) this.#tabs.set(name, { link: el("a", { href: `#${name}` }, TABS[name].label) });
    fill(document.querySelector("nav"), [...this.#tabs.values()].map(({ link }) => link));
    history.scrollRestoration = "manual";
    this.#recall();
    addEventListener("hashchange", () => this.#show());
    addEventListener("pagehide", () => this.#remember());
    this.#show();
  }

  #viewAt(address) {
    const [, name, query] = address.match(/^#?([^?]*)\??(.*)$/s);
    return new View(this.#tabs.has(name) ? name : "curves", query, () => this.#writeAddress());
  }

  #show() {
    if (this.#current) this.#current.view.scrollY = scrollY;
    const view = this.#viewAt(location.hash);
    const own = (this.#current = this.#tabs.get(view.tab));
    if (own.view?.address !== view.address) {
      own.tab?.close?.();
      own.node?.remove();
      Object.assign(own, { view, node: null, tab: null });
    }
    for (const other of this.#tabs.values()) {
      other.link.classList.toggle("current", other === own);
      if (other.node) other.node.hidden = other !== own;
    }
    if (!own.tab) {
      document.querySelector("main").append((own.node = el("div")));
      own.tab = new TABS[view.tab].Tab(own.node, own.view, this.runs);
    }
    own.link.href = own.view.address;
    scrollTo(0, own.view.scrollY);
  }

  // Browsers ignore or refuse many changes in a row, as from a key that is held, so it may try again.
  #writeAddress() {
    const { view, link } = this.#current;
    link.href = view.address;
    clearTimeout(this.#retry);
    try {
      history.replaceState(null, "", view.address);
    } finally {
      if (location.hash !== view.address) this.#retry = setTimeout(() => this.#writeAddress(), 1000);
    }
  }

  // For a reload: each tab's address, how far it is scrolled, and what is open in it.
  #remember() {
    this.#current.view.scrollY = scrollY;
    const views = [...this.#tabs.values()].flatMap(({ view }) => (view ? [{ ...view, address: view.address }] : []));
    withStorage((storage) => {
      storage.setItem(BEFORE_RELOAD, JSON.stringify(views.map((view) => ({ ...view, kept: null }))));
      storage.setItem(BEFORE_RELOAD, JSON.stringify(views)); // which may be too large
    });
  }

  #recall() {
    withStorage((storage) => {
      const isReload = performance.getEntriesByType("navigation")[0]?.type === "reload";
      for (const { address, scrollY, kept } of (isReload && JSON.parse(storage.getItem(BEFORE_RELOAD))) || []) {
        const view = Object.assign(this.#viewAt(address), { scrollY, kept });
        Object.assign(this.#tabs.get(view.tab), { view }).link.href = view.address;
      }
      storage.removeItem(BEFORE_RELOAD);
    });
  }
}

// A browser may refuse the storage, or find it full. The address alone then says what to show.
function withStorage(use) {
  try {
    use(sessionStorage);
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
    console.warn("Only the address will outlive a reload:", error);
  }
}

function start({ written, runs }) {
  runs.forEach((run, index) => Object.assign(run, { index, colour: COLOURS[index % COLOURS.length] }));
  document.title = `${runs.map((run) => run.label).join(", ")} · agentic_rl report`;
  fill(document.querySelector("#runs"), runs.map((run) => run.label).join(", ")).title = runs.map((run) => run.name).join("\n");
  fill(document.querySelector("#written"), `Written ${new Date(written).toLocaleString()}`);
  fill(document.querySelector("main"), problemsView(runs));
  new Page(runs);
}

function problemsView(runs) {
  const problems = runs.flatMap((run) => run.problems.map((problem) => el("div", {}, `${run.name}: ${problem}`)));
  const summary = el("summary", {}, `Parts of ${counted(problems.length, "file")} are left out`);
  return problems.length > 0 && el("details.notice.problems", { open: problems.length <= 3 }, summary, problems);
}

unpack(document.querySelector("#data").textContent).then(start);

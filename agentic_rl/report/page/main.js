// Unpacking the data, and the tabs. A tab is built when it is first opened.

const COLOURS = ["#3b7dd8", "#f0851f", "#2ca470", "#d6456b", "#8e63ce", "#17a8bd", "#a5783c", "#d668c4", "#8a9a1b", "#7b8494"];

async function unpack(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length).map((_, n) => text.charCodeAt(n));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function start({ written, runs }) {
  runs.forEach((run, index) => Object.assign(run, { index, colour: COLOURS[index % COLOURS.length] }));
  const tabs = {
    curves: { label: "Curves", build: () => new CurvesTab(runs, openStep) },
    episodes: { label: "Episodes", build: () => new EpisodesTab(runs) },
    "held-out": { label: "Before and after", build: () => new HeldOutTab(runs) },
    ...(runs.some((run) => run.videos.length) && { videos: { label: "Videos", build: () => videosTab(runs) } }),
    config: { label: "Config", build: () => new ConfigTab(runs) },
  };
  const main = document.querySelector("main");

  function built(name) {
    if (!tabs[name].tab) main.append((tabs[name].tab = tabs[name].build()).node);
    return tabs[name].tab;
  }

  function openStep(run, step, isHeldOut) {
    const name = isHeldOut ? "held-out" : "episodes";
    built(name).showStep(run, step);
    location.hash = name;
    scrollTo(0, 0);
  }

  function showTab() {
    const name = Object.hasOwn(tabs, location.hash.slice(1)) ? location.hash.slice(1) : "curves";
    built(name);
    for (const [own, { tab }] of Object.entries(tabs)) if (tab) tab.node.hidden = own !== name;
    const link = ([own, { label }]) => el(own === name ? "a.current" : "a", { href: `#${own}` }, label);
    fill(document.querySelector("nav"), Object.entries(tabs).map(link));
  }

  document.title = `${runs.map((run) => run.name).join(", ")} · agentic_rl report`;
  fill(document.querySelector("#runs"), runs.map(runLabel));
  fill(document.querySelector("#written"), `Written ${new Date(written).toLocaleString()}`);
  fill(main, problemsView(runs));
  addEventListener("hashchange", showTab);
  showTab();
}

function problemsView(runs) {
  const problems = runs.flatMap((run) => run.problems.map((problem) => el("div", {}, `${run.name}: ${problem}`)));
  const summary = el("summary", {}, `Parts of ${counted(problems.length, "file")} are left out`);
  return problems.length > 0 && el("details.notice.problems", { open: problems.length <= 3 }, summary, problems);
}

unpack(document.querySelector("#data").textContent).then(start);

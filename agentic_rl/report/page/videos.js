// An embodied run's first held-out episode, in its first and last evaluations.

class VideosTab {
  constructor(node, _, runs) {
    const side = ([step, webp]) => el("div.side", {}, el("h2", {}, `Step ${step}`), el("img.video", { src: `data:image/webp;base64,${webp}`, alt: `The episode at step ${step}` }));
    const row = (run) => run.videos.length > 0 && [runs.length > 1 && el("h2", {}, runLabel(run)), el("div.sides", {}, run.videos.map(side))];
    fill(node, runs.map(row));
  }
}

// The player: one episode, or the same one under two policies, beside its charts.
//
// The route's `episode` and `of` name the episode. Its `versus` is "expert" or "RUN_INDEX/EVALUATION_NAME".
// A clip is what one screen plays: { apiPath, trace, town, title, videoUrl }.

const EXPERT = "expert";
const ROUTE_COLOUR = "#2dd4bf33";
const TRAIL_WIDTH = 0.2; // m
const KEY_HINTS = [
  ["Space", "play"],
  ["← →", "a frame, or ten with Shift"],
  ["[ ]", "speed"],
  ["F", "failure"],
  ["P N", "previous, next"],
];

function lastFrameOf(trace) {
  return trace.series.x.length - 1;
}

/** `path` is relative to the run, as report.html is. */
function storedVideoUrl(runIndex, path) {
  const url = encodePath(path.split("/"));
  return embeddedData ? url : `videos/${runIndex}/${url}`;
}

/** Whether another evaluation drove the row's episode too: the same task, starts, seed and town. */
function hasSameEpisode(other, row) {
  const { evaluation, episode } = row;
  const townKeys = Object.keys(other.towns); // episodes take the towns in turn
  return (
    other.task === evaluation.task &&
    other.starts === evaluation.starts &&
    other.first_seed === evaluation.first_seed &&
    episode < other.episodes &&
    townKeys[episode % townKeys.length] === row.place
  );
}

/** What the row can be compared with, as options of a dropdown. */
function comparisonOptions(runIndex, row) {
  const options = [["", "nothing"]];
  if (isAvailable([EXPERT, runIndex, row.evaluation.name, row.episode])) options.push([EXPERT, "The expert"]);
  runs.forEach((otherRun, otherIndex) => {
    for (const other of otherRun.evaluations) {
      const isItself = otherIndex === runIndex && other.name === row.evaluation.name;
      if (isItself || !hasSameEpisode(other, row)) continue;
      if (!isAvailable(["episode", otherIndex, other.name, row.episode])) continue;
      options.push([`${otherIndex}/${other.name}`, withRunName(otherRun, evaluationLabel(otherRun, other))]);
    }
  });
  return options;
}

/** `kind` is "episode" for the stored episode, or "expert" for the expert's drive from the same start. */
async function loadClip(kind, runIndex, row) {
  const apiPath = [kind, runIndex, row.evaluation.name, row.episode];
  const [trace, town] = await Promise.all([fetchJson(apiPath), fetchTown(runIndex, row.place)]);
  if (kind === EXPERT) {
    return { apiPath, trace, town, title: "Scripted expert, on the built-in simulator", videoUrl: null };
  }
  const title = withRunName(runs[runIndex], row.evaluation.caption);
  const videoUrl = row.video ? storedVideoUrl(runIndex, row.video) : null;
  return { apiPath, trace, town, title, videoUrl };
}

/** The clip that `versus` names, or null. */
async function loadComparisonClip(versus, runIndex, row) {
  if (!versus) return null;
  if (versus === EXPERT) return loadClip(EXPERT, runIndex, row);
  const otherIndex = parseInt(versus);
  const evaluation = runs[otherIndex].evaluations.find(({ name }) => `${otherIndex}/${name}` === versus);
  const otherRows = await fetchRows(otherIndex, [evaluation]);
  const otherRow = otherRows.find(({ episode }) => episode === row.episode);
  return loadClip("episode", otherIndex, otherRow);
}

/** The state of each stop line's light at a frame. A trace lists only the changes. */
function lightStatesAt(trace, frame) {
  const states = [];
  for (const [changeFrame, stopLine, state] of trace.lights) {
    if (changeFrame <= frame) states[stopLine] = state;
  }
  return states;
}

/** Draws one frame from the trace alone. */
function drawSketch(canvas, { trace, town }, frame) {
  const { x, y, yaw } = trace.series;
  const ego = [x[frame], y[frame], yaw[frame]];
  const trail = [];
  for (let i = 0; i <= frame; i++) trail.push(x[i], y[i]);
  const context = beginFrame(canvas, chaseCamera(canvas, ego, { viewHeight: 44, lookAhead: 9 }));
  drawTown(context, town, lightStatesAt(trace, frame));
  strokePolylines(context, [trace.route], ROUTE_COLOUR, 2 * trace.bound);
  strokePolylines(context, [trail], COLOURS.orange, TRAIL_WIDTH);
  drawRoadUsers(context, [ego, ...trace.others[frame]]);
}

/** Plays a clip. A sketch on a canvas starts at once, and the video takes its place when there is one. */
class VideoCard {
  /** `colour` marks the clip in a comparison, and is null otherwise. */
  constructor(clip, colour, playhead) {
    const { trace } = clip;
    const [kind] = clip.apiPath;
    this.clip = clip;
    this.playhead = playhead;
    this.lastFrame = lastFrameOf(trace);
    this.drawnFrame = null;
    this.canvas = el("canvas");
    this.video = el("video", { playsinline: true, hidden: true });
    const message = embeddedData ? "A sketch. `carla-rl review` makes the video." : "Making the video…";
    this.message = el("div.tooltip", {}, message);
    this.saveLink = el("a.muted", { hidden: true, download: `${kind}-${trace.episode}.mp4` }, "Save video");

    const outcome = outcomeOf(trace);
    const title = [colour && colourDot(colour), clip.title];
    const screen = el("div.screen", { onclick: () => playhead.toggle() }, this.canvas, this.video, this.message);
    this.element = card(title, screen, [
      el("span", { style: `color:${outcomeColour(outcome)}` }, formatName(outcome)),
      el("span.muted", {}, `return ${formatNumber(trace.return, 1)}`),
      el("span.align-right", {}, this.saveLink),
    ]);
  }

  /** Call it once `element` is in the document. */
  start() {
    this.playhead.subscribe(() => this.updateSketch());
    this.video.muted = true;
    this.video.onloadeddata = () => this.showVideo();
    this.video.onerror = () => this.showPlaybackError();
    if (this.clip.videoUrl) this.loadStoredVideo();
    else if (!embeddedData) this.requestVideo();
  }

  updateSketch() {
    const frame = Math.min(this.playhead.frame, this.lastFrame);
    if (this.canvas.hidden || frame === this.drawnFrame) return;
    this.drawnFrame = frame;
    drawSketch(this.canvas, this.clip, frame);
  }

  loadVideo(url) {
    this.video.src = url;
    this.saveLink.href = url;
  }

  /** If the stored video does not play, the server renders a new one. */
  loadStoredVideo() {
    if (!embeddedData) {
      this.video.onerror = () => {
        this.video.onerror = () => this.showPlaybackError();
        this.requestVideo();
      };
    }
    this.loadVideo(this.clip.videoUrl);
  }

  async requestVideo() {
    try {
      const url = await fetchJson(["film", ...this.clip.apiPath], { method: "POST", signal: this.playhead.signal });
      this.loadVideo(url);
    } catch (error) {
      setChildren(this.message, error.message);
    }
  }

  showVideo() {
    this.video.hidden = false;
    this.saveLink.hidden = false;
    this.canvas.hidden = true;
    this.message.hidden = true;
    this.playhead.attachVideo(this.video, this.lastFrame);
  }

  showPlaybackError() {
    setChildren(this.message, "This browser cannot play the video.");
  }
}

/** Plays one clip, or two side by side. `extraActions` are further keys. */
function playClips(root, titleBar, clips, extraActions, signal) {
  const traces = clips.map((clip) => clip.trace);
  const isComparison = clips.length > 1;
  const playhead = new Playhead(Math.max(...traces.map(lastFrameOf)), traces[0].step_seconds, signal);
  const failure = traces.find((trace) => !trace.success);
  const actions = playbackActions(playhead, lastFrameOf(failure ?? traces[0]));
  bindKeys({ ...actions, ...extraActions }, signal);

  const videoCards = clips.map((clip, i) => new VideoCard(clip, isComparison ? COMPARISON_COLOURS[i] : null, playhead));
  const traceCards = traceCharts(traces).map((chart) => new TraceCard(chart, playhead));
  const keyHints = KEY_HINTS.map(([key, meaning]) => el("span", {}, el("kbd", {}, key), ` ${meaning}`));
  const videoColumn = el("div.video-column", {}, [
    el("div.videos", {}, videoCards.map(({ element }) => element)),
    playbackControls(playhead, actions, Boolean(failure)),
    el("div.bar.muted", {}, keyHints),
  ]);
  const traceColumn = el("div.traces", {}, traceCards.map(({ element }) => element));
  setChildren(root, titleBar, el(isComparison ? "div.player.comparison" : "div.player", {}, videoColumn, traceColumn));
  for (const playerCard of [...videoCards, ...traceCards]) playerCard.start();
  playhead.toggle();
}

/** An episode of an environment other than ours has no trace, and at most a recorded video. */
function recordedVideo(runIndex, row) {
  if (!row.video) return placeholder("This environment's episodes have a video only if one was recorded.");
  return el("video", { src: storedVideoUrl(runIndex, row.video), controls: true });
}

/** The index of the row that the route names; by default the first. */
function selectedRowIndex({ rows, evaluationName }, route) {
  const name = route.of ?? evaluationName;
  const index = rows.findIndex((row) => String(row.episode) === route.episode && row.evaluation.name === name);
  return Math.max(index, 0);
}

async function renderPlayer(root, route, signal) {
  const selection = await selectEpisodes(route);
  signal.throwIfAborted();
  const { runIndex, rows } = selection;
  if (rows.length === 0) {
    setChildren(root, placeholder(NO_EPISODES));
    return watchEvaluations(route);
  }

  const index = selectedRowIndex(selection, route);
  const row = rows[index];
  function openRow(otherIndex) {
    if (rows[otherIndex]) navigate(playerRoute(selection, rows[otherIndex]));
  }
  const openPrevious = () => openRow(index - 1);
  const openNext = () => openRow(index + 1);
  const titleBar = el("div.bar", {}, [
    el("button", { onclick: openPrevious }, "‹ Previous"),
    el("button", { onclick: openNext }, "Next ›"),
    el("h2", {}, `${withTownName(row.evaluation.task, row.town)}, episode ${row.episode}`),
    el("span.muted", {}, `${formatNumber(index + 1)} of ${formatNumber(rows.length)}`),
  ]);
  if (!row.place) {
    setChildren(root, titleBar, recordedVideo(runIndex, row));
    return null;
  }

  const options = comparisonOptions(runIndex, row);
  const versus = options.some(([value]) => value === route.versus) ? route.versus : "";
  if (options.length > 1) {
    const compareWith = (value) => navigate({ ...playerRoute(selection, row), versus: value });
    titleBar.append(el("span.align-right", {}, dropdown("Compare with", options, versus, compareWith)));
  }
  if (!isAvailable(["episode", runIndex, row.evaluation.name, row.episode])) {
    setChildren(root, titleBar, placeholder(NEEDS_SERVER));
    return null;
  }

  function skipComparison(error) {
    titleBar.append(el("span.muted", {}, `No comparison: ${error.message}`));
    return null;
  }
  setChildren(root, titleBar, placeholder("Loading…"));
  const clips = await Promise.all([
    loadClip("episode", runIndex, row),
    loadComparisonClip(versus, runIndex, row).catch(skipComparison),
  ]);
  signal.throwIfAborted();
  playClips(root, titleBar, clips.filter(Boolean), { n: openNext, p: openPrevious }, signal);
  return null;
}

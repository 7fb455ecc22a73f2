// One screen of the player: an episode's video, or a sketch of it until there is one.
//
// A clip is what a screen plays: { apiPath, trace, town, title, fileName }, and `videoUrl` if a video is stored.

const ROUTE_COLOUR = "#2dd4bf33";
const TRAIL_WIDTH = 0.2; // m
const VIDEO_TYPE = 'video/mp4; codecs="avc1.64001f"'; // H.264

function lastFrameOf(trace) {
  return trace.series.x.length - 1;
}

/** `path` is relative to the run, as report.html is. */
function storedVideoUrl(run, path) {
  const url = encodePath(path.split("/"));
  return embeddedData ? url : `videos/${encodeURIComponent(run.id)}/${url}`;
}

/** Why a video did not load. A browser gives the same error for a missing file as for a codec that it lacks. */
function videoErrorMessage(video) {
  if (!video.canPlayType(VIDEO_TYPE)) return "This browser cannot play H.264 video.";
  if (!embeddedData) return "The video did not load. It is damaged, or the review server has stopped.";
  const path = decodeURIComponent(video.getAttribute("src"));
  return `The file ${path} is missing or damaged. Videos are not inside report.html: copy them along with it.`;
}

/** Calls `onError` if the video does not load. */
function probeVideo(url, onError) {
  function release({ target }) {
    target.removeAttribute("src");
    target.load();
  }
  el("video", { src: url, preload: "metadata", onerror: onError, onloadedmetadata: release });
}

/** An episode without a trace has at most a stored video. */
function plainVideo(run, row) {
  if (!row.video) {
    return placeholder(row.place ? NEEDS_SERVER : "This environment's episodes have a video only if one was recorded.");
  }
  const onerror = ({ target }) => target.replaceWith(placeholder(videoErrorMessage(target)));
  return el("video.plain", { src: storedVideoUrl(run, row.video), controls: true, onerror });
}

/** A page that was opened from disk may not download files, and the browser would leave it to show the video. */
function saveLink(fileName) {
  const isFromDisk = location.protocol === "file:";
  if (isFromDisk) return el("a.muted", { hidden: true, target: "_blank" }, "Open video in a new tab");
  return el("a.muted", { hidden: true, download: fileName }, "Save video");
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
  drawTown(context, trace.surroundings ?? town, lightStatesAt(trace, frame));
  strokePolylines(context, [trace.route], ROUTE_COLOUR, 2 * trace.bound);
  strokePolylines(context, [trail], COLOURS.orange, TRAIL_WIDTH);
  drawRoadUsers(context, [ego, ...trace.others[frame]]);
}

/** Plays a clip. A sketch on a canvas starts at once, and the video takes its place when there is one. */
class VideoCard {
  /** `colour` marks the clip in a comparison, and is null otherwise. */
  constructor(clip, colour, playhead) {
    const { trace } = clip;
    this.clip = clip;
    this.playhead = playhead;
    this.lastFrame = lastFrameOf(trace);
    this.drawnFrame = null;
    this.canvas = el("canvas");
    this.video = el("video", { playsinline: true, hidden: true });
    const message = embeddedData ? "A sketch. `carla-rl review` makes the video." : "Making the video…";
    this.message = el("div.tooltip", {}, message);
    this.saveLink = saveLink(clip.fileName);

    const outcome = outcomeOf(trace);
    const title = [colour && colourDot(colour), clip.title, trace.car && `, car ${trace.car}`];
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
    setChildren(this.message, videoErrorMessage(this.video));
  }
}

// One clock that videos, sketches and charts all follow, so that two episodes stay in sync; and its controls.

const PLAYBACK_RATES = [0.25, 0.5, 1, 2, 4, 8];
const SECONDS_BEFORE_FAILURE = 2;
const FRAMES_PER_LONG_STEP = 10;

// A playing video that drifts from the playhead runs faster or slower, and beyond this limit it seeks.
const MAX_DRIFT_SECONDS = 0.3;
const CATCH_UP_FACTOR = 1.2;
const FALL_BACK_FACTOR = 0.8;

/** A frame is one time step of an episode, and one frame of its video. */
class Playhead {
  /** It runs until `signal` aborts. */
  constructor(lastFrame, frameSeconds, signal) {
    this.lastFrame = lastFrame;
    this.frameSeconds = frameSeconds;
    this.signal = signal;
    this.position = 0; // in frames, with a fraction
    this.rate = 1;
    this.playing = false;
    this.listeners = [];
    this.previousTickTime = performance.now();
    requestAnimationFrame((time) => this.tick(time));
  }

  get frame() {
    return Math.floor(this.position);
  }

  tick(time) {
    if (this.signal.aborted) return;
    if (this.playing) {
      const elapsedSeconds = Math.max(time - this.previousTickTime, 0) / 1000;
      const elapsedFrames = (elapsedSeconds / this.frameSeconds) * this.rate;
      this.position = Math.min(this.position + elapsedFrames, this.lastFrame);
      this.playing = this.position < this.lastFrame;
      this.notify();
    }
    this.previousTickTime = time;
    requestAnimationFrame((nextTime) => this.tick(nextTime));
  }

  /** Calls `listener` now, and after every change. */
  subscribe(listener) {
    this.listeners.push(listener);
    listener();
  }

  notify() {
    for (const listener of this.listeners) listener();
  }

  seek(frame, { playing = this.playing } = {}) {
    this.position = clamp(Math.round(frame), 0, this.lastFrame);
    this.playing = playing;
    this.notify();
  }

  /** Plays or pauses. At the end, it plays from the start. */
  toggle() {
    const hasEnded = !this.playing && this.frame === this.lastFrame;
    this.seek(hasEnded ? 0 : this.frame, { playing: !this.playing });
  }

  /** Takes the next faster rate for 1, and the next slower for -1. */
  changeRate(direction) {
    this.rate = PLAYBACK_RATES[PLAYBACK_RATES.indexOf(this.rate) + direction] ?? this.rate;
    this.notify();
  }

  /** Keeps a <video> at the playhead. One whose episode ends sooner holds its own last frame. */
  attachVideo(video, lastVideoFrame) {
    const sync = () => this.syncVideo(video, lastVideoFrame);
    video.onseeked = sync;
    this.signal.addEventListener("abort", () => {
      video.removeAttribute("src");
      video.load();
    });
    this.subscribe(sync);
  }

  syncVideo(video, lastVideoFrame) {
    const shouldPlay = this.playing && this.position < lastVideoFrame;
    const targetTime = (Math.min(this.position, lastVideoFrame) + 0.5) * this.frameSeconds; // the middle of a frame
    const lag = targetTime - video.currentTime;
    const tolerance = shouldPlay ? MAX_DRIFT_SECONDS * Math.max(this.rate, 1) : this.frameSeconds / 4;
    if (!video.seeking && Math.abs(lag) > tolerance) video.currentTime = targetTime;

    let correction = 1;
    if (lag > this.frameSeconds / 2) correction = CATCH_UP_FACTOR;
    if (lag < -this.frameSeconds / 2) correction = FALL_BACK_FACTOR;
    video.playbackRate = this.rate * correction;

    if (shouldPlay && video.paused) video.play().catch(() => {}); // it rejects if a pause comes first
    else if (!shouldPlay && !video.paused) video.pause();
  }
}

/** What each key does. An action is told whether Shift is held. A fault may come before the end. */
function playbackActions(playhead, endFrame, faultFrame) {
  function step(direction, shift) {
    const frames = shift ? FRAMES_PER_LONG_STEP : 1;
    playhead.seek(playhead.frame + direction * frames, { playing: false });
  }
  const leadInFrame = (faultFrame ?? endFrame) - SECONDS_BEFORE_FAILURE / playhead.frameSeconds;
  return {
    " ": () => playhead.toggle(),
    ArrowLeft: (shift) => step(-1, shift),
    ArrowRight: (shift) => step(1, shift),
    "[": () => playhead.changeRate(-1),
    "]": () => playhead.changeRate(1),
    Home: () => playhead.seek(0),
    End: () => playhead.seek(endFrame, { playing: false }),
    f: () => playhead.seek(leadInFrame, { playing: true }),
  };
}

function bindKeys(actions, signal) {
  function onKeyDown(event) {
    // Ctrl with Alt is AltGr, which some keyboards need for [ and ].
    const isBrowserShortcut = event.metaKey || event.ctrlKey !== event.altKey;
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    if (!actions[key] || isBrowserShortcut || event.target.tagName === "SELECT") return;
    event.preventDefault();
    if (event.key === " ") event.target.blur?.(); // or a focused button would be pressed too
    actions[key](event.shiftKey);
  }
  addEventListener("keydown", onKeyDown, { signal });
}

function setTextIfChanged(element, text) {
  if (element.textContent !== text) setChildren(element, text);
}

/** The buttons and the slider. `actions` are those of `playbackActions`, and `marks` go under the slider. */
function playbackControls(playhead, actions, hasFailure, marks) {
  function button(key, title, text) {
    return el("button", { title, "aria-label": title, onclick: () => actions[key]() }, text);
  }
  const formatTime = (frame) => (frame * playhead.frameSeconds).toFixed(1);
  const playButton = button(" ", "Play or pause");
  playButton.style.width = "64px";
  const timeLabel = el("span.time");
  const rateLabel = el("span.rate");
  const slider = el("input", { type: "range", max: playhead.lastFrame, "aria-label": "Time" });
  slider.oninput = () => playhead.seek(Number(slider.value));

  playhead.subscribe(() => {
    setTextIfChanged(playButton, playhead.playing ? "Pause" : "Play");
    setTextIfChanged(timeLabel, `${formatTime(playhead.frame)} / ${formatTime(playhead.lastFrame)} s`);
    setTextIfChanged(rateLabel, `${playhead.rate}×`);
    slider.value = playhead.frame;
  });
  return el("div.card.bar.playback", {}, [
    playButton,
    button("ArrowLeft", "One frame back", "‹"),
    button("ArrowRight", "One frame on", "›"),
    el("div.timeline", {}, slider, marks),
    timeLabel,
    button("[", "Slower", "−"),
    rateLabel,
    button("]", "Faster", "+"),
    button("f", "Jump to the ending", hasFailure ? "To the failure" : "To the end"),
  ]);
}

// The page's data, from the server or embedded in report.html.
//
// An API path is an array of segments, such as ["gallery", apiKey(run), evaluationName].
// A row is an episode's summary, and a trace is its time series. A row's `place` is the key of its town.

/** In report.html, the API's responses by path. It is null when there is a server. */
const embeddedData = JSON.parse(document.getElementById("data")?.textContent ?? "null");
const NEEDS_SERVER = "This report leaves that out. For every episode, run: carla-rl review FOLDER";
const SERVER_UNREACHABLE = "The review server does not answer. Start `carla-rl review` again.";

const COLOURS = {
  teal: "#2dd4bf",
  orange: "#fb923c",
  blue: "#60a5fa",
  pink: "#f472b6",
  yellow: "#facc15",
  purple: "#c098fc",
  lime: "#a3e635",
  salmon: "#f87171",
  green: "#4ade80",
  red: "#f43f3f",
  grey: "#93a0b4",
};
const PALETTE = ["teal", "orange", "blue", "pink", "yellow", "purple", "lime", "salmon"].map((name) => COLOURS[name]);
const GOLDEN_ANGLE = 137.508; // degrees
const EXTRA_LIGHTNESSES = [58, 42, 86]; // percent
const OUTCOME_COLOURS = {
  success: COLOURS.green,
  collision: COLOURS.red,
  off_route: COLOURS.orange,
  red_light: COLOURS.pink,
  stop_sign: COLOURS.teal,
  right_of_way: COLOURS.blue,
  blocked: COLOURS.yellow,
  too_slow: COLOURS.purple,
  too_fast: COLOURS.lime,
  speeding: COLOURS.salmon,
  not_yielding: COLOURS.blue,
  scenario_time_out: "#fde68a",
  time_limit: COLOURS.grey,
};

/** The latest response of /api/runs, with the names that `nameRuns` adds. */
let runs = [];

/** A hex colour of its own for each index. Those beyond the palette are darker or paler, and spread their hues. */
function paletteColour(index) {
  if (index < PALETTE.length) return PALETTE[index];
  const extra = index - PALETTE.length;
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  const lightness = EXTRA_LIGHTNESSES[extra % EXTRA_LIGHTNESSES.length];
  context.fillStyle = `hsl(${250 + extra * GOLDEN_ANGLE}, 70%, ${lightness}%)`;
  return context.fillStyle; // it reads back as hex
}

function outcomeColour(outcome) {
  return OUTCOME_COLOURS[outcome] ?? COLOURS.blue;
}

/**
 * Of a row or a trace. An episode that ran its course without succeeding was too slow, or else too fast.
 * But one with scenarios may have driven on after its fault.
 */
function outcomeOf(episode) {
  if (episode.success) return "success";
  if (episode.route_id != null) return episode.failure_reason;
  if (episode.failure_reason === "too_fast") return "too_fast";
  if (episode.ending === "red_light" && episode.stop_sign) return "stop_sign";
  if (episode.ending === "halted") return "another_car_failed";
  return ["goal", "time_limit"].includes(episode.ending) ? "too_slow" : episode.ending;
}

/** What stands for a run in an API path. A report has only one. */
function apiKey(run) {
  return embeddedData ? 0 : run.id;
}

/** The API path of a row's trace. `kind` is "episode" for the stored one, or "expert" for the expert's drive. */
function tracePath(kind, run, row) {
  return [kind, apiKey(run), row.evaluation.name, row.episode];
}

/** Whether a row can be played with its charts. A report holds only some, and other environments have none. */
function hasTrace(run, row) {
  return Boolean(row.place) && isAvailable(tracePath("episode", run, row));
}

function encodePath(path) {
  return path.map(encodeURIComponent).join("/");
}

function isAvailable(path) {
  return !embeddedData || path.join("/") in embeddedData;
}

async function fetchJson(path, options) {
  if (embeddedData) {
    if (!isAvailable(path)) throw new Error(NEEDS_SERVER);
    return embeddedData[path.join("/")];
  }
  const response = await fetch(`api/${encodePath(path)}`, options).catch(() => {
    throw new Error(SERVER_UNREACHABLE);
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const responseCache = new Map();

/** Fetches a path once for each `version`. Failures are not cached. */
function fetchCached(path, version = "") {
  const key = `${path.join("/")}/${version}`;
  if (!responseCache.has(key)) {
    const response = fetchJson(path);
    responseCache.set(key, response);
    response.catch(() => responseCache.delete(key));
  }
  return responseCache.get(key);
}

/** The version in which each town was last asked for, by its API path. */
const townVersions = new Map();

/** A large town is partial: it has details only where the run's episodes drove, so new episodes outdate it. */
async function fetchTown(run, townKey) {
  const path = ["town", apiKey(run), townKey];
  const key = path.join("/");
  const version = run.evaluations.map((evaluation) => evaluation.stamp).join();
  if (!townVersions.has(key)) townVersions.set(key, version);
  const town = await fetchCached(path, townVersions.get(key));
  if (!town.is_partial) return town;
  townVersions.set(key, version);
  return fetchCached(path, version);
}

/** The rows of some evaluations of a run. Each gains an `evaluation` field. */
async function fetchRows(run, evaluations) {
  const requests = evaluations.map(async (evaluation) => {
    const rows = await fetchCached(["gallery", apiKey(run), evaluation.name], evaluation.stamp);
    return rows.map((row) => ({ ...row, evaluation }));
  });
  const rowsByEvaluation = await Promise.all(requests);
  return rowsByEvaluation.flat();
}

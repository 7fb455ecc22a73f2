// The page's data, from the server or embedded in report.html, and its route.
//
// An API path is an array of segments, such as ["gallery", runIndex, evaluationName].
// A row is an episode's summary, and a trace is its time series. A row's `place` is the key of its town.

/** In report.html, the API's responses by path. It is null when there is a server. */
const embeddedData = JSON.parse(document.getElementById("data")?.textContent ?? "null");
const NEEDS_SERVER = "This report leaves that out. For every episode, run: carla-rl review FOLDER";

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
const OUTCOME_COLOURS = {
  success: COLOURS.green,
  collision: COLOURS.red,
  off_route: COLOURS.orange,
  red_light: COLOURS.pink,
  blocked: COLOURS.yellow,
  too_slow: COLOURS.purple,
};

/** The latest response of /api/runs. */
let runs = [];

function paletteColour(index) {
  return PALETTE[index % PALETTE.length];
}

function outcomeColour(outcome) {
  return OUTCOME_COLOURS[outcome] ?? COLOURS.blue;
}

/** Of a row or a trace. An episode that ran its course without succeeding was too slow. */
function outcomeOf(episode) {
  if (episode.success) return "success";
  return ["goal", "time_limit"].includes(episode.ending) ? "too_slow" : episode.ending;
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
  const response = await fetch(`api/${encodePath(path)}`, options);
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

function fetchTown(runIndex, townKey) {
  return fetchCached(["town", runIndex, townKey]);
}

/** The rows of some evaluations of a run. Each gains an `evaluation` field. */
async function fetchRows(runIndex, evaluations) {
  const requests = evaluations.map(async (evaluation) => {
    const rows = await fetchCached(["gallery", runIndex, evaluation.name], evaluation.stamp);
    return rows.map((row) => ({ ...row, evaluation }));
  });
  const rowsByEvaluation = await Promise.all(requests);
  return rowsByEvaluation.flat();
}

/** Says which run a label belongs to, if there are several. */
function withRunName(run, label) {
  return runs.length > 1 ? `${run.name}: ${label}` : label;
}

function withTownName(task, town) {
  return town ? `${task} in ${town}` : task;
}

/** Such as "Step 10,000 (best), 85%". An evaluation without a step is a test, made by `evaluate`. */
function evaluationLabel(run, evaluation) {
  const { step, caption, task, town, success_rate: successRate } = evaluation;
  let label = step == null ? `Test: ${caption}, ${withTownName(task, town)}` : `Step ${formatNumber(step)}`;
  if (step != null && step === run.record.best?.step) label += " (best)";
  if (successRate != null) label += `, ${formatPercent(successRate)}`;
  return label;
}

/** The page's state is the URL's fragment, #view?name=value, so that links and the back button work. */
function currentRoute() {
  const [view, query] = location.hash.slice(1).split("?");
  const parameters = Object.fromEntries(new URLSearchParams(query));
  return { ...parameters, view: view || "overview" };
}

/** The link to the current route with these changes. A null or "" removes a parameter. */
function linkTo(changes) {
  const { view, ...parameters } = { ...currentRoute(), ...changes };
  const entries = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return `#${view}?${new URLSearchParams(entries)}`;
}

function navigate(changes) {
  location.hash = linkTo(changes);
}

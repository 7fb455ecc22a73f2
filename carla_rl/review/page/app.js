// The entry point: tabs, notices, and polling for runs that are still training.

/**
 * render(root, route, signal) fills `root`, and `signal` aborts when the user leaves the view.
 * It may return a function, which is called whenever `runs` has changed. A view has a tab unless isOffered() is false.
 */
const VIEWS = {
  overview: { title: "Overview", render: renderOverview },
  episodes: { title: "Episodes", render: renderGallery },
  scenarios: { title: "Scenarios", render: renderScenarios, isOffered: () => runs.some(hasScenarios) },
  map: { title: "Failure map", render: renderFailureMap },
  player: { title: "Player", render: renderPlayer },
};
const POLL_MILLISECONDS = 2000;
const MAX_RUN_NOTICES = 8;

let viewAbortController = new AbortController();
let updateView = null;
let runsJson = null;

/** Shows the runs' problems, after the error if one is given. */
function showNotices(error) {
  const runNotices = runs.flatMap((run) => {
    const problems = [...run.problems, run.record.message].filter(Boolean);
    return problems.map((problem) => `${run.short_path}: ${problem}`);
  });
  const notices = [...routeNotices, ...runNotices.slice(0, MAX_RUN_NOTICES)];
  if (runNotices.length > MAX_RUN_NOTICES) notices.push(`And ${runNotices.length - MAX_RUN_NOTICES} more.`);
  if (error) notices.unshift(error.message);
  setChildren(document.getElementById("notices"), notices.map((text) => el("p", {}, text)));
}

function currentView(route) {
  return Object.hasOwn(VIEWS, route.view) ? route.view : "overview";
}

function showTabs(shown) {
  const hasTab = ([view, { isOffered }]) => view === shown || !isOffered || isOffered();
  const offered = Object.entries(VIEWS).filter(hasTab);
  const tabs = offered.map(([view, { title }]) => {
    const attributes = { href: linkTo({ view }), "aria-current": view === shown ? "page" : null };
    return el("a", attributes, title);
  });
  setChildren(document.getElementById("tabs"), tabs);
}

function showHeading() {
  const title = runs.length > 1 ? `${runs.length} runs` : givenName(runs[0]) || runs[0].name;
  document.title = `${title} · carla_rl`;
  const status = runs.length === 1 && statusBadge(runs[0].record);
  setChildren(document.getElementById("heading"), el("span", {}, title), status);
}

/** Replaces the view by the one that the route names. */
async function renderRoute() {
  viewAbortController.abort();
  viewAbortController = new AbortController();
  updateView = null;
  routeNotices.clear();
  showNotices();

  const { signal } = viewAbortController;
  const route = currentRoute();
  const view = currentView(route);
  const root = document.getElementById("view");
  for (const plot of root.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
  showTabs(view);
  try {
    const update = await VIEWS[view].render(root, route, signal);
    if (!signal.aborted) updateView = update;
  } catch (error) {
    if (signal.aborted) return;
    const isNotFound = error instanceof NotFoundError;
    const wayOut = isNotFound && el("a", { href: linkTo(error.fallback) }, "Show what is here");
    setChildren(root, placeholder([error.message, wayOut]));
    if (isNotFound) updateView = renderRoute; // it may yet appear
  }
}

/** What the view shows may have gone. */
function refreshView() {
  try {
    updateView?.();
  } catch (error) {
    if (!(error instanceof NotFoundError)) throw error;
    renderRoute();
  }
}

async function refreshRuns(isFirstLoad) {
  const latest = await fetchJson(["runs"]);
  const latestJson = JSON.stringify(latest);
  const changed = latestJson !== runsJson;
  if (changed) {
    nameRuns(latest);
    runs = latest;
    runsJson = latestJson;
  }
  showNotices();
  if (!changed) return;
  showHeading();
  if (isFirstLoad) renderRoute();
  else refreshView();
  if (!isFirstLoad) showTabs(currentView(currentRoute())); // a first evaluation may have brought another
}

/** A hidden tab does not poll once it has loaded. */
async function poll(isFirstLoad) {
  if (isFirstLoad || !document.hidden) {
    try {
      await refreshRuns(isFirstLoad);
      isFirstLoad = false;
    } catch (error) {
      showNotices(error);
    }
  }
  if (!embeddedData) setTimeout(poll, POLL_MILLISECONDS, isFirstLoad);
}

addEventListener("hashchange", () => {
  if (runs.length > 0) renderRoute();
});
poll(true);

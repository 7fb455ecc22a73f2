// The route: the page's state, kept in the URL's fragment as #view?name=value, so that links and Back work.
//
// It names a run by its id, which does not depend on the other runs. Nothing else is shown in place of what it names.

/** The parameters of a route that mean nothing in another run or evaluation. */
const CLEAR_EPISODE = { episode: null, of: null, versus: null, town: null };

const LINK_BY_POSITION = "This link gives a run's position in the list, so it may once have meant another run.";

/** The route names something that is not there. `fallback` holds the changes that lead to something that is. */
class NotFoundError extends Error {
  constructor(message, fallback) {
    super(message);
    this.fallback = { ...CLEAR_EPISODE, ...fallback };
  }
}

/** What the user must know about how the current route was read. */
const routeNotices = new Set();

function addRouteNotice(text) {
  routeNotices.add(text);
  showNotices();
}

function currentRoute() {
  const [view, ...query] = location.hash.slice(1).split("?");
  const parameters = Object.fromEntries(new URLSearchParams(query.join("?")));
  return { ...parameters, view: view || "overview" };
}

/** A parameter that is null or "" is left out. */
function linkOf({ view, ...parameters }) {
  const entries = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  const query = new URLSearchParams(entries);
  query.sort();
  return `#${view}?${query}`;
}

/** The link to the current route with these changes. */
function linkTo(changes) {
  return linkOf({ ...currentRoute(), ...changes });
}

function navigate(changes) {
  location.hash = linkTo(changes);
}

/** Writes into the route and the address what they left open, with no new entry in the browser's history. */
function completeRoute(route, changes) {
  const isCurrent = linkOf(route) === linkOf(currentRoute());
  Object.assign(route, changes);
  if (!isCurrent) return;
  history.replaceState(null, "", linkOf(route));
  showTabs(route.view);
}

/** The run that a route's `key` names, or undefined. The links of release 0.1.0 give a position instead of an id. */
function findRun(key) {
  if (!/^\d+$/.test(key)) return runs.find(({ id }) => id === key);
  const run = runs[Number(key)];
  if (run && !embeddedData) addRouteNotice(LINK_BY_POSITION);
  return run;
}

function missingRunMessage(key) {
  if (embeddedData) return `The run "${key}" is not the one in this report.`;
  return `The run "${key}" is not here. Its folder has moved, or was not given to \`carla-rl review\`.`;
}

// The player: one episode, or the same one under two policies, beside its charts.
//
// The route's `episode` and `of` name the episode. Its `versus` is "expert" or "RUN_ID/EVALUATION_NAME".

const EXPERT = "expert";
const KEY_HINTS = [
  ["Space", "play"],
  ["← →", "a frame, or ten with Shift"],
  ["[ ]", "speed"],
  ["F", "failure"],
  ["P N", "previous, next"],
];

/** Whether another evaluation drove the row's episode too: the same task, starts, seed and town. */
function hasSameEpisode(other, row) {
  const { evaluation, episode } = row;
  const townKeys = Object.keys(other.towns); // episodes take the towns in turn, but a file's routes keep their order
  const hasTown = row.route_id == null ? townKeys[episode % townKeys.length] === row.place : row.place in other.towns;
  return (
    other.task === evaluation.task &&
    other.starts === evaluation.starts &&
    other.first_seed === evaluation.first_seed &&
    episode < other.episodes &&
    hasTown
  );
}

/** What the row can be compared with, as options of a dropdown. */
function comparisonOptions(run, row) {
  const options = [["", "nothing"]];
  if (isAvailable(tracePath(EXPERT, run, row))) options.push([EXPERT, "The expert"]);
  for (const otherRun of runs) {
    for (const other of otherRun.evaluations) {
      const isItself = otherRun.id === run.id && other.name === row.evaluation.name;
      if (isItself || !hasSameEpisode(other, row) || !hasTrace(otherRun, { ...row, evaluation: other })) continue;
      options.push([`${otherRun.id}/${other.name}`, withRunName(otherRun, evaluationLabel(otherRun, other))]);
    }
  }
  return options;
}

function clipTitle(kind, run, { step, caption, title }) {
  if (kind === EXPERT) return "Scripted expert, on the built-in simulator";
  return withRunName(run, step == null ? title : caption);
}

/** `kind` is as for `tracePath`. With a `car`, the clip follows that one instead of the episode's own. */
async function loadClip(kind, run, row, car = null) {
  const apiPath = tracePath(kind, run, row);
  if (car) apiPath.push(car);
  const [trace, town] = await Promise.all([fetchJson(apiPath), fetchTown(run, row.place)]);
  const hasVideo = kind !== EXPERT && !car && row.video;
  return {
    apiPath,
    trace,
    town,
    title: clipTitle(kind, run, row.evaluation),
    fileName: videoFileName(run, row.evaluation, apiPath, trace),
    videoUrl: hasVideo ? storedVideoUrl(run, row.video) : null,
  };
}

/** The run and the evaluation that the route's `versus` names. It completes the route. */
function findComparison(route, row) {
  const [key, name] = route.versus.split("/");
  const run = findRun(key);
  if (!run) throw new Error(missingRunMessage(key));
  const evaluation = run.evaluations.find((candidate) => candidate.name === name);
  if (!evaluation) throw new Error(`${run.label} has no evaluation "${name}".`);
  if (!hasSameEpisode(evaluation, row)) throw new Error(`${withRunName(run, evaluation.title)} lacks this episode.`);
  completeRoute(route, { versus: `${run.id}/${name}` });
  return { run, evaluation };
}

/** The clip that the route's `versus` names, or null. Of several learning cars, it follows the given one. */
async function loadComparisonClip(route, run, row, car) {
  if (!route.versus) return null;
  if (route.versus === EXPERT) return loadClip(EXPERT, run, row);
  const other = findComparison(route, row);
  const otherRows = await fetchRows(other.run, [other.evaluation]);
  const otherRow = otherRows.find(({ episode }) => episode === row.episode);
  if (["route", "route_id", "repetition"].some((key) => otherRow[key] !== row[key])) {
    throw new Error(`Episode ${row.episode} of ${withRunName(other.run, other.evaluation.title)} is another drive.`);
  }
  const clip = await loadClip("episode", other.run, otherRow);
  if (clip.trace.car === car) return clip;
  try {
    return await loadClip("episode", other.run, otherRow, car);
  } catch (error) {
    return { ...clip, notice: `The two sides follow different cars. ${error.message}` };
  }
}

/** Plays one clip, or two side by side. */
function playClips(root, titleBar, clips, signal) {
  const traces = clips.map((clip) => clip.trace);
  const isComparison = clips.length > 1;
  const playhead = new Playhead(Math.max(...traces.map(lastFrameOf)), traces[0].step_seconds, signal);
  const failure = traces.find((trace) => !trace.success);
  const faultFrame = failure && firstFaultOf(failure);
  const actions = playbackActions(playhead, lastFrameOf(failure ?? traces[0]), faultFrame);
  bindKeys(actions, signal);

  const videoCards = clips.map((clip, i) => new VideoCard(clip, isComparison ? COMPARISON_COLOURS[i] : null, playhead));
  const traceCards = traceCharts(traces).map((chart) => new TraceCard(chart, playhead));
  const keyHints = KEY_HINTS.map(([key, meaning]) => el("span", {}, el("kbd", {}, key), ` ${meaning}`));
  const videoColumn = el("div.video-column", {}, [
    el("div.videos", {}, videoCards.map(({ element }) => element)),
    playbackControls(playhead, actions, Boolean(failure), timelineMarks(traces, playhead)),
    eventList(traces, playhead),
    el("div.bar.muted", {}, keyHints),
  ]);
  const traceColumn = el("div.traces", {}, traceCards.map(({ element }) => element));
  setChildren(root, titleBar, el(isComparison ? "div.player.comparison" : "div.player", {}, videoColumn, traceColumn));
  for (const playerCard of [...videoCards, ...traceCards]) playerCard.start();
  playhead.toggle();
}

/** The row that the route names; by default the first. */
function selectRow({ run, evaluationName, allRows, rows }, route) {
  if (route.episode == null) return rows[0];
  const name = route.of ?? evaluationName;
  const isInEvaluation = (row) => name === ALL_EVALUATIONS || row.evaluation.name === name;
  const row = allRows.find((candidate) => String(candidate.episode) === route.episode && isInEvaluation(candidate));
  if (row) return row;
  const title = run.evaluations.find((evaluation) => evaluation.name === name)?.title ?? name ?? run.label;
  throw new NotFoundError(`There is no episode ${route.episode} in ${withRunName(run, title)}.`);
}

function playerTitleBar({ run }, rows, row, actions) {
  const { task, title } = row.evaluation;
  const position = `${formatNumber(rows.indexOf(row) + 1)} of ${formatNumber(rows.length)}`;
  return el("div.bar", {}, [
    el("button", { onclick: actions.p }, "‹ Previous"),
    el("button", { onclick: actions.n }, "Next ›"),
    el("h2", {}, `${withTownName(task, row.town)}, episode ${row.episode}`),
    row.route_id != null && el("span.muted", {}, describeRoute(row)),
    el("span.muted", {}, position),
    !hasTrace(run, row) && el("span.muted", {}, withRunName(run, title)), // or else its screen says so
  ]);
}

function comparisonDropdown(route, run, row, isShown) {
  const options = comparisonOptions(run, row);
  const isListed = isShown && options.some(([value]) => value === route.versus);
  if (route.versus && !isListed) options.push([route.versus, isShown ? "itself" : "(not available)"]);
  if (options.length === 1) return "";
  const compareWith = (versus) => navigate({ versus });
  return el("span.align-right", {}, dropdown("Compare with", options, route.versus ?? "", compareWith));
}

async function renderPlayer(root, route, signal) {
  const selection = await selectEpisodes(route, signal);
  const { run } = selection;
  const row = selectRow(selection, route);
  if (!row) {
    setChildren(root, selection.controls, placeholder(NO_EPISODES));
    return watchEvaluations(route);
  }
  const passesFilter = selection.rows.includes(row);
  const rows = passesFilter ? selection.rows : selection.allRows;
  completeRoute(route, { ...playerRoute(selection, row), ending: passesFilter ? route.ending : null });

  function openNeighbour(offset) {
    const neighbour = rows[rows.indexOf(row) + offset];
    if (neighbour) navigate(playerRoute(selection, neighbour));
  }
  const actions = { p: () => openNeighbour(-1), n: () => openNeighbour(1) };
  const titleBar = playerTitleBar(selection, rows, row, actions);
  bindKeys(actions, signal);
  if (!hasTrace(run, row)) {
    setChildren(root, titleBar, plainVideo(run, row));
    return null;
  }

  setChildren(root, titleBar, placeholder("Loading…"));
  const clip = await loadClip("episode", run, row);
  signal.throwIfAborted();
  const comparison = await loadComparisonClip(route, run, row, clip.trace.car).catch((error) => {
    if (!signal.aborted) addRouteNotice(`No comparison. ${error.message}`);
  });
  signal.throwIfAborted();
  if (comparison?.notice) addRouteNotice(comparison.notice);
  titleBar.append(comparisonDropdown(route, run, row, Boolean(comparison)));
  playClips(root, titleBar, [clip, comparison].filter(Boolean), signal);
  return null;
}

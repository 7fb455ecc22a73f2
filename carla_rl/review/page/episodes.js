// Selecting episodes by the route, which the map and the player do too, and the gallery of thumbnails.
//
// The route's `run` and `evaluation` select the episodes, `ending` and `scenario` filter them, and `order` sorts them.

const GALLERY_PAGE_SIZE = 48;
const ALL_EVALUATIONS = "all";
const NO_EPISODES = "No episodes yet. They appear after the first evaluation.";
const NOT_IN_REPORT = "not in this report";

const SORT_ORDERS = {
  worst: (a, b) => (a.success ?? 0) - (b.success ?? 0) || a.return - b.return,
  best: (a, b) => SORT_ORDERS.worst(b, a),
  number: (a, b) => a.episode - b.episode,
};

function selectRun(route) {
  if (route.run == null) return runs.find(({ evaluations }) => evaluations.length > 0) ?? runs[0];
  const run = findRun(route.run);
  if (!run) throw new NotFoundError(missingRunMessage(route.run), { run: null, evaluation: null });
  return run;
}

/** The run and the evaluations that the route asks for; by default its best, its latest result or its last. */
function selectEvaluations(route) {
  const run = selectRun(route);
  const available = run.evaluations.filter(({ name }) => isAvailable(["gallery", apiKey(run), name]));
  if (route.evaluation === ALL_EVALUATIONS) {
    return { run, available, selected: available, evaluationName: ALL_EVALUATIONS };
  }
  const requested = run.evaluations.find(({ name }) => name === route.evaluation);
  if (route.evaluation != null && !available.includes(requested)) {
    const message = requested ? NEEDS_SERVER : `${run.label} has no evaluation "${route.evaluation}".`;
    throw new NotFoundError(message, { evaluation: null });
  }
  const best = available.find(({ step, name }) => step === run.record.best?.step || name === run.result?.name);
  const evaluation = requested ?? best ?? available.at(-1);
  return { run, available, selected: evaluation ? [evaluation] : [], evaluationName: evaluation?.name };
}

function runDropdown(selectedRun) {
  const options = runs.map(({ id, label }) => [id, label]);
  return dropdown("Run", options, selectedRun.id, (run) => navigate({ ...CLEAR_EPISODE, run, evaluation: null }));
}

function evaluationDropdown(route) {
  const { run, available, evaluationName } = selectEvaluations(route);
  const options = available.map((evaluation) => [evaluation.name, evaluationLabel(run, evaluation)]);
  options.push([ALL_EVALUATIONS, "All evaluations"]);
  return dropdown("Evaluation", options, evaluationName, (evaluation) => navigate({ ...CLEAR_EPISODE, evaluation }));
}

/** A button for all episodes, and one for each outcome, the commonest first. */
function outcomeFilterButtons(rowsByOutcome, numRows, selectedOutcome) {
  function button(outcome, ...children) {
    const onclick = () => navigate({ ending: outcome });
    return el("button", { "aria-pressed": String(outcome === selectedOutcome), onclick }, children);
  }
  const commonestFirst = [...rowsByOutcome].sort(([, rowsA], [, rowsB]) => rowsB.length - rowsA.length);
  const buttons = [button(null, `all ${formatNumber(numRows)}`)];
  for (const [outcome, rows] of commonestFirst) {
    const text = `${formatName(outcome)} ${formatNumber(rows.length)}`;
    buttons.push(button(outcome, colourDot(outcomeColour(outcome)), text));
  }
  return buttons;
}

/** The rows that the route asks for, in its order, and the controls that change it. It completes the route. */
async function selectEpisodes(route, signal) {
  const { run, available, selected, evaluationName } = selectEvaluations(route);
  if (evaluationName) completeRoute(route, { run: run.id, evaluation: evaluationName });
  const unsortedRows = await fetchRows(run, selected);
  signal.throwIfAborted();
  const order = Object.hasOwn(SORT_ORDERS, route.order) ? route.order : "worst";
  const rowsByScenario = groupByScenario(unsortedRows);
  if (route.scenario && unsortedRows.length > 0 && !rowsByScenario.has(route.scenario)) {
    addRouteNotice(`No episode here has the scenario "${route.scenario}", so all are listed.`);
    completeRoute(route, { scenario: null });
  }
  const allRows = (rowsByScenario.get(route.scenario) ?? unsortedRows).toSorted(SORT_ORDERS[order]);
  const rowsByOutcome = groupBy(allRows, outcomeOf);
  if (route.ending && allRows.length > 0 && !rowsByOutcome.has(route.ending)) {
    addRouteNotice(`No episode here has the ending "${formatName(route.ending)}", so all are listed.`);
    completeRoute(route, { ending: null });
  }
  const rows = rowsByOutcome.get(route.ending) ?? allRows;

  const controls = el("div.bar");
  if (runs.length > 1) controls.append(runDropdown(run));
  if (available.length > 0) {
    controls.append(el("span.evaluations", {}, evaluationDropdown(route)));
    if (rowsByScenario.size > 0) controls.append(scenarioDropdown(rowsByScenario, route.scenario));
    controls.append(...outcomeFilterButtons(rowsByOutcome, allRows.length, route.ending ?? null));
  }
  return { run, evaluationName, allRows, rows, controls };
}

/** The route that plays a row. `of` is the row's own evaluation, when all are selected. */
function playerRoute({ run, evaluationName }, row) {
  const of = evaluationName === ALL_EVALUATIONS ? row.evaluation.name : null;
  return { view: "player", run: run.id, evaluation: evaluationName, of, episode: row.episode };
}

/** A view's update function. It renders the view again if its evaluations have changed, and else lists new ones. */
function watchEvaluations(route) {
  const initial = selectEvaluations(route);
  const renderedJson = JSON.stringify(initial.selected);
  let numListed = initial.available.length;
  return () => {
    const { selected, available } = selectEvaluations(route);
    if (JSON.stringify(selected) !== renderedJson) {
      renderRoute();
    } else if (available.length !== numListed) {
      numListed = available.length;
      for (const holder of document.querySelectorAll(".evaluations")) setChildren(holder, evaluationDropdown(route));
    }
  };
}

/** A success is shown as a whole, and a failure close up. A row's `end` has the road users where it went wrong. */
async function drawThumbnail(canvas, run, row) {
  const town = await fetchTown(run, row.place);
  const camera = row.success
    ? fitCamera(canvas, polylineBounds(row.path), { marginX: 12, marginY: 8 })
    : chaseCamera(canvas, row.end[0], { viewHeight: 26, lookAhead: 1 });
  const context = beginFrame(canvas, camera);
  drawTown(context, town);
  strokePolylines(context, [row.path], outcomeColour(outcomeOf(row)), 2 / camera.scale);
  drawRoadUsers(context, row.end);
}

/** Where an episode is from: its evaluation if several are shown, and else its town. */
function episodeOrigin(selection, row) {
  if (selection.evaluationName !== ALL_EVALUATIONS) return row.town ?? "";
  return row.evaluation.title;
}

function episodeDetails(row) {
  if (row.place) return `${formatNumber(row.metres)} m, ${formatNumber(row.seconds, 1)} s`;
  return row.video ? "video" : null;
}

/** Marks a card if there is nothing to play. Whether a report still has its videos shows only by trying them. */
function markIfUnplayable(element, run, row) {
  function mark(text) {
    element.classList.add("unplayable");
    element.append(el("p.warn", {}, text));
  }
  if (hasTrace(run, row)) return;
  if (!row.video) mark(row.place ? NOT_IN_REPORT : "no video");
  else if (embeddedData) probeVideo(storedVideoUrl(run, row.video), () => mark("its video cannot be opened"));
}

function episodeCard(selection, row, canvas) {
  const span = (...children) => el("span", {}, children);
  const outcome = outcomeOf(row);
  const outcomeLabel = span(colourDot(outcomeColour(outcome)), formatName(outcome));
  const details = episodeDetails(row);
  const element = el("a.card", { href: linkTo(playerRoute(selection, row)) }, [
    canvas,
    el("p", {}, outcomeLabel, span(`return ${formatNumber(row.return, 1)}`)),
    el("p", {}, span(`#${row.episode} ${episodeOrigin(selection, row)}`), details && span(details)),
    row.scenario_type && el("p.scenario", { title: row.scenario_type }, span(row.scenario_type)),
  ]);
  markIfUnplayable(element, selection.run, row);
  return element;
}

function sortDropdown(selectedOrder) {
  const options = [
    ["worst", "worst first"],
    ["best", "best first"],
    ["number", "by number"],
  ];
  return dropdown("Sort", options, selectedOrder, (order) => navigate({ order }));
}

/** How many cards each list has shown, so that Back returns to them all. */
const numCardsShown = new Map();

async function renderGallery(root, route, signal) {
  const selection = await selectEpisodes(route, signal);
  const listKey = linkOf({ ...route, ...CLEAR_EPISODE });
  const { run, rows, controls } = selection;
  const grid = el("div.gallery");
  const moreButton = el("button", { onclick: showNextPage });
  controls.append(el("span.align-right", {}, sortDropdown(route.order)));
  setChildren(root, controls, rows.length > 0 ? [grid, moreButton] : placeholder(NO_EPISODES));

  function showNextPage() {
    const start = grid.children.length;
    for (const row of rows.slice(start, start + GALLERY_PAGE_SIZE)) {
      const canvas = row.place ? el("canvas") : null;
      grid.append(episodeCard(selection, row, canvas));
      if (canvas) drawThumbnail(canvas, run, row).catch(showNotices);
    }
    const numLeft = rows.length - grid.children.length;
    setChildren(moreButton, `Show more (${formatNumber(numLeft)} left)`);
    moreButton.hidden = numLeft === 0;
    numCardsShown.set(listKey, grid.children.length);
  }

  const numWanted = Math.min(numCardsShown.get(listKey) || 1, rows.length);
  while (grid.children.length < numWanted) showNextPage();
  return watchEvaluations(route);
}

// Selecting episodes by the route, which the map and the player do too, and the gallery of thumbnails.
//
// The route's `run` and `evaluation` select the episodes, `ending` filters them, and `order` sorts them.

const GALLERY_PAGE_SIZE = 48;
const ALL_EVALUATIONS = "all";
const NO_EPISODES = "No episodes yet. They appear after the first evaluation.";

/** The parameters of a route that mean nothing in another run or evaluation. */
const CLEAR_EPISODE = { episode: null, of: null, versus: null, town: null };

const SORT_ORDERS = {
  worst: (a, b) => (a.success ?? 0) - (b.success ?? 0) || a.return - b.return,
  best: (a, b) => SORT_ORDERS.worst(b, a),
  number: (a, b) => a.episode - b.episode,
};

/** The run and the evaluations that the route asks for; by default the run's best, or else its last. */
function selectEvaluations(route) {
  const runIndex = runs[Number(route.run)] ? Number(route.run) : 0;
  const run = runs[runIndex];
  const available = run.evaluations.filter(({ name }) => isAvailable(["gallery", runIndex, name]));
  if (route.evaluation === ALL_EVALUATIONS) {
    return { runIndex, available, selected: available, evaluationName: ALL_EVALUATIONS };
  }
  const requested = run.evaluations.find(({ name }) => name === route.evaluation);
  if (requested && !available.includes(requested)) throw new Error(NEEDS_SERVER);
  const best = available.find(({ step }) => step === run.record.best?.step);
  const evaluation = requested ?? best ?? available.at(-1);
  return { runIndex, available, selected: evaluation ? [evaluation] : [], evaluationName: evaluation?.name };
}

function runDropdown(runIndex) {
  const options = runs.map((run, i) => [i, run.name]);
  return dropdown("Run", options, runIndex, (run) => navigate({ ...CLEAR_EPISODE, run, evaluation: null }));
}

function evaluationDropdown(route) {
  const { runIndex, available, evaluationName } = selectEvaluations(route);
  const options = available.map((evaluation) => [evaluation.name, evaluationLabel(runs[runIndex], evaluation)]);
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

/** The rows that the route asks for, in its order, and the controls that change it. */
async function selectEpisodes(route) {
  const { runIndex, available, selected, evaluationName } = selectEvaluations(route);
  const allRows = await fetchRows(runIndex, selected);
  const rowsByOutcome = groupBy(allRows, outcomeOf);
  const outcome = rowsByOutcome.has(route.ending) ? route.ending : null;
  const filteredRows = outcome ? rowsByOutcome.get(outcome) : allRows;
  const rows = filteredRows.toSorted(SORT_ORDERS[route.order] ?? SORT_ORDERS.worst);

  const controls = el("div.bar");
  if (runs.length > 1) controls.append(runDropdown(runIndex));
  if (available.length > 0) {
    controls.append(el("span.evaluations", {}, evaluationDropdown(route)));
    controls.append(...outcomeFilterButtons(rowsByOutcome, allRows.length, outcome));
  }
  return { runIndex, evaluationName, rows, controls };
}

/** The route that plays a row. `of` is the row's own evaluation, which matters when all are selected. */
function playerRoute({ runIndex, evaluationName }, row) {
  return { view: "player", run: runIndex, evaluation: evaluationName, of: row.evaluation.name, episode: row.episode };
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

/** A success is shown as a whole, and a failure close up. A row's `end` has the road users at its last time step. */
async function drawThumbnail(canvas, runIndex, row) {
  const town = await fetchTown(runIndex, row.place);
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
  const { step } = row.evaluation;
  return step == null ? "test" : `step ${formatNumber(step)}`;
}

function episodeDetails(row) {
  if (row.place) return `${formatNumber(row.metres)} m, ${formatNumber(row.seconds, 1)} s`;
  return row.video ? "video" : null;
}

function episodeCard(selection, row, canvas) {
  const span = (...children) => el("span", {}, children);
  const outcome = outcomeOf(row);
  const outcomeLabel = span(colourDot(outcomeColour(outcome)), formatName(outcome));
  const details = episodeDetails(row);
  return el("a.card", { href: linkTo(playerRoute(selection, row)) }, [
    canvas,
    el("p", {}, outcomeLabel, span(`return ${formatNumber(row.return, 1)}`)),
    el("p", {}, span(`#${row.episode} ${episodeOrigin(selection, row)}`), details && span(details)),
  ]);
}

function sortDropdown(selectedOrder) {
  const options = [
    ["worst", "worst first"],
    ["best", "best first"],
    ["number", "by number"],
  ];
  return dropdown("Sort", options, selectedOrder, (order) => navigate({ order }));
}

async function renderGallery(root, route, signal) {
  const update = watchEvaluations(route);
  const selection = await selectEpisodes(route);
  signal.throwIfAborted();
  const { runIndex, rows, controls } = selection;
  const grid = el("div.gallery");
  const moreButton = el("button", { onclick: showNextPage });
  controls.append(el("span.align-right", {}, sortDropdown(route.order)));
  setChildren(root, controls, rows.length > 0 ? [grid, moreButton] : placeholder(NO_EPISODES));

  function showNextPage() {
    const start = grid.children.length;
    for (const row of rows.slice(start, start + GALLERY_PAGE_SIZE)) {
      const canvas = row.place ? el("canvas") : null;
      grid.append(episodeCard(selection, row, canvas));
      if (canvas) drawThumbnail(canvas, runIndex, row).catch(showNotices);
    }
    const numLeft = rows.length - grid.children.length;
    setChildren(moreButton, `Show more (${formatNumber(numLeft)} left)`);
    moreButton.hidden = numLeft === 0;
  }

  showNextPage();
  return update;
}

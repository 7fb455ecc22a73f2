// The results by scenario type, worst first.
//
// A row's `outcomes` has [type, success] for each of its scenarios that counts.

const NO_SCENARIO = "(no scenario)";
const NO_SCENARIOS = "These episodes have no scenarios. Those of the task Drive do.";

function hasScenarios(run) {
  return run.evaluations.some((evaluation) => evaluation.scenarios);
}

/** A route that has no scenario, or got to none of several, stands for itself. */
function outcomesOf(row) {
  if (!row.outcomes) return [];
  return row.outcomes.length > 0 ? row.outcomes : [[NO_SCENARIO, Boolean(row.success)]];
}

/** A Map from each type to the rows that have it, in alphabetical order. */
function groupByScenario(rows) {
  const typesOf = (row) => [...new Set(outcomesOf(row).map(([type]) => type))];
  const pairs = rows.flatMap((row) => typesOf(row).map((type) => ({ type, row })));
  const groups = [...groupBy(pairs, ({ type }) => type)].sort(([a], [b]) => a.localeCompare(b, "en"));
  return new Map(groups.map(([type, own]) => [type, own.map(({ row }) => row)]));
}

function scenarioDropdown(rowsByScenario, selectedType) {
  const options = [["", "all"], ...[...rowsByScenario.keys()].map((type) => [type, type])];
  const select = (scenario) => navigate({ ...CLEAR_EPISODE, scenario, ending: null });
  return dropdown("Scenario", options, selectedType ?? "", select);
}

/** Such as "route 3 of routes.xml, Accident". */
function describeRoute({ route_id: id, route_source: source, scenario_type: type }) {
  return [source ? `route ${id} of ${source}` : `generated route ${id}`, type].filter(Boolean).join(", ");
}

function successMeter(rate) {
  return [el("span.meter", {}, el("span", { style: `width:${100 * rate}%` })), formatPercent(rate)];
}

/** How a type went in these rows. `failed` are the rows in which one of that type failed, the worst first. */
function scenarioResult(type, rows) {
  const ownOutcomes = (row) => outcomesOf(row).filter(([name]) => name === type);
  const successes = rows.flatMap(ownOutcomes).map(([, success]) => Number(success));
  const failed = rows.filter((row) => ownOutcomes(row).some(([, success]) => !success)).sort(SORT_ORDERS.worst);
  return { type, count: successes.length, rate: sum(successes) / successes.length, failed };
}

function scenarioTable(selection, rows) {
  const results = [...groupByScenario(rows)].map(([type, own]) => scenarioResult(type, own));
  results.sort((a, b) => a.rate - b.rate || b.count - a.count);
  const cells = results.map(({ type, count, rate, failed }) => {
    const inGallery = (ending) => linkTo({ ...CLEAR_EPISODE, view: "episodes", scenario: type, ending });
    const reasons = [...groupBy(failed, outcomeOf)].map(([outcome, own]) =>
      el("span", {}, colourDot(outcomeColour(outcome)), `${formatName(outcome)} ${formatNumber(own.length)}`),
    );
    const worst = failed[0] && linkTo({ ...playerRoute(selection, failed[0]), scenario: type, ending: null });
    return [
      el("a", { href: inGallery(null) }, type),
      formatNumber(count),
      successMeter(rate),
      el("span.reasons", {}, reasons),
      worst && el("a", { href: worst }, "Play the worst"),
    ];
  });
  return tableCard("Scenario types, worst first", ["Type", "Episodes", "Success", "Why the routes failed", ""], cells);
}

/** Those that the evaluation's own scores hold. */
function scoreTables({ abilities, skipped }) {
  const abilityCells = Object.entries(abilities ?? {}).map(([name, { episodes, success_rate: rate }]) => [
    formatName(name),
    formatNumber(episodes),
    successMeter(rate),
  ]);
  const skippedCells = skipped.map(({ name, type, route, source, reason }) => [
    `${name} (${type})`,
    `${route} of ${source}`,
    reason,
  ]);
  return [
    abilityCells.length > 0 && tableCard("Bench2Drive's abilities", ["Ability", "Episodes", "Success"], abilityCells),
    skippedCells.length > 0 && tableCard("Skipped scenarios", ["Scenario", "Route", "Reason"], skippedCells),
  ];
}

async function renderScenarios(root, route, signal) {
  const { run, available, selected, evaluationName } = selectEvaluations(route);
  if (evaluationName) completeRoute(route, { run: run.id, evaluation: evaluationName });
  const rows = await fetchRows(run, selected);
  signal.throwIfAborted();
  const controls = el("div.bar", {}, [
    runs.length > 1 && runDropdown(run),
    available.length > 0 && el("span.evaluations", {}, evaluationDropdown(route)),
  ]);
  if (rows.some((row) => row.outcomes)) {
    const byType = scenarioTable({ run, evaluationName }, rows);
    const fromScores = selected.length === 1 && scoreTables(selected[0].scenarios);
    setChildren(root, controls, el("div.scenarios", {}, byType, fromScores));
  } else {
    setChildren(root, controls, placeholder(rows.length > 0 ? NO_SCENARIOS : NO_EPISODES));
  }
  return watchEvaluations(route);
}

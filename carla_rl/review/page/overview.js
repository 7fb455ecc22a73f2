// The overview: each run's status, learning curves, evaluations and processes.

// CSS classes
const RUN_STATUS_CLASSES = { running: "good", finished: "muted", interrupted: "warn", failed: "bad", silent: "warn" };
const PROCESS_STATE_CLASSES = { running: "good", evaluating: "good", stopped: "muted" };

const REWARD_TERM_PREFIX = "reward_terms.";
const FROM_ZERO = { rangemode: "tozero" };

/** `source` is the field of a run that has the columns, each line's `key` names one, and `yaxis` is Plotly's. */
const CHARTS = [
  {
    title: "Success",
    source: "evals",
    lines: [{ key: "success_rate" }],
    yaxis: { tickformat: ".0%", range: [-0.04, 1.04] },
  },
  { title: "Return", source: "evals", lines: [{ key: "return_mean" }] },
  {
    title: "Cost, and limit (dotted)",
    source: "evals",
    lines: [
      { key: "cost", label: "cost" },
      { key: "cost_limit", label: "limit", dash: "dot" },
    ],
    yaxis: FROM_ZERO,
  },
  { title: "Speed error, m/s", source: "evals", lines: [{ key: "speed_error" }], yaxis: FROM_ZERO },
  { title: "Lateral error, m", source: "evals", lines: [{ key: "lateral_error" }], yaxis: FROM_ZERO },
  {
    title: "Q, and realised (dotted)",
    source: "evals",
    lines: [
      { key: "q_predicted", label: "predicted" },
      { key: "q_realised", label: "realised", dash: "dot" },
    ],
  },
  { title: "Return while exploring", source: "training", lines: [{ key: "return" }] },
  { title: "Cost while exploring", source: "training", lines: [{ key: "cost" }], yaxis: FROM_ZERO },
  { title: "Lagrange multiplier", source: "training", lines: [{ key: "lagrange_multiplier" }], yaxis: FROM_ZERO },
  { title: "Steps a second", source: "training", lines: [{ key: "steps_per_second" }], yaxis: FROM_ZERO },
  { title: "Updates a second", source: "training", lines: [{ key: "updates_per_second" }], yaxis: FROM_ZERO },
];

/** Our other training metrics, which TensorBoard shows. */
const UNCHARTED_METRICS = [
  ...["format", "step", "updates", "seconds", "replay_size", "success_rate"],
  ...["q", "sigma", "td_error", "cost_q", "actor_loss", "entropy", "alpha", "kl", "clipped"],
];

function badge(text, className) {
  return el(`span.badge.${className}`, {}, text);
}

function statusBadge({ status }) {
  const text = status === "silent" ? "no heartbeat" : String(status ?? "not started");
  return badge(text, RUN_STATUS_CLASSES[status] ?? "muted");
}

/** One for each reward term that is not always zero. */
function rewardTermCharts() {
  const keys = new Set(runs.flatMap((run) => Object.keys(run.evals)));
  const termKeys = [...keys].filter((key) => key.startsWith(REWARD_TERM_PREFIX));
  const usedKeys = termKeys.filter((key) => runs.some((run) => run.evals[key]?.some(Boolean)));
  return usedKeys.map((key) => ({
    title: `Reward term: ${key.slice(REWARD_TERM_PREFIX.length)}`,
    source: "evals",
    lines: [{ key }],
  }));
}

/** One for each value that a user's algorithm logs. */
function loggedValueCharts() {
  const keys = new Set(runs.flatMap((run) => Object.keys(run.training)));
  const charted = CHARTS.filter(({ source }) => source === "training").map(({ lines }) => lines[0].key);
  const ownKeys = [...keys].filter((key) => !charted.includes(key) && !UNCHARTED_METRICS.includes(key));
  return ownKeys.map((key) => ({ title: `Logged: ${key}`, source: "training", lines: [{ key }] }));
}

function chartsWithData() {
  const hasData = ({ source, lines }) => runs.some((run) => run[source][lines[0].key]);
  return [...CHARTS, ...loggedValueCharts(), ...rewardTermCharts()].filter(hasData);
}

/** Each is { members, name, colour }. Unless `groupSeeds`, each run is a group of its own. */
function runGroups(groupSeeds) {
  const groups = groupSeeds ? groupByExperiment() : runs.map((run) => [run]);
  const names = madeUnique(groups.map(groupName), (i) => groups[i][0].short_path);
  return groups.map((members, i) => ({ members, name: names[i], colour: paletteColour(i) }));
}

/** One column of one run against `xKey`, without the rows that lack either. */
function runCurve(run, source, xKey, yKey) {
  const columns = run[source];
  const xs = columns[xKey] ?? [];
  const ys = columns[yKey] ?? [];
  const rows = [...ys.keys()].filter((row) => xs[row] != null && ys[row] != null);
  return {
    x: rows.map((row) => xs[row]),
    y: rows.map((row) => ys[row]),
    evaluations: source === "evals" ? rows.map((row) => [run.id, columns.step[row]]) : undefined,
  };
}

/** A single run's curve, or the mean of several with their evaluations as faint markers. */
function groupCurves(group, source, line, xKey) {
  const style = (name) => ({
    name: line.label ? `${name}: ${line.label}` : name,
    colour: group.colour,
    dash: line.dash,
  });
  const curves = group.members
    .map((run) => ({ ...runCurve(run, source, xKey, line.key), ...style(run.label) }))
    .filter((curve) => curve.x.length > 0);
  if (curves.length < 2) return curves;
  const mean = { ...meanCurve(curves, xKey === "step" ? stepTolerance(curves) : 0), ...style(group.name) };
  const markers = curves.filter((curve) => curve.evaluations).map((curve) => ({ ...curve, faint: true }));
  return [mean, ...markers];
}

function chartCurves({ source, lines }, groups, xKey) {
  return groups.flatMap((group) => lines.flatMap((line) => groupCurves(group, source, line, xKey)));
}

function episodesRoute(run, evaluation) {
  return { ...CLEAR_EPISODE, view: "episodes", run: run.id, evaluation: evaluation?.name, ending: null };
}

function openClickedEvaluation({ points, event }) {
  const { customdata } = points[0];
  if (!customdata || !isPrimaryButton(event)) return;
  const [id, step] = customdata;
  const run = findRun(id);
  const evaluation = run.evaluations.find((candidate) => candidate.step === step);
  if (evaluation) navigate(episodesRoute(run, evaluation));
  else addRouteNotice(withRunName(run, `The episodes of step ${formatNumber(step)} are not stored.`));
}

/** The axis ranges that the user zoomed to, by chart. They outlive the view, so that Back returns to them. */
const chartZooms = new Map();

/** A chart with its export buttons. It is drawn again only when its curves have changed. */
class ChartCard {
  constructor(chart, xKey) {
    this.chart = chart;
    this.xKey = xKey;
    this.curves = [];
    this.drawnJson = null;
    this.zoomKey = `${chart.title}/${xKey}`;
    this.firstZoom = chartZooms.get(this.zoomKey) ?? {};
    this.plot = el("div.plot");
    const buttons = ["png", "svg", "csv"].map((format) => {
      const onclick = () => exportChart(format, chart, this.curves, xKey);
      return el("button", { onclick }, format.toUpperCase());
    });
    this.element = card(chart.title, this.plot, el("span.exports.align-right", {}, buttons));
  }

  draw(groups) {
    const curves = chartCurves(this.chart, groups, this.xKey);
    const json = JSON.stringify(curves);
    if (json === this.drawnJson) return;
    const isFirstDraw = this.drawnJson === null;
    this.curves = curves;
    this.drawnJson = json;
    // Plotly writes into the axis that it is given. A constant uirevision keeps the user's zoom.
    const axes = structuredClone({ xaxis: this.firstZoom.xaxis, yaxis: this.firstZoom.yaxis ?? this.chart.yaxis });
    const layout = plotlyLayout(THEMES.screen, { ...axes, uirevision: "kept" });
    Plotly.react(this.plot, plotlyTraces(curves), layout, { displayModeBar: false, responsive: true });
    if (!isFirstDraw) return;
    this.plot.on("plotly_click", openClickedEvaluation);
    this.plot.on("plotly_relayout", () => this.saveZoom());
  }

  saveZoom() {
    const { xaxis, yaxis } = this.plot.layout;
    const zoom = {};
    if (!xaxis.autorange) zoom.xaxis = { range: [...xaxis.range] };
    if (!yaxis.autorange) zoom.yaxis = { ...this.chart.yaxis, range: [...yaxis.range] };
    chartZooms.set(this.zoomKey, zoom);
  }
}

/** The latest rate while it trains, and the average afterwards. */
function stepsPerSecond({ record, training }) {
  if (record.status === "running") return training.steps_per_second?.at(-1);
  return record.seconds ? record.steps / record.seconds : record.seconds;
}

function tile(label, value) {
  return el("div.card", {}, el("span.muted", {}, label), el("b", {}, value));
}

/** Of a folder that `evaluate --out` made. */
function resultTiles(result) {
  return el("div.tiles", {}, [
    tile(result.caption ?? "Task", withTownName(versionedTask(result), result.town)),
    tile("Success", formatPercent(result.success_rate)),
    tile("Return", formatNumber(result.return_mean, 1)),
    result.driving_score != null && tile("Driving score", formatNumber(result.driving_score, 1)),
    tile("Episodes", formatNumber(result.episodes)),
    tile("Simulator", result.simulator),
  ]);
}

function summaryTiles(run) {
  if (run.result) return resultTiles(run.result);
  const { record } = run;
  const restarts = sum(Object.values(record.restarts ?? {}));
  return el("div.tiles", {}, [
    tile(record.algo ?? "Task", versionedTask(record) ?? MISSING_VALUE),
    tile("Best success", formatPercent(record.best?.success_rate)),
    tile("Its return", formatNumber(record.best?.return_mean, 1)),
    tile("Steps", formatNumber(record.steps)),
    tile("Time", formatDuration(record.seconds)),
    tile("Steps a second", formatNumber(stepsPerSecond(run))),
    tile("Restarts", formatNumber(restarts)),
  ]);
}

function runRow(run, colour) {
  const { label, seed, record, result, short_path: path } = run;
  const scores = result ?? record.best;
  const folder = !label.includes(path) && el("div.muted", {}, path);
  return [
    [colourDot(colour), el("a", { href: linkTo(episodesRoute(run)) }, label), folder],
    statusBadge(record),
    record.task,
    record.algo ?? result?.caption,
    seed,
    formatNumber(record.steps),
    formatDuration(record.seconds),
    formatPercent(scores?.success_rate),
    formatNumber(scores?.return_mean, 1),
  ];
}

function runTable(groups) {
  const headings = ["Run", "Status", "Task", "Algorithm", "Seed", "Steps", "Time", "Best success", "Its return"];
  const rows = groups.flatMap(({ members, colour }) => members.map((run) => runRow(run, colour)));
  return tableCard("Runs", headings, rows);
}

function evaluationTable() {
  const rows = [];
  for (const run of runs) {
    for (const evaluation of run.evaluations.toReversed()) {
      const href = linkTo(episodesRoute(run, evaluation));
      const link = el("a", { href }, withRunName(run, evaluationLabel(run, evaluation)));
      rows.push([link, evaluation.simulator, evaluation.episodes, formatNumber(evaluation.return_mean, 1)]);
    }
  }
  if (rows.length === 0) return null;
  return tableCard("Evaluations", ["Evaluation", "Simulator", "Episodes", "Return"], rows);
}

function processTable() {
  const rows = [];
  for (const run of runs) {
    for (const [name, process] of Object.entries(run.record.parts ?? {})) {
      const state = run.record.status === "silent" ? "unknown" : process.state;
      rows.push([
        withRunName(run, name),
        badge(state, PROCESS_STATE_CLASSES[state] ?? "warn"),
        process.restarts,
        process.server ?? MISSING_VALUE,
        process.server ? process.server_restarts : MISSING_VALUE,
      ]);
    }
  }
  if (rows.length === 0) return null;
  return tableCard("Processes and servers", ["Process", "State", "Restarts", "Server", "Its restarts"], rows);
}

function xAxisDropdown(xKey) {
  const options = [
    ["step", "steps"],
    ["seconds", "time, s"],
  ];
  return dropdown("Against", options, xKey, (axis) => navigate({ axis }));
}

function groupSeedsCheckbox(checked) {
  const onchange = () => navigate({ each: checked ? 1 : null });
  return el("label", {}, el("input", { type: "checkbox", checked, onchange }), "Group seeds (95% intervals)");
}

/** The route's `axis` is the x axis, and `each` draws every run by itself. */
function renderOverview(root, route) {
  const xKey = route.axis === "seconds" ? "seconds" : "step";
  const groupSeeds = !route.each;
  const summary = el("div");
  const legend = el("span.bar");
  const hint = el("span.muted.align-right");
  const checkbox = runs.length > 1 && groupSeedsCheckbox(groupSeeds);
  const controls = el("div.bar", {}, xAxisDropdown(xKey), checkbox, legend, hint);
  const chartGrid = el("div.charts");
  const tables = el("div.tables");
  const cardsByTitle = new Map();
  setChildren(root, summary, controls, chartGrid, tables);

  function drawChart(chart, groups) {
    if (!cardsByTitle.has(chart.title)) {
      const chartCard = new ChartCard(chart, xKey);
      cardsByTitle.set(chart.title, chartCard);
      chartGrid.append(chartCard.element);
    }
    cardsByTitle.get(chart.title).draw(groups);
  }

  function update() {
    const groups = runGroups(groupSeeds);
    const charts = chartsWithData();
    const trained = groups.filter(({ members }) => !members[0].result);
    const legendItems = trained.map(({ colour, name }) => el("span", {}, colourDot(colour), name));
    const scrollPositions = [...root.querySelectorAll(".scroll")].map((table) => table.scrollTop);
    setChildren(summary, runs.length > 1 ? runTable(groups) : summaryTiles(runs[0]));
    controls.hidden = runs.every(({ result }) => result);
    setChildren(legend, runs.length > 1 && legendItems);
    setChildren(hint, charts.length > 0 ? "Click a point to open its episodes" : "No curves yet");
    setChildren(tables, evaluationTable(), processTable());
    root.querySelectorAll(".scroll").forEach((table, i) => {
      table.scrollTop = scrollPositions[i] ?? 0;
    });
    for (const chart of charts) drawChart(chart, groups);
  }

  update();
  return update;
}

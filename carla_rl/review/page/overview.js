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
  { title: "Steps a second", source: "training", lines: [{ key: "steps_per_second" }], yaxis: FROM_ZERO },
  { title: "Updates a second", source: "training", lines: [{ key: "updates_per_second" }], yaxis: FROM_ZERO },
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

function chartsWithData() {
  const hasData = ({ source, lines }) => runs.some((run) => run[source][lines[0].key]);
  return [...CHARTS, ...rewardTermCharts()].filter(hasData);
}

/** A missing `agent.*` key is no difference: a run of 0.1.0 lists every algorithm's, and a later one only its own. */
function differInSetting(runA, runB, key) {
  const inBoth = key in runA.settings && key in runB.settings;
  if (key.startsWith("agent.") && !inBoth) return false;
  return JSON.stringify(runA.settings[key]) !== JSON.stringify(runB.settings[key]);
}

/** Whether two runs differ only in their seed and hardware. A folder without a config is like no other. */
function isSameExperiment(runA, runB) {
  if (!runA.settings.algo) return false;
  const keys = Object.keys({ ...runA.settings, ...runB.settings });
  return !keys.some((key) => differInSetting(runA, runB, key));
}

/** Lists of run indices, one for each experiment. */
function groupByExperiment() {
  const groups = [];
  runs.forEach((run, runIndex) => {
    const group = groups.find((members) => members.every((member) => isSameExperiment(runs[member], run)));
    if (group) group.push(runIndex);
    else groups.push([runIndex]);
  });
  return groups;
}

/** Names a group by the settings that tell it from the other groups of the same task and algorithm. */
function groupName(members, groups) {
  const run = runs[members[0]];
  if (members.length === 1) return run.name;
  const { task, algo } = run.record;
  const firstRuns = groups.map((group) => runs[group[0]]);
  const peers = firstRuns.filter(({ record }) => record.task === task && record.algo === algo);
  const differsFromPeers = (key) => peers.some((peer) => differInSetting(run, peer, key));
  const differingKeys = Object.keys(run.settings).filter(differsFromPeers);
  const settings = differingKeys.map((key) => `${key}=${run.settings[key]}`);
  const seeds = new Set(members.map((member) => runs[member].seed));
  const unit = seeds.size < members.length ? "runs" : "seeds";
  return `${[task, algo, ...settings].join(", ")} (${members.length} ${unit})`;
}

/** Each is { members, name, colour }. Unless `groupSeeds`, each run is a group of its own. */
function runGroups(groupSeeds) {
  const groups = groupSeeds ? groupByExperiment() : runs.map((_, runIndex) => [runIndex]);
  return groups.map((members, i) => ({ members, name: groupName(members, groups), colour: paletteColour(i) }));
}

/** One column of one run against `xKey`, without the rows that lack either. */
function runCurve(runIndex, source, xKey, yKey) {
  const columns = runs[runIndex][source];
  const xs = columns[xKey] ?? [];
  const ys = columns[yKey] ?? [];
  const rows = [...ys.keys()].filter((row) => xs[row] != null && ys[row] != null);
  return {
    x: rows.map((row) => xs[row]),
    y: rows.map((row) => ys[row]),
    evaluations: source === "evals" ? rows.map((row) => [runIndex, columns.step[row]]) : undefined,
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
    .map((runIndex) => ({ ...runCurve(runIndex, source, xKey, line.key), ...style(runs[runIndex].name) }))
    .filter((curve) => curve.x.length > 0);
  if (curves.length < 2) return curves;
  const mean = { ...meanCurve(curves), ...style(group.name) };
  const markers = curves.filter((curve) => curve.evaluations).map((curve) => ({ ...curve, faint: true }));
  return [mean, ...markers];
}

function chartCurves({ source, lines }, groups, xKey) {
  return groups.flatMap((group) => lines.flatMap((line) => groupCurves(group, source, line, xKey)));
}

function openClickedEvaluation(event) {
  const { customdata } = event.points[0];
  if (!customdata) return;
  const [runIndex, step] = customdata;
  const evaluation = runs[runIndex].evaluations.find((candidate) => candidate.step === step);
  if (evaluation) navigate({ view: "episodes", run: runIndex, evaluation: evaluation.name, ending: null });
}

/** A chart with its export buttons. It is drawn again only when its curves have changed. */
class ChartCard {
  constructor(chart, xKey) {
    this.chart = chart;
    this.xKey = xKey;
    this.curves = [];
    this.drawnJson = null;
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
    const layout = plotlyLayout(THEMES.screen, { yaxis: structuredClone(this.chart.yaxis), uirevision: "kept" });
    Plotly.react(this.plot, plotlyTraces(curves), layout, { displayModeBar: false, responsive: true });
    if (isFirstDraw) this.plot.on("plotly_click", openClickedEvaluation);
  }
}

/** The latest rate while it trains, and the average afterwards. */
function stepsPerSecond({ record, training }) {
  if (record.status === "running") return training.steps_per_second?.at(-1);
  return record.seconds ? record.steps / record.seconds : record.seconds;
}

function summaryTiles(run) {
  const { record } = run;
  const tile = (label, value) => el("div.card", {}, el("span.muted", {}, label), el("b", {}, value));
  const restarts = sum(Object.values(record.restarts ?? {}));
  return el("div.tiles", {}, [
    tile(record.algo ?? "Task", record.task ?? MISSING_VALUE),
    tile("Best success", formatPercent(record.best?.success_rate)),
    tile("Its return", formatNumber(record.best?.return_mean, 1)),
    tile("Steps", formatNumber(record.steps)),
    tile("Time", formatDuration(record.seconds)),
    tile("Steps a second", formatNumber(stepsPerSecond(run))),
    tile("Restarts", formatNumber(restarts)),
  ]);
}

function runRow(runIndex, colour) {
  const { name, seed, record } = runs[runIndex];
  const href = linkTo({ view: "episodes", run: runIndex, evaluation: null });
  return [
    [colourDot(colour), el("a", { href }, name)],
    statusBadge(record),
    record.task,
    record.algo,
    seed,
    formatNumber(record.steps),
    formatDuration(record.seconds),
    formatPercent(record.best?.success_rate),
    formatNumber(record.best?.return_mean, 1),
  ];
}

function runTable(groups) {
  const headings = ["Run", "Status", "Task", "Algorithm", "Seed", "Steps", "Time", "Best success", "Its return"];
  const rows = groups.flatMap(({ members, colour }) => members.map((runIndex) => runRow(runIndex, colour)));
  return tableCard("Runs", headings, rows);
}

function evaluationTable() {
  const rows = [];
  runs.forEach((run, runIndex) => {
    for (const evaluation of run.evaluations.toReversed()) {
      const href = linkTo({ view: "episodes", run: runIndex, evaluation: evaluation.name, ending: null });
      const link = el("a", { href }, withRunName(run, evaluationLabel(run, evaluation)));
      rows.push([link, evaluation.simulator, evaluation.episodes, formatNumber(evaluation.return_mean, 1)]);
    }
  });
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
    const legendItems = groups.map(({ colour, name }) => el("span", {}, colourDot(colour), name));
    const scrollPositions = [...root.querySelectorAll(".scroll")].map((table) => table.scrollTop);
    setChildren(summary, runs.length > 1 ? runTable(groups) : summaryTiles(runs[0]));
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

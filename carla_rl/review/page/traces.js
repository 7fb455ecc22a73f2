// The player's charts: the time series of one episode, or of two that are compared.

const TRACE_MARGIN = { l: 40, r: 12, t: 4, b: 18 }; // around Plotly's axes, in pixels
const COMPARISON_COLOURS = [COLOURS.blue, COLOURS.orange];
const AXIS_HEADROOM = 1.1;
const REWARD_AXIS_HEADROOM = 1.15;
const MIN_REWARD_LIMIT = 0.1;

/**
 * The curves of one chart. linesOf(trace) gives its lines as curves without an x; those without a y are left out.
 * Alone, each line has its own colour. In a comparison each episode has one, and its later lines are dotted.
 */
function traceCurves(traces, linesOf) {
  return traces.flatMap((trace, traceIndex) => {
    const lines = linesOf(trace).filter((line) => line.y);
    return lines.map((line, lineIndex) => {
      const x = line.y.map((_, frame) => frame * trace.step_seconds);
      const curve = { name: "", ...line, x };
      if (traces.length > 1) {
        curve.colour = COMPARISON_COLOURS[traceIndex];
        if (lineIndex > 0) curve.dash = "dot";
      }
      return curve;
    });
  });
}

function speedLines({ series }) {
  return [
    { name: "speed", y: series.speed, colour: COLOURS.blue },
    { name: "target", y: series.target, colour: COLOURS.grey, dash: "dot" },
  ];
}

function controlLines({ series }) {
  return [
    { name: "pedal", y: series.pedal, colour: COLOURS.green },
    { name: "steer", y: series.steer, colour: COLOURS.blue },
  ];
}

function rewardTermLines({ terms }) {
  const lines = Object.entries(terms).map(([name, y], i) => ({ name, y, colour: paletteColour(i) }));
  return lines.filter((line) => line.y.some(Boolean));
}

function totalRewardLines({ terms }) {
  const columns = Object.values(terms);
  const y = columns[0].map((_, frame) => sum(columns.map((column) => column[frame])));
  return [{ y }];
}

function criticLines({ series }) {
  const { q, sigma } = series;
  const line = { y: q, colour: COLOURS.purple };
  if (sigma) {
    line.sigma = sigma;
    line.low = q.map((value, frame) => value - sigma[frame]);
    line.high = q.map((value, frame) => value + sigma[frame]);
  }
  return [line];
}

function symmetricRange(limit) {
  return [-limit, limit];
}

/** The distance to the goal if the task records it, and else the lateral offset. */
function positionChart(traces) {
  const curvesOf = (key) => traceCurves(traces, ({ series }) => [{ y: series[key], colour: COLOURS.orange }]);
  const { series, goal_name: goalName } = traces[0];
  if (series.distance) return { title: `Distance to the ${goalName}, m`, curves: curvesOf("distance") };
  const range = symmetricRange(AXIS_HEADROOM * Math.max(...traces.map((trace) => trace.lateral_bound)));
  return { title: "Lane offset, m (up is right)", curves: curvesOf("lateral"), range };
}

function rewardChart(traces) {
  const curves = traceCurves(traces, traces.length > 1 ? totalRewardLines : rewardTermLines);
  // The range ignores the last step and infractions, whose penalties would flatten all the rest.
  const isPenalised = (frame) => traces.some(({ terms }) => terms.infraction?.[frame]);
  const rewards = curves.flatMap((curve) => curve.y.slice(0, -1).filter((_, frame) => !isPenalised(frame)));
  const limit = rewards.reduce((largest, reward) => Math.max(largest, Math.abs(reward)), MIN_REWARD_LIMIT);
  return { title: "Reward", curves, range: symmetricRange(REWARD_AXIS_HEADROOM * limit) };
}

/** Each is { title, curves }, and perhaps the `range` of its y axis. */
function traceCharts(traces) {
  const charts = [
    { title: "Speed, m/s", curves: traceCurves(traces, speedLines) },
    positionChart(traces),
    { title: "Controls", curves: traceCurves(traces, controlLines), range: symmetricRange(AXIS_HEADROOM) },
    rewardChart(traces),
    { title: "Critic's Q ± σ", curves: traceCurves(traces, criticLines) },
  ];
  return charts.filter((chart) => chart.curves.length > 0);
}

/** A curve's value at one frame. */
function readout({ name, y, sigma, colour }, frame) {
  let text = `${name} ${formatNumber(y[frame], 2)}`;
  if (sigma?.[frame]) text += ` ± ${formatNumber(sigma[frame], 2)}`;
  return el("span", { style: `color:${colour}` }, text);
}

/** A chart with a cursor at the playhead. A click or a drag seeks. */
class TraceCard {
  constructor(chart, playhead) {
    this.chart = chart;
    this.playhead = playhead;
    this.shownFrame = null;
    this.plot = el("div.plot");
    this.cursor = el("div.cursor");
    this.readouts = el("span.readouts");
    this.area = el("div.trace", {}, this.plot, this.cursor);
    this.area.onpointerdown = (event) => {
      if (isPrimaryButton(event)) this.seekTo(event);
    };
    this.area.onpointermove = (event) => {
      const isDragging = event.buttons === 1;
      if (isDragging) this.seekTo(event);
    };
    this.element = card(chart.title, this.area, this.readouts);
  }

  /** Call it once `element` is in the document. */
  start() {
    const { chart, playhead } = this;
    const layout = plotlyLayout(THEMES.screen, {
      margin: TRACE_MARGIN,
      xaxis: { range: [0, playhead.lastFrame * playhead.frameSeconds], ticksuffix: " s" },
      yaxis: { range: chart.range, nticks: 4 },
    });
    Plotly.newPlot(this.plot, plotlyTraces(chart.curves), layout, { staticPlot: true, responsive: true });
    playhead.subscribe(() => this.moveCursor());
  }

  moveCursor() {
    const { frame, lastFrame } = this.playhead;
    if (frame === this.shownFrame) return;
    this.shownFrame = frame;
    const margins = TRACE_MARGIN.l + TRACE_MARGIN.r;
    this.cursor.style.left = `calc(${TRACE_MARGIN.l}px + (100% - ${margins}px) * ${frame / lastFrame})`;
    setChildren(this.readouts, this.chart.curves.map((curve) => readout(curve, frame)));
  }

  seekTo(event) {
    const axisLeft = this.area.getBoundingClientRect().left + TRACE_MARGIN.l;
    const axisWidth = this.area.clientWidth - TRACE_MARGIN.l - TRACE_MARGIN.r;
    const fraction = (event.clientX - axisLeft) / axisWidth;
    this.playhead.seek(fraction * this.playhead.lastFrame, { playing: false });
  }
}

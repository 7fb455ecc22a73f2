// Plotly charts, confidence intervals and export.
//
// A curve is { name, colour, x, y }. It may also have:
//   dash          Plotly's dash style
//   low, high     the edges of a band around it
//   counts        how many runs each point averages
//   evaluations   [run id, step] of the evaluation that each point opens
//   faint         true to draw only pale markers, as for one seed of a group

const THEMES = {
  screen: { background: "rgba(0,0,0,0)", text: COLOURS.grey, grid: "#222c3d" },
  print: { background: "#ffffff", text: "#1a1a1a", grid: "#e4e4e4" },
};
const BAND_ALPHA = "33"; // appended to a hex colour
const MAX_LARGE_MARKERS = 40;
const TOLERANCE_OF_LENGTH = 0.02;
const TOLERANCE_OF_SPACING = 0.25; // of the mean distance between a curve's points

/** Two-sided 95% critical values of Student's t, from 1 degree of freedom. */
const T_CRITICAL_VALUES = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];

/** Plotly reads some HTML in names. */
function escapeHtml(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
}

/** The indices below `length` that pass the test, as lists of consecutive ones. */
function stretches(length, passes) {
  const found = [];
  for (let i = 0; i < length; i++) {
    if (!passes(i)) continue;
    if (found.at(-1)?.at(-1) === i - 1) found.at(-1).push(i);
    else found.push([i]);
  }
  return found;
}

/** The band breaks off where there is no interval. One that is a single point wide becomes an error bar. */
function bandTraces({ name, colour, x, y, low, high }) {
  if (!low) return [];
  const style = { type: "scatter", mode: "lines", legendgroup: name, showlegend: false, hoverinfo: "skip" };
  return stretches(x.length, (i) => low[i] != null).flatMap((indices) => {
    const edge = (values) => ({
      ...style,
      x: indices.map((i) => x[i]),
      y: indices.map((i) => values[i]),
      line: { width: 0 },
    });
    if (indices.length > 1) return [edge(low), { ...edge(high), fill: "tonexty", fillcolor: colour + BAND_ALPHA }];
    const [only] = indices;
    return [{ ...edge(y), error_y: { type: "data", array: [high[only] - y[only]], color: colour, thickness: 1 } }];
  });
}

function lineMode({ x, evaluations, faint }) {
  if (faint) return "markers";
  return evaluations || x.length === 1 ? "lines+markers" : "lines";
}

function lineTrace(curve) {
  const { name, colour, x, y, dash, evaluations, faint } = curve;
  return {
    type: "scatter",
    mode: lineMode(curve),
    x,
    y,
    name: escapeHtml(name),
    legendgroup: name,
    showlegend: !faint,
    customdata: evaluations,
    connectgaps: true,
    opacity: faint ? 0.55 : 1,
    line: { color: colour, width: dash ? 1.5 : 2, dash },
    marker: { color: colour, size: x.length > MAX_LARGE_MARKERS ? 4 : 7 },
    hovertemplate: "%{y:,.5~r} at %{x:,.1~f}<extra>%{fullData.name}</extra>",
  };
}

/** Where a mean is of one run only, its line is thin and dashed. */
function meanTraces(curve) {
  const { y, counts } = curve;
  const text = counts.map((count) => (count > 1 ? `, mean of ${count} runs` : ", one run only"));
  const whole = { ...lineTrace(curve), text, connectgaps: false };
  whole.hovertemplate = whole.hovertemplate.replace("<extra>", "%{text}<extra>");
  const isAlone = (i) => counts[i] === 1;
  if (!counts.includes(1)) return [whole];
  const shared = y.map((value, i) => (isAlone(i) ? null : value));
  const alone = y.map((value, i) => ([i - 1, i, i + 1].some(isAlone) ? value : null));
  return [
    { ...whole, y: shared },
    { ...whole, y: alone, showlegend: false, line: { ...whole.line, width: 1, dash: curve.dash ?? "dash" } },
  ];
}

function plotlyTraces(curves) {
  return curves.flatMap((curve) => [...bandTraces(curve), ...(curve.counts ? meanTraces(curve) : [lineTrace(curve)])]);
}

function plotlyLayout(theme, { xaxis, yaxis, ...overrides }) {
  const axisStyle = { gridcolor: theme.grid, zerolinecolor: theme.grid };
  return {
    paper_bgcolor: theme.background,
    plot_bgcolor: theme.background,
    font: { color: theme.text, size: 11, family: "system-ui, sans-serif" },
    showlegend: false,
    hovermode: "closest",
    margin: { l: 46, r: 14, t: 8, b: 28 },
    xaxis: { ...axisStyle, ...xaxis },
    yaxis: { ...axisStyle, ...yaxis },
    ...overrides,
  };
}

/** Linear between a curve's points, and constant beyond its ends. */
function interpolate({ x, y }, position) {
  if (position <= x[0]) return y[0];
  if (position >= x.at(-1)) return y.at(-1);
  let left = 0;
  let right = x.length - 1;
  while (right - left > 1) {
    const middle = Math.floor((left + right) / 2);
    if (x[middle] < position) left = middle;
    else right = middle;
  }
  return y[left] + ((y[right] - y[left]) * (position - x[left])) / (x[right] - x[left]);
}

/** The mean and its 95% confidence interval. One value has no interval. */
function meanWithInterval(values) {
  const count = values.length;
  const mean = sum(values) / count;
  const degreesOfFreedom = count - 1;
  if (degreesOfFreedom === 0) return { count, mean, low: null, high: null };
  const variance = sum(values.map((value) => (value - mean) ** 2)) / degreesOfFreedom;
  const approximateT = 1.96 + 2.6 / degreesOfFreedom; // beyond the table
  const criticalT = T_CRITICAL_VALUES[degreesOfFreedom - 1] ?? approximateT;
  const halfWidth = criticalT * Math.sqrt(variance / count);
  return { count, mean, low: mean - halfWidth, high: mean + halfWidth };
}

/** The same evaluation of different runs falls on slightly different steps. Steps this close count as one. */
function stepTolerance(curves) {
  const tolerances = curves.map(({ x }) => x.at(-1) * Math.min(TOLERANCE_OF_LENGTH, TOLERANCE_OF_SPACING / x.length));
  return Math.min(...tolerances);
}

/** At each x of any curve, the mean of the curves that reach it. Positions within `tolerance` count as one. */
function meanCurve(curves, tolerance) {
  const positions = [];
  for (const position of curves.flatMap(({ x }) => x).sort((a, b) => a - b)) {
    if (positions.length === 0 || position > positions.at(-1) + tolerance) positions.push(position);
  }
  const points = positions.map((position) => {
    const reaching = curves.filter(({ x }) => x[0] <= position + tolerance && position - tolerance <= x.at(-1));
    return meanWithInterval(reaching.map((curve) => interpolate(curve, position)));
  });
  return {
    x: positions,
    y: points.map((point) => point.mean),
    low: points.map((point) => point.low),
    high: points.map((point) => point.high),
    counts: points.map((point) => point.count),
  };
}

function csvCell(text) {
  const inert = text.replace(/^[=+@-]/, "'$&"); // a spreadsheet would run a name that starts like a formula
  return `"${inert.replaceAll('"', '""')}"`;
}

function csvUrl(curves, xTitle) {
  const lines = [`curve,${xTitle},value,low,high,runs`];
  for (const { name, x, y, low, high, counts } of curves) {
    for (let i = 0; i < x.length; i++) {
      const cells = [csvCell(name), x[i], y[i], low?.[i], high?.[i], counts?.[i] ?? 1];
      lines.push(cells.join(","));
    }
  }
  return URL.createObjectURL(new Blob([`${lines.join("\n")}\n`], { type: "text/csv" }));
}

function imageUrl(format, chart, curves, xTitle) {
  const layout = plotlyLayout(THEMES.print, {
    xaxis: { title: { text: xTitle } },
    yaxis: { ...chart.yaxis, title: { text: escapeHtml(chart.title) } },
    showlegend: true,
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    margin: { l: 64, r: 16, t: 30, b: 48 },
    font: { color: THEMES.print.text, size: 13, family: "Helvetica, Arial, sans-serif" },
  });
  const data = plotlyTraces(curves.filter((curve) => !curve.faint));
  const scale = format === "png" ? 3 : 1;
  return Plotly.toImage({ data, layout }, { format, width: 640, height: 420, scale });
}

/** Downloads a chart as "png", "svg" or "csv". */
async function exportChart(format, chart, curves, xTitle) {
  const stem = chart.title.toLowerCase().replace(/\W+/g, "-").replace(/-$/, "");
  const url = format === "csv" ? csvUrl(curves, xTitle) : await imageUrl(format, chart, curves, xTitle);
  download(`${stem}.${format}`, url);
}

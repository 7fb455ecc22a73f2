// The failure map: every trajectory on its town, and where and how each ended.

const MANY_EPISODES = 1000; // an outcome with more than this is drawn finer
const MARKER_OUTLINE_COLOUR = "#0b0f16";
const MAX_MAP_SCALE = 60;
const ZOOM_PER_WHEEL_UNIT = 1.002;

// In metres
const TOWN_MARGIN = 20;
const PARTIAL_TOWN_MARGIN = 100; // around the episodes, which are all that is shown of a large town at first

// In pixels
const HOVER_RADIUS = 12;
const SUCCESS_HOVER_PENALTY = 4; // a failure wins over a success that is a little nearer
const MAX_CLICK_MOVEMENT = 4;

/** Where the user has moved the camera, by the key of a town. It outlives the view, so that Back returns to it. */
const mapCameras = new Map();

/** A canvas that pans and zooms. The end of a trajectory shows describe(row), and a click calls onSelect(row). */
class FailureMap {
  /** The canvas must be in the document already, since its size sets the camera. */
  constructor(canvas, tooltip, town, rows, { describe, onSelect }) {
    this.canvas = canvas;
    this.tooltip = tooltip;
    this.town = town;
    this.rows = rows;
    this.describe = describe;
    this.onSelect = onSelect;
    this.townKey = rows[0].place;
    const bounds = town.is_partial ? polylineBounds(rows.flatMap((row) => row.path)) : town.bounds;
    const margin = town.is_partial ? PARTIAL_TOWN_MARGIN : TOWN_MARGIN;
    const fitted = fitCamera(canvas, bounds, { marginX: margin, marginY: margin });
    this.minScale = Math.min(fitted.scale, fitCamera(canvas, town.bounds, { marginX: 0, marginY: 0 }).scale) / 2;
    this.camera = mapCameras.get(this.townKey) ?? fitted;
    this.dragDistance = null; // in pixels; null while no button is down
    this.drawRequested = false;

    // Successes come first, so that failures are drawn over them.
    const order = ([outcome]) => (outcome === "success" ? 0 : 1);
    this.layers = [...groupBy(rows, outcomeOf)].sort((a, b) => order(a) - order(b));

    canvas.onpointerdown = (event) => this.onPointerDown(event);
    canvas.onpointermove = (event) => this.onPointerMove(event);
    canvas.onpointerup = (event) => this.onPointerUp(event);
    canvas.onpointercancel = () => {
      this.dragDistance = null;
    };
    canvas.onwheel = (event) => this.onWheel(event);
  }

  draw() {
    const context = beginFrame(this.canvas, this.camera);
    drawTown(context, this.town);
    this.drawTrajectories(context);
    this.drawEndMarkers(context);
    this.canvas.dataset.drawn = this.rows.length;
  }

  /** Draws at most once for each animation frame. */
  requestDraw() {
    if (this.drawRequested) return;
    this.drawRequested = true;
    requestAnimationFrame(() => {
      this.drawRequested = false;
      this.draw();
    });
  }

  onCameraMoved() {
    mapCameras.set(this.townKey, this.camera);
    this.requestDraw();
  }

  drawTrajectories(context) {
    const pixel = 1 / this.camera.scale;
    context.globalAlpha = clamp(5 / Math.sqrt(this.rows.length), 0.12, 0.6); // fainter the more there are
    for (const [outcome, rows] of this.layers) {
      const width = rows.length > MANY_EPISODES ? pixel : 1.6 * pixel;
      for (const row of rows) strokePolylines(context, [row.path], outcomeColour(outcome), width);
    }
    context.globalAlpha = 1;
  }

  drawEndMarkers(context) {
    const pixel = 1 / this.camera.scale;
    for (const [outcome, rows] of this.layers) {
      const isSmall = outcome === "success" || rows.length > MANY_EPISODES;
      const radius = (isSmall ? 2.5 : 5) * pixel;
      const centres = rows.map((row) => row.end[0]);
      fillCircles(context, centres, MARKER_OUTLINE_COLOUR, radius + pixel);
      fillCircles(context, centres, outcomeColour(outcome), radius);
    }
  }

  /** The pointer's position in the world frame. */
  pointerPosition(event) {
    const { camera, canvas } = this;
    return {
      x: camera.x + (event.offsetX - canvas.clientWidth / 2) / camera.scale,
      y: camera.y + (event.offsetY - canvas.clientHeight / 2) / camera.scale,
    };
  }

  /** The episode that ended under the pointer, or null. */
  rowAt(event) {
    const pointer = this.pointerPosition(event);
    let nearest = null;
    let nearestPixels = HOVER_RADIUS;
    for (const row of this.rows) {
      const [x, y] = row.end[0];
      const penalty = row.success ? SUCCESS_HOVER_PENALTY : 0;
      const pixels = Math.hypot(x - pointer.x, y - pointer.y) * this.camera.scale + penalty;
      if (pixels < nearestPixels) {
        nearest = row;
        nearestPixels = pixels;
      }
    }
    return nearest;
  }

  showTooltip(row, event) {
    const { canvas, tooltip } = this;
    canvas.style.cursor = row ? "pointer" : "";
    tooltip.hidden = !row;
    if (!row) return;
    setChildren(tooltip, this.describe(row));
    tooltip.style.left = `${Math.min(event.offsetX + 14, canvas.clientWidth - tooltip.offsetWidth)}px`;
    tooltip.style.top = `${event.offsetY + 10}px`;
  }

  onPointerDown(event) {
    if (!isPrimaryButton(event)) return;
    this.dragDistance = 0;
    this.canvas.setPointerCapture(event.pointerId);
  }

  onPointerMove(event) {
    if (this.dragDistance === null) {
      this.showTooltip(this.rowAt(event), event);
      return;
    }
    this.dragDistance += Math.hypot(event.movementX, event.movementY);
    this.camera.x -= event.movementX / this.camera.scale;
    this.camera.y -= event.movementY / this.camera.scale;
    this.onCameraMoved();
  }

  onPointerUp(event) {
    if (this.dragDistance === null) return;
    const row = this.rowAt(event);
    this.showTooltip(row, event);
    if (row && this.dragDistance < MAX_CLICK_MOVEMENT) this.onSelect(row);
    this.dragDistance = null;
  }

  /** Zooms so that the point under the pointer stays there. */
  onWheel(event) {
    event.preventDefault();
    const { camera } = this;
    const before = this.pointerPosition(event);
    camera.scale = clamp(camera.scale * ZOOM_PER_WHEEL_UNIT ** -event.deltaY, this.minScale, MAX_MAP_SCALE);
    const after = this.pointerPosition(event);
    camera.x += before.x - after.x;
    camera.y += before.y - after.y;
    this.onCameraMoved();
  }
}

/** Two versions of one map have the same name. */
function townDropdown(rowsByTown, townKey) {
  const keys = [...rowsByTown.keys()];
  const names = madeUnique(keys.map((key) => rowsByTown.get(key)[0].town), (i) => keys[i]);
  const options = keys.map((key, i) => [key, names[i]]);
  return dropdown("Town", options, townKey, (town) => navigate({ town }));
}

async function renderFailureMap(root, route, signal) {
  const selection = await selectEpisodes(route, signal);
  const update = watchEvaluations(route);
  const { run, rows, controls } = selection;
  const drivingRows = rows.filter((row) => row.place);
  const rowsByTown = groupBy(drivingRows, (row) => row.place);
  const townKey = rowsByTown.has(route.town) ? route.town : drivingRows[0]?.place;
  const town = townKey ? await fetchTown(run, townKey) : null;
  signal.throwIfAborted();
  if (!town) {
    setChildren(root, controls, placeholder(rows.length > 0 ? "Only driving tasks have a map." : NO_EPISODES));
    return update;
  }
  if (route.town && route.town !== townKey) {
    addRouteNotice(`None of these episodes is in the town that was chosen, so the map shows ${town.name}.`);
    completeRoute(route, { town: townKey });
  }

  const canvas = el("canvas");
  const tooltip = el("div.tooltip", { hidden: true });
  if (rowsByTown.size > 1) controls.append(townDropdown(rowsByTown, townKey));
  controls.append(el("span.muted.align-right", {}, "Scroll to zoom, drag to move, click an ending to watch it"));
  setChildren(root, controls, el("div.card.map", {}, canvas, tooltip));

  function describe(row) {
    const text = `#${row.episode}: ${formatName(outcomeOf(row))} after ${formatNumber(row.seconds, 1)} s`;
    return hasTrace(run, row) || row.video ? text : `${text} (${NOT_IN_REPORT})`;
  }
  const onSelect = (row) => navigate(playerRoute(selection, row));
  const map = new FailureMap(canvas, tooltip, town, rowsByTown.get(townKey), { describe, onSelect });
  addEventListener("resize", () => map.requestDraw(), { signal });
  map.draw();
  return update;
}

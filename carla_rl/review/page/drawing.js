// Towns and road users on a canvas, from above. Lengths are in metres, and CARLA's y points down, as a canvas's does.
//
// A camera is { x, y, scale, up }: the point at the centre, pixels per metre, and the heading that points to the top.
// A polyline is a flat array: x, y, x, y...
// LOOKS is Python's `town_views.looks()`, which `report.page_script` defines.

const GROUND_COLOUR = "#162224";
const WHITE_MARKING_COLOUR = "#dee2e8aa";
const YELLOW_MARKING_COLOUR = "#f0c85acc";
const PAINT_COLOUR = "#969ca8";
const SIGN_WHITE = "#f0f4f8";
const EGO_COLOUR = "#eef2f7";
const CAR_WINDOW_COLOUR = "#1e293b";

/** In drawing order. `kind` is a value of Python's Surface, or a kind of paved lane. */
const SURFACES = [
  { kind: 2, colour: "#4b5462" }, // sidewalk
  { kind: 1, colour: "#3a404c" }, // shoulder
  { kind: 3, colour: "#344262" }, // parking
  { kind: 4, colour: "#30584a" }, // bike lane
  { kind: 0, colour: "#2e333e" }, // driving lane
];
/** By value of Python's Light: red, yellow, green, off. */
const LIGHT_COLOURS = ["#f85252", COLOURS.yellow, COLOURS.green, "#969ca8"];
const LIGHT_RED = 0;
const LIGHT_OFF = 3;
const CAR_KIND = 1;
const WALKER_KIND = 2;
const DEBRIS_KIND = 7;

const CULLING_MARGIN = 5;
const LANE_OVERLAP = 0.15; // hides the seam between two lanes
const MIN_LANE_PIXELS = 1.5;
const MARKINGS_MIN_SCALE = 3;
const MARKING_WIDTH = 0.14;
const STOP_LINE_DEPTH = 0.45;
const SIGN_RADIUS = 0.95;
const SIGN_BORDER = 0.15;
const WALKER_RADIUS = 0.45;

// Parts of a car: x, y, length and width as fractions of its half length and half width; the corners' radius in metres.
const CAR_BODY = [-1, -1, 2, 2, 0.55];
const CAR_WINDSCREEN = [0.16, -0.73, 0.31, 1.46, 0.2];
const CAR_REAR_WINDOW = [-0.69, -0.65, 0.2, 1.3, 0.2];

/** Clears the canvas, and returns a context that draws in the world frame. Its `camera` also has the view's radius. */
function beginFrame(canvas, { x, y, scale, up = -Math.PI / 2 }) {
  const { clientWidth, clientHeight } = canvas;
  canvas.width = clientWidth * devicePixelRatio;
  canvas.height = clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.fillStyle = GROUND_COLOUR;
  context.fillRect(0, 0, canvas.width, canvas.height);

  const deviceScale = devicePixelRatio * scale;
  context.setTransform(deviceScale, 0, 0, deviceScale, canvas.width / 2, canvas.height / 2);
  context.rotate(-up - Math.PI / 2);
  context.translate(-x, -y);
  context.lineJoin = "round";
  const radius = Math.hypot(clientWidth, clientHeight) / 2 / scale + CULLING_MARGIN;
  context.camera = { x, y, scale, radius };
  return context;
}

/** A camera in which the car heads up, `lookAhead` metres below the centre of a view that is `viewHeight` high. */
function chaseCamera(canvas, [x, y, yaw], { viewHeight, lookAhead }) {
  return {
    x: x + lookAhead * Math.cos(yaw),
    y: y + lookAhead * Math.sin(yaw),
    scale: canvas.clientHeight / viewHeight,
    up: yaw,
  };
}

/** A camera that shows these bounds, with a margin on every side. */
function fitCamera(canvas, [minX, minY, maxX, maxY], { marginX, marginY }) {
  const scaleX = canvas.clientWidth / (maxX - minX + 2 * marginX);
  const scaleY = canvas.clientHeight / (maxY - minY + 2 * marginY);
  return { x: (minX + maxX) / 2, y: (minY + maxY) / 2, scale: Math.min(scaleX, scaleY) };
}

/** [minX, minY, maxX, maxY] */
function polylineBounds(polyline) {
  let minX = Infinity;
  let minY = Infinity;
  let maxX = -Infinity;
  let maxY = -Infinity;
  for (let i = 0; i < polyline.length; i += 2) {
    minX = Math.min(minX, polyline[i]);
    maxX = Math.max(maxX, polyline[i]);
    minY = Math.min(minY, polyline[i + 1]);
    maxY = Math.max(maxY, polyline[i + 1]);
  }
  return [minX, minY, maxX, maxY];
}

function strokePolylines(context, polylines, colour, width) {
  context.beginPath();
  for (const polyline of polylines) {
    context.moveTo(polyline[0], polyline[1]);
    for (let i = 2; i + 1 < polyline.length; i += 2) context.lineTo(polyline[i], polyline[i + 1]);
  }
  context.strokeStyle = colour;
  context.lineWidth = width;
  context.stroke();
}

function fillCircles(context, centres, colour, radius) {
  context.fillStyle = colour;
  for (const [x, y] of centres) {
    context.beginPath();
    context.arc(x, y, radius, 0, 2 * Math.PI);
    context.fill();
  }
}

function fillRoundRect(context, rectangle, colour) {
  context.fillStyle = colour;
  context.beginPath();
  context.roundRect(...rectangle);
  context.fill();
}

/** Each lane is [surface kind, width, centre line]. */
function drawLanes(context, town) {
  const { x, y, scale, radius } = context.camera;
  town.laneBounds ??= town.lanes.map(([, , centreLine]) => polylineBounds(centreLine));
  const visibleLanes = town.lanes.filter((_, i) => {
    const [minX, minY, maxX, maxY] = town.laneBounds[i];
    return minX < x + radius && maxX > x - radius && minY < y + radius && maxY > y - radius;
  });
  for (const surface of SURFACES) {
    for (const [kind, width, centreLine] of visibleLanes) {
      if (kind !== surface.kind) continue;
      const drawnWidth = Math.max(width + LANE_OVERLAP, MIN_LANE_PIXELS / scale);
      strokePolylines(context, [centreLine], surface.colour, drawnWidth);
    }
  }
}

/** Each marking is [x0, y0, x1, y1, is yellow]. */
function drawMarkings(context, town) {
  const { x, y, radius } = context.camera;
  const white = [];
  const yellow = [];
  for (const [x0, y0, x1, y1, isYellow] of town.markings) {
    if (Math.hypot(x0 - x, y0 - y) >= radius) continue;
    const segments = isYellow ? yellow : white;
    segments.push([x0, y0, x1, y1]);
  }
  strokePolylines(context, white, WHITE_MARKING_COLOUR, MARKING_WIDTH);
  strokePolylines(context, yellow, YELLOW_MARKING_COLOUR, MARKING_WIDTH);
}

/** Crosswalks' stripes and yield lines' teeth, each a polyline around it. */
function drawPaint(context, town) {
  const { x, y, radius } = context.camera;
  context.fillStyle = PAINT_COLOUR;
  for (const outline of town.paint) {
    if (Math.hypot(outline[0] - x, outline[1] - y) >= radius) continue;
    context.beginPath();
    for (let i = 0; i < outline.length; i += 2) context.lineTo(outline[i], outline[i + 1]);
    context.fill();
  }
}

function fillOctagon(context, x, y, radius, colour) {
  context.fillStyle = colour;
  context.beginPath();
  for (let corner = 0; corner < 8; corner++) {
    const angle = ((corner + 0.5) * Math.PI) / 4;
    context.lineTo(x + radius * Math.cos(angle), y + radius * Math.sin(angle));
  }
  context.fill();
}

/** A light's line has its colour. A stop sign's is white, with an octagon at the lane's right edge. */
function drawStopLines(context, town, lightStates) {
  town.stops.forEach(([x, y, yaw, width, isSign, i]) => {
    if (Math.hypot(x - context.camera.x, y - context.camera.y) >= context.camera.radius) return;
    const dx = (Math.sin(yaw) * width) / 2;
    const dy = (-Math.cos(yaw) * width) / 2;
    const unknownState = isSign ? LIGHT_RED : LIGHT_OFF;
    const colour = LIGHT_COLOURS[lightStates ? (lightStates[i] ?? LIGHT_OFF) : unknownState];
    strokePolylines(context, [[x - dx, y - dy, x + dx, y + dy]], isSign ? SIGN_WHITE : colour, STOP_LINE_DEPTH);
    if (!isSign) return;
    fillOctagon(context, x - dx, y - dy, SIGN_RADIUS, SIGN_WHITE);
    fillOctagon(context, x - dx, y - dy, SIGN_RADIUS - SIGN_BORDER, colour);
  });
}

/** `lightStates` is indexed by stop line, and is null where no one time is drawn. */
function drawTown(context, town, lightStates = null) {
  drawLanes(context, town);
  if (context.camera.scale < MARKINGS_MIN_SCALE) return;
  drawPaint(context, town);
  drawMarkings(context, town);
  drawStopLines(context, town, lightStates);
}

function drawCar(context, [x, y, yaw], [halfLength, halfWidth], colour) {
  function drawPart([back, left, length, width, radius], paint) {
    const rectangle = [back * halfLength, left * halfWidth, length * halfLength, width * halfWidth, radius];
    fillRoundRect(context, rectangle, paint);
  }
  context.save();
  context.translate(x, y);
  context.rotate(yaw);
  drawPart(CAR_BODY, colour);
  drawPart(CAR_WINDSCREEN, CAR_WINDOW_COLOUR);
  drawPart(CAR_REAR_WINDOW, CAR_WINDOW_COLOUR);
  context.restore();
}

/** Each part is [back, front, left, right, colour], in fractions of the half length and half width. */
function drawParts(context, [x, y, yaw], [halfLength, halfWidth], parts) {
  context.save();
  context.translate(x, y);
  context.rotate(yaw);
  context.scale(halfLength, halfWidth);
  for (const [back, front, left, right, colour] of parts) {
    context.fillStyle = colour;
    context.fillRect(back, left, front - back, right - left);
  }
  context.restore();
}

/** A body with no size and model is drawn as the first model of its kind. */
function drawBody(context, [x, y, yaw, kind, halfLength, halfWidth, model], carColour) {
  const look = LOOKS[model] ?? LOOKS.find((each) => each.kind === kind) ?? LOOKS[0];
  const extents = halfLength ? [halfLength, halfWidth] : look.extents;
  if (kind === WALKER_KIND) fillCircles(context, [[x, y]], COLOURS.pink, WALKER_RADIUS);
  else if (look.kind === CAR_KIND) drawCar(context, [x, y, yaw], extents, carColour);
  else drawParts(context, [x, y, yaw], extents, look.parts);
}

/** Each is [x, y, yaw, kind], and perhaps its half length, half width and model. The ego is first, and on top. */
function drawRoadUsers(context, [ego, ...others]) {
  const debris = others.filter(([, , , kind]) => kind === DEBRIS_KIND);
  const standing = others.filter(([, , , kind]) => kind !== DEBRIS_KIND).reverse();
  for (const body of [...debris, ...standing]) drawBody(context, body, COLOURS.blue);
  drawBody(context, ego, EGO_COLOUR);
}

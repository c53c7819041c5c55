// Draws the timeline: a lane for each IPU. A column of pixels shows how its stretch of time divides, so nothing is too short to count.

const PHASES = [
  ["waiting", "pale"],
  ["sync", "grey"],
  ["exchange", "orange"],
  ["link", "purple"],
  ["remote", "yellow"],
  ["compute", "blue"],
];
const endOf = (event) => event.start + sum(PHASES, ([phase]) => event[phase]);

const LANE_LEFT = 56;
const AXIS_HEIGHT = 22;

// The heights of a lane's phases, of its balance below them, and of all of it.
function laneSizes(ipus) {
  const [band, strip, gap] = ipus <= 2 ? [64, 22, 12] : ipus <= 16 ? [24, 8, 7] : [9, 3, 3];
  return { band, strip, pitch: band + 2 + strip + gap };
}

// Turns the cycles from `from` up to `to` into positions on the canvas, and back.
function timeScale(canvas, { from, to }) {
  const width = Math.max(1, canvas.clientWidth - LANE_LEFT);
  const perColumn = (to - from) / width;
  const columnOf = (cycle) => clamp((cycle - from) / perColumn, 0, width);
  const cycleAt = (x) => from + clamp(x - LANE_LEFT, 0, width) * perColumn;
  return { from, to, width, perColumn, columnOf, cycleAt };
}

// For each column, the share of each phase, and the share in which the average tile computes.
function columnsOf(events, steps, scale) {
  const phases = PHASES.map(() => new Float64Array(scale.width));
  const busy = new Float64Array(scale.width);

  function add(sums, start, end, weight) {
    const left = scale.columnOf(start);
    const right = scale.columnOf(end);
    for (let column = Math.floor(left); column < right; column++) {
      sums[column] += weight * (Math.min(right, column + 1) - Math.max(left, column));
    }
  }

  for (const event of events) {
    let start = event.start;
    PHASES.forEach(([phase], row) => {
      add(phases[row], start, start + event[phase], 1);
      start += event[phase];
    });
    add(busy, start - event.compute, start, steps[event.step].balance ?? 0);
  }
  return { phases, busy };
}

function drawLane(context, { phases, busy }, top, { band, strip }, colours) {
  const filled = new Float64Array(busy.length);
  for (let row = PHASES.length - 1; row >= 0; row--) {
    context.fillStyle = colours[PHASES[row][1]];
    phases[row].forEach((share, x) => {
      filled[x] += share;
      if (share > 0) context.fillRect(LANE_LEFT + x, top + band * (1 - filled[x]), 1, band * share);
    });
  }
  const bottom = top + band + 2 + strip;
  context.fillStyle = colours.page;
  context.fillRect(LANE_LEFT, bottom - strip, busy.length, strip);
  context.fillStyle = colours.sky;
  busy.forEach((share, x) => share > 0 && context.fillRect(LANE_LEFT + x, bottom, 1, (-strip * share) / phases.at(-1)[x]));
}

function drawAxis(context, scale, top) {
  const rough = 110 * scale.perColumn;
  const round = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough)));
  const tick = Math.max(1, round.find((step) => step >= rough));
  const label = scale.to / tick > 1000 ? grouped : compact;
  context.fillText("cycles", 0, top + 12);
  for (let cycle = Math.ceil(scale.from / tick) * tick; scale.columnOf(cycle) < scale.width - 40; cycle += tick) {
    const x = LANE_LEFT + scale.columnOf(cycle);
    context.fillRect(Math.round(x), top - 2, 1, 14);
    context.fillText(label(cycle), x + 4, top + 12);
  }
}

// The `chosen` event gets a frame, and the other `marked` ones a bar.
function drawLanes(canvas, { lanes, steps, range, chosen, marked }) {
  const sizes = laneSizes(lanes.length);
  const context = surface(canvas, lanes.length * sizes.pitch + AXIS_HEIGHT);
  const scale = timeScale(canvas, range);
  const names = [...PHASES.map(([, name]) => name), "page", "sky", "faint", "ink"];
  const colours = Object.fromEntries(names.map((name) => [name, colour(name)]));
  lanes.forEach((events, ipu) => {
    const top = ipu * sizes.pitch + 2;
    drawLane(context, columnsOf(events, steps, scale), top, sizes, colours);
    context.fillStyle = colours.faint;
    context.fillText(`IPU ${ipu}`, 0, top + sizes.band / 2 + 5);
  });
  drawAxis(context, scale, lanes.length * sizes.pitch);

  const isInSight = (event) => endOf(event) > range.from && event.start < range.to;
  const left = (event) => LANE_LEFT + scale.columnOf(event.start);
  const width = (event) => Math.max(2, scale.columnOf(endOf(event)) - scale.columnOf(event.start));
  Object.assign(context, { fillStyle: colours.ink, strokeStyle: colours.ink, lineWidth: 2 });
  for (const event of marked.filter(isInSight)) {
    context.fillRect(left(event), event.ipu * sizes.pitch + sizes.band + 1, width(event), 4);
  }
  if (chosen && isInSight(chosen)) {
    context.strokeRect(left(chosen), chosen.ipu * sizes.pitch + 1, width(chosen), sizes.band + sizes.strip + 4);
  }
}

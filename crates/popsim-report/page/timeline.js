// A lane for each IPU. A column of pixels shows how its stretch of time divides, so nothing is too short to count.

const PHASES = [
  ["waiting", "pale"],
  ["sync", "grey"],
  ["exchange", "orange"],
  ["link", "purple"],
  ["remote", "yellow"],
  ["compute", "blue"],
];
const endOf = (event) => event.start + sum(PHASES, ([phase]) => event[phase]);

// The cycles of each phase in each of `width` columns, and last, the compute cycles weighted by their balance.
function columnsOf(events, steps, [from, to], width) {
  const [perColumn, sums] = [(to - from) / width, [...PHASES, "balance"].map(() => new Float64Array(width))];
  const add = (row, start, end, weight) => {
    const [left, right] = [start, end].map((cycle) => clamp((cycle - from) / perColumn, 0, width));
    for (let column = Math.floor(left); column < right; column++) {
      sums[row][column] += weight * (Math.min(right, column + 1) - Math.max(left, column));
    }
  };
  for (const event of events) {
    let start = event.start;
    PHASES.forEach(([phase], row) => add(row, start, (start += event[phase]), 1));
    add(PHASES.length, start - event.compute, start, steps[event.step].balance ?? 0);
  }
  return sums;
}

function timelineSection({ timeline, steps, ipus }) {
  const [canvas, LEFT, AXIS] = [byId("lanes"), 56, 22];
  const lanes = ipus.map(() => []);
  timeline.forEach((event) => lanes[event.ipu].push(event));
  const [band, strip, gap] = ipus.length <= 2 ? [64, 22, 12] : ipus.length <= 16 ? [24, 8, 7] : [9, 3, 3];
  const [pitch, end] = [band + 2 + strip + gap, Math.max(1, most(timeline, endOf))];
  const work = (event) => endOf(event) - event.start - event.waiting;
  let [view, dragStart] = [[0, end], undefined];
  let chosen = timeline.reduce((longest, event) => (work(event) > work(longest) ? event : longest), timeline[0]);
  const width = () => Math.max(1, canvas.clientWidth - LEFT);
  const xOf = (cycle) => LEFT + ((cycle - view[0]) / (view[1] - view[0])) * width();
  const cycleAt = (x) => view[0] + clamp((x - LEFT) / width(), 0, 1) * (view[1] - view[0]);

  function draw() {
    const context = surface(canvas, lanes.length * pitch + AXIS);
    const [colours, faint, sky] = [PHASES.map(([, name]) => colour(name)), colour("faint"), colour("sky")];
    lanes.forEach((events, ipu) => {
      const [sums, top] = [columnsOf(events, steps, view, width()), ipu * pitch + 2];
      const filled = new Float64Array(width());
      for (let row = PHASES.length - 1; row >= 0; row--) {
        context.fillStyle = colours[row];
        sums[row].forEach((share, x) => share && context.fillRect(LEFT + x, top + band * (1 - (filled[x] += share)), 1, band * share));
      }
      context.fillStyle = colour("page");
      context.fillRect(LEFT, top + band + 2, width(), strip);
      context.fillStyle = sky;
      sums[PHASES.length].forEach((busy, x) => busy && context.fillRect(LEFT + x, top + band + 2 + strip, 1, (-strip * busy) / sums[PHASES.length - 1][x]));
      context.fillStyle = faint;
      context.fillText(`IPU ${ipu}`, 0, top + band / 2 + 5);
    });
    const rough = (view[1] - view[0]) / (width() / 110);
    const tick = Math.max(1, [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((step) => step >= rough));
    const label = view[1] / tick > 1000 ? grouped : compact;
    context.fillText("cycles", 0, lanes.length * pitch + 12);
    for (let cycle = Math.ceil(view[0] / tick) * tick; cycle <= view[1] && xOf(cycle) < LEFT + width() - 40; cycle += tick) {
      context.fillRect(Math.round(xOf(cycle)), lanes.length * pitch - 2, 1, 14);
      context.fillText(label(cycle), xOf(cycle) + 4, lanes.length * pitch + 12);
    }
    if (chosen && endOf(chosen) > view[0] && chosen.start < view[1]) {
      const [left, right] = [chosen.start, endOf(chosen)].map((cycle) => clamp(xOf(cycle), LEFT, LEFT + width()));
      Object.assign(context, { strokeStyle: colour("ink"), lineWidth: 2 }).strokeRect(left, chosen.ipu * pitch + 1, right - left, band + strip + 4);
    }
  }

  function show(middle, span) {
    const half = clamp(span, Math.min(20, end), end) / 2;
    view = [-half, half].map((offset) => clamp(middle, half, end - half) + offset);
    draw();
  }
  const zoom = (factor) => () => {
    const middle = chosen && (chosen.start + endOf(chosen)) / 2;
    show(middle > view[0] && middle < view[1] ? middle : (view[0] + view[1]) / 2, (view[1] - view[0]) * factor);
  };
  function choose(event) {
    if (!event) return;
    chosen = event;
    const { name, balance, tiles } = steps[event.step];
    const phases = PHASES.filter(([phase]) => event[phase] > 0).map(([phase]) => key(phase, `${phase} ${grouped(event[phase])}`));
    const others = event.merged > 1 ? ` and ${grouped(event.merged - 1)} shorter steps` : "";
    const spread = balance === null ? [] : [key("balance", `balance ${percent(balance)}, on ${grouped(tiles)} tiles`)];
    const where = `${others}, on IPU ${event.ipu} from cycle ${grouped(event.start)}`;
    byId("event").replaceChildren(element("b", {}, name), where, element("br"), ...phases, ...spread);
    const isOutside = endOf(event) <= view[0] || event.start >= view[1];
    show(isOutside ? (event.start + endOf(event)) / 2 : (view[0] + view[1]) / 2, view[1] - view[0]);
  }
  const eventAt = (ipu, cycle) => lanes[ipu]?.findLast(({ start }) => start <= cycle);
  const along = (by) => () => chosen && choose(lanes[chosen.ipu][lanes[chosen.ipu].indexOf(chosen) + by]);
  const across = (by) => () => chosen && choose(eventAt(chosen.ipu + by, (chosen.start + endOf(chosen)) / 2));
  const showAll = () => show(0, end);

  canvas.onpointerdown = ({ offsetX, pointerId }) => {
    dragStart = offsetX;
    canvas.setPointerCapture(pointerId);
  };
  canvas.onpointerup = ({ offsetX, offsetY }) => {
    const [a, b] = [cycleAt(dragStart ?? offsetX), cycleAt(offsetX)];
    if (Math.abs(offsetX - dragStart) > 5) show((a + b) / 2, Math.abs(a - b));
    else choose(eventAt(Math.floor(offsetY / pitch), b));
    dragStart = undefined;
  };
  canvas.ondblclick = byId("zoom-all").onclick = showAll;
  byId("zoom-in").onclick = zoom(1 / 3);
  byId("zoom-out").onclick = zoom(3);
  onKeys(canvas, { ArrowLeft: along(-1), ArrowRight: along(1), ArrowUp: across(-1), ArrowDown: across(1), "+": zoom(1 / 3), "=": zoom(1 / 3), "-": zoom(3), 0: showAll });
  const present = PHASES.filter(([phase]) => timeline.some((event) => event[phase] > 0)).reverse();
  byId("timeline-keys").append(...present.map(([phase]) => key(phase, phase)), key("balance", "tile balance"));
  choose(chosen);
  return draw;
}

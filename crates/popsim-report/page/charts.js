// The line and area charts, which uPlot draws.

const charts = new Map();
// The distances that ticks may have.
const WHOLE_STEPS = [...Array(12).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
const BINARY_STEPS = [...Array(64).keys()].map((power) => 2 ** power);

// `series` have a `label`, a `colour` and `values`. Those with `area` are stacked in order, and the others are lines.
// `marked` gives the position to draw a rule at, and `choose` hears of a click.
function chart(container, { x, first = 0, series, show = size, height = 230, marked, choose }) {
  charts.get(container.id)?.destroy();
  const count = series[0].values.length;
  let below = new Array(count).fill(0);
  const stacked = series.map(({ area, values }) => (area ? (below = below.map((base, at) => base + values[at])) : values));
  // The top of the stack is drawn first, and the lower parts over it.
  const order = series.map((_, number) => number).sort((a, b) => (series[b].area ? b : -1) - (series[a].area ? a : -1));
  const axis = { stroke: colour("faint"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false }, font: "12px system-ui, sans-serif" };
  const isBytes = show === size;
  const style = (number) => {
    const { label, area, values, dash, colour: name } = series[number];
    return {
      label,
      dash,
      stroke: colour(name),
      fill: area ? colour(name) : undefined,
      width: area ? 0 : 1.5,
      paths: area ? uPlot.paths.stepped({ align: 1 }) : undefined,
      points: { show: count === 1, size: 7 },
      value: (_plot, _stacked, _series, at) => (at === null || values[at] === null ? "" : show(values[Math.min(at, count - 1)])),
    };
  };
  // An area's last step needs a point at which to end.
  const hasAreas = series.some(({ area }) => area);
  const closed = (values) => (hasAreas ? [...values, values.at(-1)] : values);
  const rule = (plot) => {
    const at = Math.round(plot.valToPos(marked() + 0.5, "x", true));
    if (at < plot.bbox.left || at > plot.bbox.left + plot.bbox.width) return;
    plot.ctx.fillStyle = colour("ink");
    plot.ctx.fillRect(at, plot.bbox.top, devicePixelRatio, plot.bbox.height);
  };
  const indexAt = (plot, left) => clamp(Math.floor(plot.posToVal(left, "x")), 0, count - 1);
  const settings = {
    width: container.clientWidth,
    height,
    cursor: { y: false, drag: { x: false, y: false }, points: { show: false }, dataIdx: hasAreas ? (plot) => indexAt(plot, plot.cursor.left) : undefined },
    scales: { x: { time: false }, y: isBytes ? { range: (_plot, _low, high) => [0, 1.05 * high || 1] } : {} },
    axes: [
      { ...axis, size: 28, grid: { show: false }, incrs: WHOLE_STEPS },
      { ...axis, size: 74, values: (_plot, ticks) => ticks.map((tick) => show(tick).replace(".0 ", " ")), ...(isBytes && { incrs: BINARY_STEPS }) },
    ],
    series: [{ label: x, value: (_plot, value) => (value === null ? "" : grouped(value)) }, ...order.map(style)],
    hooks: { draw: marked ? [rule] : [] },
  };
  const positions = Array.from({ length: count + hasAreas }, (_, at) => first + at);
  const plot = new uPlot(settings, [positions, ...order.map((number) => closed(stacked[number]))], container);
  if (choose) plot.over.addEventListener("click", (event) => choose(indexAt(plot, event.offsetX)));
  charts.set(container.id, plot);
  return plot;
}

const limitLine = ({ memory }, label = "limit") => ({
  label,
  colour: "ink",
  dash: [6, 4],
  values: memory.tiles.map(() => memory.tile_bytes),
});

function drawBothTiles(profiles) {
  const count = most(profiles, ({ memory }) => memory.tiles.length);
  const padded = (line) => ({ ...line, values: Array.from({ length: count }, (_, tile) => line.values[tile] ?? null) });
  const totals = (side, label, name) => ({ label, colour: name, values: profiles[side].memory.tiles.map((tile) => tile.total) });
  const series = [totals(0, "memory of A", "blue"), totals(1, "of B", "orange"), limitLine(profiles[0], "limit of A")];
  chart(byId("both-tiles"), { x: "tile", series: series.map(padded), height: 200 });
}

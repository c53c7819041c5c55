// The map of the tiles: a grid for each IPU.

const IPU_GAP = 10;

// Where each tile lies on a canvas of this width.
function chipLayout(target, width) {
  const perIpu = target.tiles_per_ipu;
  const columns = Math.ceil(Math.sqrt(perIpu * 1.43));
  const rows = Math.ceil(perIpu / columns);
  const across = Math.ceil(Math.sqrt(target.ipus));
  const heading = target.ipus > 1 ? 18 : 0;
  const cell = clamp((width - IPU_GAP * (across - 1)) / across / columns, 0.1, 48);
  const pitch = { x: columns * cell + IPU_GAP, y: rows * cell + heading + IPU_GAP };
  const corner = (ipu) => ({ x: (ipu % across) * pitch.x, y: Math.floor(ipu / across) * pitch.y + heading });

  function place(tile) {
    const { x, y } = corner(Math.floor(tile / perIpu));
    const within = tile % perIpu;
    return { x: x + (within % columns) * cell, y: y + Math.floor(within / columns) * cell };
  }

  function tileAt(x, y) {
    const ipu = Math.floor(y / pitch.y) * across + Math.floor(x / pitch.x);
    const column = Math.floor((x - corner(ipu).x) / cell);
    const within = Math.floor((y - corner(ipu).y) / cell) * columns + column;
    const exists = ipu < target.ipus && column >= 0 && column < columns && within >= 0 && within < perIpu;
    return exists ? ipu * perIpu + within : undefined;
  }

  const height = corner(target.ipus - 1).y + rows * cell + 2;
  return { columns, corner, place, tileAt, height, side: cell > 7 ? cell - 1 : cell + 0.5 };
}

// The colours from the least to the most of some amounts. The map and its key both come from it.
function ramp(amounts, names) {
  const high = most(amounts, (amount) => amount);
  const low = high - most(amounts, (amount) => high - amount);
  const [from, to] = names.map((name) => colour(name).match(/\d+/g).map(Number));

  function paint(amount) {
    const share = high > low ? (amount - low) / (high - low) : 0.5;
    return `rgb(${from.map((channel, at) => Math.round(channel + share * (to[at] - channel)))})`;
  }

  function showKey(container, label) {
    const swatch = element("i", { style: `background:linear-gradient(to right, ${paint(low)}, ${paint(high)})` });
    container.replaceChildren(label, size(low), swatch, size(high));
    container.hidden = amounts.length === 0;
  }
  return { paint, showKey };
}

function drawChip({ target, memory }, part, chosen) {
  const layout = chipLayout(target, byId("chip").clientWidth);
  const { side } = layout;
  const context = surface(byId("chip"), layout.height);
  const amounts = memory.tiles.map((tile) => tile[part]);
  const isOver = (amount) => part === "total" && amount > memory.tile_bytes;
  const within = ramp(amounts.filter((amount) => !isOver(amount)), ["low", "high"]);
  const over = ramp(amounts.filter(isOver), ["alarm-low", "alarm"]);
  within.showKey(byId("scale"), "");
  over.showKey(byId("over-scale"), "× over the limit: ");

  context.strokeStyle = colour("panel");
  amounts.forEach((amount, tile) => {
    const { x, y } = layout.place(tile);
    context.fillStyle = (isOver(amount) ? over : within).paint(amount);
    context.fillRect(x, y, side, side);
    if (isOver(amount) && side > 5) {
      const arm = side / 2;
      context.stroke(new Path2D(`M${x + arm / 2} ${y + arm / 2}l${arm} ${arm}m0 ${-arm}l${-arm} ${arm}`));
    }
  });

  context.fillStyle = colour("faint");
  for (let ipu = 0; target.ipus > 1 && ipu < target.ipus; ipu++) {
    context.fillText(`IPU ${ipu}`, layout.corner(ipu).x, layout.corner(ipu).y - 5);
  }
  const { x, y } = layout.place(chosen);
  for (const [lineWidth, name] of [[5, "panel"], [2, "ink"]]) {
    Object.assign(context, { lineWidth, strokeStyle: colour(name) });
    context.strokeRect(x - 1, y - 1, side + 2, side + 2);
  }
}

function connectChip({ target }, chosen, choose) {
  const canvas = byId("chip");
  const layout = () => chipLayout(target, canvas.clientWidth);
  const move = (by) => () => choose(chosen() + by);
  canvas.onclick = ({ offsetX, offsetY }) => choose(layout().tileAt(offsetX, offsetY) ?? chosen());
  onKeys(canvas, {
    ArrowLeft: move(-1),
    ArrowRight: move(1),
    ArrowUp: move(-layout().columns),
    ArrowDown: move(layout().columns),
    PageUp: move(-target.tiles_per_ipu),
    PageDown: move(target.tiles_per_ipu),
    Home: move(-Infinity),
    End: move(Infinity),
  });
}

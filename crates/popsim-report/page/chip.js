// The map of the tiles: a grid for each IPU.

function chipMap({ target, memory }, chosen, choose) {
  const [canvas, perIpu] = [byId("chip"), target.tiles_per_ipu];
  const columns = Math.ceil(Math.sqrt(perIpu * 1.43));
  const [rows, across] = [Math.ceil(perIpu / columns), Math.ceil(Math.sqrt(target.ipus))];
  const [GAP, heading] = [10, target.ipus > 1 ? 18 : 0];
  let cell = 1;
  const corner = (ipu) => [(ipu % across) * (columns * cell + GAP), Math.floor(ipu / across) * (rows * cell + heading + GAP) + heading];
  function place(tile) {
    const [[left, top], within] = [corner(Math.floor(tile / perIpu)), tile % perIpu];
    return [left + (within % columns) * cell, top + Math.floor(within / columns) * cell];
  }

  canvas.onclick = ({ offsetX, offsetY }) => {
    for (let ipu = 0; ipu < target.ipus; ipu++) {
      const [left, top] = corner(ipu);
      const [column, row] = [Math.floor((offsetX - left) / cell), Math.floor((offsetY - top) / cell)];
      if (column >= 0 && column < columns && row >= 0 && row * columns + column < perIpu) choose(ipu * perIpu + row * columns + column);
    }
  };
  const move = (by) => () => choose(chosen() + by);
  onKeys(canvas, {
    ArrowLeft: move(-1),
    ArrowRight: move(1),
    ArrowUp: move(-columns),
    ArrowDown: move(columns),
    PageUp: move(-perIpu),
    PageDown: move(perIpu),
    Home: move(-Infinity),
    End: move(Infinity),
  });

  return function draw(part) {
    cell = clamp((canvas.clientWidth - GAP * (across - 1)) / across / columns, 0.1, 48);
    const context = surface(canvas, corner(target.ipus - 1)[1] + rows * cell + 2);
    const high = most(memory.tiles, (tile) => tile[part]);
    const low = high - most(memory.tiles, (tile) => high - tile[part]);
    byId("scale-low").textContent = size(low);
    byId("scale-high").textContent = size(high);
    const [within, over] = [["low", "high"], ["alarm-low", "alarm"]].map((ends) => ends.map((name) => colour(name).match(/\d+/g).map(Number)));
    const [panel, ink, side] = [colour("panel"), colour("ink"), cell > 7 ? cell - 1 : cell + 0.5];
    memory.tiles.forEach((tile, number) => {
      const [[x, y], share] = [place(number), high > low ? (tile[part] - low) / (high - low) : 0.5];
      const isOver = part === "total" && tile.total > memory.tile_bytes;
      const [from, to] = isOver ? over : within;
      context.fillStyle = `rgb(${from.map((channel, at) => channel + share * (to[at] - channel))})`;
      context.fillRect(x, y, side, side);
      if (isOver && side > 5) {
        context.strokeStyle = panel;
        context.stroke(new Path2D(`M${x + side / 4} ${y + side / 4}l${side / 2} ${side / 2}m0 ${-side / 2}l${-side / 2} ${side / 2}`));
      }
    });
    context.fillStyle = colour("faint");
    for (let ipu = 0; heading > 0 && ipu < target.ipus; ipu++) context.fillText(`IPU ${ipu}`, corner(ipu)[0], corner(ipu)[1] - 5);
    const [x, y] = place(chosen());
    for (const [width, style] of [[5, panel], [2, ink]]) {
      Object.assign(context, { lineWidth: width, strokeStyle: style }).strokeRect(x - 1, y - 1, side + 2, side + 2);
    }
  };
}

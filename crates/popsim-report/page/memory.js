// Memory by tile, and what is on the chosen one.

const PARTS = [
  ["always_live", "always live", "blue"],
  ["temporaries", "temporaries", "orange"],
  ["code", "code", "sky"],
  ["exchange_code", "exchange code", "yellow"],
  ["vertex_state", "vertex state", "purple"],
  ["stack", "stacks", "grey"],
];

const chosenTile = ({ memory }) => viewNumber("tile", 0, memory.tiles.length - 1, memory.fullest_tile);

// The tensors that have bytes on the tiles from `first` up to `end`, each with just those bytes.
function tensorsOn(memory, first, end) {
  return memory.tensors.flatMap((tensor) => {
    const bytes = sum(memory.spreads[tensor.spread], ([offset, count, each]) => {
      const start = tensor.first_tile + offset;
      return each * Math.max(0, Math.min(end, start + count) - Math.max(first, start));
    });
    return bytes > 0 ? [{ ...tensor, bytes }] : [];
  });
}

function showTile(memory, number) {
  const tile = memory.tiles[number];
  const excess = tile.total - memory.tile_bytes;
  const over = excess > 0 ? `, ${grouped(excess)} over` : "";
  const width = Math.max(tile.total, memory.tile_bytes);
  byId("tile").value = number;
  byId("tile-total").textContent = `${grouped(tile.total)} of ${grouped(memory.tile_bytes)} bytes${over}`;
  byId("tile-reach").textContent = `It uses ${grouped(memory.tile_used[number])} and spans ${grouped(memory.tile_spans[number])}.`;
  byId("tile-bar").replaceChildren(...segments(PARTS.map(([part]) => [part, tile[part] / width])));
  byId("tile-parts").replaceChildren(...PARTS.map(([part, label]) => key(part, `${label} ${size(tile[part])}`)));

  const tensors = tensorsOn(memory, number, number + 1);
  const peak = peakOf(liveBytes(tensors, memory.moments.length));
  const when = viewChoice("when", ["peak", "all"]);
  byId("tile-scope").value = when;
  fillTensors(byId("tile-contents"), when === "peak" ? liveAt(tensors, peak) : tensors);
}

function memorySection(profile) {
  const { memory } = profile;
  const parts = [["total", "all memory"], ...PARTS];
  const chosen = () => chosenTile(profile);
  // Live memory then finds the peak of the new tile.
  const choose = (tile) => change({ tile: clamp(tile, 0, memory.tiles.length - 1), step: undefined });

  byId("part").append(...options(parts));
  byId("part").onchange = ({ target }) => change({ part: target.value });
  byId("tile").max = memory.tiles.length - 1;
  byId("tile").oninput = ({ target }) => Number.isInteger(target.valueAsNumber) && choose(target.valueAsNumber);
  byId("tile-scope").onchange = ({ target }) => change({ when: target.value });
  byId("fullest-tile").onclick = () => choose(memory.fullest_tile);
  connectChip(profile, chosen, choose);

  const area = ([part, label, name]) => ({ label, colour: name, area: true, values: memory.tiles.map((tile) => tile[part]) });
  const series = [...PARTS.map(area), limitLine(profile)];
  follow([], () => chart(byId("tiles-chart"), { x: "tile", series, height: 200, marked: chosen, choose }));
  follow(["tile", "when"], () => showTile(memory, chosen()));
  follow(["tile", "part"], () => {
    byId("part").value = viewChoice("part", parts.map(([part]) => part));
    drawChip(profile, byId("part").value, chosen());
    charts.get("tiles-chart").redraw(false);
  });
}

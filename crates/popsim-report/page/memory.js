// Memory by tile, and what is on the chosen one.

const PARTS = [
  ["always_live", "always live", "blue"],
  ["temporaries", "temporaries", "orange"],
  ["code", "code", "sky"],
  ["exchange_code", "exchange code", "yellow"],
  ["vertex_state", "vertex state", "purple"],
  ["stack", "stacks", "grey"],
];

// The tensors that have bytes on a tile, each with just those bytes.
function tensorsOn(memory, tile) {
  const bytesOf = ({ first_tile: first, spread }) =>
    memory.spreads[spread].find(([offset, count]) => tile >= first + offset && tile < first + offset + count)?.[2];
  return memory.tensors.flatMap((tensor) => {
    const bytes = bytesOf(tensor);
    return bytes ? [{ ...tensor, bytes }] : [];
  });
}

function fillTensors(container, tensors) {
  const spans = (live) => live.slice(0, 2).map(([first, last]) => (first === last ? first : `${first}–${last}`));
  const columns = [
    { head: "Tensor", className: "name", cell: ({ name }) => path(name) },
    { head: "Bytes", className: "number", cell: ({ bytes }) => grouped(bytes) },
    { head: "Live at steps", className: "number", cell: ({ live }) => (live ? spans(live).join(", ") + (live.length > 2 ? ", …" : "") : "always") },
  ];
  fillTable(container, columns, tensors.toSorted((a, b) => b.bytes - a.bytes));
}

// `onChoice` hears of each tile that is chosen, with its tensors.
function memorySection(profile, onChoice) {
  const { memory } = profile;
  let [chosen, plot] = [memory.fullest_tile, undefined];
  const drawChip = chipMap(profile, () => chosen, choose);

  function choose(number) {
    chosen = clamp(number, 0, memory.tiles.length - 1);
    const [tile, tensors] = [memory.tiles[chosen], tensorsOn(memory, chosen)];
    const over = tile.total > memory.tile_bytes ? `, ${grouped(tile.total - memory.tile_bytes)} over` : "";
    byId("tile").value = chosen;
    byId("tile-total").textContent = `${grouped(tile.total)} of ${grouped(memory.tile_bytes)} bytes${over}`;
    byId("tile-reach").textContent = `It uses ${grouped(memory.tile_used[chosen])} and spans ${grouped(memory.tile_spans[chosen])}.`;
    byId("tile-bar").replaceChildren(...segments(PARTS.map(([part]) => [part, tile[part] / Math.max(tile.total, memory.tile_bytes)])));
    byId("tile-parts").replaceChildren(...PARTS.map(([part, label]) => key(part, `${label} ${size(tile[part])}`)));
    const peak = peakOf(liveBytes(tensors, memory.moments.length));
    fillTensors(byId("tile-contents"), byId("tile-scope").value === "peak" ? liveAt(tensors, peak) : tensors);
    drawChip(byId("part").value);
    plot?.redraw(false);
    onChoice(chosen, tensors);
  }

  byId("part").append(...[["total", "all memory"], ...PARTS].map(([value, label]) => element("option", { value }, label)));
  byId("part").onchange = () => drawChip(byId("part").value);
  byId("over-key").hidden = profile.fits;
  byId("tile").max = memory.tiles.length - 1;
  byId("tile").oninput = ({ target }) => Number.isInteger(target.valueAsNumber) && choose(target.valueAsNumber);
  byId("tile-scope").onchange = () => choose(chosen);
  byId("fullest-tile").onclick = () => choose(memory.fullest_tile);
  choose(chosen);

  const areas = PARTS.map(([part, label, name]) => ({ label, colour: name, area: true, values: memory.tiles.map((tile) => tile[part]) }));
  return () => {
    drawChip(byId("part").value);
    plot = chart(byId("tiles-chart"), { x: "tile", series: [...areas, limitLine(profile)], height: 200, marked: () => chosen, choose });
  };
}

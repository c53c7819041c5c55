// Live memory over the program, on all tiles or on the chosen one.

// The bytes of the temporaries that are live at each moment.
function liveBytes(tensors, moments) {
  const changes = new Array(moments + 1).fill(0);
  for (const { bytes, live } of tensors) {
    for (const [first, last] of live ?? []) {
      changes[first] += bytes;
      changes[last + 1] -= bytes;
    }
  }
  let level = 0;
  return changes.slice(0, moments).map((change) => (level += change));
}

const peakOf = (levels) => levels.indexOf(most(levels, (level) => level));
const liveAt = (tensors, moment) => tensors.filter(({ live }) => live?.some(([first, last]) => first <= moment && moment <= last) ?? true);

function liveSection({ memory, steps }) {
  const moments = Math.max(1, memory.moments.length);
  let [onTile, tensors, levels, always, moment, plot] = [[], [], [], 0, 0, undefined];

  function choose(number) {
    moment = number;
    const name = steps[memory.moments[moment]]?.name ?? "between steps";
    const total = `${size(always + levels[moment])} live, of which ${size(levels[moment])} is temporary`;
    byId("moment").value = moment;
    byId("moment").ariaValueText = `${moment}: ${name}`;
    byId("moment-name").replaceChildren(element("b", {}, `Step ${moment}: ${total}`), element("br"), name);
    fillTensors(byId("live-tensors"), liveAt(tensors, moment));
    plot?.redraw(false);
  }
  const choosePeak = () => choose(peakOf(levels));
  function draw() {
    const series = [
      { label: "always live", colour: "blue", area: true, values: levels.map(() => always) },
      { label: "temporaries", colour: "orange", area: true, values: levels },
    ];
    plot = chart(byId("live-chart"), { x: "step", series, height: 260, marked: () => moment, choose });
  }
  function measure() {
    tensors = byId("live-scope").value === "all" ? memory.tensors : onTile;
    [levels, always] = [liveBytes(tensors, moments), sum(tensors, ({ live, bytes }) => (live ? 0 : bytes))];
    choosePeak();
    draw();
  }

  byId("moment").max = moments - 1;
  byId("moment").oninput = ({ target }) => choose(target.valueAsNumber);
  byId("peak-moment").onclick = choosePeak;
  byId("live-scope").onchange = measure;
  measure();
  return {
    draw,
    showTile(tile, itsTensors) {
      onTile = itsTensors;
      byId("live-scope").options[1].textContent = `tile ${tile}`;
      if (byId("live-scope").value === "tile") measure();
    },
  };
}

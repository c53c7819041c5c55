// Live memory over the program, on the chosen tile, on its IPU, or on all tiles.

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

// The tiles of each scope, from the first up to the end. Replicas run at the same time, so "all" has their sum.
function liveScopes(profile) {
  const perIpu = profile.target.tiles_per_ipu;
  const tile = chosenTile(profile);
  const ipu = Math.floor(tile / perIpu);
  const all = { label: "all tiles", first: 0, end: profile.memory.tiles.length };
  const ofIpu = profile.target.ipus > 1 && { ipu: { label: `IPU ${ipu}`, first: ipu * perIpu, end: (ipu + 1) * perIpu } };
  return { all, ...ofIpu, tile: { label: `tile ${tile}`, first: tile, end: tile + 1 } };
}

function liveSection(profile) {
  const { memory, steps } = profile;
  const moments = Math.max(1, memory.moments.length);
  const choose = (step) => change({ step });
  let measured;
  const moment = () => viewNumber("step", 0, moments - 1, measured.peak);

  function measure() {
    const scopes = liveScopes(profile);
    // What does not fit is one tile, and its peak need not be that of all.
    const scope = viewChoice("on", Object.keys(scopes), profile.fits ? "all" : "tile");
    byId("live-scope").replaceChildren(...options(Object.entries(scopes).map(([name, { label }]) => [name, label])));
    byId("live-scope").value = scope;

    const tensors = tensorsOn(memory, scopes[scope].first, scopes[scope].end);
    const levels = liveBytes(tensors, moments);
    const always = sum(tensors, ({ live, bytes }) => (live ? 0 : bytes));
    measured = { tensors, levels, always, peak: peakOf(levels) };
    const series = [
      { label: "always live", colour: "blue", area: true, values: levels.map(() => always) },
      { label: "temporaries", colour: "orange", area: true, values: levels },
    ];
    chart(byId("live-chart"), { x: "step", series, height: 260, marked: moment, choose });
    showMoment();
  }

  function showMoment() {
    const { tensors, levels, always } = measured;
    const now = moment();
    const name = steps[memory.moments[now]]?.name ?? "between steps";
    const total = `${size(always + levels[now])} live, of which ${size(levels[now])} is temporary`;
    byId("moment").value = now;
    byId("moment").ariaValueText = `${now}: ${name}`;
    byId("moment-name").replaceChildren(element("b", {}, `Step ${now}: ${total}`), element("br"), name);
    fillTensors(byId("live-tensors"), liveAt(tensors, now));
    charts.get("live-chart").redraw(false);
  }

  byId("moment").max = moments - 1;
  byId("moment").oninput = ({ target }) => choose(target.valueAsNumber);
  byId("peak-moment").onclick = () => choose(undefined);
  byId("live-scope").onchange = ({ target }) => change({ on: target.value, step: undefined });
  follow(["tile", "on"], measure);
  follow(["step"], showMoment);
}

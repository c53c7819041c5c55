// The timeline's controls: choosing a step, zooming and panning.

const MIN_CYCLES_SHOWN = 20;
const ZOOM = 3;

const workOf = (event) => endOf(event) - event.start - event.waiting;
const middleOf = (event) => (event.start + endOf(event)) / 2;
const longestOf = (events) => events.reduce((longest, event) => (workOf(event) > workOf(longest) ? event : longest), events[0]);

function describeEvent(event, { name, balance, tiles }) {
  const phases = PHASES.filter(([phase]) => event[phase] > 0).map(([phase]) => key(phase, `${phase} ${grouped(event[phase])}`));
  const others = event.merged > 1 ? ` and ${grouped(event.merged - 1)} shorter steps` : "";
  const spread = balance === null ? [] : [key("balance", `balance ${percent(balance)}, on ${grouped(tiles)} tiles`)];
  const where = `${others}, on IPU ${event.ipu} from cycle ${grouped(event.start)}`;
  return [element("b", {}, name), where, element("br"), ...phases, ...spread];
}

// The stretch of a run of `end` cycles that is shown, and the ways to move it.
function timeWindow(end) {
  const least = Math.min(MIN_CYCLES_SHOWN, end);

  function range() {
    const from = viewNumber("from", 0, end - least, 0);
    const to = viewNumber("to", from + least, end, end);
    return { from, to, span: to - from };
  }

  function bounds(start, length) {
    const span = Math.round(clamp(length, least, end));
    const from = Math.round(clamp(start, 0, end - span));
    return span === end ? { from: undefined, to: undefined } : { from, to: from + span };
  }

  const show = (start, length) => change(bounds(start, length));
  // The cycle `fixed` stays where it is on the screen.
  const zoom = (factor, fixed) => show(fixed - (fixed - range().from) * factor, range().span * factor);
  const pan = (share) => show(range().from + share * range().span, range().span);
  const has = (event) => endOf(event) > range().from && event.start < range().to;
  const around = (event) => (has(event) ? {} : bounds(middleOf(event) - range().span / 2, range().span));
  return { range, show, zoom, pan, has, around };
}

// A drag zooms to what it covers, or with Shift, pans. A click chooses.
function connectPointer(canvas, time, chooseAt) {
  const cycleAt = (x) => timeScale(canvas, time.range()).cycleAt(x);
  const shareOf = (pixels) => pixels / (canvas.clientWidth - LANE_LEFT);
  let drag;
  canvas.onpointerdown = ({ offsetX, pointerId, shiftKey }) => {
    drag = { x: offsetX, pans: shiftKey };
    canvas.setPointerCapture(pointerId);
  };
  canvas.onpointermove = ({ offsetX }) => {
    if (!drag?.pans) return;
    time.pan(shareOf(drag.x - offsetX));
    drag.x = offsetX;
  };
  canvas.onpointerup = ({ offsetX, offsetY }) => {
    const { x, pans } = drag ?? { x: offsetX };
    drag = undefined;
    if (pans) return;
    const from = cycleAt(Math.min(x, offsetX));
    if (Math.abs(offsetX - x) > 5) time.show(from, cycleAt(Math.max(x, offsetX)) - from);
    else chooseAt(cycleAt(offsetX), offsetY);
  };
  canvas.onwheel = (wheel) => {
    const isSideways = Math.abs(wheel.deltaX) > Math.abs(wheel.deltaY);
    if (!wheel.ctrlKey && !isSideways) return;
    wheel.preventDefault();
    if (isSideways) time.pan(shareOf(wheel.deltaX));
    else time.zoom(Math.exp(wheel.deltaY / 200), cycleAt(wheel.offsetX));
  };
}

// Gives a function that shows a node on the timeline.
function timelineSection({ timeline, steps, ipus, ops }) {
  const canvas = byId("lanes");
  const lanes = ipus.map(() => []);
  timeline.forEach((event) => lanes[event.ipu].push(event));
  const end = Math.max(1, most(timeline, endOf));
  const time = timeWindow(end);
  const nodeOf = (event) => ops[steps[event.step].op].name;
  const eventsOf = (node) => timeline.filter((event) => nodeOf(event) === node);
  const eventAt = (ipu, cycle) => lanes[ipu]?.findLast(({ start }) => start <= cycle);

  function chosen() {
    const ofNode = view.has("node") ? eventsOf(view.get("node")) : timeline;
    return timeline[viewNumber("event", 0, timeline.length - 1)] ?? longestOf(ofNode);
  }

  function choose(event) {
    if (event) change({ event: timeline.indexOf(event), node: nodeOf(event), ...time.around(event) });
  }

  function stepBy(ipus, events) {
    const now = chosen() ?? timeline[0];
    if (!now) return;
    const lane = lanes[now.ipu];
    choose(ipus === 0 ? lane[lane.indexOf(now) + events] : eventAt(now.ipu + ipus, middleOf(now)));
  }

  function zoom(factor) {
    const { from, to } = time.range();
    const event = chosen();
    time.zoom(factor, event && time.has(event) ? clamp(middleOf(event), from, to) : (from + to) / 2);
  }

  function draw() {
    const range = time.range();
    const event = chosen();
    drawLanes(canvas, { lanes, steps, range, chosen: event, marked: eventsOf(view.get("node")) });
    const absent = view.has("node") ? [`${view.get("node")} has no stretch of its own on this timeline.`] : [];
    byId("event").replaceChildren(...(event ? describeEvent(event, steps[event.step]) : absent));
    byId("show-node").hidden = !event;
    byId("shown").textContent = `Cycles ${grouped(range.from)} to ${grouped(range.to)} of ${grouped(end)}`;
    const step = Math.max(1, Math.floor(range.span / 10));
    Object.assign(byId("pan"), { max: Math.ceil((end - range.span) / step), disabled: range.span === end });
    byId("pan").value = Math.round(range.from / step);
    byId("pan").oninput = ({ target }) => time.show(target.valueAsNumber * step, range.span);
  }

  const actions = { in: () => zoom(1 / ZOOM), out: () => zoom(ZOOM), all: () => time.show(0, end) };
  Object.entries(actions).forEach(([name, action]) => (byId(`zoom-${name}`).onclick = action));
  byId("show-node").onclick = () => revealNode(nodeOf(chosen()));
  canvas.ondblclick = actions.all;
  connectPointer(canvas, time, (cycle, y) => choose(eventAt(Math.floor(y / laneSizes(lanes.length).pitch), cycle)));
  onKeys(canvas, {
    ArrowLeft: () => stepBy(0, -1),
    ArrowRight: () => stepBy(0, 1),
    ArrowUp: () => stepBy(-1, 0),
    ArrowDown: () => stepBy(1, 0),
    PageUp: () => time.pan(-0.5),
    PageDown: () => time.pan(0.5),
    "+": actions.in,
    "=": actions.in,
    "-": actions.out,
    0: actions.all,
  });
  const present = PHASES.filter(([phase]) => timeline.some((event) => event[phase] > 0)).reverse();
  byId("timeline-keys").append(...present.map(([phase]) => key(phase, phase)), key("balance", "tile balance"));
  follow(["from", "to", "event", "node"], draw);

  return (node) => {
    const event = longestOf(eventsOf(node));
    change({ node, event: undefined, ...(event && time.around(event)) });
    canvas.focus();
    byId("timeline").scrollIntoView({ block: "nearest" });
  };
}

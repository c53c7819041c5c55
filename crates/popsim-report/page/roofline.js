// Each node's speed against the work that it does for each byte that tiles exchange. All rates are one IPU's.

const PLOT = { left: 56, top: 14, right: 14, bottom: 40, height: 320 };

// The nodes that compute, from left to right. One that exchanges nothing has an infinite intensity.
function rooflinePoints({ ops, target, settings }) {
  const setting = (name) => Number(settings.find(([own]) => own === name)?.[1] ?? 1);
  const copies = setting("replicas") * setting("tensor-parallel");
  const point = (op) => {
    const ipus = Math.max(copies, Math.ceil(op.tiles / target.tiles_per_ipu));
    const seconds = op.cycles.total / (target.clock_mhz * 1e6);
    return { op, intensity: op.flops / op.exchange_bytes, speed: op.flops / ipus / seconds };
  };
  const computing = ops.filter((op) => op.flops > 0 && op.cycles.total > 0);
  return computing.map(point).sort((a, b) => Math.sign(a.intensity - b.intensity) || 0);
}

// Whole powers of ten that cover the finite `values`, laid out between two positions.
function logAxis(values, start, end) {
  const powers = values.map(Math.log10).filter(Number.isFinite);
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), Infinity) - 0.1);
  const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b), -Infinity) + 0.1);
  const at = (value) => start + ((clamp(Math.log10(value), low, high) - low) / (high - low)) * (end - start);
  const ticks = Array.from({ length: high - low + 1 }, (_, step) => 10 ** (low + step));
  return { at, ticks };
}

function flopsRate(flops) {
  const power = clamp(Math.floor(Math.log10(flops) / 3), 0, 5);
  return `${significant(flops / 1000 ** power)} ${["", "k", "M", "G", "T", "P"][power]}`;
}

function drawRoof(context, x, y, { peak, bandwidth }) {
  const [first, last] = [x.ticks[0], x.ticks.at(-1)];
  const bottom = y.at(0);
  context.strokeStyle = colour("line");
  context.fillStyle = colour("faint");
  context.textAlign = "right";
  for (const tick of y.ticks) {
    context.stroke(new Path2D(`M${x.at(first)} ${y.at(tick)}H${x.at(last)}`));
    context.fillText(flopsRate(tick), PLOT.left - 6, y.at(tick) + 4);
  }
  context.textAlign = "center";
  x.ticks.forEach((tick) => context.fillText(compact(tick), x.at(tick), bottom + 16));
  context.fillText("FLOPs for each byte exchanged", (x.at(first) + x.at(last)) / 2, bottom + 34);

  const start = Math.max(first, y.ticks[0] / bandwidth);
  const corners = [[start, start * bandwidth], [peak / bandwidth, peak], [last, peak]];
  Object.assign(context, { strokeStyle: colour("ink"), lineWidth: 1.5 });
  context.stroke(new Path2D(`M${corners.map(([across, up]) => `${x.at(across)} ${y.at(up)}`).join("L")}`));
}

function describePoint({ op, intensity, speed }, { peak, bandwidth }) {
  const roof = Math.min(peak, intensity * bandwidth);
  const work = Number.isFinite(intensity) ? `${significant(intensity)} FLOPs a byte` : "no exchange";
  const limit = roof < peak ? "the exchange" : "the peak rate";
  return [element("b", {}, op.name), `: ${flopsRate(speed)}FLOP/s with ${work}. That is ${percent(speed / roof)} of what ${limit} allows.`];
}

function rooflineSection(profile) {
  const { target } = profile;
  const canvas = byId("roof");
  const points = rooflinePoints(profile);
  const roof = {
    peak: profile.peak_flops_per_second / target.ipus,
    bandwidth: target.tiles_per_ipu * target.exchange_bytes_per_cycle * target.clock_mhz * 1e6,
  };
  byId("roofline").hidden = points.length === 0 || !(roof.peak > 0);
  if (byId("roofline").hidden) return;
  const longest = most(points, ({ op }) => op.cycles.total);
  const costliest = points.find(({ op }) => op.cycles.total === longest);
  const chosen = () => points.find(({ op }) => op.name === view.get("node")) ?? costliest;
  const choose = (point) => point && change({ node: point.op.name, event: undefined });

  function draw() {
    const context = surface(canvas, PLOT.height);
    const intensities = [roof.peak / roof.bandwidth, ...points.map((point) => point.intensity)];
    const x = logAxis(intensities, PLOT.left, canvas.clientWidth - PLOT.right);
    const y = logAxis([roof.peak, ...points.map((point) => point.speed)], PLOT.height - PLOT.bottom, PLOT.top);
    drawRoof(context, x, y, roof);

    function disc({ op, intensity, speed }) {
      const outline = new Path2D();
      outline.arc(x.at(intensity), y.at(speed), 2 + 7 * Math.sqrt(op.cycles.total / longest), 0, 2 * Math.PI);
      return outline;
    }
    Object.assign(context, { fillStyle: colour("blue"), globalAlpha: 0.45 });
    points.forEach((point) => context.fill(disc(point)));
    Object.assign(context, { strokeStyle: colour("alarm"), globalAlpha: 1, lineWidth: 2.5 });
    context.stroke(disc(chosen()));
    byId("roof-point").replaceChildren(...describePoint(chosen(), roof));

    canvas.onclick = ({ offsetX, offsetY }) => {
      const distance = ({ intensity, speed }) => Math.hypot(x.at(intensity) - offsetX, y.at(speed) - offsetY);
      choose(points.reduce((nearest, point) => (distance(point) < distance(nearest) ? point : nearest)));
    };
  }

  const move = (by) => () => choose(points[points.indexOf(chosen()) + by]);
  onKeys(canvas, { ArrowLeft: move(-1), ArrowRight: move(1), Home: () => choose(points[0]), End: () => choose(points.at(-1)) });
  follow(["node"], draw);
}

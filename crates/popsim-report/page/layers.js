// Groups nodes into layers, as their names nest.

const CYCLE_KINDS = ["total", "compute", "exchange", "link", "remote", "sync", "host"];

// The beginnings of a name that are layers, from the outermost: for `a/b/c`, `a/` and `a/b/`.
function layersOf(name) {
  const separator = ["/", ".", "_"].find((each) => name.replace(/^Gradient_+/, "").includes(each));
  const ends = [...name.matchAll(/^Gradient_+|^update |[/._]/g)].filter(([mark]) => mark === separator || mark.length > 1);
  const layers = ends.map(({ 0: mark, index }) => name.slice(0, index + mark.length).replaceAll("\n", "↵"));
  return layers.filter((layer) => layer !== name && layer !== separator);
}

// A layer has the figures that a node has: the sums of its nodes'.
function layerOf(name, children) {
  const total = (of) => sum(children, of);
  const computing = total((child) => (child.balance === null ? 0 : child.cycles.compute));
  const count = total((child) => child.count ?? 1);
  return {
    name,
    children,
    count,
    kind: `${grouped(count)} nodes`,
    plans: [],
    cycles: Object.fromEntries(CYCLE_KINDS.map((kind) => [kind, total((child) => child.cycles[kind])])),
    exchange_bytes: total((child) => child.exchange_bytes),
    flops: total((child) => child.flops),
    balance: computing > 0 ? total((child) => (child.balance ?? 0) * child.cycles.compute) / computing : null,
  };
}

// The layers and nodes directly at this depth. A layer with only one thing in it gives way to that.
function nested(ops) {
  function at(depth, entries) {
    const groups = Map.groupBy(entries, (entry) => entry.layers[depth] ?? entry);
    return [...groups].flatMap(([name, members]) => {
      if (members.length === 1) return [members[0].op];
      const children = at(depth + 1, members);
      return children.length === 1 ? children : [layerOf(name, children)];
    });
  }
  const top = at(0, ops.map((op) => ({ op, layers: layersOf(op.name).slice(0, 32) })));
  return top.length === 1 && top[0].children ? top[0].children : top;
}

// A row for each item, and below a layer that `isOpen`, for what is in it.
function unfolded(items, order, isOpen, depth = 0) {
  return items.toSorted(order).flatMap((item) => {
    const open = Boolean(item.children) && isOpen(item);
    return [{ item, depth, open }, ...(open ? unfolded(item.children, order, isOpen, depth + 1) : [])];
  });
}

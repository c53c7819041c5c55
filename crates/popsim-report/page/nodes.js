// The table of nodes.

const collator = new Intl.Collator("en", { numeric: true });

// A column sorts `by` something of a node or layer. The first column's cells are made by `nameCell`.
function nodeColumns(ops, nameCell) {
  const all = sum(ops, (op) => op.cycles.total) || 1;
  const longest = most(ops, (op) => op.cycles.total) || 1;
  const text = (title, by, className) => ({ title, by, className, cell: ({ item }) => by(item) });
  const number = (title, by, show = grouped) => {
    const cell = ({ item }) => (by(item) === null ? "" : show(by(item)));
    return { title, by, className: "number", cell };
  };
  const bar = ({ item: { cycles } }) => {
    const width = view.has("layers") ? all : longest;
    const parts = ["compute", "exchange", "link", "remote", "sync"].map((kind) => [kind, cycles[kind] / width]);
    return element("div", { className: "bar", ariaHidden: "true" }, ...segments(parts));
  };
  return [
    { ...text("Node", (op) => op.name, "name"), cell: nameCell },
    text("Kind", (op) => op.kind, "word"),
    number("Cycles", (op) => op.cycles.total),
    { title: "", className: "split", cell: bar },
    number("Share", (op) => op.cycles.total / all, percent),
    number("Bytes exchanged", (op) => op.exchange_bytes),
    number("FLOPs", (op) => op.flops),
    number("Balance", (op) => op.balance, percent),
    number("Host cycles", (op) => op.cycles.host || null),
    text("Plan", (op) => op.plans.join("\n"), "plan"),
  ];
}

function matchesSearch(op) {
  const text = [op.name, op.kind, ...op.plans].join("\n").toLowerCase();
  return (view.get("search") ?? "").toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

// No name of a layer has a line break, since `layersOf` replaces those.
const openLayers = () => new Set(view.get("open")?.split("\n"));

// The names are one stop for Tab, and the arrows move between them.
function moveBetweenNames(event) {
  const step = { ArrowUp: "previousElementSibling", ArrowDown: "nextElementSibling" }[event.key];
  const row = event.target.closest("tbody tr");
  if (!step || !row) return;
  event.preventDefault();
  row[step]?.querySelector("button").focus();
}

function makeTabStop(button) {
  byId("node-table").querySelectorAll("tbody [tabindex='0']").forEach((other) => (other.tabIndex = -1));
  if (button) button.tabIndex = 0;
}

// Marks a node in the table, whatever hides it there now, and takes the reader to it.
function revealNode(node) {
  const open = view.has("layers") ? [...openLayers().union(new Set(layersOf(node)))].join("\n") : undefined;
  change({ node, open });
  const marked = () => byId("node-table").querySelector("[aria-current] button");
  if (!marked()) change({ search: undefined });
  marked()?.focus();
}

function nodesSection({ ops }, showOnTimeline) {
  const columns = nodeColumns(ops, nameCell);
  const sortable = columns.filter(({ by }) => by);
  const sorted = () => sortable.find(({ title }) => title === view.get("sort")) ?? columns[2];
  const isRising = () => view.has("rising");

  function toggle(layer) {
    const scrolled = byId("node-table").scrollTop;
    change({ open: [...openLayers().symmetricDifference(new Set([layer]))].join("\n") });
    byId("node-table").scrollTop = scrolled;
    [...byId("node-table").querySelectorAll("[aria-expanded]")].find((button) => button.value === layer)?.focus();
  }

  function nameCell({ item, depth, open }) {
    const button = textButton(() => (item.children ? toggle : showOnTimeline)(item.name), path(item.name));
    button.style.marginLeft = `${Math.min(depth, 6)}em`;
    const more = item.children ? { ariaExpanded: String(open), value: item.name } : { title: "Show on the timeline" };
    return Object.assign(button, more, { tabIndex: -1, onfocus: () => makeTabStop(button) });
  }

  function sortBy(column) {
    const rising = sorted() === column ? !isRising() : column.className !== "number";
    change({ sort: column.title, rising: rising ? 1 : undefined });
    column.head.focus();
  }

  function fill() {
    const { by, className } = sorted();
    const compare = className === "number" ? (a, b) => a - b : collator.compare;
    const order = (a, b) => (isRising() ? 1 : -1) * compare(by(a), by(b));
    const found = ops.filter(matchesSearch);
    const open = openLayers();
    const rows = unfolded(view.has("layers") ? nested(found) : found, order, ({ name }) => open.has(name));
    const current = rows.findIndex(({ item }) => item.name === view.get("node") && !item.children);
    const heads = fillTable(byId("node-table"), columns, rows, current);
    heads[columns.indexOf(sorted())].ariaSort = isRising() ? "ascending" : "descending";
    makeTabStop(byId("node-table").querySelectorAll("tbody button")[Math.max(current, 0)]);

    const cycles = (some) => sum(some, (op) => op.cycles.total);
    const share = percent(cycles(found) / (cycles(ops) || 1));
    byId("node-count").textContent = `${grouped(found.length)} of ${grouped(ops.length)} nodes, with ${share} of their cycles`;
    byId("search").value = view.get("search") ?? "";
    byId("layers").checked = view.has("layers");
  }

  sortable.forEach((column) => (column.head = textButton(() => sortBy(column), column.title)));
  byId("node-table").onkeydown = moveBetweenNames;
  byId("search").oninput = ({ target }) => change({ search: target.value });
  byId("layers").onchange = ({ target }) => change({ layers: target.checked ? 1 : undefined });
  follow(["search", "sort", "rising", "layers", "open", "node"], fill);
}

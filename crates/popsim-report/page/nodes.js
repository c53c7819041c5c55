// The table of nodes.

function nodesSection({ ops }) {
  const [all, longest] = [sum(ops, (op) => op.cycles.total) || 1, most(ops, (op) => op.cycles.total) || 1];
  const number = (title, by, show = grouped) => ({ title, by, className: "number", cell: (op) => (by(op) === null ? "" : show(by(op))) });
  const text = (title, by, className) => ({ title, by, className, cell: by });
  const split = ({ cycles }) => ["compute", "exchange", "link", "remote", "sync"].map((kind) => [kind, cycles[kind] / longest]);
  const columns = [
    { ...text("Node", (op) => op.name, "name"), cell: (op) => path(op.name) },
    text("Kind", (op) => op.kind, "word"),
    number("Cycles", (op) => op.cycles.total),
    { className: "split", cell: (op) => element("div", { className: "bar", ariaHidden: "true" }, ...segments(split(op))) },
    number("Share", (op) => op.cycles.total / all, percent),
    number("Bytes exchanged", (op) => op.exchange_bytes),
    number("FLOPs", (op) => op.flops),
    number("Balance", (op) => op.balance, percent),
    text("Plan", (op) => op.plans.join("\n"), "plan"),
  ];
  const collator = new Intl.Collator("en", { numeric: true });
  let [sorted, isDescending] = [columns[2], true];

  function fill() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    const matches = (op) => words.every((word) => [op.name, op.kind, ...op.plans].join("\n").toLowerCase().includes(word));
    const compare = sorted.className === "number" ? (a, b) => a - b : collator.compare;
    const rows = ops.filter(matches).sort((a, b) => (isDescending ? -1 : 1) * compare(sorted.by(a), sorted.by(b)));
    fillTable(byId("node-table"), columns, rows)[columns.indexOf(sorted)].ariaSort = isDescending ? "descending" : "ascending";
    byId("node-count").textContent = `${grouped(rows.length)} of ${grouped(ops.length)} nodes, with ${percent(sum(rows, (op) => op.cycles.total) / all)} of their cycles`;
  }
  for (const column of columns) {
    const sort = () => {
      [sorted, isDescending] = [column, sorted === column ? !isDescending : column.className === "number"];
      fill();
      column.head.focus();
    };
    column.head = column.by ? element("button", { type: "button", onclick: sort }, column.title) : "";
  }
  byId("search").oninput = fill;
  fill();
}

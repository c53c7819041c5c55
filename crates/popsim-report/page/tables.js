// Tables that are filled as the reader asks.

const ROWS_AT_ONCE = 200;

// A column has a `title`, a `cell` made from a row, a class, and perhaps a `head` to show in the title's place.
// The row at the position `current` is marked, and scrolled to.
function fillTable(container, columns, rows, current = -1) {
  const heads = columns.map(({ title, head = title, className }) => element("th", { className, scope: "col" }, head));
  const body = element("tbody");
  const more = element("button", { type: "button", className: "more", onclick: showMore });

  function cellOf(row, { title, cell, className }) {
    const made = element("td", { className }, cell(row));
    made.dataset.label = title;
    return made;
  }

  function add(count) {
    const shown = body.rows.length;
    for (const row of rows.slice(shown, shown + count)) {
      body.append(element("tr", {}, ...columns.map((column) => cellOf(row, column))));
    }
    more.textContent = `Show more of the other ${grouped(rows.length - body.rows.length)}`;
    more.hidden = body.rows.length === rows.length;
  }

  function showMore() {
    add(10 * ROWS_AT_ONCE);
    if (more.hidden) container.focus({ preventScroll: true });
  }

  add(Math.max(ROWS_AT_ONCE, current + 20));
  const scrolled = container.scrollTop;
  container.replaceChildren(element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body), more);
  container.scrollTop = current < 0 ? 0 : scrolled;
  if (current >= 0) markRow(container, body.rows[current]);
  return heads;
}

function markRow(container, row) {
  row.ariaCurrent = "true";
  const offset = row.getBoundingClientRect().top - container.getBoundingClientRect().top;
  const isInSight = offset > 30 && offset + row.offsetHeight < container.clientHeight;
  if (!isInSight) container.scrollTop += offset - container.clientHeight / 3;
}

function fillTensors(container, tensors) {
  const span = ([first, last]) => (first === last ? first : `${first}–${last}`);
  const spans = (live) => live.slice(0, 2).map(span).join(", ") + (live.length > 2 ? ", …" : "");
  const columns = [
    { title: "Tensor", className: "name", cell: ({ name }) => path(name) },
    { title: "Bytes", className: "number", cell: ({ bytes }) => grouped(bytes) },
    { title: "Live at steps", className: "number", cell: ({ live }) => (live ? spans(live) : "always") },
  ];
  fillTable(container, columns, tensors.toSorted((a, b) => b.bytes - a.bytes));
}

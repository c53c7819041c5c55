// What the reader has chosen. It is kept in the URL's fragment, so that Back and a shared link bring it back.

const view = new Map();
const listeners = new Map();

function readView() {
  view.clear();
  for (const [name, value] of new URLSearchParams(location.hash.slice(1))) view.set(name, value);
}

// Anyone may have edited the fragment, so a value is checked where it is read.
function viewNumber(name, low, high, otherwise) {
  const number = Number.parseInt(view.get(name), 10);
  return Number.isFinite(number) ? clamp(number, low, high) : otherwise;
}

const viewChoice = (name, choices, otherwise = choices[0]) => (choices.includes(view.get(name)) ? view.get(name) : otherwise);

// Browsers allow only so many changes of the URL a second, so a long burst is written when it ends.
const urlWriter = { recent: 0, timer: undefined };

function writeView() {
  const BURST = 30;
  // A notebook's frame has no URL of its own.
  if (location.protocol === "about:") return;
  const write = () => history.replaceState(null, "", `#${new URLSearchParams([...view])}`);
  clearTimeout(urlWriter.timer);
  if (urlWriter.recent >= BURST) {
    urlWriter.timer = setTimeout(write, 200);
    return;
  }
  urlWriter.recent += 1;
  setTimeout(() => (urlWriter.recent -= 1), 10_000);
  write();
}

// Sets some values, of which `undefined` or "" is the default, and tells the sections that depend on them.
function change(values) {
  const affected = new Set();
  for (const [name, value] of Object.entries(values)) {
    if (value === undefined || value === "") view.delete(name);
    else view.set(name, String(value));
    listeners.get(name)?.forEach((listener) => affected.add(listener));
  }
  writeView();
  affected.forEach((listener) => listener());
}

// Calls `show` now, when one of the named values changes, and when everything is drawn again.
function follow(names, show) {
  for (const name of [...names, "redraw"]) listeners.set(name, [...(listeners.get(name) ?? []), show]);
  show();
}

const redraw = () => listeners.get("redraw")?.forEach((listener) => listener());

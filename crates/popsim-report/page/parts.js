// Numbers as text, and the elements that several sections are made of. Names only ever become text nodes.

const byId = (id) => document.getElementById(id);
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const most = (items, of) => items.reduce((largest, item) => Math.max(largest, of(item)), 0);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const grouped = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 }).format;
// Ties go to the even digit, as they do in the verdict and in the terminal.
const tenths = new Intl.NumberFormat("en-US", { minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven", useGrouping: false }).format;
const percent = (share) => `${tenths(100 * share)}%`;

function size(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes || 1) / 10), 0, 4);
  return `${power > 0 ? tenths(bytes / 1024 ** power) : Math.round(bytes)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const key = (className, text) => element("span", { className: "key" }, element("i", { className }), text);

// A long name breaks after its slashes, where it can.
const path = (name) => element("span", {}, ...name.split(/(?<=\/)/).flatMap((part) => [part, element("wbr")]));

// The parts of a bar, from pairs of a colour's class and a share of the width.
const segments = (parts) => parts.map(([className, share]) => element("i", { className, style: `width:${100 * share}%` }));

// A canvas cannot read `light-dark()`, so the page resolves it.
function colour(name) {
  const probe = document.body.appendChild(element("i", { style: `color:var(--${name})` }));
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

// Sizes a canvas for the screen's pixels, and returns a context that draws in the page's.
function surface(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12px system-ui, sans-serif";
  return context;
}

// Calls the action that `actions` has for a pressed key, if any.
function onKeys(node, actions) {
  node.onkeydown = (event) => {
    if (Object.hasOwn(actions, event.key) && !event.ctrlKey && !event.metaKey && !event.altKey) {
      event.preventDefault();
      actions[event.key]();
    }
  };
}

// A button that looks like its text.
const textButton = (onclick, ...children) => element("button", { type: "button", className: "plain", onclick }, ...children);

const options = (pairs) => pairs.map(([value, label]) => element("option", { value }, label));

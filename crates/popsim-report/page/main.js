// Builds the sections for the profile that is shown, and draws them again when the width or the theme changes.

const profiles = JSON.parse(byId("profiles").textContent);
const leads = [byId("lead"), byId("other-lead").content.firstElementChild];

function showSide() {
  const side = viewNumber("side", 0, profiles.length - 1, 0);
  const profile = profiles[side];
  listeners.clear();
  document.querySelectorAll("#sides input").forEach((input) => (input.checked = Number(input.value) === side));
  document.querySelector("main").className = profiles.length > 1 ? `side-${side}` : "";
  byId("lead").replaceWith(leads[side]);
  byId("details").replaceChildren(byId("details-template").content.cloneNode(true));
  if (byId("both-tiles")) follow([], () => drawBothTiles(profiles));
  lossSection(profile);
  memorySection(profile);
  liveSection(profile);
  rooflineSection(profile);
  nodesSection(profile, timelineSection(profile));
}

// Names and tiles mean the same on both sides, but steps and cycles do not.
function switchSide({ target }) {
  const scrolled = scrollY;
  listeners.clear();
  change({ side: target.value, step: undefined, event: undefined, from: undefined, to: undefined });
  showSide();
  scrollTo(0, scrolled);
}

// Where the clipboard is closed to the page, as in a notebook, the flags are left selected.
async function copyFlags(button) {
  const flags = button.previousElementSibling;
  getSelection().selectAllChildren(flags);
  const copying = location.protocol === "about:" ? Promise.reject() : navigator.clipboard?.writeText(flags.textContent);
  document.querySelectorAll(".copy").forEach((other) => (other.textContent = "Copy"));
  button.textContent = (await copying?.then(() => "Copied", () => undefined)) ?? "Selected";
}

const THEMES = ["light", "dark"];
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = redraw;
byId("theme").hidden = false;
byId("theme").onclick = () => {
  const isDark = viewChoice("theme", THEMES, prefersDark.matches ? "dark" : "light") === "dark";
  change({ theme: isDark ? "light" : "dark" });
  showTheme();
  redraw();
};

function showTheme() {
  document.documentElement.dataset.theme = viewChoice("theme", THEMES, "");
}

let drawnWidth = document.body.clientWidth;
addEventListener("resize", () => {
  if (drawnWidth !== document.body.clientWidth) redraw();
  drawnWidth = document.body.clientWidth;
});

function showView() {
  readView();
  showTheme();
  showSide();
}

byId("sides")?.addEventListener("change", switchSide);
addEventListener("click", ({ target }) => target.matches(".copy") && copyFlags(target));
addEventListener("hashchange", showView);
showView();

// Builds the sections for the profile that is shown, and draws them again when the width or the theme changes.

const profiles = JSON.parse(byId("profiles").textContent);
let drawers = [];

function drawAll() {
  if (byId("both-tiles")) drawBothTiles(profiles);
  drawers.forEach((draw) => draw());
}

function showProfile(profile) {
  byId("details").replaceChildren(byId("details-template").content.cloneNode(true));
  const live = liveSection(profile);
  drawers = [lossSection(profile), memorySection(profile, live.showTile), live.draw, timelineSection(profile)];
  nodesSection(profile);
  drawAll();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = drawAll;
byId("theme").hidden = false;
byId("theme").onclick = () => {
  const { dataset } = document.documentElement;
  dataset.theme = (dataset.theme ? dataset.theme === "dark" : prefersDark.matches) ? "light" : "dark";
  drawAll();
};
// Each phase of generating has a verdict of its own.
const verdicts = [byId("verdict"), byId("other-verdict")?.content.firstElementChild];
function showSide(side) {
  byId("verdict").replaceWith(verdicts[side] ?? verdicts[0]);
  showProfile(profiles[side]);
}
byId("sides")?.addEventListener("change", ({ target }) => showSide(target.value));
showSide(document.querySelector("#sides :checked")?.value ?? 0);

let drawnWidth = document.body.clientWidth;
addEventListener("resize", () => {
  if (drawnWidth !== document.body.clientWidth) drawAll();
  drawnWidth = document.body.clientWidth;
});

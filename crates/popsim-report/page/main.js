// Builds the sections for the profile that is shown, and draws them again when the width or the theme changes.

const profiles = JSON.parse(byId("profiles").textContent);
let drawers = [];

function drawAll() {
  if (profiles.length > 1) drawBothTiles(profiles);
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
byId("sides")?.addEventListener("change", ({ target }) => showProfile(profiles[target.value]));
showProfile(profiles[document.querySelector("#sides :checked")?.value ?? 0]);

let drawnWidth = document.body.clientWidth;
addEventListener("resize", () => {
  if (drawnWidth !== document.body.clientWidth) drawAll();
  drawnWidth = document.body.clientWidth;
});

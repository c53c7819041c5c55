//! The page. What leads it is written here, so that it reads without scripts; `page/` draws the rest.

mod lead;
mod parts;

use lead::lead;
use parts::{each, escaped, table};
use poplar_sim::Profile;

use crate::comparison::{self, Row};
use crate::{facts, verdict};

macro_rules! page {
    ($($file:literal),*) => { concat!($(include_str!(concat!("../../page/", $file)), "\n"),*) };
}

const STYLE: &str = page!("vendor/uPlot.min.css", "style.css");
const LIBRARY: &str =
    concat!("/*\n", page!("vendor/uPlot.LICENSE"), "*/\n", page!("vendor/uPlot.iife.min.js"));
const SCRIPT: &str = page!(
    "parts.js",
    "view.js",
    "tables.js",
    "charts.js",
    "loss.js",
    "chip.js",
    "memory.js",
    "live.js",
    "lanes.js",
    "timeline.js",
    "layers.js",
    "nodes.js",
    "roofline.js",
    "main.js"
);
/// The page may load nothing, whatever a name in it says.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

fn title(profile: &Profile) -> String {
    escaped(if profile.title.is_empty() { "Profile" } else { &profile.title })
}

/// One HTML file that needs nothing else: the verdict, memory by tile and over time, the timeline, the nodes and any
/// losses. With `against`, it sets the two side by side as well.
pub fn html(profile: &Profile, against: Option<&Profile>) -> String {
    let Some(against) = against else { return page(&[profile], "") };
    let profiles = [profile, against];
    let labels =
        [("A", profile), ("B", against)].map(|(letter, profile)| format!("{letter}: {}", title(profile)));
    page(&profiles, &(side_by_side(profiles) + &switch(&[(0, &labels[0]), (1, &labels[1])])))
}

/// The page for generating text, which opens with the named `answers` and can show either phase.
pub fn generation_html(answers: &[(&str, String)], prefill: &Profile, decode: &Profile) -> String {
    let card = |(name, value): &(&str, String)| {
        format!(
            r#"<div class="card"><h2>{}</h2><p class="figure">{}</p></div>"#,
            escaped(name),
            escaped(value)
        )
    };
    let cards: String = answers.iter().map(card).collect();
    let row = |[name, decode, prefill, _]: Row| [name, prefill, decode];
    let figures = table(
        ["Figure", "Prefill", "Decode, one step"],
        1,
        comparison::figures([decode, prefill]).into_iter().map(row),
    );
    let top = format!(
        r#"<section id="generation"><h2>Generating</h2><div class="cards">{cards}</div>{figures}</section>"#
    );
    page(&[decode, prefill], &(top + &switch(&[(1, "Prefill"), (0, "Decode")])))
}

/// Chooses whose sections follow. It stays in sight, in the colour of the chosen side.
fn switch(sides: &[(usize, &str)]) -> String {
    let choice = |&(side, label): &(usize, &str)| {
        let checked = if side == 0 { " checked" } else { "" };
        format!(
            r#"<label class="side-{side}"><input type="radio" name="side" value="{side}" autocomplete="off"{checked}> {label}</label>"#
        )
    };
    let choices = String::from_iter(sides.iter().map(choice));
    format!(
        r#"<div id="sides" role="radiogroup" aria-label="Show below"><span>Shown below</span>{choices}</div>"#
    )
}

fn side_by_side(profiles: [&Profile; 2]) -> String {
    let flags = profiles.map(facts::flags);
    let card = |side: usize| {
        let profile = profiles[side];
        let own = flags[side].iter().filter(|flag| !flags[1 - side].contains(flag));
        format!(
            r#"<div class="card side-{side}"><h2>{}</h2><p><b>{}</b> on {}</p><p>{}</p>{}</div>"#,
            ["A", "B"][side],
            title(profile),
            escaped(&verdict::device(profile)),
            each("code", "flag", own),
            each("p", "alarm", profile.divergence()),
        )
    };
    let compared = |first: &str, rows: Vec<Row>| table([first, "A", "B", "A against B"], 1, rows);
    let nodes = match comparison::nodes(profiles) {
        rows if rows.is_empty() => each("p", "sentence", [comparison::NO_NODE_DIFFERS]),
        rows => compared("Cycles of the nodes that differ most", rows),
    };
    format!(
        r#"<section id="comparison"><h2>Side by side</h2><div class="cards">{}{}</div>
<div class="pair"><div>{}</div><div>{nodes}</div></div><div id="both-tiles" class="chart"></div></section>"#,
        card(0),
        card(1),
        compared("Figure", comparison::figures(profiles)),
    )
}

/// `top` comes before the sections that are drawn for one of the `profiles`.
fn page(profiles: &[&Profile], top: &str) -> String {
    // In JSON `<` occurs only within strings, where this escape keeps a name from ending the script.
    let data = serde_json::to_string(&profiles).expect("a profile is plain data").replace('<', "\\u003c");
    let title = title(profiles[0]);
    let version = env!("CARGO_PKG_VERSION");
    let body = page!("body.html");
    let first = lead(profiles[0]);
    let other = profiles.get(1).map(|other| lead(other)).unwrap_or_default();
    format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<link rel="icon" href="data:,">
<title>{title} · popsim</title>
<style>{STYLE}</style>
</head>
<body>
<header><p><b>popsim</b> <span id="title">{title}</span></p><button id="theme" type="button" hidden>Light or dark</button></header>
<main>
{top}
{first}<template id="other-lead">{other}</template>
{body}
</main>
<footer>Made by popsim {version}. Cycles are estimates.</footer>
<script id="profiles" type="application/json">{data}</script>
<script>{LIBRARY}</script>
<script>"use strict";
{SCRIPT}</script>
</body>
</html>
"#
    )
}

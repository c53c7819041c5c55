//! The page. What leads it is written here, so that it reads without scripts; `page/` draws the rest.

use poplar_sim::Profile;

use crate::comparison::{self, Row};
use crate::text::{duration, grouped, harmless, percent, rate, size};
use crate::{sparsity, verdict};

macro_rules! page {
    ($($file:literal),*) => { concat!($(include_str!(concat!("../page/", $file)), "\n"),*) };
}

const STYLE: &str = page!("vendor/uPlot.min.css", "style.css");
const LIBRARY: &str =
    concat!("/*\n", page!("vendor/uPlot.LICENSE"), "*/\n", page!("vendor/uPlot.iife.min.js"));
const SCRIPT: &str =
    page!("parts.js", "charts.js", "chip.js", "memory.js", "live.js", "timeline.js", "nodes.js", "main.js");
/// The page may load nothing, whatever a name in it says.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

fn escaped(text: &str) -> String {
    harmless(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn title(profile: &Profile) -> String {
    escaped(if profile.title.is_empty() { "Profile" } else { &profile.title })
}

/// One HTML file that needs nothing else: the verdict, memory by tile and over time, the timeline, the nodes and any
/// losses. With `against`, it sets the two side by side as well.
pub fn html(profile: &Profile, against: Option<&Profile>) -> String {
    let comparison = against.map(|against| side_by_side([profile, against])).unwrap_or_default();
    let profiles: Vec<_> = [profile].into_iter().chain(against).collect();
    page(&profiles, &format!("{}\n{comparison}", lead(profile)))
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
    let row = |[name, decode, prefill, _]: Row| {
        let cells = [prefill, decode].map(|cell| format!(r#"<td class="number">{}</td>"#, escaped(&cell)));
        format!("<tr><td>{}</td>{}</tr>", escaped(&name), cells.concat())
    };
    let rows: String = comparison::figures([decode, prefill]).into_iter().map(row).collect();
    let top = format!(
        r#"<section id="generation"><h2>Generating</h2><div class="cards">{cards}</div>
<table><thead><tr><th>Figure</th><th class="number">Prefill</th><th class="number">Decode, one step</th></tr></thead><tbody>{rows}</tbody></table>
<fieldset id="sides"><legend>Show below</legend>
<label><input type="radio" name="side" value="1"> Prefill</label>
<label><input type="radio" name="side" value="0" checked> Decode</label></fieldset></section>
{}<template id="other-verdict">{}</template>"#,
        lead(decode),
        lead(prefill),
    );
    page(&[decode, prefill], &top)
}

/// `top` comes before the sections that are drawn for one of the `profiles`.
fn page(profiles: &[&Profile], top: &str) -> String {
    // In JSON `<` occurs only within strings, where this escape keeps a name from ending the script.
    let data = serde_json::to_string(&profiles).expect("a profile is plain data").replace('<', "\\u003c");
    let title = title(profiles[0]);
    let (version, body) = (env!("CARGO_PKG_VERSION"), page!("body.html"));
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

/// A bar of parts, each with its colour's class and its share of the width.
fn bar(parts: &[(&str, f64)]) -> String {
    let part = |(class, share): &(&str, f64)| {
        format!(r#"<i class="{class}" style="width:{:.2}%"></i>"#, 100.0 * share.clamp(0.0, 1.0))
    };
    format!(r#"<div class="bar" aria-hidden="true">{}</div>"#, parts.iter().map(part).collect::<String>())
}

fn lead(profile: &Profile) -> String {
    let (memory, cycles) = (&profile.memory, profile.cycles);
    let card = |id: &str, name: &str, value: String, bar: String, detail: String| {
        format!(
            r#"<div class="card" id="{id}"><h2>{name}</h2><p class="figure">{value}</p>{bar}<p>{detail}</p></div>"#
        )
    };
    let kinds = [
        ("compute", cycles.compute),
        ("exchange", cycles.exchange),
        ("link", cycles.link),
        ("remote", cycles.remote),
        ("sync", cycles.sync),
    ];
    let keys = kinds.iter().filter(|(_, count)| *count > 0).map(|(kind, count)| {
        format!(r#"<span class="key"><i class="{kind}"></i>{kind} {}</span>"#, percent(*count, cycles.total))
    });
    let waiting = (cycles.waiting > 0).then(|| {
        format!(
            "<br>That is the critical path. The average IPU waits for {} of it.",
            percent(cycles.waiting, cycles.total)
        )
    });
    let (used, peak) =
        (memory.max_tile_bytes as f64 / memory.tile_bytes as f64, verdict::share_of_peak(profile));
    let remote = match memory.remote_bytes {
        0 => String::new(),
        bytes => format!(", and {} in Streaming Memory", size(bytes)),
    };
    let caveat = verdict::caveat(profile).map(|caveat| format!(r#"<p id="caveat">{}</p>"#, escaped(&caveat)));
    let caveat = caveat.unwrap_or_default();
    let cards = [
        card(
            "fullest",
            "Fullest tile",
            format!("{} <small>of {}</small>", size(memory.max_tile_bytes), size(memory.tile_bytes)),
            bar(&[(if profile.fits { "always_live" } else { "over" }, used)]),
            format!(
                "{} of tile {}; {} on all tiles together{remote}",
                percent(memory.max_tile_bytes, memory.tile_bytes),
                memory.fullest_tile,
                size(memory.total_bytes),
            ),
        ),
        card(
            "latency",
            "Latency",
            format!("{} <small>{} cycles</small>", duration(profile.device_seconds), grouped(cycles.total)),
            bar(&kinds.map(|(kind, count)| (kind, count as f64 / cycles.total.max(1) as f64))),
            keys.chain(waiting).collect(),
        ),
        card(
            "peak",
            "Share of peak FLOP/s",
            format!("{:.1}%", 100.0 * peak),
            bar(&[("compute", peak)]),
            format!(
                "{} of {} in {}",
                rate(verdict::flops_per_second(profile)),
                rate(profile.peak_flops_per_second),
                if profile.main_type().is_ipu_fp8() { "fp8".into() } else { profile.main_type().to_string() }
            ),
        ),
    ];
    let findings = verdict::findings(profile).into_iter();
    let findings: String = findings
        .map(|finding| format!("<li><b>{}</b> {}</li>", escaped(&finding.headline), escaped(&finding.detail)))
        .collect();
    let heading = if findings.is_empty() { "No step takes any cycles" } else { "What costs most" };
    let notes: String =
        profile.notes.iter().map(|note| format!(r#"<p class="note">{}</p>"#, escaped(note))).collect();
    format!(
        r#"<section id="verdict"><h1 class="{}">{}</h1>{caveat}<div class="cards">{}</div><h2>{heading}</h2><ol id="findings">{findings}</ol>{notes}{}</section>"#,
        if profile.fits { "fits" } else { "too-large" },
        escaped(&verdict::fit(profile)),
        cards.concat(),
        sparse_layers(profile).unwrap_or_default(),
    )
}

fn sparse_layers(profile: &Profile) -> Option<String> {
    let found = profile.sparsity.as_ref()?;
    let row = |tag: &str, cells: [String; 6]| {
        let cell = |(column, text): (usize, &String)| {
            let class = if column < sparsity::TEXT_COLUMNS { "name" } else { "number" };
            format!(r#"<{tag} class="{class}">{}</{tag}>"#, escaped(text))
        };
        format!("<tr>{}</tr>", cells.iter().enumerate().map(cell).collect::<String>())
    };
    let rows: String = found.layers.iter().map(|layer| row("td", sparsity::row(layer))).collect();
    Some(format!(
        r#"<div id="sparsity"><h2>Sparse layers</h2><p>{}</p><div class="scroll" tabindex="0" role="region" aria-label="Sparse layers"><table><thead>{}</thead><tbody>{rows}</tbody></table></div></div>"#,
        escaped(&sparsity::sentence(profile, found)),
        row("th", sparsity::HEADS.map(String::from)),
    ))
}

fn side_by_side(profiles: [&Profile; 2]) -> String {
    let table = |first: &str, rows: Vec<Row>| {
        let row = |[name, rest @ ..]: Row| {
            let cells = rest.map(|cell| format!(r#"<td class="number">{}</td>"#, escaped(&cell)));
            format!("<tr><td>{}</td>{}</tr>", escaped(&name), cells.concat())
        };
        let heads = ["This", "Against", "Change"].map(|head| format!(r#"<th class="number">{head}</th>"#));
        let rows: String = rows.into_iter().map(row).collect();
        format!(
            "<table><thead><tr><th>{first}</th>{}</tr></thead><tbody>{rows}</tbody></table>",
            heads.concat()
        )
    };
    let [own, other] = profiles.map(title);
    format!(
        r#"<section id="comparison"><h2>Side by side</h2><p class="hint">This is {own}, against {other}.</p>
<div class="pair"><div>{}</div><div>{}</div></div><div id="both-tiles" class="chart"></div>
<fieldset id="sides"><legend>Show below</legend>
<label><input type="radio" name="side" value="0" checked> This: {own}</label>
<label><input type="radio" name="side" value="1"> Against: {other}</label></fieldset></section>"#,
        table("Figure", comparison::figures(profiles)),
        table("Cycles of the nodes that differ most", comparison::nodes(profiles)),
    )
}

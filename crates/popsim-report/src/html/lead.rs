//! The sections that open one profile's page: the verdict, how it was run, and its IPUs.

use poplar_sim::Profile;

use super::parts::{bar, each, escaped, scrolling, table};
use crate::text::{cycles_by_kind, duration, grouped, percent, rate, size};
use crate::{Remedy, facts, ipus, remedies, sparsity, verdict};

pub(super) fn lead(profile: &Profile) -> String {
    let sections = [Some(verdict(profile)), Some(run(profile)), ipus(profile), sparse_layers(profile)];
    format!(r#"<div id="lead">{}</div>"#, String::from_iter(sections.into_iter().flatten()))
}

fn verdict(profile: &Profile) -> String {
    let class = if profile.fits { "fits" } else { "too-large" };
    let headline = escaped(&verdict::fit(profile));
    let caveat = each("p", "caveat", verdict::caveat(profile));
    let divergence = profile.divergence();
    let alarm = each("p", "alarm", &divergence);
    let cards = [fullest(profile), latency(profile), peak(profile), host(profile)].concat();
    let finding = |finding: verdict::Finding| {
        format!("<li><b>{}</b> {}</li>", escaped(&finding.headline), escaped(&finding.detail))
    };
    let findings = String::from_iter(verdict::findings(profile).into_iter().map(finding));
    let heading = if findings.is_empty() { "No step takes any cycles" } else { "What costs most" };
    let advice = advice(profile).unwrap_or_default();
    let notes = each("p", "note", profile.notes.iter().filter(|note| Some(*note) != divergence.as_ref()));
    format!(
        r#"<section id="verdict"><h1 class="{class}">{headline}</h1>{caveat}{alarm}<div class="cards">{cards}</div>
<h2>{heading}</h2><ol id="findings">{findings}</ol>{advice}{notes}</section>"#
    )
}

fn card(id: &str, name: &str, figure: &str, bar: &str, detail: &str) -> String {
    format!(
        r#"<div class="card" id="{id}"><h2>{name}</h2><p class="figure">{figure}</p>{bar}<p>{detail}</p></div>"#
    )
}

fn fullest(profile: &Profile) -> String {
    let memory = &profile.memory;
    let figure = format!("{} <small>of {}</small>", size(memory.max_tile_bytes), size(memory.tile_bytes));
    let used = memory.max_tile_bytes as f64 / memory.tile_bytes as f64;
    let detail = format!(
        "{} of tile {}; {} on all tiles together",
        percent(memory.max_tile_bytes, memory.tile_bytes),
        memory.fullest_tile,
        size(memory.total_bytes),
    );
    card(
        "fullest",
        "Fullest tile",
        &figure,
        &bar(&[(if profile.fits { "always_live" } else { "over" }, used)]),
        &detail,
    )
}

fn latency(profile: &Profile) -> String {
    let cycles = profile.cycles;
    let kinds = cycles_by_kind(cycles);
    let keys = kinds.iter().filter(|(_, count)| *count > 0).map(|(kind, count)| {
        format!(r#"<span class="key"><i class="{kind}"></i>{kind} {}</span>"#, percent(*count, cycles.total))
    });
    let waiting = (cycles.waiting > 0).then(|| {
        format!(
            "<br>That is the critical path. The average IPU waits for {} of it.",
            percent(cycles.waiting, cycles.total)
        )
    });
    let figure =
        format!("{} <small>{} cycles</small>", duration(profile.device_seconds), grouped(cycles.total));
    let shares = kinds.map(|(kind, count)| (kind, count as f64 / cycles.total.max(1) as f64));
    card("latency", "Latency", &figure, &bar(&shares), &String::from_iter(keys.chain(waiting)))
}

fn peak(profile: &Profile) -> String {
    let share = verdict::share_of_peak(profile);
    let dtype = if profile.main_type().is_ipu_fp8() { "fp8".into() } else { profile.main_type().to_string() };
    let detail = format!(
        "{} of {} in {dtype}",
        rate(verdict::flops_per_second(profile)),
        rate(profile.peak_flops_per_second)
    );
    card(
        "peak",
        "Share of peak FLOP/s",
        &format!("{:.1}%", 100.0 * share),
        &bar(&[("compute", share)]),
        &detail,
    )
}

fn host(profile: &Profile) -> String {
    let both = profile.host_seconds + profile.device_seconds;
    let share = if both > 0.0 { profile.host_seconds / both } else { 0.0 };
    let figure = format!("{} <small>{}</small>", duration(profile.host_seconds), size(profile.host_bytes));
    let hidden = if profile.target.io_tiles > 0 { ", as far as I/O tiles do not hide them" } else { "" };
    let detail = format!("They come on top of the latency{hidden}, and are {:.1}% of both.", 100.0 * share);
    card("host", "Host transfers", &figure, &bar(&[("host", share)]), &detail)
}

fn advice(profile: &Profile) -> Option<String> {
    let item = |Remedy { flags, reason }| {
        let flags = escaped(&flags);
        let button = format!(r#"<button type="button" class="copy" aria-label="Copy {flags}">Copy</button>"#);
        format!("<li><span><code>{flags}</code> {button}</span> <span>{}</span></li>", escaped(&reason))
    };
    let items = String::from_iter(remedies(profile).into_iter().map(item));
    let hint = "Add one or several to the end of the command. In Python they are keywords, such as half=True, and --fit is popsim.fit.";
    (!items.is_empty()).then(|| {
        format!(r#"<div id="remedies"><h2>What to try</h2><ul>{items}</ul><p class="hint">{hint}</p></div>"#)
    })
}

fn run(profile: &Profile) -> String {
    let entry = |name: &str, html: String| {
        if html.is_empty() { html } else { format!("<dt>{name}</dt><dd>{html}</dd>") }
    };
    let mut entries = entry("Model", escaped(&profile.title))
        + &entry("Settings", each("code", "flag", facts::flags(profile)));
    entries.extend(facts::facts(profile).into_iter().map(|(name, text)| entry(name, escaped(&text))));
    format!(r#"<section id="run"><h2>This run</h2><dl>{entries}</dl></section>"#)
}

fn ipus(profile: &Profile) -> Option<String> {
    if profile.ipus.len() == 1 && profile.stages.is_empty() {
        return None;
    }
    let sentences = each("p", "sentence", ipus::explanation(profile));
    let mut tables = scrolling("IPUs", &table(ipus::IPU_HEADS, 1, ipus::ipu_rows(profile)));
    if !profile.stages.is_empty() {
        tables += &scrolling("Pipeline stages", &table(ipus::STAGE_HEADS, 1, ipus::stage_rows(profile)));
    }
    Some(format!(r#"<section id="ipus"><h2>Which IPU waits</h2>{sentences}{tables}</section>"#))
}

fn sparse_layers(profile: &Profile) -> Option<String> {
    let found = profile.sparsity.as_ref()?;
    let sentence = each("p", "sentence", [sparsity::sentence(profile, found)]);
    let layers = table(sparsity::HEADS, sparsity::TEXT_COLUMNS, found.layers.iter().map(sparsity::row));
    Some(format!(
        r#"<section id="sparsity"><h2>Sparse layers</h2>{sentence}{}</section>"#,
        scrolling("Sparse layers", &layers)
    ))
}

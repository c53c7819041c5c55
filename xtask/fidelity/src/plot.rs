//! Predicted against published, as an SVG picture with logarithmic axes.

use std::fmt::Write;

use crate::families::Family;
use crate::rebuild::Pair;

const SIDE: f64 = 300.0;
const MARGIN: f64 = 50.0;
/// Okabe and Ito's colours, which people who confuse red and green can tell apart, and two more.
const COLOURS: [&str; 9] =
    ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999", "#5d3a9b"];

fn panel(svg: &mut String, left: f64, title: &str, pairs: &[&Pair]) -> std::fmt::Result {
    let powers = || pairs.iter().flat_map(|pair| [pair.predicted, pair.published]).map(f64::log10);
    let low = powers().fold(f64::MAX, f64::min).floor();
    let high = powers().fold(f64::MIN, f64::max).ceil();
    let place = |power: f64| (power - low) / (high - low) * SIDE;
    write!(
        svg,
        r##"<g transform="translate({left},30)"><text y="-10" font-weight="bold">{title}</text><path d="M0 0V{SIDE}H{SIDE}M0 {SIDE}L{SIDE} 0" stroke="#888" fill="none"/>"##
    )?;
    for power in low as i32..=high as i32 {
        let at = place(power.into());
        write!(
            svg,
            r#"<text x="{at:.0}" y="{}" text-anchor="middle">1e{power}</text><text x="-5" y="{:.0}" text-anchor="end">1e{power}</text>"#,
            SIDE + 14.0,
            SIDE - at + 4.0
        )?;
    }
    write!(
        svg,
        r#"<text x="{SIDE}" y="{}" text-anchor="end">published</text><text x="6" y="10">predicted</text>"#,
        SIDE - 6.0
    )?;
    let mut families: Vec<_> = pairs.iter().map(|pair| pair.family).collect();
    families.sort_unstable();
    families.dedup();
    for (number, (family, colour)) in families.into_iter().zip(COLOURS).enumerate() {
        write!(
            svg,
            r#"<g fill="{colour}"><text y="{}">● {}</text>"#,
            SIDE + 36.0 + 14.0 * number as f64,
            family.name_and_bound().0
        )?;
        for pair in pairs.iter().filter(|pair| pair.family == family) {
            write!(
                svg,
                r#"<circle cx="{:.0}" cy="{:.0}" r="2" opacity=".6"/>"#,
                place(pair.published.log10()),
                SIDE - place(pair.predicted.log10())
            )?;
        }
        svg.push_str("</g>\n");
    }
    writeln!(svg, "</g>")
}

pub(crate) fn plot(pairs: &[Pair]) -> Result<String, std::fmt::Error> {
    let width = 3.0 * (SIDE + MARGIN) + 20.0;
    let height = SIDE + 190.0;
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11"><rect width="100%" height="100%" fill="white"/>"#
    );
    // A speed-up over a dense product is a ratio, and has no place among cycles.
    let shown = |wanted: fn(Family) -> bool| {
        pairs.iter().filter(|pair| wanted(pair.family) && pair.published > 10.0).collect::<Vec<_>>()
    };
    let panels = [
        ("Hardware, cycles", shown(Family::is_hardware)),
        ("IPUModel, cycles", shown(|family| !family.is_hardware() && family < Family::ModelMemory)),
        ("IPUModel, bytes", shown(|family| family >= Family::ModelMemory)),
    ];
    for (number, (title, pairs)) in panels.iter().enumerate().filter(|(_, (_, pairs))| !pairs.is_empty()) {
        panel(&mut svg, MARGIN + number as f64 * (SIDE + MARGIN), title, pairs)?;
    }
    Ok(svg + "</svg>\n")
}

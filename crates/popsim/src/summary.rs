//! What the command says beside a profile's own summary.

use popart_ir::{Comparison, Ir, Patterns};
use poplar_sim::Profile;
use popsim_report::text::{duration, grouped, harmless, short_name, table};

use crate::report::Wall;

pub(crate) fn text(profile: &Profile, wall: &Wall, lines: &[String]) -> String {
    let mut sections = vec![popsim_report::summary(profile)];
    sections.extend((!lines.is_empty()).then(|| lines.join("\n")));
    let mut host = format!(
        "On this host: loaded in {}, compiled in {}",
        duration(wall.load_s),
        duration(wall.compile_s)
    );
    let mut runs = wall.run_s.clone();
    runs.sort_by(f64::total_cmp);
    if let Some(&median) = runs.get(runs.len() / 2) {
        host += &format!(", ran in {}", duration(median));
        host += &if runs.len() > 1 {
            format!(" (median of {})", grouped(runs.len() as u64))
        } else {
            String::new()
        };
    }
    sections.push(host + ". Cycles are estimates.");
    sections.join("\n\n")
}

/// The errors against f32, as two tables.
pub(crate) fn comparison(Comparison { outputs, nodes, .. }: &Comparison) -> String {
    let error = |error: f64| format!("{error:.2e}");
    let outputs = outputs.iter().map(|output| {
        let name = format!("  {}", short_name(&output.name));
        [name, error(output.relative), error(output.largest), format!("{:.6}", output.cosine)]
    });
    let mut text = format!("\n{}", table(["Against f32", "relative error", "largest", "cosine"], 1, outputs));
    if !nodes.is_empty() {
        let rows = nodes.iter().map(|node| {
            [
                format!("  {}", short_name(&node.node)),
                node.kind.clone(),
                error(node.before),
                error(node.after),
            ]
        });
        text += &format!("\n\n{}", table(["Where the error grows most", "", "inputs", "results"], 2, rows));
    }
    harmless(&text)
}

/// One line that says which patterns fired, and how often.
pub(crate) fn patterns(ir: &Ir) -> String {
    let count = |name| {
        ir.pattern_events().iter().filter(|event| event.pattern == name && event.declined.is_none()).count()
    };
    let fired: Vec<_> = Patterns::names()
        .filter(|&name| count(name) > 0)
        .map(|name| format!("{name} ×{}", count(name)))
        .collect();
    format!("Patterns that fired: {}.", if fired.is_empty() { "none".into() } else { fired.join(", ") })
}

/// What might make a model fit, judging by what fills its fullest tile.
pub(crate) fn remedies(profile: &Profile, is_generating: bool) -> String {
    let memory = &profile.memory;
    let fullest = memory.tiles[memory.fullest_tile];
    let tiles_needed = memory.total_bytes.div_ceil(memory.tile_bytes);
    let mut remedies = vec!["--fit, which searches for settings that fit".to_owned()];
    let is_of_a_product = |name: &str| name.ends_with("/multiply") || name.ends_with("/partials");
    if memory.largest.iter().any(|item| {
        is_of_a_product(&item.name) && item.bytes >= fullest.total.saturating_sub(memory.tile_bytes) / 2
    }) {
        remedies.push("a lower --memory-proportion, to shrink a matrix product's temporaries".to_owned());
    }
    if is_generating {
        remedies.push("a smaller batch or --context, or --weights int8".to_owned());
    } else if fullest.total.saturating_sub(fullest.temporaries) < memory.tile_bytes
        || fullest.temporaries > fullest.always_live
    {
        remedies.push("--accumulate N or a smaller batch, or when training, --recompute".to_owned());
    }
    if profile.target.remote_capacity_bytes > 0
        && memory.remote_bytes == 0
        && fullest.always_live > fullest.temporaries
    {
        remedies.push("--stream-weights, or when training, --stream-optimizer-state".to_owned());
    }
    remedies.push("--half, which halves every f32 tensor".to_owned());
    remedies.push(if tiles_needed > memory.tiles.len() as u64 {
        format!("more --ipus or --tiles: it needs about {} tiles", grouped(tiles_needed))
    } else {
        "more --ipus or --tiles".to_owned()
    });
    remedies.push("--allow-out-of-memory, to run it all the same".to_owned());
    format!("  try:\n    {}", remedies.join("\n    "))
}

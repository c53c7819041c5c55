//! What the command says beside a profile's own summary.

use popart_ir::{Comparison, Ir, Patterns};
use poplar_sim::Profile;
use popsim_report::text::{duration, grouped, harmless, short_name, table};

/// Seconds on the host, and its instructions.
#[derive(Default, serde::Serialize)]
pub(crate) struct Wall {
    pub load_s: f64,
    pub compile_s: f64,
    pub run_s: Vec<f64>,
    pub instruction_set: String,
}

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

/// What might make a model fit.
pub(crate) fn remedies(profile: &Profile) -> String {
    let suited = popsim_report::remedies(profile).into_iter().map(|remedy| [remedy.flags, remedy.reason]);
    let last = ["--allow-out-of-memory", "Runs it all the same."].map(String::from);
    table(["  try:", ""], 2, suited.chain([last]).map(|[flags, reason]| [format!("    {flags}"), reason]))
}

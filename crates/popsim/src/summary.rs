//! A profile as a few tables for a person to read.

use std::cmp::Reverse;
use std::collections::HashMap;

use comfy_table::{CellAlignment, Table, presets};
use popart_ir::{Ir, Patterns};
use poplar_sim::Profile;

use crate::report::Wall;

const NODES_LISTED: usize = 10;
const NAME_WIDTH: usize = 56;

/// A number with its thousands set apart.
pub(crate) fn grouped(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// A size in binary units.
pub(crate) fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{:.*} {unit}", usize::from(power > 0), bytes as f64 / 1024_f64.powi(power as i32))
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.1} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// Columns of text, with all but the first `text_columns` set to the right.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    text_columns: usize,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (position, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if position == 0 { 0 } else { 2 }, 0));
        column.set_cell_alignment(if position < text_columns {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt()
}

pub(crate) fn text(profile: &Profile, ir: Option<&Ir>, wall: &Wall, lines: &[String]) -> String {
    let mut sections = vec![verdict(profile), cycles(profile), memory(profile)];
    sections.extend((profile.ipus.len() > 1).then(|| ipus(profile)));
    sections.extend((!profile.stages.is_empty()).then(|| stages(profile)));
    sections.extend(nodes(profile, ir));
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
    sections.push(
        profile
            .notes
            .iter()
            .cloned()
            .chain([host + ". Cycles are estimates."])
            .collect::<Vec<_>>()
            .join("\n"),
    );
    sections.join("\n\n")
}

fn verdict(profile: &Profile) -> String {
    let (target, memory) = (&profile.target, &profile.memory);
    let device =
        if target.ipus > 1 { format!("{} × {}", target.ipus, target.name) } else { target.name.clone() };
    let rate = if profile.flops > 0 && profile.cycles.total > 0 {
        format!(", {:.2} TFLOP/s", profile.flops as f64 / profile.device_seconds / 1e12)
    } else {
        String::new()
    };
    format!(
        "{} {device}: the fullest tile needs {} of its {} ({}), and {} of {} tiles are used.\nOne run takes {} cycles: {} at {} MHz{rate}.",
        if profile.fits { "Fits" } else { "Does not fit" },
        size(memory.max_tile_bytes),
        size(memory.tile_bytes),
        percent(memory.max_tile_bytes, memory.tile_bytes),
        grouped(profile.tiles_used as u64),
        grouped(target.tiles() as u64),
        grouped(profile.cycles.total),
        duration(profile.device_seconds),
        target.clock_mhz,
    )
}

fn cycles(profile: &Profile) -> String {
    let cycles = profile.cycles;
    let kinds = [
        ("compute", cycles.compute),
        ("exchange", cycles.exchange),
        ("sync", cycles.sync),
        ("link", cycles.link),
        ("total", cycles.total),
    ];
    let rows = kinds.into_iter().filter(|&(kind, _)| kind != "link" || profile.target.ipus > 1);
    let rows = rows.map(|(kind, count)| [format!("  {kind}"), grouped(count), percent(count, cycles.total)]);
    table(
        ["Where the cycles go", "cycles", "share"],
        1,
        rows.chain([["  host transfers, apart".into(), grouped(cycles.host), String::new()]]),
    )
}

fn memory(profile: &Profile) -> String {
    let memory = &profile.memory;
    let row = |name: &str, part: fn(&poplar_sim::TileMemory) -> u64| {
        [
            format!("  {name}"),
            size(part(&memory.tiles[memory.fullest_tile])),
            size(memory.tiles.iter().map(part).fold(0, u64::saturating_add)),
        ]
    };
    let rows = [
        row("always live", |tile| tile.variables),
        row("temporaries", |tile| tile.temporaries),
        row("exchange code", |tile| tile.exchange_code),
        row("other code, state, stacks", |tile| tile.code + tile.vertex_state + tile.stack),
        row("total", |tile| tile.total),
    ];
    table(["Memory", &format!("fullest tile ({})", memory.fullest_tile), "all tiles"], 1, rows)
}

fn ipus(profile: &Profile) -> String {
    let rows = profile.ipus.iter().enumerate().map(|(number, ipu)| {
        let memory = ipu.memory;
        [
            format!("  IPU {number}"),
            grouped(ipu.busy),
            percent(ipu.waiting, profile.cycles.total),
            size(memory.total),
            size(memory.variables),
            size(memory.temporaries),
        ]
    });
    table(["Each IPU", "busy cycles", "waiting", "fullest tile", "always live", "temporaries"], 1, rows)
}

fn stages(profile: &Profile) -> String {
    let rows = profile.stages.iter().map(|stage| {
        [
            format!("  {} on IPU {}", stage.name, stage.ipu),
            grouped(stage.busy),
            percent(stage.waiting, profile.cycles.total),
            size(stage.max_tile_bytes),
        ]
    });
    table(["Each pipeline stage", "busy cycles", "waiting", "fullest tile"], 1, rows)
}

fn nodes(profile: &Profile, ir: Option<&Ir>) -> Option<String> {
    // One ONNX node may have become several, of which the views cost nothing.
    let kinds: HashMap<_, _> = ir
        .into_iter()
        .flat_map(Ir::ops)
        .filter(|&(_, kind)| !["Reshape", "Transpose", "Expand", "Identity"].contains(&kind))
        .collect();
    let mut ops: Vec<_> = profile.ops.iter().filter(|op| op.cycles.total > 0).collect();
    ops.sort_by_key(|op| Reverse(op.cycles.total));
    // IPUs work at the same time, so their nodes take more cycles together than the run does.
    let all = ops.iter().map(|op| op.cycles.total).fold(0, u64::saturating_add);
    let (listed, others) = ops.split_at(ops.len().min(NODES_LISTED));
    let rows = listed.iter().map(|op| {
        let (length, name) = (op.name.chars().count(), op.name.replace('\n', " "));
        let name = if length > NAME_WIDTH {
            format!("…{}", name.chars().skip(length + 1 - NAME_WIDTH).collect::<String>())
        } else {
            name
        };
        let (kind, cycles) = (kinds.get(&*op.name).copied().unwrap_or_default(), op.cycles.total);
        [
            format!("  {name}"),
            kind.into(),
            grouped(cycles),
            percent(cycles, all),
            size(op.exchange_bytes),
            grouped(op.tiles as u64),
        ]
    });
    let rest = (!others.is_empty()).then(|| {
        let (cycles, bytes) =
            (others.iter().map(|op| op.cycles.total).sum(), others.iter().map(|op| op.exchange_bytes).sum());
        [
            format!("  {} more", others.len()),
            String::new(),
            grouped(cycles),
            percent(cycles, all),
            size(bytes),
            String::new(),
        ]
    });
    (!ops.is_empty())
        .then(|| table(["Costliest nodes", "", "cycles", "share", "exchanged", "tiles"], 2, rows.chain(rest)))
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
pub(crate) fn remedies(profile: &Profile) -> String {
    let memory = &profile.memory;
    let fullest = memory.tiles[memory.fullest_tile];
    let tiles_needed = memory.total_bytes.div_ceil(memory.tile_bytes);
    let mut remedies = vec!["--fit, which searches for settings that fit".to_owned()];
    let is_of_a_product = |name: &str| name.ends_with("/multiply") || name.ends_with("/partials");
    if memory
        .largest
        .iter()
        .any(|item| is_of_a_product(&item.name) && item.bytes >= (fullest.total - memory.tile_bytes) / 2)
    {
        remedies.push("a lower --memory-proportion, to shrink a matrix product's temporaries".to_owned());
    }
    if fullest.total.saturating_sub(fullest.temporaries) < memory.tile_bytes
        || fullest.temporaries > fullest.variables
    {
        remedies.push("--accumulate N or a smaller batch, or when training, --recompute".to_owned());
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

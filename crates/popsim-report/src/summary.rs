//! A profile as a few tables for a person to read.

use std::cmp::Reverse;

use poplar_sim::Profile;

use crate::text::{cycles_by_kind, grouped, harmless, indented, percent, short_name, size, sum, table};
use crate::{ipus, sparsity, verdict};

const NODES_LISTED: usize = 10;

/// Whether it fits, where its cycles and memory go, and its costliest nodes, as plain text.
pub fn summary(profile: &Profile) -> String {
    let mut sections = vec![verdict::sentences(profile), cycles(profile), memory(profile)];
    sections.extend((profile.ipus.len() > 1 || !profile.stages.is_empty()).then(|| ipus(profile)));
    sections.extend(nodes(profile));
    sections.extend(sparse_layers(profile));
    sections.extend((!profile.notes.is_empty()).then(|| profile.notes.join("\n")));
    sections.extend(profile.divergence().filter(|sentence| !profile.notes.contains(sentence)));
    harmless(&sections.join("\n\n"))
}

fn cycles(profile: &Profile) -> String {
    let cycles = profile.cycles;
    let kinds = cycles_by_kind(cycles).into_iter().chain([("total", cycles.total)]);
    let has_links = profile.target.ipus > 1;
    let has_remote = profile.memory.remote_bytes > 0;
    let rows = kinds.filter(|&(kind, _)| (kind != "link" || has_links) && (kind != "remote" || has_remote));
    let rows = rows.map(|(kind, count)| [format!("  {kind}"), grouped(count), percent(count, cycles.total)]);
    let waiting = has_links.then(|| {
        [
            "  average IPU waiting, apart".into(),
            grouped(cycles.waiting),
            percent(cycles.waiting, cycles.total),
        ]
    });
    let host = ["  host transfers, apart".into(), grouped(cycles.host), String::new()];
    let exposed = (profile.target.io_tiles > 0).then(|| {
        let exposed = (profile.host_seconds * profile.target.clock_mhz * 1e6).round() as u64;
        ["    not hidden by I/O tiles".into(), grouped(exposed), String::new()]
    });
    let title = if has_links { "Where the cycles go, on the critical path" } else { "Where the cycles go" };
    table([title, "cycles", "share"], 1, rows.chain(waiting).chain([host]).chain(exposed))
}

fn memory(profile: &Profile) -> String {
    let memory = &profile.memory;
    let row = |name: &str, part: fn(&poplar_sim::TileMemory) -> u64| {
        [
            format!("  {name}"),
            size(part(&memory.tiles[memory.fullest_tile])),
            size(sum(memory.tiles.iter().map(part))),
        ]
    };
    let rows = [
        row("always live", |tile| tile.always_live),
        row("temporaries", |tile| tile.temporaries),
        row("exchange code", |tile| tile.exchange_code),
        row("other code, state, stacks", |tile| sum([tile.code, tile.vertex_state, tile.stack])),
        row("total", |tile| tile.total),
    ];
    let on_fullest = |all: &[u64]| size(all.get(memory.fullest_tile).copied().unwrap_or(0));
    let used = [
        "    in use, without gaps".into(),
        on_fullest(&memory.tile_used),
        size(sum(memory.tile_used.iter().copied())),
    ];
    let span = ["    span of addresses".into(), on_fullest(&memory.tile_spans), String::new()];
    let remote = (memory.remote_bytes > 0)
        .then(|| ["  in Streaming Memory, apart".into(), String::new(), size(memory.remote_bytes)]);
    let rows = rows.into_iter().chain([used, span]).chain(remote);
    table(["Memory", &format!("fullest tile ({})", memory.fullest_tile), "all tiles"], 1, rows)
}

fn ipus(profile: &Profile) -> String {
    let mut parts = vec![table(ipus::IPU_HEADS, 1, ipus::ipu_rows(profile).map(indented))];
    parts.extend(
        (!profile.stages.is_empty())
            .then(|| table(ipus::STAGE_HEADS, 1, ipus::stage_rows(profile).map(indented))),
    );
    parts.push(ipus::explanation(profile).join("\n"));
    parts.join("\n\n")
}

fn nodes(profile: &Profile) -> Option<String> {
    let mut ops: Vec<_> = profile.ops.iter().filter(|op| op.cycles.total > 0).collect();
    ops.sort_by_key(|op| Reverse(op.cycles.total));
    // IPUs work at the same time, so their nodes take more cycles together than the run does.
    let all = sum(ops.iter().map(|op| op.cycles.total));
    let (listed, others) = ops.split_at(ops.len().min(NODES_LISTED));
    let rows = listed.iter().map(|op| {
        let name = short_name(&op.name);
        let kind = short_name(&op.kind);
        let cycles = op.cycles.total;
        [
            format!("  {name}"),
            kind,
            grouped(cycles),
            percent(cycles, all),
            size(op.exchange_bytes),
            grouped(op.tiles as u64),
        ]
    });
    let rest = (!others.is_empty()).then(|| {
        let cycles = sum(others.iter().map(|op| op.cycles.total));
        let bytes = sum(others.iter().map(|op| op.exchange_bytes));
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

fn sparse_layers(profile: &Profile) -> Option<String> {
    let found = profile.sparsity.as_ref()?;
    let rows = found.layers.iter().map(|layer| {
        let mut row = sparsity::row(layer);
        row[0] = format!("  {}", short_name(&layer.name));
        row
    });
    let table =
        (!found.layers.is_empty()).then(|| table(sparsity::HEADS, sparsity::TEXT_COLUMNS, rows) + "\n");
    Some(table.unwrap_or_default() + &sparsity::sentence(profile, found))
}

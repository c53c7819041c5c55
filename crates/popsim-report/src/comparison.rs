//! The difference of two profiles.

use std::cmp::Reverse;

use indexmap::IndexMap;
use poplar_sim::Profile;

use crate::text::{duration, grouped, harmless, indented, short_name, size, table};
use crate::verdict;

const NODES_LISTED: usize = 10;
pub(crate) const NO_NODE_DIFFERS: &str = "Every node takes the same cycles in both.";

/// A figure's name, its value in each profile, and the change from the second to the first.
pub(crate) type Row = [String; 4];

fn change(own: f64, other: f64) -> String {
    match own - other {
        0.0 => String::new(),
        _ if other == 0.0 => "new".into(),
        difference => format!("{:+.1}%", 100.0 * difference / other),
    }
}

pub(crate) fn figures(profiles: [&Profile; 2]) -> Vec<Row> {
    let real = |name: &str, of: fn(&Profile) -> f64, show: fn(f64) -> String| {
        let [own, other] = profiles.map(of);
        [name.into(), show(own), show(other), change(own, other)]
    };
    let whole = |name: &str, of: fn(&Profile) -> u64, show: fn(u64) -> String| {
        let [own, other] = profiles.map(of);
        [name.into(), show(own), show(other), change(own as f64, other as f64)]
    };
    let [own, other] = profiles.map(verdict::fit);
    let mut rows = vec![
        ["verdict".into(), own, other, String::new()],
        real("latency", |profile| profile.device_seconds, duration),
        real("share of peak", verdict::share_of_peak, |share| format!("{:.1}%", 100.0 * share)),
        whole("total cycles", |profile| profile.cycles.total, grouped),
        whole("compute", |profile| profile.cycles.compute, grouped),
        whole("exchange", |profile| profile.cycles.exchange, grouped),
        whole("sync", |profile| profile.cycles.sync, grouped),
        whole("link", |profile| profile.cycles.link, grouped),
        whole("remote", |profile| profile.cycles.remote, grouped),
        whole("average IPU waiting", |profile| profile.cycles.waiting, grouped),
        whole("bytes exchanged", |profile| profile.exchange_bytes, size),
        whole("fullest tile", |profile| profile.memory.max_tile_bytes, size),
        whole("all tiles", |profile| profile.memory.total_bytes, size),
        whole("Streaming Memory", |profile| profile.memory.remote_bytes, size),
        real("host transfers", |profile| profile.host_seconds, duration),
    ];
    let [own, other] = profiles.map(last_loss);
    if own.is_some() || other.is_some() {
        rows.insert(
            1,
            ["last loss".into(), own.unwrap_or_default(), other.unwrap_or_default(), String::new()],
        );
    }
    rows
}

fn last_loss(profile: &Profile) -> Option<String> {
    profile.divergence().map(|_| "diverged".into()).or(profile.losses.last().map(|loss| format!("{loss:.4}")))
}

/// The nodes whose cycles differ most. Nodes are matched by name.
pub(crate) fn nodes(profiles: [&Profile; 2]) -> Vec<Row> {
    let mut by_name = IndexMap::<&str, [u64; 2]>::new();
    for (side, profile) in profiles.into_iter().enumerate() {
        profile.ops.iter().for_each(|op| by_name.entry(&op.name).or_default()[side] = op.cycles.total);
    }
    by_name.retain(|_, [own, other]| own != other);
    by_name.sort_by_key(|_, [own, other]| Reverse(own.abs_diff(*other)));
    let row = |(name, [own, other]): (&str, [u64; 2])| {
        [short_name(name), grouped(own), grouped(other), change(own as f64, other as f64)]
    };
    by_name.into_iter().take(NODES_LISTED).map(row).collect()
}

/// The main figures of two profiles side by side, and the nodes that differ most, as plain text. Changes are from
/// `against` to `profile`.
pub fn comparison(profile: &Profile, against: &Profile) -> String {
    let profiles = [profile, against];
    let indented = |rows: Vec<Row>| rows.into_iter().map(indented);
    let mut text = table(["Figure", "this", "against", "change"], 1, indented(figures(profiles)));
    text += "\n\n";
    text += &match nodes(profiles) {
        rows if rows.is_empty() => NO_NODE_DIFFERS.into(),
        rows => {
            table(["Cycles of the nodes that differ most", "this", "against", "change"], 1, indented(rows))
        }
    };
    harmless(&text)
}

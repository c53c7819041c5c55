//! What fills the fullest tile.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::allocate::Owner;
use super::liveness::Lifetime;
use super::pack::{self, Request};
use super::placement::ALIGNMENT;
use super::schedule::Schedule;
use crate::graph::Variables;
use crate::{LiveItem, TileMemory};

/// How many of the fullest tile's items a profile lists.
const LARGEST_LISTED: usize = 10;

/// The step at which most is live on a tile, and what is.
pub(super) fn peak(
    owners: &[Owner],
    requests: &[Request<'_>],
    variables: &Variables,
    schedule: &Schedule,
) -> (Option<String>, Vec<LiveItem>) {
    let time = pack::peak(requests, ALIGNMENT).map(|(time, _)| time);
    let step = time
        .and_then(|time| schedule.timeline[time as usize])
        .map(|step| schedule.steps[step].label.to_string());

    let item = |(owner, request): (&Owner, &Request<'_>)| {
        let always_live = matches!(request.lifetime, Lifetime::Always);
        let is_live = always_live
            || request.lifetime.spans().iter().any(|span| time.is_some_and(|time| span.contains(&time)));
        let name = || match *owner {
            Owner::Variable(number) => variables.list[number as usize].name.to_string(),
            Owner::Buffers { step } => schedule.steps[step as usize].buffers_name(),
        };
        is_live.then(|| LiveItem { name: name(), bytes: request.bytes, always_live })
    };
    (step, owners.iter().zip(requests).filter_map(item).collect())
}

/// The largest of a tile's items and its code. The variables of one tensor share a name, and count as one.
pub(super) fn largest(items: Vec<LiveItem>, need: &TileMemory) -> Vec<LiveItem> {
    let code = [
        ("exchange code", need.exchange_code),
        ("vertex state", need.vertex_state),
        ("vertex and control code", need.code),
    ];
    let mut by_name: BTreeMap<(String, bool), u64> =
        code.map(|(name, bytes)| ((name.into(), true), bytes)).into();
    for item in items {
        let bytes = by_name.entry((item.name, item.always_live)).or_default();
        *bytes = bytes.saturating_add(item.bytes);
    }
    let mut items: Vec<_> = by_name
        .into_iter()
        .map(|((name, always_live), bytes)| LiveItem { name, bytes, always_live })
        .collect();
    items.retain(|item| item.bytes > 0);
    items.sort_by_key(|item| Reverse(item.bytes));
    items.truncate(LARGEST_LISTED);
    items
}

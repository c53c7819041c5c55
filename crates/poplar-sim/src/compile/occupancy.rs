//! Which addresses are taken when, for packings in which many things are live together.

use std::ops::RangeInclusive;

/// Sorted stretches of addresses, as starts and ends. Those that touch are merged, so there are few.
type Taken = Vec<(u64, u64)>;

fn take(taken: &mut Taken, (start, end): (u64, u64)) {
    let first = taken.partition_point(|other| other.1 < start);
    let last = taken.partition_point(|other| other.0 <= end);
    if first == last {
        return taken.insert(first, (start, end));
    }
    taken[first] = (taken[first].0.min(start), taken[last - 1].1.max(end));
    taken.drain(first + 1..last);
}

/// A binary tree over time. Node 1 is the root, and the children of `n` are `2 n` and `2 n + 1`.
pub(super) struct Occupancy {
    /// The times at which a lifetime begins. Two that meet do so at one of these, so they are the leaves.
    times: Vec<u32>,
    /// For each node, what was taken for its whole time, and what is taken at any of it.
    throughout: Vec<Taken>,
    ever: Vec<Taken>,
}

impl Occupancy {
    /// `starts` are in order.
    pub(super) fn new(starts: impl Iterator<Item = u32>) -> Self {
        let mut times: Vec<_> = starts.collect();
        times.dedup();
        let nodes = vec![Taken::new(); 2 * times.len().next_power_of_two()];
        Self { times, throughout: nodes.clone(), ever: nodes }
    }

    /// Takes the lowest `size` bytes, from `floor` up, that are free during all `spans`, and gives their address.
    pub(super) fn place(&mut self, spans: &[RangeInclusive<u32>], size: u64, floor: u64) -> u64 {
        let (mut within, mut above) = (Vec::new(), Vec::new());
        for span in spans {
            let leaves = (
                self.times.partition_point(|time| time < span.start()),
                self.times.partition_point(|time| time <= span.end()),
            );
            visit(1, (0, self.ever.len() / 2), leaves, &mut within, &mut above);
        }
        let lists = within
            .iter()
            .map(|&node| &self.ever[node][..])
            .chain(above.iter().map(|&node| &self.throughout[node][..]));
        let (mut lists, mut offset, mut before): (Vec<_>, _, _) =
            (lists.filter(|list| !list.is_empty()).collect(), floor, None);
        while before.replace(offset) != Some(offset) {
            for list in &mut lists {
                while let Some((&(_, end), rest)) =
                    list.split_first().filter(|(first, _)| first.0 < offset.saturating_add(size))
                {
                    (offset, *list) = (offset.max(end), rest);
                }
            }
        }
        let stretch = (offset, offset.saturating_add(size));
        within.iter().for_each(|&node| take(&mut self.throughout[node], stretch));
        within.iter().chain(&above).for_each(|&node| take(&mut self.ever[node], stretch));
        offset
    }
}

/// Finds the highest nodes that lie `within` the `wanted` leaves, and those `above` them.
fn visit(
    node: usize,
    own: (usize, usize),
    wanted: (usize, usize),
    within: &mut Vec<usize>,
    above: &mut Vec<usize>,
) {
    if wanted.0 <= own.0 && own.1 <= wanted.1 {
        within.push(node);
    } else if wanted.0 < own.1 && own.0 < wanted.1 {
        above.push(node);
        let middle = own.0.midpoint(own.1);
        visit(2 * node, (own.0, middle), wanted, within, above);
        visit(2 * node + 1, (middle, own.1), wanted, within, above);
    }
}

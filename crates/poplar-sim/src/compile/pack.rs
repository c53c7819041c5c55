//! Places things with lifetimes in one stretch of memory.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::liveness::Lifetime;
use super::occupancy::Occupancy;

/// With more neighbours than this for each request, a tree over time is faster than lists of them.
const MAX_LISTED_NEIGHBOURS: usize = 48;

/// Something that needs `bytes` during its lifetime.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub bytes: u64,
    pub lifetime: &'a Lifetime,
    /// Whether it is placed before all that are not.
    pub is_first: bool,
    pub beyond: Option<Beyond>,
}

/// Keeps the last `bytes` of a request out of the stretch of `grain` bytes in which one of the first ends.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Beyond {
    /// The position of that one among the requests.
    pub other: usize,
    pub grain: u64,
    pub bytes: u64,
}

impl<'a> Request<'a> {
    pub(crate) fn new(bytes: u64, lifetime: &'a Lifetime) -> Self {
        Self { bytes, lifetime, is_first: false, beyond: None }
    }
}

pub(crate) struct Packing {
    pub offsets: Vec<u64>,
    /// What is always live comes first, and ends here.
    pub always_live: u64,
    pub end: u64,
}

/// Places requests so that two share bytes only if they are never live together: largest first, each as low as it fits.
pub(crate) fn pack(requests: &[Request<'_>], alignment: u64) -> Packing {
    let size =
        |request: usize| requests[request].bytes.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
    let mut packing = Packing { offsets: vec![0; requests.len()], always_live: 0, end: 0 };
    let mut order = Vec::with_capacity(requests.len());
    let mut spans = Vec::with_capacity(requests.len());
    for (number, request) in requests.iter().enumerate() {
        if let Lifetime::Always = request.lifetime {
            packing.offsets[number] = packing.always_live;
            packing.always_live = packing.always_live.saturating_add(size(number));
        } else if !request.lifetime.spans().is_empty() {
            order.push(number);
            spans.extend(request.lifetime.spans().iter().map(|span| (*span.start(), *span.end(), number)));
        }
    }
    let priority = |request: usize| (!requests[request].is_first, Reverse(requests[request].bytes), request);
    let floor = |request: usize, packing: &Packing| {
        let Some(Beyond { other, grain, bytes }) = requests[request].beyond else {
            return packing.always_live;
        };
        let end = packing.offsets[other].saturating_add(size(other)).saturating_sub(packing.always_live);
        let boundary = end.checked_next_multiple_of(grain).unwrap_or(0);
        let start = boundary.saturating_sub(size(request).saturating_sub(bytes));
        packing.always_live.saturating_add(start.checked_next_multiple_of(alignment).unwrap_or(u64::MAX))
    };
    order.sort_unstable_by_key(|&request| priority(request));
    spans.sort_unstable();

    packing.end = packing.always_live;
    let meetings = spans
        .iter()
        .enumerate()
        .map(|(position, &(_, end, _))| spans[position..].partition_point(|later| later.0 <= end));
    if meetings.sum::<usize>() > MAX_LISTED_NEIGHBOURS * spans.len() {
        let mut occupancy = Occupancy::new(spans.iter().map(|span| span.0));
        for request in order {
            packing.offsets[request] =
                occupancy.place(requests[request].lifetime.spans(), size(request), floor(request, &packing));
            packing.end = packing.end.max(packing.offsets[request].saturating_add(size(request)));
        }
        return packing;
    }

    let mut placed_before: Vec<SmallVec<[u32; 12]>> = vec![SmallVec::new(); requests.len()];
    let mut live: Vec<(u32, usize)> = Vec::new();
    for (start, end, request) in spans {
        live.retain(|&(other_end, _)| other_end >= start);
        for &(_, other) in &live {
            let (first, second) =
                if priority(other) < priority(request) { (other, request) } else { (request, other) };
            placed_before[second].push(first as u32);
        }
        live.push((end, request));
    }

    for request in order {
        let neighbours = &mut placed_before[request];
        neighbours.sort_unstable_by_key(|&other| packing.offsets[other as usize]);
        let mut offset = floor(request, &packing);
        for other in neighbours.iter().map(|&other| other as usize) {
            if offset.saturating_add(size(request)) <= packing.offsets[other] {
                break;
            }
            offset = offset.max(packing.offsets[other].saturating_add(size(other)));
        }
        packing.offsets[request] = offset;
        packing.end = packing.end.max(offset.saturating_add(size(request)));
    }
    packing
}

/// The first time at which most is live, apart from what always is, and those bytes.
pub(super) fn peak(requests: &[Request<'_>], alignment: u64) -> Option<(u32, u64)> {
    let mut changes: Vec<(u32, i128)> = Vec::with_capacity(2 * requests.len());
    for request in requests {
        let bytes = i128::from(request.bytes.checked_next_multiple_of(alignment).unwrap_or(u64::MAX));
        changes.extend(
            request
                .lifetime
                .spans()
                .iter()
                .flat_map(|span| [(*span.start(), bytes), (span.end() + 1, -bytes)]),
        );
    }
    changes.sort_unstable_by_key(|&(time, change)| (time, change > 0));
    let levels = changes.into_iter().scan(0, |level, (time, change)| {
        *level += change;
        Some((time, u64::try_from(*level).unwrap_or(u64::MAX)))
    });
    levels.min_by_key(|&(_, level)| Reverse(level))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kit::scramble;

    #[test]
    fn sparse_and_crowded_lifetimes_are_packed_as_a_plain_search_does() {
        for longest in [3, 30, 900] {
            let random =
                |number: u64, salt: u64, below: u64| scramble(number * 8 + salt + (longest << 20)) % below;
            let span = |number, salt| {
                let start = random(number, salt, 1000) as u32;
                Lifetime::During(vec![start..=start + random(number, salt + 1, longest) as u32])
            };
            let lifetimes: Vec<_> = (0..300)
                .map(|number| Lifetime::union(&[span(number, 0), span(number, 2)][..1 + number as usize % 2]))
                .collect();
            let mut requests: Vec<_> = (0..)
                .zip(&lifetimes)
                .map(|(number, lifetime)| Request::new(1 + random(number, 4, 50), lifetime))
                .collect();
            requests.sort_by_key(|request| Reverse(request.bytes));
            let mut expected: Vec<u64> = Vec::new();
            for request in &requests {
                let meets = |other: &Request<'_>| {
                    other.lifetime.spans().iter().any(|a| {
                        request.lifetime.spans().iter().any(|b| a.start() <= b.end() && b.start() <= a.end())
                    })
                };
                let taken: Vec<_> = requests
                    .iter()
                    .zip(&expected)
                    .filter(|(other, _)| meets(other))
                    .map(|(other, &at)| at..at + other.bytes)
                    .collect();
                let is_free = |&at: &u64| {
                    taken.iter().all(|other| other.end <= at || at + request.bytes <= other.start)
                };
                expected.extend(taken.iter().map(|other| other.end).chain([0]).filter(is_free).min());
            }
            assert_eq!(pack(&requests, 1).offsets, expected);
        }
    }
}

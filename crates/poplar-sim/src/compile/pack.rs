//! Places things with lifetimes in one stretch of memory.

use std::cmp::Reverse;

use super::liveness::Lifetime;

/// Something that needs `bytes` during its lifetime.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub bytes: u64,
    pub lifetime: &'a Lifetime,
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
    let (mut order, mut spans) = (Vec::new(), Vec::new());
    for (number, request) in requests.iter().enumerate() {
        if let Lifetime::Always = request.lifetime {
            packing.offsets[number] = packing.always_live;
            packing.always_live = packing.always_live.saturating_add(size(number));
        } else if !request.lifetime.spans().is_empty() {
            order.push(number);
            spans.extend(request.lifetime.spans().iter().map(|span| (*span.start(), *span.end(), number)));
        }
    }
    let priority = |request: usize| (Reverse(requests[request].bytes), request);
    order.sort_unstable_by_key(|&request| priority(request));
    spans.sort_unstable();

    let mut placed_before: Vec<Vec<u32>> = vec![Vec::new(); requests.len()];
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

    packing.end = packing.always_live;
    for request in order {
        let neighbours = &mut placed_before[request];
        neighbours.sort_unstable_by_key(|&other| packing.offsets[other as usize]);
        let mut offset = packing.always_live;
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

//! Exact overlap tests, which try bounds and strides before they look at runs.

use super::Piece;

/// Someone's use of the indices of a piece within some space, such as a variable.
pub(crate) struct Claim<S> {
    pub space: S,
    pub piece: Piece,
    pub owner: usize,
    pub writes: bool,
}

struct Span {
    start: i64,
    end: i64,
    claim: usize,
}

/// Finds a written claim that shares an index with another claim or with itself, and returns the two.
pub(crate) fn find_overlap<S: Ord + Copy>(claims: &mut [Claim<S>]) -> Option<(&Claim<S>, &Claim<S>)> {
    claims.sort_by_cached_key(|claim| (claim.space, claim.piece.bounds().0));
    let mut rest = &*claims;
    while let Some(first) = rest.first() {
        let mut end = first.piece.bounds().1;
        let touching = rest.iter().take_while(|claim| {
            let (low, high) = claim.piece.bounds();
            let touches = claim.space == first.space && low < end;
            end = end.max(high);
            touches
        });
        let cluster;
        (cluster, rest) = rest.split_at(touching.count());
        if let Some((written, other)) = overlap_in_cluster(cluster) {
            return Some((&cluster[written], &cluster[other]));
        }
    }
    None
}

fn overlap_in_cluster<S>(cluster: &[Claim<S>]) -> Option<(usize, usize)> {
    if !cluster.iter().any(|claim| claim.writes) {
        return None;
    }
    let repeats = |claim: &Claim<S>| claim.piece.loops.iter().any(|each| each.index == 0 && each.count > 1);
    if let Some(claim) = cluster.iter().position(|claim| claim.writes && repeats(claim)) {
        return Some((claim, claim));
    }
    let sets: Vec<Piece> = cluster.iter().map(|claim| claim.piece.index_set()).collect();
    let each_alone_is_fine = cluster.iter().zip(&sets).all(|(claim, set)| !claim.writes || is_nested(set));
    if each_alone_is_fine
        && (cluster.len() == 1 || columns(&sets).is_some_and(|spans| sweep(cluster, spans).is_none()))
    {
        return None;
    }
    let mut runs = Vec::new();
    for (claim, set) in sets.iter().enumerate() {
        set.for_each_run(|_, start, len| {
            runs.push(Span { start: start as i64, end: (start + len) as i64, claim })
        });
    }
    sweep(cluster, runs)
}

/// Whether each loop steps over all that the loops inside it reach, so that no index comes twice.
fn is_nested(set: &Piece) -> bool {
    let mut reach = 0;
    set.loops.iter().rev().all(|each| {
        let clears = each.index > reach;
        reach += (each.count - 1) * each.index;
        clears
    })
}

/// The columns that each set occupies, if all are blocks of a table with the same row length.
fn columns(sets: &[Piece]) -> Option<Vec<Span>> {
    let row = sets[0].loops.first()?.index;
    let span = |(claim, set): (usize, &Piece)| {
        let inner = set.loops.iter().filter(|each| each.index % row != 0);
        let start = set.index % row;
        let end = start + 1 + inner.map(|each| (each.count - 1) * each.index).sum::<i64>();
        (end <= row).then_some(Span { start, end, claim })
    };
    sets.iter().enumerate().map(span).collect()
}

fn sweep<S>(cluster: &[Claim<S>], mut spans: Vec<Span>) -> Option<(usize, usize)> {
    spans.sort_unstable_by_key(|span| (span.start, span.claim));
    let (mut furthest, mut furthest_written) = ((0, 0), (0, 0));
    for span in spans {
        let writes = cluster[span.claim].writes;
        if span.start < furthest_written.0 {
            return Some((furthest_written.1, span.claim));
        }
        if writes && span.start < furthest.0 {
            return Some((span.claim, furthest.1));
        }
        furthest = furthest.max((span.end, span.claim));
        if writes {
            furthest_written = (span.end, span.claim);
        }
    }
    None
}

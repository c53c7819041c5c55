//! A first stage of reduction that leaves the terms where they are, so that only partial results are exchanged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::sync::Arc;

use poplar_sim::kit::{Broadcast, Repeats};
use poplar_sim::{
    Codelet, Cost, Cx, Fault, Field, Graph, Part, Result, Tensor, Vertex, VertexSizes, Vertices,
};

use super::codelet::{Reduce, Walk};

/// Partials that would be cut into more stretches than this for each tile are not worth making.
const MAX_STRETCHES_PER_TILE: usize = 16;

/// Reduces each tile's own elements of `tensor` to partials of a result whose shape, with the reduced axes kept, is
/// `per_result`. Gives `[partials, results]`, with `last` applied if that is one partial, or nothing if this does not pay.
pub(super) fn reduce_in_place(
    cx: &mut Cx<'_>,
    last: Reduce,
    tensor: &Tensor,
    per_result: &[usize],
) -> Result<Option<Tensor>> {
    let key = (cx.mapping_key(tensor)?, tensor.shape(), per_result, last);
    let Some(plan) =
        cx.try_cached_plan(&key, || Ok(Plan::new(cx, last, tensor, per_result)?.map(Arc::new)))?
    else {
        return Ok(None);
    };
    let Plan { codelet, terms, homes, rows, len } = &*plan;
    let partials =
        cx.add_variable(codelet.reduce.to, &[homes.iter().map(|(_, part)| part.len()).sum()], "partials")?;
    cx.set_tile_parts(&partials, homes)?;
    let vertices = cx.cached_plan(&key, || {
        let mut vertices = Vertices::new(codelet.clone(), [tensor, &partials]);
        for (number, (terms, (tile, own_partials))) in (0..).zip(terms.iter().zip(homes)) {
            vertices.add(*tile, [terms, own_partials], number);
        }
        vertices
    });
    cx.execute("reduce", vertices.with_tensors([tensor, &partials])?)?;

    let results = per_result.iter().product();
    let filler = partials.slice(0, *len..partials.len())?;
    let mut slices = Vec::new();
    for row in rows {
        let mut done = 0;
        for (covered, first) in row {
            slices.push(filler.broadcast(0, covered.start - done)?);
            slices.push(partials.slice(0, *first..first + covered.len())?);
            done = covered.end;
        }
        slices.push(filler.broadcast(0, results - done)?);
    }
    Tensor::concat(&slices, 0)?.reshape(&[rows.len(), results]).map(Some)
}

struct Plan {
    codelet: ReduceInPlace,
    /// By vertex, its terms, and its tile and partials.
    terms: Vec<Part>,
    homes: Vec<(usize, Part)>,
    rows: Vec<Vec<Stretch>>,
    /// The number of partials, without the one that fills gaps.
    len: usize,
}

impl Plan {
    fn new(graph: &Graph, last: Reduce, tensor: &Tensor, per_result: &[usize]) -> Result<Option<Self>> {
        let mapping = graph.tile_mapping(tensor)?;
        let results = per_result.iter().product::<usize>();
        if !mapping.is_complete || tensor.contains_aliases() {
            return Ok(None);
        }
        let broadcast = Broadcast::new(per_result, tensor.shape())?;
        let mut patterns = Vec::new();
        let mut homes = Vec::new();
        let mut stretches = Vec::new();
        let mut len = 0;
        for (tile, part) in &mapping.tiles {
            let (own_results, pattern) = broadcast.sources(part);
            if len + own_results.len() > tensor.len() / 2 {
                return Ok(None);
            }
            stretches.extend(own_results.runs().map(|(position, results)| (results, len + position)));
            if stretches.len() > MAX_STRETCHES_PER_TILE * graph.tiles() {
                return Ok(None);
            }
            homes.push((*tile, Part::range(len..len + own_results.len())));
            patterns.push(pattern);
            len += own_results.len();
        }
        let rows = stack(stretches);
        let mut terms: Vec<_> = mapping.tiles.into_iter().map(|(_, part)| part).collect();
        // One more step costs about as much as moving this many bytes to a tile.
        let target = graph.target();
        let largest_share = terms.iter().map(Part::len).max().unwrap_or(0);
        let saves_exchange = target.exchange_cycles((largest_share * tensor.dtype().size()) as u64)
            > target.step_cycles(1, last.cycles(target, 1, 1));
        if rows.len() > 1 && (rows.len() * results > tensor.len() / 2 || !(saves_exchange || results == 1)) {
            return Ok(None);
        }

        // A vertex with no terms makes one more partial, which changes nothing and so can fill the gaps in a row.
        if rows.len() * results > len {
            terms.push(Part::default());
            homes.push((homes[0].0, Part::range(len..len + 1)));
            patterns.push(Repeats::default());
        }
        let reduce = if rows.len() == 1 { last } else { last.partial() };
        Ok(Some(Self {
            codelet: ReduceInPlace { reduce, patterns: patterns.into() },
            terms,
            homes,
            rows,
            len,
        }))
    }
}

/// Some consecutive results, and where their partials begin.
type Stretch = (Range<usize>, usize);

/// Sorts stretches into the fewest rows in which none overlap.
fn stack(mut stretches: Vec<Stretch>) -> Vec<Vec<Stretch>> {
    stretches.sort_by_key(|(results, _)| results.start);
    let (mut rows, mut ends) = (Vec::new(), BinaryHeap::new());
    for stretch in stretches {
        let is_free = ends.peek().is_some_and(|Reverse((end, _))| *end <= stretch.0.start);
        let row = is_free.then(|| ends.pop()).flatten().map_or(rows.len(), |Reverse((_, row))| row);
        rows.resize(rows.len().max(row + 1), Vec::new());
        ends.push(Reverse((stretch.0.end, row)));
        rows[row].push(stretch);
    }
    rows
}

#[derive(Clone)]
struct ReduceInPlace {
    reduce: Reduce,
    patterns: Arc<[Repeats]>,
}

impl Codelet for ReduceInPlace {
    /// Which pattern the vertex follows.
    type Params = u32;

    fn fields(&self) -> Vec<Field> {
        self.reduce.fields()
    }

    fn compute(&self, pattern: u32, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        self.reduce.run(Walk::Pattern(&self.patterns[pattern as usize]), vertex)
    }

    /// As a block of the same size, with a few slots more for each run.
    fn estimate(&self, pattern: u32, sizes: &VertexSizes<'_>) -> Cost {
        let target = sizes.target();
        let terms = sizes.elements(0);
        let results = sizes.elements(1);
        let cycles = self.reduce.cycles(target, terms.div_ceil(results), results)
            + target.worker_cycles(self.patterns[pattern as usize].run_count(), 2);
        Cost::cycles(cycles).flops(self.reduce.flops(terms, results))
    }

    fn name(&self) -> String {
        format!("InPlace{}", self.reduce.name())
    }

    fn code_bytes(&self) -> u64 {
        self.reduce.code_bytes()
    }
}

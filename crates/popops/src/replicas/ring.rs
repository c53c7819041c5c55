//! The device loops of a ring.
//!
//! Each tile works with the same tile of the other members. It cuts its share into one *segment* for each member, and
//! passes one *chunk* of a segment at a time. A *round* deals with one chunk of every segment.

use std::collections::BTreeMap;

use poplar_sim::{
    ComputeSet, Cx, DType, Graph, Part, Program, ReplicaGroups, Result, Target, Tensor, Vertices,
};

use super::codelets::{Begin, CURSOR_LEN, Pass};

/// Bounds a tile's two buffers. With all tiles sending this much, a step's fixed costs are a few percent.
const MAX_CHUNK_BYTES: usize = 2048;
/// Several times as many tiles as it takes to keep a link busy.
const ENOUGH_TILES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Collective {
    /// Every segment becomes its sum over the members.
    AllReduce,
    /// The segment after each member's own becomes its sum over the members.
    ReduceScatter,
    /// Each member's own segment reaches the others.
    AllGather,
}

/// What one tile has of the data.
struct Share {
    tile: usize,
    parts: Vec<Part>,
    segment_len: usize,
}

/// A ring that works on a tensor where it lies.
pub(super) struct Ring {
    data: Tensor,
    groups: ReplicaGroups,
    shares: Vec<Share>,
    rounds: usize,
}

impl Ring {
    /// `shares` has each tile's contiguous parts of `data`.
    pub(super) fn new(
        data: &Tensor,
        shares: impl IntoIterator<Item = (usize, Vec<Part>)>,
        groups: ReplicaGroups,
    ) -> Self {
        let share = |(tile, parts): (usize, Vec<Part>)| {
            let segment_len = parts.iter().map(Part::len).sum::<usize>().div_ceil(groups.size());
            Share { tile, parts, segment_len }
        };
        let shares: Vec<_> = shares.into_iter().map(share).collect();
        let longest = shares.iter().map(|share| share.segment_len).max().unwrap_or(1);
        let rounds = (longest * data.dtype().size()).div_ceil(MAX_CHUNK_BYTES);
        Self { data: data.clone(), groups, shares, rounds }
    }

    /// A ring over whole variables of one dimension.
    pub(super) fn over(graph: &Graph, variables: &[Tensor], groups: ReplicaGroups) -> Result<Self> {
        let mut shares = BTreeMap::<usize, Vec<Part>>::new();
        let mut start = 0;
        for variable in variables {
            for (tile, part) in graph.tile_parts(variable)? {
                shares.entry(tile).or_default().push(part.shifted(start));
            }
            start += variable.len();
        }
        Ok(Self::new(&Tensor::concat(variables, 0)?, shares, groups))
    }

    fn chunk_len(&self, share: &Share) -> usize {
        share.segment_len.div_ceil(self.rounds)
    }

    /// Whether the chunks nearly fill their packets, and no tile has so much that the links wait for it.
    pub(super) fn uses_links_well(&self, target: &Target) -> bool {
        let size = self.data.dtype().size();
        let packet = target.link_packet_bytes as usize;
        let chunks = || self.shares.iter().map(|share| self.chunk_len(share) * size);
        let useful = (self.data.len() * size).div_ceil(self.groups.size() * self.rounds).max(packet);
        let sent: usize = chunks().map(|bytes| bytes.max(packet)).sum();
        let fair_chunk = (useful / ENOUGH_TILES.min(target.tiles_per_ipu)).max(packet);
        sent <= useful + useful / 8 && chunks().all(|bytes| bytes <= 2 * fair_chunk)
    }

    pub(super) fn run(&self, cx: &mut Cx<'_>, collective: Collective) -> Result<()> {
        let members = self.groups.size();
        if members == 1 {
            return Ok(());
        }
        let dtype = self.data.dtype();
        let (cursors, cursor_parts) = self.on_each_tile(cx, DType::U32, |_| CURSOR_LEN, "cursors")?;
        let (outgoing, chunk_parts) =
            self.on_each_tile(cx, dtype, |share| self.chunk_len(share), "outgoing")?;
        let incoming = cx.add_variable_like(&outgoing, dtype, "incoming")?;
        let rows = || self.shares.iter().zip(cursor_parts.iter().zip(&chunk_parts));

        let replica = cx.add_replica_index("replica")?;
        let mut vertices =
            Vertices::new(Begin { dtype, groups: self.groups }, [&replica, &cursors, &incoming]);
        for (share, (cursor, chunk)) in rows() {
            vertices.add(share.tile, [&Part::range(0..1), cursor, chunk], ());
        }
        cx.execute("begin", vertices)?;

        let laps = if collective == Collective::AllReduce { 2 } else { 1 };
        let passes_per_round = 1 + laps * (members - 1);
        let passes = |name: &str, adds: bool| -> Result<ComputeSet> {
            let codelet = Pass { dtype, members, passes_per_round, adds };
            let mut vertices = Vertices::new(codelet, [&cursors, &self.data, &incoming, &outgoing]);
            for (share, (cursor, chunk)) in rows() {
                let chunk = std::slice::from_ref(chunk);
                vertices.add_lists(
                    share.tile,
                    [std::slice::from_ref(cursor), &share.parts, chunk, chunk],
                    (),
                );
            }
            let set = cx.add_compute_set(name);
            cx.add_vertices(set, vertices).map(|()| set)
        };
        let lap = |set: ComputeSet| {
            let send = Program::copy_to_next_replica(&outgoing, &incoming, self.groups);
            Program::repeat(members as u64 - 1, Program::sequence([send, Program::execute(set)]))
        };
        let forward = passes("forward", false)?;
        let mut round = Program::execute(forward);
        if collective != Collective::AllGather {
            round.push(lap(passes("add", true)?));
        }
        if collective != Collective::ReduceScatter {
            round.push(lap(forward));
        }
        cx.push(Program::repeat(self.rounds as u64, round));
        Ok(())
    }

    /// A variable with so many elements beside each share, and those elements.
    fn on_each_tile(
        &self,
        graph: &Graph,
        dtype: DType,
        len_of: impl Fn(&Share) -> usize,
        name: &str,
    ) -> Result<(Tensor, Vec<Part>)> {
        let mut len = 0;
        let mut mapping = Vec::new();
        for share in &self.shares {
            mapping.push((share.tile, Part::range(len..len + len_of(share))));
            len += len_of(share);
        }
        let variable = graph.add_variable(dtype, &[len], name)?;
        graph.set_tile_parts(&variable, &mapping)?;
        Ok((variable, mapping.into_iter().map(|(_, part)| part).collect()))
    }
}

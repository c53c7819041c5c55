//! Collectives among the replicas of a [replicated graph](poplar_sim::Graph::replicated).
//!
//! They are rings: in each step, every replica passes one chunk to the next member of its group. The steps are a device
//! loop, so a larger group is no more to compile. A small sum is
//! found by pairs instead. The context is that of one IPU.
//!
//! ```
//! use popops::poplar_sim::{Cx, Engine, Graph, Program, ReplicaGroups, Target};
//!
//! let graph = Graph::replicated(Target::ipu2().with_ipus(4), 4)?;
//! let number = graph.add_replica_index("number")?;
//! let mut program = Program::new();
//! let pairs = ReplicaGroups::new(2, 1);
//! let sums = popops::replicas::all_reduce(&mut Cx::new(&graph, &mut program), &[number], pairs)?;
//! graph.create_host_read("sum", &sums[0])?;
//!
//! let mut engine = Engine::new(graph.compile(&[program])?)?;
//! engine.run(0)?;
//! assert_eq!(engine.read_replica(3, "sum")?.to_vec::<u32>()?, [2 + 3]);
//! # Ok::<(), popops::poplar_sim::Error>(())
//! ```

mod codelets;
mod doubling;
mod ring;

use poplar_sim::kit::first_tile;
use poplar_sim::{Cx, DType, Graph, LinearMapping, Part, Program, ReplicaGroups, Result, Tensor, ensure};
use ring::{Collective, Ring};

use crate::{arg, choose_slice, map, zeros};

/// Inputs are copied in batches of this share of the tiles' memory, so that those which die make room for the rest.
const COPIED_AT_ONCE: f64 = 1.0 / 32.0;

/// The sum of each tensor over each group, with the same bits in every member. All are of one type, and share one ring.
///
/// A result is mapped like its input, unless that has an element twice or lies outside the context's tiles.
#[doc(alias = "allReduceCrossReplica")]
pub fn all_reduce(cx: &mut Cx<'_>, tensors: &[Tensor], groups: ReplicaGroups) -> Result<Vec<Tensor>> {
    const PLACE: &str = "all_reduce";
    groups.check(cx.replicas(), PLACE)?;
    let Some(dtype) = tensors.first().map(Tensor::dtype) else { return Ok(Vec::new()) };
    ensure!(dtype != DType::Bool, PLACE, "cannot add bools");
    dtype.check_arithmetic(PLACE)?;
    for tensor in tensors {
        ensure!(
            tensor.dtype() == dtype,
            PLACE,
            "needs tensors of one type, not {dtype} and {}",
            tensor.dtype()
        );
    }
    let cx = &mut cx.scope(PLACE);
    let sums = tensors.iter().map(|tensor| result_like(cx, tensor)).collect::<Result<Vec<_>>>()?;
    let pairs = tensors.iter().zip(&sums).filter(|(tensor, _)| !tensor.is_empty());
    let (flat_terms, flat_sums): (Vec<_>, Vec<_>) = pairs.map(flattened).collect::<Result<_>>()?;
    if flat_sums.is_empty() {
        return Ok(sums);
    }

    // The order of the elements does not matter to a sum, and whole variables are contiguous on each tile.
    let variables = flat_sums.iter().map(|sum| cx.variables_of(sum)).collect::<Result<Vec<_>>>()?;
    let in_place = Ring::over(cx, &variables.concat(), groups)?;
    let bytes = flat_terms.iter().map(Tensor::len).sum::<usize>() * dtype.size();
    let doubles = doubling::is_faster(cx.target(), groups, cx.replicas(), bytes);
    if groups.size() == 1 || (!doubles && in_place.uses_links_well(cx.target())) {
        copy_in_batches(cx, &flat_terms, &flat_sums)?;
        in_place.run(cx, Collective::AllReduce)?;
    } else {
        let terms = Tensor::concat(&flat_terms, 0)?;
        let packed = cx.add_variable(dtype, terms.shape(), "packed")?;
        let chunks = if doubles { 1 } else { groups.size() };
        cx.map_tensor_linearly_with(&packed, in_whole_packets(cx, &packed, chunks))?;
        cx.push(Program::copy(&terms, &packed));
        if doubles {
            doubling::all_reduce(cx, &packed, groups)?;
        } else {
            Ring::over(cx, std::slice::from_ref(&packed), groups)?.run(cx, Collective::AllReduce)?;
        }
        cx.push(Program::copy(&packed, &Tensor::concat(&flat_sums, 0)?));
    }
    Ok(sums)
}

/// The tensor of each member of the group, in their order along a new first axis.
#[doc(alias = "allGatherCrossReplica")]
pub fn all_gather(cx: &mut Cx<'_>, tensor: &Tensor, groups: ReplicaGroups) -> Result<Tensor> {
    const PLACE: &str = "all_gather";
    groups.check(cx.replicas(), PLACE)?;
    let cx = &mut cx.scope(PLACE);
    let members = groups.size();
    if tensor.is_empty() {
        return cx.add_variable(tensor.dtype(), &[&[members], tensor.shape()].concat(), "gathered");
    }
    tensor.reshape(&[&[1], tensor.shape()].concat())?.in_memory_order(|own| {
        let (gathered, ring) = row_for_each_member(cx, own.dtype(), &own.shape()[1..], groups, "gathered")?;
        // Which row is its own differs from replica to replica, so each starts with its tensor in all of them.
        cx.push(Program::copy(&own.broadcast(0, members)?, &gathered));
        ring.run(cx, Collective::AllGather)?;
        Ok(gathered)
    })
}

/// Each member's [slice](own_slice) of the sum of a tensor over its group. That is half the work of an [`all_reduce`].
#[doc(alias = "reduceScatterCrossReplica")]
pub fn reduce_scatter(cx: &mut Cx<'_>, tensor: &Tensor, groups: ReplicaGroups) -> Result<Tensor> {
    const PLACE: &str = "reduce_scatter";
    ensure!(tensor.dtype() != DType::Bool, PLACE, "cannot add bools");
    tensor.dtype().check_arithmetic(PLACE)?;
    slice_of(&mut cx.scope(PLACE), PLACE, tensor, groups, true)
}

/// Cuts a tensor's elements into equal slices, one for each member of the group and the last filled up with zeros. Gives
/// each member its own.
pub fn own_slice(cx: &mut Cx<'_>, tensor: &Tensor, groups: ReplicaGroups) -> Result<Tensor> {
    const PLACE: &str = "own_slice";
    slice_of(&mut cx.scope(PLACE), PLACE, tensor, groups, false)
}

/// The replica's position in its group, as a u32.
pub fn member(cx: &mut Cx<'_>, groups: ReplicaGroups) -> Result<Tensor> {
    groups.check(cx.replicas(), "member")?;
    let replica = cx.add_replica_index("replica")?;
    map(cx, &(arg(0) / groups.stride() as i64 % groups.size() as i64), &[&replica])
}

fn slice_of(
    cx: &mut Cx<'_>,
    place: &str,
    tensor: &Tensor,
    groups: ReplicaGroups,
    sums: bool,
) -> Result<Tensor> {
    groups.check(cx.replicas(), place)?;
    let (dtype, members) = (tensor.dtype(), groups.size());
    let len = tensor.len().div_ceil(members);
    if tensor.is_empty() {
        return cx.add_variable(dtype, &[0], "slice");
    }
    let mut padded = tensor.flatten();
    if members * len > tensor.len() {
        padded = Tensor::concat(&[padded, zeros(cx, dtype, &[members * len - tensor.len()], "padding")?], 0)?;
    }
    let (rows, ring) = row_for_each_member(cx, dtype, &[len], groups, "slices")?;
    // A ring leaves each member with the sum of the next row.
    let slices = (1..=members).map(|next| rows.index(next % members)).collect::<Result<Vec<_>>>()?;
    cx.push(Program::copy(&padded, &Tensor::concat(&slices, 0)?));
    if sums {
        ring.run(cx, Collective::ReduceScatter)?;
    }
    let own = cx.add_variable_like(&slices[0], dtype, "slice")?;
    let member = member(cx, groups)?;
    choose_slice(cx, &slices, &member, &own).map(|()| own)
}

/// A variable with a row of this `shape` for each member, and a ring whose segments are those rows.
fn row_for_each_member(
    graph: &Graph,
    dtype: DType,
    shape: &[usize],
    groups: ReplicaGroups,
    name: &str,
) -> Result<(Tensor, Ring)> {
    let members = groups.size();
    let len = shape.iter().product();
    let rows = graph.add_variable(dtype, &[&[members], shape].concat(), name)?;
    // A tile holds the same elements of every row.
    let columns = graph.linear_shares(dtype, len, in_whole_packets(graph, &rows.index(0)?, 1))?;
    let of_all = |(tile, columns)| (tile, Part::block(&[members, len], &[0..members, columns]));
    let shares: Vec<_> = columns.into_iter().map(of_all).collect();
    graph.set_tile_parts(&rows, &shares)?;
    let ring = Ring::new(&rows, shares.into_iter().map(|(tile, part)| (tile, vec![part])), groups);
    Ok((rows, ring))
}

fn result_like(graph: &Graph, tensor: &Tensor) -> Result<Tensor> {
    if tensor.contains_aliases() || !graph.tile_mapping(tensor)?.is_complete {
        return graph.add_linear_variable(tensor.dtype(), tensor.shape(), "sum");
    }
    graph.add_variable_like(tensor, tensor.dtype(), "sum")
}

/// A term and its sum in one dimension, in an order that keeps the term's neighbours in memory together.
fn flattened((term, sum): (&Tensor, &Tensor)) -> Result<(Tensor, Tensor)> {
    let flatten = |tensor: &Tensor| match tensor.rank() {
        0 => Ok(tensor.flatten()),
        rank => tensor.move_axis(term.innermost_axis(), rank - 1).map(|moved| moved.flatten()),
    };
    Ok((flatten(term)?, flatten(sum)?))
}

fn copy_in_batches(cx: &mut Cx<'_>, from: &[Tensor], to: &[Tensor]) -> Result<()> {
    let batch_bytes = COPIED_AT_ONCE * cx.target().tile_bytes as f64 * cx.tiles() as f64;
    let mut first = 0;
    let mut bytes = 0;
    for (last, tensor) in from.iter().enumerate() {
        bytes += tensor.len() * tensor.dtype().size();
        if bytes as f64 >= batch_bytes || last + 1 == from.len() {
            let batch = |tensors: &[Tensor]| Tensor::concat(&tensors[first..=last], 0);
            cx.push(Program::copy(&batch(from)?, &batch(to)?));
            first = last + 1;
            bytes = 0;
        }
    }
    Ok(())
}

/// Spreads a tensor over as many tiles as leaves each with so many chunks that fill a link's packet.
fn in_whole_packets(graph: &Graph, tensor: &Tensor, chunks: usize) -> LinearMapping {
    let target = graph.target();
    let width = target.vector_width(tensor.dtype());
    let packet = (target.link_packet_bytes as usize).div_ceil(tensor.dtype().size());
    let offset = first_tile(&[tensor.len()], graph.tiles());
    LinearMapping::default().grain(chunks * width).min_per_tile(chunks * packet).offset(offset)
}

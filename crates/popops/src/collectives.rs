//! Operations across replicas, as rings: in each step, every replica passes one chunk to the next.
//!
//! Each takes a tensor for each replica, and a context that sees the tiles of all. A step is one exchange, so all links
//! work at once. With `n` replicas, each sends and receives `(n - 1) / n` of a tensor in either half of an all-reduce.

use poplar_sim::{Cx, Program, Result, Tensor, ensure};

use crate::{ReduceOp, arg, map_in_place};

/// Makes every tensor the reduction of all of them. They end with the same bits.
#[doc(alias = "allReduceInPlaceCrossReplica")]
pub fn all_reduce(cx: &mut Cx<'_>, replicas: &[Tensor], op: ReduceOp) -> Result<()> {
    reduce_scatter(cx, replicas, op)?;
    all_gather(cx, replicas)
}

/// Reduces the `r`th chunk of all the tensors into that of replica `r`, and gives those chunks. The rest of each
/// tensor is overwritten with partial results. Chunks are consecutive in row-major order, and as even as can be.
#[doc(alias = "reduceScatterCrossReplica")]
pub fn reduce_scatter(cx: &mut Cx<'_>, replicas: &[Tensor], op: ReduceOp) -> Result<Vec<Tensor>> {
    check("reduce_scatter", replicas)?;
    let count = replicas.len();
    let dtype = replicas[0].dtype();
    ensure!(op != ReduceOp::Mean || dtype.is_real(), "reduce_scatter", "a mean needs floats, not {dtype}");
    for step in 1..count {
        let [sent, own] = passed_on(replicas, step + 1)?;
        // Each term of a mean is divided first, so that the sum stays within the type's range.
        let term = |position| if op == ReduceOp::Mean { arg(position) / count as f64 } else { arg(position) };
        let total = op.of(term(0), if step == 1 { term(1) } else { arg(1) });
        map_in_place(&mut cx.scope("reduce_scatter"), &total, &[&own, &sent])?;
    }
    (0..count).map(|replica| chunk(replicas, replica, replica)).collect()
}

/// Copies the `r`th chunk of replica `r` to the same place in all the others.
#[doc(alias = "allGatherCrossReplica")]
pub fn all_gather(cx: &mut Cx<'_>, replicas: &[Tensor]) -> Result<()> {
    check("all_gather", replicas)?;
    for step in 1..replicas.len() {
        let [sent, own] = passed_on(replicas, step)?;
        cx.scope("all_gather").push(Program::copy(&sent, &own));
    }
    Ok(())
}

fn check(place: &str, replicas: &[Tensor]) -> Result<()> {
    let alike = replicas
        .windows(2)
        .all(|pair| (pair[0].dtype(), pair[0].shape()) == (pair[1].dtype(), pair[1].shape()));
    ensure!(
        alike && !replicas.is_empty(),
        place,
        "needs one or more tensors of one type and shape, not {replicas:?}"
    );
    Ok(())
}

fn chunk(replicas: &[Tensor], replica: usize, number: usize) -> Result<Tensor> {
    let bound =
        |number: usize| (replicas[replica].len() as u128 * number as u128 / replicas.len() as u128) as usize;
    replicas[replica].flatten().slice(0, bound(number)..bound(number + 1))
}

/// For all replicas in turn, the chunk that is `lag` before its own: as its predecessor has it, and as it has it.
fn passed_on(replicas: &[Tensor], lag: usize) -> Result<[Tensor; 2]> {
    let count = replicas.len();
    let held = |before: usize| {
        let chunks = (0..count).map(|replica| {
            chunk(replicas, (replica + count - before) % count, (replica + count - lag) % count)
        });
        Tensor::concat(&chunks.collect::<Result<Vec<_>>>()?, 0)
    };
    Ok([held(1)?, held(0)?])
}

//! Element-wise expressions. A whole expression is one vertex on each tile.

mod apply;
mod codelet;
mod cost;
mod derivative;
mod doubles;
mod evaluate;
mod expr;
mod functions;
mod precision;
mod typed;

use codelet::Map;
use cost::Work;
pub use expr::{Expr, arg};
use poplar_sim::{Cx, DType, Error, Graph, Program, Result, Tensor, Vertices, ensure};
use typed::Typed;

/// The shape to which all of `shapes` broadcast, by NumPy's rules.
pub fn broadcast_shape<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Result<Vec<usize>> {
    shapes.into_iter().try_fold(Vec::new(), |so_far, shape| {
        let (mut longer, shorter) =
            if shape.len() > so_far.len() { (shape.to_vec(), &so_far[..]) } else { (so_far.clone(), shape) };
        for (size, &other) in longer.iter_mut().rev().zip(shorter.iter().rev()) {
            if *size != other && *size != 1 && other != 1 {
                return Err(Error::invalid("broadcast", format!("{so_far:?} and {shape:?} do not match")));
            }
            *size = if *size == 1 { other } else { *size };
        }
        Ok(longer)
    })
}

/// Evaluates `expr` for every element of `args`, which are broadcast against each other.
///
/// The result is mapped like the most evenly spread argument of full size. It is mapped linearly if there is none,
/// or if even that one is crowded onto so few tiles that moving it pays.
pub fn map(cx: &mut Cx<'_>, expr: &Expr, args: &[&Tensor]) -> Result<Tensor> {
    map_reusing(cx, expr, args, None)
}

/// As [`map`], but may overwrite the argument at `expendable`, if the result would be spread no better elsewhere.
pub fn map_reusing(
    cx: &mut Cx<'_>,
    expr: &Expr,
    args: &[&Tensor],
    expendable: Option<usize>,
) -> Result<Tensor> {
    let typed = Typed::new(expr, args.iter().map(|arg| arg.dtype()).collect())?;
    let shape = broadcast_shape(args.iter().map(|arg| arg.shape()))?;
    let out = match model_for_result(cx, &typed, args, &shape, expendable)? {
        Some(position) => {
            let model = args[position].reshape(&shape)?;
            if expendable == Some(position)
                && model.dtype() == typed.dtype()
                && cx.check_writable(&model, "").is_ok()
            {
                let (mut swapped, mut args): (Vec<_>, _) =
                    ((0..args.len()).map(arg).collect(), args.to_vec());
                (swapped[0], swapped[position], args[position]) = (arg(position), arg(0), args[0]);
                args[0] = &model;
                return map_in_place(cx, &expr.substitute(&swapped), &args).map(|()| model.clone());
            }
            cx.add_variable_like(&model, typed.dtype(), "out")?
        }
        None => {
            let linear = |shape: &[usize]| cx.add_linear_variable(typed.dtype(), shape, "out");
            match args.iter().find(|arg| arg.shape() == shape) {
                Some(full) => full.in_memory_order(|ordered| linear(ordered.shape()))?,
                None => linear(&shape)?,
            }
        }
    };
    add_vertices(cx, typed, args, &out, false)?;
    Ok(out)
}

/// As [`map`], but overwrites the first argument. The others must broadcast to its shape, and may overlap it.
#[doc(alias = "mapInPlace")]
pub fn map_in_place(cx: &mut Cx<'_>, expr: &Expr, args: &[&Tensor]) -> Result<()> {
    const PLACE: &str = "map_in_place";
    let typed = Typed::new(expr, args.iter().map(|arg| arg.dtype()).collect())?;
    let (&out, others) =
        args.split_first().ok_or_else(|| Error::invalid(PLACE, "needs an argument to overwrite"))?;
    ensure!(typed.dtype() == out.dtype(), PLACE, "cannot store {} in {out:?}", typed.dtype());
    cx.check_writable(out, PLACE)?;
    let mut separate = vec![out.clone()];
    for &other in others {
        other.broadcast_to(out.shape())?;
        separate.push(if out.conflicts_with(other) {
            let copy = cx.add_variable_like(other, other.dtype(), "saved")?;
            cx.push(Program::copy(other, &copy));
            copy
        } else {
            other.clone()
        });
    }
    add_vertices(cx, typed, &separate.iter().collect::<Vec<_>>(), out, true)
}

/// A copy of `tensor` in another type. Floats are cut towards zero to make integers, and integers wrap.
pub fn cast(cx: &mut Cx<'_>, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    map(cx, &arg(0).cast(dtype), &[tensor])
}

/// Adds `scale` times `addend`, which is broadcast, to `tensor`.
#[doc(alias = "scaledAddTo")]
pub fn scaled_add(cx: &mut Cx<'_>, tensor: &Tensor, addend: &Tensor, scale: f64) -> Result<()> {
    map_in_place(cx, &(arg(0) + arg(1) * scale), &[tensor, addend])
}

/// The argument whose mapping the result should have.
fn model_for_result(
    graph: &Graph,
    typed: &Typed,
    args: &[&Tensor],
    shape: &[usize],
    preferred: Option<usize>,
) -> Result<Option<usize>> {
    let target = graph.target();
    let len = shape.iter().product::<usize>();
    let mut candidates = Vec::new();
    for (position, arg) in
        args.iter().enumerate().filter(|(_, arg)| arg.len() == len && !arg.contains_aliases())
    {
        let mapping = graph.tile_mapping(arg)?;
        let largest_share = mapping.tiles.iter().map(|(_, part)| part.len()).max().unwrap_or(0);
        candidates.extend(mapping.is_complete.then_some((position, largest_share)));
    }
    // Shares within an eighth of each other count as equal, and then a plain layout is better than a reordered one.
    let least = candidates.iter().map(|&(_, share)| share).min().unwrap_or(0);
    let good = candidates.into_iter().filter(|&(_, share)| share <= least + least / 8);
    let Some((position, share)) =
        good.min_by_key(|&(position, _)| (Some(position) != preferred, !args[position].is_contiguous()))
    else {
        return Ok(None);
    };

    let work = Work::new(typed, |_| false);
    let even_share = len.div_ceil(graph.tiles());
    let moved =
        target.step_cycles((share * args[position].dtype().size()) as u64, work.cycles(target, even_share));
    let is_slow = target.step_cycles(0, work.cycles(target, share)) > 2 * moved;
    let is_bulky = share > 2 * even_share && (share * typed.dtype().size()) as u64 > target.tile_bytes / 16;
    Ok((!is_slow && !is_bulky).then_some(position))
}

fn add_vertices(cx: &mut Cx<'_>, typed: Typed, args: &[&Tensor], out: &Tensor, in_place: bool) -> Result<()> {
    let read: Vec<usize> =
        (usize::from(in_place)..args.len()).filter(|&number| typed.reads(number)).collect();
    let inputs: Vec<Tensor> = read.iter().map(|&number| args[number].unbroadcast()).collect();
    let may_fault = typed.may_fault();
    let is_scalar = inputs.iter().map(|input| input.len() == 1);
    let codelet = Map::new(typed, read.into_iter().zip(is_scalar).collect(), in_place);
    let vertices = Vertices::elementwise(cx, codelet, [out].into_iter().chain(&inputs), ())?;
    cx.execute("map", if may_fault { vertices.unmerged() } else { vertices })
}

//! Element-wise expressions. A whole expression is one vertex on each tile.

mod codelet;
mod evaluate;
mod expr;
mod typed;

use codelet::Map;
pub use expr::{Expr, arg};
use poplar_sim::{Cx, DType, Error, Graph, Part, Program, Result, Tensor, Vertices, ensure};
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
/// The result is mapped like the most evenly spread argument of full size, or linearly if there is none.
pub fn map(cx: &mut Cx<'_>, expr: &Expr, args: &[&Tensor]) -> Result<Tensor> {
    let typed = Typed::new(expr, args.iter().map(|arg| arg.dtype()).collect())?;
    let shape = broadcast_shape(args.iter().map(|arg| arg.shape()))?;
    let out = match best_spread(cx, args, &shape)? {
        Some(model) => cx.add_variable_like(&model, typed.dtype(), "out")?,
        None => cx.add_linear_variable(typed.dtype(), &shape, "out")?,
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

fn best_spread(graph: &Graph, args: &[&Tensor], shape: &[usize]) -> Result<Option<Tensor>> {
    let mut best: Option<(usize, Tensor)> = None;
    for arg in args {
        let stretched = arg.broadcast_to(shape)?;
        if stretched.len() != arg.len() || arg.contains_aliases() {
            continue;
        }
        let mapping = graph.tile_mapping(arg)?;
        let largest_share = mapping.tiles.iter().map(|(_, part)| part.len()).max().unwrap_or(0);
        if mapping.is_complete && best.as_ref().is_none_or(|(least, _)| largest_share < *least) {
            best = Some((largest_share, stretched));
        }
    }
    Ok(best.map(|(_, tensor)| tensor))
}

fn add_vertices(cx: &mut Cx<'_>, typed: Typed, args: &[&Tensor], out: &Tensor, in_place: bool) -> Result<()> {
    let read: Vec<usize> =
        (usize::from(in_place)..args.len()).filter(|&number| typed.reads(number)).collect();
    let is_scalar: Vec<bool> = read.iter().map(|&number| args[number].len() == 1).collect();
    let stretch = |&number: &usize| {
        if args[number].len() == 1 {
            Ok(args[number].clone())
        } else {
            args[number].broadcast_to(out.shape())
        }
    };
    let inputs = read.iter().map(stretch).collect::<Result<Vec<_>>>()?;

    let mut vertices =
        Vertices::new(Map::new(typed, &read, &is_scalar, in_place), [out].into_iter().chain(&inputs));
    let single = Part::range(0..1);
    for (tile, part) in &cx.tile_parts(out)? {
        let inputs = is_scalar.iter().map(|&is_scalar| if is_scalar { &single } else { part });
        vertices.add(*tile, [part].into_iter().chain(inputs), ());
    }
    cx.execute("map", vertices)
}

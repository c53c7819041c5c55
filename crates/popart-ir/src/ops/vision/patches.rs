//! Col2Im, MaxUnpool and CenterCropPad, which put pixels into an image of another size.

use popops::ScatterOp;

use crate::limits::checked_len;
use crate::ops::gather::Scatter;
use crate::ops::prelude::*;
use crate::ops::selection::coordinate;
use crate::ops::window::Slide;

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    operator("Col2Im", 18, Numbers, fold),
    operator("MaxUnpool", 9, Floats, unpool),
    operator("CenterCropPad", 18, Any, crop_or_pad),
];

/// The windows that slide over an image.
pub(super) struct Patches {
    /// How many there are along each axis.
    pub counts: Vec<usize>,
    /// Along each axis, where pixel `arg(0)` of window `arg(1)` lies.
    pub positions: Vec<Expr>,
    /// Those two arguments, of the shapes `[pixels, 1]` and `[windows]`.
    pub numbers: [ValueId; 2],
}

impl Patches {
    pub(super) fn read(node: &mut Import<'_>, field: &[usize], kernel: &[usize]) -> crate::Result<Self> {
        let slides = Slide::read(node, kernel)?;
        let count = |(slide, &size): (&Slide, &usize)| {
            let room = (size as i64).saturating_add(slide.pads[0] + slide.pads[1]) - slide.span(1);
            ensure!(room >= 0, "kernel", "{kernel:?} is larger than the padded image of {field:?}");
            Ok((room / slide.stride + 1) as usize)
        };
        let counts = slides.iter().zip(field).map(count).collect::<crate::Result<Vec<_>>>()?;
        let numbers = [node.iota(checked_len(kernel)?, 1)?, node.iota(checked_len(&counts)?, 0)?];
        let position = |(axis, slide): (usize, &Slide)| {
            coordinate(arg(0), kernel, axis) * slide.dilation
                + coordinate(arg(1), &counts, axis) * slide.stride
                - slide.pads[0]
        };
        Ok(Self { positions: slides.iter().enumerate().map(position).collect(), counts, numbers })
    }
}

fn fold(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let field = sizes("image_shape", &required("image_shape", node.ints_or_input("image_shape", 1, 0)?)?)?;
    let kernel = sizes("block_shape", &required("block_shape", node.ints_or_input("block_shape", 2, 0)?)?)?;
    ensure!(
        !field.is_empty() && field.len() == kernel.len(),
        "image_shape and block_shape",
        "must be equally long"
    );
    let len = checked_len(&field)?;
    let patches = Patches::read(node, &field, &kernel)?;
    let [pixels, windows] = patches.numbers.map(|numbers| node.ty(numbers).len());
    let shape = node.shape(x);
    ensure!(
        shape.len() == 3 && shape[1].is_multiple_of(pixels) && shape[2] == windows,
        "input",
        "{shape:?} is not {windows} blocks of {kernel:?}"
    );
    // The padding is one more pixel, which is dropped.
    let axes = || patches.positions.iter().cloned().zip(field.iter().map(|&size| size as i64));
    let inside = axes().fold(Expr::from(0), |outer, (at, size)| outer * size + at);
    let target = axes().fold(inside, |target, (at, size)| {
        (at.clone().less(0) | at.greater_equal(size)).select(len as i64, target)
    });
    let outer = [shape[0], shape[1] / pixels];
    let inputs = [
        node.zeros(node.dtype(x), &[outer[0], outer[1], len + 1])?,
        node.map(target, &patches.numbers)?,
        node.reshaped(x, &[outer[0], outer[1], pixels, windows])?,
    ];
    let sums = node.add(Scatter::rows(2, ScatterOp::Reduce(ReduceOp::Sum)), &inputs)?;
    let image = node.sliced(sums, 2, 0..len)?;
    Ok(vec![node.reshaped(image, &[&outer[..], &field].concat())?])
}

fn unpool(node: &mut Import<'_>) -> Values {
    let (x, indices) = (node.input(0)?, node.input(1)?);
    let mut shape = node.shape(x);
    let kernel = sizes("kernel_shape", &required("kernel_shape", node.ints("kernel_shape")?)?)?;
    ensure!(
        shape.len() == kernel.len() + 2,
        "attribute `kernel_shape`",
        "does not go with an input of {shape:?}"
    );
    ensure!(node.shape(indices) == shape, "indices", "must have the input's shape, {shape:?}");
    for (size, slide) in shape[2..].iter_mut().zip(Slide::read(node, &kernel)?) {
        *size = (slide.span(*size) - slide.pads[0] - slide.pads[1]).max(0) as usize;
    }
    if let Some(given) = node.ints_or_input("output_shape", 2, 0)? {
        ensure!(given.len() == shape.len(), "output_shape", "must have {} sizes", shape.len());
        shape = sizes("output_shape", &given)?;
    }
    let len = node.ty(x).len();
    let inputs = [
        node.zeros(node.dtype(x), &[checked_len(&shape)?])?,
        node.reshaped(indices, &[len])?,
        node.reshaped(x, &[len])?,
    ];
    let flat = node.add(Scatter::rows(0, ScatterOp::Replace), &inputs)?;
    Ok(vec![node.reshaped(flat, &shape)?])
}

fn crop_or_pad(node: &mut Import<'_>) -> Values {
    let mut x = node.input(0)?;
    let wanted = sizes("shape", &required("shape", node.ints_or_input("shape", 1, 0)?)?)?;
    let rank = node.rank(x);
    let axes = node.ints("axes")?.map_or_else(|| Ok((0..rank).collect()), |named| axes(&named, rank))?;
    ensure!(wanted.len() == axes.len(), "shape", "must have a size for each of {} axes", axes.len());
    for (axis, wanted) in axes.into_iter().zip(wanted) {
        let size = node.shape(x)[axis];
        let margin = size.abs_diff(wanted) / 2;
        x = if size >= wanted {
            node.sliced(x, axis, margin..margin + wanted)?
        } else {
            node.padded(x, axis, [margin, wanted - size - margin])?
        };
    }
    Ok(vec![x])
}

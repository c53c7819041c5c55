//! Padding, which is a view and adds no program.

use poplar_sim::{Data, Graph, Result, Tensor, ensure};

/// What [`pad`] adds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Padding {
    /// A new constant with this one value, mapped as the method says.
    Constant(Data, PadMapping),
    /// The one element of a tensor, which stays where it is.
    Value(Tensor),
    /// The border, repeated.
    Edge,
    /// The elements next to the border, mirrored in it.
    Reflect,
}

/// Where constant padding is mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "MappingMethod")]
pub enum PadMapping {
    /// Nowhere: the caller maps it.
    None,
    /// On tile 0.
    #[default]
    Zero,
    /// Like the border beside it.
    Edge,
}

/// A view of `tensor` with `low[i]` more elements before dimension `i`, and `high[i]` more after it.
///
/// Negative amounts cut. Dimensions go in order and the low side first, each acting on the result so far.
pub fn pad(graph: &Graph, tensor: &Tensor, low: &[i64], high: &[i64], padding: &Padding) -> Result<Tensor> {
    let rank = tensor.rank();
    ensure!(low.len() == rank && high.len() == rank, "pad", "{tensor:?} needs {rank} amounts on each side");
    let value = match padding {
        Padding::Constant(value, _) => (value.dtype(), value.len()),
        Padding::Value(value) => (value.dtype(), value.len()),
        Padding::Edge | Padding::Reflect => (tensor.dtype(), 1),
    };
    ensure!(
        value == (tensor.dtype(), 1),
        "pad",
        "the value must be one {}, not {} {}",
        tensor.dtype(),
        value.1,
        value.0
    );

    let mut padded = tensor.clone();
    for (axis, (&low, &high)) in low.iter().zip(high).enumerate() {
        let size = padded.shape()[axis];
        let cut = low.min(high).min(low.saturating_add(high));
        ensure!(
            cut >= -(size as i64),
            "pad",
            "amounts {low} and {high} cut more than the {size} elements of axis {axis}"
        );
        padded = pad_side(graph, &padded, axis, low, Side::Low, padding)?;
        padded = pad_side(graph, &padded, axis, high, Side::High, padding)?;
    }
    Ok(padded)
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Low,
    High,
}

fn pad_side(
    graph: &Graph,
    tensor: &Tensor,
    axis: usize,
    amount: i64,
    side: Side,
    padding: &Padding,
) -> Result<Tensor> {
    let size = tensor.shape()[axis];
    let count = amount.unsigned_abs() as usize;
    // Positions `from..to`, counted inwards from this side.
    let inwards =
        |from, to| tensor.slice(axis, if side == Side::Low { from..to } else { size - to..size - from });
    if amount <= 0 {
        return inwards(count, size);
    }
    let repeated_border = || {
        ensure!(size > 0, "pad", "axis {axis} is empty, so it has no edge");
        inwards(0, 1)?.broadcast(axis, count)
    };
    let mut shape = tensor.shape().to_vec();
    shape[axis] = count;
    let added = match padding {
        Padding::Edge => repeated_border()?,
        Padding::Reflect => {
            ensure!(count < size, "pad", "cannot reflect {count} of the {size} elements of axis {axis}");
            inwards(1, count + 1)?.reverse(axis)?
        }
        Padding::Value(value) => value.reshape(&[])?.broadcast_to(&shape)?,
        Padding::Constant(value, mapping) => {
            let like_border = (*mapping == PadMapping::Edge)
                .then(|| graph.tile_mapping(&repeated_border()?))
                .transpose()?;
            let constant = graph.add_constant(value.splat(&shape)?, "padding");
            if let Some(border) = like_border {
                graph.set_tile_parts(&constant, &border.tiles)?;
            } else if *mapping == PadMapping::Zero {
                graph.set_tile_mapping(&constant, 0)?;
            }
            constant
        }
    };
    Tensor::concat(&if side == Side::Low { [added, tensor.clone()] } else { [tensor.clone(), added] }, axis)
}

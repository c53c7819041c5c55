//! Products and convolutions of 8-bit integers.
//!
//! The AMP unit has only floats. They hold such integers exactly, and f32 holds their sums up to 2^24. So a longer sum is
//! made in pieces, which are added as i32.

use std::ops::Range;

use poplar_sim::kit::integers::widened;
use poplin::ConvPass;

use super::conv::{add_bias, convolve};
use super::matmul::multiply;
use super::prelude::*;
use super::quantize::{
    code_of, dynamic_operands, dynamic_steps, needed_zero_point, quantize_dynamically, range_of,
};
use super::{Elementwise, Fused, MatMul, broadcasts_to};

pub(super) const OPERATORS: &[Operator] = &[
    operator("MatMulInteger", 10, Integers, |node| {
        let operands = [Quantized::read(node, 0, 2)?, Quantized::read(node, 1, 3)?];
        Ok(vec![product(node, operands)?])
    }),
    operator("ConvInteger", 10, Integers, |node| {
        let operands = [Quantized::read(node, 0, 2)?, Quantized::read(node, 1, 3)?];
        Ok(vec![convolution(node, operands)?])
    }),
    operator("QLinearMatMul", 10, Numbers, linear_product)
        .with_settings(&[0, 1, 2, 3, 4, 5, 6, 7])
        .without_gradient(),
    operator("QLinearConv", 10, Integers, linear_convolution).with_settings(&[1, 4, 6]),
    microsoft("MatMulIntegerToFloat", Integers, |node| {
        let operands = [Quantized::read(node, 0, 4)?, Quantized::read(node, 1, 5)?];
        let scales = [node.input(2)?, node.input(3)?];
        float_product(node, operands, scales, 6)
    })
    .with_settings(&[2, 3]),
    microsoft("DynamicQuantizeMatMul", Floats, |node| {
        let x = node.input(0)?;
        let [codes, scale, zero_point] = quantize_dynamically(node, x)?;
        let operands = [Quantized { codes, zero_point: Some(zero_point) }, Quantized::read(node, 1, 3)?];
        let scales = [scale, node.input(2)?];
        float_product(node, operands, scales, 4)
    })
    .with_settings(&[2])
    .without_gradient(),
];

/// The kind of the node that subtracts a zero point.
const CENTRE: &str = "Centre";
/// The kind of the node that turns exact sums into i32.
const WHOLE: &str = "Whole";
/// f32 has every whole number up to this.
const EXACT: usize = 1 << 24;

#[derive(Clone, Copy)]
struct Quantized {
    codes: ValueId,
    zero_point: Option<ValueId>,
}

impl Quantized {
    fn read(node: &mut Import<'_>, codes_at: usize, zero_point_at: usize) -> crate::Result<Self> {
        let codes = node.input(codes_at)?;
        let zero_point = node.optional_input(zero_point_at);
        let dtype = node.dtype(codes);
        let place = format!("input {codes_at}");
        ensure!(dtype.bits() == 8 && dtype != DType::Bool, place, "must hold numbers of 8 bits, not {dtype}");
        let is_alike = zero_point.is_none_or(|zero_point| node.dtype(zero_point) == dtype);
        ensure!(is_alike, format!("the zero point of {place}"), "must hold {dtype}");
        Ok(Self { codes, zero_point: needed_zero_point(node, zero_point) })
    }

    /// The greatest distance of a code from the zero point.
    fn reach(self, node: &Import<'_>) -> crate::Result<usize> {
        let dtype = node.dtype(self.codes);
        ensure!(dtype.is_integer(), "operands", "must hold integers, not {dtype}");
        let (least, greatest) = range_of(dtype);
        let zeros = match self.zero_point.map(|zero_point| node.ir.constant(zero_point)) {
            None => vec![0.0],
            Some(Some(values)) => crate::Array::from(values.clone()).to_f64().into_iter().collect(),
            Some(None) => vec![least, greatest],
        };
        Ok(zeros.into_iter().map(|zero| (zero - least).max(greatest - zero) as usize).max().unwrap_or(1))
    }

    /// For a constant matrix, the greatest sum over a column of the codes' distances from their zero point.
    fn heaviest_column(self, node: &Import<'_>) -> Option<usize> {
        let codes = node
            .ir
            .constant(self.codes)
            .filter(|codes| codes.shape().len() == 2 && codes.as_splat().is_none())?;
        let columns = codes.shape()[1];
        let zeros = match self.zero_point {
            Some(zero_point) => node
                .ir
                .constant(zero_point)
                .map(|zeros| widened(zeros.dtype(), &zeros.to_bytes()).to_vec())?,
            None => vec![0],
        };
        let mut sums = vec![0; columns];
        for row in codes.to_bytes().chunks(columns.max(1)) {
            let distances = widened(codes.dtype(), row);
            for ((sum, code), zero) in sums.iter_mut().zip(&*distances).zip(zeros.iter().cycle()) {
                *sum += code.abs_diff(*zero) as usize;
            }
        }
        sums.into_iter().max()
    }

    /// The codes less their zero point, in `dtype`. A list of zero points has `trailing` axes after its own.
    fn centred(self, node: &mut Import<'_>, trailing: usize, dtype: DType) -> crate::Result<ValueId> {
        let Some(zero_point) = self.zero_point else { return node.cast(self.codes, dtype) };
        let zero_point = aligned(node, zero_point, trailing, self.codes)?;
        // Codes that have just been made need not pass through their own type.
        let (inputs, codes) = match dynamic_operands(node, self.codes) {
            Some([x, scale, own]) if Some(own) == self.zero_point => (vec![x, scale, own], dynamic_steps()),
            _ => (vec![self.codes, zero_point], arg(0).cast(dtype) - arg(1).cast(dtype)),
        };
        // Several products may take the same codes, as those for queries, keys and values do.
        let mut users = node.ir.consumers(inputs[0]).iter().map(|&user| &node.ir[user]);
        let known = users.find(|user| {
            let is_centring = user.downcast::<Fused>().is_some_and(|op| op.kind == CENTRE);
            is_centring && user.inputs() == inputs && node.dtype(user.outputs()[0]) == dtype
        });
        match known {
            Some(known) => Ok(known.outputs()[0]),
            None => node.add(Fused::named(CENTRE, codes.cast(dtype)), &inputs),
        }
    }
}

/// A scale or zero point in a shape that broadcasts to that of `of`. A list has `trailing` axes after its own.
fn aligned(
    node: &mut Import<'_>,
    parameter: ValueId,
    trailing: usize,
    of: ValueId,
) -> crate::Result<ValueId> {
    let given = node.ty(parameter);
    let shape = match given.shape[..] {
        _ if given.len() == 1 => Vec::new(),
        [len] => [vec![len], vec![1; trailing]].concat(),
        _ => given.shape.clone(),
    };
    let full = node.shape(of);
    ensure!(broadcasts_to(&shape, &full), "scales and zero points", "{given} does not go with {full:?}");
    node.reshaped(parameter, &shape)
}

/// The f32 from which `value` was made, if it has a product's sums and they are exact there.
pub(super) fn exact_sums(emit: &impl Emit, value: ValueId) -> Option<ValueId> {
    let maker = &emit.ir()[emit.ir().producer(value)?];
    maker.downcast::<Fused>().filter(|op| op.kind == WHOLE).map(|_| maker.inputs()[0])
}

/// The sum, as i32, of `piece` over ranges of at most `longest` of `len` positions.
fn in_pieces(
    node: &mut Import<'_>,
    len: usize,
    longest: usize,
    mut piece: impl FnMut(&mut Import<'_>, Range<usize>) -> crate::Result<ValueId>,
) -> crate::Result<ValueId> {
    let step = len.div_ceil(len.div_ceil(longest).max(1)).next_multiple_of(16).min(longest);
    let mut exact = |node: &mut Import<'_>, start: usize| {
        piece(node, start..len.min(start + step))
            .and_then(|sums| node.add(Fused::named(WHOLE, arg(0).cast(DType::I32)), &[sums]))
    };
    let first = exact(node, 0)?;
    (step..len).step_by(step.max(1)).try_fold(first, |sum, start| {
        let term = exact(node, start)?;
        node.add(Elementwise::Add, &[sum, term])
    })
}

fn product(node: &mut Import<'_>, [a, b]: [Quantized; 2]) -> crate::Result<ValueId> {
    let reach = a.reach(node)?;
    let mut longest = EXACT / (reach * b.reach(node)?);
    let (left, right) = (node.shape(a.codes), node.shape(b.codes));
    let summed = [left.len().saturating_sub(1), right.len().saturating_sub(2)];
    let len = left.last().filter(|&len| Some(len) == right.get(summed[1]));
    let &len =
        len.ok_or_else(|| Error::invalid("operands", format!("cannot multiply {left:?} by {right:?}")))?;
    // Real weights are far below their format's limit, which usually proves that one piece is enough.
    if len > longest && b.heaviest_column(node).is_some_and(|weight| weight <= EXACT / reach) {
        longest = len;
    }
    node.precisely(|node| {
        let operands = [a.centred(node, 1, DType::F16)?, b.centred(node, 0, DType::F16)?];
        in_pieces(node, len, longest, |node, range| {
            let a = node.sliced(operands[0], summed[0], range.clone())?;
            let b = node.sliced(operands[1], summed[1], range)?;
            multiply(node, MatMul::UNROUNDED, a, b)
        })
    })
}

fn convolution(node: &mut Import<'_>, [x, weights]: [Quantized; 2]) -> crate::Result<ValueId> {
    /// Where even one channel has too many taps, the input is taken as two digits of this base.
    const BASE: usize = 16;
    let (shape, kernel) = (node.shape(x.codes), node.shape(weights.codes));
    let groups = node.count("group")?.unwrap_or(1);
    let agree =
        shape.len() > 2 && shape.len() == kernel.len() && kernel[1].checked_mul(groups) == Some(shape[1]);
    ensure!(agree, "weights", "of {kernel:?} in {groups} groups do not go with an input of {shape:?}");
    let per_channel = kernel[2..].iter().product::<usize>().max(1).saturating_mul(weights.reach(node)?);
    let channels_for = |reach: usize| EXACT / per_channel / reach;
    ensure!(channels_for(BASE) > 0, "the kernel", "of {kernel:?} has too many taps for an exact sum");
    let whole_channels = channels_for(x.reach(node)?);

    node.precisely(|node| {
        let x = x.centred(node, shape.len() - 2, DType::F32)?;
        let weights = weights.centred(node, kernel.len() - 1, DType::F32)?;
        let with_channels = |channels: &[usize]| [&shape[..1], channels, &shape[2..]].concat();
        let exactly = |node: &mut Import<'_>, x: ValueId, longest: usize| {
            in_pieces(node, kernel[1], longest, |node, range| {
                let by_group = node.reshaped(x, &with_channels(&[groups, kernel[1]]))?;
                let part = node.sliced(by_group, 2, range.clone())?;
                let part = node.reshaped(part, &with_channels(&[groups * range.len()]))?;
                let weights = node.sliced(weights, 1, range)?;
                convolve(node, ConvPass::Forward, part, weights)
            })
        };
        if whole_channels > 0 {
            return exactly(node, x, whole_channels);
        }
        let high = node.map((arg(0) / BASE as f64).floor(), &[x])?;
        let low = node.map(arg(0) - arg(1) * BASE as f64, &[x, high])?;
        let digits = [exactly(node, high, channels_for(BASE))?, exactly(node, low, channels_for(BASE))?];
        node.map(arg(0) * BASE as i64 + arg(1), &digits)
    })
}

/// The `sums` of a product, and the scales of its rows and columns in shapes that broadcast to them.
fn with_scales(node: &mut Import<'_>, sums: ValueId, scales: [ValueId; 2]) -> crate::Result<Vec<ValueId>> {
    Ok(vec![
        exact_sums(node, sums).unwrap_or(sums),
        aligned(node, scales[0], 1, sums)?,
        aligned(node, scales[1], 0, sums)?,
    ])
}

fn float_product(
    node: &mut Import<'_>,
    operands: [Quantized; 2],
    scales: [ValueId; 2],
    bias_at: usize,
) -> Values {
    let sums = product(node, operands)?;
    let args = with_scales(node, sums, scales)?;
    let [sums, a, b] = [0, 1, 2].map(|position| arg(position).cast(DType::F32));
    let y = node.precisely(|node| node.map((sums * (a * b)).cast_like(arg(2)), &args))?;
    let bias = node.optional_input(bias_at);
    Ok(vec![node.plus(y, bias)?])
}

/// `args` are sums and the scales of their two operands. The result's scale and zero point are inputs 6 and 7.
fn requantize(node: &mut Import<'_>, mut args: Vec<ValueId>) -> Values {
    let (scale, zero_point) = (node.input(6)?, node.input(7)?);
    args.extend([aligned(node, scale, 1, args[0])?, aligned(node, zero_point, 1, args[0])?]);
    let [sums, a, b, y] = [0, 1, 2, 3].map(|position| arg(position).cast(DType::F32));
    let code = code_of(sums * (a * b / y), Some(arg(4)), node.dtype(zero_point), true);
    Ok(vec![node.precisely(|node| node.map(code, &args))?])
}

fn linear_product(node: &mut Import<'_>) -> Values {
    let [a, b] = [Quantized::read(node, 0, 2)?, Quantized::read(node, 3, 5)?];
    let sums = if [a, b].iter().any(|operand| node.dtype(operand.codes).is_real()) {
        node.precisely(|node| {
            let a = a.centred(node, 1, DType::F32)?;
            let b = b.centred(node, 0, DType::F32)?;
            multiply(node, MatMul::PLAIN, a, b)
        })?
    } else {
        product(node, [a, b])?
    };
    let scales = [node.input(1)?, node.input(4)?];
    let args = with_scales(node, sums, scales)?;
    requantize(node, args)
}

fn linear_convolution(node: &mut Import<'_>) -> Values {
    let operands = [Quantized::read(node, 0, 2)?, Quantized::read(node, 3, 5)?];
    let sums = convolution(node, operands)?;
    let sums = node.optional_input(8).map_or(Ok(sums), |bias| add_bias(node, sums, bias))?;
    let mut args = vec![sums];
    for position in [1, 4] {
        let scale = node.input(position)?;
        args.push(aligned(node, scale, node.rank(sums) - 2, sums)?);
    }
    requantize(node, args)
}

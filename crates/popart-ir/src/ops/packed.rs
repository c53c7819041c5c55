//! Weights of under a byte each, and onnxruntime's operators that take them.

use super::matmul::multiply;
use super::prelude::*;
use super::{Gather, Granularity, MatMul, dequantize};

pub(super) const OPERATORS: &[Operator] = &[
    microsoft("MatMulNBits", Floats, n_bits).with_settings(&[2, 3]),
    microsoft("MatMulBnb4", Floats, bits_and_bytes).with_settings(&[2]),
    microsoft("GatherBlockQuantized", Numbers, gather_blocks).with_settings(&[2]).without_gradient(),
];

/// The format of unsigned codes of the node's `bits`.
fn code_type(node: &mut Import<'_>) -> crate::Result<DType> {
    match node.int("bits")?.unwrap_or(4) {
        2 => Ok(DType::U2),
        4 => Ok(DType::U4),
        8 => Ok(DType::U8),
        bits => Err(Error::invalid("attribute `bits`", format!("is {bits}, not 2, 4 or 8"))),
    }
}

/// Codes of `shape`, from bytes in which each row along the last axis begins a byte.
fn unpacked(
    node: &mut Import<'_>,
    name: &str,
    bytes: ValueId,
    dtype: DType,
    shape: &[usize],
) -> crate::Result<ValueId> {
    let last = shape.len() - 1;
    let packed = [&shape[..last], &[shape[last].div_ceil(8 / dtype.bits())]].concat();
    let needed = crate::limits::checked_len(&packed)?;
    let given = node.ty(bytes);
    ensure!(given.dtype == DType::U8 && given.len() == needed, name, "must be {needed} bytes, not {given}");
    let rows = node.reshaped(bytes, &packed)?;
    let codes = if dtype == DType::U8 { rows } else { node.add(Unpack(dtype), &[rows])? };
    node.sliced(codes, last, 0..shape[last])
}

/// The zero point that unsigned codes have unless one is given.
fn middle(node: &mut Import<'_>, dtype: DType) -> ValueId {
    node.constant(Data::scalar(1_u8 << (dtype.bits() - 1)))
}

/// `K`, `N` and `block_size`.
fn sizes_of(node: &mut Import<'_>) -> crate::Result<[usize; 3]> {
    let [k, n, block] = ["K", "N", "block_size"].map(|name| required(name, node.count(name)?));
    let sizes = [k?, n?, block?];
    ensure!(
        sizes[2].is_power_of_two() && sizes[2] >= 16,
        "`block_size`",
        "must be a power of two from 16 up"
    );
    crate::limits::checked_len(&[sizes[0].saturating_add(sizes[2]), sizes[1]])?;
    Ok(sizes)
}

fn n_bits(node: &mut Import<'_>) -> Values {
    let (x, bytes, scales) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let ([k, n, block], dtype) = (sizes_of(node)?, code_type(node)?);
    // It allows less accuracy, and asks for none.
    node.int("accuracy_level")?;
    let blocks = k.div_ceil(block);
    let codes = unpacked(node, "B", bytes, dtype, &[n, blocks * block])?;
    let scales = node.reshaped(scales, &[n, blocks]).map_err(|error| error.within("scales"))?;
    let zero_points = match node.optional_input(3) {
        Some(bytes) if node.dtype(bytes) == DType::U8 => {
            unpacked(node, "zero_points", bytes, dtype, &[n, blocks])?
        }
        Some(floats) => node.reshaped(floats, &[n, blocks]).map_err(|error| error.within("zero_points"))?,
        None => middle(node, dtype),
    };
    ensure!(node.optional_input(4).is_none(), "g_idx", "is not supported, and onnxruntime has deprecated it");
    let padded = dequantize(node, codes, scales, Some(zero_points), Granularity { axis: 1, block })?;
    let rows = node.sliced(padded, 1, 0..k)?;
    let weights = node.transposed(rows, &[1, 0])?;
    let y = multiply(node, MatMul::PLAIN, x, weights)?;
    let bias = node.optional_input(5);
    Ok(vec![node.plus(y, bias)?])
}

fn bits_and_bytes(node: &mut Import<'_>) -> Values {
    let (x, bytes, scales) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let [k, n, block] = sizes_of(node)?;
    let dtype = match required("quant_type", node.int("quant_type")?)? {
        0 => DType::FP4,
        1 => DType::NF4,
        other => return Err(Error::invalid("attribute `quant_type`", format!("is {other}, not 0 or 1"))),
    };
    node.int("training_mode")?;
    ensure!(node.dtype(bytes) == DType::U8, "B", "must hold u8, not {}", node.dtype(bytes));
    // Here the first code of a byte is in its high bits.
    let swapped = node.map(arg(0) << 4 | arg(0) >> 4, &[bytes])?;
    let codes = unpacked(node, "B", swapped, dtype, &[n * k])?;
    let values = dequantize(node, codes, scales, None, Granularity { axis: 0, block })?;
    let rows = node.reshaped(values, &[n, k])?;
    let weights = if node.flag("transB", true)? { node.transposed(rows, &[1, 0])? } else { rows };
    Ok(vec![multiply(node, MatMul::PLAIN, x, weights)?])
}

fn gather_blocks(node: &mut Import<'_>) -> Values {
    let (mut codes, indices, scales) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let mut zero_points = node.optional_input(3);
    let dtype = code_type(node)?;
    let gather_axis = axis(node.int("gather_axis")?.unwrap_or(0), node.rank(codes))?;
    let granularity = Granularity {
        axis: node.int("quantize_axis")?.unwrap_or(1),
        block: node.count("block_size")?.unwrap_or(128),
    };
    ensure!(granularity.block > 0, "attribute `block_size`", "cannot be 0");
    if node.dtype(codes) == DType::U8 {
        ensure!(node.rank(scales) == node.rank(codes), "scales", "must have the rank of the data");
        let mut shape = node.shape(codes);
        *shape.last_mut().expect("it has the axis of the lookup") *= 8 / dtype.bits();
        codes = unpacked(node, "data", codes, dtype, &shape)?;
        zero_points = Some(match zero_points {
            Some(bytes) => unpacked(node, "zero_points", bytes, dtype, &node.shape(scales))?,
            None => middle(node, dtype),
        });
    }
    let table = dequantize(node, codes, scales, zero_points, granularity)?;
    Ok(vec![node.add(Gather::rows(gather_axis), &[table, indices])?])
}

/// Takes bytes, and gives the codes of this format that are packed in them along the last axis.
#[derive(Debug)]
pub(crate) struct Unpack(pub DType);

impl Op for Unpack {
    fn kind(&self) -> &'static str {
        "Unpack"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let mut shape = inputs[0].shape.clone();
        shape.iter_mut().rev().take(1).for_each(|width| *width *= 8 / self.0.bits());
        Ok(vec![Type { dtype: self.0, shape }])
    }

    fn divide(&self, request: &Request<'_>) -> Option<Division> {
        let split = request.split;
        let bytes = &request.inputs[0].shape;
        split.fits(bytes, request.parts).then(|| Division::of_view(split, split))
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::unpack(cx, &inputs[0], self.0)?])
    }
}

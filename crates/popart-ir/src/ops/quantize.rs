//! QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear, each of which is an element-wise expression.

use poplar_sim::Narrowing;
use poplar_sim::kit::integers::limits;

use super::Fused;
use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("QuantizeLinear", 10, Numbers, import_quantize).with_settings(&[1, 2]).without_gradient(),
    operator("DequantizeLinear", 10, Numbers, import_dequantize).with_settings(&[0, 1, 2]).without_gradient(),
    operator("DynamicQuantizeLinear", 11, Floats, |node| {
        let x = node.input(0)?;
        Ok(quantize_dynamically(node, x)?.into())
    })
    .without_gradient(),
    microsoft("QuantizeLinear", Numbers, import_quantize).with_settings(&[1, 2]).without_gradient(),
    microsoft("DequantizeLinear", Numbers, import_dequantize).with_settings(&[0, 1, 2]).without_gradient(),
];

/// Which elements share a scale and a zero point, unless there is only one for all.
#[derive(Clone, Copy)]
pub(crate) struct Granularity {
    pub axis: i64,
    /// With 0, each position along the axis has one. Otherwise each run of so many elements along it has.
    pub block: usize,
}

impl Granularity {
    fn read(node: &mut Import<'_>) -> crate::Result<Self> {
        Ok(Self { axis: node.int("axis")?.unwrap_or(1), block: node.count("block_size")?.unwrap_or(0) })
    }

    /// `op` of `x` and of the `parameters` that belong to each of its elements.
    fn apply(
        self,
        emit: &mut impl Emit,
        op: Fused,
        x: ValueId,
        parameters: &[ValueId],
    ) -> crate::Result<ValueId> {
        let shape = emit.shape(x);
        let mut frame = shape.clone();
        // Whole blocks get an axis of their own, along which their parameters are broadcast.
        if self.block > 0 && parameters.iter().any(|&parameter| emit.ty(parameter).len() != 1) {
            let axis = axis(self.axis, shape.len())?;
            if shape[axis].is_multiple_of(self.block) {
                frame.splice(axis..=axis, [shape[axis] / self.block, self.block]);
            }
        }
        let mut args = vec![emit.reshaped(x, &frame)?];
        for &parameter in parameters {
            args.push(self.aligned(emit, parameter, &shape)?);
        }
        let result = emit.add(op, &args)?;
        emit.reshaped(result, &shape)
    }

    fn aligned(self, emit: &mut impl Emit, parameter: ValueId, shape: &[usize]) -> crate::Result<ValueId> {
        const PLACE: &str = "scale and zero point";
        let given = emit.ty(parameter);
        if given.len() == 1 {
            return emit.reshaped(parameter, &[]);
        }
        let axis = axis(self.axis, shape.len())?;
        let size = shape[axis];
        if self.block == 0 {
            ensure!(given.shape == [size], PLACE, "must have one value or the shape [{size}], not {given}");
            return emit.reshaped(parameter, &[vec![size], vec![1; shape.len() - axis - 1]].concat());
        }
        let blocks = size.div_ceil(self.block);
        let with = |sizes: &[usize]| [&shape[..axis], sizes, &shape[axis + 1..]].concat();
        ensure!(
            given.shape == with(&[blocks]),
            PLACE,
            "must have the shape {:?}, not {given}",
            with(&[blocks])
        );
        let apart = emit.reshaped(parameter, &with(&[blocks, 1]))?;
        if size.is_multiple_of(self.block) {
            return Ok(apart);
        }
        let block = self.block.min(size);
        let repeated = emit.expanded(apart, &with(&[blocks, block]))?;
        let joined = emit.reshaped(repeated, &with(&[blocks * block]))?;
        emit.sliced(joined, axis, 0..size)
    }
}

/// A zero point, unless it is known to be 0.
pub(super) fn needed_zero_point(emit: &impl Emit, zero_point: Option<ValueId>) -> Option<ValueId> {
    let is_zero = |values: &Data| crate::Array::from(values.clone()).find(|value| value != 0.0).is_none();
    zero_point.filter(|&zero_point| !emit.ir().constant(zero_point).is_some_and(is_zero))
}

/// The least and the greatest value of an integer format of any size.
pub(super) fn range_of(dtype: DType) -> (f64, f64) {
    let (least, greatest) = limits(dtype);
    (least as f64, greatest as f64)
}

/// The code of `dtype` for `steps` from the zero point. Both are f32.
pub(super) fn code_of(steps: Expr, zero_point: Option<Expr>, dtype: DType, saturates: bool) -> Expr {
    let shifted =
        |steps: Expr| zero_point.into_iter().fold(steps, |steps, zero| steps + zero.cast(DType::F32));
    if dtype.is_real() {
        return shifted(steps).cast_with(dtype, Narrowing { saturates, ..Narrowing::usual(dtype) });
    }
    let (least, greatest) = range_of(dtype);
    shifted(steps.round()).max(least).min(greatest).cast(dtype)
}

fn import_quantize(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let scale = node.input(1)?;
    let zero_point = node.optional_input(2);
    let stated = optional_type(node, "output_dtype")?;
    let dtype = zero_point.map(|zero_point| node.dtype(zero_point)).or(stated).unwrap_or(DType::U8);
    ensure!(stated.is_none_or(|stated| stated == dtype), "`output_dtype`", "is not the zero point's {dtype}");
    ensure!(
        dtype.size() <= 2 && dtype != DType::Bool && !dtype.is_float(),
        "the result",
        "cannot be {dtype}"
    );
    let precision = optional_type(node, "precision")?.unwrap_or(node.dtype(scale));
    ensure!(precision.is_real(), "the scale", "must hold floats, not {precision}");
    let steps = match precision {
        // In the scale's type, whichever that becomes.
        _ if precision == node.dtype(scale) && precision.is_float() => arg(0).cast_like(arg(1)) / arg(1),
        DType::F8E8M0 => arg(0).cast(DType::F32) / arg(1).cast(DType::F32),
        _ => {
            let [x, scale] = [0, 1].map(|position| arg(position).cast(precision).cast(precision.working()));
            (x / scale).cast(precision)
        }
    };
    let zero_point = needed_zero_point(node, zero_point);
    let code =
        code_of(steps.cast(DType::F32), zero_point.map(|_| arg(2)), dtype, node.flag("saturate", true)?);
    let parameters: Vec<_> = [scale].into_iter().chain(zero_point).collect();
    Ok(vec![Granularity::read(node)?.apply(node, Fused::named("QuantizeLinear", code), x, &parameters)?])
}

/// An attribute that names a type, in which 0 stands for none.
fn optional_type(node: &mut Import<'_>, name: &str) -> crate::Result<Option<DType>> {
    if node.int(name)? == Some(0) { Ok(None) } else { node.element_type(name) }
}

fn import_dequantize(node: &mut Import<'_>) -> Values {
    let codes = node.input(0)?;
    let scale = node.input(1)?;
    let zero_point = node.optional_input(2);
    let dtype = node.dtype(codes);
    let is_alike = zero_point.is_none_or(|zero_point| node.dtype(zero_point) == dtype);
    ensure!(is_alike, "the zero point", "must hold {dtype}, as the input does");
    let wanted = optional_type(node, "output_dtype")?.unwrap_or(node.dtype(scale));
    let scale = if wanted == node.dtype(scale) { scale } else { node.cast(scale, DType::F32)? };
    let granularity = Granularity::read(node)?;
    let values = dequantize(node, codes, scale, zero_point, granularity)?;
    Ok(vec![node.cast(values, wanted)?])
}

/// The numbers that `codes` stand for, in the type of their `scale`.
pub(crate) fn dequantize(
    emit: &mut impl Emit,
    codes: ValueId,
    scale: ValueId,
    zero_point: Option<ValueId>,
    granularity: Granularity,
) -> crate::Result<ValueId> {
    let scale_type = emit.dtype(scale);
    ensure!(scale_type.is_real(), "the scale", "must hold floats, not {scale_type}");
    // f16 has every code of a byte, and every difference of two, but not the numbers of a list.
    let is_listed = matches!(emit.dtype(codes), DType::NF4 | DType::FP4);
    let is_small = emit.dtype(codes).size() == 1 && scale_type.is_float() && !is_listed;
    let float =
        |position| if is_small { arg(position).cast_like(arg(1)) } else { arg(position).cast(DType::F32) };
    let zero_point = needed_zero_point(emit, zero_point);
    let steps = if zero_point.is_some() { float(0) - float(2) } else { float(0) };
    let op = Fused::named("DequantizeLinear", (steps * float(1)).cast_like(arg(1)));
    let parameters: Vec<_> = [scale].into_iter().chain(zero_point).collect();
    granularity.apply(emit, op, codes, &parameters)
}

const DYNAMIC: &str = "DynamicQuantizeLinear";

/// The numbers, scale and zero point that `codes` come from, if [`quantize_dynamically`] made them.
pub(super) fn dynamic_operands(emit: &impl Emit, codes: ValueId) -> Option<[ValueId; 3]> {
    let maker = &emit.ir()[emit.ir().producer(codes)?];
    maker.downcast::<Fused>().filter(|op| op.kind == DYNAMIC)?;
    maker.inputs().try_into().ok()
}

/// From those three, the codes less their zero point, as f32.
pub(super) fn dynamic_steps() -> Expr {
    let zero_point = || arg(2).cast(DType::F32);
    ((arg(0).cast(DType::F32) / arg(1)).round() + zero_point()).max(0).min(255) - zero_point()
}

/// The u8 codes of `x`, with the scale and zero point that just cover its range and 0.
pub(super) fn quantize_dynamically(node: &mut Import<'_>, x: ValueId) -> crate::Result<[ValueId; 3]> {
    let pair = if node.ty(x).len() == 0 {
        node.zeros(DType::F32, &[2])
    } else {
        node.precisely(|node| node.add(Extremes, &[x]))
    }?;
    let [scale, zero_point] = node.precisely(|node| {
        let ends = [node.picked(pair, 0, 0)?, node.picked(pair, 0, 1)?];
        let least = || arg(0).cast(DType::F32).min(0);
        let span = arg(1).cast(DType::F32).max(0) - least();
        let scale = node.map(span.clone().equal(0).select(1, span / 255), &ends)?;
        let zero_point = node.map(code_of(-least() / arg(1), None, DType::U8, true), &[ends[0], scale])?;
        Ok([scale, zero_point])
    })?;
    let code = code_of(arg(0).cast(DType::F32) / arg(1), Some(arg(2)), DType::U8, true);
    let op = Fused::named(DYNAMIC, code);
    Ok([node.precisely(|node| node.add(op, &[x, scale, zero_point]))?, scale, zero_point])
}

/// The least and the greatest element, as two of f32.
#[derive(Debug)]
struct Extremes;

impl Op for Extremes {
    fn kind(&self) -> &'static str {
        "Extremes"
    }

    fn infer(&self, _: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(DType::F32, &[2])])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::extremes(cx, &inputs[0])?])
    }
}

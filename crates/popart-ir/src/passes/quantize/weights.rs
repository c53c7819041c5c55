//! Rounds weights to codes and scales on the host, as a quantizer would before the model is shipped.

use poplar_sim::{Codec, DType, Data};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{finite_constant, shaped};
use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::{Conv, Elementwise, Emit, Fused, Gather, Granularity, MatMul, dequantize};
use crate::{Array, Result, WeightFormat};

/// So many weights of 4 bits share a scale.
const INT4_BLOCK: usize = 32;

/// A tensor as `[outer, summed, inner]`. Weights share a scale only along the middle axis.
type Frame = [usize; 3];

/// With `fp8_unit`, products make their own fp8 weights, which need no unpacking.
pub(super) fn quantize(ir: &mut Ir, format: WeightFormat, fp8_unit: bool) -> Result<()> {
    let mut done = FxHashMap::<(ValueId, Frame), ValueId>::default();
    for node in ir.schedule() {
        if fp8_unit && format == WeightFormat::Fp8 && ir[node].downcast::<Gather>().is_none() {
            continue;
        }
        let mut inputs = ir[node].inputs().to_vec();
        for (position, input) in inputs.iter_mut().enumerate() {
            let Some(frame) = frame_of(ir, node, position) else { continue };
            let key = (*input, frame);
            if let Some(&known) = done.get(&key) {
                *input = known;
            } else if let Some(restored) = restored(ir, node, *input, frame, format)? {
                done.insert(key, restored);
                *input = restored;
            }
        }
        ir.set_inputs(node, &inputs)?;
    }
    ir.prune();
    Ok(())
}

/// How an input is seen, if it is one that holds weights.
fn frame_of(ir: &Ir, id: NodeId, position: usize) -> Option<Frame> {
    let node = &ir[id];
    let shape = &ir[node.inputs()[position]].ty.shape;
    let rank = shape.len();
    let summed = match (node.downcast::<Conv>(), node.downcast::<Gather>(), position) {
        (Some(conv), _, 1) if conv.is_forward() => 1..rank,
        (Some(_), _, 1) => 0..1,
        (_, Some(Gather { axis: 0, per_element: false }), 0)
            if rank == 2 && !is_factor(ir, node.outputs()[0]) =>
        {
            1..2
        }
        _ if node.downcast::<MatMul>().is_some() => rank - 1 - position..rank - position,
        _ => return None,
    };
    let size = |axes: &[usize]| axes.iter().product();
    Some([size(&shape[..summed.start]), size(&shape[summed.clone()]), size(&shape[summed.end..])])
}

/// Whether rows that were looked up multiply other data, as the cosines of a rotation do. Their table is no embedding.
fn is_factor(ir: &Ir, rows: ValueId) -> bool {
    let mut pending = vec![rows];
    let mut seen = FxHashSet::default();
    while let Some(value) = pending.pop() {
        for &user in ir.consumers(value).iter().filter(|&&user| seen.insert(user)) {
            let node = &ir[user];
            let multiplies = node.downcast() == Some(&Elementwise::Mul) || node.downcast::<Fused>().is_some();
            if multiplies && node.inputs().iter().any(|&other| other != value && ir.constant(other).is_none())
            {
                return true;
            }
            pending.extend(node.outputs().iter().filter(|_| node.op.is_view(&ir.input_types(user))));
        }
    }
    false
}

/// What stands for `value` once it is quantized, unless it is no finite constant or would not shrink.
fn restored(
    ir: &mut Ir,
    user: NodeId,
    value: ValueId,
    frame: Frame,
    format: WeightFormat,
) -> Result<Option<ValueId>> {
    /// With fewer weights for each scale, there is next to nothing to save.
    const MIN_SUMMED: usize = 4;
    if frame[1] < MIN_SUMMED {
        return Ok(None);
    }
    let Some((stored, floats)) = finite_constant(ir, value)? else { return Ok(None) };
    let block = if format == WeightFormat::Int4 { INT4_BLOCK.min(frame[1]) } else { frame[1] };
    let (codes, scales) =
        round(&floats, if floats.len() == 1 { [1; 3] } else { frame }, block, format, stored.dtype())?;

    // An axis of size 1 at the end would leave nothing to pack along.
    let rank = if frame[2] == 1 { 2 } else { 3 };
    let scales = shaped(scales, &[frame[0], frame[1].div_ceil(block), frame[2]][..rank])?;
    let name = ir[value].name.clone();
    let codes = ir.add_constant(&name, shaped(codes, &frame[..rank])?);
    let scales = ir.add_constant(&format!("{name} scales"), scales);
    let provenance = ir[user].provenance.clone();
    let emit = &mut (ir, provenance);
    let floats = dequantize(emit, codes, scales, None, Granularity { axis: 1, block })?;
    emit.reshaped(floats, stored.shape()).map(Some)
}

/// The codes, and the scales in `scale_type`. Each block's weight of the greatest magnitude gets the last code.
fn round(
    floats: &[f32],
    [_, summed, inner]: Frame,
    block: usize,
    format: WeightFormat,
    scale_type: DType,
) -> Result<(Data, Data)> {
    let (dtype, last_code) = match format {
        WeightFormat::Fp8 => (DType::F8E4M3FNUZ, 240.0),
        WeightFormat::Int8 => (DType::I8, 127.0),
        // The negative side has one more of the few codes.
        WeightFormat::Int4 => (DType::I4, -8.0),
    };
    let (least, greatest) = Codec::of(dtype).map_or((-last_code, last_code), Codec::range);
    let mut steps = Vec::with_capacity(floats.len());
    let mut scales = Vec::new();
    for rows in floats.chunks(summed * inner).flat_map(|matrix| matrix.chunks(block * inner)) {
        let mut extremes = vec![0.0_f32; inner];
        for row in rows.chunks(inner) {
            for (extreme, &weight) in extremes.iter_mut().zip(row) {
                *extreme = if weight.abs() > extreme.abs() { weight } else { *extreme };
            }
        }
        // Codes are chosen for the scale as it will be stored.
        let exact: Vec<_> = extremes.iter().map(|extreme| extreme / last_code).collect();
        let own =
            Array::from(Array::from(exact).to_device(scale_type)?).to_device(DType::F32)?.to_vec::<f32>()?;
        let in_steps = |(&weight, &scale): (&f32, &f32)| {
            if scale == 0.0 { 0.0 } else { (weight / scale).clamp(least, greatest) }
        };
        rows.chunks(inner).for_each(|row| steps.extend(row.iter().zip(&own).map(in_steps)));
        scales.extend(own);
    }
    let wide = match dtype.working() {
        DType::F32 => Data::from(steps),
        _ => steps.iter().map(|steps| steps.round_ties_even() as i8).collect::<Vec<_>>().into(),
    };
    Ok((wide.narrowed(dtype)?, Array::from(scales).to_device(scale_type)?))
}

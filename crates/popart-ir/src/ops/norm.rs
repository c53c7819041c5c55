//! Layer, RMS, instance and group normalisation, and the operation that they share with batch norm's training mode.

use popnn::{Norm, Statistics};

use super::prelude::*;
use super::{Elementwise, broadcasts_to, doubles};

pub(super) const OPERATORS: &[Operator] = &[
    // onnxruntime's optimizer writes these two at any opset.
    operator("SimplifiedLayerNormalization", 1, Floats, |node| {
        read_stash_type(node)?;
        let scale = node.input(1)?;
        let results = trailing(node, "RmsNorm", Norm::rms, &[scale])?;
        Ok(vec![results[0], results[2]])
    }),
    operator("LayerNormalization", 1, Floats, |node| {
        ensure!(
            node.int("stash_type")?.unwrap_or(1) == 1,
            "attribute `stash_type`",
            "only 1 (float) is supported"
        );
        let affine: Vec<_> = [node.input(1)?].into_iter().chain(node.optional_input(2)).collect();
        trailing(node, "LayerNorm", Norm::layer, &affine)
    }),
    operator("RMSNormalization", 23, Floats, |node| {
        read_stash_type(node)?;
        let scale = node.input(1)?;
        Ok(trailing(node, "RmsNorm", Norm::rms, &[scale])?[..1].to_vec())
    }),
    operator("InstanceNormalization", 1, Floats, |node| {
        let inputs = [node.input(0)?, node.input(1)?, node.input(2)?];
        Ok(by_channel(node, "InstanceNorm", Norm::instance(), inputs)?[..1].to_vec())
    }),
    operator("GroupNormalization", 18, Floats, |node| {
        read_stash_type(node)?;
        Ok(group(node, node.opset() < 21)?[..1].to_vec())
    }),
    graphcore("GroupNormalization", Floats, |node| {
        let mut results = group(node, false)?;
        for position in 1..3 {
            let flat = node.reshaped(results[position], &[node.ty(results[position]).len()])?;
            results[position] = node.cast(flat, node.dtype(results[0]))?;
        }
        Ok(results)
    }),
];

/// Statistics are f32 whichever float type is asked for.
fn read_stash_type(node: &mut Import<'_>) -> crate::Result<()> {
    let asked = node.element_type("stash_type")?.unwrap_or(DType::F32);
    ensure!(asked.is_real(), "attribute `stash_type`", "must be a float type, not {asked}");
    Ok(())
}

pub(super) fn epsilon(node: &mut Import<'_>) -> crate::Result<f32> {
    Ok(node.float("epsilon")?.unwrap_or(1e-5))
}

/// A scale or bias that varies along the outer axes, or has another type, is applied afterwards.
fn trailing(
    node: &mut Import<'_>,
    kind: &'static str,
    norm: fn(usize) -> Norm,
    affine: &[ValueId],
) -> Values {
    let x = node.input(0)?;
    let Type { dtype, shape } = node.ty(x);
    let axis = node.axis(-1, x)?;
    let is_inside = |&&value: &&ValueId| {
        dtype != DType::F64 && node.dtype(value) == dtype && broadcasts_to(&node.shape(value), &shape[axis..])
    };
    let inside = affine.iter().take_while(is_inside).count();
    let epsilon = epsilon(node)?;
    let mut results = if dtype == DType::F64 {
        let found =
            doubles::normalize(node, x, &Vec::from_iter(axis..shape.len()), kind == "LayerNorm", epsilon)?;
        vec![found[0], node.cast(found[1], DType::F32)?, node.cast(found[2], DType::F32)?]
    } else {
        let norm = norm(axis).epsilon(epsilon);
        node.add_with_outputs(Normalize { kind, norm }, &[&[x], &affine[..inside]].concat())?
    };
    for (&operand, op) in affine.iter().zip([Elementwise::Mul, Elementwise::Add]).skip(inside) {
        let fits = broadcasts_to(&node.shape(operand), &shape) && node.dtype(operand).is_real();
        ensure!(fits, "scale and bias", "must be floats that broadcast to {shape:?}");
        let converted = node.cast(results[0], node.dtype(operand))?;
        results[0] = node.add(op, &[converted, operand])?;
    }
    Ok(results)
}

/// A norm whose scale and bias have a value for each channel.
pub(super) fn by_channel(
    node: &mut Import<'_>,
    kind: &'static str,
    norm: Norm,
    inputs: [ValueId; 3],
) -> Values {
    let shape = node.shape(inputs[0]);
    let norm = norm.epsilon(epsilon(node)?);
    let fit = shape.len() >= 2 && inputs[1..].iter().all(|&operand| node.shape(operand) == shape[1..2]);
    ensure!(fit, "scale and bias", "must have a value for each channel of {shape:?}");
    if node.dtype(inputs[0]) != DType::F64 {
        return node.add_with_outputs(Normalize { kind, norm }, &inputs);
    }
    let statistics = norm.statistics_shape(&shape)?;
    let (sets, axes) = if kind == "BatchNorm" { (shape[1], &[0, 2][..]) } else { (statistics[1], &[2][..]) };
    let framed =
        node.reshaped(inputs[0], &[shape[0], sets, shape[1..].iter().product::<usize>() / sets.max(1)])?;
    let epsilon = epsilon(node)?;
    let found = doubles::normalize(node, framed, axes, true, epsilon)?;
    let column = [&shape[1..2], &vec![1; shape.len() - 2]].concat();
    let args = [
        node.reshaped(found[0], &shape)?,
        node.reshaped(inputs[1], &column)?,
        node.reshaped(inputs[2], &column)?,
    ];
    let result = node.map(arg(0) * arg(1) + arg(2), &args)?;
    Ok(vec![result, node.reshaped(found[1], &statistics)?, node.reshaped(found[2], &statistics)?])
}

fn group(node: &mut Import<'_>, is_affine_per_group: bool) -> Values {
    let mut inputs = [node.input(0)?, node.input(1)?, node.input(2)?];
    let groups = required("num_groups", node.count("num_groups")?)?;
    let norm = Norm::group(groups);
    let shape = node.shape(inputs[0]);
    norm.statistics_shape(&shape)?;
    for operand in inputs[1..].iter_mut().filter(|_| is_affine_per_group) {
        ensure!(
            node.shape(*operand) == [groups],
            "scale and bias",
            "must have a value for each group before opset 21"
        );
        let column = node.reshaped(*operand, &[groups, 1])?;
        let repeated = node.expanded(column, &[groups, shape[1] / groups])?;
        *operand = node.reshaped(repeated, &shape[1..2])?;
    }
    by_channel(node, "GroupNorm", norm, inputs)
}

/// Takes the input, then optionally a scale, then optionally a bias. Gives the result, mean and inverse deviation.
pub(crate) struct Normalize {
    pub kind: &'static str,
    pub norm: Norm,
}

impl std::fmt::Debug for Normalize {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.norm.fmt(f)
    }
}

impl Op for Normalize {
    fn kind(&self) -> &'static str {
        self.kind
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let x = inputs[0];
        ensure!(
            x.dtype.is_float() && inputs.iter().all(|input| input.dtype == x.dtype),
            "inputs",
            "must all have one float type"
        );
        let statistic = Type { dtype: DType::F32, shape: self.norm.statistics_shape(&x.shape)? };
        Ok(vec![x.clone(), statistic.clone(), statistic])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        let x = g.input(0);
        let statistics = [g.output(1), g.output(2)];
        g.each_input(|g, position, gradient| {
            let inputs: Vec<_> =
                [x, statistics[0], statistics[1], gradient].into_iter().chain(g.optional_input(1)).collect();
            match position {
                0 => g
                    .add(NormGrad { norm: self.norm, of_scale: false }, &inputs)
                    .and_then(|direct| through_statistics(g, direct)),
                1 => g.add(NormGrad { norm: self.norm, of_scale: true }, &inputs),
                _ if matches!(self.kind, "LayerNorm" | "RmsNorm") => Ok(gradient),
                _ => g.moved(gradient, 1, g.rank(x) - 1),
            }
        })
    }

    fn axes(&self, inputs: &[&Type], outputs: &[&Type]) -> Axes {
        let channels = |axes: Axes| axes.link([Some(1), Some(0), Some(0)], [Some(1); 3]);
        match self.kind {
            "BatchNorm" => channels(Axes::default()),
            "InstanceNorm" => channels(Axes::alike(1, 3, [0])),
            "GroupNorm" => Axes::alike(1, 3, [0]),
            _ => {
                let is_outer = |&axis: &usize| inputs[0].shape[axis] == outputs[1].shape[axis];
                Axes::alike(1, 3, (0..inputs[0].shape.len()).filter(is_outer))
            }
        }
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (output, Statistics { mean, inverse_deviation, .. }) =
            self.norm.apply(cx, &inputs[0], inputs.get(1), inputs.get(2))?;
        Ok(vec![output, mean, inverse_deviation])
    }
}

/// Adds to the input's gradient what comes through the mean and the inverse deviation, if the model uses them.
fn through_statistics(g: &mut Backward<'_>, direct: ValueId) -> crate::Result<ValueId> {
    if g.gradient_of(1).or(g.gradient_of(2)).is_none() {
        return Ok(direct);
    }
    let (input, sets) = (g.ty(g.input(0)), g.ty(g.output(1)));
    let count = input.len() / sets.len().max(1);
    // A group norm's statistics have a shape of their own.
    let is_aligned = super::broadcasts_to(&sets.shape, &input.shape) && sets.shape.len() == input.shape.len();
    let frame = if is_aligned { input.shape.clone() } else { vec![sets.shape[0], sets.shape[1], count, 1] };
    let x = g.reshaped(g.input(0), &frame)?;
    let direct = g.reshaped(direct, &frame)?;
    let args = [direct, x, g.output(1), g.output(2), g.gradient_or_zeros(1)?, g.gradient_or_zeros(2)?];
    let indirect = (arg(4) - arg(5) * arg(3).pow(3) * (arg(1).cast(DType::F32) - arg(2))) / count as f64;
    let total = g.map(arg(0) + indirect.cast(input.dtype), &args)?;
    g.reshaped(total, &input.shape)
}

/// Takes the forward input, mean and inverse deviation, the result's gradient, and any scale.
#[derive(Debug)]
struct NormGrad {
    norm: Norm,
    /// Whether it gives the gradient of the scale rather than that of the input.
    of_scale: bool,
}

impl Op for NormGrad {
    fn kind(&self) -> &'static str {
        "NormGrad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[if self.of_scale { 4 } else { 0 }].clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let statistics = &Statistics::new(inputs[1].clone(), inputs[2].clone());
        Ok(vec![match self.of_scale {
            true => self.norm.scale_gradient(cx, &inputs[0], inputs[4].shape(), statistics, &inputs[3])?,
            false => self.norm.input_gradient(cx, &inputs[0], inputs.get(4), statistics, &inputs[3])?,
        }])
    }
}

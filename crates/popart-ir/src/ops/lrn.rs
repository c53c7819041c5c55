//! Normalisations that have no scale or bias: LRN, LpNormalization and MeanVarianceNormalization.

use popnn::LocalResponseNorm;

use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("LRN", 1, Floats, local_response),
    operator("LpNormalization", 1, Floats, by_length),
    operator("MeanVarianceNormalization", 9, Floats, by_deviation),
];

fn local_response(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let size = required("size", node.count("size")?)?;
    let mut or = |name, default| node.float(name).map(|given| given.unwrap_or(default));
    let [alpha, beta, bias] = [or("alpha", 1e-4)?, or("beta", 0.75)?, or("bias", 1.0)?];
    if node.dtype(x) == DType::F64 {
        let squares = super::doubles::local_squares(node, x, size)?;
        let base = arg(1) * (f64::from(alpha) / size as f64) + f64::from(bias);
        return Ok(vec![node.map(arg(0) / base.pow(f64::from(beta)), &[x, squares])?]);
    }
    let norm = LocalResponseNorm::new(size).alpha(alpha).beta(beta).bias(bias);
    Ok(vec![node.add(Lrn { norm, is_gradient: false }, &[x])?])
}

/// A row of zeros stays so. Rows are first scaled to at most 1, so that their squares neither overflow nor vanish.
fn by_length(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let p = node.int("p")?.unwrap_or(2);
    let axes = [node.axis(-1, x)?];
    ensure!(matches!(p, 1 | 2), "attribute `p`", "is {p}, not 1 or 2");
    let result = node.in_f32(x, |node, x| {
        let magnitudes = node.map(arg(0).abs(), &[x])?;
        let largest = super::reduce::detached_maximum(node, magnitudes, &axes)?;
        let scaled = node.map(arg(0) / arg(1).equal(0).select(1, arg(1)), &[x, largest])?;
        let powers = node.map(if p == 1 { arg(0).abs() } else { arg(0).pow(2) }, &[scaled])?;
        let total = node.reduced(powers, ReduceOp::Sum, &axes)?;
        let divisor = arg(0).equal(0).select(1, arg(0));
        let length = node.map(if p == 1 { divisor } else { divisor.sqrt() }, &[total])?;
        node.map(arg(0) / arg(1), &[scaled, length])
    });
    Ok(vec![result?])
}

fn by_deviation(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let mut axes = axes(&node.ints("axes")?.unwrap_or(vec![0, 2, 3]), node.rank(x))?;
    if axes.is_empty() {
        axes.extend(0..node.rank(x));
    }
    axes.sort_unstable();
    let epsilon = node.float("epsilon")?.map_or(1e-9, f64::from);
    let result = node.in_f32(x, |node, x| {
        let mean = node.reduced(x, ReduceOp::Mean, &axes)?;
        let centred = node.map(arg(0) - arg(1), &[x, mean])?;
        let squares = node.map(arg(0).pow(2), &[centred])?;
        let variance = node.reduced(squares, ReduceOp::Mean, &axes)?;
        let deviation = node.map(super::reduce::root(arg(0)) + epsilon, &[variance])?;
        node.map(arg(0) / arg(1), &[centred, deviation])
    });
    Ok(vec![result?])
}

/// Takes the input, and for its gradient also that of the result.
#[derive(Debug)]
struct Lrn {
    norm: LocalResponseNorm,
    is_gradient: bool,
}

impl Op for Lrn {
    fn kind(&self) -> &'static str {
        if self.is_gradient { "LRNGrad" } else { "LRN" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| g.add(Self { is_gradient: true, ..*self }, &[g.input(0), gradient]))
    }

    fn axes(&self, inputs: &[&Type], _: &[&Type]) -> Axes {
        Axes::all_but(1, inputs[0], 1)
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![if self.is_gradient {
            self.norm.input_gradient(cx, &inputs[0], &inputs[1])
        } else {
            self.norm.apply(cx, &inputs[0])
        }?])
    }
}

//! Pooling. The global kinds are reductions.

use popnn::{Pool, PoolKind};

use super::prelude::*;
use super::window::{Padding, Slide};

pub(super) const OPERATORS: &[Operator] = &[
    operator("MaxPool", 1, Numbers, max_pool),
    operator("AveragePool", 1, Floats, |node| {
        let kind = if node.flag("count_include_pad", false)? {
            PoolKind::AverageWithPadding
        } else {
            PoolKind::Average
        };
        add_pool(node, kind, false)
    }),
    operator("LpPool", 2, Floats, |node| {
        let p = node.int("p")?.unwrap_or(2);
        add_pool(node, PoolKind::Lp(p as f32), false)
    }),
    operator("GlobalAveragePool", 1, Floats, |node| global(node, ReduceOp::Mean)),
    operator("GlobalLpPool", 2, Floats, |node| {
        let x = node.input(0)?;
        let p = node.int("p")?.unwrap_or(2);
        ensure!(p > 0 && node.rank(x) >= 2, "it", "needs a positive `p`, a batch and channels");
        let norms = node.in_f32(x, |node, x| {
            let powers = node.map(arg(0).abs().pow(p), &[x])?;
            let sums = node.reduced(powers, ReduceOp::Sum, &Vec::from_iter(2..node.rank(x)))?;
            // The root of 0 has no finite slope.
            let is_zero = arg(0).equal(0);
            node.map(is_zero.clone().select(0, is_zero.select(1, arg(0)).pow(1.0 / p as f64)), &[sums])
        });
        Ok(vec![norms?])
    }),
    operator("GlobalMaxPool", 1, Floats, |node| global(node, ReduceOp::Max)),
];

fn global(node: &mut Import<'_>, op: ReduceOp) -> Values {
    let x = node.input(0)?;
    ensure!(node.rank(x) >= 2, "input", "needs a batch and a channel dimension");
    Ok(vec![node.reduced(x, op, &(2..node.rank(x)).collect::<Vec<_>>())?])
}

fn add_pool(node: &mut Import<'_>, kind: PoolKind, locates: bool) -> Values {
    let x = node.input(0)?;
    let kernel = sizes("kernel_shape", &required("kernel_shape", node.ints("kernel_shape")?)?)?;
    let shape = node.shape(x);
    ensure!(
        shape.len() == kernel.len() + 2,
        "attribute `kernel_shape`",
        "{kernel:?} does not go with an input of {shape:?}"
    );
    let slides = Slide::read(node, &kernel)?;
    let windows: Vec<_> = slides.iter().zip(&shape[2..]).map(|(slide, &size)| slide.over(size)).collect();
    let ceil_mode =
        node.flag("ceil_mode", false)? && slides.iter().all(|slide| slide.padding == Padding::Given);
    let pool = Pool::new(kind, &windows).ceil_mode(ceil_mode);
    if node.dtype(x) == DType::F64 {
        let mut results = super::doubles::pool(node, x, kind, &windows, &pool.shape(DType::F32, &shape)?)?;
        results.truncate(1 + usize::from(locates));
        return Ok(results);
    }
    node.add_with_outputs(Pooling { pool, kind, locates }, &[x])
}

/// The second output counts through the whole input, and through each field backwards if `storage_order` is set.
fn max_pool(node: &mut Import<'_>) -> Values {
    let is_column_major = node.flag("storage_order", false)?;
    let mut results = add_pool(node, PoolKind::Max, node.has_output(1))?;
    if let Some(positions) = results.pop_if(|_| node.has_output(1)) {
        let x = node.input(0)?;
        let shape = node.shape(x);
        let mut within = arg(0).cast(DType::I64);
        let len = |sizes: &[usize]| sizes.iter().product::<usize>().max(1) as i64;
        if is_column_major {
            let term = |axis: usize| {
                within.clone() / len(&shape[axis + 1..]) % len(&shape[axis..=axis]) * len(&shape[2..axis])
            };
            within = (3..shape.len()).fold(term(2), |sum, axis| sum + term(axis));
        }
        let images = node.iota(shape[0] * shape[1], 0)?;
        let images = node.reshaped(images, &[&shape[..2], &vec![1; shape.len() - 2]].concat())?;
        results.push(node.map(within + arg(1) * len(&shape[2..]), &[positions, images])?);
    }
    Ok(results)
}

#[derive(Debug)]
pub(crate) struct Pooling {
    pool: Pool,
    kind: PoolKind,
    /// Whether it also gives the position of each maximum.
    locates: bool,
}

impl Op for Pooling {
    fn kind(&self) -> &'static str {
        match self.kind {
            PoolKind::Max => "MaxPool",
            PoolKind::Lp(_) => "LpPool",
            _ => "AveragePool",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let shape = self.pool.shape(inputs[0].dtype, &inputs[0].shape)?;
        Ok([inputs[0].dtype]
            .into_iter()
            .chain(self.locates.then_some(DType::I32))
            .map(|dtype| Type::new(dtype, &shape))
            .collect())
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| {
            g.add(PoolGrad(self.pool.clone()), &[g.input(0), g.output(0), gradient])
        })
    }

    fn axes(&self, _: &[&Type], _: &[&Type]) -> Axes {
        Axes::parse("nc -> nc, nc")
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(if self.locates {
            <[_; 2]>::from(self.pool.max_with_positions(cx, &inputs[0])?).into()
        } else {
            vec![self.pool.apply(cx, &inputs[0])?]
        })
    }
}

/// Takes the forward input, the result and its gradient.
#[derive(Debug)]
struct PoolGrad(Pool);

impl Op for PoolGrad {
    fn kind(&self) -> &'static str {
        "PoolGrad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![self.0.input_gradient(cx, &inputs[0], &inputs[1], &inputs[2])?])
    }
}

//! The reductions. Five are operations of their own, and the rest put an expression before and after a sum.

use super::Detach;
use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("ReduceSum", 1, Numbers, |node| plain(node, ReduceOp::Sum, 13)),
    operator("ReduceMean", 1, Numbers, |node| plain(node, ReduceOp::Mean, 18)),
    operator("ReduceProd", 1, Numbers, |node| plain(node, ReduceOp::Product, 18)),
    operator("ReduceMax", 1, Any, |node| plain(node, ReduceOp::Max, 18)),
    operator("ReduceMin", 1, Any, |node| plain(node, ReduceOp::Min, 18)),
    operator("ReduceL1", 1, Numbers, |node| around_sum(node, arg(0).abs(), None)),
    operator("ReduceSumSquare", 1, Numbers, |node| around_sum(node, arg(0).pow(2), None)),
    operator("ReduceL2", 1, Numbers, length),
    operator("ReduceLogSum", 1, Numbers, |node| around_sum(node, arg(0), Some(arg(0).log()))),
    operator("ReduceLogSumExp", 1, Numbers, log_sum_exp),
];

/// The input and its sum. The axes became an input at opset `since`.
fn read(node: &mut Import<'_>, since: i64) -> crate::Result<(ValueId, Reduce)> {
    let x = node.input(0)?;
    let keep_dims = node.flag("keepdims", true)?;
    let empty_means_none = node.opset() >= since && node.flag("noop_with_empty_axes", false)?;
    let mut axes = axes(&node.ints_or_input("axes", 1, since)?.unwrap_or_default(), node.rank(x))?;
    if axes.is_empty() && !empty_means_none {
        axes.extend(0..node.rank(x));
    }
    axes.sort_unstable();
    Ok((x, Reduce { op: ReduceOp::Sum, axes, keep_dims }))
}

fn plain(node: &mut Import<'_>, op: ReduceOp, since: i64) -> Values {
    let (x, sum) = read(node, since)?;
    Ok(vec![if sum.axes.is_empty() { x } else { node.add(Reduce { op, ..sum }, &[x])? }])
}

/// Integers stay exact unless the sum goes into a function of floats.
fn around_sum(node: &mut Import<'_>, before: Expr, after: Option<Expr>) -> Values {
    let (x, sum) = read(node, 18)?;
    let needs_floats = node.dtype(x).is_real() || after.is_some();
    let build = |node: &mut Import<'_>, x| {
        let terms = node.map(before, &[x])?;
        let total = node.add(sum, &[terms])?;
        node.map(after.unwrap_or(arg(0)), &[total])
    };
    Ok(vec![if needs_floats { node.in_f32(x, build) } else { build(node, x) }?])
}

fn length(node: &mut Import<'_>) -> Values {
    /// Below this, f32's estimate is so near that the error of its square fits 64 bits.
    const LIMIT: f64 = (1_u64 << 40) as f64;
    let x = node.input(0)?;
    if node.dtype(x).is_real() {
        return around_sum(node, arg(0).pow(2), Some(root(arg(0))));
    }
    let (x, sum) = read(node, 18)?;
    let estimate = node.widened(x, |node, x| {
        let squares = node.map(arg(0).pow(2), &[x])?;
        let total = node.add(sum.clone(), &[squares])?;
        let rounded = arg(0).sqrt().cast(DType::I64);
        node.map(
            rounded.require(arg(0).less(LIMIT * LIMIT), "a length of integers is 2^40 or more"),
            &[total],
        )
    })?;
    // The sum may wrap, but its distance from a square that is near does not.
    let squares = node.map(arg(0).cast(DType::I64).pow(2), &[x])?;
    let total = node.add(sum, &[squares])?;
    let excess = |root: &Expr| arg(0) - root.clone().pow(2);
    let newton = |root: Expr| root.clone() + excess(&root) / (root * 2).max(1);
    let near = newton(newton(arg(1)));
    let exact = near.clone() - excess(&near).less(0).cast(DType::I64);
    Ok(vec![node.map(exact.cast(node.dtype(x)), &[total, estimate])?])
}

/// A square root whose gradient at 0 is 0, as befits the length of a vector.
pub(super) fn root(x: Expr) -> Expr {
    let is_zero = x.clone().equal(0);
    is_zero.clone().select(0, is_zero.select(1, x).sqrt())
}

/// The maximum with its axes kept, or 0 where that is infinite. It is for scaling, so it passes no gradient.
pub(super) fn detached_maximum(node: &mut Import<'_>, x: ValueId, axes: &[usize]) -> crate::Result<ValueId> {
    let detached = node.add(Detach, &[x])?;
    let maximum = node.reduced(detached, ReduceOp::Max, axes)?;
    node.map(arg(0).abs().equal(f64::INFINITY).select(0, arg(0)), &[maximum])
}

fn log_sum_exp(node: &mut Import<'_>) -> Values {
    let (x, sum) = read(node, 18)?;
    if node.dtype(x).is_integer() {
        return log_sum_exp_of_integers(node, x, sum);
    }
    let result = node.in_f32(x, |node, x| {
        let maximum = detached_maximum(node, x, &sum.axes)?;
        let powers = node.map((arg(0) - arg(1)).exp(), &[x, maximum])?;
        let total = node.add(sum, &[powers])?;
        let maximum = node.reshaped(maximum, &node.shape(total))?;
        node.map(arg(0).log() + arg(1), &[total, maximum])
    });
    Ok(vec![result?])
}

/// The maximum stays an integer, since f32 would lose its last digits.
fn log_sum_exp_of_integers(node: &mut Import<'_>, x: ValueId, sum: Reduce) -> Values {
    let maximum = node.reduced(x, ReduceOp::Max, &sum.axes)?;
    let gaps = node.map(arg(1).cast(DType::U64) - arg(0).cast(DType::U64), &[x, maximum])?;
    let result = node.widened(gaps, |node, gaps| {
        let powers = node.map((-arg(0)).exp(), &[gaps])?;
        let total = node.add(sum, &[powers])?;
        let maximum = node.reshaped(maximum, &node.shape(total))?;
        let floor = arg(1) + arg(0).log().cast_like(arg(1));
        let towards_zero = floor.clone().less(0) & arg(0).greater(1);
        node.map(floor + towards_zero.cast_like(arg(1)), &[total, maximum])
    });
    Ok(vec![result?])
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Reduce {
    pub op: ReduceOp,
    /// In rising order.
    pub axes: Vec<usize>,
    pub keep_dims: bool,
}

impl Reduce {
    fn shape(&self, input: &[usize]) -> Vec<usize> {
        let size = |(axis, &size): (usize, &usize)| {
            if self.axes.contains(&axis) { self.keep_dims.then_some(1) } else { Some(size) }
        };
        input.iter().enumerate().filter_map(size).collect()
    }
}

/// How a product changes with its factor `x`, given how many factors are `zeros` and the product of the `others`.
pub(super) fn product_slope(x: Expr, zeros: Expr, others: Expr) -> Expr {
    let is_zero = x.clone().equal(0);
    let is_live = zeros.equal(is_zero.clone().cast(DType::F32));
    is_live.select(others / is_zero.select(1, x), 0)
}

impl Op for Reduce {
    fn kind(&self) -> &'static str {
        match self.op {
            ReduceOp::Mean => "ReduceMean",
            ReduceOp::Product => "ReduceProd",
            ReduceOp::Max => "ReduceMax",
            ReduceOp::Min => "ReduceMin",
            _ => "ReduceSum",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(inputs[0].dtype, &self.shape(&inputs[0].shape))])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| {
            let x = g.input(0);
            let Type { dtype, shape } = g.ty(g.input(0));
            let kept = Self { keep_dims: true, ..self.clone() }.shape(&shape);
            let gradient = g.reshaped(gradient, &kept)?;
            let count = |g: &mut Backward<'_>, condition: Expr, args: &[ValueId]| {
                let ones = g.map(condition.cast(DType::F32), args)?;
                g.reduced(ones, ReduceOp::Sum, &self.axes)
            };
            let wide = |x: Expr| x.cast(if dtype == DType::F64 { dtype } else { DType::F32 });
            let share = match self.op {
                ReduceOp::Mean => {
                    let terms: usize = self.axes.iter().map(|&axis| shape[axis]).product();
                    g.map((wide(arg(0)) / terms as f64).cast(dtype), &[gradient])?
                }
                ReduceOp::Product => {
                    let zeros = count(g, arg(0).equal(0), &[x])?;
                    let factors = g.map(arg(0).equal(0).select(1, arg(0)), &[x])?;
                    let others = g.reduced(factors, ReduceOp::Product, &self.axes)?;
                    g.map(product_slope(arg(0), arg(1), arg(2)) * arg(3), &[x, zeros, others, gradient])?
                }
                // Equal winners share the gradient.
                ReduceOp::Max | ReduceOp::Min => {
                    let best = g.reshaped(g.output(0), &kept)?;
                    let winners = count(g, arg(0).equal(arg(1)), &[x, best])?;
                    g.map(
                        arg(0).equal(arg(1)).select((wide(arg(2)) / wide(arg(3))).cast(dtype), 0),
                        &[x, best, gradient, winners],
                    )?
                }
                _ => gradient,
            };
            g.expanded(share, &shape)
        })
    }

    fn axes(&self, inputs: &[&Type], _: &[&Type]) -> Axes {
        let adds_up = self.linearity(inputs) == Linearity::InAll;
        let link = |axes: Axes, axis: usize| {
            let dropped = if self.keep_dims { 0 } else { self.axes.partition_point(|&own| own < axis) };
            match self.axes.contains(&axis) {
                false => axes.link([Some(axis)], [Some(axis - dropped)]),
                true if adds_up => axes.link([Some(axis)], [None]),
                true => axes,
            }
        };
        (0..inputs[0].shape.len()).fold(Axes::default(), link).averaged(self.op == ReduceOp::Mean)
    }

    fn linearity(&self, inputs: &[&Type]) -> Linearity {
        let adds = self.op == ReduceOp::Sum || (self.op == ReduceOp::Mean && inputs[0].dtype.is_real());
        if adds { Linearity::InAll } else { Linearity::None }
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![
            popops::reduce(cx, &inputs[0], &self.axes, self.op)?.reshape(&self.shape(inputs[0].shape()))?,
        ])
    }

    fn is_identity(&self, inputs: &[&Type]) -> bool {
        self.shape(&inputs[0].shape) == inputs[0].shape
    }
}

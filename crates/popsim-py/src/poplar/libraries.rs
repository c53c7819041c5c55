//! The op libraries. Each call adds to a graph, and appends to a program.

use poplar_sim::{Error, Result};
use poplin::{ConvParams, ConvPass, Window};
use popnn::{Norm, Pool, PoolKind};
use popops::{ReduceOp, ScatterOp, SortOrder};
use popsim_options::DeviceOptions;
use popsparse::{Pattern, Product};
use pyo3::prelude::*;

use super::{Expr, Graph, Program, Tensor, building};
use crate::arrays::dtype_named;
use crate::worker::{keywords, locked, raise};

#[pyclass(frozen)]
pub(crate) struct Cx {
    graph: poplar_sim::Graph,
    program: Py<Program>,
}

/// A size, a stride, a dilation and the padding on each side.
type Sliding = (usize, usize, usize, i64);

fn windows(slidings: &[Sliding]) -> Vec<Window> {
    let window = |&(size, stride, dilation, padding): &Sliding| {
        Window::new(size).stride(stride).dilation(dilation).padding(padding, padding)
    };
    slidings.iter().map(window).collect()
}

fn reduce_op(name: &str) -> Result<ReduceOp> {
    match name {
        "sum" => Ok(ReduceOp::Sum),
        "mean" => Ok(ReduceOp::Mean),
        "product" => Ok(ReduceOp::Product),
        "max" => Ok(ReduceOp::Max),
        "min" => Ok(ReduceOp::Min),
        other => Err(Error::invalid(
            "`op`",
            format!("is `{other}`, but must be one of sum, mean, product, max, min"),
        )),
    }
}

impl Cx {
    /// An operation that fails leaves the program as it was.
    fn add<T: Send>(
        &self,
        py: Python<'_>,
        op: impl FnOnce(&mut poplar_sim::Cx<'_>) -> Result<T> + Send,
    ) -> PyResult<T> {
        let mut steps = poplar_sim::Program::new();
        let result = building(py, || op(&mut poplar_sim::Cx::new(&self.graph, &mut steps)))?;
        locked(&self.program.get().0).push(steps);
        Ok(result)
    }

    fn tensor(
        &self,
        py: Python<'_>,
        op: impl FnOnce(&mut poplar_sim::Cx<'_>) -> Result<poplar_sim::Tensor> + Send,
    ) -> PyResult<Tensor> {
        self.add(py, op).map(Tensor)
    }
}

#[pymethods]
impl Cx {
    #[new]
    fn new(graph: &Graph, program: Py<Program>) -> Self {
        Self { graph: graph.0.clone(), program }
    }

    fn push(&self, py: Python<'_>, program: &Program) -> PyResult<()> {
        self.add(py, |cx| {
            cx.push(program.now());
            Ok(())
        })
    }

    fn map(&self, py: Python<'_>, expr: &Expr, args: Vec<Tensor>) -> PyResult<Tensor> {
        self.tensor(py, |cx| popops::map(cx, &expr.0, &Vec::from_iter(args.iter().map(|arg| &arg.0))))
    }

    fn map_in_place(&self, py: Python<'_>, expr: &Expr, args: Vec<Tensor>) -> PyResult<()> {
        self.add(py, |cx| popops::map_in_place(cx, &expr.0, &Vec::from_iter(args.iter().map(|arg| &arg.0))))
    }

    fn zeros(&self, py: Python<'_>, dtype: &str, shape: Vec<usize>, name: &str) -> PyResult<Tensor> {
        self.tensor(py, |cx| popops::zeros(cx, dtype_named(dtype)?, &shape, name))
    }

    fn iota(&self, py: Python<'_>, dtype: &str, len: usize) -> PyResult<Tensor> {
        self.tensor(py, |cx| popops::iota(cx, dtype_named(dtype)?, len))
    }

    fn reduce(&self, py: Python<'_>, x: &Tensor, axes: Vec<usize>, op: &str) -> PyResult<Tensor> {
        self.tensor(py, |cx| popops::reduce(cx, &x.0, &axes, reduce_op(op)?))
    }

    fn cumulative(&self, py: Python<'_>, x: &Tensor, axis: usize, op: &str) -> PyResult<Tensor> {
        self.tensor(py, |cx| popops::cumulative(cx, &x.0, axis, reduce_op(op)?))
    }

    fn arg_max(&self, py: Python<'_>, x: &Tensor, axis: usize) -> PyResult<Tensor> {
        self.tensor(py, |cx| popops::arg_max(cx, &x.0, axis))
    }

    fn top_k(
        &self,
        py: Python<'_>,
        x: &Tensor,
        axis: usize,
        k: usize,
        largest: bool,
    ) -> PyResult<(Tensor, Tensor)> {
        let order = if largest { SortOrder::Descending } else { SortOrder::Ascending };
        let sorted = self.add(py, |cx| popops::top_k(cx, &x.0, axis, k, order))?;
        Ok((Tensor(sorted.values), Tensor(sorted.indices)))
    }

    fn gather(&self, py: Python<'_>, table: &Tensor, indices: &Tensor, axis: usize) -> PyResult<Tensor> {
        self.tensor(py, |cx| popops::gather(cx, &table.0, &indices.0, axis))
    }

    fn scatter(
        &self,
        py: Python<'_>,
        operands: [Tensor; 3],
        axis: usize,
        op: Option<&str>,
    ) -> PyResult<Tensor> {
        let [table, indices, slices] = operands;
        self.tensor(py, |cx| {
            let op = op.map(reduce_op).transpose()?.map_or(ScatterOp::Replace, ScatterOp::Reduce);
            popops::scatter(cx, &table.0, &indices.0, axis, &slices.0, op)
        })
    }

    fn matmul(&self, py: Python<'_>, lhs: &Tensor, rhs: &Tensor, options: &str) -> PyResult<Tensor> {
        let options: DeviceOptions = keywords(options)?.parse().map_err(raise)?;
        self.tensor(py, |cx| poplin::matmul_with(cx, &lhs.0, &rhs.0, options.matmul()))
    }

    fn convolution(
        &self,
        py: Python<'_>,
        x: &Tensor,
        weights: &Tensor,
        slidings: Vec<Sliding>,
        groups: usize,
    ) -> PyResult<Tensor> {
        let channels = weights.0.shape().first().copied().unwrap_or(0);
        let params = ConvParams::new(x.0.dtype(), x.0.shape(), channels, &windows(&slidings)).groups(groups);
        self.tensor(py, |cx| poplin::convolution(cx, &params, ConvPass::Forward, &x.0, &weights.0))
    }

    fn softmax(&self, py: Python<'_>, x: &Tensor, axis: usize, log: bool) -> PyResult<Tensor> {
        let softmax = if log { popnn::log_softmax } else { popnn::softmax };
        self.tensor(py, |cx| softmax(cx, &x.0, axis))
    }

    fn layer_norm(
        &self,
        py: Python<'_>,
        x: &Tensor,
        affine: [Option<Tensor>; 2],
        axis: usize,
        epsilon: f32,
    ) -> PyResult<Tensor> {
        let [scale, bias] = affine.each_ref().map(|operand| operand.as_ref().map(|operand| &operand.0));
        self.tensor(py, |cx| Ok(Norm::layer(axis).epsilon(epsilon).apply(cx, &x.0, scale, bias)?.0))
    }

    fn pool(&self, py: Python<'_>, x: &Tensor, slidings: Vec<Sliding>, is_max: bool) -> PyResult<Tensor> {
        let kind = if is_max { PoolKind::Max } else { PoolKind::Average };
        self.tensor(py, |cx| Pool::new(kind, &windows(&slidings)).apply(cx, &x.0))
    }

    /// The pattern is the matrix's shape, that of a block, and the row and column of each block.
    fn sparse_matmul(
        &self,
        py: Python<'_>,
        pattern: ([usize; 2], [usize; 2], Vec<[usize; 2]>),
        blocks: &Tensor,
        dense: &Tensor,
    ) -> PyResult<Tensor> {
        let (shape, block, positions) = pattern;
        self.tensor(py, |cx| {
            let pattern = Pattern::new(shape, block, positions)?;
            popsparse::matmul(
                cx,
                &pattern,
                Product::SparseDense,
                &blocks.0.reshape(&pattern.tensor_shape())?,
                &dense.0,
            )
        })
    }
}

//! Products and the softmax on the blocks of a pattern. No ONNX operator imports as these: `passes/sparsify` makes them.
//!
//! Dense operands are matrices. A sparse one is `[blocks, block area]`.

use std::fmt;

use poplar_sim::Graph;
use poplin::MatMulOptions;
use popsparse::{
    DynamicPlan, Pattern, Product, SampledParams, SampledPlan, SoftmaxOptions, StaticParams, StaticPlan,
};

use super::prelude::*;

/// How the IR prints a pattern.
fn describe(pattern: &Pattern) -> String {
    format!("{} blocks of {:?} in {:?}", pattern.positions().len(), pattern.block(), pattern.shape())
}

/// Takes the dense operand, and then the sparse one.
#[derive(Clone)]
pub(crate) struct SparseMatMul {
    pub pattern: Pattern,
    pub product: Product,
}

impl SparseMatMul {
    fn batch(&self, dense: &Type) -> usize {
        dense.shape[usize::from(!self.product.is_batch_first())]
    }

    pub(crate) fn plan(
        &self,
        graph: &Graph,
        dtype: DType,
        batch: usize,
        options: MatMulOptions,
    ) -> Result<StaticPlan> {
        let (partials, proportion) = options.settings();
        let params = StaticParams::new(dtype, &self.pattern, self.product, batch);
        StaticPlan::new(graph, params.partials(partials).memory_proportion(proportion))
    }

    fn plan_at(&self, graph: &Graph, site: &Site<'_>) -> Result<StaticPlan> {
        self.plan(graph, site.inputs[0].dtype, self.batch(site.inputs[0]), site.matmul)
    }

    /// The operations that give the gradients of the dense operand and of the sparse one.
    pub(crate) fn gradients(&self) -> (Self, SampledMatMul) {
        let is_batch_first = self.product.is_batch_first();
        let product = Product::new(1 - self.product.output_axis(), is_batch_first);
        (Self { product, ..self.clone() }, SampledMatMul { pattern: self.pattern.clone(), is_batch_first })
    }
}

impl fmt::Debug for SparseMatMul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SparseMatMul {{ {:?}, {} }}", self.product, describe(&self.pattern))
    }
}

impl Op for SparseMatMul {
    fn kind(&self) -> &'static str {
        "SparseMatMul"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let outputs = self.pattern.shape()[self.product.output_axis()];
        let batch = self.batch(inputs[0]);
        let shape = if self.product.is_batch_first() { [batch, outputs] } else { [outputs, batch] };
        Ok(vec![Type::new(inputs[0].dtype, &shape)])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        let (of_dense, of_sparse) = self.gradients();
        g.each_input(|g, position, gradient| match (position, self.product.output_axis()) {
            (0, _) => g.add(of_dense.clone(), &[gradient, g.input(1)]),
            (_, 0) => g.add(of_sparse.clone(), &[gradient, g.input(0)]),
            _ => g.add(of_sparse.clone(), &[g.input(0), gradient]),
        })
    }

    fn multiply_adds(&self, inputs: &[&Type], _: &Type) -> f64 {
        inputs[1].len() as f64 * self.batch(inputs[0]) as f64
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![self.plan_at(cx, site)?.build(cx, &inputs[1], &inputs[0])?])
    }

    fn layout_priority(&self, _: usize) -> u8 {
        1
    }

    fn create_input(&self, graph: &Graph, site: &Site<'_>, position: usize, name: &str) -> Result<Tensor> {
        let plan = self.plan_at(graph, site)?;
        if position == 0 { plan.create_dense(graph, name) } else { plan.create_sparse(graph, name) }
    }
}

/// The blocks of the sum over a batch of the products of two matrices' features. The first has the pattern's rows.
#[derive(Clone)]
pub(crate) struct SampledMatMul {
    pub pattern: Pattern,
    pub is_batch_first: bool,
}

impl SampledMatMul {
    fn batch(&self, dense: &Type) -> usize {
        dense.shape[usize::from(!self.is_batch_first)]
    }

    pub(crate) fn plan(
        &self,
        graph: &Graph,
        dtype: DType,
        batch: usize,
        options: MatMulOptions,
    ) -> Result<SampledPlan> {
        let (partials, proportion) = options.settings();
        let params = SampledParams::new(dtype, &self.pattern, batch)
            .transposed(self.is_batch_first, !self.is_batch_first);
        SampledPlan::new(graph, params.partials(partials).memory_proportion(proportion))
    }

    fn plan_at(&self, graph: &Graph, site: &Site<'_>) -> Result<SampledPlan> {
        self.plan(graph, site.inputs[0].dtype, self.batch(site.inputs[0]), site.matmul)
    }

    /// The operation that gives the gradient of the operand at `position`.
    pub(crate) fn gradient_of(&self, position: usize) -> SparseMatMul {
        SparseMatMul { pattern: self.pattern.clone(), product: Product::new(position, self.is_batch_first) }
    }
}

impl fmt::Debug for SampledMatMul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SampledMatMul {{ is_batch_first: {}, {} }}", self.is_batch_first, describe(&self.pattern))
    }
}

impl Op for SampledMatMul {
    fn kind(&self) -> &'static str {
        "SampledMatMul"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(inputs[0].dtype, &self.pattern.tensor_shape())])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, position, gradient| {
            g.add(self.gradient_of(position), &[g.input(1 - position), gradient])
        })
    }

    fn multiply_adds(&self, inputs: &[&Type], result: &Type) -> f64 {
        result.len() as f64 * self.batch(inputs[0]) as f64
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![self.plan_at(cx, site)?.build(cx, &inputs[0], &inputs[1])?])
    }

    fn layout_priority(&self, _: usize) -> u8 {
        1
    }

    fn create_input(&self, graph: &Graph, site: &Site<'_>, position: usize, name: &str) -> Result<Tensor> {
        self.plan_at(graph, site)?.create_operand(graph, position, name)
    }
}

/// The softmax over each row's blocks. Given its result and the gradient of that, it gives the gradient of its input.
#[derive(Clone)]
pub(crate) struct SparseSoftmax {
    pub pattern: Pattern,
    pub is_gradient: bool,
}

impl fmt::Debug for SparseSoftmax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {{ {} }}", self.kind(), describe(&self.pattern))
    }
}

impl Op for SparseSoftmax {
    fn kind(&self) -> &'static str {
        if self.is_gradient { "SparseSoftmaxGrad" } else { "SparseSoftmax" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| {
            g.add(Self { is_gradient: true, ..self.clone() }, &[g.output(0), gradient])
        })
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![match inputs {
            [result, gradient] => popsparse::softmax_gradient(cx, &self.pattern, result, gradient)?,
            _ => popsparse::softmax(cx, &self.pattern, &inputs[0], SoftmaxOptions::default())?,
        }])
    }
}

/// One pass of a layer whose pattern can change. It takes a dense operand and the three parts of the weights. For the
/// weights' gradient the first is the output's gradient, and the layer's input comes last.
#[derive(Clone)]
pub(crate) struct DynamicMatMul {
    pub plan: Arc<DynamicPlan>,
    pub pass: DynamicPass,
    /// The layer's outputs and inputs.
    pub features: [usize; 2],
    /// The plan's own operands have their features first, so these are transposed.
    pub is_batch_first: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DynamicPass {
    Forward,
    InputGradient,
    WeightGradient,
}

impl DynamicMatMul {
    /// Between the node's order and the plan's, either way, for one group.
    fn turned(&self, cx: &mut Cx<'_>, tensor: &Tensor) -> Result<Tensor> {
        if self.is_batch_first { popops::transpose(cx, tensor) } else { Ok(tensor.clone()) }
    }
}

impl fmt::Debug for DynamicMatMul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DynamicMatMul {{ {:?} }}", self.pass)
    }
}

impl Op for DynamicMatMul {
    fn kind(&self) -> &'static str {
        "DynamicMatMul"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let mut result = inputs[0].clone();
        result.shape[usize::from(self.is_batch_first)] = match self.pass {
            DynamicPass::Forward => self.features[0],
            DynamicPass::InputGradient => self.features[1],
            DynamicPass::WeightGradient => return Ok(vec![inputs[1].clone()]),
        };
        Ok(vec![result])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, position, gradient| {
            let pass = if position == 0 { DynamicPass::InputGradient } else { DynamicPass::WeightGradient };
            let inputs = [gradient, g.input(1), g.input(2), g.input(3), g.input(0)];
            g.add(Self { pass, ..self.clone() }, &inputs[..4 + position])
        })
    }

    fn multiply_adds(&self, inputs: &[&Type], _: &Type) -> f64 {
        inputs[1].len() as f64 * inputs[0].shape[usize::from(!self.is_batch_first)] as f64
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let weights = self.plan.weights_of([1, 2, 3].map(|position| inputs[position].clone()));
        let mut operand =
            |matrix: &Tensor| self.turned(cx, &matrix.reshape(&[&[1], matrix.shape()].concat())?);
        let dense = operand(&inputs[0])?;
        let result = match self.pass {
            DynamicPass::Forward => self.plan.forward(cx, &weights, &dense)?,
            DynamicPass::InputGradient => self.plan.input_gradient(cx, &weights, &dense)?,
            DynamicPass::WeightGradient => {
                let input = operand(&inputs[4])?;
                return Ok(vec![self.plan.weight_gradient(cx, &weights, &dense, &input)?]);
            }
        };
        Ok(vec![self.turned(cx, &result)?.index(0)?])
    }

    fn layout_priority(&self, _: usize) -> u8 {
        u8::from(self.pass == DynamicPass::Forward)
    }

    fn create_input(&self, graph: &Graph, site: &Site<'_>, position: usize, name: &str) -> Result<Tensor> {
        match position {
            0 if self.is_batch_first => {
                graph.add_linear_variable(site.inputs[0].dtype, &site.inputs[0].shape, name)
            }
            0 => self.plan.create_input(graph, name)?.index(0),
            _ => self.plan.create_part(graph, position - 1, name),
        }
    }
}

//! What every operation says about itself.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use poplar_sim::{Cx, Error, Graph, RemoteBuffer, Result, Tensor};
use poplin::MatMulOptions;
use popops::Expr;

use super::{Axes, Backward, Division, Gradients, IoTiles, Ir, Linearity, Request, Type};

/// What an operation may know about its node while it is lowered.
pub(crate) struct Site<'a> {
    pub inputs: Vec<&'a Type>,
    /// For each input, whether this node lays it out.
    pub created: Vec<bool>,
    /// If nodes of its kind see one source in the same way as their second input: the one that lays it out, and the
    /// first other. This node is one of the two, or has the sizes of the second.
    pub sharing: Option<Box<[Site<'a>; 2]>>,
    pub matmul: MatMulOptions,
    /// A graph for each IPU.
    pub ipus: &'a [Graph],
    /// That of the node's own IPU, outside any scope.
    pub home: &'a Graph,
    /// The I/O tiles of that IPU, if it has any.
    pub io: Option<&'a IoTiles>,
    /// Where the first input is, if it lives in Streaming Memory.
    pub remote: Option<RemoteBuffer>,
}

/// An operation. Its `Debug` form is how the IR prints it.
pub(crate) trait Op: Any + Debug + Send + Sync {
    /// The name by which patterns and users know it.
    fn kind(&self) -> &'static str;

    /// The types of the outputs.
    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>>;

    /// Adds the gradients of the inputs. Left out, differentiating through it is an error that names the node.
    fn gradient(&self, _: &mut Backward<'_>) -> crate::Result<Gradients> {
        Err(no_gradient())
    }

    /// Whether gradients flow back through it at all.
    fn passes_gradient(&self) -> bool {
        true
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>>;

    /// Whether it only selects or reorders elements, and so adds no program.
    fn is_view(&self, _inputs: &[&Type]) -> bool {
        false
    }

    /// Whether its output is simply its first input.
    fn is_identity(&self, _inputs: &[&Type]) -> bool {
        false
    }

    /// Which axes of its operands are the same axis. One that is not listed must be seen whole, so an operation that
    /// says nothing is safe. An element-wise one need not say.
    fn axes(&self, inputs: &[&Type], outputs: &[&Type]) -> Axes {
        self.expr(inputs.len()).map_or_else(Axes::default, |_| Axes::broadcast(inputs, outputs[0], 0))
    }

    /// How it is computed in parts, given how one operand is split. Only a view has to say more than its axes do.
    fn divide(&self, request: &Request<'_>) -> Option<Division> {
        self.axes(&request.inputs, &request.outputs).divide(request)
    }

    /// The operation for operands of other sizes, if it names a size itself.
    fn resized(&self, _inputs: &[Type], _outputs: &[Type]) -> Option<Arc<dyn Op>> {
        None
    }

    /// In which inputs it may be applied to each term of a sum instead of to the sum.
    fn linearity(&self, inputs: &[&Type]) -> Linearity {
        if self.is_view(inputs) { Linearity::InAll } else { Linearity::None }
    }

    /// Whether it reads the elements of an input, and not only its layout.
    fn reads(&self, _position: usize) -> bool {
        true
    }

    /// Whether it runs as soon as its inputs are there, so that they need not be kept.
    fn is_eager(&self) -> bool {
        false
    }

    /// Whether its output is its first input, changed where it lies.
    fn assigns(&self) -> bool {
        false
    }

    /// Whether it only takes its input to another IPU.
    fn is_transfer(&self) -> bool {
        false
    }

    /// Whether it may be computed while compiling, once its inputs are constants.
    fn is_foldable(&self) -> bool {
        self.bodies().is_empty()
    }

    /// Whether its result only stands in for one that is known when running. What follows from it is never made a constant.
    fn is_provisional(&self) -> bool {
        false
    }

    /// Those of a loop or branch.
    fn bodies(&self) -> &[Ir] {
        &[]
    }

    /// The same loop or branch with other bodies.
    fn with_bodies(&self, _bodies: Vec<Ir>) -> Option<Arc<dyn Op>> {
        None
    }

    /// How often a body runs, if that is known.
    fn runs(&self) -> Option<usize> {
        Some(1)
    }

    /// The axis of its first input in which it looks up positions, if it does.
    fn looks_up_along(&self) -> Option<usize> {
        None
    }

    /// About how many multiply-adds it has, if it is a product.
    fn multiply_adds(&self, _inputs: &[&Type], _result: &Type) -> f64 {
        0.0
    }

    /// The expression, if it is element-wise and so can be fused with its neighbours.
    fn expr(&self, _inputs: usize) -> Option<Expr> {
        None
    }

    /// The operation to use instead when f32 runs as f16, if it names that type itself.
    fn halved(&self) -> Option<Arc<dyn Op>> {
        None
    }

    /// How much the layout of an input matters. Above 0, [`create_input`](Self::create_input) must be given,
    /// and the inputs before it must matter too.
    fn layout_priority(&self, _position: usize) -> u8 {
        0
    }

    fn create_input(
        &self,
        _graph: &Graph,
        _site: &Site<'_>,
        _position: usize,
        _name: &str,
    ) -> Result<Tensor> {
        Err(Error::invalid(self.kind(), "lays out no input"))
    }

    /// Whether it is a view that has every element of its one input once. Then [`unwind`](Self::unwind) must be given.
    fn can_unwind(&self) -> bool {
        false
    }

    /// The input for which this view would be `output`.
    fn unwind(&self, _input: &Type, _output: &Tensor) -> Result<Tensor> {
        Err(Error::invalid(self.kind(), "cannot be unwound"))
    }
}

pub(crate) fn no_gradient() -> crate::Error {
    crate::Error::invalid("gradient", "is not implemented for this operation")
}

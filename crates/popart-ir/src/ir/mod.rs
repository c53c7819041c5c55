//! The intermediate representation: a graph of operations on values whose shapes are all known.

mod axes;
mod backward;
mod body;
mod dot;
mod io_tiles;
mod mask;
mod op;
mod order;
mod output;
mod packing;
mod print;
mod provenance;
mod query;
mod verify;

use std::any::Any;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

pub(crate) use axes::{Axes, Division, Linearity, Operand, Request, Split, Spread};
pub use backward::GRADIENT_PREFIX;
pub(crate) use backward::{Backward, Gradients};
pub(crate) use io_tiles::{IoTiles, Outside};
pub(crate) use mask::{Mask, Masks, as_one_matrix};
pub(crate) use op::{Op, Site, no_gradient};
pub use output::AnchorKind;
pub(crate) use output::{Output, Sink, Size};
pub(crate) use packing::{Form, Packing};
use poplar_sim::{DType, Data, SparseLayer};
pub use provenance::PatternEvent;
pub(crate) use provenance::{Phase, Provenance};
use rustc_hash::FxHashSet;

use crate::Result;
use crate::limits::checked_len;

/// The input from which random numbers are drawn. The session feeds it a seed for each batch, and the number
/// of the part of that batch.
pub(crate) const RANDOM_SEED: &str = "randomSeed___";
/// The input that tells a part of a batch which one it is.
pub(crate) const PART_NUMBER: &str = "partNumber___";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ValueId(u32);

impl ValueId {
    /// The name by which the host reaches a source on the device. The source's own need not be unique.
    pub(crate) fn handle(self) -> String {
        format!("{self:?}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(u32);

/// What is known of a tensor before it is computed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Type {
    /// The type of its elements.
    pub dtype: DType,
    /// The size of each dimension.
    pub shape: Vec<usize>,
}

impl Type {
    /// That of a tensor with these elements and this shape.
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec() }
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it is an array in a format that weights are quantized to.
    pub(crate) fn is_compact(&self) -> bool {
        self.len() > 1 && (self.dtype.is_narrow() || matches!(self.dtype, DType::I8 | DType::U8))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    /// Fed by the host in each run.
    Input,
    Constant(Data),
    /// Starts with these values, and is updated by the optimizer.
    Weight(Data),
    /// Starts at zero, and is kept on the device from one run to the next, as a key-value cache is.
    State,
    /// A sum over the whole batch, which is found before its parts are worked on.
    Total,
    Node(NodeId),
}

#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub name: String,
    pub ty: Type,
    pub origin: Origin,
    /// How a source is split over the IPUs of a tensor-parallel group. The origin has all of it, and `ty` is one share.
    pub shard: Option<Split>,
    /// How the host splits an input over the parts of a batch.
    pub part: Option<Split>,
    /// For an optimizer's state, the weight or gradient beside which it lies.
    pub laid_out_like: Option<ValueId>,
    /// For state of which each replica has only its slice, the shape that the slices make together.
    pub sliced_from: Option<Vec<usize>>,
    /// How a pruned source is stored. The origin has the dense matrix, which need not have its zeros yet.
    pub packing: Option<Packing>,
    /// Whether it is a source that lives in Streaming Memory.
    pub is_remote: bool,
    /// While importing, what it came to when a size was measured.
    pub sample: Option<Data>,
    /// One entry for each use.
    consumers: Vec<NodeId>,
    /// Its positions among the outputs.
    outputs: Vec<usize>,
}

impl Value {
    /// Whether the session makes its first values from its origin, for each copy of the program, when it loads the device.
    pub(crate) fn is_written_on_load(&self) -> bool {
        self.shard.is_some() || self.sliced_from.is_some() || self.packing.is_some()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub provenance: Provenance,
    pub op: Arc<dyn Op>,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
}

impl Node {
    pub(crate) fn inputs(&self) -> &[ValueId] {
        &self.inputs
    }

    pub(crate) fn outputs(&self) -> &[ValueId] {
        &self.outputs
    }

    pub(crate) fn downcast<T: Op>(&self) -> Option<&T> {
        (&*self.op as &dyn Any).downcast_ref()
    }

    pub(crate) fn place(&self) -> String {
        format!("node `{}` ({})", self.provenance.name, self.op.kind())
    }
}

/// A model as the compiler sees it, with every shape fixed. It prints as text, one operation a line.
#[derive(Clone, Debug, Default)]
pub struct Ir {
    values: Vec<Value>,
    /// A node that has been removed leaves a gap.
    nodes: Vec<Option<Node>>,
    outputs: Vec<Output>,
    /// The running statistics that training replaces.
    assigned: FxHashSet<ValueId>,
    /// The inputs whose values decided some shape. The IR holds only for these values.
    pub(crate) bound_inputs: Vec<(String, Data)>,
    pub(crate) events: Vec<PatternEvent>,
    /// Whether the file itself has float16 tensors, which must then behave as ONNX says.
    pub(crate) has_own_halves: bool,
    /// The inputs that have become f16, and are only added to the scores of a softmax.
    pub(crate) mask_inputs: FxHashSet<String>,
    /// The shape, for a whole batch, of labels that are not among the model's inputs.
    pub(crate) added_labels: Option<Vec<usize>>,
    /// Whether some constant has a second copy, in the layout of another of its users.
    pub(crate) has_spare_copies: bool,
    /// With sparse weights, what became of each layer.
    pub(crate) sparse_layers: Vec<SparseLayer>,
    /// Whether one that is dense would take less memory if it were sparse.
    pub(crate) has_spare_zeros: bool,
    pub(crate) last_forward_stage: usize,
    /// When generating, the state that the host sets before a prompt.
    pub(crate) counters: Option<ValueId>,
}

impl Index<ValueId> for Ir {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.0 as usize]
    }
}

impl IndexMut<ValueId> for Ir {
    fn index_mut(&mut self, id: ValueId) -> &mut Value {
        &mut self.values[id.0 as usize]
    }
}

impl Index<NodeId> for Ir {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        self.nodes[id.0 as usize].as_ref().expect("the node has not been removed")
    }
}

impl IndexMut<NodeId> for Ir {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        self.nodes[id.0 as usize].as_mut().expect("the node has not been removed")
    }
}

impl Ir {
    /// The names of the nodes whose operation is `kind`, such as `"MatMul"`, in the order in which they run.
    pub fn ops_of_type(&self, kind: &str) -> Vec<&str> {
        self.ops().filter(|&(_, found)| found == kind).map(|(name, _)| name).collect()
    }

    /// The name and the kind of operation of each node, in the order in which they run.
    pub fn ops(&self) -> impl Iterator<Item = (&str, &'static str)> {
        self.schedule().into_iter().map(|node| (&*self[node].provenance.name, self[node].op.kind()))
    }

    /// Where each pattern fired, and where it matched but declined.
    pub fn pattern_events(&self) -> &[PatternEvent] {
        &self.events
    }

    /// The id that the next value will have. Later values have greater ones.
    pub(crate) fn next_value(&self) -> ValueId {
        ValueId(self.values.len() as u32)
    }

    pub(crate) fn add_value(&mut self, name: &str, ty: Type, origin: Origin) -> ValueId {
        self.values.push(Value {
            name: name.into(),
            ty,
            origin,
            shard: None,
            part: None,
            laid_out_like: None,
            sliced_from: None,
            packing: None,
            is_remote: false,
            sample: None,
            consumers: Vec::new(),
            outputs: Vec::new(),
        });
        ValueId(self.values.len() as u32 - 1)
    }

    pub(crate) fn add_constant(&mut self, name: &str, values: Data) -> ValueId {
        self.add_value(name, Type::new(values.dtype(), values.shape()), Origin::Constant(values))
    }

    /// Another input or constant that has the same values.
    pub(crate) fn duplicate_source(&mut self, source: ValueId) -> ValueId {
        self.values.push(Value { consumers: Vec::new(), outputs: Vec::new(), ..self[source].clone() });
        ValueId(self.values.len() as u32 - 1)
    }

    /// Adds a node, and new values of the types that it infers.
    pub(crate) fn add_node(
        &mut self,
        provenance: &Provenance,
        op: Arc<dyn Op>,
        inputs: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let id = NodeId(self.nodes.len() as u32);
        let types = self.infer(&*op, inputs)?;
        let outputs: Vec<_> =
            types.into_iter().map(|ty| self.add_value(&provenance.name, ty, Origin::Node(id))).collect();
        self.nodes.push(None);
        self.put_node(
            id,
            Node { provenance: provenance.clone(), op, inputs: inputs.to_vec(), outputs: outputs.clone() },
        );
        Ok(outputs)
    }

    /// Gives a node another operation and inputs. It keeps its outputs, and gains any more that the operation has.
    pub(crate) fn replace_node(&mut self, id: NodeId, op: Arc<dyn Op>, inputs: &[ValueId]) -> Result<()> {
        let types = self.infer(&*op, inputs)?;
        let mut node = self.take_node(id);
        let old_inputs = std::mem::replace(&mut node.inputs, inputs.to_vec());
        for ty in types.into_iter().skip(node.outputs.len()) {
            node.outputs.push(self.add_value(&node.provenance.name, ty, Origin::Node(id)));
        }
        self.put_node(id, Node { op, ..node });
        self.remove_unused(old_inputs);
        Ok(())
    }

    /// Gives a node another operation and inputs, and its outputs the types that follow. What that leaves unused stays.
    pub(crate) fn retype_node(&mut self, id: NodeId, op: Arc<dyn Op>, inputs: &[ValueId]) -> Result<()> {
        let types = self.infer(&*op, inputs).map_err(|error| error.within(self[id].place()))?;
        for (output, ty) in self[id].outputs.clone().into_iter().zip(types) {
            self[output].ty = ty;
        }
        self[id].op = op;
        self.set_inputs(id, inputs)
    }

    /// Adds a node like `original`, whose outputs have the same names.
    pub(crate) fn add_copy(
        &mut self,
        original: &Node,
        op: Arc<dyn Op>,
        inputs: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let outputs = self.add_node(&original.provenance, op, inputs)?;
        for (&copy, &output) in outputs.iter().zip(&original.outputs) {
            self[copy].name = self[output].name.clone();
        }
        Ok(outputs)
    }

    /// Gives a node other inputs of the same types. What that leaves unused stays.
    pub(crate) fn set_inputs(&mut self, id: NodeId, inputs: &[ValueId]) -> Result<()> {
        if self[id].inputs != inputs {
            self.infer(&*self[id].op, inputs)?;
            let node = self.take_node(id);
            self.put_node(id, Node { inputs: inputs.to_vec(), ..node });
        }
        Ok(())
    }

    /// Makes everything that uses `old` use `new`, and removes what that leaves unused.
    pub(crate) fn replace_uses(&mut self, old: ValueId, new: ValueId) {
        for consumer in std::mem::take(&mut self[old].consumers) {
            self[consumer]
                .inputs
                .iter_mut()
                .filter(|input| **input == old)
                .take(1)
                .for_each(|input| *input = new);
            self[new].consumers.push(consumer);
        }
        for position in self[old].outputs.clone() {
            self.redirect_output(position, new);
        }
        self.remove_unused(vec![old]);
    }

    /// Removes the producers of `values` that nothing needs any more, and so on upstream.
    pub(crate) fn remove_unused(&mut self, mut values: Vec<ValueId>) {
        while let Some(value) = values.pop() {
            let producer = self.producer(value).filter(|&node| self.contains(node));
            if let Some(node) =
                producer.filter(|&node| !self[node].outputs.iter().any(|&output| self.is_used(output)))
            {
                values.extend(self.take_node(node).inputs);
            }
        }
    }

    /// Removes every node that no output depends on.
    pub(crate) fn prune(&mut self) {
        let needed: FxHashSet<_> = self.schedule().into_iter().collect();
        for node in self.node_ids().into_iter().rev().filter(|node| !needed.contains(node)) {
            self.take_node(node);
        }
    }

    pub(crate) fn infer(&self, op: &dyn Op, inputs: &[ValueId]) -> Result<Vec<Type>> {
        let types = op.infer(&inputs.iter().map(|&input| &self[input].ty).collect::<Vec<_>>())?;
        types.iter().try_for_each(|ty| checked_len(&ty.shape).map(drop))?;
        Ok(types)
    }

    fn put_node(&mut self, id: NodeId, node: Node) {
        node.inputs.iter().for_each(|&input| self[input].consumers.push(id));
        self.nodes[id.0 as usize] = Some(node);
    }

    fn take_node(&mut self, id: NodeId) -> Node {
        let node = self.nodes[id.0 as usize].take().expect("the node has not been removed");
        for &input in &node.inputs {
            // Rewrites go from the last node to the first, so the use is usually near the end.
            let consumers = &mut self[input].consumers;
            consumers
                .remove(consumers.iter().rposition(|&consumer| consumer == id).expect("every use is listed"));
        }
        node
    }
}

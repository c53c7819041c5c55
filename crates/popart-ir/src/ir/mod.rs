//! The intermediate representation: a graph of operations on values whose shapes are all known.

mod body;
mod dot;
mod emit;
mod output;
mod print;
mod provenance;
mod verify;

use std::any::Any;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

pub(crate) use emit::Emit;
pub(crate) use output::{Combine, Output, Sink};
use poplar_sim::{DType, Data};
pub(crate) use provenance::{Phase, Provenance};
use rustc_hash::FxHashSet;

use crate::limits::checked_len;
use crate::ops::{IpuCopy, Op};
use crate::session::Parts;
use crate::{Array, Model, PatternEvent, Result, SessionOptions};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ValueId(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(u32);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Type {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Type {
    pub(crate) fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec() }
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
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
    /// A sum over the whole batch, which is found before its parts are worked on.
    Total,
    Node(NodeId),
}

#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub name: String,
    pub ty: Type,
    pub origin: Origin,
    /// One entry for each use.
    consumers: Vec<NodeId>,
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
    pub(crate) outputs: Vec<Output>,
    /// The inputs whose values decided some shape. The IR holds only for these values.
    pub(crate) bound_inputs: Vec<(String, Data)>,
    pub(crate) events: Vec<PatternEvent>,
    pub(crate) uses_f64: bool,
    /// Whether the file itself has float16 tensors, which must then behave as ONNX says.
    pub(crate) has_own_halves: bool,
    /// The inputs that have become f16, and are only added to the scores of a softmax.
    pub(crate) mask_inputs: Vec<ValueId>,
    /// How a batch is cut. The IR is that of one part.
    pub(crate) parts: Parts,
    pub(crate) last_forward_stage: usize,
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
        self.values.push(Value { name: name.into(), ty, origin, consumers: Vec::new() });
        ValueId(self.values.len() as u32 - 1)
    }

    pub(crate) fn add_constant(&mut self, name: &str, values: Data) -> ValueId {
        self.add_value(name, Type::new(values.dtype(), values.shape()), Origin::Constant(values))
    }

    /// Adds a node, and new values of the types that it infers.
    pub(crate) fn add_node(
        &mut self,
        provenance: &Provenance,
        op: Arc<dyn Op>,
        inputs: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let (id, types) = (NodeId(self.nodes.len() as u32), self.infer(&*op, inputs)?);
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
        self.outputs.iter_mut().filter(|output| output.value == old).for_each(|output| output.value = new);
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
        for node in self.node_ids().into_iter().filter(|node| !needed.contains(node)) {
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

    pub(crate) fn contains(&self, id: NodeId) -> bool {
        self.nodes[id.0 as usize].is_some()
    }

    pub(crate) fn node_ids(&self) -> Vec<NodeId> {
        (0..self.nodes.len() as u32).map(NodeId).filter(|&id| self.contains(id)).collect()
    }

    pub(crate) fn value_ids(&self) -> impl Iterator<Item = ValueId> + use<> {
        (0..self.values.len() as u32).map(ValueId)
    }

    pub(crate) fn producer(&self, value: ValueId) -> Option<NodeId> {
        if let Origin::Node(node) = self[value].origin { Some(node) } else { None }
    }

    pub(crate) fn consumers(&self, value: ValueId) -> &[NodeId] {
        &self[value].consumers
    }

    pub(crate) fn constant(&self, value: ValueId) -> Option<&Data> {
        if let Origin::Constant(values) = &self[value].origin { Some(values) } else { None }
    }

    /// The value of a constant of one element, unless its gradient is wanted.
    pub(crate) fn number(&self, value: ValueId) -> Option<f64> {
        let values =
            self.constant(value).filter(|values| values.len() == 1 && !self.wants_gradient(value))?;
        Array::from(values.clone()).to_f64().first().copied()
    }

    pub(crate) fn input_types(&self, node: NodeId) -> Vec<&Type> {
        self[node].inputs.iter().map(|&input| &self[input].ty).collect()
    }

    /// The IPU that holds a value: its producer's, or for a source, that of the first node that works on it.
    pub(crate) fn home(&self, value: ValueId) -> usize {
        let first_user = || {
            self.consumers(value)
                .iter()
                .copied()
                .filter(|&node| self[node].downcast::<IpuCopy>().is_none())
                .min()
        };
        self.producer(value).or_else(first_user).map_or(0, |node| self[node].provenance.ipu)
    }

    /// The values that depend on the inputs.
    pub(crate) fn varying(&self) -> FxHashSet<ValueId> {
        let mut varying: FxHashSet<_> =
            self.value_ids().filter(|&value| matches!(self[value].origin, Origin::Input)).collect();
        for node in self.schedule().into_iter().map(|node| &self[node]) {
            if node.inputs.iter().any(|input| varying.contains(input)) {
                varying.extend(&node.outputs);
            }
        }
        varying
    }

    /// The shape, for a whole batch, of labels that are not among the model's inputs.
    pub(crate) fn added_labels(&self, model: &Model, options: &SessionOptions) -> Option<Vec<usize>> {
        let name =
            options.labels().filter(|labels| model.inputs().iter().all(|input| input.name != *labels))?;
        let mut shape = self
            .values
            .iter()
            .find(|value| matches!(value.origin, Origin::Input) && value.name == name)?
            .ty
            .shape
            .clone();
        shape.iter_mut().take(1).for_each(|rows| *rows *= self.parts.count);
        Some(shape)
    }

    fn is_sharded(&self) -> bool {
        self.nodes.iter().flatten().any(|node| node.provenance.ipu > 0)
    }

    pub(crate) fn wants_gradient(&self, value: ValueId) -> bool {
        self.outputs.iter().any(|output| output.value == value && output.wants_gradient)
    }

    /// Whether `value` is a running statistic that training replaces.
    pub(crate) fn is_assigned(&self, value: ValueId) -> bool {
        self.outputs.iter().any(|output| output.sink == Sink::Assign(value))
    }

    pub(crate) fn is_output(&self, value: ValueId) -> bool {
        self.outputs.iter().any(|output| output.value == value)
    }

    pub(crate) fn is_used(&self, value: ValueId) -> bool {
        !self[value].consumers.is_empty() || self.is_output(value)
    }

    /// The nodes that the outputs depend on, in the order in which they run.
    pub(crate) fn schedule(&self) -> Vec<NodeId> {
        self.schedule_for(self.outputs.iter().map(|output| output.value))
    }

    /// The nodes that `values` depend on, each after its producers, and otherwise in the order they were added.
    pub(crate) fn schedule_for(&self, values: impl IntoIterator<Item = ValueId>) -> Vec<NodeId> {
        let mut needed = self.depth_first(values.into_iter().filter_map(|value| self.producer(value)));
        needed.sort_unstable();
        self.depth_first(needed)
    }

    fn depth_first(&self, roots: impl IntoIterator<Item = NodeId>) -> Vec<NodeId> {
        let (mut order, mut seen) = (Vec::new(), FxHashSet::default());
        for root in roots {
            let mut path: Vec<_> = seen.insert(root).then_some((root, 0)).into_iter().collect();
            while let Some((node, next)) = path.pop() {
                let Some(&input) = self[node].inputs.get(next) else {
                    order.push(node);
                    continue;
                };
                path.push((node, next + 1));
                path.extend(
                    self.producer(input)
                        .filter(|&producer| seen.insert(producer))
                        .map(|producer| (producer, 0)),
                );
            }
        }
        order
    }
}

//! Keeps quantized weights small for as long as possible.
//!
//! Each user gets its own copy of the nodes that turn them into floats. Those are the newest nodes, so the schedule puts them
//! just before it. A lookup picks its rows first, and codes of under a byte are stored packed.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::Result;
use crate::ir::{Ir, Node, NodeId, Provenance, ValueId};
use crate::ops::{Emit, Expand, Gather, Reshape, Slice, Unpack};

/// No way of unpacking takes more nodes in a row. The rest of a longer chain is computed once, as any other.
const MAX_DEPTH: usize = 12;

pub(super) fn unpack_at_each_use(ir: &mut Ir) -> Result<()> {
    let schedule = ir.schedule();
    let unpacked = unpacked_values(ir, &schedule);
    if unpacked.is_empty() {
        return Ok(());
    }
    let mut packed = FxHashMap::default();
    for id in schedule {
        let node = ir[id].clone();
        if unpacked.contains(&node.outputs()[0])
            || !node.inputs().iter().any(|input| unpacked.contains(input))
        {
            continue;
        }
        let mut chain = Chain {
            ir,
            unpacked: &unpacked,
            packed: &mut packed,
            copies: FxHashMap::default(),
            user: &node.provenance,
        };
        if node.downcast() == Some(&Gather::rows(0)) && unpacked.contains(&node.inputs()[0]) {
            let indices = chain.copy(node.inputs()[1])?;
            let list = chain.reshaped(indices, &[chain.ty(indices).len()])?;
            let rows = chain.rows(node.inputs()[0], list)?;
            let shape = chain.shape(node.outputs()[0]);
            ir.replace_node(id, std::sync::Arc::new(Reshape { shape }), &[rows])?;
        } else {
            let inputs = node.inputs().iter().map(|&input| chain.copy(input)).collect::<Result<Vec<_>>>()?;
            ir.set_inputs(id, &inputs)?;
        }
    }
    ir.prune();
    Ok(())
}

/// The quantized constants, and what views and element-wise nodes make of them and of other constants.
fn unpacked_values(ir: &Ir, schedule: &[NodeId]) -> FxHashSet<ValueId> {
    // For each value that depends on constants alone: how many nodes deep it lies, and whether one of them is quantized.
    let mut fixed = FxHashMap::default();
    for value in ir.value_ids().filter(|&value| ir.constant(value).is_some() && !ir.wants_gradient(value)) {
        fixed.insert(value, (0, ir[value].ty.is_compact()));
    }
    for &id in schedule {
        let node = &ir[id];
        let is_cheap = is_by_element(node) || node.op.is_view(&ir.input_types(id));
        let inputs: Option<Vec<_>> = node.inputs().iter().map(|input| fixed.get(input).copied()).collect();
        let (Some(inputs), &[result], true) = (inputs, node.outputs(), is_cheap) else { continue };
        let depth = 1 + inputs.iter().map(|&(depth, _)| depth).max().unwrap_or(0);
        if depth <= MAX_DEPTH && !ir.is_output(result) {
            fixed.insert(result, (depth, inputs.iter().any(|&(_, is_quantized)| is_quantized)));
        }
    }
    fixed.into_iter().filter(|&(_, (_, is_quantized))| is_quantized).map(|(value, _)| value).collect()
}

fn is_by_element(node: &Node) -> bool {
    node.op.expr(node.inputs().len()).is_some() || node.downcast::<Unpack>().is_some()
}

/// The nodes that unpack weights for one user.
struct Chain<'a> {
    ir: &'a mut Ir,
    unpacked: &'a FxHashSet<ValueId>,
    /// The bytes of each constant whose codes share bytes. All users read the same.
    packed: &'a mut FxHashMap<ValueId, ValueId>,
    /// By value, and the rows that are picked from it.
    copies: FxHashMap<(ValueId, Option<ValueId>), ValueId>,
    user: &'a Provenance,
}

impl Emit for Chain<'_> {
    fn ir(&self) -> &Ir {
        self.ir
    }

    fn sink(&mut self) -> (&mut Ir, &Provenance) {
        (self.ir, self.user)
    }
}

impl Chain<'_> {
    /// `value`, made anew.
    fn copy(&mut self, value: ValueId) -> Result<ValueId> {
        self.once((value, None), |chain| match chain.ir.producer(value) {
            _ if !chain.unpacked.contains(&value) => Ok(value),
            None => chain.through_bytes(value, |_, bytes| Ok(bytes)),
            Some(producer) => {
                let node = chain.ir[producer].clone();
                let inputs =
                    node.inputs().iter().map(|&input| chain.copy(input)).collect::<Result<Vec<_>>>()?;
                chain.repeat(&node, &inputs)
            }
        })
    }

    /// The rows of `table` that the list of `indices` names, without making the others.
    fn rows(&mut self, table: ValueId, indices: ValueId) -> Result<ValueId> {
        self.once((table, Some(indices)), |chain| {
            let pick = |chain: &mut Self, whole| chain.add(Gather::rows(0), &[whole, indices]);
            let shape = chain.shape(table);
            let Some(node) = chain.ir.producer(table).map(|producer| chain.ir[producer].clone()) else {
                // The rows of a list share bytes, so it is unpacked first.
                return match shape.len() {
                    1 => chain.copy(table).and_then(|codes| pick(chain, codes)),
                    _ => chain.through_bytes(table, pick),
                };
            };
            let has_rows =
                |chain: &Self, input| chain.rank(input) == shape.len() && chain.shape(input)[0] == shape[0];
            let first =
                node.inputs().first().copied().filter(|&first| chain.shape(first).first() == shape.first());
            let picked_shape = [&chain.shape(indices), &shape[1..]].concat();
            match first {
                Some(first) if node.downcast::<Reshape>().is_some() => {
                    let rows = chain.rows(first, indices)?;
                    chain.reshaped(rows, &picked_shape)
                }
                Some(first) if node.downcast::<Expand>().is_some() && has_rows(chain, first) => {
                    let rows = chain.rows(first, indices)?;
                    chain.expanded(rows, &picked_shape)
                }
                Some(first) if has_rows(chain, first) && (is_by_element(&node) || keeps_rows(&node)) => {
                    let operand = |&input: &ValueId| {
                        if has_rows(chain, input) { chain.rows(input, indices) } else { chain.copy(input) }
                    };
                    let inputs = node.inputs().iter().map(operand).collect::<Result<Vec<_>>>()?;
                    chain.repeat(&node, &inputs)
                }
                _ => chain.copy(table).and_then(|whole| pick(chain, whole)),
            }
        })
    }

    fn once(
        &mut self,
        key: (ValueId, Option<ValueId>),
        make: impl FnOnce(&mut Self) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let value = self.copies.get(&key).copied().map_or_else(|| make(self), Ok)?;
        self.copies.insert(key, value);
        Ok(value)
    }

    /// A node like `original`, where its user is.
    fn repeat(&mut self, original: &Node, inputs: &[ValueId]) -> Result<ValueId> {
        let mut node = original.clone();
        (node.provenance.ipu, node.provenance.stage) = (self.user.ipu, self.user.stage);
        Ok(self.ir.add_copy(&node, node.op.clone(), inputs)?[0])
    }

    /// What `select` takes of the bytes of a constant, as elements.
    fn through_bytes(
        &mut self,
        constant: ValueId,
        select: impl FnOnce(&mut Self, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let Some(codes) = self.ir.constant(constant).filter(|codes| codes.dtype().bits() < 8).cloned() else {
            return select(self, constant);
        };
        if !self.packed.contains_key(&constant) {
            let name = self.ir[constant].name.clone();
            self.packed.insert(constant, self.ir.add_constant(&name, popops::pack(&codes)?));
        }
        let bytes = select(self, self.packed[&constant])?;
        let padded = self.add(Unpack(codes.dtype()), &[bytes])?;
        let last = codes.shape().len() - 1;
        self.sliced(padded, last, 0..codes.shape()[last])
    }
}

fn keeps_rows(node: &Node) -> bool {
    node.downcast::<Slice>().is_some_and(|slice| slice.cuts.iter().all(|cut| cut.axis > 0))
}

//! Finds the way from one product through a softmax to the next, and which of its scores a constant mask bars.

use poplar_sim::{DType, Data};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Obstacle, scale_of};
use crate::ir::{Ir, Mask, NodeId, Origin, ValueId};
use crate::lower::evaluate_at_any_cost;
use crate::ops::{Emit, Identity, MatMul, Reshape, Softmax, broadcasts_to};
use crate::{Array, Result};

/// A score counts as barred if it would be for all products up to this size. A mask of -10,000 is then enough.
const LARGEST_PRODUCT: f32 = 2000.0;
/// A softmax makes 0 of a score that is so far below the best of its row.
const NEGLIGIBLE: f32 = 110.0;
/// The elements of the largest mask that is computed while compiling.
const MAX_MASK: usize = 1 << 28;

/// Nodes that work element by element on one value, up to the one node that does something else with it.
pub(super) struct Stretch {
    pub start: ValueId,
    /// In an order in which they can run.
    pub nodes: Vec<NodeId>,
    pub end: NodeId,
}

impl Stretch {
    fn from(ir: &Ir, start: ValueId, order: &FxHashMap<NodeId, usize>) -> Option<Self> {
        const MAX_NODES: usize = 32;
        let mut pending = vec![start];
        let mut nodes = Vec::new();
        let mut ends = Vec::new();
        while let Some(value) = pending.pop() {
            for &user in ir.consumers(value) {
                let passes_on = is_elementwise(ir, user) || is_reshape(ir, user);
                if !passes_on || ir.output_types(user)[0].len() != ir[start].ty.len() {
                    ends.push(user);
                } else if !nodes.contains(&user) {
                    (nodes.len() < MAX_NODES).then(|| nodes.push(user))?;
                    pending.push(ir[user].outputs()[0]);
                }
            }
        }
        nodes.sort_by_key(|node| order.get(node));
        let [end] = ends[..] else { return None };
        Some(Self { start, nodes, end })
    }

    fn values(&self, ir: &Ir) -> Vec<ValueId> {
        [self.start].into_iter().chain(self.nodes.iter().map(|&node| ir[node].outputs()[0])).collect()
    }

    /// What its nodes take from elsewhere.
    fn operands(&self, ir: &Ir) -> Vec<(NodeId, ValueId)> {
        let own = self.values(ir);
        let inputs =
            self.nodes.iter().flat_map(|&node| ir[node].inputs().iter().map(move |&input| (node, input)));
        inputs.filter(|(_, input)| !own.contains(input)).collect()
    }

    /// Adds its nodes again for another `start`, without their reshapes. `operand` gives what stands for each other input.
    pub(super) fn repeat(
        &self,
        ir: &mut Ir,
        start: ValueId,
        mut operand: impl FnMut(&mut Ir, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let mut twins = FxHashMap::from_iter([(self.start, start)]);
        for &id in &self.nodes {
            let node = ir[id].clone();
            let twin = |&input: &ValueId| twins.get(&input).copied().map_or_else(|| operand(ir, input), Ok);
            let inputs = node.inputs().iter().map(twin).collect::<Result<Vec<_>>>()?;
            let result =
                if is_reshape(ir, id) { inputs[0] } else { ir.add_copy(&node, node.op.clone(), &inputs)?[0] };
            twins.insert(node.outputs()[0], result);
        }
        Ok(twins[&ir[self.end].inputs()[0]])
    }
}

fn is_elementwise(ir: &Ir, node: NodeId) -> bool {
    ir[node].outputs().len() == 1 && ir[node].op.expr(ir[node].inputs().len()).is_some()
}

fn is_reshape(ir: &Ir, node: NodeId) -> bool {
    ir[node].downcast::<Reshape>().is_some() || ir[node].downcast() == Some(&Identity)
}

/// A product of queries and keys, whose softmax weights the values in a second product.
pub(super) struct Attention {
    pub first: NodeId,
    /// The one ends at the softmax, and the other at the second product.
    pub stretches: [Stretch; 2],
    /// That of the softmax.
    pub shape: Vec<usize>,
}

/// What the constants of an attention come to.
pub(super) struct Masking {
    /// The scores that count, in any head.
    pub live: Mask,
    /// The values of each operand that is not one number.
    pub constants: FxHashMap<ValueId, Data>,
}

impl Attention {
    pub(super) fn at(ir: &Ir, first: NodeId, order: &FxHashMap<NodeId, usize>) -> Option<Self> {
        ir[first].downcast::<MatMul>()?;
        let before = Stretch::from(ir, ir[first].outputs()[0], order)?;
        let result = ir[before.end].outputs()[0];
        let shape = ir[result].ty.shape.clone();
        ir[before.end].downcast::<Softmax>().filter(|own| !own.log && own.axis + 1 == shape.len().max(2))?;
        let after = Stretch::from(ir, result, order)?;
        ir[after.end].downcast::<MatMul>()?;
        let is_weighting = after.values(ir).contains(&ir[after.end].inputs()[0]);
        is_weighting.then_some(Self { first, stretches: [before, after], shape })
    }

    pub(super) fn second(&self) -> NodeId {
        self.stretches[1].end
    }

    /// The queries and the keys.
    pub(super) fn sides(&self) -> [usize; 2] {
        [self.shape[self.shape.len() - 2], self.shape[self.shape.len() - 1]]
    }

    fn operands(&self, ir: &Ir) -> Vec<(NodeId, ValueId)> {
        self.stretches.iter().flat_map(|stretch| stretch.operands(ir)).collect()
    }

    /// `changing` has all values that are not known when compiling.
    pub(super) fn check(&self, ir: &Ir, changing: &FxHashSet<ValueId>) -> Result<(), Obstacle> {
        const IRREGULAR: Obstacle = "its scores change their shape on the way";
        scale_of(ir, self.first).and(scale_of(ir, self.second()))?;
        let require = |holds: bool, obstacle| holds.then_some(()).ok_or(obstacle);
        let mut values = self.stretches.iter().flat_map(|stretch| stretch.values(ir));
        require(values.all(|value| !ir.is_output(value)), "its scores or their gradient are an output")?;
        require(ir[self.stretches[1].start].ty.dtype != DType::F64, "sparse kernels take only f32 and f16")?;

        let mut operands = self.operands(ir);
        require(
            operands.iter().all(|(_, operand)| !changing.contains(operand)),
            "its mask is not a constant",
        )?;
        operands.retain(|&(_, operand)| ir[operand].ty.len() > 1);
        require(!operands.is_empty(), "it has no mask")?;
        let lines_up = |&(node, operand): &(NodeId, ValueId)| {
            let scores = &ir.output_types(node)[0].shape;
            let is_for_all_heads = without_leading_ones(&ir[operand].ty.shape).len() <= 2;
            *scores == self.shape || (is_for_all_heads && scores.ends_with(&self.sides()))
        };
        require(operands.iter().all(lines_up), IRREGULAR)?;
        let shapes = operands
            .iter()
            .map(|&(_, operand)| &*ir[operand].ty.shape)
            .chain([&self.shape[self.shape.len() - 2..]]);
        let joint = popops::broadcast_shape(shapes).map_err(|_| IRREGULAR)?;
        require(
            joint.iter().product::<usize>() <= MAX_MASK,
            "its mask is too large to compute while compiling",
        )?;

        // Heads that share their keys may be more rows of one product.
        let [queries, keys] = self.sides();
        let scores = &ir.output_types(self.first)[0].shape;
        let weights = &ir.input_types(self.second())[0].shape;
        let (groups, own) = scores.split_at(scores.len() - 2);
        let values = &ir.input_types(self.second())[1].shape;
        let is_regular = scores == weights && own[0].is_multiple_of(queries) && own[1] == keys;
        require(is_regular && broadcasts_to(&values[..values.len() - 2], groups), IRREGULAR)
    }

    /// Runs the constant part, on products of 0 and of the largest size in either sign.
    pub(super) fn masking(&self, ir: &Ir) -> Result<Result<Masking, Obstacle>> {
        let mut scratch = ir.clone();
        let scale = scale_of(ir, self.first).unwrap_or(1.0);
        let probes = [(0, -LARGEST_PRODUCT * scale), (0, 0.0), (0, LARGEST_PRODUCT * scale), (1, 0.0)];
        let mut wanted = Vec::new();
        for (stretch, number) in probes.map(|(stretch, number)| (&self.stretches[stretch], number)) {
            let emit = &mut (&mut scratch, ir[self.first].provenance.clone());
            let start = emit.float_constant(number, ir[stretch.start].ty.dtype)?;
            wanted.push(stretch.repeat(&mut scratch, start, in_least_rank)?);
        }
        let operands = self.operands(ir).into_iter().map(|(_, operand)| operand);
        let operands = Vec::from_iter(operands.filter(|&operand| ir[operand].ty.len() > 1));
        for &operand in &operands {
            wanted.push(in_least_rank(&mut scratch, operand)?);
        }
        let results = evaluate_at_any_cost(&mut scratch, &wanted, &[])?;

        let floats = |probe: usize| {
            Ok(Array::from(results[probe].clone()).to_device(DType::F32)?.to_array::<f32>()?)
        };
        let [low, middle, high, of_zero]: [Result<_>; 4] = std::array::from_fn(floats);
        if of_zero?.iter().any(|&weight| weight != 0.0) {
            return Ok(Err("a weight of 0 does not stay 0 after its softmax"));
        }
        let live = self.live_scores([low?, middle?, high?]);
        let constants = operands.into_iter().zip(results.into_iter().skip(probes.len())).collect();
        Ok(Ok(Masking { live, constants }))
    }

    /// A row that is barred altogether keeps every score, so that it comes out as it would have.
    fn live_scores(&self, probes: [poplar_sim::ndarray::ArrayD<f32>; 3]) -> Mask {
        let [queries, keys] = self.sides();
        let own = probes[0].shape();
        let shape = [&own[..own.len().saturating_sub(2)], &[queries, keys]].concat();
        let [low, middle, high] =
            probes.each_ref().map(|probe| probe.broadcast(&*shape).expect("it broadcasts to the scores"));
        let rows = low.rows().into_iter().zip(middle.rows()).zip(high.rows()).enumerate();
        let live = rows.flat_map(|(row, ((low, middle), high))| {
            let least = |key: usize| low[key].min(middle[key]).min(high[key]);
            let threshold = (0..keys).map(least).fold(f32::NEG_INFINITY, f32::max) - NEGLIGIBLE;
            let is_barred =
                move |key: usize| [low[key], middle[key], high[key]].iter().all(|&score| score < threshold);
            (0..keys).filter(move |&key| !is_barred(key)).map(move |key| row % queries * keys + key)
        });
        Mask::new([queries, keys], 1, live)
    }
}

fn without_leading_ones(shape: &[usize]) -> &[usize] {
    &shape[shape.iter().take_while(|&&size| size == 1).count()..]
}

/// An operand's rank may be that of another shape of the scores.
pub(super) fn in_least_rank(ir: &mut Ir, operand: ValueId) -> Result<ValueId> {
    let shape = without_leading_ones(&ir[operand].ty.shape).to_vec();
    if let Some(values) = ir.constant(operand).map(|values| values.reshape(&shape)).transpose()? {
        return Ok(ir.add_constant(&ir[operand].name.clone(), values));
    }
    let provenance = ir.beside(operand, &Default::default());
    (ir, provenance).reshaped(operand, &shape)
}

/// All values that are not known when compiling.
pub(super) fn changing(ir: &Ir) -> FxHashSet<ValueId> {
    let is_unknown = |&value: &ValueId| match ir[value].origin {
        Origin::Node(node) => {
            ir.contains(node) && (!ir[node].op.is_foldable() || ir[node].op.is_provisional())
        }
        _ => ir.constant(value).is_none() || ir.wants_gradient(value),
    };
    ir.descendants(ir.value_ids().filter(is_unknown))
}

//! Runs a model's f32 tensors as f16, except where that would lose more than the last digits.

mod digits;
mod masks;
mod poles;
mod range;
mod statistics;

use poplar_sim::DType;
use poplar_sim::half::f16;
use popops::arg;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Ir, NodeId, Origin, Output, Provenance, ValueId};
use crate::ops::Emit;
use crate::ops::{Fused, Softmax};
use crate::{Array, Result};

/// With `narrows`, turns f32 into f16. Either way, it readies the masks that are f16.
pub(super) fn run(ir: &mut Ir, narrows: bool) -> Result<()> {
    convert(ir, narrows, false)
}

fn convert(ir: &mut Ir, narrows: bool, is_body: bool) -> Result<()> {
    if !narrows && !ir.has_own_halves && !is_body {
        return Ok(());
    }
    ir.edit_bodies(|body, owner| convert(body, narrows && !owner.keeps_precision, true))?;
    let schedule = ir.schedule();
    let scores = masks::scores(ir, &schedule);
    let plain = digits::plain_values(ir, &schedule);
    let clampable = masks::clampable(ir, &schedule);
    let additions = masks::additions(ir, &schedule, &clampable, &plain);
    if narrows {
        let wide = Wide::find(ir, &schedule, &scores, &plain, is_body);
        Narrowing { ir, wide, scores: &scores, clampable: &clampable, twins: FxHashMap::default() }
            .run(&schedule)?;
    }
    if narrows && is_body {
        narrow_results(ir)?;
    }
    additions.into_iter().for_each(|addition| masks::let_saturate(ir, addition));
    Ok(())
}

/// What stays in f32.
struct Wide {
    nodes: FxHashSet<NodeId>,
    sources: FxHashSet<ValueId>,
}

impl Wide {
    fn find(
        ir: &Ir,
        schedule: &[NodeId],
        scores: &FxHashSet<ValueId>,
        plain: &FxHashSet<ValueId>,
        is_body: bool,
    ) -> Self {
        let extremes = range::extremes(ir, schedule, scores, plain);
        let mut nodes = digits::sensitive(ir, schedule, scores, plain);
        let operands = nodes.iter().flat_map(|&node| ir[node].inputs()).copied();
        // A body's inputs have the types of its results, and a constant has a twin in each type.
        let mut sources: FxHashSet<_> =
            operands.filter(|&operand| !is_body && ir.constant(operand).is_none()).collect();
        let is_clamped_mask = |value: &ValueId| scores.contains(value) && ir.constant(*value).is_some();
        sources.extend(extremes.values.keys().filter(|value| !is_clamped_mask(value)));
        let is_summed_up =
            |&value: &ValueId| ir.is_assigned(value) || matches!(ir[value].origin, Origin::Total);
        sources.extend(ir.value_ids().filter(is_summed_up));

        nodes.extend(extremes.nodes);
        nodes.extend(range::tiny_factors(ir, schedule));
        nodes.extend(range::rescalings(ir, schedule));
        nodes.extend(poles::approaches(ir, schedule));
        nodes.extend(digits::counting(ir, schedule));
        nodes.extend(statistics::statistics(ir, schedule));
        nodes.extend(masks::infinite_masks(ir, schedule));
        // A loop or branch must be given the types that its body has.
        nodes.retain(|&node| ir[node].op.bodies().is_empty());
        nodes.extend(schedule.iter().filter(|&&node| ir[node].provenance.keeps_precision));
        Self { nodes, sources }
    }
}

struct Narrowing<'a> {
    ir: &'a mut Ir,
    wide: Wide,
    scores: &'a FxHashSet<ValueId>,
    clampable: &'a FxHashSet<ValueId>,
    /// Each value in the precision that it does not have itself.
    twins: FxHashMap<ValueId, ValueId>,
}

impl Narrowing<'_> {
    /// Converts the sources, casts wherever the two precisions meet, and infers every type again.
    fn run(&mut self, schedule: &[NodeId]) -> Result<()> {
        let is_single = |&value: &ValueId| self.ir[value].ty.dtype == DType::F32 && self.ir.is_used(value);
        let singles: FxHashSet<_> = self.ir.value_ids().filter(is_single).collect();
        for value in self.ir.value_ids().filter(|value| singles.contains(value)) {
            if self.ir.producer(value).is_none() && !self.wide.sources.contains(&value) {
                self.narrow_source(value)?;
            }
        }
        for &node in schedule {
            let mut inputs = self.ir[node].inputs().to_vec();
            // State must be written where it lies, and not in a copy of another type.
            let is_wide = match self.ir[node].op.assigns() {
                true => self.ir[inputs[0]].ty.dtype == DType::F32,
                false => self.wide.nodes.contains(&node),
            };
            let dtype = if is_wide { DType::F32 } else { DType::F16 };
            for input in inputs.iter_mut().filter(|input| singles.contains(input)) {
                *input = self.in_precision(*input, dtype, node)?;
            }
            let ir = &mut *self.ir;
            let halved = ir[node].op.halved().filter(|_| dtype == DType::F16);
            let op = halved.unwrap_or_else(|| ir[node].op.clone());
            ir.retype_node(node, op, &inputs)?;
        }
        Ok(())
    }

    fn narrow_source(&mut self, source: ValueId) -> Result<()> {
        let ir = &mut *self.ir;
        let name = ir[source].name.clone();
        if let Some(values) = ir.constant(source).filter(|_| !ir.wants_gradient(source)).cloned() {
            self.twins.insert(source, ir.add_constant(&name, values));
        }
        let is_softmax = |&user: &NodeId| ir[user].downcast::<Softmax>().is_some();
        let is_mask = self.clampable.contains(&source) && !ir.consumers(source).iter().any(is_softmax);
        if is_mask && matches!(ir[source].origin, Origin::Input) {
            ir.mask_inputs.insert(name);
        }
        let value = &mut ir[source];
        if let Origin::Constant(values) | Origin::Weight(values) = &mut value.origin {
            *values = Array::from(values.clone()).to_device(DType::F16)?;
        }
        value.ty.dtype = DType::F16;
        Ok(())
    }

    fn in_precision(&mut self, value: ValueId, dtype: DType, user: NodeId) -> Result<ValueId> {
        if self.ir[value].ty.dtype == dtype {
            return Ok(value);
        }
        if let Some(&twin) = self.twins.get(&value) {
            return Ok(twin);
        }
        let provenance = self.ir[user].provenance.clone();
        let emit = &mut (&mut *self.ir, provenance);
        let twin = if dtype == DType::F16 && self.scores.contains(&value) {
            let held = arg(0).equal(f64::NEG_INFINITY).select(arg(0), arg(0).max(f16::MIN.to_f64()));
            emit.add(Fused::named("Cast", held.cast(dtype)), &[value])?
        } else {
            emit.cast(value, dtype)?
        };
        self.twins.insert(value, twin);
        Ok(twin)
    }
}

/// A body's results must have the types in which its next iteration, or the other branch, expects them.
fn narrow_results(body: &mut Ir) -> Result<()> {
    for position in 0..body.outputs().len() {
        let Output { name, value, .. } = body.outputs()[position].clone();
        if body[value].ty.dtype == DType::F32 {
            let narrow =
                (&mut *body, Provenance { name, ..Provenance::default() }).cast(value, DType::F16)?;
            body.redirect_output(position, narrow);
        }
    }
    Ok(())
}

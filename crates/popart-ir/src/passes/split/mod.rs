//! Makes the IR of one part of a batch give its share of the whole batch's results.
//!
//! The parts' gradients are simply added, so the loss becomes one part's term of the whole loss. That needs to know
//! where the model sums or averages over examples, and that it does nothing else with them together.

mod doubts;
mod order;
mod twin;

use poplar_sim::DType;
use popnn::Reduction;
use popops::{ReduceOp, arg};
use rustc_hash::FxHashMap;
pub(super) use twin::Twin;

use crate::import::RANDOM_SEED;
use crate::ir::{Combine, Emit, Ir, NodeId, Origin, Output, Provenance, Sink, ValueId};
use crate::ops::{Control, Elementwise, NllOp, Reduce};
use crate::session::Parts;
use crate::{Error, Result};

/// How a value for the whole batch follows from those of its parts.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Class {
    /// It does not depend on the examples.
    Fixed,
    /// It is their mean.
    Mean,
    /// It is their sum.
    Sum,
    /// It has something for each example.
    Rows,
    /// It does not follow from them, because of this node.
    Tangled(NodeId),
}

struct Split<'a> {
    ir: &'a mut Ir,
    twin: Twin,
    parts: f32,
    classes: FxHashMap<ValueId, Class>,
}

pub(super) fn split(ir: &mut Ir, twin: Twin, parts: &Parts) -> Result<()> {
    if let Some((name, _)) = ir.bound_inputs.iter().find(|(name, _)| parts.cuts(name)) {
        return Err(Error::invalid(
            format!("input `{name}`"),
            "decides a shape, so it cannot be cut into parts of a batch",
        ));
    }
    let classes = cut_inputs(ir, parts).map(|input| (input, Class::Rows)).collect();
    let mut split = Split { ir, twin, parts: parts.count as f32, classes };
    for node in split.ir.schedule() {
        let class = split.classify(node)?;
        for &output in split.ir[node].outputs() {
            split.classes.entry(output).or_insert(class);
        }
    }
    (0..split.ir.outputs.len()).try_for_each(|position| split.finish(position))
}

/// The inputs of which each part has its own rows.
fn cut_inputs(ir: &Ir, parts: &Parts) -> impl Iterator<Item = ValueId> {
    ir.value_ids().filter(|&value| {
        matches!(ir[value].origin, Origin::Input)
            && ir[value].name != RANDOM_SEED
            && parts.cuts(&ir[value].name)
    })
}

impl Split<'_> {
    fn class(&self, value: ValueId) -> Class {
        self.classes.get(&value).copied().unwrap_or(Class::Fixed)
    }

    fn input_classes(&self, node: NodeId) -> Vec<Class> {
        self.ir[node].inputs().iter().map(|&input| self.class(input)).collect()
    }

    fn emitter(&mut self, like: ValueId) -> (&mut Ir, Provenance) {
        let own = self.ir.producer(like).map(|node| self.ir[node].provenance.clone());
        (self.ir, own.unwrap_or_else(|| Provenance { name: "loss".into(), ..Provenance::default() }))
    }

    fn set_input(&mut self, node: NodeId, position: usize, value: ValueId) -> Result<()> {
        let mut inputs = self.ir[node].inputs().to_vec();
        inputs[position] = value;
        self.ir.set_inputs(node, &inputs)
    }

    /// One part's term of a value that is the same in all, or that is their mean.
    fn share(&mut self, value: ValueId) -> Result<ValueId> {
        let factor = 1.0 / self.parts;
        let share = self.emitter(value).add(Elementwise::Scale(factor), &[value])?;
        self.classes.insert(share, Class::Sum);
        Ok(share)
    }

    /// The whole batch's value of a sum or mean, which a loop of its own can find beforehand if no weight is in it.
    fn total(&mut self, value: ValueId, class: Class) -> Result<Option<ValueId>> {
        let nodes = self.ir.schedule_for([value]);
        let mut used = nodes.iter().flat_map(|&node| self.ir[node].inputs());
        if used.any(|&input| matches!(self.ir[input].origin, Origin::Weight(_) | Origin::Total)) {
            return Ok(None);
        }
        let (term, (name, ty)) = (
            if class == Class::Mean { self.share(value)? } else { value },
            (self.ir[value].name.clone(), self.ir[value].ty.clone()),
        );
        let total = self.ir.add_value(&name, ty, Origin::Total);
        self.ir.outputs.push(Output::new(&name, term, Sink::Total(total)));
        Ok(Some(total))
    }

    fn classify(&mut self, node: NodeId) -> Result<Class> {
        let classes = self.input_classes(node);
        if let Some(&tangled) = classes.iter().find(|class| matches!(class, Class::Tangled(_))) {
            return Ok(tangled);
        }
        if classes.iter().all(|&class| class == Class::Fixed) {
            return Ok(Class::Fixed);
        }
        self.use_whole_batch_constants(node)?;
        if let Some(what) = self.doubt(node) {
            doubts::warn(&self.ir[node].place(), what);
        }
        // From the last operand, so that a divisor is tried before what it divides.
        for (position, class) in classes.into_iter().enumerate().rev() {
            if matches!(class, Class::Mean | Class::Sum) && !self.is_linear(node) {
                let Some(total) = self.total(self.ir[node].inputs()[position], class)? else { continue };
                self.set_input(node, position, total)?;
            }
        }
        let classes = self.input_classes(node);
        if !classes.iter().any(|class| matches!(class, Class::Mean | Class::Sum)) {
            return if classes.contains(&Class::Rows) { self.of_rows(node) } else { Ok(Class::Fixed) };
        }
        if !self.is_linear(node) {
            return Ok(Class::Tangled(node));
        }
        if !classes.contains(&Class::Sum) {
            return Ok(Class::Mean);
        }
        if self.adds(node) {
            for position in (0..classes.len()).filter(|&position| classes[position] != Class::Sum) {
                let term = self.ir[node].inputs()[position];
                if !self.ir[term].ty.dtype.is_float() {
                    return Ok(Class::Tangled(node));
                }
                let share = self.share(term)?;
                self.set_input(node, position, share)?;
            }
        }
        Ok(Class::Sum)
    }

    fn doubt(&self, id: NodeId) -> Option<&'static str> {
        let (node, classes) = (&self.ir[id], self.input_classes(id));
        let depends_on_size = |(position, &input): (usize, &ValueId)| {
            classes[position] == Class::Fixed
                && !self.is_one_float(input)
                && self.twin.operand_differs(self.ir, id, position)
        };
        if node.downcast::<Control>().is_some() && classes.contains(&Class::Rows) {
            Some("has a body that is not inspected")
        } else if node.op.looks_up_along().is_some_and(|axis| self.twin.examples_axis(id, 0) == Some(axis)) {
            Some("indexes along the examples")
        } else {
            node.inputs()
                .iter()
                .enumerate()
                .any(depends_on_size)
                .then_some("uses numbers that depend on the size of the batch")
        }
    }

    fn adds(&self, node: NodeId) -> bool {
        matches!(self.ir[node].op.kind(), "Add" | "Sub" | "Sum" | "Concat")
    }

    /// Whether a node of sums and means may be applied to each part's term instead.
    fn is_linear(&self, node: NodeId) -> bool {
        let (classes, ir) = (self.input_classes(node), &*self.ir);
        let (is_float, varying) = (
            ir[ir[node].outputs()[0]].ty.dtype.is_float(),
            classes.iter().filter(|&&class| class != Class::Fixed).count(),
        );
        !classes.contains(&Class::Rows)
            && match ir[node].op.kind() {
                "Mul" | "MatMul" | "Neg" | "Scale" | "ReduceSum" => varying == 1,
                "Cast" | "ReduceMean" => is_float,
                "Div" => is_float && classes[1] == Class::Fixed,
                _ => self.adds(node) || ir[node].op.is_view(&ir.input_types(node)),
            }
    }

    /// Such a constant can be given the value that it has for the whole batch.
    fn is_one_float(&self, value: ValueId) -> bool {
        self.ir[value].ty.len() == 1 && self.ir[value].ty.dtype.is_float()
    }

    fn use_whole_batch_constants(&mut self, node: NodeId) -> Result<()> {
        let inputs = self.ir[node].inputs().to_vec();
        for (position, &input) in inputs
            .iter()
            .enumerate()
            .filter(|_| self.ir[node].op.expr(inputs.len()).is_some())
            .collect::<Vec<_>>()
        {
            let is_candidate = self.is_one_float(input) && self.class(input) == Class::Fixed;
            let Some(whole) = is_candidate.then(|| self.twin.constant(node, position)).transpose()?.flatten()
            else {
                continue;
            };
            if self.ir.constant(input) != Some(&whole) && !self.ir.wants_gradient(input) {
                let constant = self.ir.add_constant(&self.ir[input].name.clone(), whole);
                self.set_input(node, position, constant)?;
            }
        }
        Ok(())
    }

    /// The class of a node whose operands have something for each example, or are fixed.
    fn of_rows(&mut self, id: NodeId) -> Result<Class> {
        let node = self.ir[id].clone();
        if node.op.is_view(&self.ir.input_types(id)) {
            return Ok(Class::Rows);
        }
        if node.op.kind() == "BatchNorm" {
            tracing::warn!(
                "batch norm takes its statistics over each part of a batch, so results differ from those of the whole"
            );
            self.classes.extend(node.outputs()[1..].iter().map(|&statistic| (statistic, Class::Fixed)));
            return Ok(Class::Rows);
        }
        let axes = self.twin.batch_axes(self.ir, id, node.outputs().len() - 1);
        let mixes = self.twin.knows(id) && axes.iter().any(|&axis| node.op.works_along(axis));
        let is_float = self.ir[node.outputs()[0]].ty.dtype.is_float();
        Ok(match (axes.len(), node.downcast::<Reduce>().map(|reduce| reduce.op), node.downcast::<NllOp>()) {
            (1, ..) if !mixes => Class::Rows,
            (0, Some(ReduceOp::Sum), _) => Class::Sum,
            (0, Some(ReduceOp::Mean), _) if is_float => Class::Mean,
            (0, _, Some(NllOp::Nll(nll))) => match (nll.reduction(), nll.ignored()) {
                (Reduction::Mean, Some(ignored)) => return self.weigh_by_kept_rows(id, ignored),
                (Reduction::Mean, None) => Class::Mean,
                _ => Class::Sum,
            },
            (0, ..) if node.op.kind() == "MatMul" => Class::Sum,
            _ => Class::Tangled(id),
        })
    }

    /// A mean over the rows that are not ignored counts for as much as the part has of those rows.
    fn weigh_by_kept_rows(&mut self, node: NodeId, ignored: i64) -> Result<Class> {
        let (labels, mean) = (self.ir[node].inputs()[1], self.ir[node].outputs()[0]);
        let emit = &mut self.emitter(mean);
        let ones = emit.map((!arg(0).cast(DType::I64).equal(ignored)).cast(DType::I32), &[labels])?;
        let kept = emit.add(
            Reduce { op: ReduceOp::Sum, axes: (0..emit.rank(ones)).collect(), keep_dims: false },
            &[ones],
        )?;
        let Some(all) = self.total(kept, Class::Sum)? else { return Ok(Class::Tangled(node)) };
        let (original, name) = (self.ir[node].clone(), self.ir[mean].name.clone());
        let own = self.ir.add_node(&original.provenance, original.op.clone(), original.inputs())?[0];
        let weight = arg(1).cast(DType::F32) / arg(2).max(1).cast(DType::F32);
        let weighted = crate::ops::Fused::new(arg(0) * weight.cast_like(arg(0)));
        self.ir[own].name = format!("{name} of one part");
        self.ir.replace_node(node, std::sync::Arc::new(weighted), &[own, kept, all])?;
        Ok(Class::Sum)
    }

    fn finish(&mut self, position: usize) -> Result<()> {
        let Output { name, value, sink, wants_gradient, .. } = self.ir.outputs[position].clone();
        let (class, axes) = (self.class(value), self.twin.batch_axes_of(self.ir, value));
        let cannot = |why: String| {
            Error::invalid(
                format!("`{name}`"),
                format!("would change if the batch were cut into parts, since {why}"),
            )
        };
        if matches!(sink, Sink::Update(_) | Sink::Assign(_) | Sink::Total(_) | Sink::Keep) {
            return Ok(());
        }
        let mixes = |node| cannot(format!("{node} does more with several examples than add or average them"));
        if let Class::Tangled(node) = class {
            return Err(mixes(self.ir[node].place()));
        }
        if class == Class::Fixed && self.twin.output_differs(self.ir, position) {
            doubts::warn(&format!("`{name}`"), "depends on the size of the batch");
        }
        let examples = self.twin.examples_of_output(position).transpose().map_err(mixes)?;
        let only_axis = axes.as_ref().filter(|axes| axes.len() == 1).map(|axes| axes[0]);
        let only_axis = only_axis.filter(|_| {
            self.twin.output_len(position) == Some(self.ir[value].ty.len() * self.parts as usize)
        });
        let join = only_axis.and_then(|axis| match examples {
            Some((found, runs)) => (found == axis).then_some(Combine::Join { axis, runs }),
            None => Some(Combine::Join { axis, runs: 1 }),
        });
        self.ir.outputs[position].combine = match (sink, class) {
            (Sink::Loss, Class::Sum) => Combine::Same,
            (Sink::Loss, Class::Rows) => {
                return Err(cannot("it is not a sum or mean over the examples".into()));
            }
            (Sink::Loss, _) => {
                // One that is not a float is refused later, by its own name.
                self.ir.outputs[position].value =
                    if self.ir[value].ty.dtype.is_float() { self.share(value)? } else { value };
                Combine::Same
            }
            (_, Class::Rows | Class::Fixed) if let Some(join) = join => join,
            (_, Class::Rows) if axes.is_none() && !self.ir[value].ty.shape.is_empty() => {
                Combine::Join { axis: 0, runs: 1 }
            }
            (_, Class::Rows | Class::Tangled(_)) => {
                return Err(cannot("it does not have one dimension that counts examples".into()));
            }
            (_, Class::Fixed | Class::Mean) if wants_gradient => Combine::Sum,
            (_, Class::Sum) if !wants_gradient => Combine::Sum,
            (_, Class::Mean) => Combine::Mean,
            (_, Class::Fixed | Class::Sum) => Combine::Same,
        };
        Ok(())
    }
}

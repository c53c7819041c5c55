//! Loop. It runs on the device if its body has the same shapes in every iteration, and is unrolled otherwise.

use indexmap::IndexSet;

use super::{Control, Flow, result_types};
use crate::ir::{Ir, Origin};
use crate::onnx::proto::GraphProto;
use crate::ops::prelude::*;

const MAX_UNROLLED: i64 = 10_000;

struct Loop<'a> {
    graph: &'a GraphProto,
    limit: Option<ValueId>,
    /// Without one, the body's own condition counts for nothing.
    condition: Option<ValueId>,
    carried: Vec<ValueId>,
}

pub(super) fn import(node: &mut Import<'_>) -> Values {
    let (graph, limit, condition, carried) =
        (node.graph("body")?, node.optional_input(0), node.optional_input(1), node.inputs_from(2)?);
    ensure!(
        limit.or(condition).is_some(),
        "inputs",
        "have neither a trip count nor a condition, so the loop would never end"
    );
    let are_scalars = limit.iter().chain(&condition).all(|&value| node.ty(value).len() == 1);
    ensure!(
        are_scalars && condition.is_none_or(|condition| node.dtype(condition) == DType::Bool),
        "inputs",
        "must begin with one integer and one bool"
    );
    ensure!(
        graph.output.len() > carried.len(),
        "body",
        "must give a condition and {} carried values",
        carried.len()
    );
    let (this, mark) = (Loop { graph, limit, condition, carried }, node.ir.mark());
    this.on_device(node).or_else(|problem| {
        node.ir.roll_back(mark);
        this.unrolled(node).map_err(|error| {
            // Said twice, a cause would double in each loop around this one.
            if error.to_string() == problem.to_string() {
                return error;
            }
            error.within(format!("it cannot run on the device ({problem}), nor be unrolled"))
        })
    })
}

/// A stand-in for a value that a body is given.
pub(super) fn parameter(node: &mut Import<'_>, ty: Type) -> ValueId {
    let name = format!("{}/input", node.name());
    node.ir.add_value(&name, ty, Origin::Input)
}

/// Checks that a body gives back what it carries in the same types.
pub(super) fn check_carried(node: &Import<'_>, body: &Ir, carried: &[ValueId]) -> crate::Result<()> {
    let given = result_types(body);
    ensure!(given.len() >= carried.len(), "body", "must give {} carried values", carried.len());
    for (&value, given) in carried.iter().zip(given) {
        ensure!(node.ty(value) == given, "body", "is given {} but gives back {given}", node.ty(value));
    }
    Ok(())
}

impl Loop<'_> {
    fn has_stacks(&self) -> bool {
        self.graph.output.len() > 1 + self.carried.len()
    }

    /// Whether it has a condition that the body does more with than pass it on.
    fn may_end_early(&self) -> bool {
        let mut source = &self.graph.output[0].name;
        for node in self.graph.node.iter().rev().filter(|node| node.op_type == "Identity") {
            source = node.input.first().filter(|_| node.output.first() == Some(source)).unwrap_or(source);
        }
        self.condition.is_some() && self.graph.input.get(1).is_none_or(|given| given.name != *source)
    }

    /// The body's first two inputs, in the ranks that it declares. While it runs, its condition is true.
    fn counters(&self, node: &mut Import<'_>, iteration: ValueId) -> Values {
        let values = [iteration, node.constant(Data::scalar(true))];
        let rank = |position: usize| {
            Some(
                self.graph
                    .input
                    .get(position)?
                    .value_type
                    .as_ref()?
                    .tensor_type
                    .as_ref()?
                    .shape
                    .as_ref()?
                    .dim
                    .len(),
            )
        };
        (0..2)
            .map(|position| node.reshaped(values[position], &vec![1; rank(position).unwrap_or(0)]))
            .collect()
    }

    /// A trip count or condition. If stacked results depend on it, it must be known.
    fn setting(&self, node: &mut Import<'_>, value: ValueId) -> crate::Result<Option<i64>> {
        if self.has_stacks() {
            node.known_ints(value).map(|known| Some(known[0]))
        } else {
            node.fixed_int(value)
        }
    }

    fn on_device(&self, node: &mut Import<'_>) -> Values {
        let limit = self.limit.map(|limit| self.setting(node, limit)).transpose()?.flatten();
        let starts = self.condition.map_or(Ok(Some(1)), |condition| self.setting(node, condition))?;
        if let (Some(limit), Some(starts)) = (limit.filter(|&limit| limit <= u32::MAX.into()), starts)
            && let Some(results) = self.counted(node, if starts == 0 { 0 } else { limit.max(0) as usize })?
        {
            return Ok(results);
        }
        ensure!(!self.has_stacks(), "its stacked outputs", "have a length that depends on the condition");
        self.conditional(node)
    }

    /// A loop of `count` iterations, unless the body may end it early.
    fn counted(&self, node: &mut Import<'_>, count: usize) -> crate::Result<Option<Vec<ValueId>>> {
        let (mark, mut captured) = (node.ir.mark(), IndexSet::new());
        let types: Vec<_> = [Type::new(DType::U32, &[])]
            .into_iter()
            .chain(self.carried.iter().map(|&value| node.ty(value)))
            .collect();
        let parameters: Vec<_> = types.into_iter().map(|ty| parameter(node, ty)).collect();
        let iteration = node.cast(parameters[0], DType::I64)?;
        let inputs = [&self.counters(node, iteration)?, &parameters[1..]].concat();
        let results = node.inline(self.graph, &inputs, Some(iteration))?;
        let goes_on = self.condition.is_none() || count == 0 || node.fixed_int(results[0])? == Some(1);
        let body = node.ir.body(mark, &parameters, &results[1..], &mut captured)?;
        node.ir.roll_back(mark);
        check_carried(node, &body, &self.carried)?;
        let control = Control {
            flow: Flow::Repeat { count, carried: self.carried.len(), scanned: 0 },
            bodies: vec![body],
        };
        goes_on
            .then(|| {
                node.add_with_outputs(
                    control,
                    &self.carried.iter().copied().chain(captured).collect::<Vec<_>>(),
                )
            })
            .transpose()
    }

    /// A loop that also carries whether to go on, and the iteration's number.
    fn conditional(&self, node: &mut Import<'_>) -> Values {
        let goes_on = |node: &mut Import<'_>, condition: Option<ValueId>, iteration: ValueId| {
            let within = self
                .limit
                .map(|limit| node.map(arg(0).less(arg(1).cast(DType::I64)), &[iteration, limit]))
                .transpose()?;
            let both: Vec<_> = within.into_iter().chain(condition).collect();
            let all = node.map(if both.len() == 2 { arg(0) & arg(1) } else { arg(0) }, &both)?;
            node.reshaped(all, &[])
        };
        let zero = node.constant(Data::scalar(0_i64));
        let first = [&[goes_on(node, self.condition, zero)?, zero], &self.carried[..]].concat();
        let (mark, mut captured) = (node.ir.mark(), IndexSet::new());
        let parameters: Vec<_> = first.iter().map(|&value| parameter(node, node.ty(value))).collect();
        let inputs = [&self.counters(node, parameters[1])?, &parameters[2..]].concat();
        let (results, next) = (
            node.inline(self.graph, &inputs, Some(parameters[1]))?,
            node.map(arg(0) + 1, &parameters[1..2])?,
        );
        let results =
            [&[goes_on(node, self.condition.map(|_| results[0]), next)?, next], &results[1..]].concat();
        let body = node.ir.body(mark, &parameters, &results, &mut captured)?;
        node.ir.roll_back(mark);
        check_carried(node, &body, &first)?;
        let control = Control { flow: Flow::While { carried: first.len() }, bodies: vec![body] };
        Ok(node
            .add_with_outputs(control, &first.into_iter().chain(captured).collect::<Vec<_>>())?
            .split_off(2))
    }

    fn unrolled(&self, node: &mut Import<'_>) -> Values {
        let mut known = |value: Option<ValueId>, default: i64| {
            value.map_or(Ok(default), |value| node.known_ints(value).map(|known| known[0]))
        };
        let (limit, mut goes_on) = (known(self.limit, i64::MAX)?, known(self.condition, 1)? != 0);
        let (mut state, mut items, mut count) = (self.carried.clone(), Vec::new(), 0);
        let iterate = |node: &mut Import<'_>, number: i64, state: &[ValueId]| {
            let iteration = node.constant(Data::scalar(number));
            let inputs = [&self.counters(node, iteration)?, state].concat();
            node.inline(self.graph, &inputs, Some(iteration))
        };
        let is_too_long = limit > MAX_UNROLLED && !self.may_end_early();
        while goes_on && count < limit {
            ensure!(count < MAX_UNROLLED && !is_too_long, "it", "has more than {MAX_UNROLLED} iterations");
            let mut results = iterate(node, count, &state)?;
            items.push(results.split_off(1 + state.len()));
            (state, count) = (results.split_off(1), count + 1);
            if self.condition.is_some() && count < limit {
                goes_on = node
                    .fixed_int(results[0])?
                    .ok_or_else(|| Error::invalid("its condition", "depends on data"))?
                    != 0;
            }
        }
        // With no iterations, one that is never run tells the shapes of the empty stacks.
        if items.is_empty() && self.has_stacks() {
            items.push(iterate(node, 0, &state)?.split_off(1 + state.len()));
        }
        for position in 0..items.first().map_or(0, Vec::len) {
            let stack = node.stacked(&items.iter().map(|item| item[position]).collect::<Vec<_>>(), 0)?;
            let Type { dtype, shape } = node.ty(stack);
            state.push(if count == 0 { node.zeros(dtype, &[&[0], &shape[1..]].concat())? } else { stack });
        }
        Ok(state)
    }
}

//! Loop. It runs on the device if its body has the same shapes in every iteration, and is unrolled otherwise.

use super::build;
use crate::onnx::proto::GraphProto;
use crate::ops::prelude::*;

const MAX_UNROLLED: i64 = 10_000;

struct Loop<'a> {
    graph: &'a GraphProto,
    limit: Option<ValueId>,
    /// Without one, the body's own condition counts for nothing.
    condition: Option<ValueId>,
    carried: Vec<Item>,
}

pub(super) fn import(node: &mut Import<'_>) -> Values {
    let graph = node.graph("body")?;
    let limit = node.optional_input(0);
    let condition = node.optional_input(1);
    let carried = node.items_from(2)?;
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
    let this = Loop { graph, limit, condition, carried };
    let mark = node.ir.mark();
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
        let carried = self.carried.iter().map(Item::tensor).collect::<Option<Vec<_>>>();
        let carried =
            carried.ok_or_else(|| Error::invalid("it", "carries a sequence or an empty optional"))?;
        let mark = node.ir.mark();
        if let Some(results) = self.counted(node, &carried)? {
            return Ok(results);
        }
        node.ir.roll_back(mark);
        let results = self.conditional(node, &carried)?;
        let floats = Vec::from_iter(results.iter().copied().filter(|&result| node.dtype(result).is_real()));
        let is_trained = node.can_measure() && node.ir.follows_from_weights(&floats);
        if !self.has_stacks() && !is_trained {
            return Ok(results[2..].to_vec());
        }
        let count = node.iterations(results[1])?;
        node.ir.roll_back(mark);
        self.measured(node, &carried, count)
    }

    /// A loop whose count is known, unless the body may end it early.
    fn counted(&self, node: &mut Import<'_>, carried: &[ValueId]) -> crate::Result<Option<Vec<ValueId>>> {
        let limit = self.limit.map(|limit| self.setting(node, limit)).transpose()?.flatten();
        let starts = self.condition.map_or(Ok(Some(1)), |condition| self.setting(node, condition))?;
        let (Some(limit), Some(starts)) = (limit.filter(|&limit| limit <= u32::MAX.into()), starts) else {
            return Ok(None);
        };
        let count = if starts == 0 { 0 } else { limit.max(0) as usize };
        let mut goes_on = true;
        let results = build::scan(node, count, carried, &[], |node, trip| {
            let iteration = node.cast(trip.number, DType::I64)?;
            let mut results = self.iterate(node, iteration, trip.state)?;
            goes_on = self.condition.is_none() || count == 0 || node.fixed_int(results[0])? == Some(1);
            Ok(results.split_off(1))
        })?;
        Ok(goes_on.then_some(results))
    }

    /// The body's condition, what it carries, and what it stacks.
    fn iterate(&self, node: &mut Import<'_>, iteration: ValueId, carried: &[ValueId]) -> Values {
        let inputs = [&self.counters(node, iteration)?, carried].concat();
        node.inline(self.graph, &inputs, Some(iteration))
    }

    /// Whether the iteration of this number runs.
    fn runs(
        &self,
        node: &mut Import<'_>,
        condition: Option<ValueId>,
        iteration: ValueId,
    ) -> crate::Result<ValueId> {
        let is_within = |limit| node.map(arg(0).less(arg(1).cast(DType::I64)), &[iteration, limit]);
        let both: Vec<_> = self.limit.map(is_within).transpose()?.into_iter().chain(condition).collect();
        let all = node.map(if both.len() == 2 { arg(0) & arg(1) } else { arg(0) }, &both)?;
        node.reshaped(all, &[])
    }

    /// Whether to go on and the iteration's number, before what is `carried`.
    fn first_state(&self, node: &mut Import<'_>, carried: &[ValueId]) -> Values {
        let zero = node.constant(Data::scalar(0_i64));
        Ok([&[self.runs(node, self.condition, zero)?, zero], carried].concat())
    }

    /// The state after one more iteration, and then what that stacks.
    fn next_state(&self, node: &mut Import<'_>, state: &[ValueId]) -> Values {
        let results = self.iterate(node, state[1], &state[2..])?;
        let next = node.map(arg(0) + 1, &state[1..2])?;
        Ok([&[self.runs(node, self.condition.map(|_| results[0]), next)?, next], &results[1..]].concat())
    }

    /// The last state of a loop that tests its condition on the device, and stacks nothing.
    fn conditional(&self, node: &mut Import<'_>, carried: &[ValueId]) -> Values {
        let first = self.first_state(node, carried)?;
        build::repeat_while(node, &first, |node, state| {
            Ok(self.next_state(node, state)?[..state.len()].to_vec())
        })
    }

    /// A loop of the `count` that the data gives now, for stacks or a gradient. It counts those that were due.
    fn measured(&self, node: &mut Import<'_>, carried: &[ValueId], count: usize) -> Values {
        let first = self.first_state(node, carried)?;
        let mut results = build::scan(node, count, &first, &[], |node, trip| {
            let mut next = self.next_state(node, trip.state)?;
            let (runs, done) = (trip.state[0], trip.state[1]);
            next[0] = node.map(arg(0) & arg(1), &[runs, next[0]])?;
            next[1] = node.map(arg(1) + arg(0).cast(DType::I64), &[runs, done])?;
            Ok(next)
        })?;
        let due = node.map(arg(1) + arg(0).cast(DType::I64), &results[..2])?;
        node.confirm(Data::scalar(count as i64), due);
        Ok(results.split_off(2))
    }

    fn unrolled(&self, node: &mut Import<'_>) -> Values {
        let mut known = |value: Option<ValueId>, default: i64| {
            value.map_or(Ok(default), |value| node.known_ints(value).map(|known| known[0]))
        };
        let limit = known(self.limit, i64::MAX)?;
        let mut goes_on = known(self.condition, 1)? != 0;
        let mut state = self.carried.clone();
        let mut items = Vec::new();
        let mut count = 0;
        let iterate = |node: &mut Import<'_>, number: i64, state: &[Item]| {
            let iteration = node.constant(Data::scalar(number));
            let counters = self.counters(node, iteration)?.into_iter().map(Item::Tensor);
            let inputs = Vec::from_iter(counters.chain(state.iter().cloned()));
            let mut results = node.inline_items(self.graph, &inputs, Some(iteration))?;
            let next = Vec::from_iter(results.drain(1..=state.len()));
            let tensors = results.iter().map(Item::tensor).collect::<Option<Vec<_>>>();
            let mut tensors = tensors.ok_or_else(|| Error::invalid("body", "can only stack tensors"))?;
            Ok::<_, Error>((tensors.remove(0), next, tensors))
        };
        let is_too_long = limit > MAX_UNROLLED && !self.may_end_early();
        while goes_on && count < limit {
            ensure!(count < MAX_UNROLLED && !is_too_long, "it", "has more than {MAX_UNROLLED} iterations");
            let (condition, next, stacked) = iterate(node, count, &state)?;
            items.push(stacked);
            (state, count) = (next, count + 1);
            if self.condition.is_some() && count < limit {
                ensure!(node.ty(condition).len() == 1, "its condition", "must be one bool");
                let condition = node.cast(condition, DType::I64)?;
                goes_on = node.size(condition).map_err(|error| error.within("its condition"))? != 0;
            }
        }
        // With no iterations, one that is never run tells the shapes of the empty stacks.
        if items.is_empty() && self.has_stacks() {
            items.push(iterate(node, 0, &state)?.2);
        }
        for position in 0..items.first().map_or(0, Vec::len) {
            let stack = node.stacked(&items.iter().map(|item| item[position]).collect::<Vec<_>>(), 0)?;
            let Type { dtype, shape } = node.ty(stack);
            let stack = if count == 0 { node.zeros(dtype, &[&[0], &shape[1..]].concat())? } else { stack };
            state.push(Item::Tensor(stack));
        }
        node.give(state)
    }
}

//! The device programs of branches and loops.

use std::collections::BTreeSet;

use poplar_sim::Program;
use popops::Scan;

use super::{Control, Flow};
use crate::ir::{Ir, NodeId, Phase, ValueId};
use crate::lower::Lowering;
use crate::ops::prelude::*;

pub(super) fn lower(
    control: &Control,
    cx: &mut Cx<'_>,
    site: &Site<'_>,
    inputs: &[Tensor],
) -> Result<Vec<Tensor>> {
    let types = control.infer(&site.inputs)?;
    let body = &control.bodies[0];
    let variables = |cx: &Cx<'_>, types: &[Type]| {
        types.iter().map(|ty| cx.add_linear_variable(ty.dtype, &ty.shape, "out")).collect::<Result<Vec<_>>>()
    };
    match control.flow {
        Flow::Branch => {
            let results = variables(cx, &types)?;
            let arm = |body: &Ir| {
                let mut program = Program::new();
                let cx = &mut Cx::new(cx, &mut program);
                let given = Call::new(cx, site, control.flow, body, &inputs[1..])?.run(cx, &[])?;
                copy_all(cx, &given, &results).map(|()| program)
            };
            let then = arm(body)?;
            let otherwise = arm(&control.bodies[1])?;
            cx.push(Program::if_else(&inputs[0], then, otherwise));
            Ok(results)
        }
        Flow::While { carried } => {
            let state = variables(cx, &types)?;
            copy_all(cx, &inputs[..carried], &state)?;
            let (mut setup, mut iteration) = (Program::new(), Program::new());
            let call = Call::new(&mut Cx::new(cx, &mut setup), site, control.flow, body, &inputs[carried..])?;
            let inner = &mut Cx::new(cx, &mut iteration);
            let next = call.run(inner, &state)?;
            copy_all(inner, &next, &state)?;
            let repeat = Program::repeat_while(Program::new(), &state[0], iteration);
            // What a loop would never have computed must not fault.
            let is_guarded = body.schedule().iter().any(|&node| body[node].provenance.phase == Phase::Setup);
            let whole = Program::sequence([setup, repeat]);
            cx.push(if is_guarded { Program::if_else(&state[0], whole, Program::new()) } else { whole });
            Ok(state)
        }
        Flow::Repeat { count, carried, scanned } => {
            let state = variables(cx, &types[..carried])?;
            copy_all(cx, &inputs[..carried], &state)?;
            let mut scan = Scan::new(count);
            for stack in &types[carried..] {
                scan.add_output(cx, stack.dtype, &stack.shape)?;
            }
            for sequence in &inputs[carried..][..scanned] {
                scan.add_input(cx, sequence)?;
            }
            let call = Call::new(cx, site, control.flow, body, &inputs[carried + scanned..])?;
            let stacks = scan.run(cx, |cx, trip| {
                let items = trip.read(cx)?;
                let results = call.run(cx, &[&[trip.index().clone()][..], &state, &items].concat())?;
                trip.write(cx, &results[carried..])?;
                copy_all(cx, &results[..carried], &state)
            })?;
            Ok([state, stacks].concat())
        }
    }
}

/// A body whose setup has been added, and whose iteration has not.
struct Call<'a> {
    body: &'a Ir,
    lowering: Lowering<'a>,
    changing: Vec<ValueId>,
    iteration: Vec<NodeId>,
}

impl<'a> Call<'a> {
    /// Adds what is the same in every iteration. That includes bringing a `captured` matrix to where its product needs it.
    fn new(cx: &mut Cx<'_>, site: &Site<'a>, flow: Flow, body: &'a Ir, captured: &[Tensor]) -> Result<Self> {
        let mut changing = body.parameters();
        let staying = changing.split_off(flow.changing_parameters());
        let is_free =
            |source| body.constant(source).is_some() || (flow.repeats() && staying.contains(&source));
        // The body's nodes have their owner's name in their own, and get their own rows in the profile.
        let mut lowering =
            Lowering::new(body, std::slice::from_ref(site.home), site.matmul).with_planned(is_free);
        for (&parameter, tensor) in staying.iter().zip(captured) {
            if lowering.is_claimed(parameter) {
                cx.push(Program::copy(tensor, &lowering.tensor(parameter).map_err(in_body)?));
            } else {
                lowering.bind(parameter, tensor.clone());
            }
        }
        let (setup, iteration): (Vec<_>, _) =
            body.schedule().into_iter().partition(|&node| body[node].provenance.phase == Phase::Setup);
        let mut call = Self { body, lowering, changing, iteration };
        call.add(cx, &setup)?;
        Ok(call)
    }

    /// Adds one iteration, and gives its results.
    fn run(mut self, cx: &mut Cx<'_>, args: &[Tensor]) -> Result<Vec<Tensor>> {
        for (&parameter, tensor) in self.changing.iter().zip(args) {
            self.lowering.bind(parameter, tensor.clone());
        }
        let iteration = std::mem::take(&mut self.iteration);
        self.add(cx, &iteration)?;
        self.body.outputs().iter().map(|output| self.lowering.tensor(output.value).map_err(in_body)).collect()
    }

    fn add(&mut self, cx: &mut Cx<'_>, nodes: &[NodeId]) -> Result<()> {
        let mut program = Program::new();
        self.lowering.lower(nodes, &mut program).map_err(in_body)?;
        cx.push(program);
        Ok(())
    }
}

fn in_body(error: Error) -> poplar_sim::Error {
    poplar_sim::Error::invalid("body", error)
}

/// Reads every source before it writes, since an iteration may swap what it carries.
fn copy_all(cx: &mut Cx<'_>, from: &[Tensor], to: &[Tensor]) -> Result<()> {
    for name in to.iter().map(|tensor| tensor.dtype().to_string()).collect::<BTreeSet<_>>() {
        let of_type = |tensors: &[Tensor]| {
            let flat: Vec<_> = tensors
                .iter()
                .filter(|tensor| tensor.dtype().to_string() == name)
                .map(Tensor::flatten)
                .collect();
            Tensor::concat(&flat, 0)
        };
        cx.push(Program::copy(&of_type(from)?, &of_type(to)?));
    }
    Ok(())
}

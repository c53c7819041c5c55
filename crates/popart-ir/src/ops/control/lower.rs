//! The device programs of branches and loops.

use std::collections::BTreeSet;

use poplar_sim::Program;
use popops::support::Scan;

use super::{Control, Flow};
use crate::ir::{Ir, Origin};
use crate::lower::Lowering;
use crate::ops::prelude::*;

pub(super) fn lower(
    control: &Control,
    cx: &mut Cx<'_>,
    site: &Site<'_>,
    inputs: &[Tensor],
) -> Result<Vec<Tensor>> {
    let (types, body) = (control.infer(&site.inputs)?, &control.bodies[0]);
    let variables = |cx: &Cx<'_>, types: &[Type]| {
        types.iter().map(|ty| cx.add_linear_variable(ty.dtype, &ty.shape, "out")).collect::<Result<Vec<_>>>()
    };
    match control.flow {
        Flow::Branch => {
            let results = variables(cx, &types)?;
            let arm = |body: &Ir| {
                let mut program = Program::new();
                let cx = &mut Cx::new(cx, &mut program);
                let given = call(cx, site, body, &inputs[1..])?;
                copy_all(cx, &given, &results).map(|()| program)
            };
            let (then, otherwise) = (arm(body)?, arm(&control.bodies[1])?);
            cx.push(Program::if_else(&inputs[0], then, otherwise));
            Ok(results)
        }
        Flow::While { carried } => {
            let (state, mut program) = (variables(cx, &types)?, Program::new());
            copy_all(cx, &inputs[..carried], &state)?;
            let inner = &mut Cx::new(cx, &mut program);
            let next = call(inner, site, body, &[&state, &inputs[carried..]].concat())?;
            copy_all(inner, &next, &state)?;
            cx.push(Program::repeat_while(Program::new(), &state[0], program));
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
            let stacks = scan.run(cx, |cx, trip| {
                let items = trip.read(cx)?;
                let args =
                    [&[trip.index().clone()][..], &state, &items, &inputs[carried + scanned..]].concat();
                let results = call(cx, site, body, &args)?;
                trip.write(cx, &results[carried..])?;
                copy_all(cx, &results[..carried], &state)
            })?;
            Ok([state, stacks].concat())
        }
    }
}

/// Adds a body's program, and gives its results.
fn call(cx: &mut Cx<'_>, site: &Site<'_>, body: &Ir, args: &[Tensor]) -> Result<Vec<Tensor>> {
    // The body's nodes have their owner's name in their own, and get their own rows in the profile.
    let (mut lowering, mut program) =
        (Lowering::new(body, std::slice::from_ref(site.home), site.matmul), Program::new());
    for (parameter, tensor) in
        body.value_ids().filter(|&value| matches!(body[value].origin, Origin::Input)).zip(args)
    {
        lowering.bind(parameter, tensor.clone());
    }
    let mut lowering = lowering.with_planned_sources();
    let lowered = lowering.lower(&body.schedule(), &mut program);
    let results =
        lowered.and_then(|()| body.outputs.iter().map(|output| lowering.tensor(output.value)).collect());
    cx.push(program);
    results.map_err(|error| poplar_sim::Error::invalid("body", error))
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

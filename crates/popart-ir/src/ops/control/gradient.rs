//! The gradients of branches and loops. Each computes its body again, so a loop keeps only the state of each iteration.

use indexmap::IndexSet;

use super::{Control, Flow, build};
use crate::ir::{GRADIENT_PREFIX, Ir, Output, Sink};
use crate::ops::prelude::*;
use crate::ops::{Identity, backpropagate};

pub(super) fn of(control: &Control, g: &mut Backward<'_>) -> crate::Result<Gradients> {
    match control.flow {
        Flow::Branch => of_branch(control, g),
        Flow::Repeat { count, carried, scanned } => of_loop(&control.bodies[0], [count, carried, scanned], g),
        Flow::While { .. } => Err(Error::invalid(
            "gradient",
            "needs a loop whose iterations can be counted when compiling, for the whole batch",
        )),
    }
}

/// The gradients of those arguments of `body` whose positions are `wanted`, given those of its results.
fn of_body(
    g: &mut Backward<'_>,
    body: &Ir,
    args: &[ValueId],
    wanted: &[usize],
    of_results: &Gradients,
) -> Values {
    // One value may be passed twice, and each has a gradient of its own.
    let args = args.iter().map(|&value| g.add(Identity, &[value])).collect::<crate::Result<Vec<_>>>()?;
    let (forward, results) = g.ir.inline(body, &args)?;
    let seeds =
        results.into_iter().zip(of_results).filter_map(|(result, &gradient)| Some((result, gradient?)));
    let sources = wanted.iter().map(|&position| args[position]);
    let mut sums = backpropagate(g.ir, &forward, sources.clone().collect(), &Vec::from_iter(seeds))?;
    for node in forward {
        let provenance = &mut g.ir[node].provenance;
        provenance.name.insert_str(0, GRADIENT_PREFIX);
        provenance.is_backward = true;
    }
    let total =
        |source| sums.total(g.ir, source)?.map_or_else(|| g.zeros(g.dtype(source), &g.shape(source)), Ok);
    sources.map(total).collect()
}

/// For each of `count` places, the value that has its position.
fn placed(count: usize, positions: &[usize], values: &[ValueId]) -> Gradients {
    let mut places = vec![None; count];
    positions.iter().zip(values).for_each(|(&position, &value)| places[position] = Some(value));
    places
}

fn of_branch(control: &Control, g: &mut Backward<'_>) -> crate::Result<Gradients> {
    let inputs = g.inputs();
    let of_results = g.output_gradients.clone();
    let mut captured = IndexSet::new();
    let wanted = Vec::from_iter((0..inputs.len() - 1).filter(|position| g.wants[1 + position]));
    let arm = |body| {
        build::body(g, Vec::new(), &mut captured, |g, _| of_body(g, body, &inputs[1..], &wanted, &of_results))
    };
    let bodies = control.bodies.iter().map(arm).collect::<crate::Result<_>>()?;
    let operands = [&inputs[..1], &Vec::from_iter(captured)].concat();
    let gradients = g.add_with_outputs(Control { flow: Flow::Branch, bodies }, &operands)?;
    Ok([vec![None], placed(inputs.len() - 1, &wanted, &gradients)].concat())
}

/// Has the forward loop stack the state with which each iteration begins, and gives those stacks.
fn keep_states(body: &Ir, [count, carried, scanned]: [usize; 3], g: &mut Backward<'_>) -> Values {
    let mut keeping = body.clone();
    for &state in &body.parameters()[1..=carried] {
        keeping.add_output(Output::new(&body[state].name, state, Sink::Keep));
    }
    let node = g.ir.producer(g.output(0)).expect("a node is being differentiated");
    let control = Control { flow: Flow::Repeat { count, carried, scanned }, bodies: vec![keeping] };
    g.ir.replace_node(node, Arc::new(control), &g.inputs())?;
    Ok(g.ir[node].outputs()[body.outputs().len()..].to_vec())
}

/// A loop that goes through the iterations backwards. It carries the gradient of the state, adds up those of what the
/// body takes from outside, and stacks those of the sequences.
fn of_loop(body: &Ir, sizes: [usize; 3], g: &mut Backward<'_>) -> crate::Result<Gradients> {
    let [count, carried, scanned] = sizes;
    let inputs = g.inputs();
    let changing = carried + scanned;
    let states = Vec::from_iter((0..carried).filter(|&position| g.dtype(inputs[position]).is_real()));
    let outside = Vec::from_iter((changing..inputs.len()).filter(|&position| g.wants[position]));
    let wanted_sequences = Vec::from_iter((carried..changing).filter(|&position| g.wants[position]));
    let wanted = [&states[..], &outside, &wanted_sequences].concat();
    let stacks =
        Vec::from_iter((carried..body.outputs().len()).filter(|&position| g.gradient_of(position).is_some()));

    let mut first =
        states.iter().map(|&position| g.gradient_or_zeros(position)).collect::<crate::Result<Vec<_>>>()?;
    for &position in &outside {
        // Many small terms would be lost in a sum of halves.
        let Type { dtype, shape } = g.ty(inputs[position]);
        first.push(g.zeros(if dtype == DType::F16 { DType::F32 } else { dtype }, &shape)?);
    }
    let mut sequences = [&keep_states(body, sizes, g)?, &inputs[carried..changing]].concat();
    sequences.extend(stacks.iter().filter_map(|&position| g.gradient_of(position)));
    let sequences =
        sequences.into_iter().map(|each| g.reversed(each, 0)).collect::<crate::Result<Vec<_>>>()?;

    let mut gradients = build::scan(g, count, &first, &sequences, |g, trip| {
        let number = g.map(Expr::from(count.saturating_sub(1) as i64) - arg(0), &[trip.number])?;
        let args = [&[number], &trip.items[..changing], &inputs[changing..]].concat();
        let (of_states, totals) = trip.state.split_at(states.len());
        let known = [of_states, &trip.items[changing..]].concat();
        let of_results = placed(body.outputs().len(), &[&states[..], &stacks].concat(), &known);
        let wanted_args = Vec::from_iter(wanted.iter().map(|position| 1 + position));
        let mut gradients = of_body(g, body, &args, &wanted_args, &of_results)?;
        for (term, &total) in gradients[states.len()..].iter_mut().zip(totals) {
            *term = g.map(arg(0) + arg(1).cast_like(arg(0)), &[total, *term])?;
        }
        Ok(gradients)
    })?;
    for (gradient, &position) in gradients.iter_mut().zip(&wanted) {
        let ordered =
            if (carried..changing).contains(&position) { g.reversed(*gradient, 0)? } else { *gradient };
        *gradient = g.cast(ordered, g.dtype(inputs[position]))?;
    }
    let all = placed(inputs.len(), &wanted, &gradients);
    Ok(all.into_iter().zip(&g.wants).map(|(gradient, &is_wanted)| gradient.filter(|_| is_wanted)).collect())
}

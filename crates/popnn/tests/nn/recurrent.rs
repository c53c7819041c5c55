//! Recurrent layers and their gradients against their equations in f64.

use poplar_sim::ndarray::{Array1, ArrayD, s};
use poplin::MatMulOptions;
use popnn::NonLinearity::{Sigmoid, Tanh};
use popnn::{Cell, Recurrent, RecurrentInputs};
use test_device::{Device, TILE_COUNTS, assert_close, random};

use crate::check_slope;

/// Takes the projected inputs, the recurrence, the initial states and the vectors. Gives `[states, steps, batch, hidden]`.
fn on_host(
    cell: Cell,
    [x, r, initial, vectors]: &[ArrayD<f64>; 4],
    is_live: impl Fn(usize, usize) -> bool,
) -> ArrayD<f64> {
    let (steps, batch, hidden) = (x.shape()[0], x.shape()[1], r.shape()[0]);
    let mut history = ArrayD::zeros(vec![cell.states(), steps, batch, hidden]);
    let sigmoid = |x: Array1<f64>| x.mapv(|x| 1.0 / (1.0 + (-x).exp()));
    for member in 0..batch {
        let mut states: Vec<Array1<f64>> =
            (0..cell.states()).map(|state| initial.slice(s![state, member, ..]).to_owned()).collect();
        for step in 0..steps {
            let input =
                |gate: usize| x.slice(s![step, member, gate * hidden..(gate + 1) * hidden]).to_owned();
            let times = |h: &Array1<f64>, gate: usize| {
                Array1::from_shape_fn(hidden, |to| {
                    (0..hidden).map(|from| h[from] * r[[from, gate * hidden + to]]).sum::<f64>()
                })
            };
            let h = &states[0];
            let vector = |number: usize| vectors.slice(s![number, ..]).to_owned();
            let sum = |gate: usize| input(gate) + times(h, gate);
            let new = match cell {
                Cell::Gru { linear_before_reset, .. } => {
                    let (update, reset) = (sigmoid(sum(0)), sigmoid(sum(1)));
                    let recalled = if linear_before_reset {
                        reset * (times(h, 2) + vector(0))
                    } else {
                        times(&(reset * h), 2)
                    };
                    vec![(1.0 - &update) * (input(2) + recalled).tanh() + update * h]
                }
                Cell::Lstm { input_forget, .. } => {
                    let admitted = sigmoid(sum(0) + vector(0) * &states[1]);
                    let kept =
                        if input_forget { 1.0 - &admitted } else { sigmoid(sum(2) + vector(2) * &states[1]) };
                    let c = kept * &states[1] + admitted * sum(3).tanh();
                    vec![sigmoid(sum(1) + vector(1) * &c) * c.tanh(), c]
                }
                _ => vec![sum(0).tanh()],
            };
            states = if is_live(step, member) { new } else { states };
            states
                .iter()
                .enumerate()
                .for_each(|(number, state)| history.slice_mut(s![number, step, member, ..]).assign(state));
        }
    }
    history
}

#[test]
fn every_cell_and_its_gradients_match_its_equations() {
    let gru = |linear_before_reset| {
        (Cell::Gru { activations: [Sigmoid, Tanh], linear_before_reset }, usize::from(linear_before_reset))
    };
    let lstm = |input_forget| (Cell::Lstm { activations: [Sigmoid, Tanh, Tanh], input_forget }, 3);
    for (number, (cell, vectors)) in
        [(Cell::Rnn(Tanh), 0), gru(false), gru(true), lstm(false), lstm(true)].into_iter().enumerate()
    {
        for (case, [steps, batch, hidden]) in
            [[5, 3, 7], [1, 1, 1], [3, 2, 37], [41, 1, 2], [0, 2, 3]].into_iter().enumerate()
        {
            let mut device = Device::new(TILE_COUNTS[(number + case) % 4]);
            let width = cell.gates() * hidden;
            let has_mask = case % 2 == 0;
            let is_live = |step: usize, member: usize| !has_mask || (step + member) % 3 != 1;
            let values = [
                random(1, &[steps, batch, width]),
                random(2, &[hidden, width]) / 2.0,
                random(3, &[cell.states(), batch, hidden]),
                random(4, &[vectors, hidden]),
            ];
            let weights = random(5, &[cell.states(), steps, batch, hidden]);
            let [x, r, initial, given, gradients] =
                [&values[0], &values[1], &values[2], &values[3], &weights]
                    .map(|values| device.scattered_input(values.clone()));
            let by_state = |all: &poplar_sim::Tensor| {
                (0..cell.states()).map(|state| all.index(state).unwrap()).collect::<Vec<_>>()
            };
            let mut inputs = RecurrentInputs::new(x, r, by_state(&initial));
            inputs.vectors = (vectors > 0).then_some(given);
            inputs.mask = has_mask.then(|| {
                device.scattered_input(ArrayD::from_shape_fn(vec![steps, batch], |at| is_live(at[0], at[1])))
            });

            let layer = Recurrent::new(cell);
            let options = MatMulOptions::default();
            let states = layer.apply(&mut device.cx(), &inputs, options).unwrap();
            let of =
                layer.gradients(&mut device.cx(), &inputs, &states, &by_state(&gradients), options).unwrap();
            let stack = |parts: &[poplar_sim::Tensor], shape: &[usize]| {
                poplar_sim::Tensor::concat(parts, 0).unwrap().reshape(shape).unwrap()
            };
            let results = [
                stack(&states, weights.shape()),
                of.projected,
                of.recurrence,
                stack(&of.initial, initial.shape()),
            ];
            let run = device.run(&results.iter().chain(&of.vectors).collect::<Vec<_>>());
            assert!(
                steps == 0
                    || run
                        .profile
                        .steps
                        .iter()
                        .any(|step| step.name == "multiply" && step.runs == steps as u64),
                "it is a loop"
            );

            let exact = values.map(|values| values.mapv(f64::from));
            assert_close(&run.outputs[0], &on_host(cell, &exact, is_live), 1e-5);
            for (position, gradient) in run.outputs[1..].iter().enumerate() {
                check_slope(gradient, &exact[position], |nudged| {
                    let mut inputs = exact.clone();
                    inputs[position] = nudged.clone();
                    (on_host(cell, &inputs, is_live) * weights.mapv(f64::from)).sum()
                });
            }
        }
    }
}

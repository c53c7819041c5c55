//! Branches, loops and scans.

use popart_ir::ndarray::{Array1, Array2, Axis, arr0, arr1};
use popart_ir::{Array, Builder, Ir};
use poplar_sim::DType;
use test_device::{TILE_COUNTS, random};

use crate::{assert_close, eval, ints, model_of, named, options, run_with};

/// A graph within a scope of its own, whose inputs have these names. Their types do not matter.
pub(crate) fn body(
    scope: &str,
    inputs: &[&str],
    outputs: impl FnOnce(&mut Builder) -> Vec<String>,
) -> Builder {
    let mut body = Builder::new(16);
    for name in inputs {
        body.input(name, DType::F32, &[]);
    }
    body.scope(scope, outputs).iter().for_each(|output| body.output(output));
    body
}

fn kinds(model: &popart_ir::Model, inputs: &[Array]) -> Vec<&'static str> {
    Ir::prepare(model, &options(4), &named(inputs)).unwrap().ops().map(|(_, kind)| kind).collect()
}

#[test]
fn a_branch_is_taken_on_the_device_and_sees_outer_values() {
    for (condition, half) in [(true, false), (false, false), (true, true)] {
        let inputs = [arr0(condition).into(), arr1(&[1.0_f32, -2.0]).into()];
        let model = model_of(16, &inputs, |b| {
            let doubled = b.op("Add", ["b", "b"]).add();
            let then = body("then", &[], |b| vec![b.op("Mul", [&doubled, "b"]).add()]);
            let otherwise = body("else", &[], |_| vec!["b".into()]);
            b.op("If", ["a"]).attribute("then_branch", then).attribute("else_branch", otherwise).add()
        });
        let model = model.unwrap();
        assert!(kinds(&model, &inputs).contains(&"If"));
        assert_eq!(
            run_with(&model, options(37).half(half), &named(&inputs)).unwrap(),
            [if condition { arr1(&[2.0_f32, 8.0]).into() } else { inputs[1].clone() }]
        );
    }
}

/// Swaps two values and adds them, for at most `a` iterations and while the sum is below 100.
fn fibonacci(b: &mut Builder, limit: &str, is_conditional: bool, stacks: bool) -> String {
    let step = body("step", &["i", "on", "x", "y"], |b| {
        let sum = b.op("Add", ["x", "y"]).add();
        let bound = b.initializer("bound", arr0(100.0_f32));
        [b.op("Less", [&sum, &bound]).add(), "y".into(), sum.clone()]
            .into_iter()
            .chain(stacks.then_some(sum))
            .collect()
    });
    let start = if is_conditional { b.initializer("start", arr0(true)) } else { String::new() };
    let node = b.op("Loop", [limit, &start, "b", "b"]).attribute("body", step).name("fibonacci");
    if stacks { node.add_with_outputs::<3>()[2].clone() } else { node.add_with_outputs::<2>()[1].clone() }
}

#[test]
fn a_loop_ends_by_its_count_or_its_condition() {
    for (limit, is_conditional, expected) in [
        (4_i64, false, 8.0_f32),
        (13, false, 610.0),
        (13, true, 144.0),
        (4, true, 8.0),
        (0, true, 1.0),
        (-1, false, 1.0),
    ] {
        let inputs = [arr0(limit).into(), arr0(1.0_f32).into()];
        let model = model_of(16, &inputs, |b| fibonacci(b, "a", is_conditional, false)).unwrap();
        assert!(Ir::prepare(&model, &options(4), &[]).is_ok(), "the count is not bound");
        assert_eq!(run_with(&model, options(4), &named(&inputs)).unwrap(), [arr0(expected).into()]);
    }
}

#[test]
fn a_stack_is_as_long_as_the_loop_runs() {
    let stack = |limit: i64, is_conditional| {
        eval(16, &[arr0(limit).into(), arr0(1.0_f32).into()], |b| fibonacci(b, "a", is_conditional, true))
    };
    assert_eq!(
        [stack(4, false).unwrap(), stack(0, false).unwrap()],
        [arr1(&[2.0_f32, 3.0, 5.0, 8.0]).into(), Array1::<f32>::zeros(0).into()]
    );
    assert_eq!(stack(4, true).unwrap(), stack(4, false).unwrap());
    assert!(stack(1000, true).unwrap().shape()[0] < 20, "the condition ends it");
}

#[test]
fn a_loop_whose_shapes_follow_its_counter_is_unrolled() {
    let inputs = [arr1(&[1.0_f32, 2.0, 3.0]).into()];
    let model = model_of(16, &inputs, |b| {
        let zero = ints(b, "zero", &[0]);
        let count = b.initializer("count", arr0(3_i64));
        let step = body("step", &["i", "on", "all"], |b| {
            let end = b.op("Unsqueeze", ["i", &zero]).add();
            let prefix = b.op("Slice", ["a", &zero, &end]).add();
            vec!["on".into(), b.op("Concat", ["all", &prefix]).attribute("axis", 0).add()]
        });
        b.op("Loop", [&count, "", "a"]).attribute("body", step).add()
    });
    let model = model.unwrap();
    assert!(!kinds(&model, &inputs).contains(&"Loop"));
    assert_eq!(
        run_with(&model, options(4), &named(&inputs)).unwrap(),
        [arr1(&[1.0_f32, 2.0, 3.0, 1.0, 1.0, 2.0]).into()]
    );
}

#[test]
fn a_scan_steps_along_any_axis_and_so_does_its_gradient() {
    let scan = |b: &mut Builder| {
        let step = body("step", &["sum", "item"], |b| vec![b.op("Add", ["sum", "item"]).add(); 2]);
        let node =
            b.op("Scan", ["b", "a"]).name("totals").attribute("body", step).attribute("num_scan_inputs", 1);
        let along = node.attribute("scan_input_axes", [-1]).attribute("scan_output_axes", [1]);
        along
            .attribute("scan_input_directions", [1])
            .attribute("scan_output_directions", [1])
            .add_with_outputs::<2>()[1]
            .clone()
    };
    for ([rows, steps], tiles) in [[3, 211], [1009, 5], [2, 0], [37, 13]].into_iter().zip(TILE_COUNTS) {
        let values = random(1, &[rows, steps]);
        let inputs = [values.clone().into(), Array1::<f32>::zeros(rows).into()];
        let expected = Array2::from_shape_fn((rows, steps), |(row, step)| {
            values.index_axis(Axis(0), row).iter().skip(step).map(|&x| f64::from(x)).sum()
        });
        assert_close(
            &run_with(&model_of(16, &inputs, scan).unwrap(), options(tiles), &named(&inputs)).unwrap()[0],
            &expected.into_dyn(),
            1e-5,
        );
    }
    crate::gradients::check(&[&[2, 5], &[2]], scan);
}

#[test]
fn each_iteration_draws_other_random_numbers() {
    let drawn = eval(16, &[arr0(3_i64).into()], |b| {
        let step = body("step", &["i", "on"], |b| {
            vec!["on".into(), b.op("RandomNormal", [""; 0]).attribute("shape", [1]).add()]
        });
        b.op("Loop", ["a", ""]).attribute("body", step).add()
    });
    let drawn: Vec<_> = drawn.unwrap().to_f64().into_iter().collect();
    assert!(drawn[0] != drawn[1] && drawn[1] != drawn[2], "{drawn:?}");
}

#[test]
fn a_body_hides_no_name_of_the_graph_around_it() {
    let result = eval(16, &[arr0(true).into(), arr0(3.0_f32).into()], |b| {
        let outer = b.op("Add", ["b", "b"]).add();
        let mut branch = b.body();
        let inner = branch.op("Add", [&outer, "b"]).add();
        let product = branch.op("Mul", [inner, outer]).add();
        branch.output(&product);
        b.op("If", ["a"]).attribute("then_branch", branch.clone()).attribute("else_branch", branch).add()
    });
    assert_eq!(result.unwrap(), arr0(54.0_f32).into());
}

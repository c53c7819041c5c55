use poplar_sim::half::f16;
use poplar_sim::ndarray::{ArrayD, Axis};
use poplar_sim::{DType, Data};
use popops::{ReduceOp, reduce, reduce_as};
use proptest::prelude::*;
use test_device::{Device, assert_close, error_of, halves, random, seeded};

fn fold_axes<T: Copy>(values: ArrayD<T>, axes: &[usize], identity: T, combine: fn(T, T) -> T) -> ArrayD<T> {
    axes.iter()
        .rev()
        .fold(values, |values, &axis| values.fold_axis(Axis(axis), identity, |&a, &b| combine(a, b)))
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn reductions_match_a_host_loop(shape in crate::shapes(), tiles in crate::tile_counts(), mask: u8, kind in 0..7) {
        let axes: Vec<_> = (0..shape.len()).filter(|axis| mask >> axis & 1 == 1).collect();
        let count: usize = axes.iter().map(|&axis| shape[axis]).product();
        let values = random(3, &shape);
        let mut device = Device::new(tiles);
        let exact = values.mapv(f64::from);
        let whole = values.mapv(|value| (value * 127.0) as i64);
        let (input, op): (Data, _) = match kind {
            0 => (values.into(), ReduceOp::Sum),
            1 => (halves(&values).into(), ReduceOp::Mean),
            2 => (halves(&values).into(), ReduceOp::Max),
            3 => (values.into(), ReduceOp::Min),
            4 => ((values / 64.0 + 1.0).into(), ReduceOp::Product),
            5 => (whole.mapv(|value| value << 40 | 1).into(), ReduceOp::Sum),
            _ => (whole.mapv(|value| value.abs() as i8).into(), if count > 0 { ReduceOp::Mean } else { ReduceOp::Sum }),
        };
        let x = device.scattered_input(input);
        let out = reduce(&mut device.cx(), &x, &axes, op).unwrap();
        let result = device.eval(&out);
        match kind {
            0 => assert_close(&result, &fold_axes(exact, &axes, 0.0, |a, b| a + b), 1e-4),
            1 => assert_close(&result, &(fold_axes(exact, &axes, 0.0, |a, b| a + b) / count as f64), 1e-3),
            2 => assert_close(&result, &fold_axes(exact, &axes, f64::NEG_INFINITY, f64::max), 0.0),
            3 => assert_close(&result, &fold_axes(exact, &axes, f64::INFINITY, f64::min), 0.0),
            4 => assert_close(&result, &fold_axes(exact / 64.0 + 1.0, &axes, 1.0, |a, b| a * b), 1e-3),
            5 => prop_assert_eq!(result, fold_axes(whole.mapv(|value| value << 40 | 1), &axes, 0, |a, b| a + b).into()),
            _ => prop_assert_eq!(result, fold_axes(whole.mapv(i64::abs), &axes, 0, |a, b| a + b).mapv(|sum| (sum / count.max(1) as i64) as i8).into()),
        }
    }
}

#[test]
fn a_long_reduction_is_spread_and_gathers_nothing_large() {
    for (shape, axis) in [([1, 600_000], 1), ([3, 200_000], 1), ([200_000, 3], 0)] {
        let mut device = Device::new(1472);
        let x = device.input(Data::scalar(f16::ONE).splat(&shape).unwrap());
        let out = reduce_as(&mut device.cx(), &x, &[axis], ReduceOp::Sum, DType::F32).unwrap();
        let run = device.run(&[&out]);
        assert_eq!(run.outputs[0], vec![shape[axis] as f32; shape[1 - axis]].into());
        assert!(
            run.profile.memory.max_tile_bytes < 20_000 && run.profile.cycles.total < 4000,
            "{:?}",
            run.profile.cycles
        );
    }
}

#[test]
fn nan_wins_a_maximum_and_bad_axes_are_errors() {
    let mut device = Device::new(4);
    let x = device
        .scattered_input((0..500).map(|at| if at == 321 { f32::NAN } else { at as f32 }).collect::<Vec<_>>());
    assert!(error_of(reduce(&mut device.cx(), &x, &[0, 0], ReduceOp::Sum)).contains("not distinct axes"));
    assert!(
        error_of(reduce_as(&mut device.cx(), &x, &[0], ReduceOp::Sum, DType::I32))
            .contains("Sum of f32 as i32")
    );
    let out = reduce(&mut device.cx(), &x, &[0], ReduceOp::Max).unwrap();
    assert!(device.eval(&out).to_vec::<f32>().unwrap()[0].is_nan());
}

#[test]
fn large_shares_are_reduced_where_they_lie() {
    for (shape, axis, tiles) in
        [([40, 3000], 1, 4), ([41, 3001], 1, 7), ([3, 40_001], 1, 37), ([3001, 41], 0, 7)]
    {
        let values = random(1, &shape).mapv(|value| (value * 1000.0) as i32);
        let mut device = Device::new(tiles);
        let integers = device.input(values.view());
        let floats = device.input(values.mapv(|value| -value.abs() as f32 - 1.0));
        let sums = reduce(&mut device.cx(), &integers, &[axis], ReduceOp::Sum).unwrap();
        let maxima = reduce(&mut device.cx(), &floats, &[axis], ReduceOp::Max).unwrap();
        let run = device.run(&[&sums, &maxima]);
        let greatest =
            values.fold_axis(Axis(axis), f32::MIN, |most, value| most.max(-value.abs() as f32 - 1.0));
        assert_eq!(run.outputs, [values.sum_axis(Axis(axis)).into(), greatest.into()]);
        assert!(
            run.profile.exchange_bytes < if tiles == 4 { 1 } else { 4000 },
            "{shape:?}: {}",
            run.profile.exchange_bytes
        );
    }
}

#[test]
fn a_maximum_is_found_before_it_is_converted() {
    for tiles in [1, 2, 5] {
        let mut device = Device::new(tiles);
        let x = device.input([[-1_i32; 512], [5; 512]].concat());
        let max =
            popops::reduce_as(&mut device.cx(), &x, &[0], ReduceOp::Max, poplar_sim::DType::U64).unwrap();
        assert_eq!(device.eval(&max).to_vec::<u64>().unwrap(), [5]);
    }
}

#[test]
fn extremes_match_a_host_loop_and_keep_a_nan() {
    for (tiles, len, poison) in
        [(1, 1, None), (7, 500, None), (200, 9000, None), (200, 9000, Some(-f32::NAN))]
    {
        let mut values = random(len as u64, &[len]);
        values[len / 2] = poison.unwrap_or(values[len / 2]);
        let mut device = Device::new(tiles);
        let x = device.scattered_input(values.clone());
        let out = popops::extremes(&mut device.cx(), &x).unwrap();
        let found = device.eval(&out).to_vec::<f32>().unwrap();
        match poison {
            None => {
                assert_eq!(found, [f32::min, f32::max].map(|of| values.iter().copied().reduce(of).unwrap()))
            }
            Some(_) => assert!(found.iter().all(|end| end.is_nan())),
        }
    }
}

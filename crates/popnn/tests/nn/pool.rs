//! Pooling and its gradients against a plain host loop, on both executors.

use poplar_sim::ndarray::{ArrayD, Dimension, IxDyn, indices};
use poplar_sim::{DType, Data};
use poplin::Window;
use popnn::{Pool, PoolKind};
use proptest::prelude::*;
use proptest::sample::select;
use test_device::{Device, TILE_COUNTS, assert_close, halves, random, seeded};

const KINDS: [PoolKind; 5] =
    [PoolKind::Max, PoolKind::Sum, PoolKind::Average, PoolKind::AverageWithPadding, PoolKind::Lp(3.0)];

/// Inputs, taps, stride, dilation and padding along one dimension.
type Axis = (usize, usize, usize, usize, [i64; 2]);

/// The result and the gradient of `x`.
fn on_host(kind: PoolKind, axes: &[Axis], x: &ArrayD<f64>, gradient: &ArrayD<f64>) -> [ArrayD<f64>; 2] {
    let mut y = gradient.clone();
    let mut slopes = x * 0.0;
    for (at, &gradient) in gradient.indexed_iter() {
        let mut inside = Vec::new();
        let mut with_padding = 0.0;
        for tap in indices(axes.iter().map(|axis| axis.1).collect::<Vec<_>>()) {
            let places: Vec<_> = (0..axes.len())
                .map(|axis| (at[2 + axis] * axes[axis].2 + tap[axis] * axes[axis].3) as i64 - axes[axis].4[0])
                .collect();
            with_padding +=
                f64::from(places.iter().zip(axes).all(|(&place, axis)| place < axis.0 as i64 + axis.4[1]));
            if places.iter().zip(axes).all(|(place, axis)| (0..axis.0 as i64).contains(place)) {
                inside.push(IxDyn(
                    &at.slice()[..2]
                        .iter()
                        .copied()
                        .chain(places.iter().map(|&place| place as usize))
                        .collect::<Vec<_>>(),
                ));
            }
        }
        let values = || inside.iter().map(|place| x[place]);
        let divisor = match kind {
            PoolKind::Average => inside.len().max(1) as f64,
            PoolKind::AverageWithPadding => with_padding,
            _ => 1.0,
        };
        y[&at] = match kind {
            PoolKind::Max => values().fold(f64::NEG_INFINITY, f64::max),
            PoolKind::Lp(_) => values().map(|x| x.abs().powi(3)).sum::<f64>().cbrt(),
            _ => values().sum::<f64>() / divisor,
        };
        let winner = values().position(|x| x == y[&at]);
        for (number, place) in inside.iter().enumerate() {
            slopes[place] += gradient
                * match kind {
                    PoolKind::Max => f64::from(winner == Some(number)),
                    PoolKind::Lp(_) => x[place] * x[place].abs() / y[&at].powi(2).max(1e-30),
                    _ => 1.0 / divisor,
                };
        }
    }
    [y, slopes]
}

fn pool_of(kind: PoolKind, axes: &[Axis]) -> Pool {
    let window = |&(_, size, stride, dilation, [low, high]): &Axis| {
        Window::new(size).stride(stride).dilation(dilation).padding(low, high)
    };
    Pool::new(kind, &axes.iter().map(window).collect::<Vec<_>>())
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn pools_and_their_gradients_match_a_host_loop(
        outer in select(&[[1, 1], [1, 3], [2, 19], [3, 8], [0, 2]][..]),
        axes in prop::collection::vec((select(&[1_usize, 2, 5, 13, 211][..]), select(&[1_usize, 2, 2, 3, 3, 101][..]), 1..4_usize, 1..3_usize, [0..3_i64, 0..3_i64]), 1..4),
        kind in select(&KINDS[..]), tiles in select(&TILE_COUNTS[..]), ceil_mode: bool, is_half: bool, channels_last: bool,
    ) {
        let pool = pool_of(kind, &axes).ceil_mode(ceil_mode);
        let shape = outer.into_iter().chain(axes.iter().map(|axis| axis.0)).collect::<Vec<_>>();
        let result = pool.shape(DType::F32, &shape).unwrap_or(vec![usize::MAX / (1 << 24)]);
        prop_assume!(result.iter().chain(axes.iter().map(|axis| &axis.1)).product::<usize>().max(shape.iter().product()) < 60_000);
        let values = [random(1, &shape), random(2, &result)];
        let mut device = Device::new(tiles);
        let [x, gradient] = values.each_ref().map(|values| {
            let mut stored = values.clone();
            let last = if channels_last { shape.len() - 1 } else { 1 };
            stored.swap_axes(1, last);
            let tensor = device.scattered_input(if is_half { halves(&stored).into() } else { Data::from(stored) });
            let mut order: Vec<_> = (0..shape.len()).collect();
            order.swap(1, last);
            tensor.dim_shuffle(&order).unwrap()
        });
        let y = pool.apply(&mut device.cx(), &x).unwrap();
        let slopes = pool.input_gradient(&mut device.cx(), &x, &y, &gradient).unwrap();
        let expected = on_host(kind, &axes, &values[0].mapv(f64::from), &values[1].mapv(f64::from));
        for (actual, expected) in device.run(&[&y, &slopes]).outputs.iter().zip(&expected) {
            assert_close(actual, expected, if is_half { 4e-3 } else { 1e-4 });
        }
    }
}

#[test]
fn ceil_mode_keeps_a_last_window_only_if_it_begins_within_the_input() {
    let outputs = |axis: Axis| {
        pool_of(PoolKind::Max, &[axis]).ceil_mode(true).shape(DType::F32, &[1, 1, axis.0]).unwrap()[2]
    };
    assert_eq!(
        [(5, 2, 2, 1, [0, 0]), (4, 1, 2, 1, [0, 0]), (2, 3, 3, 1, [1, 1]), (2, 3, 2, 1, [0, 0])].map(outputs),
        [3, 2, 1, 1]
    );
}

#[test]
fn one_huge_window_is_spread() {
    let mut device = Device::new(1472);
    let mut values = ArrayD::zeros(vec![1, 1, 600, 600]);
    (values[[0, 0, 311, 7]], values[[0, 0, 500, 0]]) = (1.0_f32, 1.0);
    let x = device.input(values);
    let (max, position) =
        Pool::new(PoolKind::Max, &[Window::new(600); 2]).max_with_positions(&mut device.cx(), &x).unwrap();
    let run = device.run(&[&max.flatten(), &position.flatten()]);
    assert_eq!(run.outputs, [[1.0_f32].into(), [311 * 600 + 7].into()]);
    assert!(run.profile.memory.max_tile_bytes < 30_000);
}

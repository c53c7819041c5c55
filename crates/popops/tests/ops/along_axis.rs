//! Operations along one axis: sorting, arg-max, running sums, and gathers and scatters of elements and windows.

use poplar_sim::ndarray::{ArrayD, Axis, Dimension, Slice, array};
use poplar_sim::{DType, Data};
use popops::{ReduceOp, ScatterOp, SortOrder};
use proptest::prelude::*;
use test_device::{Device, assert_close, error_of, halves, random, seeded};

/// A shape and one of its axes.
fn lanes() -> impl Strategy<Value = (Vec<usize>, usize)> {
    let long = prop::sample::select(vec![vec![20_011], vec![3, 5003], vec![3001, 2]]);
    (
        prop_oneof![3 => crate::shapes().prop_filter("no axis", |shape| !shape.is_empty()), 1 => long],
        0..6_usize,
    )
        .prop_map(|(shape, axis)| (shape.clone(), axis % shape.len()))
}

/// Few different values, so that there are ties.
fn whole(seed: u64, shape: &[usize], bound: usize) -> ArrayD<i64> {
    random(seed, shape).mapv(|value| ((value * bound as f32).floor() as i64).min(bound as i64 - 1))
}

fn in_type(values: &ArrayD<i64>, kind: u8) -> Data {
    match kind % 4 {
        0 => values.mapv(|value| value as f32).into(),
        1 => halves(&values.mapv(|value| value as f32)).into(),
        2 => values.mapv(|value| value as i16).into(),
        _ => values.clone().into(),
    }
}

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn top_k_is_the_start_of_a_stable_sort((shape, axis) in lanes(), tiles in crate::tile_counts(), share in 0..4_usize, descending: bool, kind: u8) {
        let values = whole(1, &shape, 300);
        let len = shape[axis];
        let mut device = Device::new(tiles);
        let k = [len.min(1), len.min(5), len / 2, len][share];
        let (mut sorted, mut indices) = (values.clone(), values.clone());
        for (mut lane, mut order) in sorted.lanes_mut(Axis(axis)).into_iter().zip(indices.lanes_mut(Axis(axis))) {
            let mut pairs: Vec<_> = lane.iter().copied().zip(0..).collect();
            pairs.sort_by_key(|&(value, _)| if descending { -value } else { value });
            pairs.into_iter().enumerate().for_each(|(at, pair)| (lane[at], order[at]) = pair);
        }
        let [sorted, indices] = [sorted, indices].map(|all| all.slice_axis(Axis(axis), Slice::from(..k)).to_owned());
        let x = device.scattered_input(in_type(&values, kind));
        let top = popops::top_k(&mut device.cx(), &x, axis, k, if descending { SortOrder::Descending } else { SortOrder::Ascending }).unwrap();
        prop_assert_eq!(device.run(&[&top.values, &top.indices]).outputs, [in_type(&sorted, kind), indices.into()]);
    }

    #[test]
    fn arg_max_finds_the_first_and_one_hot_marks_it((shape, axis) in lanes(), tiles in crate::tile_counts(), kind: u8) {
        prop_assume!(shape[axis] > 0);
        let values = whole(2, &shape, 20);
        let mut device = Device::new(tiles);
        let first = |sign: i64| values.map_axis(Axis(axis), |lane| (0..lane.len()).min_by_key(|&at| sign * lane[at]).unwrap() as i64);
        let greatest = first(-1).insert_axis(Axis(axis));
        let marks = ArrayD::from_shape_fn(&*shape, |at| greatest.broadcast(&*shape).unwrap()[&at] == at[axis] as i64);
        let x = device.scattered_input(in_type(&values, kind));
        let [max, min] = [popops::arg_max, popops::arg_min].map(|find| find(&mut device.cx(), &x, axis).unwrap());
        let hot = popops::one_hot(&mut device.cx(), &max, axis, shape[axis]).unwrap();
        prop_assert_eq!(device.run(&[&max, &min, &hot]).outputs, [first(-1).into(), first(1).into(), marks.into()]);
    }

    #[test]
    fn running_totals_match_a_host_loop((shape, axis) in lanes(), tiles in crate::tile_counts(), exclusive: bool, is_product: bool) {
        let mut device = Device::new(tiles);
        let (op, floats) = if is_product { (ReduceOp::Product, random(3, &shape) / 64.0 + 1.0) } else { (ReduceOp::Sum, random(3, &shape)) };
        let integers = whole(4, &shape, 1000).mapv(|value| value << 33 | 1);
        fn scan<T: Copy>(mut values: ArrayD<T>, axis: usize, exclusive: bool, start: T, step: impl Fn(T, T) -> T) -> ArrayD<T> {
            for lane in values.lanes_mut(Axis(axis)) {
                lane.into_iter().fold(start, |before, value| {
                    let after = step(before, *value);
                    *value = if exclusive { before } else { after };
                    after
                });
            }
            values
        }
        let inputs = [device.scattered_input(floats.clone()), device.scattered_input(integers.clone())];
        let cumulative = if exclusive { popops::cumulative_exclusive } else { popops::cumulative };
        let [of_floats, of_integers] = inputs.map(|x| cumulative(&mut device.cx(), &x, axis, op).unwrap());
        let run = device.run(&[&of_floats, &of_integers]);
        assert_close(&run.outputs[0], &scan(floats.mapv(f64::from), axis, exclusive, is_product.into(), |a, b| if is_product { a * b } else { a + b }), 1e-4);
        prop_assert_eq!(&run.outputs[1], &scan(integers, axis, exclusive, is_product.into(), if is_product { i64::wrapping_mul } else { i64::wrapping_add }).into());
    }

    #[test]
    fn gathers_and_scatters_match_a_host_loop(
        (shape, axis) in lanes(), tiles in crate::tile_counts(), lookups in prop::sample::select(vec![0, 1, 5, 503]), per_element: bool, op in 0..4_usize, kind: u8,
    ) {
        let mut reach = shape.clone();
        reach[axis] = lookups;
        prop_assume!(shape[axis] > 0 && reach.iter().product::<usize>() < 40_000);
        let table = whole(5, &shape, 50);
        let updates = whole(6, &reach, 3);
        let mut device = Device::new(tiles);
        let indices = whole(7, if per_element { &reach } else { &reach[axis..=axis] }, shape[axis]);
        let (mut gathered, mut scattered) = (updates.clone(), table.clone());
        for (at, &update) in updates.indexed_iter() {
            let mut entry = at.clone();
            entry[axis] = if per_element { indices[at.slice()] } else { indices[at[axis]] }.rem_euclid(shape[axis] as i64) as usize;
            gathered[&at] = table[&entry];
            scattered[&entry] = [update, scattered[&entry] + update, scattered[&entry].max(update), scattered[&entry].min(update)][op];
        }
        let op = [ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min].get(op.wrapping_sub(1)).map_or(ScatterOp::Replace, |&op| ScatterOp::Reduce(op));
        let [table, updates, indices] = [in_type(&table, kind), in_type(&updates, kind), indices.into()].map(|values| device.scattered_input(values));
        let read = if per_element { popops::gather_elements } else { popops::gather }(&mut device.cx(), &table, &indices, axis).unwrap();
        let written = if per_element { popops::scatter_elements } else { popops::scatter }(&mut device.cx(), &table, &indices, axis, &updates, op).unwrap();
        prop_assert_eq!(device.run(&[&read, &written]).outputs, [in_type(&gathered, kind), in_type(&scattered, kind)]);
    }

    #[test]
    fn a_dynamic_window_is_a_slice((shape, axis) in lanes(), tiles in crate::tile_counts(), bounds: [usize; 2]) {
        let [a, b] = bounds.map(|bound| bound % (shape[axis].min(600) + 1));
        let values = random(8, &shape);
        let window = Slice::from(a.min(b)..a.max(b));
        let mut device = Device::new(tiles);
        let slice = values.slice_axis(Axis(axis), window).to_owned();
        let mut updated = values.clone();
        updated.slice_axis_mut(Axis(axis), window).assign(&-&slice);
        let [x, offset, update] = [values.into(), Data::scalar(a.min(b) as u32), (-&slice).into()].map(|values| device.scattered_input(values));
        let read = popops::dynamic_slice(&mut device.cx(), &x, &offset, axis, a.abs_diff(b)).unwrap();
        let written = popops::dynamic_update(&mut device.cx(), &x, &offset, axis, &update).unwrap();
        prop_assert_eq!(device.run(&[&read, &written]).outputs, [slice.into(), updated.into()]);
    }
}

#[test]
fn nan_is_the_greatest_and_a_window_must_exist() {
    let mut device = Device::new(4);
    let x = device.input([1.0, f32::NAN, f32::INFINITY, -0.0, 0.0]);
    let sorted = popops::sort(&mut device.cx(), &x, 0, SortOrder::Descending).unwrap().indices;
    let greatest = popops::arg_max(&mut device.cx(), &x, 0).unwrap();
    assert_eq!(
        device.run(&[&sorted, &greatest]).outputs,
        [array![1_i64, 2, 0, 3, 4].into(), Data::scalar(1_i64)]
    );
    for (offset, problem) in [(-1, "position -1 is negative"), (3, "index 3 is out of range")] {
        let mut device = Device::new(4);
        let x = device.input([1, 2, 3, 4]);
        let offset = device.input([offset]);
        let window = popops::dynamic_slice(&mut device.cx(), &x, &offset, 0, 2).unwrap();
        assert!(error_of(device.try_run(&[&window])).contains(problem));
    }
}

#[test]
fn a_long_axis_is_never_gathered_onto_one_tile() {
    const LEN: usize = 300_007;
    type Build = fn(
        &mut poplar_sim::Cx<'_>,
        &poplar_sim::Tensor,
        &poplar_sim::Tensor,
    ) -> poplar_sim::Result<poplar_sim::Tensor>;
    let operations: [Build; 6] = [
        |cx, x, _| popops::arg_max(cx, x, 0),
        |cx, x, _| Ok(popops::top_k(cx, x, 0, 10, SortOrder::Descending)?.values),
        |cx, x, _| Ok(popops::sort(cx, x, 0, SortOrder::Ascending)?.values),
        |cx, x, _| popops::cumulative(cx, x, 0, ReduceOp::Sum),
        |cx, x, indices| popops::gather_elements(cx, x, indices, 0),
        |cx, x, indices| popops::scatter(cx, x, indices, 0, x, ScatterOp::Replace),
    ];
    for (number, operation) in operations.into_iter().enumerate() {
        let mut device = Device::new(1472);
        let [x, indices] =
            [DType::F32, DType::I32].map(|dtype| device.input(Data::zeros(dtype, &[LEN]).unwrap()));
        operation(&mut device.cx(), &x, &indices).unwrap();
        let bytes = device.graph.compile(&[device.program]).unwrap().profile().memory.max_tile_bytes;
        assert!(
            bytes < LEN as u64 * 4 / if number < 4 { 40 } else { 3 },
            "operation {number} needs {bytes} B on a tile"
        );
    }
}

#[test]
fn iota_counts_only_as_far_as_its_type() {
    use poplar_sim::DType::{F16, I8, U8};
    for (dtype, most) in [(U8, 256), (I8, 128), (F16, 2049)] {
        let fits = |len| popops::iota(&mut Device::new(1).cx(), dtype, len).is_ok();
        assert!(fits(most) && !fits(most + 1));
    }
}

use poplar_sim::half::f16;
use poplar_sim::ndarray::{ArrayD, Axis};
use poplar_sim::{DType, Data, Target};
use popops::{GatherPlan, gather};
use proptest::prelude::*;
use test_device::{Device, assert_close, error_of, random, seeded};

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_gather_and_its_reverse_match_the_host(
        shape in crate::shapes(), tiles in crate::tile_counts(), axis: usize, picks in prop::collection::vec(any::<u16>(), 0..40), planned: bool,
    ) {
        prop_assume!(!shape.is_empty() && shape[axis % shape.len()] > 0);
        let axis = axis % shape.len();
        let values = random(4, &shape);
        let mut device = Device::new(tiles);
        let positions: Vec<usize> = picks.iter().map(|&pick| pick as usize % shape[axis]).collect();
        let signed = positions.iter().zip(&picks).map(|(&at, pick)| at as i32 - if pick % 3 == 0 { shape[axis] as i32 } else { 0 });
        let indices = device.scattered_input(signed.collect::<Vec<_>>());
        let plan = GatherPlan::new(&device.graph, DType::F32, &shape, axis, picks.len()).unwrap();
        let table = if planned { plan.create_table(&device.graph, "table").unwrap() } else { device.scattered_input(values.view()) };
        device.graph.set_initial_value(&table, values.view()).unwrap();
        let out = plan.build(&mut device.cx(), &table, &indices).unwrap();
        let scattered = plan.scatter_sum(&mut device.cx(), &indices, &out).unwrap();
        let mut sums = values.mapv(f64::from);
        sums.axis_iter_mut(Axis(axis)).enumerate().for_each(|(at, mut slice)| slice *= positions.iter().filter(|&&pick| pick == at).count() as f64);
        let run = device.run(&[&out, &scattered]);
        prop_assert_eq!(&run.outputs[0], &values.select(Axis(axis), &positions).into());
        assert_close(&run.outputs[1], &sums, 1e-6);
    }
}

#[test]
fn an_embedding_is_spread_evenly_and_costs_what_was_planned() {
    let mut device = Device::new(1472);
    let plan = GatherPlan::new(&device.graph, DType::F32, &[50_000, 256], 0, 200).unwrap();
    let table = plan.create_table(&device.graph, "table").unwrap();
    let indices = device.input(vec![0_i64; 200]);
    plan.build(&mut device.cx(), &table, &indices).unwrap();
    let profile = device.graph.compile(&[device.program]).unwrap().profile().clone();
    assert!(profile.memory.max_tile_bytes < 50_000 * 256 * 4 / 1472 + 20_000);
    assert!(
        profile.cycles.total.abs_diff(plan.cycles()) < plan.cycles() / 10,
        "{:?} against {}",
        profile.cycles,
        plan.cycles()
    );
}

#[test]
fn many_lookups_are_split_over_time_to_fit() {
    let mut target = Target::ipu2().with_tiles_per_ipu(16);
    target.tile_bytes = 60_000;
    let mut device = Device::on(target);
    let picks: Vec<i64> = (0..10_000).map(|at| at * 7919 % 100_000).collect();
    let table = device.input((0..100_000).collect::<Vec<i32>>());
    let indices = device.input(picks.clone());
    let plan = GatherPlan::new(&device.graph, DType::I32, table.shape(), 0, picks.len()).unwrap();
    let out = plan.build(&mut device.cx(), &table, &indices).unwrap();
    let run = device.run(&[&out]);
    assert_eq!(run.outputs[0], picks.iter().map(|&pick| pick as i32).collect::<Vec<_>>().into());
    assert!(run.profile.steps.iter().filter(|step| step.name == "lookup").count() > 1);
}

#[test]
fn indices_take_the_place_of_the_axis_and_must_be_in_range() {
    let looked_up = |indices: Data| {
        let mut device = Device::new(4);
        let table = device.input([-0.0_f32, 1.0, 2.0]);
        let indices = device.input(indices);
        let out = gather(&mut device.cx().scope("embedding"), &table, &indices, 0)?;
        device.try_run(&[&out]).map(|mut run| run.outputs.remove(0))
    };
    assert_eq!(looked_up(Data::scalar(0_u8)).unwrap(), Data::scalar(-0.0_f32));
    assert_eq!(looked_up(ArrayD::from_elem(&[2, 1][..], -1_i64).into()).unwrap().shape(), [2, 1]);
    let message = error_of(looked_up([1, -4].into()));
    assert!(
        message.starts_with("embedding/lookup: tile ")
            && message.ends_with("index -4 is out of range for an axis of size 3")
    );
    assert!(error_of(looked_up([u64::MAX].into())).contains("index 18446744073709551615"));
    assert!(error_of(looked_up([1.0_f32].into())).contains("must be integers"));
}

#[test]
fn a_scatter_that_is_split_over_time_keeps_its_sums() {
    let mut target = Target::ipu2().with_tiles_per_ipu(4);
    target.tile_bytes = 10_000;
    let mut device = Device::on(target);
    let ones = device.input(vec![f16::ONE; 3001]);
    let indices = device.input((0..3001).map(|at| at % 5).collect::<Vec<i32>>());
    let plan = GatherPlan::new(&device.graph, DType::F16, &[6], 0, 3001).unwrap();
    let counts = plan.scatter_sum(&mut device.cx(), &indices, &ones).unwrap();
    let run = device.run(&[&counts]);
    assert_eq!(run.outputs[0], [601.0, 600.0, 600.0, 600.0, 600.0, 0.0].map(f16::from_f32).into());
    assert!(run.profile.steps.iter().filter(|step| step.name == "scatter").count() > 1);
}

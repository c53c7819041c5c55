//! Products against a plain host loop, and plans against the profiles that they lead to.

use poplar_sim::half::f16;
use poplar_sim::ndarray::{Array3, ArrayD};
use poplar_sim::{DType, Data, Profile, Target, Tensor};
use poplin::{MatMulOptions, MatMulParams, MatMulPlan, matmul, matmul_with};
use proptest::prelude::*;
use test_device::{Device, TILE_COUNTS, assert_close, error_of, halves, random, seeded};

fn host_product(lhs: &ArrayD<f32>, rhs: &ArrayD<f32>) -> ArrayD<f64> {
    let (&[groups, m, k], n) = (lhs.shape(), rhs.shape()[2]) else {
        panic!("operands have three dimensions")
    };
    let sum = |(g, row, column)| {
        (0..k).map(|step| f64::from(lhs[[g, row, step]]) * f64::from(rhs[[g, step, column]])).sum()
    };
    Array3::from_shape_fn((groups, m, n), sum).into_dyn()
}

fn typed(values: &ArrayD<f32>, dtype: DType) -> Data {
    if dtype == DType::F16 { halves(values).into() } else { values.view().into() }
}

/// Multiplies random operands, checks the values, and returns the plan and the profile.
fn check(
    mut device: Device,
    dtype: DType,
    [groups, m, k, n]: [usize; 4],
    options: MatMulOptions,
    created: bool,
    tolerance: f64,
) -> (MatMulPlan, Profile) {
    let params = MatMulParams::new(dtype, m, k, n).groups(groups).created_operands(created, created);
    let plan = MatMulPlan::new(&device.graph, params, options).unwrap();
    let lhs = random(1, &[groups, m, k]);
    let rhs = random(2, &[groups, k, n]);
    let operands: [Tensor; 2] = if created {
        let operands =
            [plan.create_lhs(&device.graph, "lhs").unwrap(), plan.create_rhs(&device.graph, "rhs").unwrap()];
        operands.iter().zip([&lhs, &rhs]).for_each(|(tensor, values)| {
            device.graph.set_initial_value(tensor, typed(values, dtype)).unwrap()
        });
        operands
    } else {
        let transposed = device.scattered_input(typed(&rhs.clone().permuted_axes(vec![0, 2, 1]), dtype));
        [device.scattered_input(typed(&lhs, dtype)), transposed.dim_shuffle(&[0, 2, 1]).unwrap()]
    };
    let out = plan.build(&mut device.cx(), &operands[0], &operands[1]).unwrap();
    let run = device.run(&[&out]);
    assert_close(&run.outputs[0], &host_product(&lhs, &rhs), tolerance);
    (plan, run.profile)
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn products_match_the_host(
        groups in prop::sample::select(vec![1, 1, 2, 5]),
        sides in prop::array::uniform3(prop::sample::select(vec![0, 1, 1, 2, 3, 7, 16, 17, 33, 64, 101])),
        tiles in prop::sample::select(&TILE_COUNTS[..]),
        types in prop::sample::select(vec![(DType::F32, DType::F32, 1e-5), (DType::F16, DType::F32, 1e-3), (DType::F16, DType::F16, 2e-2)]),
        proportion in prop::sample::select(vec![0.6, 0.004]),
        created: bool,
    ) {
        let options = MatMulOptions::default().partials(types.1).memory_proportion(proportion);
        check(Device::new(tiles), types.0, [groups, sides[0], sides[1], sides[2]], options, created, types.2);
    }
}

#[test]
fn a_tight_budget_is_met_by_a_loop() {
    let options = MatMulOptions::default().memory_proportion(0.008);
    let (plan, profile) = check(Device::new(4), DType::F16, [1, 1001, 24, 24], options, true, 2e-3);
    assert!(!plan.is_over_budget() && plan.to_string().contains("passes over m"), "{plan}");
    assert!(profile.steps.iter().any(|step| step.name == "multiply" && step.runs > 1));
}

fn planned(target: Target, params: MatMulParams, options: MatMulOptions) -> (MatMulPlan, Profile) {
    let mut device = Device::on(target);
    let plan = MatMulPlan::new(&device.graph, params, options).unwrap();
    let lhs = plan.create_lhs(&device.graph, "lhs").unwrap();
    let rhs = plan.create_rhs(&device.graph, "rhs").unwrap();
    plan.build(&mut device.cx(), &lhs, &rhs).unwrap();
    (plan, device.graph.compile(&[device.program]).unwrap().profile().clone())
}

#[test]
fn a_plan_predicts_its_profile() {
    let problems = [
        (1, 128, 384, 1536),
        (12, 128, 32, 128),
        (1, 1, 4096, 1000),
        (1, 2048, 2048, 2048),
        (1, 3001, 517, 1999),
    ];
    for (dtype, proportion) in [(DType::F32, 0.6), (DType::F16, 0.6), (DType::F32, 0.15)] {
        for (groups, m, k, n) in problems {
            let params = MatMulParams::new(dtype, m, k, n).groups(groups);
            let (plan, profile) =
                planned(Target::ipu2(), params, MatMulOptions::default().memory_proportion(proportion));
            assert!(
                profile.cycles.total.abs_diff(plan.cycles()) <= plan.cycles() / 10,
                "{plan}, but {:?}",
                profile.cycles
            );
            assert!(profile.flops >= (2 * groups * m * k * n) as u64 && !plan.is_over_budget(), "{plan}");
        }
    }
}

#[test]
fn options_trade_memory_and_precision_for_cycles() {
    let profile =
        |dtype, options| planned(Target::ipu2(), MatMulParams::new(dtype, 2048, 2048, 2048), options).1;
    let default = MatMulOptions::default();
    let roomy = profile(DType::F32, default);
    let tight = profile(DType::F32, default.memory_proportion(0.1));
    assert!(
        tight.memory.max_tile_bytes < roomy.memory.max_tile_bytes && tight.cycles.total > roomy.cycles.total
    );
    let mixed = profile(DType::F16, default);
    let half = profile(DType::F16, default.partials(DType::F16));
    assert!(half.cycles.total < mixed.cycles.total && mixed.cycles.total < roomy.cycles.total);
    // No plan can beat the AMP units' peak of 16 multiply-adds per tile and cycle.
    assert!(roomy.cycles.compute > 2048_u64.pow(3) / 16 / 1472);

    let (smallest, _) = planned(
        Target::ipu2(),
        MatMulParams::new(DType::F32, 512, 512, 512),
        default.memory_proportion(1e-6),
    );
    assert!(smallest.is_over_budget());
}

#[test]
fn half_partials_are_rounded_once_for_each_sixteen_inputs() {
    // 2048 + 1 rounds back to 2048, so ones count only if several arrive in the same pass.
    let product = |ones: &[usize], partials| {
        let mut device = Device::new(1);
        let row: Vec<_> = (0..64)
            .map(|at| f16::from_f32(if at == 0 { 2048.0 } else { f32::from(ones.contains(&at)) }))
            .collect();
        let lhs = device.input(row).reshape(&[1, 64]).unwrap();
        let rhs = device.input(vec![f16::ONE; 64]).reshape(&[64, 1]).unwrap();
        let out =
            matmul_with(&mut device.cx(), &lhs, &rhs, MatMulOptions::default().partials(partials)).unwrap();
        device.eval(&out).to_vec::<f16>().unwrap()[0].to_f32()
    };
    assert_eq!(
        [product(&[16, 32], DType::F32), product(&[16, 32], DType::F16), product(&[16, 17], DType::F16)],
        [2050.0, 2048.0, 2050.0]
    );
}

#[test]
fn integers_multiply_exactly_and_mismatches_are_errors() {
    let mut device = Device::new(37);
    let values = Array3::from_shape_fn((2, 9, 9), |(g, row, column)| {
        (1_i64 << 28) + (g * 81 + row * 9 + column) as i64
    });
    let x = device.scattered_input(values.view());
    let floats = device.input(random(0, &[2, 9, 9]));
    assert!(
        error_of(matmul(&mut device.cx(), &x, &x.slice(1, 0..8).unwrap()))
            .contains("cannot multiply i64[2, 9, 9] by i64[2, 8, 9]")
    );
    assert!(error_of(matmul(&mut device.cx(), &x, &floats)).contains("not f32[2, 9, 9]"));
    assert!(
        error_of(matmul_with(&mut device.cx(), &x, &x, MatMulOptions::default().memory_proportion(0.0)))
            .contains("above 0")
    );
    let out = matmul(&mut device.cx(), &x, &x).unwrap();
    let sum =
        |(g, row, column)| (0..9).map(|step| values[[g, row, step]] * values[[g, step, column]]).sum::<i64>();
    assert_eq!(device.eval(&out), Array3::from_shape_fn((2, 9, 9), sum).into());
}

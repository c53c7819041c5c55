//! Sparse products against dense ones on the host, and plans against profiles.

use poplar_sim::ndarray::{Array2, ArrayD};
use poplar_sim::{DType, Target};
use poplin::{MatMulOptions, MatMulParams, MatMulPlan};
use popsparse::{Pattern, Product, SampledParams, SampledPlan, SparseMatrix, StaticParams, StaticPlan};
use proptest::prelude::*;
use proptest::sample::select;
use test_device::{Device, TILE_COUNTS, assert_close, error_of, random, seeded};

use crate::{tolerance, typed};

/// Blocks are present at random, and with `skewed` the first row and column are full too.
fn random_pattern(grid: [usize; 2], block: [usize; 2], density: f32, skewed: bool) -> Pattern {
    let chance = random(7, &grid);
    let positions = (0..grid[0] * grid[1]).map(|at| [at / grid[1], at % grid[1]]);
    crate::pattern(
        grid,
        block,
        &positions
            .filter(|position| chance[&position[..]].abs() < density || (skewed && position.contains(&0)))
            .collect::<Vec<_>>(),
    )
}

fn matrix(values: &ArrayD<f32>) -> Array2<f64> {
    values.mapv(f64::from).into_dimensionality().unwrap()
}

fn patterns() -> impl Strategy<Value = Pattern> {
    let blocks = select(vec![[1, 1], [1, 1], [4, 4], [8, 8], [16, 16], [2, 3]]);
    (
        prop::array::uniform2(select(vec![0, 1, 2, 5, 13, 13])),
        blocks,
        select(vec![0.0, 0.2, 0.2, 1.0]),
        any::<bool>(),
    )
        .prop_map(|(grid, block, density, skewed)| random_pattern(grid, block, density, skewed))
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn every_form_of_product_equals_the_dense_one(
        pattern in patterns(), form in 0_usize..4, batch in select(vec![0, 1, 7, 33]), tiles in select(&TILE_COUNTS[..]),
        dtype in select(vec![DType::F32, DType::F16]), created: bool,
        partials in select(vec![DType::F32, DType::F16]), proportion in select(vec![0.6, 1e-4]),
    ) {
        let blocks = random(1, &pattern.tensor_shape());
        let mut device = Device::new(tiles);
        let s = SparseMatrix::new(pattern.clone(), blocks.flatten().to_vec()).unwrap().to_dense().unwrap().mapv(f64::from);
        let [rows, columns] = pattern.shape();
        let x = random(2, &[[columns, batch], [rows, batch], [batch, rows], [batch, columns]][form]);
        let (product, expected) = match form {
            0 => (Product::SparseDense, s.dot(&matrix(&x))),
            1 => (Product::TransposedSparseDense, s.t().dot(&matrix(&x))),
            2 => (Product::DenseSparse, matrix(&x).dot(&s)),
            _ => (Product::DenseTransposedSparse, matrix(&x).dot(&s.t())),
        };
        let params = StaticParams::new(dtype, &pattern, product, batch).partials(partials).memory_proportion(proportion);
        let plan = StaticPlan::new(&device.graph, params).unwrap();
        let (sparse, dense) = if created {
            let sparse = plan.create_sparse(&device.graph, "s").unwrap();
            let dense = plan.create_dense(&device.graph, "x").unwrap();
            device.graph.set_initial_value(&sparse, typed(&blocks, dtype)).unwrap();
            device.graph.set_initial_value(&dense, typed(&x, dtype)).unwrap();
            (sparse, dense)
        } else {
            (device.scattered_input(typed(&blocks, dtype)), device.scattered_input(typed(&x, dtype)))
        };
        let out = plan.build(&mut device.cx(), &sparse, &dense).unwrap();
        assert_close(&device.eval(&out), &expected.into_dyn(), tolerance(dtype, partials));
    }

    #[test]
    fn a_sampled_product_has_the_dense_ones_blocks(
        pattern in patterns(), inner in select(vec![0, 1, 19, 101]), tiles in select(&TILE_COUNTS[..]),
        dtype in select(vec![DType::F32, DType::F16]), transposed: [bool; 2],
        partials in select(vec![DType::F32, DType::F16]), proportion in select(vec![0.6, 1e-4]),
    ) {
        let [rows, columns] = pattern.shape();
        let [height, width] = pattern.block();
        let mut device = Device::new(tiles);
        let a = random(1, &[rows, inner]);
        let b = random(2, &[inner, columns]);
        let [lhs, rhs] = [(&a, transposed[0]), (&b, transposed[1])].map(|(values, is_transposed)| {
            device.scattered_input(typed(&if is_transposed { values.t().to_owned() } else { values.clone() }, dtype))
        });
        let params = SampledParams::new(dtype, &pattern, inner).transposed(transposed[0], transposed[1]);
        let plan = SampledPlan::new(&device.graph, params.partials(partials).memory_proportion(proportion)).unwrap();
        let out = plan.build(&mut device.cx(), &lhs, &rhs).unwrap();
        let dense = matrix(&a).dot(&matrix(&b));
        let expected = Array2::from_shape_fn(pattern.tensor_shape(), |(block, at)| {
            let [row, column] = pattern.positions()[block];
            dense[[row * height + at / width, column * width + at % width]]
        });
        assert_close(&device.eval(&out), &expected.into_dyn(), tolerance(dtype, partials));
    }
}

/// The plan, and the cycles of the compiled product.
fn compiled(pattern: &Pattern, dtype: DType, batch: usize) -> (StaticPlan, u64) {
    let mut device = Device::on(Target::built_in("bow").unwrap());
    let plan = StaticPlan::new(&device.graph, StaticParams::new(dtype, pattern, Product::SparseDense, batch))
        .unwrap();
    let sparse = plan.create_sparse(&device.graph, "s").unwrap();
    let dense = plan.create_dense(&device.graph, "x").unwrap();
    assert!(error_of(plan.build(&mut device.cx(), &sparse, &sparse)).contains("cannot take SparseDense"));
    plan.build(&mut device.cx(), &sparse, &dense).unwrap();
    (plan, device.graph.compile(&[device.program]).unwrap().profile().cycles.total)
}

#[test]
fn a_plan_predicts_its_profile() {
    for (side, dtype, batch, skewed) in [
        (1, DType::F16, 64, false),
        (1, DType::F32, 1, true),
        (4, DType::F32, 256, true),
        (8, DType::F16, 32, false),
        (16, DType::F32, 512, false),
    ] {
        let (plan, cycles) =
            compiled(&random_pattern([1024 / side; 2], [side; 2], 0.05, skewed), dtype, batch);
        assert!(
            cycles.abs_diff(plan.cycles()) <= cycles / 10 && !plan.is_over_budget(),
            "{plan}, but {cycles}"
        );
    }
}

#[test]
fn a_plan_predicts_a_sum_of_many_terms_for_few_results() {
    let (plan, cycles) = compiled(&random_pattern([4, 192], [16; 2], 0.05, false), DType::F16, 3);
    // A plan prices each of its two exchanges as if it crossed the chip, and these few tiles lie near each other.
    assert!((cycles..cycles + 2 * (174 - 59)).contains(&plan.cycles()), "{plan}, but {cycles}");
}

#[test]
fn large_blocks_at_low_density_beat_the_dense_product() {
    let sparse = compiled(&random_pattern([256; 2], [16; 2], 1.0 / 32.0, false), DType::F16, 1024).1;
    let graph = Device::on(Target::built_in("bow").unwrap()).graph;
    let dense = MatMulPlan::new(
        &graph,
        MatMulParams::new(DType::F16, 4096, 4096, 1024),
        MatMulOptions::default().partials(DType::F16),
    );
    assert!(2 * sparse < dense.unwrap().cycles(), "{sparse}");
}

#[test]
fn blocks_that_crowd_into_a_few_rows_are_shared_out_evenly() {
    let even = random_pattern([64; 2], [16; 2], 1.0 / 16.0, false);
    let first = Vec::from_iter((0..even.positions().len()).map(|at| [at / 64, at % 64]));
    let [even, crowded] =
        [even, crate::pattern([64; 2], [16; 2], &first)].map(|pattern| compiled(&pattern, DType::F32, 256).1);
    assert!(crowded < even * 3 / 2, "{crowded} against {even}");
}

#[test]
fn a_product_that_lacks_room_is_split_over_time() {
    let pattern = random_pattern([64; 2], [4; 2], 0.3, false);
    let [roomy, tight] = [0.6, 0.02].map(|proportion| {
        let mut device = Device::new(8);
        let params =
            StaticParams::new(DType::F32, &pattern, Product::DenseSparse, 500).memory_proportion(proportion);
        let plan = StaticPlan::new(&device.graph, params).unwrap();
        let sparse = plan.create_sparse(&device.graph, "s").unwrap();
        let dense = plan.create_dense(&device.graph, "x").unwrap();
        plan.build(&mut device.cx(), &sparse, &dense).unwrap();
        let profile = device.graph.compile(&[device.program]).unwrap().profile().clone();
        (
            profile.steps.iter().find(|step| step.name == "multiply").unwrap().runs,
            profile.memory.max_tile_bytes,
        )
    });
    assert!(roomy.0 == 1 && tight.0 > 1 && tight.1 < roomy.1, "{roomy:?} and {tight:?}");
}

#[test]
fn half_partials_are_faster_and_are_rounded_on_the_way() {
    let pattern = crate::pattern([1, 3], [16; 2], &[[0, 0], [0, 1], [0, 2]]);
    // The blocks add 2048, 1 and 1, and a half that holds 2048 has no room for a 1.
    let x = ArrayD::from_shape_fn(vec![48, 64], |at| if at[0] < 16 { 128.0 } else { 0.0625 });
    let [wide, narrow] = [DType::F32, DType::F16].map(|partials| {
        let mut device = Device::new(1);
        let sparse = device.input(typed(&ArrayD::ones(vec![3, 256]), DType::F16));
        let dense = device.input(typed(&x, DType::F16));
        let params = StaticParams::new(DType::F16, &pattern, Product::SparseDense, 64).partials(partials);
        let out =
            StaticPlan::new(&device.graph, params).unwrap().build(&mut device.cx(), &sparse, &dense).unwrap();
        let run = device.run(&[&out]);
        (test_device::floats(&run.outputs[0])[[0, 0]], run.profile.cycles.total)
    });
    assert_eq!((wide.0, narrow.0), (2050.0, 2048.0));
    assert!(narrow.1 < wide.1);
}

//! Sparse products against dense ones on the host, and plans against profiles.

use poplar_sim::ndarray::{Array2, ArrayD};
use poplar_sim::{DType, Target};
use poplin::{MatMulOptions, MatMulParams, MatMulPlan};
use popsparse::{Pattern, Product, SparseMatrix, StaticParams, StaticPlan};
use proptest::prelude::*;
use proptest::sample::select;
use test_device::{Device, TILE_COUNTS, assert_close, error_of, random, seeded};

use crate::typed;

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
    ) {
        let (blocks, mut device) = (random(1, &pattern.tensor_shape()), Device::new(tiles));
        let s = SparseMatrix::new(pattern.clone(), blocks.flatten().to_vec()).unwrap().to_dense().unwrap().mapv(f64::from);
        let [rows, columns] = pattern.shape();
        let x = random(2, &[[columns, batch], [rows, batch], [batch, rows], [batch, columns]][form]);
        let (product, expected) = match form {
            0 => (Product::SparseDense, s.dot(&matrix(&x))),
            1 => (Product::TransposedSparseDense, s.t().dot(&matrix(&x))),
            2 => (Product::DenseSparse, matrix(&x).dot(&s)),
            _ => (Product::DenseTransposedSparse, matrix(&x).dot(&s.t())),
        };
        let out = if created {
            let plan = StaticPlan::new(&device.graph, StaticParams::new(dtype, &pattern, product, batch)).unwrap();
            let (sparse, dense) = (plan.create_sparse(&device.graph, "s").unwrap(), plan.create_dense(&device.graph, "x").unwrap());
            device.graph.set_initial_value(&sparse, typed(&blocks, dtype)).unwrap();
            device.graph.set_initial_value(&dense, typed(&x, dtype)).unwrap();
            plan.build(&mut device.cx(), &sparse, &dense)
        } else {
            let (sparse, dense) = (device.scattered_input(typed(&blocks, dtype)), device.scattered_input(typed(&x, dtype)));
            popsparse::matmul(&mut device.cx(), &pattern, product, &sparse, &dense)
        };
        assert_close(&device.eval(&out.unwrap()), &expected.into_dyn(), if dtype == DType::F16 { 1e-3 } else { 1e-5 });
    }

    #[test]
    fn a_sampled_product_has_the_dense_ones_blocks(
        pattern in patterns(), inner in select(vec![0, 1, 19]), tiles in select(&TILE_COUNTS[..]),
        dtype in select(vec![DType::F32, DType::F16]), transposed: bool,
    ) {
        let ([rows, columns], [height, width], mut device) = (pattern.shape(), pattern.block(), Device::new(tiles));
        let (a, b) = (random(1, &[rows, inner]), random(2, &[inner, columns]));
        let (lhs, rhs) = (device.scattered_input(typed(&a, dtype)), device.scattered_input(typed(&if transposed { b.t().to_owned() } else { b.clone() }, dtype)));
        let out = popsparse::sampled_matmul(&mut device.cx(), &pattern, &lhs, &rhs, transposed).unwrap();
        let dense = matrix(&a).dot(&matrix(&b));
        let expected = Array2::from_shape_fn(pattern.tensor_shape(), |(block, at)| {
            let [row, column] = pattern.positions()[block];
            dense[[row * height + at / width, column * width + at % width]]
        });
        assert_close(&device.eval(&out), &expected.into_dyn(), if dtype == DType::F16 { 1e-3 } else { 1e-5 });
    }
}

/// The plan, and the cycles of the compiled product.
fn compiled(pattern: &Pattern, dtype: DType, batch: usize) -> (StaticPlan, u64) {
    let mut device = Device::on(Target::built_in("bow").unwrap());
    let plan = StaticPlan::new(&device.graph, StaticParams::new(dtype, pattern, Product::SparseDense, batch))
        .unwrap();
    let (sparse, dense) =
        (plan.create_sparse(&device.graph, "s").unwrap(), plan.create_dense(&device.graph, "x").unwrap());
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

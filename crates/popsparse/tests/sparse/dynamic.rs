//! The dynamic layer: its planner, and its three passes against dense products.

use poplar_sim::ndarray::{Array2, ArrayD, Axis, stack};
use poplar_sim::{DType, Engine, EngineOptions, ExecutorKind, Graph, Profile, Target};
use popsparse::{DynamicParams, DynamicPlan, DynamicWeights, Pattern, SparseMatrix};
use proptest::prelude::*;
use proptest::sample::select;
use test_device::{Device, assert_close, error_of, random, seeded};

use crate::{tolerance, typed};

/// All three passes, loaded on both executors.
struct Layer {
    plan: DynamicPlan,
    weights: DynamicWeights,
    engines: [Engine; 2],
    dense: [ArrayD<f32>; 2],
    tolerance: f64,
}

impl Layer {
    fn new(
        tiles: usize,
        dtype: DType,
        groups: usize,
        sizes: [usize; 3],
        block: [usize; 2],
        blocks: usize,
    ) -> Self {
        Self::with(tiles, [dtype, DType::F32], groups, sizes, block, blocks, 0.6)
    }

    fn with(
        tiles: usize,
        [dtype, partials]: [DType; 2],
        groups: usize,
        [outputs, inputs, batch]: [usize; 3],
        block: [usize; 2],
        blocks: usize,
        proportion: f64,
    ) -> Self {
        let mut device = Device::new(tiles);
        let params = DynamicParams::new(dtype, outputs, inputs, batch, 1.0)
            .max_blocks(blocks)
            .groups(groups)
            .block(block)
            .partials(partials)
            .memory_proportion(proportion)
            .gradients(true, true);
        let plan = DynamicPlan::new(&device.graph, params).unwrap();
        let graph = device.graph.clone();
        let weights = plan.create_weights(&graph, "w").unwrap();
        let x = plan.create_input(&graph, "x").unwrap();
        let dy = plan.create_output(&graph, "dy").unwrap();
        let dense = [random(1, x.shape()), random(2, dy.shape())];
        [&x, &dy]
            .into_iter()
            .zip(&dense)
            .for_each(|(tensor, values)| graph.set_initial_value(tensor, typed(values, dtype)).unwrap());
        let cx = &mut device.cx();
        let results = [
            ("y", plan.forward(cx, &weights, &x)),
            ("dx", plan.input_gradient(cx, &weights, &dy)),
            ("dw", plan.weight_gradient(cx, &weights, &dy, &x)),
        ];
        results
            .into_iter()
            .for_each(|(name, result)| graph.create_host_read(name, &result.unwrap()).unwrap());
        let executable = graph.compile(&[device.program]).unwrap();
        let engines = [ExecutorKind::Fast, ExecutorKind::Strict].map(|executor| {
            Engine::with_options(executable.clone(), EngineOptions::default().executor(executor)).unwrap()
        });
        Self { plan, weights, engines, dense, tolerance: tolerance(dtype, partials) }
    }

    /// Writes the matrices, runs, and checks every result. Returns the hops and the profile.
    fn check(&mut self, matrices: &[SparseMatrix]) -> (usize, Profile) {
        let buckets = self.plan.partition(matrices).unwrap();
        let [results, strict] = self.engines.each_mut().map(|engine| {
            self.weights.write(engine, &buckets).unwrap();
            let before = engine.bytes_moved();
            engine.run(0).unwrap();
            assert!(
                before
                    .zip(engine.bytes_moved())
                    .is_none_or(|(before, after)| after - before == engine.profile().exchange_bytes)
            );
            ["y", "dx", "dw"].map(|name| engine.read(name).unwrap())
        });
        assert_eq!(results, strict);
        let of_group = |which: usize, group| -> Array2<f64> {
            self.dense[which].index_axis(Axis(0), group).mapv(f64::from).into_dimensionality().unwrap()
        };
        let (mut y, mut dx) = (Vec::new(), Vec::new());
        for (group, (matrix, gradient)) in
            matrices.iter().zip(buckets.unpack(&results[2]).unwrap()).enumerate()
        {
            let w = matrix.to_dense().unwrap().mapv(f64::from);
            let x = of_group(0, group);
            let dy = of_group(1, group);
            let present = SparseMatrix::new(matrix.pattern().clone(), vec![1.0; matrix.values().len()])
                .unwrap()
                .to_dense()
                .unwrap()
                .mapv(f64::from);
            assert_close(
                &gradient.to_dense().unwrap().into(),
                &(dy.dot(&x.t()) * present).into_dyn(),
                self.tolerance,
            );
            y.push(w.dot(&x));
            dx.push(w.t().dot(&dy));
        }
        for (result, groups) in results.iter().zip([y, dx]) {
            assert_close(
                result,
                &stack(Axis(0), &groups.iter().map(|group| group.view()).collect::<Vec<_>>())
                    .unwrap()
                    .into_dyn(),
                self.tolerance,
            );
        }
        (buckets.hops(), self.engines[0].profile())
    }
}

/// `count` blocks that are spread evenly, or that all crowd into the first rows.
fn matrix(seed: u64, grid: [usize; 2], block: [usize; 2], count: usize, skewed: bool) -> SparseMatrix {
    let mut places: Vec<usize> = (0..grid[0] * grid[1]).collect();
    if !skewed {
        let keys = random(seed, &grid).flatten().to_vec();
        places.sort_by(|&a, &b| keys[a].total_cmp(&keys[b]));
    }
    let positions = places.into_iter().take(count);
    let pattern: Pattern =
        crate::pattern(grid, block, &positions.map(|at| [at / grid[1], at % grid[1]]).collect::<Vec<_>>());
    let values = random(seed, &pattern.tensor_shape()).flatten().to_vec();
    SparseMatrix::new(pattern, values).unwrap()
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn the_passes_equal_dense_products_as_the_pattern_changes(
        grid in prop::array::uniform2(select(vec![1_usize, 5, 13, 32])), block in select(vec![[1, 1], [1, 1], [4, 4], [8, 8], [2, 3]]),
        batch in select(vec![1, 7, 24]), tiles in select(vec![2, 4, 37, 1472]), groups in 1_usize..3, dtype in select(vec![DType::F32, DType::F16]),
        partials in select(vec![DType::F32, DType::F16]), proportion in select(vec![0.6, 1e-4]),
    ) {
        let count = (grid[0] * grid[1]).div_ceil(5);
        let mut layer = Layer::with(tiles, [dtype, partials], groups, [grid[0] * block[0], grid[1] * block[1], batch], block, count, proportion);
        for (count, skewed) in [(count, true), (count, false), (0, false)] {
            layer.check(&(0..groups as u64).map(|group| matrix(group, grid, block, count, skewed)).collect::<Vec<_>>());
        }
    }
}

#[test]
fn spills_cost_cycles_and_a_pattern_that_does_not_fit_changes_nothing() {
    let mut layer = Layer::new(16, DType::F32, 1, [256, 256, 4], [1, 1], 6000);
    let (even_hops, even) = layer.check(&[matrix(0, [256, 256], [1, 1], 6000, false)]);
    assert!(
        even_hops == 0 && even.cycles.total.abs_diff(layer.plan.cycles()) < even.cycles.total / 10,
        "{}, but {:?}",
        layer.plan,
        even.cycles
    );
    let (hops, skewed) = layer.check(&[matrix(0, [256, 256], [1, 1], 6000, true)]);
    assert!(hops > 0 && skewed.cycles.total > 2 * even.cycles.total);
    assert_eq!(skewed.steps.iter().find(|step| step.name == "spills/serve").unwrap().runs, hops as u64);

    let before = layer.engines[0].read("y").unwrap();
    assert!(
        error_of(layer.plan.partition(&[matrix(0, [256, 256], [1, 1], 20_000, false)]))
            .contains("does not fit: it has 20000 blocks")
    );
    assert!(
        error_of(layer.plan.partition(&[matrix(0, [64, 64], [4, 4], 1, false)]))
            .contains("in blocks of [1, 1]")
    );
    layer.engines[0].run(0).unwrap();
    assert_eq!(layer.engines[0].read("y").unwrap(), before);
}

#[test]
fn large_layers_get_plans_that_compile_and_fit() {
    let ipu1 = Target::built_in("ipu1").unwrap();
    let mut cases = Vec::new();
    for of_input in [false, true] {
        cases.push((
            Target::ipu2().with_tiles_per_ipu(64),
            DType::F16,
            2,
            [256, 4096, 128],
            1,
            0.1,
            (of_input, false),
        ));
    }
    for (inputs, batch) in [(1024, 4), (1024, 8), (32768, 4), (32768, 8)] {
        cases.extend(
            [DType::F16, DType::F32]
                .map(|dtype| (ipu1.clone(), dtype, 1, [32768, inputs, batch], 1, 0.01, (true, true))),
        );
    }
    for (dtype, batch, side) in [(DType::F32, 1, 4), (DType::F32, 512, 4), (DType::F16, 1, 16)] {
        cases.push((ipu1.clone(), dtype, 1, [32768, 32768, batch], side, 0.01, (false, false)));
    }
    assert_eq!(cases.len(), 13);
    for (target, dtype, groups, sizes, side, density, (of_input, of_weights)) in cases {
        let params = DynamicParams::new(dtype, sizes[0], sizes[1], sizes[2], density)
            .groups(groups)
            .block([side; 2])
            .gradients(of_input, of_weights);
        let mut device = Device::on(target.clone());
        let graph = device.graph.clone();
        let plan = DynamicPlan::new(&graph, params).unwrap();
        assert!(
            (0..3).all(|axis| plan.counts()[axis] * plan.split()[axis] >= sizes[axis])
                && plan.split()[..2].iter().all(|size| size % side == 0),
            "{plan}"
        );
        assert!(
            plan.tiles() <= target.tiles()
                && (plan.room() * side * side) as f64 >= (groups * sizes[0] * sizes[1]) as f64 * density,
            "{plan}"
        );
        let weights = plan.create_weights(&graph, "w").unwrap();
        let x = plan.create_input(&graph, "x").unwrap();
        let cx = &mut device.cx();
        graph.create_host_read("y", &plan.forward(cx, &weights, &x).unwrap()).unwrap();
        if of_input {
            let dy = plan.create_output(&graph, "dy").unwrap();
            graph.create_host_read("dx", &plan.input_gradient(cx, &weights, &dy).unwrap()).unwrap();
            of_weights.then(|| plan.weight_gradient(cx, &weights, &dy, &x).unwrap());
        }
        graph.compile(&[device.program]).unwrap_or_else(|error| panic!("{plan}: {error}"));
    }
}

#[test]
fn a_batch_in_slices_gives_the_same_results_in_less_memory_even_with_spills() {
    let [roomy, tight] = [0.6, 0.03].map(|proportion| {
        let mut layer = Layer::with(16, [DType::F32; 2], 1, [256, 256, 301], [4, 4], 800, proportion);
        let (hops, profile) = layer.check(&[matrix(0, [64, 64], [4, 4], 800, true)]);
        assert!(
            hops > 0 && layer.plan.to_string().contains("passes") == (proportion < 0.1),
            "{}",
            layer.plan
        );
        profile.memory.max_tile_bytes
    });
    assert!(tight < roomy, "{tight} against {roomy}");
}

#[test]
fn a_random_pattern_with_a_few_blocks_in_each_cell_does_not_spill() {
    let mut layer = Layer::new(1472, DType::F16, 1, [768, 768, 3], [4, 4], 1843);
    let (hops, _) = layer.check(&[matrix(0, [192, 192], [4, 4], 1843, false)]);
    assert_eq!(hops, 0, "{}", layer.plan);
}

#[test]
fn skewed_patterns_spill_and_stay_right_for_each_type_and_block() {
    for (dtype, side, batch) in
        [(DType::F16, 1, 24), (DType::F16, 8, 7), (DType::F32, 4, 24), (DType::F32, 16, 1)]
    {
        let mut layer = Layer::new(24, dtype, 2, [64 * side, 64 * side, batch], [side; 2], 600);
        let (hops, _) = layer.check(&[0, 1].map(|group| matrix(group, [64, 64], [side; 2], 600, true)));
        assert!(hops > 0, "{}", layer.plan);
    }
}

#[test]
fn buckets_and_weights_of_the_same_size_from_another_plan_are_refused() {
    let graph = Graph::new(Target::ipu2().with_tiles_per_ipu(1)).unwrap();
    let mut program = poplar_sim::Program::new();
    let [narrow, wide] = [8, 16].map(|inputs| {
        DynamicPlan::new(&graph, DynamicParams::new(DType::F32, 8, inputs, 1, 1.0).max_blocks(8)).unwrap()
    });
    assert_eq!(narrow.room(), wide.room());
    let weights = wide.create_weights(&graph, "w").unwrap();
    let x = narrow.create_input(&graph, "x").unwrap();
    let refused = narrow.forward(&mut poplar_sim::Cx::new(&graph, &mut program), &weights, &x);
    assert!(error_of(refused).contains("from another plan"));

    let mut engine = Engine::new(graph.compile(&[program]).unwrap()).unwrap();
    let buckets = narrow.partition(&[matrix(0, [8, 8], [1, 1], 8, false)]).unwrap();
    assert!(error_of(weights.write(&mut engine, &buckets)).contains("from another plan"));
}

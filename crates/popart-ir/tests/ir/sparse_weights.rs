//! Pruned products, against host products and against dense training whose weights are masked after each step.

use popart_ir::ndarray::{Array2, ArrayD, Axis, Ix2};
use popart_ir::{
    Array, Builder, DType, Loss, Model, Optimizer, Profile, Pruning, Session, SessionOptions, Target,
    Training, TrainingSession,
};
use poplar_sim::SparseChoice;
use test_device::{error_of, random};

use crate::{assert_close, ints, model_of, named, options, run_with};

/// Ones in about this share of the blocks.
fn mask(seed: u64, shape: [usize; 2], side: usize, density: f32) -> ArrayD<f32> {
    let chance = random(seed, &shape);
    ArrayD::from_shape_fn(&shape[..], |at| f32::from(chance[[at[0] / side, at[1] / side]].abs() < density))
}

fn weights(seed: u64, shape: [usize; 2], side: usize, density: f32) -> ArrayD<f32> {
    random(seed + 100, &shape).mapv(|value| (value + 0.01f32.copysign(value)) / 4.0)
        * mask(seed, shape, side, density)
}

fn matrix(values: &ArrayD<f32>) -> Array2<f64> {
    values.mapv(f64::from).into_dimensionality::<Ix2>().unwrap()
}

fn profile(model: &Model, options: SessionOptions) -> Profile {
    Session::new(model.clone(), options.allow_out_of_memory(true)).unwrap().compile(&[]).unwrap().clone()
}

fn choices(profile: &Profile) -> Vec<SparseChoice> {
    profile.sparsity.as_ref().unwrap().layers.iter().map(|layer| layer.choice).collect()
}

#[test]
fn each_way_to_write_a_product_runs_sparse_and_finds_its_block() {
    // The sides are no multiples of the blocks.
    let shape @ [inputs, outputs] = [250, 203];
    let x = random(1, &[2, 9, inputs]);
    for (side, density, dynamic) in
        [(1, 0.01, false), (4, 0.04, false), (16, 0.1, false), (32, 0.2, false), (16, 0.1, true)]
    {
        let w = weights(side as u64, shape, side, density);
        let rows = matrix(&x.to_shape(vec![18, inputs]).unwrap().into_owned());
        let expected = rows.dot(&matrix(&w)).into_shape_with_order(vec![2, 9, outputs]).unwrap();
        for form in 0..4 {
            let arrays = [x.clone().into()];
            let model = model_of(13, &arrays, |b| {
                let stored = b.initializer("w", if form % 2 == 0 { w.clone() } else { w.t().to_owned() });
                let swapped =
                    |b: &mut Builder, x: &str| b.op("Transpose", [x]).attribute("perm", [0_i64, 2, 1]).add();
                if form == 0 {
                    return b.op("MatMul", ["a", &stored]).add();
                }
                if form == 1 {
                    let [flat, back] = [ints(b, "flat", &[18, -1]), ints(b, "back", &[2, 9, -1])];
                    let rows = b.op("Reshape", ["a", &flat]).add();
                    let product =
                        b.op("Gemm", [rows, stored]).attribute("transB", 1).attribute("alpha", -1.0).add();
                    let product = b.op("Neg", [product]).add();
                    return b.op("Reshape", [product, back]).add();
                }
                let left = if form == 2 { b.op("Transpose", [stored]).add() } else { stored };
                let columns = swapped(b, "a");
                let product = b.op("MatMul", [left, columns]).add();
                swapped(b, &product)
            })
            .unwrap();
            let options = options(4).sparse_weights(true).dynamic(dynamic);
            let found = profile(&model, options.clone()).sparsity.unwrap().layers.remove(0);
            let kind = if dynamic { SparseChoice::Dynamic } else { SparseChoice::Static };
            assert_eq!((found.choice, found.block), (kind, side), "form {form}: {found:?}");
            assert_close(&run_with(&model, options, &named(&arrays)).unwrap()[0], &expected, 1e-5);
        }
    }
}

/// `x` through products with the `weights`, with a tanh after each.
fn layers(batch: usize, weights: &[ArrayD<f32>]) -> Model {
    let mut b = Builder::new(13);
    let rows = if batch == 0 { "batch".into() } else { batch.into() };
    let mut x = b.input("x", DType::F32, &[rows, weights[0].shape()[0].into()]);
    for (number, values) in weights.iter().enumerate() {
        let w = b.initializer(&format!("w{number}"), values.clone());
        let product = b.op("MatMul", [x, w]).add();
        x = b.op("Tanh", [product]).add();
    }
    b.output(&x);
    b.model().unwrap()
}

#[test]
fn a_layer_is_sparse_only_where_that_is_faster_or_needed_to_fit() {
    let model = layers(
        64,
        &[random(0, &[128, 128]), weights(1, [128, 128], 1, 0.6), weights(2, [128, 128], 16, 0.1)],
    );
    let [dense, sparse] = [false, true].map(|is_on| profile(&model, options(16).sparse_weights(is_on)));
    assert_eq!(choices(&sparse), [SparseChoice::Dense, SparseChoice::Dense, SparseChoice::Static]);
    assert_eq!(sparse.sparsity.as_ref().unwrap().dense_cycles, Some(dense.cycles.total));
    assert!(sparse.cycles.total < dense.cycles.total && dense.sparsity.is_none());

    let whole = layers(64, &[random(0, &[128, 128])]);
    assert_eq!(profile(&whole, options(16).sparse_weights(true)).cycles, profile(&whole, options(16)).cycles);

    let large = layers(32, &Vec::from_iter((0..8).map(|seed| weights(seed, [300, 300], 1, 0.25))));
    let [roomy, tight] = [16, 4].map(|tiles| profile(&large, options(tiles).sparse_weights(true)));
    assert_eq!(choices(&roomy), [SparseChoice::Dense; 8]);
    assert_eq!(choices(&tight), [SparseChoice::Static; 8]);
    assert!(tight.fits && tight.sparsity.unwrap().dense_fits == Some(false));
}

#[test]
fn pruning_keeps_the_largest_blocks() {
    let w = ArrayD::from_shape_fn(vec![4, 5], |at| {
        [[1.0_f32, -9.0, 2.0], [-3.0, 0.5, 8.0]][at[0] / 2][at[1] / 2]
    });
    let model = layers(4, std::slice::from_ref(&w)).pruned(Pruning::new(0.5).block(2)).unwrap();
    let identity: ArrayD<f32> = Array2::eye(4).into_dyn();
    let kept = w.mapv(|value| if value.abs() >= 3.0 { f64::from(value).tanh() } else { 0.0 });
    assert_close(&run_with(&model, options(4), &[("x", identity.into())]).unwrap()[0], &kept, 1e-5);
    assert!(error_of(model.pruned(Pruning::new(0.0))).contains("above 0 and at most 1"));
    let plain = model_of(13, &[w.into()], |b| b.op("Neg", ["a"]).add()).unwrap();
    assert!(error_of(plain.pruned(Pruning::new(0.5))).contains("needs a product"));
}

#[test]
fn a_pruned_fill_runs_and_trains_as_the_file_that_is_saved_of_it() {
    let x = [random(1, &[8, 128]).into()];
    let model = model_of(13, &x, |b| {
        let shape = ints(b, "shape", &[128, 128]);
        let value = Array::from(vec![0.25_f32]);
        let w = b.op("ConstantOfShape", [shape]).attribute("value", value).add();
        b.op("MatMul", ["a", &w]).add()
    });
    let pruned = model.unwrap().pruned(Pruning::new(0.125).block(16)).unwrap();
    let saved = Model::from_bytes(pruned.to_bytes()).unwrap();
    let expected = run_with(&saved, options(4), &named(&x)).unwrap()[0].to_f64();
    for is_sparse in [false, true] {
        assert_close(
            &run_with(&pruned, options(4).sparse_weights(is_sparse), &named(&x)).unwrap()[0],
            &expected,
            1e-5,
        );
    }
    let [lazy, plain] = [pruned, saved].map(|model| {
        let training = Training::new(Loss::mean_squared_error("y"), Optimizer::sgd(0.5));
        let mut session = TrainingSession::new(model, training, options(4).sparse_weights(true)).unwrap();
        session.step(&[("a", x[0].clone()), ("y", random(2, &[8, 128]).into())]).unwrap();
        session.read_weights().unwrap().remove(0).1.to_f64()
    });
    assert_eq!(lazy.iter().filter(|&&value| value != 0.0).count(), 128 * 128 / 8);
    assert_close(&lazy.into(), &plain, 1e-6);
}

const SHAPES: [[usize; 2]; 3] = [[120, 256], [256, 256], [256, 24]];

/// Two layers that pay to be sparse, and one that does not.
fn first_weights() -> Vec<ArrayD<f32>> {
    vec![weights(1, SHAPES[0], 16, 0.15), weights(2, SHAPES[1], 16, 0.1), weights(3, SHAPES[2], 1, 0.7)]
}

fn trainer(optimizer: Optimizer, options: SessionOptions) -> TrainingSession {
    let training = Training::new(Loss::mean_squared_error("y"), optimizer);
    TrainingSession::new(layers(0, &first_weights()), training, options).unwrap()
}

fn batch(step: u64, rows: usize) -> [(&'static str, Array); 2] {
    [("x", random(step, &[rows, 120]).into()), ("y", random(step + 50, &[rows, 24]).into())]
}

/// Takes a dense step, and clears what the masks leave out.
fn masked_step(dense: &mut TrainingSession, masks: &[ArrayD<f32>], batch: &[(&str, Array)]) {
    dense.step(batch).unwrap();
    clear(dense, masks);
}

fn clear(dense: &mut TrainingSession, masks: &[ArrayD<f32>]) {
    let masked = |((name, values), mask): ((String, Array), &ArrayD<f32>)| {
        (name, (values.to_array::<f32>().unwrap() * mask).into())
    };
    let weights = Vec::from_iter(dense.read_weights().unwrap().into_iter().zip(masks).map(masked));
    dense.write_weights(&weights).unwrap();
}

fn first_masks() -> Vec<ArrayD<f32>> {
    first_weights().iter().map(|values| values.mapv(|value| f32::from(value != 0.0))).collect()
}

#[track_caller]
fn assert_same_weights(sparse: &TrainingSession, dense: &TrainingSession, tolerance: f64) {
    for ((_, own), (_, other)) in sparse.read_weights().unwrap().iter().zip(dense.read_weights().unwrap()) {
        assert_close(own, &other.to_f64(), tolerance);
        assert_eq!(own.to_f64().mapv(|value| value == 0.0), other.to_f64().mapv(|value| value == 0.0));
    }
}

#[test]
fn training_gives_the_weights_of_masked_dense_training_however_it_is_spread() {
    let on =
        |ipus| options(4).target(Target::ipu2().with_tiles_per_ipu(4).with_ipus(ipus)).sparse_weights(true);
    let [sparse, dense] = [SparseChoice::Static, SparseChoice::Dense];
    let adam = Optimizer::adamw(1e-3).weight_decay(0.1);
    let cases = [
        (on(1), adam.clone(), sparse, 1e-5),
        (on(1).dynamic(true), adam.clone(), SparseChoice::Dynamic, 1e-5),
        (on(1).half(true), Optimizer::sgd(0.5), sparse, 1e-3),
        (on(2).replicas(2).shard_optimizer_state(true), adam.clone(), sparse, 1e-5),
        (on(2).pipeline(true).accumulate(2).recompute(true), Optimizer::sgd(0.5).momentum(0.9), sparse, 1e-5),
        (on(1).stream_weights(true).stream_optimizer_state(true), adam.clone(), sparse, 1e-5),
        (on(2).tensor_parallel(2), adam, dense, 1e-5),
    ];
    for (options, optimizer, choice, tolerance) in cases {
        let mut pruned = trainer(optimizer.clone(), options.clone());
        let mut reference = trainer(optimizer, crate::options(4));
        for (step, rows) in (0..).zip([32, 32, 12, 32]) {
            pruned.step_aside(&batch(step, rows)).unwrap();
            masked_step(&mut reference, &first_masks(), &batch(step, rows));
        }
        assert_eq!(choices(&pruned.profile().unwrap())[1], choice, "{options:?}");
        assert_same_weights(&pruned, &reference, tolerance);
    }
}

#[test]
fn a_new_pattern_needs_a_compilation_only_where_layers_are_static() {
    for is_dynamic in [true, false] {
        let mut pruned = trainer(Optimizer::sgd(0.5), options(4).sparse_weights(true).dynamic(is_dynamic));
        let mut reference = trainer(Optimizer::sgd(0.5), options(4));
        let mut masks = first_masks();
        for step in 0..4 {
            pruned.step(&batch(step, 32)).unwrap();
            masked_step(&mut reference, &masks, &batch(step, 32));
            // The pattern moves on by a row of blocks, so that some blocks stay, some go and some come.
            for layer in [1, 2] {
                let order = Vec::from_iter((0..256).map(|row| (row + 16) % 256));
                masks[layer] = masks[layer].select(Axis(0), &order);
                pruned.set_pattern(&format!("w{layer}"), &masks[layer].clone().into()).unwrap();
            }
            clear(&mut reference, &masks);
        }
        assert_same_weights(&pruned, &reference, 1e-5);
        assert_eq!(pruned.compilations(), if is_dynamic { 1 } else { 4 });
        assert_eq!(pruned.read_patterns().unwrap()[1].1, masks[1].mapv(|kept| kept != 0.0).into());

        // This one has neither the blocks nor the size that were planned for.
        masks[1] = mask(9, SHAPES[1], 1, 0.5);
        pruned.set_pattern("w1", &masks[1].clone().into()).unwrap();
        clear(&mut reference, &masks);
        pruned.step(&batch(9, 32)).unwrap();
        masked_step(&mut reference, &masks, &batch(9, 32));
        assert_same_weights(&pruned, &reference, 1e-5);
    }
}

#[test]
fn a_checkpoint_keeps_the_patterns_and_no_value_is_dropped_in_silence() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let start = || trainer(Optimizer::adam(0.01), options(4).dynamic(true));
    let (mut first, mut resumed) = (start(), start());
    first.step(&batch(0, 32)).unwrap();
    first.set_pattern("w1", &first_masks()[1].t().to_owned().into()).unwrap();
    first.save_checkpoint(&path).unwrap();
    resumed.load_checkpoint(&path).unwrap();
    for session in [&mut first, &mut resumed] {
        session.step(&batch(1, 32)).unwrap();
    }
    assert_same_weights(&resumed, &first, 1e-6);

    let ones = [("w1", ArrayD::<f32>::ones(&SHAPES[1][..]).into())];
    assert!(error_of(first.write_weights(&ones)).contains("has values outside its pattern"));
    let mut dense = trainer(Optimizer::adam(0.01), options(4));
    dense.step(&batch(0, 32)).unwrap();
    dense.save_checkpoint(&path).unwrap();
    assert!(error_of(first.load_checkpoint(&path)).contains("has values outside its pattern"));
    assert!(error_of(first.set_pattern("w1", &vec![true].into())).contains("has the shape [256, 256]"));
}

#[test]
fn a_weight_that_starts_at_zero_is_not_taken_for_pruned() {
    let model = layers(8, &[ArrayD::zeros(vec![120, 24])]);
    let training = Training::new(Loss::mean_squared_error("y"), Optimizer::sgd(0.5));
    let mut session = TrainingSession::new(model, training, options(4).sparse_weights(true)).unwrap();
    session.step(&batch(0, 8)).unwrap();
    assert!(session.read_weights().unwrap()[0].1.to_f64().iter().all(|&value| value != 0.0));
}

//! The IR's text after each pass. `UPDATE_EXPECT=1 cargo test` rewrites the files, whose changes are then to be read.

use expect_test::expect_file;
use popart_ir::ndarray::arr0;
use popart_ir::{
    Builder, DType, Ir, Loss, Model, Optimizer, Pass, SessionOptions, Target, Training, WeightFormat,
};
use test_device::random;

/// Each pass has something to do to it.
fn model() -> Model {
    let mut b = Builder::new(17);
    let x = b.input("x", DType::F32, &["batch".into(), 4.into()]);
    let [first, second] =
        [("first", [4, 8]), ("second", [8, 4])].map(|(name, shape)| b.initializer(name, random(1, &shape)));
    let four = b.op("Constant", [""; 0]).attribute("value", popart_ir::Array::from(arr0(4.0_f32))).add();
    let two = b.op("Sqrt", [four]).name("root").add();
    let wide = b.op("MatMul", [&x, &first]).name("widen").add();
    let same = b.op("Identity", [wide]).name("same").add();
    let scaled = b.op("Mul", [same, two]).name("scale").add();
    let active = b.op("Tanh", [scaled]).name("tanh").add();
    let y = b.op("MatMul", [active, second]).name("narrow").add();
    b.output(&y);
    b.model().unwrap()
}

#[test]
fn each_pass_leaves_the_ir_that_was_reviewed() {
    let options = SessionOptions::default()
        .target(Target::ipu2().with_ipus(8))
        .training(Training::new(Loss::mean_squared_error("target"), Optimizer::sgd(0.5).momentum(0.5)))
        .batch_size(16)
        .half(true)
        .replicas(2)
        .tensor_parallel(2)
        .accumulate(4)
        .pipeline(true)
        .recompute(true)
        .stream_optimizer_state(true);
    let mut before = String::new();
    for &pass in Pass::ALL.iter().filter(|&&pass| ![Pass::Quantize, Pass::Sparsify].contains(&pass)) {
        let text = Ir::prepare_until(&model(), &options, &[], pass).unwrap().to_string();
        assert_ne!(text, before, "`{pass}` has nothing to do");
        expect_file![format!("snapshots/{pass}.txt")].assert_eq(&text);
        before = text;
    }
}

/// It leaves trained weights alone, so it has a run of its own.
#[test]
fn quantizing_leaves_the_ir_that_was_reviewed() {
    let options = SessionOptions::default().batch_size(2).weights(WeightFormat::Int4);
    let text = Ir::prepare_until(&model(), &options, &[], Pass::Quantize).unwrap().to_string();
    expect_file!["snapshots/quantize.txt"].assert_eq(&text);
}

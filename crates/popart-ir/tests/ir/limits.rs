//! Models at and past the limits.

use popart_ir::ndarray::{arr0, array};
use popart_ir::{Builder, Model, Session, SessionOptions};
use poplar_sim::{DType, Target};
use test_device::error_of;

fn session(builder: Builder) -> Session {
    let options =
        SessionOptions::default().target(Target::ipu2().with_tiles_per_ipu(1)).allow_out_of_memory(true);
    Session::new(builder.model().unwrap(), options).unwrap()
}

#[test]
fn a_chain_of_100_000_nodes_needs_no_deep_stack() {
    let mut b = Builder::new(13);
    let x = b.input("x", DType::F32, &[2.into(), 2.into()]);
    // Each round of five negates three times and transposes twice, and there is one more negation.
    let ops = ["Neg", "Transpose", "Neg", "Neg", "Transpose"].into_iter().cycle().take(100_001);
    let y = ops.fold(x, |x, op| b.op(op, [x]).add());
    b.output(&y);
    let values = array![[1.0_f32, 2.0], [3.0, 4.0]];
    assert_eq!(session(b).run(&[("x", values.clone().into())]).unwrap()[0].1, (-values).into());
}

#[test]
fn a_rank_past_the_limit_is_refused_wherever_it_arises() {
    let unsqueezed = |rank: usize| {
        let mut b = Builder::new(11);
        let x = b.input("x", DType::F32, &vec![1.into(); rank]);
        let y = b.op("Unsqueeze", [x]).attribute("axes", [0]).add();
        b.output(&y);
        session(b).compile(&[]).map(|profile| profile.fits)
    };
    assert!(unsqueezed(127).unwrap());
    assert!(
        error_of(unsqueezed(128)).contains("(Unsqueeze): a shape: has 129 dimensions, and the limit is 128")
    );
    assert!(error_of(unsqueezed(100_000)).starts_with("input `x`: a shape: has 100000 dimensions"));
}

fn refusal(builder: Builder) -> String {
    error_of(builder.model().and_then(|model| Session::new(model, crate::options(2))?.compile(&[]).map(drop)))
}

/// A loop that carries `x` through `step`. An empty `count` makes it endless.
fn looped(b: &mut Builder, count: &str, x: &str, step: impl FnOnce(&mut Builder, &str) -> String) -> String {
    let mut body = b.body();
    let [_, goes_on, carried] = ["i", "on", "x"].map(|name| body.input(name, DType::F32, &[]));
    let next = step(&mut body, &carried);
    [goes_on, next].iter().for_each(|output| body.output(output));
    b.op("Loop", [count, "yes", x]).attribute("body", body).add()
}

/// A model with the input `x` and the constants `yes`, `one`, `many` and `nine`.
fn with_constants(build: impl FnOnce(&mut Builder) -> String) -> Builder {
    let mut b = Builder::new(16);
    b.input("x", DType::F32, &[1.into()]);
    b.initializer("yes", arr0(true));
    for (name, value) in [("one", 1), ("many", 10_001), ("nine", 9)] {
        crate::ints(&mut b, name, &[value]);
    }
    let y = build(&mut b);
    b.output(&y);
    b
}

#[test]
fn nesting_and_unrolling_have_limits() {
    fn nested(b: &mut Builder, x: &str, depth: usize) -> String {
        if depth == 0 {
            b.op("Reshape", [x, "nine"]).add()
        } else {
            looped(b, "one", x, |b, x| nested(b, x, depth - 1))
        }
    }
    let shallow = refusal(with_constants(|b| nested(b, "x", 5)));
    assert!(shallow.contains("[1] cannot become [9]") && shallow.len() < 1000, "{shallow}");
    assert!(refusal(with_constants(|b| nested(b, "x", 25))).contains("unroll to more than 131072 subgraphs"));
    let file = with_constants(|b| nested(b, "x", 40)).model().unwrap().to_bytes();
    assert!(error_of(Model::from_bytes(file)).contains("nests subgraphs too deeply"));

    let grows = |b: &mut Builder, carried: &str| b.op("Concat", [carried, "x"]).attribute("axis", 0).add();
    assert!(
        refusal(with_constants(|b| looped(b, "many", "x", grows))).contains("more than 10000 iterations")
    );
}

#[test]
fn compiling_does_not_run_what_may_never_end() {
    let endless = with_constants(|b| {
        let shape = looped(b, "", "one", |b, shape| b.op("Abs", [shape]).add());
        b.op("Reshape", ["x", &shape]).add()
    });
    assert!(refusal(endless).contains("(Loop): may take too long to run while compiling"));

    for op in ["MatMul", "ReduceSum"] {
        let huge = with_constants(|b| {
            let shape = crate::ints(b, "shape", &[1 << 17; 2]);
            let fill = b.op("ConstantOfShape", [shape]).add();
            b.op(op, &[&fill; 2][..if op == "MatMul" { 2 } else { 1 }]).add()
        });
        assert!(refusal(huge).contains("does not fit"));
    }
}

#[test]
fn a_product_of_stored_constants_is_folded_however_large() {
    let b = with_constants(|b| {
        let stored = b.initializer("stored", popart_ir::ndarray::Array2::<f32>::eye(1300));
        b.op("MatMul", [&stored, &stored]).add()
    });
    assert_eq!(
        popart_ir::Ir::prepare(&b.model().unwrap(), &crate::options(2), &[]).unwrap().ops().count(),
        0
    );
}

#[test]
fn a_branch_must_give_something() {
    let empty = with_constants(|b| {
        let condition = b.input("condition", DType::Bool, &[]);
        let branch = b.body();
        let node =
            b.op("If", [condition]).attribute("then_branch", branch.clone()).attribute("else_branch", branch);
        node.add_with_outputs::<0>();
        "x".into()
    });
    assert!(refusal(empty).contains("gives no outputs"));
}

#[test]
fn a_graph_has_at_most_2_to_the_20_nodes() {
    // Each pair of bytes is an empty node, in a graph of 2^21 + 2 bytes.
    let file = [&[0x3a, 0x82, 0x80, 0x80, 0x01][..], &[0x0a, 0].repeat((1 << 20) + 1)].concat();
    assert!(error_of(Model::from_bytes(file)).contains("has 1048577 nodes, and the limit is 1048576"));
}

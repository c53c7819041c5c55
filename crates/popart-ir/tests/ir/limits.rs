//! Models at and past the limits.

use popart_ir::ndarray::array;
use popart_ir::{Builder, Session, SessionOptions};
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

//! Folding and patterns: what the IR becomes, and that results stay the same.

use popart_ir::ndarray::arr0;
use popart_ir::{Array, Builder, Ir, PatternLevel, Patterns};
use test_device::{error_of, random};

use crate::{assert_close, ints, model_of, named, options, run_with};

/// Prepares a model of two `[3, 8]` inputs, and checks that the patterns change no result.
fn prepared(body: impl FnOnce(&mut Builder) -> String) -> Ir {
    let arrays: [Array; 2] = [random(1, &[3, 8]).into(), random(2, &[3, 8]).into()];
    let model = model_of(13, &arrays, body).unwrap();
    let [with, without] = [Patterns::default(), Patterns::new(PatternLevel::None)]
        .map(|patterns| run_with(&model, options(4).patterns(patterns), &named(&arrays)).unwrap());
    with.iter().zip(without).for_each(|(with, without)| assert_close(with, &without.to_f64(), 1e-5));
    Ir::prepare(&model, &options(4), &[]).unwrap()
}

fn kinds(ir: &Ir) -> Vec<&str> {
    ir.ops().map(|(_, kind)| kind).collect()
}

fn declined(ir: &Ir, pattern: &str) -> Vec<String> {
    ir.pattern_events()
        .iter()
        .filter(|event| event.pattern == pattern)
        .filter_map(|event| event.declined.clone())
        .collect()
}

fn with_number(b: &mut Builder, op: &str, x: &str, number: f32) -> String {
    let number = b.op("Constant", [""; 0]).attribute("value_float", number).add();
    b.op(op, [x, &number]).add()
}

/// Returns the centred and the normalised input.
pub(crate) fn spelt_out_norm(b: &mut Builder, axis: i64) -> (String, String) {
    let mean = b.op("ReduceMean", ["a"]).attribute("axes", [axis]).add();
    let centred = b.op("Sub", ["a", &mean]).name("centre").add();
    let squares = with_number(b, "Pow", &centred, 2.0);
    let variance = b.op("ReduceMean", [squares]).attribute("axes", [axis]).add();
    let padded = with_number(b, "Add", &variance, 0.25);
    let deviation = b.op("Sqrt", [padded]).add();
    (centred.clone(), b.op("Div", [centred, deviation]).add())
}

#[test]
fn layer_norm_is_recognised_with_its_scale_and_bias() {
    let ir = prepared(|b| {
        let normalised = spelt_out_norm(b, -1).1;
        let scale = b.initializer("scale", random(3, &[8]));
        let bias = b.initializer("bias", random(4, &[8]));
        let scaled = b.op("Mul", [scale, normalised]).add();
        b.op("Add", [scaled, bias]).name("norm").add()
    });
    let expected = "\
%0 = input : f32[3, 8]  # a
%1 = constant : f32[8]  # scale
%2 = constant : f32[8]  # bias
%3, %4, %5 = Norm { kind: Layer(1), epsilon: 0.25 } %0, %1, %2 : f32[3, 8], f32[3, 1], f32[3, 1]  # norm
output %3  # norm:0
";
    assert_eq!(ir.to_string(), expected);
}

#[test]
fn layer_norm_leaves_a_residual_alone_and_says_why_it_declines() {
    let with_residual = prepared(|b| {
        let normalised = spelt_out_norm(b, 1).1;
        let scale = b.initializer("scale", random(3, &[8]));
        let scaled = b.op("Mul", [normalised, scale]).add();
        b.op("Add", [&scaled, "b"]).add()
    });
    assert_eq!(kinds(&with_residual), ["LayerNorm", "Add"]);
    assert_eq!(
        declined(&prepared(|b| spelt_out_norm(b, 0).1), "LayerNorm"),
        ["its means are not both over the trailing axes"]
    );
    let shared = prepared(|b| {
        let (centred, normalised) = spelt_out_norm(b, 1);
        b.op("Sub", [centred, normalised]).name("other").add()
    });
    assert_eq!(declined(&shared, "LayerNorm"), ["`centre:0` is also used by `other`"]);
}

pub(crate) fn spelt_out_gelu(b: &mut Builder, divisor: f32, halves_first: bool) -> String {
    let scaled = with_number(b, "Div", "a", divisor);
    let erf = b.op("Erf", [scaled]).add();
    let gate = with_number(b, "Add", &erf, 1.0);
    let first = if halves_first { with_number(b, "Mul", "a", 0.5) } else { b.op("Mul", [&gate, "a"]).add() };
    if halves_first { b.op("Mul", [first, gate]).add() } else { with_number(b, "Mul", &first, 0.5) }
}

#[test]
fn gelu_is_recognised_only_with_the_right_constants() {
    let gelu = |divisor, halves_first| prepared(|b| spelt_out_gelu(b, divisor, halves_first));
    let root = std::f32::consts::SQRT_2;
    assert_eq!(
        [kinds(&gelu(root, true)), kinds(&gelu(root, false)), kinds(&gelu(1.41, true))],
        [["Gelu"], ["Gelu"], ["Fused"]]
    );
}

#[test]
fn element_wise_nodes_fuse_unless_that_would_repeat_work() {
    let diamond = prepared(|b| {
        let sum = b.op("Add", ["a", "b"]).add();
        let left = b.op("Tanh", [&sum]).add();
        let right = with_number(b, "Mul", &sum, 3.0);
        b.op("Sub", [left, right]).name("all").add()
    });
    assert!(
        diamond.to_string().contains(
            "%2 = Fused { sub(tanh(add($0, $1)), mul(add($0, $1), 3.0)) } %0, %1 : f32[3, 8]  # all"
        ),
        "{diamond}"
    );

    let broadcast = prepared(|b| {
        let mean = b.op("ReduceMean", ["a"]).attribute("axes", [1]).add();
        let power = b.op("Exp", [mean]).name("power").add();
        b.op("Mul", [&power, "b"]).add()
    });
    assert_eq!(
        declined(&broadcast, "FuseElementwise"),
        ["`power:0` is broadcast, so it would be computed many times"]
    );

    let long = prepared(|b| {
        (0..70).fold("a".to_owned(), |x, step| {
            b.op(if step % 2 == 0 { "Mul" } else { "Tanh" }, &[&x, &x][step % 2..]).add()
        })
    });
    assert_eq!(kinds(&long), ["Fused"; 3]);
}

#[test]
fn constants_are_folded_but_large_views_stay_lazy() {
    let ir = prepared(|b| {
        let weight = b.initializer("weight", random(5, &[200, 8]));
        let two = b.initializer("two", arr0(2.0_f32));
        let doubled = b.op("Mul", [weight, two]).add();
        let transposed = b.op("Transpose", [doubled]).add();
        let product = b.op("MatMul", ["a", &transposed]).add();
        let shape = b.op("Shape", [&product]).add();
        let order = ints(b, "order", &[1, 0]);
        let swapped = b.op("Gather", [shape, order]).add();
        b.op("Softmax", ["b"]).add();
        b.op("Reshape", [product, swapped]).add()
    });
    assert_eq!(kinds(&ir), ["Transpose", "MatMul", "Reshape"]);
}

#[test]
fn patterns_are_switched_by_name() {
    let model = model_of(13, &[random(1, &[3, 8]).into()], |b| spelt_out_norm(b, 1).1).unwrap();
    let ir =
        Ir::prepare(&model, &options(4).patterns(Patterns::default().with("LayerNorm", false).unwrap()), &[])
            .unwrap();
    assert_eq!((ir.ops_of_type("LayerNorm").len(), ir.ops_of_type("ReduceMean").len()), (0, 2));
    assert_eq!(
        error_of(Patterns::new(PatternLevel::None).with("Layernorm", true)),
        "pattern `Layernorm`: does not exist; the nearest is `LayerNorm`"
    );
}

#[test]
fn views_and_identities_are_cleared_unless_anchored_or_excluded() {
    let chain = |b: &mut Builder, excluded: [&str; 1]| {
        let once = b.op("Transpose", ["a"]).name("once").attribute("__exclude_patterns", excluded).add();
        let twice = b.op("Transpose", [&once]).add();
        let flat = ints(b, "flat", &[24]);
        let scaled = b.graphcore_op("Scale", [twice]).add();
        let back = ints(b, "back", &[3, 8]);
        let flattened = b.op("Reshape", [scaled, flat]).add();
        let restored = b.op("Reshape", [flattened, back]).add();
        (once, b.op("Sum", [&restored, "b"]).add())
    };
    assert_eq!(kinds(&prepared(|b| chain(b, ["other"]).1)), ["Add"]);
    assert_eq!(
        declined(&prepared(|b| chain(b, ["ViewSimplify"]).1), "ViewSimplify"),
        ["`once` excludes this pattern"]
    );
    let anchored = prepared(|b| {
        let (once, sum) = chain(b, ["other"]);
        b.output(&once);
        sum
    });
    assert_eq!(declined(&anchored, "ViewSimplify"), ["`once:0` is anchored"]);
}

#[test]
fn in_placing_saves_memory_and_spares_what_is_still_needed() {
    let x = [random(1, &[100, 2]).into()];
    let model = model_of(13, &x, |b| {
        let column = b.op("ReduceMean", ["a"]).attribute("axes", [1]).add();
        let row = b.op("Transpose", [&column]).add();
        let table = b.op("MatMul", [column, row]).add();
        b.op("Exp", [table]).name("last").add()
    });
    let temporaries = |in_place| {
        let patterns = Patterns::new(PatternLevel::None).with("InPlace", in_place).unwrap();
        let mut session =
            popart_ir::Session::new(model.as_ref().unwrap().clone(), options(1).patterns(patterns)).unwrap();
        let results = session.run(&named(&x)).unwrap();
        let fired: Vec<_> =
            session.ir().unwrap().pattern_events().iter().map(|event| event.node.clone()).collect();
        (results, fired, session.profile().unwrap().memory.tiles[0].temporaries)
    };
    let (with, without) = (temporaries(true), temporaries(false));
    assert_eq!((with.0, with.1), (without.0, vec!["last".to_owned()]));
    assert!(with.2 < 45_000 && without.2 >= 80_000);
}

#[test]
fn without_pruning_unneeded_nodes_still_run() {
    let model = model_of(13, &[random(1, &[3, 8]).into()], |b| {
        b.op("Softmax", ["a"]).add();
        b.op("Neg", ["a"]).add()
    });
    let kinds_with = |level| {
        kinds(&Ir::prepare(model.as_ref().unwrap(), &options(1).patterns(Patterns::new(level)), &[]).unwrap())
            .join(" ")
    };
    assert_eq!([kinds_with(PatternLevel::None), kinds_with(PatternLevel::Minimal)], ["Softmax Neg", "Neg"]);
}

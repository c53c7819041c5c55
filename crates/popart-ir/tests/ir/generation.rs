//! Generating, against running the model on each whole sequence anew. The Python tests cover the ways of exporting one.

use popart_ir::ndarray::{Array2, Array4, ArrayD, Axis, arr0};
use popart_ir::{
    Array, Builder, Generation, Generator, Model, Prompts, Session, SessionOptions, WeightFormat,
};
use poplar_sim::{DType, EngineOptions, ExecutorKind, Target};
use test_device::{error_of, random};

use crate::{ints, options};

const WORDS: usize = 50;
const HEADS: usize = 4;
const SIZE: usize = 8;
const WIDTH: usize = HEADS * SIZE;
const LAYERS: usize = 3;
const NEW: usize = 10;

/// `mix` turns the scores into the weights of the values.
fn decoder_with(mix: impl Fn(&mut Builder, String) -> String) -> Model {
    let mut b = Builder::new(17);
    let [ids, positions] =
        ["input_ids", "position_ids"].map(|name| b.input(name, DType::I64, &["batch".into(), "new".into()]));
    let mask = b.input("attention_mask", DType::I64, &["batch".into(), "total".into()]);
    let words = b.initializer("words", random(1, &[WORDS, WIDTH]));
    let places = b.initializer("places", random(2, &[4000, WIDTH]));
    let embedded = [b.op("Gather", [&words, &ids]).add(), b.op("Gather", [&places, &positions]).add()];
    let mut x = b.op("Add", embedded).add();

    // A key is seen if it is a token, and no more tokens precede it than precede the query.
    let axis = b.initializer("axis", arr0(1_i64));
    let by_key = ints(&mut b, "k", &[1, 2]);
    let by_query = ints(&mut b, "q", &[1, 3]);
    let ranks = b.op("CumSum", [&mask, &axis]).attribute("exclusive", 1).add();
    let order =
        [b.op("Unsqueeze", [&ranks, &by_key]).add(), b.op("Unsqueeze", [&positions, &by_query]).add()];
    let is_token = b.op("Cast", [&mask]).attribute("to", 9).add();
    let conditions = [b.op("LessOrEqual", order).add(), b.op("Unsqueeze", [&is_token, &by_key]).add()];
    let is_seen = b.op("And", conditions).add();
    let barred = b.initializer("barred", arr0(f32::MIN));

    let apart = ints(&mut b, "apart", &[0, 0, HEADS as i64, -1]);
    let joined = ints(&mut b, "joined", &[0, 0, -1]);
    for layer in 0..LAYERS {
        let mut seeds = 10 * (layer as u64 + 1)..;
        let mut dense = |b: &mut Builder, x: &str| {
            let seed = seeds.next().unwrap();
            let weights = b.initializer(&format!("w{seed}"), random(seed, &[WIDTH, WIDTH]) * 0.4);
            b.op("MatMul", [x, &weights]).add()
        };
        let [q, k, v] = ["query", "key", "value"].map(|kind| {
            let product = dense(&mut b, &x);
            let by_head = b.op("Reshape", [&product, &apart]).add();
            let new = b.op("Transpose", [by_head]).attribute("perm", [0, 2, 1, 3]).add();
            if kind == "query" {
                return new;
            }
            let dims = ["batch".into(), HEADS.into(), "past".into(), SIZE.into()];
            let past = b.input(&format!("past_key_values.{layer}.{kind}"), DType::F32, &dims);
            let all =
                b.op("Concat", [past, new]).attribute("axis", 2).add_as(&format!("present.{layer}.{kind}"));
            b.output(&all);
            all
        });
        let keys = b.op("Transpose", [k]).attribute("perm", [0, 1, 3, 2]).add();
        let scores = b.op("MatMul", [q, keys]).add();
        let masked = b.op("Where", [&is_seen, &scores, &barred]).add();
        let weights = mix(&mut b, masked);
        let mixed = b.op("MatMul", [weights, v]).add();
        let by_token = b.op("Transpose", [mixed]).attribute("perm", [0, 2, 1, 3]).add();
        let flat = b.op("Reshape", [&by_token, &joined]).add();
        let change = dense(&mut b, &flat);
        let sum = b.op("Add", [x, change]).add();
        x = b.op("Tanh", [sum]).add();
    }
    let tied = b.op("Transpose", [words]).add();
    let logits = b.op("MatMul", [x, tied]).add_as("logits");
    b.output(&logits);
    b.model().unwrap()
}

fn decoder() -> Model {
    decoder_with(|b, scores| b.op("Softmax", [scores]).add())
}

fn prompts() -> Vec<Vec<u32>> {
    vec![vec![5, 9, 40, 33, 7, 8, 12], vec![17, 4], vec![49, 0, 21, 22, 23]]
}

/// The logits that follow each token.
fn logits(options: &SessionOptions, tokens: &[u32]) -> ArrayD<f64> {
    let row =
        |of: &dyn Fn(usize) -> i64| Array::from(Array2::from_shape_fn((1, tokens.len()), |(_, at)| of(at)));
    let model = decoder();
    let input = |name: &str| match name {
        "input_ids" => row(&|at| tokens[at].into()),
        "position_ids" => row(&|at| at as i64),
        "attention_mask" => row(&|_| 1),
        _ => Array4::<f32>::zeros((1, HEADS, 0, SIZE)).into(),
    };
    let inputs: Vec<_> = model.inputs().iter().map(|info| (&*info.name, input(&info.name))).collect();
    let mut outputs = Session::new(model.clone(), options.clone()).unwrap().run(&inputs).unwrap();
    outputs.pop().unwrap().1.to_f64().index_axis_move(Axis(0), 0)
}

#[test]
fn each_token_is_the_likeliest_however_the_model_is_spread() {
    let on = |ipus| options(6).target(Target::ipu2().with_ipus(ipus).with_tiles_per_ipu(6));
    let strict = EngineOptions::default().executor(ExecutorKind::Strict);
    let cases = [
        (on(1), 1e-4),
        (on(1).engine(strict), 1e-4),
        (on(3), 1e-4),
        (on(4).tensor_parallel(2).engine(strict), 1e-4),
        (on(1).stream_weights(true), 1e-4),
        (on(1).weights(WeightFormat::Int4), 1e-4),
        (on(2).half(true), 0.2),
    ];
    for (options, tolerance) in cases {
        let mut generator = Generator::new(decoder(), options.clone()).unwrap();
        let generation = Generation::new(NEW).prefill_chunk(3);
        let made = generator.generate(&Prompts::new(prompts()), &generation).unwrap();
        for (prompt, made) in prompts().iter().zip(&made) {
            assert_eq!(made.len(), NEW);
            let all = logits(&options, &[&prompt[..], made].concat());
            for (row, &token) in all.outer_iter().skip(prompt.len() - 1).zip(made) {
                assert!(row.iter().all(|&other| other < row[token as usize] + tolerance), "{options:?}");
            }
        }
        // What the first batch has left in the cache must not show.
        let reversed = Prompts::new(prompts().into_iter().rev());
        assert!(generator.generate(&reversed, &generation).unwrap().iter().rev().eq(&made));
    }
}

#[test]
fn the_programs_share_their_weights_and_a_step_moves_only_tokens() {
    for half in [false, true] {
        let mut generator = Generator::new(decoder(), options(6).half(half)).unwrap();
        let profile =
            generator.compile(&Prompts::new(prompts()), &Generation::new(NEW).context(200)).unwrap();
        let size = if half { 2 } else { 4 };
        assert_eq!(profile.cache_bytes as usize, 2 * LAYERS * 3 * 200 * WIDTH * size);
        assert_eq!(profile.decode.host_bytes, 2 * 3 * 4);
        let kept: u64 = profile.decode.memory.tiles.iter().map(|tile| tile.always_live).sum();
        // The table of words is there twice, since it is also the output head.
        let weights = (2 * WORDS + 4000 + 4 * LAYERS * WIDTH) * WIDTH * size;
        let rest = kept - profile.cache_bytes - weights as u64;
        assert!(rest < 4096, "{rest}");
        assert!(profile.prefill.flops < 7 * profile.decode.flops, "only the last token's logits are made");
    }
}

#[test]
fn draws_follow_the_softmax_of_what_top_k_and_top_p_leave() {
    const DRAWS: usize = 3000;
    const TEMPERATURE: f64 = 2.0;
    let scaled = logits(&options(6), &[7]).mapv(|logit| (logit / TEMPERATURE).exp());
    let mut ranked: Vec<(usize, f64)> = scaled.iter().copied().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let share = |count: usize, of: usize| {
        let [part, whole] = [count, of].map(|count| ranked[..count].iter().map(|each| each.1).sum::<f64>());
        part / whole
    };
    let nucleus = (1..).find(|&count| share(count, 12) >= 0.7).unwrap();
    assert!((2..12).contains(&nucleus));

    let warm = Generation::new(1).temperature(TEMPERATURE as f32);
    let mut generator = Generator::new(decoder(), options(64)).unwrap();
    let batch = Prompts::new(vec![[7]; DRAWS]);
    for (generation, kept) in
        [(warm.clone(), WORDS), (warm.clone().top_k(5), 5), (warm.top_k(12).top_p(0.7), nucleus)]
    {
        let drawn = generator.generate(&batch, &generation).unwrap();
        for (rank, &(token, _)) in ranked.iter().enumerate() {
            let expected =
                if rank < kept { DRAWS as f64 * (share(rank + 1, kept) - share(rank, kept)) } else { 0.0 };
            let seen = drawn.iter().filter(|ids| ids[0] as usize == token).count() as f64;
            assert!((seen - expected).abs() <= 5.0 * expected.sqrt(), "{token}: {seen}, not {expected}");
        }
        assert_eq!(generator.generate(&batch, &generation).unwrap(), drawn);
        assert_ne!(generator.generate(&batch, &generation.seed(1)).unwrap(), drawn);
    }
}

#[test]
fn a_sequence_ends_at_an_end_token_or_a_full_context_and_skips_what_is_suppressed() {
    let mut generator = Generator::new(decoder(), options(6)).unwrap();
    let mut generate =
        |generation: Generation| generator.generate(&Prompts::new(prompts()), &generation).unwrap();
    let free = generate(Generation::new(NEW));
    let end = free[0][2];
    let until_end = |ids: &Vec<u32>| ids.split_inclusive(|&id| id == end).next().unwrap().to_vec();
    assert_eq!(generate(Generation::new(NEW).end_tokens(&[end])), Vec::from_iter(free.iter().map(until_end)));
    assert_eq!(generate(Generation::new(NEW).context(9))[0], free[0][..3]);
    assert!(!generate(Generation::new(NEW).suppress(&[end])).concat().contains(&end));
    assert_eq!(generate(Generation::new(1).first_among(&[11])), [[11]; 3]);
}

#[test]
fn the_largest_sizes_fit_and_slightly_larger_ones_do_not() {
    let mut generator = Generator::new(decoder(), options(2).allow_out_of_memory(true)).unwrap();
    let prompts = |batch| Prompts::new(vec![[1, 2]; batch]);
    let generation = Generation::new(30);
    let largest = generator.largest(&prompts(2), &generation).unwrap();
    let mut fits = |batch, context| {
        generator.compile(&prompts(batch), &generation.clone().context(context)).unwrap().decode.fits
    };
    assert!(fits(largest.batch, 32) && !fits(largest.batch * 11 / 10 + 1, 32), "{largest:?}");
    assert!(fits(2, largest.context) && !fits(2, largest.context * 11 / 10), "{largest:?}");
}

#[test]
fn what_depends_on_the_order_of_keys_is_refused_by_name() {
    let model = decoder_with(|b, scores| {
        let weights = b.op("Softmax", [scores]).add();
        let last = b.op("Constant", [""; 0]).attribute("value_int", -1).add();
        b.op("CumSum", [weights, last]).add()
    });
    let refusal = error_of(
        Generator::new(model, options(6)).unwrap().compile(&Prompts::new(prompts()), &Generation::new(1)),
    );
    assert!(refusal.contains("(CumSum): may depend on the order"), "{refusal}");
}

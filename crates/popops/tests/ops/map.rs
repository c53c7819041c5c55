use poplar_sim::half::f16;
use poplar_sim::ndarray::{ArrayD, Zip};
use poplar_sim::{DType, Data, EngineOptions, HalfOverflow, Result};
use popops::{Expr, arg, cast, fill, map, map_in_place};
use proptest::prelude::*;
use test_device::{Device, assert_close, error_of, floats, halves, random, seeded};

fn evaluate_with(options: EngineOptions, expr: Expr, args: Vec<Data>) -> Result<Data> {
    let mut device = Device::new(4);
    device.options = options;
    let args: Vec<_> = args.into_iter().map(|values| device.scattered_input(values)).collect();
    let out = map(&mut device.cx(), &expr, &args.iter().collect::<Vec<_>>())?;
    Ok(device.try_run(&[&out])?.outputs.remove(0))
}

fn evaluate(expr: Expr, args: Vec<Data>) -> Data {
    evaluate_with(EngineOptions::default(), expr, args).unwrap()
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn a_fused_expression_broadcasts(shape in crate::shapes(), tiles in crate::tile_counts(), ones: [u8; 2], half: bool) {
        let squashed = |mask: u8| shape.iter().enumerate().map(|(axis, &size)| if mask >> axis & 1 == 1 { 1 } else { size }).collect::<Vec<_>>();
        let values = [random(1, &squashed(ones[0])), random(2, &shape), random(3, &squashed(ones[1])[shape.len().min(1)..])];
        let mut device = Device::new(tiles);
        let [a, b, c] = values.each_ref().map(|values| if half { device.scattered_input(halves(values)) } else { device.scattered_input(values.view()) });
        let expr = arg(0).less(arg(1)).select((arg(0) * arg(1) + 0.5).tanh(), (2.0 - arg(2)).sqrt() / 3.0) - arg(2).abs().max(0.25);
        let out = map(&mut device.cx(), &expr, &[&a, &b, &c]).unwrap();

        let [a, b, c] = values.map(|values| values.broadcast(&shape[..]).unwrap().mapv(f64::from));
        let host = |&a: &f64, &b: &f64, &c: &f64| (if a < b { (a * b + 0.5).tanh() } else { (2.0 - c).sqrt() / 3.0 }) - c.abs().max(0.25);
        let run = device.run(&[&out]);
        assert_close(&run.outputs[0], &Zip::from(&a).and(&b).and(&c).map_collect(host), if half { 3e-3 } else { 1e-6 });
        prop_assert_eq!(run.profile.steps.iter().filter(|step| step.name == "map").count(), 1);
    }
}

#[test]
fn a_result_follows_its_operand_so_nothing_is_exchanged() {
    let mut device = Device::new(37);
    let x = device.scattered_input(random(0, &[53, 41])).dim_shuffle(&[1, 0]).unwrap();
    let out = map(&mut device.cx(), &(arg(0) * 2.0), &[&x]).unwrap();
    assert_eq!(device.graph.tile_parts(&out).unwrap(), device.graph.tile_parts(&x).unwrap());
    assert_eq!(device.run(&[&out]).profile.exchange_bytes, 0);
}

#[test]
fn float_functions_match_the_host() {
    let x = random(0, &[300]) * 4.0;
    let check = |expr: Expr, host: fn(f64) -> f64| {
        assert_close(&evaluate(expr, vec![x.view().into()]), &x.mapv(|x| host(x.into())), 1e-6)
    };
    check(-arg(0).exp(), |x| -x.exp());
    check(arg(0).log(), f64::ln);
    check(arg(0).erf(), libm::erf);
    check(arg(0).min(1).pow(3), |x| x.min(1.0).powi(3));
    check(arg(0).pow(1.5), |x| x.powf(1.5));
    check(Expr::from(2.0).pow(arg(0)), f64::exp2);
    check(arg(0).sqrt().max(0), |x| if x < 0.0 { f64::NAN } else { x.sqrt() });
}

#[test]
fn integers_keep_their_precision_wrap_and_divide_towards_zero() {
    assert_eq!(evaluate(arg(0) + 1, vec![[i64::MAX - 1, 1 << 53].into()]), [i64::MAX, (1 << 53) + 1].into());
    assert_eq!(evaluate(arg(0) * 2 / 2, vec![[100_i8, -7].into()]), [-28_i8, -7].into());
    assert_eq!(
        evaluate(arg(0) / arg(1), vec![[-7, 7, i32::MIN].into(), [2, -2, -1].into()]),
        [-3, -3, i32::MIN].into()
    );
    assert_eq!(evaluate((arg(0) / 2).max(3), vec![[u64::MAX, 1].into()]), [u64::MAX / 2, 3].into());
    assert_eq!(
        evaluate(arg(0).pow(arg(1)), vec![[7, -1, 2, 0].into(), [10_i64, -3, -1, 0].into()]),
        [282_475_249, -1, 0, 1].into()
    );
    assert_eq!(evaluate(arg(0).pow(arg(1)), vec![[7].into(), [10.0_f32].into()]), [282_475_249].into());
    assert_eq!(
        evaluate(arg(0).equal(arg(1)), vec![[1_i64 << 40, 5].into(), [(1_i64 << 40) + 1, 5].into()]),
        [false, true].into()
    );
    let by_zero = evaluate_with(EngineOptions::default(), arg(0) / arg(0), vec![[0_u8].into()]);
    assert!(error_of(by_zero).ends_with("an integer was divided by zero"));
}

#[test]
fn casts_cut_towards_zero_and_wrap() {
    let cast_of = |values: Data, dtype| {
        let mut device = Device::new(2);
        let x = device.input(values);
        let out = cast(&mut device.cx(), &x, dtype).unwrap();
        device.eval(&out)
    };
    assert_eq!(cast_of([-2.9_f32, 2.9, 3e9].into(), DType::I64), [-2_i64, 2, 3_000_000_000].into());
    assert_eq!(
        cast_of([0.0_f32, -0.0, 0.1, f32::NAN].into(), DType::Bool),
        [false, false, true, true].into()
    );
    assert_eq!(cast_of([256, -1].into(), DType::U8), [0_u8, 255].into());
    assert_eq!(cast_of([256, 0].into(), DType::Bool), [true, false].into());
    assert_eq!(cast_of([u64::MAX].into(), DType::F32), [2.0_f32.powi(64)].into());
    assert_eq!(cast_of([true].into(), DType::F16), [f16::ONE].into());
}

#[test]
fn half_arithmetic_follows_the_hardware() {
    let result = |mode, expr, values: [f32; 3]| {
        let out = evaluate_with(
            EngineOptions::default().half_overflow(mode),
            expr,
            vec![values.map(f16::from_f32).into()],
        );
        format!("{:?}", floats(&out.unwrap()).into_raw_vec_and_offset().0)
    };
    let values = [2048.0, 100.0, f32::INFINITY];
    // 2049 is not a half, so each addition rounds back down.
    assert_eq!(result(HalfOverflow::Saturate, arg(0) + 1 + 1, values), "[2048.0, 102.0, NaN]");
    assert_eq!(result(HalfOverflow::Saturate, arg(0).exp(), values), "[65504.0, 65504.0, NaN]");
    assert_eq!(result(HalfOverflow::Nan, arg(0) * 100, values), "[NaN, 10000.0, NaN]");
    assert_eq!(result(HalfOverflow::Infinity, arg(0) * 100, values), "[inf, 10000.0, inf]");
    assert_eq!(
        result(HalfOverflow::Saturate, arg(0).max(200).cast(DType::F32), values),
        "[2048.0, 200.0, inf]"
    );
    assert_eq!(
        result(HalfOverflow::Saturate, arg(0).cast(DType::F32).cast(DType::F16), values),
        "[2048.0, 100.0, NaN]"
    );
}

#[test]
fn in_place_first_copies_an_overlapping_input() {
    let mut device = Device::new(4);
    let x = device.scattered_input((0..100).collect::<Vec<i32>>());
    map_in_place(&mut device.cx(), &(arg(0) * 1000 + arg(1)), &[&x, &x.reverse(0).unwrap()]).unwrap();
    fill(&mut device.cx(), &x.slice(0, 97..100).unwrap(), &Data::scalar(-1_i32)).unwrap();
    assert_eq!(
        device.eval(&x),
        (0..100).map(|at| if at < 97 { at * 1000 + 99 - at } else { -1 }).collect::<Vec<i32>>().into()
    );
}

#[test]
fn what_cannot_be_evaluated_is_refused() {
    let mut device = Device::new(4);
    let x = device.input([1.0_f32, 2.0]);
    let n = device.input([1, 2]);
    let wide = device.input(ArrayD::<f32>::zeros(&[2, 3][..]));
    let constant = device.graph.add_constant([1.0_f32], "c");
    let cx = &mut device.cx();
    assert_eq!(error_of(map(cx, &(arg(0) + arg(1)), &[&x, &n])), "add: cannot take f32 and i32");
    assert_eq!(error_of(map(cx, &arg(0).sqrt(), &[&n])), "sqrt: cannot take i32");
    assert_eq!(error_of(map(cx, &(arg(0) * 0.5), &[&n])), "expression: the number 0.5 is not a value of i32");
    assert_eq!(error_of(map(cx, &arg(1), &[&n])), "expression: uses argument 1, but 1 were given");
    assert_eq!(error_of(map(cx, &(arg(0) + arg(1)), &[&wide, &x])), "broadcast: [2, 3] and [2] do not match");
    assert!(error_of(map_in_place(cx, &-arg(0), &[&constant])).contains("the constant `c`"));
    assert!(
        error_of(map_in_place(cx, &-arg(0), &[&x.broadcast(0, 2).unwrap()])).contains("some element twice")
    );
}

#[test]
fn a_broadcast_operand_is_on_a_tile_once() {
    let mut device = Device::new(3);
    let x = device.input(random(1, &[100, 700]));
    let row = device.input(random(2, &[700]));
    let column = device.input(random(3, &[100, 1]));
    let expanded = column.broadcast_to(x.shape()).unwrap();
    map_in_place(&mut device.cx(), &(arg(0) * arg(1) + arg(2)), &[&x, &row, &expanded]).unwrap();
    let run = device.run(&[&x]);
    assert_close(
        &run.outputs[0],
        &(random(1, &[100, 700]) * random(2, &[700]) + random(3, &[100, 1])).mapv(f64::from),
        1e-6,
    );
    assert!(run.profile.memory.tiles.iter().all(|tile| tile.temporaries <= 4 * (700 + 36)));
}

#[test]
fn heavy_or_bulky_work_leaves_a_crowded_operand() {
    let tiles_of = |expr: Expr, values: Data| {
        let mut device = Device::new(64);
        let x = device.input_on(5, values);
        let out = map(&mut device.cx(), &expr, &[&x]).unwrap();
        device.graph.tile_parts(&out).unwrap().len()
    };
    let floats = || Data::from(random(1, &[4096]));
    assert_eq!(
        [
            tiles_of(-arg(0), floats()),
            tiles_of(arg(0).gelu(), floats()),
            tiles_of(arg(0).cast(DType::I64), vec![0_i32; 9000].into())
        ],
        [1, 64, 64]
    );
}

#[test]
fn an_expression_too_deep_for_the_stack_is_refused() {
    let mut device = Device::new(1);
    let x = device.input([0_i32]);
    let counted = |depth| (0..depth).fold(arg(0), |sum, _| sum + 1);
    assert!(
        error_of(map(&mut device.cx(), &counted(1_000_000), &[&x])).contains("nested more than 512 deep")
    );
    let deepest = map(&mut device.cx(), &counted(512), &[&x]).unwrap();
    assert_eq!(device.eval(&deepest), [512].into());
}

#[test]
fn greater_is_false_of_nan() {
    let mut device = Device::new(1);
    let x = device.input([0.0_f32, 1.0, 2.0, f32::NAN]);
    let [above, at_least] =
        [arg(0).greater(1), arg(0).greater_equal(1)].map(|expr| map(&mut device.cx(), &expr, &[&x]).unwrap());
    assert_eq!(
        device.run(&[&above, &at_least]).outputs,
        [[false, false, true, false].into(), [false, true, true, false].into()]
    );
}

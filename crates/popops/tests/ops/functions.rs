//! The less common element-wise operations, and the gradients of expressions.

use poplar_sim::Data;
use popops::{Expr, arg, map};
use test_device::{Device, TILE_COUNTS, assert_close, random};

#[test]
fn functions_and_their_gradients_match_the_host() {
    type Pair = (fn(Expr) -> Expr, fn(f64) -> f64);
    let pairs: [Pair; 19] = [
        (Expr::sin, f64::sin),
        (Expr::cos, f64::cos),
        (Expr::tan, f64::tan),
        (Expr::asin, f64::asin),
        (Expr::acos, f64::acos),
        (Expr::atan, f64::atan),
        (Expr::sinh, f64::sinh),
        (Expr::cosh, f64::cosh),
        (Expr::asinh, f64::asinh),
        (Expr::atanh, f64::atanh),
        (|x| (x + 2).acosh(), |x| (x + 2.0).acosh()),
        (Expr::log1p, f64::ln_1p),
        (Expr::expm1, f64::exp_m1),
        (|x| (x * 7).floor(), |x| (x * 7.0).floor()),
        (|x| (x * 7).ceil(), |x| (x * 7.0).ceil()),
        (|x| (x * 7).round(), |x| (x * 7.0).round_ties_even()),
        (Expr::sign, f64::signum),
        (|x| 2.3 % (x + 1), |x| f64::from(2.3_f32) % (x + 1.0)),
        // The root of a negative number is NaN, in the branch that is not taken.
        (|x| x.clone().less(0).select(x.clone() * 2, x.sqrt()), |x| if x < 0.0 { x * 2.0 } else { x.sqrt() }),
    ];
    let values = random(1, &[211]).mapv(|x| x * 0.75 + 0.001_f32.copysign(x));
    for ((expr, definition), tiles) in pairs.into_iter().zip(TILE_COUNTS.into_iter().cycle()) {
        let mut device = Device::new(tiles);
        let expr = expr(arg(0));
        let x = device.scattered_input(values.clone());
        let gradient = device.input(vec![3.0_f32; values.len()]);
        let slope = expr.gradient(0, arg(1), None).unwrap_or(0.0.into());
        let [y, slope] = [expr, slope].map(|expr| map(&mut device.cx(), &expr, &[&x, &gradient]).unwrap());
        let run = device.run(&[&y, &slope]);
        let exact = values.mapv(f64::from);
        assert_close(&run.outputs[0], &exact.mapv(definition), 1e-5);
        assert_close(
            &run.outputs[1],
            &exact.mapv(|x| 3.0 * (definition(x + 1e-8) - definition(x - 1e-8)) / 2e-8),
            1e-4,
        );
    }
}

#[test]
fn bits_shift_out_and_remainders_follow_the_dividend() {
    let mut device = Device::new(4);
    let a = device.input([-7_i8, 7, -128, 1]);
    let b = device.input([2_i8, 3, 9, 100]);
    let wide = device.input([u64::MAX, 5]);
    let by = device.input([63_u64, 64]);
    let narrow = [arg(0) % arg(1), arg(0) << arg(1), arg(0) >> arg(1), !arg(0) ^ arg(1)]
        .map(|expr| map(&mut device.cx(), &expr, &[&a, &b]).unwrap());
    let wide = [arg(0) >> arg(1), arg(0) << arg(1), arg(0).sign()]
        .map(|expr| map(&mut device.cx(), &expr, &[&wide, &by]).unwrap());
    let outputs = device.run(&narrow.iter().chain(&wide).collect::<Vec<_>>()).outputs;
    assert_eq!(
        outputs[..4],
        [[-1_i8, 1, -2, 1], [-28, 56, 0, 0], [-2, 0, -1, 0], [4, -5, 118, -102]].map(Data::from)
    );
    assert_eq!(outputs[4..], [[1_u64, 0], [1 << 63, 0], [1, 1]].map(Data::from));
}

//! Operators that go through floats must still be exact for integers.

use popart_ir::ndarray::{Array2, arr1, array};
use rand::RngExt;
use test_device::{error_of, rng};

use crate::eval;

#[test]
fn the_length_of_a_vector_is_exact() {
    let mut rng = rng(1);
    let mut x = Array2::from_shape_fn((380, 3), |(row, _)| {
        rng.random_range(-(1_i64 << (row / 10))..=1 << (row / 10))
    });
    x.row_mut(0).assign(&arr1(&[21_000_003, -28_000_004, 0]));
    x.row_mut(1).assign(&arr1(&[(1 << 39) + 1, 0, 0]));
    x.row_mut(2).fill(0);
    let expected = x
        .rows()
        .into_iter()
        .map(|row| row.iter().map(|&x| i128::from(x).pow(2)).sum::<i128>().isqrt() as i64);
    let lengths = |x: Array2<i64>| {
        eval(13, &[x.into()], |b| {
            b.op("ReduceL2", ["a"]).attribute("axes", vec![1]).attribute("keepdims", 0).add()
        })
    };
    assert_eq!(lengths(x.clone()).unwrap(), Vec::from_iter(expected).into());
    assert!(error_of(lengths(array![[1 << 41]])).contains("2^40"));
}

#[test]
fn shrinking_and_log_sum_exp_keep_the_last_digits() {
    let x = || [arr1(&[16_777_219_i64, -16_777_219, 0]).into()];
    let shrunk = eval(13, &x(), |b| b.op("Shrink", ["a"]).attribute("bias", 1.5_f32).add());
    assert_eq!(shrunk.unwrap(), arr1(&[16_777_217_i64, -16_777_217, 0]).into());
    assert_eq!(
        eval(13, &x(), |b| b.op("ReduceLogSumExp", ["a"]).add()).unwrap(),
        arr1(&[16_777_219_i64]).into()
    );
}

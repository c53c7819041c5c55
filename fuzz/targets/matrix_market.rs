//! A Matrix Market file, and the regrouping that `popsim sparse --block` does.
#![no_main]

use popsparse::SparseMatrix;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(matrix) = SparseMatrix::from_matrix_market(text) else { return };
    assert!(matrix.values().iter().all(|value| value.is_finite()));
    let _ = matrix.with_block([2, 2]);
    let pattern = matrix.pattern();
    assert_eq!(SparseMatrix::from_coo(pattern.shape(), pattern.block(), &matrix.to_coo()).unwrap(), matrix);
});

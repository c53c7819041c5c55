//! Host formats, and slices of a matrix on the device.

use poplar_sim::ndarray::{Array2, array};
use poplar_sim::{DType, Graph, Target};
use popsparse::{Compressed, Coo, Pattern, SparseMatrix};
use test_device::error_of;

#[test]
fn a_row_and_a_column_are_views_that_can_be_read_without_running() {
    let graph = Graph::new(Target::ipu2()).unwrap();
    let pattern = crate::pattern([3, 3], [2, 2], &[[0, 0], [0, 2], [1, 1], [1, 2], [2, 0], [2, 1]]);
    assert_eq!(pattern.create_tensor(&graph, DType::F32, "blocks").unwrap().shape(), [6, 4]);
    let blocks =
        graph.add_constant(Array2::from_shape_fn((6, 4), |(block, at)| (block * 4 + at) as i32), "blocks");
    assert_eq!(graph.constant_values(&pattern.row(&blocks, 1).unwrap()).unwrap(), Some([2, 3, 6, 7].into()));
    assert_eq!(
        graph.constant_values(&pattern.column(&blocks, 0).unwrap()).unwrap(),
        Some([0, 2, 16, 18].into())
    );
    assert!(error_of(pattern.row(&blocks, 6)).contains("out of range"));
}

#[test]
fn formats_convert_to_each_other() {
    let coo = Coo { rows: vec![2, 0, 0], columns: vec![0, 1, 0], values: vec![5.0, 6.0, 3.0, 4.0, 1.0, 2.0] };
    let matrix = SparseMatrix::from_coo([3, 4], [1, 2], &coo).unwrap();
    assert_eq!(matrix.to_dense().unwrap(), array![[1.0, 2.0, 3.0, 4.0], [0.0; 4], [5.0, 6.0, 0.0, 0.0]]);
    assert_eq!(
        matrix.to_csr().unwrap(),
        Compressed {
            starts: vec![0, 2, 2, 3],
            indices: vec![0, 1, 0],
            values: vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
        }
    );
    assert_eq!(
        matrix.to_csc().unwrap(),
        Compressed {
            starts: vec![0, 2, 3],
            indices: vec![0, 2, 0],
            values: vec![1.0, 2.0, 5.0, 6.0, 3.0, 4.0]
        }
    );
    assert_eq!(SparseMatrix::from_csr([3, 4], [1, 2], &matrix.to_csr().unwrap()).unwrap(), matrix);
    assert_eq!(SparseMatrix::from_csc([3, 4], [1, 2], &matrix.to_csc().unwrap()).unwrap(), matrix);
    assert_eq!(SparseMatrix::from_coo([3, 4], [1, 2], &matrix.to_coo()).unwrap(), matrix);
    assert_eq!(matrix.with_block([3, 2]).unwrap().to_dense().unwrap(), matrix.to_dense().unwrap());

    assert!(error_of(matrix.with_block([2, 2])).contains("cannot be cut"));
    assert!(error_of(SparseMatrix::from_coo([3, 4], [1, 1], &coo)).contains("need 3 values, not 6"));
    assert!(
        error_of(SparseMatrix::from_csr([3, 4], [1, 2], &matrix.to_csc().unwrap()))
            .contains("needs 4 starts")
    );
    assert!(error_of(Pattern::new([2, 2], [1, 1], [[0, 2]])).contains("outside"));
    assert!(error_of(Pattern::new([2, 2], [1, 1], [[1, 1], [0, 0], [1, 1]])).contains("listed twice"));
}

#[test]
fn matrix_market_files_are_read_as_people_save_them() {
    let read = |kind: &str, body: &str| {
        SparseMatrix::from_matrix_market(&format!(
            "\u{feff}%%MatrixMarket matrix coordinate {kind}\r\n% note\r\n\r\n{body}"
        ))
    };
    let dense = |kind, body| read(kind, body).unwrap().to_dense().unwrap();
    assert_eq!(
        dense("Real General", "2 2 3\n1\t2  1.5D1\n2 1 -1\n2 1 -1\n"),
        array![[0.0, 15.0], [-2.0, 0.0]]
    );
    assert_eq!(dense("pattern symmetric", "2 2 2\n1 1\n2 1"), array![[1.0, 1.0], [1.0, 0.0]]);
    assert_eq!(dense("integer skew-symmetric", "2 2 1\n2 1 3"), array![[0.0, -3.0], [3.0, 0.0]]);
    assert_eq!(
        error_of(read("real general", "2 2 1\n0 1 1")),
        "Matrix Market line 5: (0, 1) is outside 2×2, counting from 1"
    );
    assert!(
        error_of(read("real general", "2 2 99999999999\n1 1 1"))
            .contains("declares 99999999999 entries, but 1 follow")
    );
    assert!(error_of(read("real general", "2 2 1\n1 1 1,5")).contains("not `1 1 1,5`"));
    assert!(error_of(read("complex general", "")).contains("`complex` values are not supported"));
    assert!(error_of(SparseMatrix::from_matrix_market("2 2 0")).contains("is not a banner"));
}

#[test]
fn a_size_that_a_file_only_claims_is_not_allocated() {
    let read = |body: &str| {
        SparseMatrix::from_matrix_market(&format!("%%MatrixMarket matrix coordinate real general\n{body}"))
    };
    let huge = read("16777216 16777216 1\n1 1 1").unwrap();
    assert!(error_of(huge.to_dense()).contains("cannot allocate"));
    assert!(error_of(huge.with_block([1 << 24; 2])).contains("cannot allocate"));
    assert!(error_of(read("1 1 2\n1 1 3e38\n1 1 3e38")).contains("add up to more than an f32 holds"));
}

#[test]
fn a_matrix_market_array_lists_its_columns() {
    let read = |kind: &str, body: &str| {
        SparseMatrix::from_matrix_market(&format!("%%MatrixMarket matrix array {kind}\n{body}"))
    };
    let general = read("unsigned-integer general", "2 3\n1\n0\n0\n4\n5\n0\n").unwrap();
    assert_eq!(general.to_dense().unwrap(), array![[1.0, 0.0, 5.0], [0.0, 4.0, 0.0]]);
    assert_eq!(general.pattern().positions().len(), 3);
    assert_eq!(
        read("real symmetric", "2 2\n1\n2\n3").unwrap().to_dense().unwrap(),
        array![[1.0, 2.0], [2.0, 3.0]]
    );
    assert_eq!(
        read("real skew-symmetric", "2 2\n7").unwrap().to_dense().unwrap(),
        array![[0.0, -7.0], [7.0, 0.0]]
    );
    assert!(error_of(read("real general", "2 2\n1\n2\n3")).contains("declares 4 entries, but 3 follow"));
    assert!(error_of(read("real general", "1 1\n1\n2")).contains("declares 1 entries, but 2 follow"));
    assert!(error_of(read("pattern general", "1 1")).contains("must have values"));
}

//! Softmax and its gradient, against popnn's on each row's elements and against f64 on the host.

use poplar_sim::ndarray::{ArrayD, Axis};
use poplar_sim::{DType, EngineOptions, HalfOverflow};
use popsparse::{Pattern, SoftmaxOptions, SparseMatrix, SubBlockMask};
use test_device::{Device, assert_close, error_of, floats, random};

use crate::{pattern, typed};

const UPPER: SubBlockMask = SubBlockMask::ZeroUpperTriangle;

/// For each row, the column and the place in the tensor of each stored element.
fn stored(pattern: &Pattern) -> Vec<Vec<(usize, usize)>> {
    let places = SparseMatrix::new(
        pattern.clone(),
        (1..=pattern.tensor_shape().iter().product()).map(|place: usize| place as f32).collect(),
    );
    let of_row = |row: Vec<f32>| {
        row.into_iter()
            .enumerate()
            .filter(|&(_, place)| place > 0.0)
            .map(|(column, place)| (column, place as usize - 1))
            .collect()
    };
    places.unwrap().to_dense().unwrap().axis_iter(Axis(0)).map(|row| of_row(row.to_vec())).collect()
}

fn check(
    pattern: &Pattern,
    dtype: DType,
    [low, high]: [f32; 2],
    mask: SubBlockMask,
    groups: usize,
    in_place: bool,
) {
    let mut device = Device::new(1472);
    let tolerance = if dtype == DType::F16 { 1e-2 } else { 1e-3 };
    device.options = EngineOptions::default().half_overflow(HalfOverflow::Nan).trap(true);
    let logits = typed(&((random(1, &pattern.tensor_shape()) + 1.0) * ((high - low) / 2.0) + low), dtype);
    let slopes = typed(&random(2, &pattern.tensor_shape()), dtype);
    let x = device.scattered_input(logits.clone());
    let original = device.input(logits.clone());
    let dy = device.input(slopes.clone());
    let cx = &mut device.cx();
    let options = SoftmaxOptions::default().mask(mask).groups(groups);
    let y = if in_place {
        popsparse::softmax_in_place(cx, pattern, &x, options).map(|()| x)
    } else {
        popsparse::softmax(cx, pattern, &x, options)
    }
    .unwrap();
    let mut outputs = vec![popsparse::softmax_gradient(cx, pattern, &y, &dy).unwrap(), y];

    let logits = floats(&logits).flatten().to_vec();
    let slopes = floats(&slopes).flatten().to_vec();
    let mut live_places = Vec::new();
    let mut expected = vec![0.0; logits.len()];
    let mut expected_gradient = vec![0.0; logits.len()];
    for (row, elements) in stored(pattern).into_iter().enumerate() {
        let diagonal = row % (pattern.shape()[0] / groups);
        let is_live = |column: usize| {
            mask == SubBlockMask::None || column == diagonal || (column < diagonal) == (mask == UPPER)
        };
        let offset = elements.iter().take_while(|element| !is_live(element.0)).count();
        let places = elements.iter().filter(|element| is_live(element.0));
        let places: Vec<_> = places.map(|&(_, place)| place).collect();
        let most = places.iter().map(|&place| logits[place]).fold(f64::MIN, f64::max);
        let total: f64 = places.iter().map(|&place| (logits[place] - most).exp()).sum();
        places.iter().for_each(|&place| expected[place] = (logits[place] - most).exp() / total);
        let mean: f64 = places.iter().map(|&place| expected[place] * slopes[place]).sum();
        places.iter().for_each(|&place| expected_gradient[place] = expected[place] * (slopes[place] - mean));

        let [row_logits, row_slopes] = [&original, &dy]
            .map(|tensor| pattern.row(tensor, row).unwrap().slice(0, offset..offset + places.len()).unwrap());
        let dense = popnn::softmax(cx, &row_logits, 0).unwrap();
        outputs.extend([popnn::softmax_gradient(cx, &dense, &row_slopes, 0).unwrap(), dense]);
        live_places.push(places);
    }
    let results = device.run(&outputs.iter().collect::<Vec<_>>()).outputs;
    for (which, expected) in [expected_gradient, expected].into_iter().enumerate() {
        let sparse = floats(&results[which]).flatten().to_vec();
        assert_eq!(results[which].dtype(), dtype);
        assert!(
            (0..sparse.len())
                .all(|place| sparse[place] == 0.0 || live_places.iter().any(|live| live.contains(&place))),
            "masked elements are 0"
        );
        assert_close(
            &results[which],
            &ArrayD::from_shape_vec(&pattern.tensor_shape()[..], expected).unwrap(),
            tolerance,
        );
        for (places, dense) in live_places.iter().zip(results[2 + which..].iter().step_by(2)) {
            assert_close(
                dense,
                &places
                    .iter()
                    .map(|&place| sparse[place])
                    .collect::<poplar_sim::ndarray::Array1<_>>()
                    .into_dyn(),
                tolerance,
            );
        }
    }
}

#[test]
fn without_a_mask() {
    let square = pattern([3, 3], [2, 2], &[[0, 0], [1, 0], [1, 1], [2, 1]]);
    for (dtype, range, in_place) in [
        (DType::F32, [0.0, 1.0], false),
        (DType::F32, [-1000.0, 1000.0], false),
        (DType::F32, [0.0, 1.0], true),
        (DType::F16, [0.0, 1.0], false),
        (DType::F16, [0.0, 1.0], true),
    ] {
        check(&square, dtype, range, SubBlockMask::None, 1, in_place);
    }
    for dtype in [DType::F32, DType::F16] {
        check(
            &pattern([4, 3], [2, 3], &[[0, 0], [0, 1], [1, 1], [2, 0], [2, 1]]),
            dtype,
            [-1.0, 1.0],
            SubBlockMask::None,
            1,
            false,
        );
    }
}

#[test]
fn with_a_mask_that_leaves_rows_empty() {
    let positions = [[0, 0], [1, 1], [2, 0], [3, 2]];
    check(&pattern([5, 3], [2, 3], &positions), DType::F32, [0.0, 1.0], UPPER, 1, false);
    for range in [[0.0, 1.0], [-1.0, 1.0], [0.0, 30_000.0]] {
        check(&pattern([4, 3], [2, 3], &positions), DType::F16, range, UPPER, 1, false);
    }
}

#[test]
fn with_groups_and_several_blocks_in_a_row() {
    let upper =
        pattern([6, 3], [2, 3], &[[0, 0], [1, 0], [1, 1], [2, 1], [3, 0], [4, 0], [4, 1], [5, 0], [5, 1]]);
    let lower = pattern(
        [6, 3],
        [2, 3],
        &[[0, 0], [0, 2], [1, 0], [1, 1], [2, 1], [2, 2], [4, 0], [4, 1], [4, 2], [5, 1]],
    );
    for dtype in [DType::F32, DType::F16] {
        check(&upper, dtype, [-4.0, 4.0], UPPER, 2, true);
        check(&lower, dtype, [-4.0, 4.0], SubBlockMask::ZeroLowerTriangle, 2, false);
    }
    let mut device = Device::new(4);
    let x = device.input(random(0, &lower.tensor_shape()));
    let mut refused = |options| error_of(popsparse::softmax(&mut device.cx(), &lower, &x, options));
    assert!(refused(SoftmaxOptions::default().mask(UPPER)).contains("block [0, 2] is wholly masked"));
    assert!(refused(SoftmaxOptions::default().groups(4)).contains("6 rows of blocks are not 4 groups"));
}

//! Each norm and its gradients against its definition in f64.

use poplar_sim::ndarray::{ArrayD, Dimension, array};
use popnn::{LocalResponseNorm, Norm};
use test_device::{Device, TILE_COUNTS, assert_close, error_of, halves, random};

use crate::check_slope;

/// Short rows that stay whole, long ones that are spread, and empty ones.
const SHAPES: [[usize; 3]; 6] = [[3, 6, 7], [1, 2, 1], [5, 14, 33], [1, 2, 10_007], [0, 4, 4], [3, 2, 0]];

/// A norm, the set that each element is in, and the axis that a scale runs along.
type Kind = (Norm, fn(&[usize], &[usize]) -> [usize; 2], usize);

fn kinds() -> [Kind; 5] {
    [
        (Norm::layer(1), |at, _| [at[0], 0], 2),
        (Norm::rms(2), |at, _| [at[0], at[1]], 2),
        (Norm::batch(), |at, _| [0, at[1]], 1),
        (Norm::instance(), |at, _| [at[0], at[1]], 1),
        (Norm::group(2), |at, shape| [at[0], at[1] / (shape[1] / 2)], 1),
    ]
}

fn on_host((norm, set_of, axis): Kind, [x, scale, bias]: [&ArrayD<f64>; 3]) -> ArrayD<f64> {
    let mean_of = |terms: ArrayD<f64>| {
        let mut sums = std::collections::HashMap::<_, (f64, f64)>::new();
        for (at, term) in terms.indexed_iter() {
            let (sum, count) = sums.entry(set_of(at.slice(), x.shape())).or_default();
            (*sum, *count) = (*sum + term, *count + 1.0);
        }
        ArrayD::from_shape_fn(x.shape(), |at| {
            sums.get(&set_of(at.slice(), x.shape())).map_or(0.0, |(sum, count)| sum / count)
        })
    };
    let centred = if norm == Norm::rms(2) { x.clone() } else { x - mean_of(x.clone()) };
    let normalised = &centred / mean_of(&centred * &centred).mapv(|variance| (variance + 0.01).sqrt());
    ArrayD::from_shape_fn(x.shape(), |at| normalised[&at] * scale[at[axis]] + bias[at[axis]])
}

#[test]
fn norms_and_their_gradients_match_their_definitions() {
    for (number, shape) in SHAPES.into_iter().enumerate() {
        for (kind, tiles) in kinds().into_iter().zip(TILE_COUNTS.into_iter().cycle().skip(number)) {
            let norm = kind.0.epsilon(0.01);
            let mut device = Device::new(tiles);
            let values = [
                random(1, &shape),
                random(2, &[shape[kind.2]]),
                random(3, &[shape[kind.2]]),
                random(4, &shape),
            ];
            let [x, scale, bias, gradient] =
                values.each_ref().map(|values| device.scattered_input(values.clone()));
            let narrow = [0, 1, 2].map(|position| device.scattered_input(halves(&values[position])));
            let cx = &mut device.cx();
            let (y, statistics) = norm.apply(cx, &x, Some(&scale), Some(&bias)).unwrap();
            let half = norm.apply(cx, &narrow[0], Some(&narrow[1]), Some(&narrow[2])).unwrap().0;
            let of_x = norm.input_gradient(cx, &x, Some(&scale), &statistics, &gradient).unwrap();
            let of_scale = norm.scale_gradient(cx, &x, scale.shape(), &statistics, &gradient).unwrap();

            let outputs = device.run(&[&y, &half, &of_x, &of_scale]).outputs;
            let [x, scale, bias, gradient] = values.map(|values| values.mapv(f64::from));
            assert_close(&outputs[0], &on_host(kind, [&x, &scale, &bias]), 2e-5);
            assert_close(&outputs[1], &on_host(kind, [&x, &scale, &bias]), 2e-3);
            check_slope(&outputs[2], &x, |x| (on_host(kind, [x, &scale, &bias]) * &gradient).sum());
            check_slope(&outputs[3], &scale, |scale| (on_host(kind, [&x, scale, &bias]) * &gradient).sum());
        }
    }
}

#[test]
fn local_response_norm_and_its_gradient_match_its_definition() {
    for ((shape, size), tiles) in
        SHAPES.into_iter().zip([3, 1, 4, 5, 2, 2]).zip(TILE_COUNTS.into_iter().cycle())
    {
        let on_host = |x: &ArrayD<f64>| {
            ArrayD::from_shape_fn(x.shape(), |at| {
                let channels = at[1].saturating_sub((size - 1) / 2)..shape[1].min(at[1] + size / 2 + 1);
                x[&at]
                    / (2.0
                        + 3.0 / size as f64
                            * channels.map(|channel| x[[at[0], channel, at[2]]].powi(2)).sum::<f64>())
                    .powf(0.75)
            })
        };
        let norm = LocalResponseNorm::new(size).alpha(3.0).beta(0.75).bias(2.0);
        let mut device = Device::new(tiles);
        let values = [random(1, &shape), random(2, &shape)];
        let [x, gradient] = values.each_ref().map(|values| device.scattered_input(values.clone()));
        let y = norm.apply(&mut device.cx(), &x).unwrap();
        let of_x = norm.input_gradient(&mut device.cx(), &x, &gradient).unwrap();
        let outputs = device.run(&[&y, &of_x]).outputs;
        let [x, gradient] = values.map(|values| values.mapv(f64::from));
        assert_close(&outputs[0], &on_host(&x), 1e-5);
        check_slope(&outputs[1], &x, |x| (on_host(x) * &gradient).sum());
    }
}

#[test]
fn a_mean_far_above_the_spread_does_no_harm() {
    let mut device = Device::new(4);
    let x = device.input(array![[9999.0_f32, 10_001.0], [5000.0, 5000.0]]);
    let integers = device.input([1]);
    assert!(error_of(Norm::layer(0).apply(&mut device.cx(), &integers, None, None)).contains("needs floats"));
    let (by_row, statistics) = Norm::layer(1).epsilon(1e-12).apply(&mut device.cx(), &x, None, None).unwrap();
    let by_column = Norm::batch()
        .epsilon(1e-12)
        .apply(&mut device.cx(), &x.move_axis(0, 1).unwrap(), None, None)
        .unwrap()
        .0;
    let expected =
        [array![[-1.0_f32, 1.0], [0.0, 0.0]], array![[-1.0, 0.0], [1.0, 0.0]], array![[10_000.0], [5000.0]]];
    assert_eq!(
        device.run(&[&by_row, &by_column, &statistics.mean]).outputs,
        expected.map(poplar_sim::Data::from)
    );
}

#[test]
fn gradients_and_statistics_of_other_shapes_are_refused() {
    let mut device = Device::new(4);
    let [x, column, transposed] = [[4, 6], [4, 1], [6, 4]].map(|shape| device.input(random(0, &shape)));
    let cx = &mut device.cx();
    let (_, statistics) = Norm::layer(1).apply(cx, &x, None, None).unwrap();
    for refused in [
        Norm::layer(1).input_gradient(cx, &x, None, &statistics, &transposed),
        Norm::layer(1).scale_gradient(cx, &x, &[6], &statistics, &transposed),
        LocalResponseNorm::new(3).input_gradient(cx, &x, &column),
        popnn::softmax_gradient(cx, &x, &column, 1),
        popnn::log_softmax_gradient(cx, &x, &column, 1),
    ] {
        assert!(test_device::error_of(refused).contains("is not a gradient of"));
    }
    assert!(
        test_device::error_of(Norm::batch().input_gradient(cx, &x, None, &statistics, &x))
            .contains("needs statistics")
    );
    assert!(
        test_device::error_of(Norm::batch().epsilon(f32::NAN).apply(cx, &x, None, None))
            .contains("epsilon NaN")
    );
}

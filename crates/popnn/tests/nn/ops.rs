//! Softmax, losses and non-linearities.

use poplar_sim::half::f16;
use poplar_sim::ndarray::{ArrayD, Axis, array};
use poplar_sim::{Data, EngineOptions, HalfOverflow};
use popnn::{Nll, NonLinearity, Norm, Reduction, non_linearity, softmax};
use popops::arg;
use test_device::{Device, TILE_COUNTS, assert_close, floats, halves, random};

/// Short rows that stay whole, long ones that are spread, and empty ones.
const SHAPES: [[usize; 3]; 7] =
    [[3, 5, 7], [1, 1, 1], [41, 13, 33], [1, 2, 20_011], [2, 1009, 3], [0, 3, 4], [3, 2, 0]];

type Convert = fn(&ArrayD<f32>) -> Data;
type Definition = fn(f64) -> f64;

/// Each device and float type, with a way to convert to that type and its tolerance.
fn settings() -> impl Iterator<Item = (Device, Convert, f64)> {
    let types: [(Convert, f64); 2] =
        [(|values| values.view().into(), 2e-5), (|values| halves(values).into(), 5e-3)];
    TILE_COUNTS
        .into_iter()
        .flat_map(move |tiles| types.map(|(convert, tolerance)| (Device::new(tiles), convert, tolerance)))
}

fn host_softmax(x: &ArrayD<f32>, axis: usize) -> ArrayD<f64> {
    let mut result = x.mapv(f64::from);
    for mut row in result.lanes_mut(Axis(axis)) {
        let max = row.fold(f64::NEG_INFINITY, |a, &b| a.max(b));
        row.mapv_inplace(|x| (x - max).exp());
        row /= row.sum();
    }
    result
}

#[test]
fn softmax_matches_its_definition_on_any_axis() {
    for (shape, axis) in SHAPES.into_iter().flat_map(|shape| [(shape, 1), (shape, 2)]) {
        for (mut device, convert, tolerance) in settings() {
            let values = random(5, &shape) * 8.0;
            let x = device.scattered_input(convert(&values));
            let out = softmax(&mut device.cx(), &x, axis).unwrap();
            let actual = floats(&device.eval(&out));
            let expected = host_softmax(&values, axis);
            assert_eq!(actual.shape(), expected.shape());
            assert!(
                actual.iter().zip(&expected).all(|(a, e)| (a - e).abs() <= tolerance * (e + 1e-4)),
                "{shape:?} on axis {axis}"
            );
        }
    }
}

#[test]
fn softmax_is_stable() {
    let infinity = f32::INFINITY;
    let values = array![
        [1000.0, 1001.0, 0.0],
        [f32::MIN, f32::MIN, f32::MIN],
        [-infinity, 5.0, -infinity],
        [-infinity, -infinity, -infinity]
    ]
    .into_dyn();
    let mut device = Device::new(4);
    let x = device.input(values.view());
    let out = softmax(&mut device.cx(), &x, 1).unwrap();
    assert_close(&device.eval(&out), &host_softmax(&values, 1), 1e-7);

    let mut device = Device::new(4);
    device.options = EngineOptions::default().half_overflow(HalfOverflow::Nan).trap(true);
    let x = device.input([f16::from_f32(30_000.0), f16::ZERO]);
    let out = softmax(&mut device.cx(), &x, 0).unwrap();
    assert_eq!(device.eval(&out), [f16::ONE, f16::ZERO].into());
}

#[test]
fn a_long_row_is_spread_over_the_tiles() {
    let mut device = Device::new(1472);
    let x = device.input(Data::scalar(0.0_f32).splat(&[1, 400_000]).unwrap());
    let probabilities = softmax(&mut device.cx(), &x, 1).unwrap();
    Norm::layer(1).apply(&mut device.cx(), &probabilities, None, None).unwrap();
    assert!(device.graph.compile(&[device.program]).unwrap().profile().memory.max_tile_bytes < 30_000);
}

#[test]
fn non_linearities_match_their_definitions_and_saturate() {
    let definitions: [(NonLinearity, Definition); 16] = [
        (NonLinearity::LeakyRelu(0.25), |x| x.max(x / 4.0)),
        (NonLinearity::ThresholdedRelu(1.0), |x| if x > 1.0 { x } else { 0.0 }),
        (NonLinearity::Celu(2.0), |x| x.max(0.0) + 2.0 * (x.min(0.0) / 2.0).exp_m1()),
        (NonLinearity::Selu(1.5, 2.0), |x| 2.0 * x.max(0.0) + 3.0 * x.min(0.0).exp_m1()),
        (NonLinearity::HardSigmoid(0.25, 0.5), |x| (x / 4.0 + 0.5).clamp(0.0, 1.0)),
        (NonLinearity::HardSwish, |x| x * (x / 6.0 + 0.5).clamp(0.0, 1.0)),
        (NonLinearity::Softplus, |x| if x > 50.0 { x } else { x.exp().ln_1p() }),
        (NonLinearity::Softsign, |x| x / (1.0 + x.abs())),
        (NonLinearity::Mish, |x| x * x.exp().ln_1p().tanh()),
        (NonLinearity::ScaledTanh(2.0, 0.5), |x| 2.0 * (x / 2.0).tanh()),
        (NonLinearity::Relu, |x| x.max(0.0)),
        (NonLinearity::Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        (NonLinearity::Tanh, f64::tanh),
        (NonLinearity::Gelu, |x| 0.5 * x * (1.0 + libm::erf(x / 2.0_f64.sqrt()))),
        (NonLinearity::GeluTanh, |x| {
            0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh())
        }),
        (NonLinearity::Swish, |x| x / (1.0 + (-x).exp())),
    ];
    let mut values = random(9, &[211]) * 8.0;
    (values[0], values[1]) = (1000.0, -1000.0);
    for (function, definition) in definitions {
        for (mut device, convert, tolerance) in settings().take(4) {
            let x = device.scattered_input(convert(&values));
            let out = non_linearity(&mut device.cx(), &x, function).unwrap();
            let slope = popops::map(
                &mut device.cx(),
                &function.input_gradient(arg(0), arg(1), popops::Expr::from(1).cast(x.dtype())),
                &[&x, &out],
            )
            .unwrap();
            let run = device.run(&[&out, &slope]);
            assert_close(&run.outputs[0], &values.mapv(|x| definition(x.into())), tolerance / 4.0);
            let difference =
                |x: f32| (definition(f64::from(x) + 1e-6) - definition(f64::from(x) - 1e-6)) / 2e-6;
            assert_close(&run.outputs[1], &values.mapv(difference), tolerance);
        }
    }
}

#[test]
fn the_loss_and_its_gradients_match_their_definitions_when_rows_are_split() {
    for (rows, classes, reduction) in [
        (3, 1009, Reduction::Mean),
        (101, 7, Reduction::Sum),
        (5, 300, Reduction::None),
        (0, 4, Reduction::Mean),
    ] {
        for (mut device, convert, tolerance) in settings() {
            let values = random(1, &[rows, classes]).mapv(|x| x / 4.0 + 0.5);
            let labels: Vec<i32> =
                (0..rows).map(|row| if row == 1 { -7 } else { (row * 401 % classes) as i32 }).collect();
            let nll = Nll::new(reduction).ignore_index(Some(-7));
            let p = device.scattered_input(convert(&values));
            let label_tensor = device.scattered_input(labels.clone());
            let seed = device.input(convert(&ArrayD::from_elem(nll.shape(&[rows]), 2.0)));
            let (loss, of_logits) =
                nll.loss_and_logits_gradient(&mut device.cx(), &p, &label_tensor, &seed).unwrap();
            let of_probabilities = nll.input_gradient(&mut device.cx(), &p, &label_tensor, &seed).unwrap();

            let p = floats(&convert(&values));
            let share = if reduction == Reduction::Mean { 1.0 / (rows.max(2) - 1) as f64 } else { 1.0 };
            let losses = ArrayD::from_shape_fn(&[rows][..], |at| {
                usize::try_from(labels[at[0]]).map_or(0.0, |label| -p[[at[0], label]].ln() * share)
            });
            let by_element = |rule: fn(f64, f64) -> f64| {
                ArrayD::from_shape_fn(p.shape(), |at| {
                    if at[0] == 1 {
                        0.0
                    } else {
                        2.0 * share * rule(p[&at], f64::from(labels[at[0]] == at[1] as i32))
                    }
                })
            };
            let run = device.run(&[&loss, &of_logits, &of_probabilities]);
            assert_close(
                &run.outputs[0],
                &if reduction == Reduction::None { losses } else { losses.sum_axis(Axis(0)) },
                tolerance,
            );
            assert_close(&run.outputs[1], &by_element(|p, one_hot| p - one_hot), tolerance);
            assert_close(&run.outputs[2], &by_element(|p, one_hot| -one_hot / p), tolerance);
        }
    }
}

#[test]
fn rows_too_large_to_copy_are_not_copied() {
    let mut device = Device::new(16);
    let x = device.input(Data::scalar(0.0_f32).splat(&[17, 50_000]).unwrap());
    softmax(&mut device.cx(), &x, 1).unwrap();
    assert!(
        device.graph.compile(&[device.program]).unwrap().profile().memory.max_tile_bytes
            < 2 * 17 * 50_000 * 4 / 16 + 10_000
    );
}

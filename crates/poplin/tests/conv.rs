//! Each pass of a convolution against a plain host loop, on both executors.

use poplar_sim::ndarray::{ArrayD, Dimension, IxDyn, indices};
use poplar_sim::{DType, Data};
use poplin::{ConvParams, ConvPass, ConvPlan, MatMulOptions, Window, convolution};
use proptest::prelude::*;
use proptest::sample::select;
use test_device::{Device, TILE_COUNTS, assert_close, error_of, halves, random, seeded};

const PASSES: [ConvPass; 3] = [ConvPass::Forward, ConvPass::InputGradient, ConvPass::WeightGradient];

/// Inputs, taps, stride, dilation and padding along one dimension.
type Axis = (usize, usize, usize, usize, [i64; 2]);

#[derive(Clone, Debug)]
struct Layer {
    batch: usize,
    groups: usize,
    channels: [usize; 2],
    axes: Vec<Axis>,
}

impl Layer {
    fn params(&self, dtype: DType) -> ConvParams {
        let window = |&(_, size, stride, dilation, [low, high]): &Axis| {
            Window::new(size).stride(stride).dilation(dilation).padding(low, high)
        };
        let input: Vec<_> = [self.batch, self.groups * self.channels[0]]
            .into_iter()
            .chain(self.axes.iter().map(|axis| axis.0))
            .collect();
        ConvParams::new(
            dtype,
            &input,
            self.groups * self.channels[1],
            &self.axes.iter().map(window).collect::<Vec<_>>(),
        )
        .groups(self.groups)
    }

    /// The same loop serves all three passes: one of its tensors is written and the other two are read.
    fn on_host(&self, pass: ConvPass, first: &ArrayD<f32>, second: &ArrayD<f32>) -> ArrayD<f64> {
        let params = self.params(DType::F32);
        let [_, weights, output] = params.shapes(ConvPass::Forward).unwrap();
        let mut result = ArrayD::zeros(IxDyn(&params.shapes(pass).unwrap()[2]));
        for y in indices(&*output) {
            for tap in indices(&weights[1..]) {
                let mut x = y.clone();
                x[1] = y[1] / self.channels[1] * self.channels[0] + tap[0];
                let inside =
                    self.axes.iter().enumerate().all(|(axis, &(len, _, stride, dilation, padding))| {
                        let position = (y[2 + axis] * stride + tap[1 + axis] * dilation) as i64 - padding[0];
                        x[2 + axis] = position as usize;
                        (0..len as i64).contains(&position)
                    });
                let w = IxDyn(&[&[y[1]], tap.slice()].concat());
                let [a, b, to] = match pass {
                    _ if !inside => continue,
                    ConvPass::Forward => [&x, &w, &y],
                    ConvPass::InputGradient => [&y, &w, &x],
                    ConvPass::WeightGradient => [&x, &y, &w],
                };
                result[to] += f64::from(first[a]) * f64::from(second[b]);
            }
        }
        result
    }

    /// Runs a pass, checks its values, and returns its plan and profile.
    fn check(
        &self,
        pass: ConvPass,
        mut device: Device,
        dtype: DType,
        options: MatMulOptions,
        created: bool,
    ) -> (ConvPlan, poplar_sim::Profile) {
        let params = self.params(dtype).created_operands(created, created);
        let shapes = params.shapes(pass).unwrap();
        let plan = ConvPlan::new(&device.graph, params, pass, options).unwrap();
        let values = [0, 1].map(|side| random(side as u64, &shapes[side]));
        let [first, second] = [0, 1].map(|side| {
            let data: Data =
                if dtype == DType::F16 { halves(&values[side]).into() } else { values[side].clone().into() };
            if !created {
                return device.scattered_input(data);
            }
            let tensor =
                [ConvPlan::create_first, ConvPlan::create_second][side](&plan, &device.graph, "operand")
                    .unwrap();
            device.graph.set_initial_value(&tensor, data).unwrap();
            tensor
        });
        let out = plan.build(&mut device.cx(), &first, &second).unwrap();
        let run = device.run(&[&out]);
        let terms = (values[0].len().max(1) as f64).sqrt();
        assert_close(
            &run.outputs[0],
            &self.on_host(pass, &values[0], &values[1]),
            if dtype == DType::F16 { 2e-3 + 4e-4 * terms } else { 1e-4 },
        );
        (plan, run.profile)
    }
}

fn layers() -> impl Strategy<Value = Layer> {
    let axis = (
        select(&[1_usize, 2, 5, 7, 13, 211][..]),
        1..5_usize,
        1..4_usize,
        1..4_usize,
        [-1..5_i64, -1..5_i64],
    );
    let channels = || select(&[0_usize, 1, 1, 1, 2, 3, 8, 17, 37][..]);
    (
        select(&[0_usize, 1, 1, 1, 1, 2, 2, 3, 5][..]),
        select(&[1_usize, 1, 2, 3, 19][..]),
        [channels(), channels()],
        prop::collection::vec(axis, 1..4),
    )
        .prop_map(|(batch, groups, channels, axes)| Layer { batch, groups, channels, axes })
        .prop_filter("impossible or large", |layer| {
            let work = |[input, weights, output]: [Vec<usize>; 3]| {
                (output.iter().product::<usize>() * weights[1..].iter().product::<usize>())
                    .max(8 * input.iter().product::<usize>())
            };
            layer.params(DType::F32).shapes(ConvPass::Forward).is_ok_and(|shapes| work(shapes) < 150_000)
        })
}

proptest! {
    #![proptest_config(seeded(250))]

    #[test]
    fn every_pass_matches_a_host_loop(layer in layers(), pass in select(&PASSES[..]), tiles in select(&TILE_COUNTS[..]), kind in 0..4, created: bool) {
        let options = MatMulOptions::default().partials(if kind == 0 { DType::F16 } else { DType::F32 });
        layer.check(pass, Device::new(tiles), if kind < 2 { DType::F16 } else { DType::F32 }, options, created);
    }
}

#[test]
fn little_memory_splits_a_convolution_over_time() {
    let same = (12, 3, 1, 1, [1, 1]);
    let mut serial_axes = std::collections::BTreeSet::new();
    for (batch, groups, channels) in [(11, 1, [8, 8]), (1, 1, [70, 8]), (1, 1, [8, 70]), (1, 43, [2, 2])] {
        for (pass, created) in PASSES.into_iter().zip([true, false, true]) {
            let layer = Layer { batch, groups, channels, axes: vec![same, same] };
            let (plan, _) = layer.check(
                pass,
                Device::new(1),
                DType::F16,
                MatMulOptions::default().memory_proportion(0.02),
                created,
            );
            serial_axes.extend(
                plan.to_string()
                    .split_once("passes over ")
                    .and_then(|(_, rest)| Some(rest.split_once(':')?.0.to_owned())),
            );
        }
    }
    assert_eq!(serial_axes.into_iter().collect::<Vec<_>>(), ["batch", "groups", "in", "out"]);
}

#[test]
fn a_large_convolution_is_spread_as_its_plan_predicts() {
    for (groups, pass) in [1, 64].into_iter().flat_map(|groups| PASSES.map(|pass| (groups, pass))) {
        let mut device = Device::new(1472);
        let params = ConvParams::new(DType::F16, &[4, 64, 56, 56], 64, &[Window::new(3).padding(1, 1); 2])
            .groups(groups);
        let plan = ConvPlan::new(&device.graph, params, pass, MatMulOptions::default()).unwrap();
        let first = plan.create_first(&device.graph, "a").unwrap();
        let second = plan.create_second(&device.graph, "b").unwrap();
        plan.build(&mut device.cx(), &first, &second).unwrap();
        let profile = device.graph.compile(&[device.program]).unwrap().profile().clone();
        assert!(profile.flops >= 2 * 4 * 64 * 56 * 56 * 9 * 64 / groups as u64);
        assert!(profile.tiles_used > 1000 && profile.memory.max_tile_bytes < 60_000, "{plan}");
        assert!(
            profile.cycles.total.abs_diff(plan.cycles()) < plan.cycles() / 5,
            "{plan}, but {:?}",
            profile.cycles
        );
    }
}

#[test]
fn mistakes_are_named() {
    let mut device = Device::new(4);
    let x = device.input(random(1, &[1, 4, 5]));
    let w = device.input(random(2, &[6, 4, 3]));
    let mut attempt =
        |params: ConvParams| error_of(convolution(&mut device.cx(), &params, ConvPass::Forward, &x, &w));
    let params = |window| ConvParams::new(DType::F32, &[1, 4, 5], 6, &[window]);
    assert!(attempt(params(Window::new(3)).groups(4)).contains("cannot make 4 groups"));
    assert!(attempt(params(Window::new(3)).groups(2)).contains("needs f32[6, 2, 3], not f32[6, 4, 3]"));
    assert!(attempt(params(Window::new(3).dilation(3))).contains("spans 7 positions, but there are 5"));
    assert!(attempt(params(Window::new(3).stride(0))).contains("0 or too large"));
}

#[test]
fn a_kernel_as_wide_as_its_input_costs_about_the_same_in_both_directions() {
    let graph = poplar_sim::Graph::new(poplar_sim::Target::ipu2().with_tiles_per_ipu(64)).unwrap();
    let params = ConvParams::new(DType::F16, &[256, 16, 4, 100], 64, &[Window::new(3), Window::new(100)]);
    let [forward, backward] = [ConvPass::Forward, ConvPass::InputGradient]
        .map(|pass| ConvPlan::new(&graph, params.clone(), pass, MatMulOptions::default()).unwrap().cycles());
    assert!(backward < 4 * forward, "{forward} and {backward}");
}

#[test]
fn a_convolution_too_large_to_count_is_refused() {
    let params = ConvParams::new(DType::F32, &[1, 1, 1 << 21, 1 << 21], 1, &[Window::new(1 << 20); 2]);
    let plan =
        ConvPlan::new(&Device::new(4).graph, params, ConvPass::InputGradient, MatMulOptions::default());
    assert!(test_device::error_of(plan).contains("the limit is 2^56"));
}

use poplar_sim::ndarray::{ArrayD, Axis, stack};
use poplar_sim::{
    DType, Data, EngineOptions, LinearMapping, Profile, ReplicaGroups, Rounding, Target, Tensor,
};
use popops::replicas::{all_gather, all_reduce, own_slice, reduce_scatter};
use popops::{arg, map};
use test_device::{Device, error_of, halves, random};

/// The replicas, the IPUs and tiles of each, and the size and stride of the groups.
const SETTINGS: [[usize; 5]; 9] = [
    [1, 1, 4, 1, 1],
    [2, 1, 1472, 2, 1],
    [3, 1, 1, 3, 1],
    [4, 2, 37, 2, 2],
    [6, 1, 4, 3, 2],
    [8, 3, 4, 2, 2],
    [7, 1, 37, 7, 1],
    [8, 1, 4, 4, 2],
    [8, 1, 37, 8, 1],
];

fn device(replicas: usize, ipus: usize, tiles: usize) -> Device {
    Device::replicated(Target::ipu2().with_ipus(replicas * ipus).with_tiles_per_ipu(tiles), replicas)
}

fn group_of(replica: usize, groups: ReplicaGroups) -> impl Iterator<Item = usize> {
    let first = replica - replica / groups.stride() % groups.size() * groups.stride();
    (0..groups.size()).map(move |member| first + member * groups.stride())
}

/// Small whole numbers, whose sums every type holds exactly.
fn values(replica: usize, shape: &[usize]) -> ArrayD<f32> {
    random(replica as u64, shape).mapv(|value| (value * 15.0).round() + 0.0)
}

fn typed(values: &ArrayD<f32>, dtype: DType) -> Data {
    match dtype {
        DType::F32 => values.clone().into(),
        DType::F16 => halves(values).into(),
        DType::I8 => values.mapv(|value| value as i8).into(),
        _ => values.mapv(|value| value as i64).into(),
    }
}

/// A variable on the last IPU of each replica that holds that replica's [`values`].
fn input(device: &mut Device, dtype: DType, shape: &[usize]) -> Tensor {
    let tiles = device.graph.tiles();
    let last_ipu = device.graph.virtual_graph(tiles - device.graph.target().tiles_per_ipu..tiles).unwrap();
    let tensor = last_ipu.add_linear_variable(dtype, shape, "input").unwrap();
    device.feed(&tensor, |replica| typed(&values(replica, shape), dtype));
    tensor
}

#[test]
fn an_all_reduce_sums_each_tensor_over_each_group() {
    let lists: [&[&[usize]]; 4] =
        [&[&[]], &[&[0, 3]], &[&[7, 13], &[0], &[1], &[1009]], &[&[211, 101], &[5]]];
    let dtypes = [DType::F32, DType::F16, DType::I8, DType::I64, DType::F16];
    let mut dtypes = dtypes.into_iter().cycle();
    for [replicas, ipus, tiles, size, stride] in SETTINGS {
        for (shapes, dtype) in lists.into_iter().zip(&mut dtypes) {
            let groups = ReplicaGroups::new(size, stride);
            let mut device = device(replicas, ipus, tiles);
            let inputs: Vec<_> = shapes.iter().map(|shape| input(&mut device, dtype, shape)).collect();
            let mut cx = device.cx();
            let cx = &mut cx.on_tiles((ipus - 1) * tiles..ipus * tiles).unwrap();
            let sums = all_reduce(cx, &inputs, groups).unwrap();
            for (sum, input) in sums.iter().zip(&inputs) {
                assert_eq!(cx.tile_parts(sum).unwrap(), cx.tile_parts(input).unwrap());
            }
            let run = device.run(&sums.iter().chain(&inputs).collect::<Vec<_>>());
            for (replica, outputs) in run.by_replica.iter().enumerate() {
                for (number, shape) in shapes.iter().enumerate() {
                    let terms = group_of(replica, groups).map(|member| values(member, shape));
                    assert_eq!(outputs[number], typed(&terms.reduce(|a, b| a + b).unwrap(), dtype));
                    assert_eq!(outputs[shapes.len() + number], typed(&values(replica, shape), dtype));
                }
            }
        }
    }
}

#[test]
fn an_all_reduce_takes_any_views() {
    for rows in [3, 700] {
        let mut device = device(3, 1, 5);
        let x = input(&mut device, DType::F32, &[rows, 11]);
        let y = input(&mut device, DType::F32, &[rows, 11]);
        let views = [
            x.clone(),
            x.dim_shuffle(&[1, 0]).unwrap(),
            x.slice(1, 2..7).unwrap(),
            x.broadcast(0, 2).unwrap(),
            Tensor::concat(&[x.clone(), y.reverse(0).unwrap()], 1).unwrap(),
        ];
        let sums = all_reduce(&mut device.cx(), &views, ReplicaGroups::new(3, 1)).unwrap();
        let run = device.run(&sums.iter().chain(&views).collect::<Vec<_>>());
        for number in 0..views.len() {
            let terms =
                run.by_replica.iter().map(|outputs| outputs[views.len() + number].to_array::<f32>().unwrap());
            let expected = Data::from(terms.reduce(|a, b| a + b).unwrap());
            assert!(run.by_replica.iter().all(|outputs| outputs[number] == expected));
        }
    }
}

#[test]
fn an_all_gather_stacks_the_members_in_order() {
    for [replicas, ipus, tiles, size, stride] in SETTINGS {
        for shape in [&[][..], &[2, 0], &[7, 13], &[211, 53]] {
            let groups = ReplicaGroups::new(size, stride);
            let mut device = device(replicas, ipus, tiles);
            let reversed_axes = Vec::from_iter((0..shape.len()).rev());
            let transposed = input(&mut device, DType::F16, shape).dim_shuffle(&reversed_axes).unwrap();
            let gathered =
                all_gather(&mut device.cx().on_tiles(0..tiles).unwrap(), &transposed, groups).unwrap();
            for (replica, outputs) in device.run(&[&gathered]).by_replica.iter().enumerate() {
                let members: Vec<_> = group_of(replica, groups).map(|member| values(member, shape)).collect();
                let expected =
                    stack(Axis(0), &Vec::from_iter(members.iter().map(|member| member.t()))).unwrap();
                assert_eq!(outputs[0], typed(&expected, DType::F16));
            }
        }
    }
}

#[test]
fn stochastic_rounding_keeps_replicas_equal_with_any_number_of_threads() {
    let run = |threads: usize| {
        let mut device = device(4, 1, 4);
        device.options = EngineOptions::default().rounding(Rounding::Stochastic).threads(threads);
        let gradient = device.graph.add_linear_variable(DType::F16, &[999], "gradient").unwrap();
        device.feed(&gradient, |replica| halves(&random(replica as u64, &[999])).into());
        let sums = all_reduce(&mut device.cx(), &[gradient], ReplicaGroups::new(4, 1)).unwrap();
        let update = map(&mut device.cx(), &(arg(0) * 0.3), &[&sums[0]]).unwrap();
        device.run(&[&update]).by_replica
    };
    let outputs = [run(1), run(3)].concat();
    assert!(outputs.iter().all(|output| *output == outputs[0]));
}

/// The all-reduce of so many halves, which are spread over all tiles of a chip.
fn profile(replicas: usize, len: usize) -> Profile {
    let mut device = device(replicas, 1, 1472);
    let x = device.graph.add_variable(DType::F16, &[len], "x").unwrap();
    device.graph.map_tensor_linearly_with(&x, LinearMapping::default().min_per_tile(1)).unwrap();
    all_reduce(&mut device.cx(), &[x], ReplicaGroups::new(replicas, 1)).unwrap();
    device.graph.compile(&[device.program]).unwrap().profile().clone()
}

#[test]
fn a_large_tensor_gets_the_bandwidth_of_the_ring_and_a_small_one_its_latency() {
    let target = Target::ipu2();
    let cycles = |nanoseconds: f64| (nanoseconds * target.clock_mhz / 1000.0) as u64;
    let large = profile(16, 100_000_000);
    let at_full_rate = cycles(2.0 * 15.0 / 16.0 * 200e6 / target.link_gigabytes_per_second);
    assert!((at_full_rate..at_full_rate * 11 / 10).contains(&large.cycles.total), "{:?}", large.cycles);
    assert!(large.memory.max_tile_bytes < 2 * 200_000_000 / 1472 + 12_000);
    assert_eq!(large.steps.len(), profile(2, 100_000_000).steps.len());

    // Two steps, where a ring would take six.
    let small = profile(4, 4096);
    assert!(
        small.cycles.link < cycles(2.0 * 1.2 * (target.link_latency_ns + target.link_hop_ns)),
        "{:?}",
        small.cycles
    );
}

#[test]
fn what_cannot_be_summed_is_refused() {
    let mut device = device(4, 1, 2);
    let [floats, integers] = [DType::F32, DType::I64].map(|dtype| input(&mut device, dtype, &[3]));
    let bools = device.graph.add_linear_variable(DType::Bool, &[3], "bools").unwrap();
    let cx = &mut device.cx();
    let all = ReplicaGroups::new(4, 1);
    assert!(all_reduce(cx, &[], all).unwrap().is_empty());
    assert!(error_of(all_reduce(cx, &[floats.clone(), integers], all)).contains("one type"));
    assert!(error_of(all_reduce(cx, &[bools], all)).contains("bools"));
    assert!(error_of(all_gather(cx, &floats, ReplicaGroups::new(0, 1))).contains("cannot form groups"));
    assert!(error_of(all_reduce(cx, &[floats], ReplicaGroups::new(3, 1))).contains("cannot form groups"));
}

#[test]
fn each_member_gets_its_slice_of_a_tensor_or_of_its_sum() {
    for [replicas, ipus, tiles, size, stride] in SETTINGS {
        for shape in [&[][..], &[2, 0], &[7, 13], &[211, 53]] {
            let groups = ReplicaGroups::new(size, stride);
            let mut device = device(replicas, ipus, tiles);
            let x = input(&mut device, DType::F32, shape);
            let mut cx = device.cx();
            let cx = &mut cx.on_tiles((ipus - 1) * tiles..ipus * tiles).unwrap();
            let own = own_slice(cx, &x, groups).unwrap();
            let summed = reduce_scatter(cx, &x, groups).unwrap();
            let len = x.len().div_ceil(size);
            for (replica, outputs) in device.run(&[&own, &summed]).by_replica.iter().enumerate() {
                let slice = |all: ArrayD<f32>| {
                    let padded = all.into_iter().chain(std::iter::repeat(0.0));
                    Data::from(Vec::from_iter(padded.skip(replica / stride % size * len).take(len)))
                };
                let sum = group_of(replica, groups).map(|member| values(member, shape)).reduce(|a, b| a + b);
                assert_eq!(*outputs, [slice(values(replica, shape)), slice(sum.unwrap())]);
            }
        }
    }
}

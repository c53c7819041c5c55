use poplar_sim::ndarray::ArrayD;
use poplar_sim::{Target, Tensor};
use popops::{ReduceOp, all_gather, all_reduce, reduce_scatter};
use test_device::{Device, assert_close, random};

/// A device of `count` IPUs, a tensor on each, and their values.
fn replicas(count: usize, tiles: usize, shape: &[usize]) -> (Device, Vec<Tensor>, Vec<ArrayD<f64>>) {
    let mut device = Device::on(Target::ipu2().with_ipus(count).with_tiles_per_ipu(tiles));
    let on_ipu = |ipu: usize| {
        let tensor = device.unmapped_input(random(ipu as u64, shape));
        device
            .graph
            .virtual_graph(ipu * tiles..(ipu + 1) * tiles)
            .unwrap()
            .map_tensor_linearly(&tensor)
            .unwrap();
        (tensor, random(ipu as u64, shape).mapv(f64::from))
    };
    let (tensors, values) = (0..count).map(on_ipu).unzip();
    (device, tensors, values)
}

#[test]
fn an_all_reduce_gives_every_replica_the_same_bits_and_moves_what_a_ring_does() {
    for (count, tiles, shape) in [
        (1, 4, &[5][..]),
        (2, 1472, &[211, 100]),
        (3, 37, &[7, 13]),
        (4, 4, &[]),
        (5, 1, &[0]),
        (8, 37, &[4096]),
    ] {
        for op in [ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Max] {
            let (mut device, tensors, values) = replicas(count, tiles, shape);
            all_reduce(&mut device.cx(), &tensors, op).unwrap();
            let run = device.run(&tensors.iter().collect::<Vec<_>>());
            let total = values.into_iter().reduce(|a, b| {
                if op == ReduceOp::Max {
                    ArrayD::from_shape_fn(shape, |at| a[&at].max(b[&at]))
                } else {
                    a + b
                }
            });
            assert_close(
                &run.outputs[0],
                &(total.unwrap() / if op == ReduceOp::Mean { count as f64 } else { 1.0 }),
                1e-6,
            );
            assert!(run.outputs.iter().all(|output| *output == run.outputs[0]));
            // That is 2 (n - 1) / n of the tensor for each of the n replicas, and nothing within an IPU.
            let moved = (2 * (count - 1) * tensors[0].len() * 4) as u64;
            assert_eq!((run.profile.link_bytes, run.profile.exchange_bytes), (moved, moved));
            assert!(
                tensors[0].len() % count > 0
                    || run.profile.ipus.iter().all(|ipu| ipu.cycles.link == run.profile.cycles.link)
            );
        }
    }
}

#[test]
fn each_half_of_it_works_alone() {
    let (mut device, tensors, values) = replicas(3, 4, &[8]);
    let chunks = reduce_scatter(&mut device.cx(), &tensors, ReduceOp::Sum).unwrap();
    assert_eq!(chunks.iter().map(Tensor::len).collect::<Vec<_>>(), [2, 3, 3]);
    assert_close(
        &device.eval(&Tensor::concat(&chunks, 0).unwrap()),
        &(&values[0] + &values[1] + &values[2]),
        1e-6,
    );

    let (mut device, tensors, values) = replicas(3, 4, &[8]);
    all_gather(&mut device.cx(), &tensors).unwrap();
    let expected = ArrayD::from_shape_fn(vec![8], |at| values[(at[0] + 1) / 3][at[0]]);
    device
        .run(&tensors.iter().collect::<Vec<_>>())
        .outputs
        .iter()
        .for_each(|output| assert_close(output, &expected, 0.0));
}

#[test]
fn a_mean_stays_within_the_range_of_its_terms() {
    let mut device = Device::new(2);
    let large = [poplar_sim::half::f16::from_f32(40_000.0); 2];
    let replicas = [0, 1].map(|tile| device.input_on(tile, large));
    all_reduce(&mut device.cx(), &replicas, ReduceOp::Mean).unwrap();
    let bytes = [0, 1].map(|tile| device.input_on(tile, [200_u8; 2]));
    assert!(
        test_device::error_of(all_reduce(&mut device.cx(), &bytes, ReduceOp::Mean)).contains("needs floats")
    );
    assert_eq!(device.eval(&replicas[1]), large.into());
}

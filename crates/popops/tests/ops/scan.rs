use poplar_sim::ndarray::Array2;
use poplar_sim::{DType, Data, Tensor};
use popops::{Scan, arg, cast, map};
use test_device::Device;

/// Stacks each row of `x` plus its number, and the lowest byte of that number.
fn numbered(device: &mut Device, x: &Tensor) -> Vec<Tensor> {
    let trips = x.shape()[0];
    let cx = &mut device.cx();
    let mut scan = Scan::new(trips);
    scan.add_input(cx, x).unwrap();
    scan.add_output(cx, DType::U32, x.shape()).unwrap();
    scan.add_output(cx, DType::U8, &[trips]).unwrap();
    let outputs = scan.run(cx, |cx, trip| {
        let row = trip.read(cx)?.remove(0);
        let items = [map(cx, &(arg(0) + arg(1)), &[&row, trip.index()])?, cast(cx, trip.index(), DType::U8)?];
        trip.write(cx, &items)
    });
    outputs.unwrap()
}

#[test]
fn a_scan_reads_and_stacks_every_item_with_or_without_windows() {
    for (trips, width) in [(0, 3), (5, 3), (300, 0), (1024, 3), (1500, 1), (1031, 7)] {
        let mut device = Device::new(13);
        let values = Array2::from_shape_fn((trips, width), |(row, column)| (row * row + column) as u32);
        let x = device.input(values.clone());
        let outputs = numbered(&mut device, &x);
        let expected =
            Array2::from_shape_fn((trips, width), |(row, column)| values[[row, column]] + row as u32);
        let bytes = Vec::from_iter((0..trips).map(|trip| trip as u8));
        assert_eq!(device.run(&[&outputs[0], &outputs[1]]).outputs, [Data::from(expected), bytes.into()]);
    }
}

#[test]
fn ten_times_the_trips_run_little_more_than_ten_times_the_vertices() {
    let vertices = |trips: usize| {
        let mut device = Device::new(1472);
        let x = device.graph.add_linear_variable(DType::U32, &[trips, 1], "x").unwrap();
        numbered(&mut device, &x);
        let executable = device.graph.compile(&[device.program]).unwrap();
        executable.profile().steps.iter().map(|step| step.runs * step.vertices as u64).sum::<u64>()
    };
    assert!(vertices(100_000) < 13 * vertices(10_000));
}

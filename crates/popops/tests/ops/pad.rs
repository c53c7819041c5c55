use poplar_sim::ndarray::array;
use poplar_sim::{Data, Result, Tensor};
use popops::{PadMapping, Padding, pad};
use test_device::{Device, error_of};

fn constant(value: i32) -> Padding {
    Padding::Constant(Data::scalar(value), PadMapping::Zero)
}

fn padded(values: impl Into<Data>, low: &[i64], high: &[i64], padding: Padding) -> Result<Data> {
    let mut device = Device::new(4);
    let x = device.scattered_input(values);
    let out = pad(&device.graph, &x, low, high, &padding)?;
    let run = device.run(&[&out]);
    assert_eq!(run.profile.cycles.total, 0, "padding is only a view");
    Ok(run.outputs[0].clone())
}

#[test]
fn the_value_can_be_a_tensor_of_one_element() {
    let mut device = Device::new(4);
    let x = device.input([1, 2, 3, 4]);
    let five = device.input([5]);
    let two_values = device.input([5, 6]);
    let refused = pad(&device.graph, &x, &[0], &[1], &Padding::Value(two_values));
    assert_eq!(error_of(refused), "pad: the value must be one i32, not 2 i32");
    let out = pad(&device.graph, &x, &[0], &[1], &Padding::Value(five)).unwrap();
    assert_eq!(device.eval(&out), [1, 2, 3, 4, 5].into());
}

#[test]
fn constant_padding_is_mapped_as_asked() {
    for (mapping, expected) in
        [(PadMapping::None, None), (PadMapping::Zero, Some(0)), (PadMapping::Edge, Some(3))]
    {
        let mut device = Device::new(4);
        let x =
            Tensor::concat(&[0, 1, 2, 3].map(|tile| device.input_on(tile, [tile as i32 + 1])), 0).unwrap();
        let out = pad(&device.graph, &x, &[0], &[1], &Padding::Constant(Data::scalar(5), mapping)).unwrap();
        let padding = out.slice(0, 4..5).unwrap();
        let found = device.graph.tile_mapping(&padding).unwrap();
        assert_eq!(
            (found.tiles.first().map(|(tile, _)| *tile), found.is_complete),
            (expected, expected.is_some())
        );
        if expected.is_none() {
            device.graph.set_tile_mapping(&padding, 1).unwrap();
        }
        assert_eq!(device.eval(&out), [1, 2, 3, 4, 5].into());
    }
}

#[test]
fn edge_mapping_follows_each_row_of_the_border() {
    let mut device = Device::new(4);
    let x = Tensor::concat(&[1, 2].map(|tile| device.input_on(tile, array![[7, 8]])), 0).unwrap();
    let out = pad(&device.graph, &x, &[0, 2], &[0, 1], &Padding::Constant(Data::scalar(0), PadMapping::Edge))
        .unwrap();
    let parts: Vec<_> = device
        .graph
        .tile_parts(&out)
        .unwrap()
        .into_iter()
        .map(|(tile, part)| (tile, part.intervals()[0].clone()))
        .collect();
    assert_eq!(parts, [(1, 0..5), (2, 5..10)]);
}

#[test]
fn several_dimensions_pad_and_cut_in_order() {
    let x = || array![[1, 2, 3], [4, 5, 6]];
    assert_eq!(
        padded(x(), &[1, -1], &[0, 2], constant(9)).unwrap(),
        array![[9, 9, 9, 9], [2, 3, 9, 9], [5, 6, 9, 9]].into()
    );
    assert_eq!(
        padded(x(), &[0, 2], &[1, -1], Padding::Edge).unwrap(),
        array![[1, 1, 1, 2], [4, 4, 4, 5], [4, 4, 4, 5]].into()
    );
    assert_eq!(
        padded(x(), &[1, 2], &[0, 1], Padding::Reflect).unwrap(),
        array![[6, 5, 4, 5, 6, 5], [3, 2, 1, 2, 3, 2], [6, 5, 4, 5, 6, 5]].into()
    );
    assert_eq!(padded([1, 2, 3], &[2], &[-3], Padding::Reflect).unwrap(), [3, 2].into());
    assert_eq!(padded([1, 2, 3], &[-1], &[-2], constant(0)).unwrap().shape(), [0]);
}

#[test]
fn impossible_amounts_are_errors() {
    assert!(error_of(padded([1, 2, 3], &[-2], &[-2], constant(0))).contains("cut more than the 3 elements"));
    assert!(error_of(padded([1, 2, 3], &[-4], &[9], constant(0))).contains("cut more"));
    assert!(error_of(padded([1, 2, 3], &[0, 0], &[0], constant(0))).contains("needs 1 amounts"));
    assert!(error_of(padded([1, 2, 3], &[3], &[0], Padding::Reflect)).contains("cannot reflect 3 of the 3"));
    assert!(error_of(padded([1, 2, 3], &[-1], &[2], Padding::Reflect)).contains("cannot reflect 2 of the 2"));
    assert!(error_of(padded([1, 2, 3], &[-3], &[1], Padding::Edge)).contains("no edge"));
    assert!(error_of(padded([1.0_f32], &[1], &[0], constant(0))).contains("must be one f32"));
}

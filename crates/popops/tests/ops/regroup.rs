use poplar_sim::{Data, Grouping, LinearMapping, Target};
use popops::regroup_if_possible;
use test_device::{Device, error_of, halves, random};

/// Regroups, checks the values, and returns the groupings before and after and whether any step was added.
fn regroup(mut device: Device, values: Data, grouping: Grouping) -> (Vec<Grouping>, Vec<Grouping>, bool) {
    let x = device.unmapped_input(values.clone());
    device.graph.map_tensor_linearly_with(&x, LinearMapping::default().min_per_tile(8).grain(8)).unwrap();
    let out = regroup_if_possible(&mut device.cx(), &x, grouping).unwrap();
    let [before, after] = [&x, &out].map(|tensor| device.graph.detect_dim_groupings(tensor).unwrap());
    let run = device.run(&[&out]);
    assert_eq!(run.outputs[0], values);
    assert_eq!(run.profile.link_bytes, 0, "blocks stay on their IPU");
    (before, after, run.profile.cycles.total > 0)
}

#[test]
fn regrouping_moves_the_innermost_grouping_where_it_can() {
    let on_four_tiles = |grouping| regroup(Device::new(4), random(0, &[32, 16]).into(), grouping);
    let original = vec![(1, 16), (0, 8)];
    assert_eq!(on_four_tiles((0, 16)), (original.clone(), vec![(0, 16), (1, 8)], true));
    assert_eq!(on_four_tiles((1, 16)), (original.clone(), original.clone(), false));
    assert_eq!(on_four_tiles((1, 4)), (original.clone(), original.clone(), false));
    assert_eq!(on_four_tiles((0, 7)), (original.clone(), original, false));
}

#[test]
fn values_survive_other_ranks_types_and_devices() {
    for (tiles, grouping) in [(1, (0, 3)), (37, (1, 4)), (1472, (1, 12)), (5, (0, 6))] {
        let (_, after, changed) =
            regroup(Device::new(tiles), halves(&random(1, &[6, 12, 8])).into(), grouping);
        assert!(changed && after[0].0 == grouping.0, "{after:?}");
    }
    let two_ipus = Device::on(Target::ipu2().with_ipus(2).with_tiles_per_ipu(4));
    assert_eq!(regroup(two_ipus, random(2, &[64, 16]).into(), (0, 8)).1[0], (0, 8));
}

#[test]
fn wide_types_cannot_be_regrouped() {
    let mut device = Device::new(1);
    let x = device.input(vec![0_i64; 16]).reshape(&[4, 4]).unwrap();
    assert!(error_of(regroup_if_possible(&mut device.cx(), &x, (0, 2))).contains("cannot regroup i64"));
}

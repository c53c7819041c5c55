//! Target files and profile files.

use poplar_sim::{Graph, Profile, Target};
use test_device::error_of;

use crate::codelets::spin;

#[test]
fn built_in_targets_survive_toml() {
    for name in Target::BUILT_IN {
        let target = Target::built_in(name).unwrap();
        assert_eq!(Target::from_toml(&target.to_toml().unwrap()).unwrap(), target);
    }
    assert!(error_of(Target::built_in("ipu3")).contains("ipu1, ipu2, bow, ipu21"));
}

#[test]
fn a_target_file_needs_only_what_differs_from_its_base() {
    let target = Target::from_toml("\u{feff}# mine\r\nbase = 'ipu1'\r\nclock_mhz = 1300\r\n").unwrap();
    assert_eq!((target.tiles(), target.clock_mhz, &*target.name), (1216, 1300.0, "custom ipu1"));
}

#[test]
fn a_bad_target_file_names_the_key() {
    let error = |text| error_of(Target::from_toml(text));
    assert!(error("tile_byte = 1").contains("no key `tile_byte`; the nearest is `tile_bytes`"));
    assert!(error("workers = 0").contains("`workers` is 0"));
    assert!(error("clock_mhz = nan").contains("`clock_mhz` is NaN"));
    assert!(error("ipus = 'two'").contains("ipus"));
    assert!(error("# nothing").contains("is empty"));
    assert!(error("format = 2").contains("format 2"));
    assert!(error("ipus = ").contains("line 1"));
}

#[test]
fn a_profile_survives_json_and_a_later_format_is_refused() {
    let graph = Graph::new(Target::ipu2().with_tiles_per_ipu(3)).unwrap();
    let executable = graph.compile(&[spin(&graph, 1, 777)]).unwrap();
    let json = executable.profile().to_json().unwrap();
    assert_eq!(&Profile::from_json(&json).unwrap(), executable.profile());
    assert!(
        error_of(Profile::from_json(&json.replacen("\"format\":2", "\"format\":3", 1))).contains("format 3")
    );
}

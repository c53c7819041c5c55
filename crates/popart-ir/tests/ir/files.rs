//! Reading files, which are written here field by field so that they owe nothing to the code under test.

use popart_ir::half::f16;
use popart_ir::ndarray::{arr1, array};
use popart_ir::{Array, Model, Result};
use test_device::error_of;

use crate::{options, run_with};

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

fn number(tag: u64, value: i64) -> Vec<u8> {
    [varint(tag << 3), varint(value as u64)].concat()
}

fn field(tag: u64, contents: impl AsRef<[u8]>) -> Vec<u8> {
    [&varint(tag << 3 | 2), &varint(contents.as_ref().len() as u64), contents.as_ref()].concat()
}

/// A tensor `w` of two elements.
fn tensor(data_type: i64, rest: &[Vec<u8>]) -> Vec<u8> {
    [number(1, 2), number(2, data_type), field(8, "w"), rest.concat()].concat()
}

fn node(op: &str, inputs: &[&str], output: &str) -> Vec<u8> {
    field(
        1,
        [
            inputs.iter().flat_map(|input| field(1, input)).collect(),
            field(2, output),
            field(3, output),
            field(4, op),
        ]
        .concat(),
    )
}

/// A model whose graph has these parts and the output `y`.
fn file(parts: &[Vec<u8>]) -> Vec<u8> {
    [number(1, 8), field(8, number(2, 13)), field(7, [parts.concat(), field(12, field(1, "y"))].concat())]
        .concat()
}

fn output_of(model: Result<Model>) -> Result<Array> {
    Ok(run_with(&model?, options(1), &[])?.remove(0))
}

#[test]
fn tensors_decode_from_each_typed_field() {
    let decoded =
        |data_type, rest: &[Vec<u8>]| Array::from_onnx(tensor(data_type, rest)).map(|(_, array)| array);
    assert_eq!(decoded(3, &[number(5, -3), number(5, 7)]).unwrap(), arr1(&[-3_i8, 7]).into());
    assert_eq!(
        decoded(10, &[number(5, 0x3C00), number(5, 0x7BFF)]).unwrap(),
        arr1(&[f16::ONE, f16::MAX]).into()
    );
    assert_eq!(decoded(12, &[number(11, 1 << 31), number(11, 2)]).unwrap(), arr1(&[1_u32 << 31, 2]).into());
    assert_eq!(decoded(9, &[field(9, [0, 5])]).unwrap(), arr1(&[false, true]).into());
    assert_eq!(
        decoded(11, &[field(10, [0.1_f64.to_le_bytes(), 2.0_f64.to_le_bytes()].concat())]).unwrap(),
        arr1(&[0.1, 2.0]).into()
    );
    assert_eq!(error_of(decoded(1, &[field(9, [0; 5])])), "f32[2]: needs 8 bytes but has 5");
    assert_eq!(error_of(decoded(8, &[])), "element type STRING: is not supported");
    assert!(error_of(decoded(1, &[number(1, -4)])).contains("negative"));
    assert!(error_of(decoded(1, &[number(1, 1 << 40)])).contains("but has 0"));
}

#[test]
fn a_sparse_constant_is_made_dense() {
    let values = tensor(6, &[number(5, 7), number(5, 9)]);
    let indices = tensor(7, &[number(7, 1), number(7, 2)]);
    let sparse = [field(1, values), field(2, indices), number(3, 2), number(3, 2)].concat();
    let attribute = [field(1, "sparse_value"), number(20, 11), field(22, sparse)].concat();
    let constant = field(1, [field(2, "y"), field(4, "Constant"), field(5, attribute)].concat());
    assert_eq!(output_of(Model::from_bytes(file(&[constant]))).unwrap(), array![[0, 7], [9, 0]].into());
}

#[test]
fn a_sparse_initializer_is_made_dense() {
    let values = tensor(6, &[number(5, 7), number(5, 9)]);
    let indices = tensor(7, &[number(7, 1), number(7, 2)]);
    let sparse = field(15, [field(1, values), field(2, indices), number(3, 2), number(3, 2)].concat());
    let model = Model::from_bytes(file(&[node("Neg", &["w"], "y"), sparse]));
    assert_eq!(output_of(model).unwrap(), array![[0, -7], [-9, 0]].into());
}

#[test]
fn nodes_may_come_in_any_order_but_must_make_a_graph() {
    let weight = field(5, tensor(6, &[number(5, 1), number(5, 2)]));
    let model = |nodes: &[Vec<u8>]| Model::from_bytes(file(&[nodes.concat(), weight.clone()]));
    assert_eq!(
        output_of(model(&[node("Mul", &["t", "w"], "y"), node("Neg", &["w"], "t")])).unwrap(),
        arr1(&[-1, -4]).into()
    );
    assert_eq!(
        error_of(model(&[node("Add", &["w", "ghost"], "y")])),
        "node `y` (Add): reads `ghost`, which nothing defines"
    );
    let cycle = error_of(model(&[node("Neg", &["t"], "y"), node("Add", &["w", "t"], "t")]));
    assert!(cycle.starts_with("node `t` (Add): is part of a cycle"), "{cycle}");
    assert!(
        error_of(model(&[node("Neg", &["w"], "y"), node("Neg", &["w"], "y")]))
            .contains("defined elsewhere too")
    );
    assert_eq!(error_of(model(&[])), "output `y`: is not defined by anything");
}

#[test]
fn a_file_that_is_something_else_is_called_what_it_is() {
    let error = |bytes: &[u8]| error_of(Model::from_bytes(bytes.to_vec()));
    let whole = file(&[node("Neg", &["w"], "y")]);
    assert!(error(b"").contains("empty"));
    assert!(error(&whole[..whole.len() - 4]).contains("truncated"));
    assert!(error(b"version https://git-lfs.example/spec/v1\noid sha256:0\n").contains("git-LFS pointer"));
    assert!(error(b"\n<!DOCTYPE html>").contains("web page"));
    assert!(error(b"PK\x03\x04\0\0").contains("zip archive"));
}

#[test]
fn external_data_must_be_inside_the_models_folder_and_its_file() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    std::fs::create_dir(&folder).unwrap();
    for path in [root.path().join("outside.bin"), folder.join("data.bin")] {
        std::fs::write(path, [9, 9, 1, 2]).unwrap();
    }
    let load = |location: &str, offset: &str| {
        let entries = [("location", location), ("offset", offset)]
            .map(|(key, value)| field(13, [field(1, key), field(2, value)].concat()));
        std::fs::write(
            folder.join("model.onnx"),
            file(&[node("Identity", &["w"], "y"), field(5, tensor(2, &[entries.concat(), number(14, 1)]))]),
        )
        .unwrap();
        Model::load(folder.join("model.onnx"))
    };
    assert_eq!(load("data.bin", "2").unwrap().data_files(), [folder.join("data.bin")]);
    let whole_file = load("data.bin", "2").unwrap().to_bytes();
    assert_eq!(output_of(Model::from_bytes(whole_file)).unwrap(), arr1(&[1_u8, 2]).into());
    assert!(
        error_of(load("data.bin", "3")).contains("offset 3 plus length 2 runs past the end of its 4 bytes")
    );
    assert!(
        error_of(load("absent.bin", "0")).contains("initializer `w`: data file `absent.bin`: does not exist")
    );
    assert!(error_of(load("../outside.bin", "0")).contains("leaves the model's folder"));
    assert!(
        error_of(load(root.path().join("outside.bin").to_str().unwrap(), "0"))
            .contains("leaves the model's folder")
    );
}

/// A model that passes on a Constant, whose two bytes are in `data.bin`.
fn with_external_constant() -> Vec<u8> {
    let location = field(13, [field(1, "location"), field(2, "data.bin")].concat());
    let value = [field(1, "value"), number(20, 4), field(5, tensor(2, &[location, number(14, 1)]))].concat();
    file(&[field(1, [field(2, "y"), field(4, "Constant"), field(5, value)].concat())])
}

#[test]
#[cfg(unix)]
fn links_may_lead_to_the_blobs_of_a_model_cache_and_nowhere_else() {
    use std::fs;
    use std::os::unix::fs::symlink;

    let root = tempfile::tempdir().unwrap();
    let at = |path: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    };
    fs::write(at("hub/models--a--b/blobs/model"), with_external_constant()).unwrap();
    for data in ["hub/models--a--b/blobs/own", "hub/blobs/5e/shared", "hub/token", "plain/inner/data"] {
        fs::write(at(data), [1, 2]).unwrap();
    }
    symlink("../../blobs/5e/shared", at("hub/models--a--b/blobs/linked")).unwrap();
    symlink("../../../blobs/model", at("hub/models--a--b/snapshots/1/onnx/model.onnx")).unwrap();
    fs::write(at("plain/model.onnx"), with_external_constant()).unwrap();
    let load = |folder: &str, data: &str| {
        let link = at(&format!("{folder}/data.bin"));
        symlink(data, &link).unwrap();
        let model = Model::load(link.with_file_name("model.onnx"));
        // What has been loaded needs the file no more.
        fs::remove_file(link).unwrap();
        output_of(model.and_then(|model| Model::from_bytes(model.to_bytes())))
    };
    let snapshot = "hub/models--a--b/snapshots/1/onnx";
    for (folder, data) in
        [(snapshot, "../../../blobs/own"), (snapshot, "../../../blobs/linked"), ("plain", "inner/data")]
    {
        assert_eq!(load(folder, data).unwrap(), arr1(&[1_u8, 2]).into());
    }
    for (folder, data) in [(snapshot, "../../../../token"), ("plain", "../hub/blobs/5e/shared")] {
        assert!(error_of(load(folder, data)).contains("leaves the model's folder through a link"));
    }
    assert!(error_of(output_of(Model::from_bytes(with_external_constant()))).contains("loaded from a file"));
}

#[test]
fn a_checkpoint_cannot_claim_steps_that_would_overflow() {
    use popart_ir::{Optimizer, Training, TrainingSession};

    let model =
        Model::from_bytes(file(&[node("Neg", &["w"], "y"), field(5, tensor(1, &[field(9, [0; 8])]))]));
    let training = Training::new("y", Optimizer::sgd(0.1));
    let mut session = TrainingSession::new(model.unwrap(), training, options(1)).unwrap();
    let saved = tempfile::NamedTempFile::new().unwrap();
    let message = [number(1, 1), number(3, -1)].concat();
    let checksum = xxhash_rust::xxh3::xxh3_64(&message).to_le_bytes();
    std::fs::write(&saved, [b"popsim checkpoint\n", &message[..], &checksum].concat()).unwrap();
    assert!(error_of(session.load_checkpoint(&saved)).contains("claims 18446744073709551615 steps"));
}

#[test]
fn a_missing_file_can_be_told_from_a_bad_one() {
    let error = Model::load(tempfile::tempdir().unwrap().path().join("absent")).unwrap_err();
    assert!(
        matches!(error, popart_ir::Error::Io { problem, .. } if problem.kind() == std::io::ErrorKind::NotFound)
    );
}

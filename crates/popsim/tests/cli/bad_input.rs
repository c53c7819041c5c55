//! Files as people save them, files that lie, and interruptions.

use std::io::Write;

use popart_ir::ndarray::{arr1, array};
use popart_ir::{Array, Builder, DType};
use zip::write::SimpleFileOptions;

use crate::{Folder, TRAIN, npy, with_data};

fn one_and_two() -> Vec<u8> {
    [1.0_f32, 2.0].map(f32::to_le_bytes).concat()
}

fn deflated(name: &str, contents: &[u8]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Deflated);
    archive.start_file(name, options).unwrap();
    archive.write_all(contents).unwrap();
    archive.finish().unwrap().into_inner()
}

#[test]
fn arrays_load_in_every_version_and_from_compressed_archives() {
    let folder = Folder::new();
    let first = npy("<f4", "False", "1, 2", &one_and_two());
    let later = |version: u8| [b"\x93NUMPY", &[version, 0, first[8], 0, 0, 0][..], &first[10..]].concat();
    let integers = npy(">i4", "True", "1, 2", &[0, 0, 0, 1, 0, 0, 0, 2]);
    for file in [later(2), later(3), integers, deflated("x.npy", &first)] {
        folder.write("x", file);
        let outcome = folder.popsim("run model.onnx --input x=x --tiles 2");
        assert!(outcome.out.contains("[21.0000, 1.0000]"), "{}", outcome.err);
    }
}

#[test]
fn headers_that_lie_are_refused_by_name() {
    let folder = Folder::new();
    let plain = npy("<f4", "False", "1, 2", &one_and_two());
    let mut damaged = deflated("x.npy", &plain);
    let directory = damaged.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    damaged[directory + 16] ^= 1;
    for (file, cause) in [
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{".to_vec(), "its header claims 4294967295 bytes"),
        (plain[..20].to_vec(), "ends within its header"),
        (npy("<f4", "False", &"(".repeat(5000), &[]), "not that of a plain array"),
        (npy("<f4", "False", "4294967296, 4294967296", &[]), "more than 2^48 elements"),
        (npy("<f4", "False", "0, 9223372036854775807, 4", &[]), "more than 2^48 elements"),
        (npy("<f4", "False", "-1, 2", &[]), "its shape (-1, 2) is not valid"),
        (npy("|O", "False", "1, 2", &[0; 16]), "not supported"),
        (deflated("x.npy", &npy("<f4", "False", "100000000000, 2", &[0; 1 << 20])), "only 1048576 follow"),
        (damaged, "checksum"),
    ] {
        folder.write("x", file);
        folder.popsim("run model.onnx --input x=x").assert_refused(2, cause);
    }
}

#[test]
fn no_output_replaces_a_file_that_is_read() {
    let folder = with_data();
    folder.write("x.pb", Array::from(array![[1.0_f32, 2.0]]).to_onnx("x"));
    for line in [
        "profile model.onnx --batch-size 1 --profile ./model.onnx",
        "run model.onnx --input x=x.pb --out x.pb",
        &format!("{TRAIN} --checkpoint model.onnx"),
        &format!("{TRAIN} --save data.npz"),
    ] {
        folder.popsim(line).assert_refused(2, "which is being read");
    }
    folder.popsim(&format!("{TRAIN} --save model.onnx")).json(0);
}

#[test]
fn sizes_that_a_model_only_claims_are_not_allocated() {
    let folder = with_data();
    let mut b = Builder::new(13);
    let x = b.input("x", DType::F32, &[4.into(), 2.into()]);
    let shape = b.initializer("shape", arr1(&[2_i64, 1 << 40]));
    let weight = b.op("ConstantOfShape", [shape]).add();
    let product = b.op("MatMul", [x, weight]).add();
    let loss = b.op("ReduceSum", [product]).name("loss").add();
    b.output(&loss);
    folder.write("wide.onnx", b.model().unwrap().to_bytes());
    folder
        .popsim("train wide.onnx --data data.npz --loss loss:0 --tiles 2")
        .assert_refused(3, "does not fit");

    let mut b = Builder::new(13);
    let x = b.input("x", DType::F32, &[(1 << 47).into()]);
    let shape = b.op("Shape", [x]).add();
    b.output(&shape);
    folder.write("unused.onnx", b.model().unwrap().to_bytes());
    folder.popsim("run unused.onnx --random-inputs").assert_refused(1, "the host cannot allocate");
}

#[test]
fn a_batch_in_parts_is_cut_without_a_word_or_refused() {
    let messages = |status, build: &dyn Fn(&mut Builder) -> String| {
        let folder = Folder::new();
        let mut b = Builder::new(15);
        b.input("x", DType::F32, &["batch".into(), 2.into()]);
        b.input("order", DType::I64, &["batch".into()]);
        b.initializer("table", popart_ir::ndarray::Array2::from_shape_fn((9, 2), |(row, _)| row as f32));
        b.initializer("zero", arr1(&[0_i64]));
        let y = build(&mut b);
        b.output(&y);
        folder.write("parts.onnx", b.model().unwrap().to_bytes());
        let outcome = folder.popsim("profile parts.onnx --batch-size 4 --accumulate 2 --tiles 2 --json");
        assert_eq!(outcome.status, status, "{}", outcome.err);
        outcome.err
    };
    assert_eq!(messages(0, &|b| b.op("Gather", ["table", "order"]).add()), "");
    assert!(messages(2, &|b| b.op("Gather", ["x", "order"]).add()).contains("one example for another"));
    let by_position = messages(0, &|b| {
        let rows = b.op("Shape", ["x"]).attribute("end", 1).add();
        let first = b.op("Slice", ["table", "zero", &rows]).add();
        b.op("Add", ["x", &first]).add()
    });
    assert_eq!(by_position, "");
}

//! `popsim generate`

use popart_ir::Builder;
use popart_ir::ndarray::Array2;
use poplar_sim::{DType, Profile};
use serde_json::json;

use crate::Folder;

const WORDS: usize = 5;

/// A decoder that follows each token by the next, around a vocabulary of five.
pub(crate) fn counting_decoder() -> Vec<u8> {
    let mut b = Builder::new(17);
    let ids = b.input("input_ids", DType::I64, &["batch".into(), "new".into()]);
    let past = b.input("past_key_values.0.key", DType::F32, &["batch".into(), "past".into(), WORDS.into()]);
    let table =
        Array2::from_shape_fn((WORDS, WORDS), |(id, next)| f32::from((id + 1) % WORDS == next) * 10.0);
    let table = b.initializer("table", table);
    let x = b.op("Gather", [table, ids]).add();
    let all = b.op("Concat", [&past, &x]).attribute("axis", 1).add_as("present.0.key");
    let keys = b.op("Transpose", [&all]).attribute("perm", [0, 2, 1]).add();
    let scores = b.op("MatMul", [x, keys]).add();
    let weights = b.op("Softmax", [scores]).add();
    let mixed = b.op("MatMul", [&weights, &all]).add();
    let logits = b.op("Identity", [mixed]).add_as("logits");
    b.output(&logits);
    b.output(&all);
    b.model().unwrap().to_bytes()
}

pub(crate) fn tokenizer() -> String {
    let model =
        json!({ "type": "WordLevel", "vocab": { "a": 0, "b": 1, "c": 2, "d": 3, "e": 4 }, "unk_token": "a" });
    json!({ "version": "1.0", "added_tokens": [], "pre_tokenizer": { "type": "WhitespaceSplit" }, "model": model }).to_string()
}

fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("lm/model.onnx", counting_decoder());
    folder.write("lm/tokenizer.json", tokenizer());
    folder.write("lm/config.json", r#"{"eos_token_id": 4, "n_positions": 50}"#);
    folder
}

#[test]
fn generate_gives_tokens_text_and_both_phases() {
    let folder = folder();
    let result =
        folder.popsim("generate lm --prompt a --prompt c --json --profile p.json --report r.html").json(0);
    assert_eq!(
        (&result["tokens"], &result["text"]),
        (&json!([[1, 2, 3, 4], [3, 4]]), &json!(["b c d e", "d e"]))
    );
    assert_eq!(result["wall"]["token_s"].as_array().unwrap().len(), 4);
    let seconds = ["device_seconds", "host_seconds"].map(|key| result["decode"][key].as_f64().unwrap());
    assert_eq!(result["tokens_per_second"], 2.0 / (seconds[0] + seconds[1]));
    for (phase, file) in [("decode", "p.json"), ("prefill", "p.prefill.json")] {
        let saved = Profile::from_json(&String::from_utf8(folder.read(file)).unwrap()).unwrap();
        assert_eq!(result[phase]["cycles"]["total"], saved.cycles.total);
    }
    let shown = folder.popsim("generate lm/model.onnx --ids [3] --end-tokens= --max-new-tokens 3").out;
    assert!(shown.starts_with("d e a b\n") && shown.contains("Time to first token"), "{shown}");
    let profiled = folder.popsim("generate lm --prompt-length 9 --batch 4 --profile-only --json").json(0);
    assert_eq!(
        (&profiled["tokens"], &profiled["cache_bytes"]),
        (&json!([]), &json!(4 * (9 + 32) * WORDS * 4))
    );
}

#[test]
fn generate_refuses_bad_requests_by_their_cause() {
    let folder = folder();
    for (line, status, cause) in [
        ("model.onnx --ids 1", 2, "optimum-cli export onnx"),
        ("lm", 2, "there is no prompt"),
        ("lm --ids 1,x", 2, "`x` is not a token id"),
        ("lm --ids 5", 2, "token 5: is outside the vocabulary of 5"),
        ("lm --ids 1,2,3 --context 2", 2, "has 3 tokens, but the context is 2"),
        ("lm --ids 1 --max-new-tokens 60", 2, "need 60 positions, but the model has 50"),
        ("lm --ids 1 --top-p 1.5", 2, "top-p"),
        ("lm --ids 1 --ids 2 --batch 3", 2, "there are 2 prompts"),
        ("lm --ids 1 --replicas 2", 2, "not supported when generating"),
        ("lm --prompt a --tokenizer lm/config.json", 2, "config.json"),
        ("lm --ids 1 --profile lm/config.json", 2, "which is being read"),
        ("lm --ids 1 --tiles 1 --context 100000", 3, "--context 50000"),
    ] {
        folder.popsim(&format!("generate {line}")).assert_refused(status, cause);
    }
}

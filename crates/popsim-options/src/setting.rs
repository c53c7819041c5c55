//! What a search for settings that fit has changed, as options.

use popart_ir::Setting;
use serde_json::Value;

/// Python's name and value.
pub fn as_keyword(setting: Setting) -> (String, Value) {
    let (name, value) = match setting {
        Setting::Ipus(count) => ("ipus", count.into()),
        Setting::TensorParallel(count) => ("tensor_parallel", count.into()),
        Setting::Pipeline(is_on) => ("pipeline", is_on.into()),
        Setting::Accumulate(count) => ("accumulate", count.into()),
        Setting::Recompute(is_on) => ("recompute", is_on.into()),
        Setting::ShardOptimizerState(is_on) => ("shard_optimizer_state", is_on.into()),
        Setting::StreamOptimizerState(is_on) => ("stream_optimizer_state", is_on.into()),
        Setting::StreamWeights(is_on) => ("stream_weights", is_on.into()),
        Setting::Partials(dtype) => ("partials", dtype.to_string().into()),
        Setting::MemoryProportion(share) => ("memory_proportion", share.into()),
        other => unreachable!("{other:?} has no option"),
    };
    (name.into(), value)
}

/// The command's flag, and its value if it takes one.
pub fn as_flag(setting: Setting) -> (String, Option<String>) {
    let (name, value) = as_keyword(setting);
    let value = (!value.is_boolean()).then(|| crate::keywords::as_word(&value));
    (format!("--{}", name.replace('_', "-")), value)
}

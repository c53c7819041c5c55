//! Writing a model, with external data if one file cannot hold it.

use std::io::Write;
use std::path::Path;

use prost::Message;

use crate::files::{check_writable, write_whole};
use crate::onnx::external::visit_model;
use crate::onnx::proto::{KeyValue, ModelProto, TensorProto};
use crate::{Error, Model, Result};

/// Protobuf's readers refuse a longer message.
const MAX_FILE_BYTES: usize = i32::MAX as usize;
/// Smaller tensors stay in the model, where other tools expect those that hold shapes.
const MIN_EXTERNAL_BYTES: usize = 1024;

impl Model {
    /// Writes the model to a file, whole or not at all. Over 2 GiB, its tensors go into `FILE.data` beside it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        save(self.to_proto(), path.as_ref(), MAX_FILE_BYTES)
    }

    /// About how many bytes [`save`](Self::save) writes.
    pub(crate) fn saved_len(&self) -> u64 {
        let structure = self.0.header.encoded_len() + self.0.graph.encoded_len();
        self.0.initializers.values().map(|array| array.byte_len()).sum::<u64>() + structure as u64
    }

    /// Finds now whatever would stop [`save`](Self::save) later.
    pub(crate) fn check_saveable(&self, path: &Path) -> Result<()> {
        if self.saved_len() > MAX_FILE_BYTES as u64 {
            check_writable(&path.with_file_name(free_data_name(path)?), self.saved_len())?;
        }
        check_writable(path, self.saved_len())
    }
}

fn save(mut model: ModelProto, path: &Path, max_file_bytes: usize) -> Result<()> {
    if model.encoded_len() <= max_file_bytes {
        return write_whole(path, |file| file.write_all(&model.encode_to_vec()));
    }
    let replaced_data = own_data_files(path);
    let location = free_data_name(path)?;
    let mut parts = Vec::new();
    let mut offset = 0;
    let is_large =
        |tensor: &TensorProto| tensor.raw_data.as_ref().is_some_and(|raw| raw.len() >= MIN_EXTERNAL_BYTES);
    visit_model(&mut model, is_large, &mut |tensor| {
        let bytes = tensor.raw_data.take().unwrap_or_default();
        let entries = [
            ("location", location.clone()),
            ("offset", offset.to_string()),
            ("length", bytes.len().to_string()),
        ];
        tensor.external_data = entries.map(|(key, value)| KeyValue { key: key.into(), value }).into();
        tensor.data_location = 1;
        offset += bytes.len();
        parts.push(bytes);
        Ok(())
    })?;

    // The model comes last, so that an older one stays whole with its own data until then.
    let data = path.with_file_name(&location);
    write_whole(&data, |file| parts.iter().try_for_each(|bytes| file.write_all(bytes)))?;
    write_whole(path, |file| file.write_all(&model.encode_to_vec()))
        .inspect_err(|_| _ = std::fs::remove_file(&data))?;
    for name in replaced_data.iter().filter(|name| **name != location) {
        let _ = std::fs::remove_file(path.with_file_name(name));
    }
    Ok(())
}

/// `FILE.data`, then `FILE.1.data` and so on.
fn data_names(path: &Path) -> Option<impl Iterator<Item = String>> {
    const MAX_NAMES: usize = 1000;
    let name = path.file_name()?.to_str()?;
    let numbered = (1..MAX_NAMES).map(move |number| format!("{name}.{number}.data"));
    Some([format!("{name}.data")].into_iter().chain(numbered))
}

fn free_data_name(path: &Path) -> Result<String> {
    let is_free = |name: &String| path.with_file_name(name).symlink_metadata().is_err();
    let name = data_names(path).and_then(|mut names| names.find(is_free));
    name.ok_or_else(|| Error::invalid(path.display(), "has no name for its external data; choose another"))
}

/// The data files of a model that is at `path` already, if they are named after it and so are no other model's.
fn own_data_files(path: &Path) -> Vec<String> {
    let is_a_file = path.symlink_metadata().is_ok_and(|found| found.is_file());
    let used = is_a_file.then(|| Model::external_files(path).ok()).flatten().unwrap_or_default();
    data_names(path).into_iter().flatten().filter(|name| used.contains(name)).collect()
}

#[cfg(test)]
mod tests {
    use poplar_sim::ndarray::Array1;

    use super::*;
    use crate::Builder;

    #[test]
    fn a_model_that_is_too_large_for_one_file_gets_external_data() {
        let model = |value: f32| {
            let mut builder = Builder::new(13);
            let large = builder.initializer("large", Array1::from_elem(1000, value));
            let small = builder.initializer("small", Array1::from_elem(1, value));
            let sum = builder.op("Add", [large, small]).add();
            builder.output(&sum);
            builder.model().unwrap()
        };
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("m.onnx");
        for (value, data) in [(1.0, "m.onnx.data"), (2.0, "m.onnx.1.data"), (3.0, "m.onnx.data")] {
            save(model(value).to_proto(), &path, 2000).unwrap();
            assert_eq!(Model::load(&path).unwrap().to_bytes(), model(value).to_bytes());
            assert_eq!(folder.path().join(data).metadata().unwrap().len(), 4000);
            assert_eq!(folder.path().read_dir().unwrap().count(), 2);
        }
    }
}

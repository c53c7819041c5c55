//! Tensors whose elements lie in other files than the model's.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use indexmap::IndexSet;
use poplar_sim::ensure;
use poplar_sim::host_memory::filled;
use prost::Message;

use super::proto::{FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto};
use super::tensor;
use crate::{Error, Result, folder_of};

type Choose = fn(&TensorProto) -> bool;
type Visit<'a> = &'a mut dyn FnMut(&mut TensorProto) -> Result<()>;

/// Reads all external data of the model at `path` into its tensors, so that nothing later depends on those files.
/// Gives the files.
pub(crate) fn read_all(model: &mut ModelProto, path: &Path) -> Result<Vec<PathBuf>> {
    let folder = folder_of(path);
    let allowed = allowed_folders(path, folder);
    let mut files = IndexSet::new();
    visit_model(model, TensorProto::is_external, &mut |tensor| {
        tensor.raw_data = Some(read(tensor, folder, &allowed)?);
        files.extend(entry(tensor, "location").map(|location| folder.join(location)));
        (tensor.external_data, tensor.data_location) = (Vec::new(), 0);
        Ok(())
    })?;
    Ok(files.into_iter().collect())
}

/// The files that the model names, but for those that would leave its folder.
pub(crate) fn files(mut model: ModelProto) -> Result<Vec<String>> {
    let mut files = IndexSet::new();
    visit_model(&mut model, TensorProto::is_external, &mut |tensor| {
        files.extend(entry(tensor, "location").filter(|location| leads_down(location)).map(String::from));
        Ok(())
    })?;
    Ok(files.into_iter().collect())
}

/// Visits each chosen tensor, wherever in the model it is.
pub(crate) fn visit_model(model: &mut ModelProto, is_chosen: Choose, visit: Visit<'_>) -> Result<()> {
    for bytes in &mut model.functions {
        // One that cannot be read is reported where functions are written out.
        let Ok(mut function) = FunctionProto::decode(bytes.clone()) else { continue };
        let mut has_any = false;
        visit_nodes(&mut function.node, is_chosen, &mut |tensor| {
            has_any = true;
            visit(tensor)
        })?;
        if has_any {
            *bytes = function.encode_to_vec().into();
        }
    }
    model.graph.iter_mut().try_for_each(|graph| visit_graph(graph, is_chosen, visit))
}

fn visit_graph(graph: &mut GraphProto, is_chosen: Choose, visit: Visit<'_>) -> Result<()> {
    let sparse =
        graph.sparse_initializer.iter_mut().flat_map(|sparse| [&mut sparse.values, &mut sparse.indices]);
    for tensor in graph.initializer.iter_mut().chain(sparse.flatten()).filter(|tensor| is_chosen(tensor)) {
        visit(tensor).map_err(|error| error.within(format!("initializer `{}`", tensor.name)))?;
    }
    visit_nodes(&mut graph.node, is_chosen, visit)
}

fn visit_nodes(nodes: &mut [NodeProto], is_chosen: Choose, visit: Visit<'_>) -> Result<()> {
    for node in nodes {
        let visited = node.attribute.iter_mut().try_for_each(|attribute| {
            let sparse = attribute
                .sparse_tensor
                .iter_mut()
                .flat_map(|sparse| [&mut sparse.values, &mut sparse.indices]);
            let tensors = sparse.chain([&mut attribute.t]).flatten();
            tensors.filter(|tensor| is_chosen(tensor)).try_for_each(&mut *visit)?;
            attribute.g.iter_mut().try_for_each(|graph| visit_graph(graph, is_chosen, visit))
        });
        visited.map_err(|error| error.within(node.place()))?;
    }
    Ok(())
}

/// Where data may really lie, once links are followed: beside the model, and if that is in a snapshot of the Hugging
/// Face cache, among the blobs of its repository or of the whole cache.
fn allowed_folders(model: &Path, folder: &Path) -> Vec<PathBuf> {
    let Ok(folder) = folder.canonicalize() else { return Vec::new() };
    let snapshots = folder.ancestors().filter(|outer| outer.ends_with("snapshots"));
    let blobs =
        snapshots.flat_map(|snapshots| snapshots.ancestors().skip(1).take(2)).map(|root| root.join("blobs"));
    let real_folder = model.canonicalize().ok().and_then(|real| Some(real.parent()?.to_owned()));
    blobs.chain(real_folder).chain([folder.clone()]).collect()
}

fn leads_down(location: &str) -> bool {
    Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

fn entry<'a>(tensor: &'a TensorProto, key: &str) -> Option<&'a str> {
    tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &*entry.value)
}

fn read(tensor: &TensorProto, folder: &Path, allowed: &[PathBuf]) -> Result<Bytes> {
    let needed = tensor::byte_len(tensor)?;
    let location =
        entry(tensor, "location").ok_or_else(|| Error::invalid("external data", "has no location"))?;
    let place = format!("data file `{location}`");
    let failed = |error: io::Error| Error::invalid(&place, error);
    ensure!(leads_down(location), place, "leaves the model's folder");
    let path = folder.join(location);
    ensure!(path.is_file(), place, "does not exist");
    let path = path.canonicalize().map_err(failed)?;
    ensure!(
        allowed.iter().any(|folder| path.starts_with(folder)),
        place,
        "leaves the model's folder through a link; put the file itself there"
    );

    let number = |key| {
        let parse =
            |text: &str| text.parse().map_err(|_| Error::invalid(&place, format!("has the {key} `{text}`")));
        entry(tensor, key).map(parse).transpose()
    };
    let (offset, length): (u64, u64) =
        (number("offset")?.unwrap_or(0), number("length")?.unwrap_or(needed as u64));
    let mut file = File::open(path).map_err(failed)?;
    let size = file.metadata().map_err(failed)?.len();
    ensure!(
        offset.saturating_add(length) <= size,
        place,
        "offset {offset} plus length {length} runs past the end of its {size} bytes"
    );
    ensure!(length == needed as u64, place, "gives {length} bytes, but the tensor needs {needed}");
    file.seek(SeekFrom::Start(offset)).map_err(failed)?;
    filled(needed, |bytes| file.read_exact(bytes).map_err(failed))
}

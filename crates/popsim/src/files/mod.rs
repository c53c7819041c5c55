//! Reading arrays, and writing files whole or not at all.

mod numpy;

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub(crate) use numpy::write_npz;
use popart_ir::Array;

/// The arrays in a `.npy`, `.npz` or ONNX `.pb` file, which is known by its contents. A `.npy` has no name.
pub(crate) fn read_arrays(path: &Path) -> Result<Vec<(String, Array)>> {
    let read = || {
        let bytes = std::fs::read(path)?;
        ensure!(!bytes.is_empty(), "the file is empty");
        if bytes.starts_with(b"PK") {
            numpy::read_npz(&bytes)
        } else if bytes.starts_with(b"\x93NUMPY") {
            Ok(vec![(String::new(), numpy::read_npy(&bytes)?)])
        } else {
            Ok(vec![
                Array::from_onnx(bytes).context("it is not .npy or .npz, so it was read as an ONNX .pb")?,
            ])
        }
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Catches a mistyped destination before the work rather than after it.
pub(crate) fn check_writable(path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "cannot write {}: it is a folder", path.display());
    ensure!(folder_of(path).is_dir(), "cannot write {}: its folder does not exist", path.display());
    Ok(())
}

/// Has `write` fill a new file, which replaces `path` only once it is complete.
pub(crate) fn write_whole(path: &Path, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let write = || {
        // A link is written through, and a device or pipe cannot be replaced.
        let path = &path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if path.exists() && !path.is_file() {
            return write(&mut File::create(path)?);
        }
        let mut file = tempfile::Builder::new()
            .prefix(".popsim-")
            .make_in(folder_of(path), |path| File::create_new(path))?;
        write(file.as_file_mut())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

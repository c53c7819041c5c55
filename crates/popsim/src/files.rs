//! Reading arrays from files, and writing them.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use popart_ir::{Array, folder_of};
use popsim_inputs::{Progress, numpy};
use popsim_report::text::size;

use crate::{console, interrupt};

/// The arrays in a `.npy`, `.npz` or ONNX `.pb` file, which is known by its contents. A `.npy` has no name.
/// An array of a `.npz` that cannot be read is left out, unless it `is_needed`.
pub(crate) fn read_arrays(path: &Path, is_needed: impl Fn(&str) -> bool) -> Result<Vec<(String, Array)>> {
    let read = || -> Result<_> {
        let bytes = std::fs::read(path)?;
        ensure!(!bytes.is_empty(), "the file is empty");
        if bytes.starts_with(numpy::NPZ_SIGNATURE) {
            Ok(numpy::read_npz(&bytes, &is_needed)?)
        } else if bytes.starts_with(numpy::NPY_SIGNATURE) {
            Ok(vec![(String::new(), numpy::read_npy(std::io::Cursor::new(bytes))?)])
        } else {
            Ok(vec![
                Array::from_onnx(bytes).context("it is not .npy or .npz, so it was read as an ONNX .pb")?,
            ])
        }
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub(crate) fn write_text(path: &Path, text: &str) -> Result<()> {
    write(path, |file| file.write_all(text.as_bytes()))
}

/// Writes a file whole. Ctrl-C waits for that.
pub(crate) fn write(path: &Path, fill: impl FnOnce(&mut File) -> std::io::Result<()>) -> Result<()> {
    // A pipe may never be read, and leaves nothing behind.
    let _writing = (path.is_file() || !path.exists()).then(interrupt::hold_off).transpose()?;
    Ok(popart_ir::write_whole(path, fill)?)
}

/// The file of a model, which is downloaded first if it is on Hugging Face.
pub(crate) fn model_file(name: &Path) -> Result<PathBuf> {
    with_downloads(|progress| popsim_inputs::model_file(name, progress))
}

/// Shows the progress of whatever `work` downloads.
pub(crate) fn with_downloads<T>(
    work: impl FnOnce(&mut dyn FnMut(Progress<'_>) -> bool) -> popart_ir::Result<T>,
) -> Result<T> {
    let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left")?;
    let mut current = None::<ProgressBar>;
    let mut current_file = String::new();
    Ok(work(&mut |Progress { file, done, total }| {
        if current_file != file {
            (current, current_file) = (None, file.into());
            console::note(format_args!("Downloading {file} ({})", size(total)));
        }
        let start =
            || ProgressBar::new(total).with_style(style.clone()).with_finish(ProgressFinish::AndClear);
        current.get_or_insert_with(start).set_position(done);
        true
    })?)
}

/// Catches mistaken destinations before the work rather than after it.
pub(crate) fn check_writable<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
    let mut seen = HashSet::new();
    for path in paths {
        popart_ir::check_writable(path, 0)?;
        let folder = folder_of(path).canonicalize().ok();
        ensure!(
            seen.insert((folder, path.file_name())),
            "cannot write two different things to {}",
            path.display()
        );
    }
    Ok(())
}

/// Refuses to write over what the command reads.
pub(crate) fn check_not_read<'a>(
    written: impl IntoIterator<Item = &'a PathBuf>,
    read: impl IntoIterator<Item = PathBuf>,
) -> Result<()> {
    let read: Vec<_> =
        read.into_iter().filter_map(|path| path.canonicalize().ok()).filter(|path| path.is_file()).collect();
    for path in written {
        let is_read = path.canonicalize().is_ok_and(|path| read.contains(&path));
        ensure!(!is_read, "cannot write over {}, which is being read", path.display());
    }
    Ok(())
}

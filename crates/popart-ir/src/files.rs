//! Writing a file whole or not at all.

use std::fs::File;
use std::io;
use std::path::Path;

use tempfile::NamedTempFile;

use crate::{Error, Result};

/// The folder that holds a file. For a bare name, that is the working folder.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Has `write` fill a new file, which replaces `path` only once it is complete. A link is replaced too, since the file
/// that it leads to may be shared.
pub fn write_whole(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    check_outside_hub_cache(path)?;
    let attempt = || {
        if is_stream(path) {
            return write(&mut File::create(path)?);
        }
        let mut file = replacement(path)?;
        write(file.as_file_mut())?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(io::Error::from)
    };
    attempt().map_err(|error| cannot_write(path, error))
}

/// Finds now whatever would stop [`write_whole`] from writing so many `bytes` later. It leaves nothing behind.
pub fn check_writable(path: &Path, bytes: u64) -> Result<()> {
    check_outside_hub_cache(path)?;
    let attempt = || {
        let refuse = |problem: &str| Err(io::Error::other(problem));
        if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return refuse("it is a folder");
        }
        if is_stream(path) {
            return Ok(());
        }
        if !folder_of(path).is_dir() {
            return refuse("its folder does not exist");
        }
        match path.symlink_metadata() {
            Ok(found) if found.is_file() => drop(File::options().write(true).open(path)?),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        replacement(path)?.as_file().set_len(bytes)?;
        let free = fs4::available_space(folder_of(path))?;
        if free < bytes {
            refuse(&format!("it needs {bytes} bytes, and the disk has {free} free"))
        } else {
            Ok(())
        }
    };
    attempt().map_err(|error| cannot_write(path, error))
}

/// Refuses a place among the files of a Hugging Face cache, which every program takes for the published ones.
fn check_outside_hub_cache(path: &Path) -> Result<()> {
    let folder = folder_of(path).canonicalize().unwrap_or_default();
    let is_in_repository = |part: &Path| {
        let repository = part.parent().and_then(Path::file_name).unwrap_or_default();
        (part.ends_with("snapshots") || part.ends_with("blobs"))
            && repository.as_encoded_bytes().starts_with(b"models--")
    };
    if folder.ancestors().any(is_in_repository) {
        let problem = "it is in the Hugging Face cache, which other programs share; choose another folder";
        return Err(cannot_write(path, io::Error::other(problem)));
    }
    Ok(())
}

/// Whether it is a device, a pipe or one of the process's own streams, none of which can be replaced.
fn is_stream(path: &Path) -> bool {
    let is_descriptor =
        ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|start| path.starts_with(start));
    is_descriptor || (path.exists() && !path.is_file())
}

/// An empty file beside `path`, with its permissions, which is removed unless it is persisted.
fn replacement(path: &Path) -> io::Result<NamedTempFile> {
    let file = tempfile::Builder::new()
        .prefix(".popsim-")
        .make_in(folder_of(path), |path| File::create_new(path))?;
    if let Some(old) = path.symlink_metadata().ok().filter(|old| old.is_file()) {
        file.as_file().set_permissions(old.permissions())?;
    }
    Ok(file)
}

fn cannot_write(path: &Path, error: io::Error) -> Error {
    Error::io(format!("cannot write {}", path.display()), error)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write_whole(&path, |file| file.write_all(b"old")).unwrap();
        assert!(
            write_whole(&path, |file| file.write_all(b"new").and(Err(io::ErrorKind::StorageFull.into())))
                .is_err()
        );
        assert_eq!(
            (std::fs::read(&path).unwrap(), folder.path().read_dir().unwrap().count()),
            (b"old".to_vec(), 1)
        );
    }
}

//! Writing a file whole or not at all.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::{Error, Result};

/// The folder that holds a file. For a bare name, that is the working folder.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Has `write` fill a new file, which replaces `path` only once it is complete.
pub fn write_whole(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let attempt = || {
        // A link is written through, and a device or pipe cannot be replaced.
        let path = &path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if path.exists() && !path.is_file() {
            return write(&mut File::create(path)?);
        }
        let folder = folder_of(path);
        let mut file =
            tempfile::Builder::new().prefix(".popsim-").make_in(folder, |path| File::create_new(path))?;
        if let Ok(old) = path.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        write(file.as_file_mut())?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(io::Error::from)
    };
    attempt().map_err(|error| Error::io(format!("cannot write {}", path.display()), error))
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

//! One repository in the cache: `blobs/ETAG` holds a file, `snapshots/COMMIT/PATH` links to it, and `refs/NAME` has a commit.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::server::Remote;
use super::{Result, is_plain, settings};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

fn with_folder(path: &Path) -> io::Result<&Path> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
}

/// A download is read back for its hash.
fn create_readable(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(true).open(path)
}

impl Cache {
    pub(super) fn new(owner: &str, name: &str) -> Result<Self> {
        let root = settings::cache_folder()?;
        let repository = format!("models--{owner}--{name}");
        Ok(Self { folder: root.join(&repository), locks: root.join(".locks").join(repository) })
    }

    pub(super) fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    /// The commit that a revision last stood for. One without a record may be a commit itself.
    pub(super) fn commit_of(&self, revision: &str) -> Option<String> {
        let recorded = fs::read_to_string(self.folder.join("refs").join(revision));
        Some(recorded.as_deref().unwrap_or(revision).trim().to_owned()).filter(|commit| is_plain(commit))
    }

    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        with_folder(&path).map_err(|error| self.cannot_write(error))?;
        popart_ir::write_whole(&path, |file| file.write_all(commit.as_bytes()))
            .map_err(|error| error.to_string())
    }

    /// The file's place in its snapshot. If the cache lacks it, `download` writes it, under a name that no reader takes
    /// for whole.
    pub(super) fn store(
        &self,
        remote: &Remote,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<PathBuf> {
        let file = &remote.file;
        let link = self.snapshot(&remote.commit, file);
        let blob = self.folder.join("blobs").join(&remote.etag);
        let is_whole = |path: &Path| {
            path.metadata().is_ok_and(|found| remote.size.is_none_or(|size| size == found.len()))
        };
        if is_whole(&link) {
            return Ok(link);
        }
        let failed = |error| self.cannot_write(error);
        // Another process may be fetching the same file. Where locks do not work, each is on its own.
        let lock = with_folder(&self.locks.join(format!("{}.lock", remote.etag)))
            .and_then(File::create)
            .map_err(failed)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            tracing::warn!("waiting for another download of {file}");
            let _ = lock.lock();
        }
        if !is_whole(&blob) {
            let partial = blob.with_file_name(format!("{}.incomplete", remote.etag));
            let mut out = with_folder(&partial).and_then(create_readable).map_err(failed)?;
            download(&mut out).inspect_err(|_| _ = fs::remove_file(&partial))?;
            out.sync_all().and_then(|()| fs::rename(&partial, &blob)).map_err(failed)?;
        }
        if !is_whole(&link) {
            let _ = fs::remove_file(&link);
            with_folder(&link).map_err(failed)?;
            #[cfg(unix)]
            let linked = std::os::unix::fs::symlink(
                format!("{}blobs/{}", "../".repeat(file.split('/').count() + 1), remote.etag),
                &link,
            );
            #[cfg(not(unix))]
            let linked = fs::hard_link(&blob, &link);
            linked.or_else(|_| fs::rename(&blob, &link)).map_err(failed)?;
        }
        Ok(link)
    }

    fn cannot_write(&self, error: io::Error) -> String {
        format!("cannot write to the cache at {}: {error}", self.folder.display())
    }
}

//! The gateway's directory: held by one process, with its saved state sealed under the fleet token.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use arrestor_net::seal::KeyRing;
use arrestor_net::secret::Tokens;

/// The data directory. It is locked against other gateways for as long as this value lives.
pub struct DataDir {
    path: PathBuf,
    /// The keys that seal the saved configuration and revocation list.
    pub keys: KeyRing,
    _lock: File,
}

impl DataDir {
    pub fn open(path: &Path, fleet_token: &Tokens) -> anyhow::Result<Self> {
        let unusable = || {
            format!(
                "cannot use the data directory {} (--data-dir)",
                path.display()
            )
        };
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .with_context(unusable)?;

        let lock = File::create(path.join("lock")).with_context(unusable)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!(
                    "another gateway uses {}; give each its own --data-dir",
                    path.display()
                )
            }
            locked => locked.with_context(unusable)?,
        }

        let keys = KeyRing::derived_from(fleet_token.all(), "gateway data directory");
        Ok(Self {
            path: path.to_owned(),
            keys,
            _lock: lock,
        })
    }

    pub fn spool(&self) -> PathBuf {
        self.path.join("spool")
    }

    pub fn configuration(&self) -> PathBuf {
        self.path.join("configuration.v1")
    }

    /// The path of an earlier configuration. That file exists only while some workspace of the
    /// newest configuration is unusable.
    pub fn last_good_configuration(&self) -> PathBuf {
        self.path.join("configuration-last-good.v1")
    }

    pub fn revocations(&self) -> PathBuf {
        self.path.join("revocations.v1")
    }

    pub fn issuer_keys(&self) -> PathBuf {
        self.path.join("issuer-keys.v1")
    }

    pub fn revocations_summary(&self) -> PathBuf {
        self.path.join("revocations-summary.v1")
    }
}

/// Replaces a file atomically: after a crash, it holds either its old contents or the new ones.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<File> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    if let Err(error) = file.write_all(contents).and_then(|()| file.sync_all()) {
        // On a full disk, half a draft would keep the space that the spool needs.
        fs::remove_file(&draft).ok();
        return Err(error);
    }
    fs::rename(draft, path)?;
    sync_parent(path)?;
    Ok(file)
}

/// Makes a file's name as durable as its contents.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(parent) => File::open(parent)?.sync_all(),
        None => Ok(()),
    }
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

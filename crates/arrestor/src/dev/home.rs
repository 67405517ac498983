//! The data directory of dev mode, and the secrets kept in it.

use std::fmt::Display;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, anyhow, bail};
use arrestor_net::secret::new_token;

use crate::keygen;

/// The name under which the secret of the demo workspace's key is kept.
pub const DEMO_KEY: &str = "ARRESTOR_DEMO_KEY";

/// The data directory of dev mode. It is locked for as long as this value lives.
pub struct Home {
    /// The contents of `secrets.env`.
    secrets: String,
    _lock: File,
}

impl Home {
    pub fn open(directory: &Path) -> anyhow::Result<Self> {
        Self::lock_and_load(directory)
            .with_context(|| format!("cannot use {} (--data-dir)", directory.display()))
    }

    /// Locks the directory and reads its secrets. The first run creates both.
    fn lock_and_load(directory: &Path) -> anyhow::Result<Self> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)?;
        let lock = File::create(directory.join("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another `arrestor dev` is running there"),
            locked => locked?,
        }

        let path = directory.join("secrets.env");
        if !path.exists() {
            let secrets = format!("{}{DEMO_KEY}={}\n", keygen::lines(), new_token("ark"));
            File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&path)?
                .write_all(secrets.as_bytes())?;
        }
        Ok(Self {
            secrets: fs::read_to_string(path)?,
            _lock: lock,
        })
    }

    /// Looks a secret up. The environment comes first, as it does for the servers themselves.
    pub fn secret<T: FromStr<Err: Display>>(&self, name: &str) -> anyhow::Result<T> {
        let saved = || {
            self.secrets
                .lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
        };
        let text = std::env::var(name)
            .ok()
            .or_else(|| saved().map(str::to_owned));
        let text =
            text.with_context(|| format!("secrets.env in the data directory lacks {name}"))?;
        text.parse()
            .map_err(|why| anyhow!("{name} is invalid: {why}"))
    }
}

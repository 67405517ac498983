//! The `--config` file. Without one, every install-wide setting has its default.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use arrestor_rules::settings::{InstallSettings, Overrides};
use arrestor_rules::yaml;
use serde_json::{Map, Value};
use tokio::time::sleep;

use crate::Shared;
use crate::store::Store;
use crate::tasks::{JOB_TIMEOUT, with_timeout};

/// The file of install-wide settings, with its content as it was last read.
pub struct SettingsFile {
    path: Option<PathBuf>,
    content: Vec<u8>,
}

impl SettingsFile {
    pub fn open(path: Option<PathBuf>) -> anyhow::Result<Self> {
        let mut file = Self {
            path,
            content: Vec::new(),
        };
        file.content = file.read()?;
        file.parse()?;
        Ok(file)
    }

    /// Returns whether `--config` was given.
    pub fn exists(&self) -> bool {
        self.path.is_some()
    }

    fn name(&self) -> String {
        match &self.path {
            Some(path) => format!("{} (--config)", path.display()),
            None => "the default settings".into(),
        }
    }

    fn read(&self) -> anyhow::Result<Vec<u8>> {
        let Some(path) = &self.path else {
            return Ok(Vec::new());
        };
        std::fs::read(path).with_context(|| format!("cannot read {}", self.name()))
    }

    fn parse(&self) -> anyhow::Result<Overrides> {
        let document: Option<Map<String, Value>> =
            yaml::parse(&self.content).with_context(|| self.name())?;
        InstallSettings::read(&document.unwrap_or_default()).with_context(|| self.name())
    }

    pub async fn apply(&self, store: &Store) -> anyhow::Result<()> {
        let settings = self.parse()?;
        with_timeout(JOB_TIMEOUT, store.set_install_settings(settings))
            .await
            .with_context(|| self.name())
    }

    /// Applies each change of the file. It waits until two reads agree, so that a half-saved file
    /// is never applied.
    pub async fn follow(mut self, shared: Arc<Shared>) {
        let mut applied = self.content.clone();
        let mut last_problem = String::new();
        loop {
            sleep(Duration::from_millis(500)).await;

            let reload = async {
                let content = self.read()?;
                let is_steady = content == self.content;
                self.content = content;
                if is_steady && self.content != applied {
                    // A script that fails while it rewrites the file leaves it empty.
                    let is_empty =
                        yaml::decode(&self.content).is_ok_and(|text| text.trim().is_empty());
                    ensure!(
                        !is_empty,
                        "{} is empty; write `{{}}` for the defaults",
                        self.name()
                    );
                    self.apply(&shared.store).await?;
                    applied.clone_from(&self.content);
                    tracing::info!("applied {}", self.name());
                }
                anyhow::Ok(())
            };

            let problem = match reload.await {
                Ok(()) => String::new(),
                Err(error) => format!("{error:#}"),
            };
            if !problem.is_empty() && problem != last_problem {
                tracing::warn!("the last good settings stay in force: {problem}");
            }
            last_problem = problem;
        }
    }
}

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
use crate::tasks::{JOB_TIMEOUT, within};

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

    /// Whether `--config` was given.
    pub fn exists(&self) -> bool {
        self.path.is_some()
    }

    fn name(&self) -> String {
        self.path
            .as_ref()
            .map_or("the default settings".into(), |path| {
                format!("{} (--config)", path.display())
            })
    }

    fn read(&self) -> anyhow::Result<Vec<u8>> {
        let content = self.path.as_ref().map_or(Ok(Vec::new()), std::fs::read);
        content.with_context(|| format!("cannot read {}", self.name()))
    }

    fn parse(&self) -> anyhow::Result<Overrides> {
        let document: Option<Map<String, Value>> =
            yaml::parse(&self.content).with_context(|| self.name())?;
        InstallSettings::read(&document.unwrap_or_default()).with_context(|| self.name())
    }

    pub async fn apply(&self, store: &Store) -> anyhow::Result<()> {
        within(JOB_TIMEOUT, store.set_install_settings(self.parse()?))
            .await
            .with_context(|| self.name())
    }

    /// Applies each change of the file, once two reads agree, so that a half-saved file never counts.
    pub async fn follow(mut self, shared: Arc<Shared>) {
        let (mut applied, mut warned) = (self.content.clone(), String::new());
        loop {
            sleep(Duration::from_millis(500)).await;
            let step = async {
                let content = self.read()?;
                let is_steady = std::mem::replace(&mut self.content, content) == self.content;
                if is_steady && self.content != applied {
                    // A script that fails while it rewrites the file leaves it empty.
                    ensure!(
                        !yaml::decode(&self.content).is_ok_and(|text| text.trim().is_empty()),
                        "{} is empty; write `{{}}` for the defaults",
                        self.name()
                    );
                    self.apply(&shared.store).await?;
                    applied.clone_from(&self.content);
                    tracing::info!("applied {}", self.name());
                }
                anyhow::Ok(())
            };
            let problem = step
                .await
                .err()
                .map(|error| format!("{error:#}"))
                .unwrap_or_default();
            if !problem.is_empty() && problem != warned {
                tracing::warn!("the last good settings stay in force: {problem}");
            }
            warned = problem;
        }
    }
}

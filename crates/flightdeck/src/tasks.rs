//! Background work. Each task re-reads its source on a timer, so any replica can do it and none must.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use arrestor_rules::settings::{InstallSettings, Overrides};
use arrestor_rules::yaml;
use serde_json::{Map, Value};
use tokio::time::{sleep, timeout};

use crate::Shared;
use crate::error::Result;
use crate::store::Store;

/// Wakes the gateways' polls. This replica's changes nudge it, and the timer finds those of the others.
pub async fn announce_changes(shared: Arc<Shared>) {
    let mut announced = None;
    loop {
        let versions = shared.store.versions().await;
        shared.database_up.set(versions.is_ok().into());
        if let Ok(versions) = versions
            && announced.replace(versions) != Some(versions)
        {
            shared.news.send_replace(());
        }
        timeout(Duration::from_millis(50), shared.store.changed.notified()).await.ok();
    }
}

pub async fn expire_approvals(shared: Arc<Shared>) {
    repeat("expire approvals", Duration::from_secs(1), || shared.store.expire_approvals()).await;
}

pub async fn close_abandoned_calls(shared: Arc<Shared>) {
    repeat("close abandoned calls", Duration::from_mins(1), || shared.store.close_calls_of_silent_gateways())
        .await;
}

pub async fn queue_checkpoints(shared: Arc<Shared>) {
    repeat("queue checkpoints", Duration::from_secs(2), || {
        shared.store.queue_checkpoints(&shared.signing_keys)
    })
    .await;
}

pub async fn forget_old_deliveries(shared: Arc<Shared>) {
    repeat("forget old deliveries", Duration::from_mins(1), || shared.store.forget_old_deliveries()).await;
}

/// Warns once for each run of failures.
async fn repeat<F: Future<Output = Result<()>>>(job: &str, pause: Duration, run: impl Fn() -> F) {
    let mut was_failing = false;
    loop {
        let outcome = run().await;
        match &outcome {
            Err(error) if !was_failing => tracing::warn!("cannot {job}: {error}"),
            Ok(()) if was_failing => tracing::info!("can {job} again"),
            _ => {}
        }
        was_failing = outcome.is_err();
        sleep(pause).await;
    }
}

/// The `--config` file. Without one, every install-wide setting has its default.
pub struct SettingsFile {
    path: Option<PathBuf>,
    content: Vec<u8>,
}

impl SettingsFile {
    pub fn open(path: Option<PathBuf>) -> anyhow::Result<Self> {
        let mut file = Self { path, content: Vec::new() };
        file.content = file.read()?;
        file.parse()?;
        Ok(file)
    }

    fn name(&self) -> String {
        self.path
            .as_ref()
            .map_or("the default settings".into(), |path| format!("{} (--config)", path.display()))
    }

    fn read(&self) -> anyhow::Result<Vec<u8>> {
        let content = self.path.as_ref().map_or(Ok(Vec::new()), std::fs::read);
        content.with_context(|| format!("cannot read {}", self.name()))
    }

    fn parse(&self) -> anyhow::Result<Overrides> {
        let document: Option<Map<String, Value>> = yaml::parse(&self.content).with_context(|| self.name())?;
        InstallSettings::read(&document.unwrap_or_default()).with_context(|| self.name())
    }

    pub async fn apply(&self, store: &Store) -> anyhow::Result<()> {
        store.set_install_settings(self.parse()?).await.with_context(|| self.name())
    }

    /// Applies each change of the file, once two reads agree, so that a half-saved file never counts.
    pub async fn follow(mut self, shared: Arc<Shared>) {
        let (mut applied, mut warned) = (self.content.clone(), String::new());
        while self.path.is_some() {
            sleep(Duration::from_millis(500)).await;
            let step = async {
                let content = self.read()?;
                let is_steady = std::mem::replace(&mut self.content, content) == self.content;
                if is_steady && self.content != applied {
                    // A script that fails while it rewrites the file leaves it empty.
                    ensure!(
                        !self.content.trim_ascii().is_empty(),
                        "{} is empty; write `{{}}` for the defaults",
                        self.name()
                    );
                    self.apply(&shared.store).await?;
                    applied.clone_from(&self.content);
                    tracing::info!("applied {}", self.name());
                }
                anyhow::Ok(())
            };
            let problem = step.await.err().map(|error| format!("{error:#}")).unwrap_or_default();
            if !problem.is_empty() && problem != warned {
                tracing::warn!("the last good settings stay in force: {problem}");
            }
            warned = problem;
        }
    }
}

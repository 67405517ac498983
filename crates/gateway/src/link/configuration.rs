//! Fetches and saves the configuration, apart from the poll so that it can never delay a kill.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, ensure};
use arrestor_net::trouble::Trouble;
use arrestor_rules::abilities::Abilities;
use arrestor_rules::configuration::RawConfiguration;
use arrestor_wire::{self as wire, Empty, Signed};
use prost::Message;
use tokio::time::timeout;
use tonic::{Code, Response, Status};

use super::{Client, Link, TIMEOUT};
use crate::Shared;
use crate::data_dir::{self, DataDir};
use crate::snapshot::Snapshot;

const CONTEXT: &[u8] = b"configuration";
const SAVE_RETRY_PAUSE: Duration = Duration::from_secs(5);

/// The configuration that the last run saved, if it is still trustworthy.
pub fn restore(data_dir: &DataDir, link: &Link) -> Option<Snapshot> {
    let last_good = read(&data_dir.last_good_configuration(), data_dir, link, None);
    read(
        &data_dir.configuration(),
        data_dir,
        link,
        last_good.as_ref(),
    )
}

fn read(
    path: &Path,
    data_dir: &DataDir,
    link: &Link,
    last_good: Option<&Snapshot>,
) -> Option<Snapshot> {
    let sealed = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return None,
        sealed => sealed,
    };
    let open = || {
        let signed = Signed::decode(data_dir.keys.open(CONTEXT, &sealed?)?.as_slice())?;
        Snapshot::build(link.verify_keys.open(&signed.into())?, last_good)
    };
    open()
        .inspect_err(|why| {
            tracing::warn!(
                "the saved configuration is unusable, so it must come from Flightdeck: {why:#}"
            )
        })
        .ok()
}

pub async fn run(shared: Arc<Shared>) {
    let mut trouble = Trouble::default();
    let mut disk_trouble = Trouble::default();
    // The configuration that is in force, for as long as the disk refuses it.
    let mut unsaved = None;
    loop {
        let mut snapshot = None;
        let is_due = timeout(SAVE_RETRY_PAUSE, shared.link.configure_now.notified())
            .await
            .is_ok();
        if is_due
            && let Some(fetched) =
                trouble.note("take on the new configuration", fetch(&shared).await)
        {
            shared.link.has_configured.store(true, Ordering::Relaxed);
            let needs_last_good = fetched.snapshot.needs_last_good;
            unsaved = Some(Arc::new(ToSave {
                sealed: fetched.sealed,
                needs_last_good,
            }));
            snapshot = Some(fetched.snapshot);
        }
        // Saved first, so that no version is confirmed which a restart would lose.
        if let Some(to_save) = &unsaved
            && disk_trouble
                .note("save the configuration", save(&shared, to_save).await)
                .is_some()
        {
            unsaved = None;
        }
        if let Some(snapshot) = snapshot {
            let position = snapshot.position;
            let replaced = shared.snapshot.swap(Some(Arc::new(snapshot)));
            if replaced.is_none_or(|replaced| replaced.position != position) {
                shared.link.poll_now.notify_one();
            }
        }
    }
}

struct Fetched {
    snapshot: Snapshot,
    /// The same configuration as it is saved.
    sealed: Vec<u8>,
}

async fn fetch(shared: &Arc<Shared>) -> anyhow::Result<Fetched> {
    let signed = shared.link.ask(TIMEOUT * 5, request).await?;
    let shared = shared.clone();
    tokio::task::spawn_blocking(move || {
        let sealed = shared.data_dir.keys.seal(CONTEXT, &signed.encode_to_vec());
        let snapshot = accept(&shared, signed)
            .inspect_err(|_| _ = shared.metrics.configurations_refused.inc());
        Ok(Fetched {
            snapshot: snapshot.context("the last good one stays in force")?,
            sealed,
        })
    })
    .await?
}

async fn request(mut replica: Client) -> Result<Response<Signed>, Status> {
    let abilities = wire::Abilities {
        names: Abilities::own().names(),
    };
    match replica.get_configuration_for(abilities).await {
        // A Flightdeck of the first release has only the other method.
        Err(status) if status.code() == Code::Unimplemented => {
            replica.get_configuration(Empty {}).await
        }
        answer => answer,
    }
}

struct ToSave {
    sealed: Vec<u8>,
    /// Whether some workspace is served from an earlier configuration.
    needs_last_good: bool,
}

async fn save(shared: &Arc<Shared>, to_save: &Arc<ToSave>) -> anyhow::Result<()> {
    let shared = shared.clone();
    let to_save = to_save.clone();
    Ok(tokio::task::spawn_blocking(move || write(&shared.data_dir, &to_save)).await??)
}

fn write(data_dir: &DataDir, to_save: &ToSave) -> io::Result<()> {
    let path = data_dir.configuration();
    let last_good = data_dir.last_good_configuration();
    if to_save.needs_last_good && path.exists() && !last_good.exists() {
        fs::rename(&path, &last_good)?;
    }
    if let Err(error) = data_dir::replace(&path, &to_save.sealed) {
        // The older one must not outlive a restart, since it may lack an approval that is required now.
        fs::remove_file(&path).ok();
        return Err(error);
    }
    if !to_save.needs_last_good {
        data_dir::remove_if_present(&last_good)?;
    }
    Ok(())
}

fn accept(shared: &Shared, signed: Signed) -> anyhow::Result<Snapshot> {
    let mut offered: RawConfiguration = shared.link.verify_keys.open(&signed.into())?;
    let withheld = std::mem::take(&mut offered.gaps);
    let held = shared.snapshot.load_full();
    let snapshot = Snapshot::build(offered, held.as_deref())?;
    if let Some(held) = held.map(|held| held.position) {
        let offered = snapshot.position;
        ensure!(
            offered.deployment == held.deployment,
            "it belongs to another deployment"
        );
        ensure!(
            (offered.epoch, offered.version) >= (held.epoch, held.version),
            "it is older than the one in force; if the database was restored, run `arrestor restored`"
        );
    }
    let gaps = Vec::from_iter(withheld.iter().chain(&snapshot.gaps));
    if let Some(first) = gaps.first() {
        shared.metrics.configurations_refused.inc();
        tracing::warn!(
            count = gaps.len(),
            "part of the configuration is not in force; see `arrestor fleet`: {first}"
        );
    }
    Ok(snapshot)
}

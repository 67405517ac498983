//! Fetches and saves the configuration.
//!
//! This is a task apart from the poll, so that it can never delay a kill.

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

use super::FleetMember;
use super::{Client, Link, TIMEOUT};
use crate::data_dir::{self, DataDir};
use crate::snapshot::Snapshot;

const CONTEXT: &[u8] = b"configuration";
const SAVE_RETRY_PAUSE: Duration = Duration::from_secs(5);

/// The configuration that the last run saved, if it is still trustworthy.
pub fn restore(data_dir: &DataDir, link: &Link) -> Option<Snapshot> {
    let last_good = read(&data_dir.last_good_configuration(), data_dir, link, None);
    let path = data_dir.configuration();
    read(&path, data_dir, link, last_good.as_ref()).inspect(Snapshot::hand_out_tokens)
}

/// Reads one saved configuration. Returns `None` if it is missing or unusable.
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
        let encoded = data_dir.keys.open(CONTEXT, &sealed?)?;
        let signed = Signed::decode(encoded.as_slice())?;
        let verified = link.verify_keys.open(&signed.into())?;
        Snapshot::build(verified, last_good)
    };
    match open() {
        Ok(snapshot) => Some(snapshot),
        Err(why) => {
            tracing::warn!(
                "the saved configuration is unusable, so it must come from Flightdeck: {why:#}"
            );
            None
        }
    }
}

/// Fetches the configuration whenever the poll asks for it, saves it, and puts it in force.
pub async fn run(member: Arc<FleetMember>) {
    let mut trouble = Trouble::default();
    let mut disk_trouble = Trouble::default();
    // This holds the configuration that is in force for as long as the disk refuses it.
    let mut unsaved = None;
    loop {
        let mut snapshot = None;
        let is_due = timeout(SAVE_RETRY_PAUSE, member.link.configure_now.notified())
            .await
            .is_ok();
        if is_due
            && let Some(fetched) =
                trouble.note("take on the new configuration", fetch(&member).await)
        {
            member.link.has_configured.store(true, Ordering::Relaxed);
            let needs_last_good = fetched.snapshot.needs_last_good;
            unsaved = Some(Arc::new(ToSave {
                sealed: fetched.sealed,
                needs_last_good,
            }));
            snapshot = Some(fetched.snapshot);
        }

        // Save first, so that no version is confirmed which a restart would lose.
        if let Some(to_save) = &unsaved {
            let saved = save(&member, to_save).await;
            if disk_trouble.note("save the configuration", saved).is_some() {
                unsaved = None;
            }
        }

        if let Some(snapshot) = snapshot {
            snapshot.hand_out_tokens();
            let position = snapshot.position;
            let replaced = member.snapshot.swap(Some(Arc::new(snapshot)));
            if replaced.is_none_or(|replaced| replaced.position != position) {
                member.link.poll_now.notify_one();
            }
        }
    }
}

/// A configuration that has come from Flightdeck and has been accepted.
struct Fetched {
    snapshot: Snapshot,
    /// The same configuration as it is saved.
    sealed: Vec<u8>,
}

/// Asks Flightdeck for the configuration, and checks it on a blocking thread.
async fn fetch(member: &Arc<FleetMember>) -> anyhow::Result<Fetched> {
    let Offer { signed, is_partial } = member.link.ask(TIMEOUT * 5, request).await?;
    let has_partial_configuration = &member.link.has_partial_configuration;
    has_partial_configuration.store(is_partial, Ordering::Relaxed);
    let member = member.clone();
    tokio::task::spawn_blocking(move || {
        let sealed = member.data_dir.keys.seal(CONTEXT, &signed.encode_to_vec());
        let accepted = accept(&member, signed);
        if accepted.is_err() {
            member.metrics.configurations_refused.inc();
        }
        let snapshot = accepted.context("the last good one stays in force")?;
        Ok(Fetched { snapshot, sealed })
    })
    .await?
}

struct Offer {
    signed: Signed,
    is_partial: bool,
}

async fn request(mut replica: Client) -> Result<Response<Offer>, Status> {
    let abilities = wire::Abilities {
        names: Abilities::own().names(),
    };
    let (answer, is_partial) = match replica.get_configuration_for(abilities).await {
        // A Flightdeck of the first release has only the other method.
        Err(status) if status.code() == Code::Unimplemented => {
            (replica.get_configuration(Empty {}).await?, true)
        }
        answer => (answer?, false),
    };
    Ok(answer.map(|signed| Offer { signed, is_partial }))
}

/// A configuration that waits to be written to the disk.
struct ToSave {
    sealed: Vec<u8>,
    /// Whether some workspace is served from an earlier configuration.
    needs_last_good: bool,
}

async fn save(member: &Arc<FleetMember>, to_save: &Arc<ToSave>) -> anyhow::Result<()> {
    let member = member.clone();
    let to_save = to_save.clone();
    Ok(tokio::task::spawn_blocking(move || write(&member.data_dir, &to_save)).await??)
}

/// Writes the configuration, and keeps an earlier one beside it while some workspace needs that.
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

/// Verifies a configuration, and refuses one that is foreign or older than the one in force.
fn accept(member: &FleetMember, signed: Signed) -> anyhow::Result<Snapshot> {
    let mut offered: RawConfiguration = member.link.verify_keys.open(&signed.into())?;
    let withheld = std::mem::take(&mut offered.gaps);
    let current = member.snapshot.load_full();
    let snapshot = Snapshot::build(offered, current.as_deref())?;

    if let Some(current) = current.map(|snapshot| snapshot.position) {
        let offered = snapshot.position;
        ensure!(
            offered.deployment == current.deployment,
            "it belongs to another deployment"
        );
        ensure!(
            (offered.epoch, offered.version) >= (current.epoch, current.version),
            "it is older than the one in force; if the database was restored, \
             run `arrestor restored`"
        );
    }

    let gaps: Vec<_> = withheld.iter().chain(&snapshot.gaps).collect();
    if let Some(first) = gaps.first() {
        member.metrics.configurations_refused.inc();
        tracing::warn!(
            count = gaps.len(),
            "part of the configuration is not in force; see `arrestor fleet`: {first}"
        );
    }
    Ok(snapshot)
}

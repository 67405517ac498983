//! Fetches and saves the configuration, apart from the poll so that it can never delay a kill.

use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Context, ensure};
use arrestor_net::trouble::Trouble;
use arrestor_rules::configuration::Configuration;
use arrestor_wire::{Empty, Signed};
use prost::Message;

use super::{Link, TIMEOUT};
use crate::Shared;
use crate::data_dir::{self, DataDir};
use crate::snapshot::Snapshot;

const CONTEXT: &[u8] = b"configuration";

/// The configuration that the last run saved, if it is still trustworthy.
pub fn restore(data_dir: &DataDir, link: &Link) -> Option<Snapshot> {
    let sealed = match std::fs::read(data_dir.configuration()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return None,
        sealed => sealed,
    };
    let open = || {
        let signed = Signed::decode(data_dir.keys.open(CONTEXT, &sealed?)?.as_slice())?;
        Snapshot::build(link.verify_keys.open(&signed.into())?, None)
    };
    open()
        .inspect_err(|why| {
            tracing::warn!("the saved configuration is unusable, so it must come from Flightdeck: {why:#}")
        })
        .ok()
}

pub async fn run(shared: Arc<Shared>) {
    let mut trouble = Trouble::default();
    loop {
        shared.link.configure_now.notified().await;
        if trouble.note("take on the new configuration", fetch(&shared).await) == Some(true) {
            shared.link.poll_now.notify_one();
        }
    }
}

/// Returns whether there is a new version to confirm.
async fn fetch(shared: &Arc<Shared>) -> anyhow::Result<bool> {
    let signed = shared
        .link
        .ask(TIMEOUT * 5, |mut client| async move { client.get_configuration(Empty {}).await })
        .await?;
    let shared = shared.clone();
    tokio::task::spawn_blocking(move || {
        let sealed = shared.data_dir.keys.seal(CONTEXT, &signed.encode_to_vec());
        let snapshot =
            accept(&shared, signed).inspect_err(|_| _ = shared.metrics.configurations_refused.inc());
        let snapshot = snapshot.context("the last good one stays in force")?;
        let position = snapshot.position;
        let saved = data_dir::replace(&shared.data_dir.configuration(), &sealed);
        let replaced = shared.snapshot.swap(Some(Arc::new(snapshot)));
        saved.context("it is in force, but cannot be saved")?;
        Ok(replaced.is_none_or(|replaced| replaced.position != position))
    })
    .await?
}

fn accept(shared: &Shared, signed: Signed) -> anyhow::Result<Snapshot> {
    let offered: Configuration = shared.link.verify_keys.open(&signed.into())?;
    let held = shared.snapshot.load_full();
    if let Some(held) = held.as_ref().map(|snapshot| snapshot.position) {
        ensure!(offered.deployment == held.deployment, "it belongs to another deployment");
        ensure!(
            (offered.epoch, offered.version) >= (held.epoch, held.version),
            "it is older than the one in force; if the database was restored, run `arrestor restored`"
        );
    }
    Snapshot::build(offered, held.as_deref())
}

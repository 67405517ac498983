//! The issuers of callers' tokens, and their public keys.
//!
//! Each gateway fetches the keys by itself and saves them, so tokens are checked while the issuer or
//! Flightdeck is down.

mod fetch;
mod key_set;
mod source;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use arrestor_net::outbound::Egress;
use arrestor_net::seal::KeyRing;
use arrestor_rules::address::Reach;
use arrestor_rules::configuration;
use arrestor_rules::digest::Digest;
use arrestor_rules::issuer::IssuerSpec;
use arrestor_rules::settings::InstallSettings;
use fetch::{Fetcher, Published};
pub use key_set::{Mismatch, Token};
use parking_lot::Mutex;
use serde_json::json;
pub use source::KeySource;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::data_dir::{self, DataDir};

const CONTEXT: &[u8] = b"issuer keys";

/// One issuer of one workspace.
pub struct Issuer {
    pub spec: IssuerSpec,
    /// Whether a workspace role set it.
    pub is_confined: bool,
    reach: Reach,
    /// Names where its keys come from. Workspaces share keys only if they would fetch the same ones.
    source_id: String,
}

impl Issuer {
    pub fn new(configured: configuration::Issuer, install: &InstallSettings) -> Self {
        let configuration::Issuer { spec, confined } = configured;
        let source = json!([spec.issuer, spec.jwks_url, confined]);
        Self {
            spec,
            is_confined: confined,
            reach: install.reach(confined),
            source_id: Digest::of(source.to_string()).to_string(),
        }
    }
}

/// What the issuers have published, by source.
type Saved = BTreeMap<String, Arc<Published>>;

/// The keys of all issuers.
pub struct IssuerKeys {
    sources: Mutex<HashMap<String, Arc<KeySource>>>,
    fetcher: Arc<Fetcher>,
    /// Signalled when some issuer's keys have changed.
    changed: Arc<Notify>,
    path: PathBuf,
    sealing: KeyRing,
    /// What the file holds.
    saved: Mutex<Saved>,
}

impl IssuerKeys {
    /// Loads the keys that the last run saved.
    pub fn restore(data_dir: &DataDir, egress: &Egress) -> Self {
        let saved = read(data_dir).unwrap_or_else(|why| {
            tracing::warn!(
                "the saved keys of issuers are unusable, so they must be fetched: {why:#}"
            );
            Saved::new()
        });
        Self {
            sources: Mutex::default(),
            fetcher: Arc::new(Fetcher::new(egress)),
            changed: Arc::default(),
            path: data_dir.issuer_keys(),
            sealing: data_dir.keys.clone(),
            saved: Mutex::new(saved),
        }
    }

    pub fn source_of(&self, issuer: &Issuer) -> Arc<KeySource> {
        let mut sources = self.sources.lock();
        let source = sources.entry(issuer.source_id.clone()).or_insert_with(|| {
            let saved = self.saved.lock().get(&issuer.source_id).cloned();
            Arc::new(KeySource::new(
                self.fetcher.clone(),
                self.changed.clone(),
                saved,
            ))
        });
        source.clone()
    }

    /// Waits until there are new keys to save.
    pub async fn has_news(&self) {
        self.changed.notified().await;
    }

    /// Starts the fetches that are due for these issuers, forgets all others, and saves what is new.
    pub async fn follow(&self, issuers: &[Arc<Issuer>]) -> io::Result<()> {
        let mut in_use = HashSet::new();
        let mut published = Saved::new();
        for issuer in issuers {
            let source = self.source_of(issuer);
            source.refresh_if_due(issuer);
            if let Some(keys) = source.keys() {
                published.insert(issuer.source_id.clone(), keys.published.clone());
            }
            in_use.insert(&issuer.source_id);
        }
        self.sources.lock().retain(|id, _| in_use.contains(id));

        if published == *self.saved.lock() {
            return Ok(());
        }
        let sealed = self.sealing.seal(CONTEXT, &serde_json::to_vec(&published)?);
        let path = self.path.clone();
        spawn_blocking(move || data_dir::replace(&path, &sealed)).await??;
        *self.saved.lock() = published;
        Ok(())
    }
}

fn read(data_dir: &DataDir) -> anyhow::Result<Saved> {
    let sealed = match std::fs::read(data_dir.issuer_keys()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Saved::new()),
        sealed => sealed?,
    };
    let json = data_dir.keys.open(CONTEXT, &sealed)?;
    serde_json::from_slice(&json).context("they are of another release")
}

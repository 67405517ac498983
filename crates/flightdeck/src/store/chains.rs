//! Locks audit chains, appends records to them, and seals their heads.

use std::collections::BTreeMap;

use arrestor_net::seal::Unsealable;
use arrestor_rules::Time;
use arrestor_rules::audit::kind::{A2A, MAIN};
use arrestor_rules::audit::{ChainId, ChainKeys, Event, Head, Link, PLATFORM, kind};
use arrestor_rules::digest::Digest;
use serde_json::json;

use super::change::{Change, event};
use super::workspaces::Webhook;
use super::{Store, bind_columns, indexable, outbox};
use crate::error::{Error, Result};

/// The audit chains that one change has locked, with the records that it appends to them.
#[derive(Default)]
pub struct Chains {
    /// The locked chains, by workspace.
    locked: BTreeMap<String, Vec<Chain>>,
    /// The records for A2A chains, each with its workspace. Few changes have any, so those chains
    /// are locked only at the commit.
    a2a_records: Vec<(String, NewRecord)>,
}

struct Chain {
    id: ChainId,
    head: Head,
    needs_sealing: bool,
    appended: Vec<NewRecord>,
}

/// A chain's sealed head as the database holds it, and the position of the chain's last record.
#[derive(sqlx::FromRow)]
pub struct StoredHead {
    workspace_id: String,
    chain: String,
    sealed_head: Option<Vec<u8>>,
    last_record: Option<i64>,
}

/// A row that is to be added to `audit_records`.
#[derive(Default)]
pub struct NewRecord {
    pub position: i64,
    occurred_at: Time,
    pub kind: String,
    pub session_id: Option<String>,
    prev_hash: [u8; 32],
    hmac: [u8; 32],
    hash: [u8; 32],
    pub bytes: Vec<u8>,
}

impl Chains {
    /// Appends `bytes` to the event's chain. `event` only says how to index them.
    pub fn append<D>(&mut self, keys: &ChainKeys, event: &Event<D>, bytes: Vec<u8>) {
        let record = NewRecord {
            occurred_at: event.timestamp,
            kind: indexable(&event.kind).into(),
            session_id: event.session_id.as_deref().map(|id| indexable(id).into()),
            bytes,
            ..NewRecord::default()
        };
        match kind::chain(&event.kind) {
            MAIN => self.link(keys, &event.workspace_id, MAIN, record),
            _ => self
                .a2a_records
                .push((event.workspace_id.to_string(), record)),
        }
    }

    /// Links a record to the head of a locked chain, and makes it the new head.
    fn link(&mut self, keys: &ChainKeys, workspace_id: &str, name: &str, record: NewRecord) {
        let chain = self
            .locked
            .get_mut(workspace_id)
            .and_then(|chains| chains.iter_mut().find(|chain| chain.id.chain == name))
            .expect("a change locks the chains that it writes");
        let Link {
            position,
            prev_hash,
            hmac,
            hash,
        } = keys.append(&chain.id, &mut chain.head, &record.bytes);
        chain.needs_sealing = true;
        chain.appended.push(NewRecord {
            position,
            prev_hash: prev_hash.0,
            hmac: hmac.0,
            hash: hash.0,
            ..record
        });
    }
}

impl Store {
    /// Returns every workspace that has a chain, and the platform.
    pub(super) async fn chained_workspaces(&self) -> Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT workspace_id FROM audit_chains UNION SELECT $1");
        Ok(query
            .bind(PLATFORM)
            .fetch_all(&self.database.urgent)
            .await?)
    }

    fn seal_head(&self, id: &ChainId, head: Head) -> Vec<u8> {
        let plain = [&head.position.to_be_bytes()[..], &head.hash.0].concat();
        self.vault.seal(format!("chain {id}").as_bytes(), &plain)
    }

    /// Unseals a chain's head. The head is `None` if it is missing, was not written by Flightdeck,
    /// or was put back behind its records.
    pub(super) fn open_head(&self, stored: StoredHead) -> Result<(ChainId, Option<Head>)> {
        let id = ChainId {
            workspace_id: stored.workspace_id,
            chain: stored.chain,
        };
        let opened = stored
            .sealed_head
            .map(|sealed| self.vault.open(format!("chain {id}").as_bytes(), &sealed));
        let plain = match opened {
            Some(Ok(plain)) => plain,
            Some(Err(Unsealable::UnknownKey)) => {
                return Err(wrong_master_key(&format!("audit chain {id}")));
            }
            Some(Err(Unsealable::Damaged)) | None => Vec::new(),
        };
        let head = decode_head(&plain).filter(|head| Some(head.position) >= stored.last_record);
        Ok((id, head))
    }
}

/// Reads an unsealed head, which is its position followed by its hash.
fn decode_head(plain: &[u8]) -> Option<Head> {
    let (position, hash) = plain.split_first_chunk()?;
    Some(Head {
        position: i64::from_be_bytes(*position),
        hash: Digest(hash.try_into().ok()?),
    })
}

pub fn wrong_master_key(what: &str) -> Error {
    Error::Internal(format!(
        "{what} is sealed under a master key that this replica lacks; add it to ARRESTOR_MASTER_KEY"
    ))
}

impl Change<'_> {
    /// Locks the main chains of these workspaces. Call it only once, because taking all the locks
    /// in one sorted statement is what rules out deadlocks.
    pub async fn lock_chains(&mut self, workspace_ids: &[impl AsRef<str>]) -> Result<()> {
        self.lock(workspace_ids, MAIN).await
    }

    async fn lock(&mut self, workspace_ids: &[impl AsRef<str>], name: &str) -> Result<()> {
        let locked: Vec<StoredHead> = sqlx::query_as(
            "INSERT INTO audit_chains (workspace_id, chain)
               SELECT DISTINCT id COLLATE \"C\", $2 FROM unnest($1::text[]) AS id ORDER BY 1
               ON CONFLICT (workspace_id, chain) DO UPDATE \
                 SET sealed_head = audit_chains.sealed_head
               RETURNING workspace_id, chain, sealed_head, \
                   (SELECT max(position) FROM audit_records r
                   WHERE (r.workspace_id, r.chain) \
                       = (audit_chains.workspace_id, audit_chains.chain)) AS last_record",
        )
        .bind(workspace_ids.iter().map(AsRef::as_ref).collect::<Vec<_>>())
        .bind(name)
        .fetch_all(&mut *self.sql)
        .await?;

        for stored in locked {
            let (id, trusted_head) = self.store.open_head(stored)?;
            let workspace_id = id.workspace_id.clone();
            let head = match trusted_head {
                Some(head) => head,
                None => self.head_after_break(&id).await?,
            };
            let chain = Chain {
                id,
                head,
                needs_sealing: trusted_head.is_none(),
                appended: Vec::new(),
            };
            self.chains
                .locked
                .entry(workspace_id.clone())
                .or_default()
                .push(chain);

            if trusted_head.is_none() && head.position > 0 {
                tracing::error!(
                    workspace_id,
                    "the head of an audit chain was altered in the database"
                );
                let data = json!({ "reason": "head_altered" });
                self.record(&event(kind::AUDIT_GAP, &workspace_id, data));
            }
        }
        Ok(())
    }

    /// Returns the head from which a chain goes on when its own cannot be trusted. The zero hash
    /// shows a verifier the break.
    async fn head_after_break(&mut self, id: &ChainId) -> Result<Head> {
        let position = sqlx::query_scalar(
            "SELECT coalesce(max(position), 0) FROM audit_records \
             WHERE workspace_id = $1 AND chain = $2",
        )
        .bind(&id.workspace_id)
        .bind(&id.chain)
        .fetch_one(&mut *self.sql)
        .await?;
        Ok(Head {
            position,
            hash: Digest::default(),
        })
    }

    /// Has the heads of all chains of the locked workspaces sealed again at the commit.
    pub async fn reseal_heads(&mut self) -> Result<()> {
        let query = sqlx::query_scalar(
            "SELECT workspace_id FROM audit_chains WHERE chain = $1 AND workspace_id = ANY ($2)",
        );
        let with_a2a_chain: Vec<String> = query
            .bind(A2A)
            .bind(Vec::from_iter(self.chains.locked.keys()))
            .fetch_all(&mut *self.sql)
            .await?;
        self.lock(&with_a2a_chain, A2A).await?;
        for chain in self.chains.locked.values_mut().flatten() {
            chain.needs_sealing = true;
        }
        Ok(())
    }

    /// Queues deliveries of the new records, and returns whether any webhook is to get one.
    pub(super) async fn queue_webhooks(&mut self) -> Result<bool> {
        let mut grown_workspaces = Vec::new();
        for (workspace_id, chains) in &self.chains.locked {
            if chains.iter().any(|chain| !chain.appended.is_empty()) {
                grown_workspaces.push(workspace_id);
            }
        }
        let webhooks: Vec<Webhook> = sqlx::query_as(
            "SELECT id, workspace_id, format, events, host, sealed_credentials FROM webhooks \
             WHERE workspace_id = ANY ($1)",
        )
        .bind(grown_workspaces)
        .fetch_all(&mut *self.sql)
        .await?;

        let mut has_queued = false;
        for webhook in &webhooks {
            for Chain { id, appended, .. } in &self.chains.locked[&webhook.workspace_id] {
                has_queued |= outbox::queue(&mut self.sql, webhook, id, appended).await?;
            }
        }
        Ok(has_queued)
    }

    /// Writes the appended records and the sealed heads.
    pub(super) async fn write_chains(&mut self) -> Result<()> {
        let a2a_records = std::mem::take(&mut self.chains.a2a_records);
        if !a2a_records.is_empty() {
            // Their workspaces' main chains are locked, so nobody else can be waiting for these.
            let workspace_ids: Vec<&String> = a2a_records
                .iter()
                .map(|(workspace_id, _)| workspace_id)
                .collect();
            self.lock(&workspace_ids, A2A).await?;
        }
        for (workspace_id, record) in a2a_records {
            self.chains
                .link(&self.store.chain_keys, &workspace_id, A2A, record);
        }

        for chain in self.chains.locked.values().flatten() {
            if !chain.needs_sealing {
                continue;
            }
            let query = sqlx::query(
                "WITH head AS (UPDATE audit_chains SET sealed_head = $3 \
                     WHERE workspace_id = $1 AND chain = $2)
                 INSERT INTO audit_records
                     (workspace_id, chain, position, occurred_at, type, session_id, prev_hash, \
                     hmac, hash, event)
                 SELECT $1, $2, unnest($4::bigint[]), unnest($5::timestamptz[]), unnest($6::text[]),
                     unnest($7::text[]), unnest($8::bytea[]), unnest($9::bytea[]), \
                     unnest($10::bytea[]),
                     unnest($11::bytea[])",
            );
            let query = query
                .bind(&chain.id.workspace_id)
                .bind(&chain.id.chain)
                .bind(self.store.seal_head(&chain.id, chain.head));
            bind_columns!(
                query,
                chain.appended,
                position,
                occurred_at,
                kind,
                session_id,
                prev_hash,
                hmac,
                hash,
                bytes
            )
            .execute(&mut *self.sql)
            .await?;
        }
        Ok(())
    }
}

//! Appends to audit chains.

use std::collections::BTreeMap;

use arrestor_net::seal::Unsealable;
use arrestor_rules::Time;
use arrestor_rules::audit::{ChainId, ChainKeys, Event, Head, PLATFORM, kind};
use arrestor_rules::digest::Digest;
use serde_json::json;

use super::change::{Change, event};
use super::workspaces::Webhook;
use super::{Store, bind_columns, indexable, outbox};
use crate::error::{Error, Result};

/// The chains that a change has locked, by workspace.
#[derive(Default)]
pub struct Chains(BTreeMap<String, Chain>);

struct Chain {
    id: ChainId,
    head: Head,
    needs_sealing: bool,
    appended: Vec<Row>,
}

#[derive(sqlx::FromRow)]
pub struct StoredHead {
    workspace_id: String,
    chain: String,
    sealed_head: Option<Vec<u8>>,
    last_record: Option<i64>,
}

pub struct Row {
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
    /// `bytes` are what is chained; `event` only says how to index them.
    pub fn append<D>(&mut self, keys: &ChainKeys, event: &Event<D>, bytes: Vec<u8>) {
        let chain = self.0.get_mut(&*event.workspace_id).expect("a change locks the chains that it writes");
        let link = keys.append(&chain.id, &mut chain.head, &bytes);
        chain.needs_sealing = true;
        chain.appended.push(Row {
            position: link.position,
            occurred_at: event.timestamp,
            kind: indexable(&event.kind).into(),
            session_id: event.session_id.as_deref().map(|id| indexable(id).into()),
            prev_hash: link.prev_hash.0,
            hmac: link.hmac.0,
            hash: link.hash.0,
            bytes,
        });
    }
}

impl Store {
    /// Every workspace that has a chain, and the platform.
    pub(super) async fn chained_workspaces(&self) -> Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT workspace_id FROM audit_chains UNION SELECT $1");
        Ok(query.bind(PLATFORM).fetch_all(&self.pool).await?)
    }

    fn seal_head(&self, id: &ChainId, head: Head) -> Vec<u8> {
        let plain = [&head.position.to_be_bytes()[..], &head.hash.0].concat();
        self.vault.seal(format!("chain {id}").as_bytes(), &plain)
    }

    /// No head if it is missing, was not written by Flightdeck, or was put back behind its records.
    pub(super) fn open_head(&self, stored: StoredHead) -> Result<(ChainId, Option<Head>)> {
        let id = ChainId { workspace_id: stored.workspace_id, chain: stored.chain };
        let plain = match stored
            .sealed_head
            .map(|sealed| self.vault.open(format!("chain {id}").as_bytes(), &sealed))
        {
            Some(Ok(plain)) => plain,
            Some(Err(Unsealable::UnknownKey)) => return Err(wrong_master_key(&format!("audit chain {id}"))),
            Some(Err(Unsealable::Damaged)) | None => Vec::new(),
        };
        let head = plain.split_first_chunk().and_then(|(position, hash)| {
            Some(Head { position: i64::from_be_bytes(*position), hash: Digest(hash.try_into().ok()?) })
        });
        Ok((id, head.filter(|head| Some(head.position) >= stored.last_record)))
    }
}

pub fn wrong_master_key(what: &str) -> Error {
    Error::Internal(format!(
        "{what} is sealed under a master key that this replica lacks; add it to ARRESTOR_MASTER_KEY"
    ))
}

impl Change<'_> {
    /// Call it once: taking all the locks in one sorted statement is what rules out deadlocks.
    pub async fn lock_chains(&mut self, workspace_ids: &[impl AsRef<str>]) -> Result<()> {
        let locked: Vec<StoredHead> = sqlx::query_as(
            r#"INSERT INTO audit_chains (workspace_id, chain)
               SELECT DISTINCT id COLLATE "C", 'main' FROM unnest($1::text[]) AS id ORDER BY 1
               ON CONFLICT (workspace_id, chain) DO UPDATE SET sealed_head = audit_chains.sealed_head
               RETURNING *, (SELECT max(position) FROM audit_records r
                   WHERE (r.workspace_id, r.chain) = (audit_chains.workspace_id, audit_chains.chain)) AS last_record"#,
        )
        .bind(workspace_ids.iter().map(AsRef::as_ref).collect::<Vec<_>>())
        .fetch_all(&mut *self.sql)
        .await?;
        for stored in locked {
            let (id, trusted) = self.store.open_head(stored)?;
            let workspace_id = id.workspace_id.clone();
            let head = match trusted {
                Some(head) => head,
                None => self.restart(&id).await?,
            };
            let chain = Chain { id, head, needs_sealing: trusted.is_none(), appended: Vec::new() };
            self.chains.0.insert(workspace_id.clone(), chain);
            if trusted.is_none() && head.position > 0 {
                tracing::error!(workspace_id, "the head of an audit chain was altered in the database");
                self.record(&event(kind::AUDIT_GAP, &workspace_id, json!({ "reason": "head_altered" })));
            }
        }
        Ok(())
    }

    /// Where a chain without a trusted head goes on. The zero hash shows a verifier the break.
    async fn restart(&mut self, id: &ChainId) -> Result<Head> {
        let position = sqlx::query_scalar(
            "SELECT coalesce(max(position), 0) FROM audit_records WHERE workspace_id = $1 AND chain = $2",
        )
        .bind(&id.workspace_id)
        .bind(&id.chain)
        .fetch_one(&mut *self.sql)
        .await?;
        Ok(Head { position, hash: Digest::default() })
    }

    pub fn reseal_heads(&mut self) {
        self.chains.0.values_mut().for_each(|chain| chain.needs_sealing = true);
    }

    /// Returns whether any webhook is to get one of the new records.
    pub(super) async fn queue_webhooks(&mut self) -> Result<bool> {
        let grown = self.chains.0.iter().filter(|(_, chain)| !chain.appended.is_empty());
        let webhooks: Vec<Webhook> = sqlx::query_as("SELECT * FROM webhooks WHERE workspace_id = ANY ($1)")
            .bind(Vec::from_iter(grown.map(|(workspace_id, _)| workspace_id)))
            .fetch_all(&mut *self.sql)
            .await?;
        let mut has_queued = false;
        for webhook in &webhooks {
            let Chain { id, appended, .. } = &self.chains.0[&webhook.workspace_id];
            has_queued |= outbox::queue(&mut self.sql, webhook, id, appended).await?;
        }
        Ok(has_queued)
    }

    pub(super) async fn write_chains(&mut self) -> Result<()> {
        for Chain { id, head, appended, .. } in self.chains.0.values().filter(|chain| chain.needs_sealing) {
            let query = sqlx::query(
                "WITH head AS (UPDATE audit_chains SET sealed_head = $3 WHERE workspace_id = $1 AND chain = $2)
                 INSERT INTO audit_records
                     (workspace_id, chain, position, occurred_at, type, session_id, prev_hash, hmac, hash, event)
                 SELECT $1, $2, unnest($4::bigint[]), unnest($5::timestamptz[]), unnest($6::text[]),
                     unnest($7::text[]), unnest($8::bytea[]), unnest($9::bytea[]), unnest($10::bytea[]),
                     unnest($11::bytea[])",
            );
            let query = query.bind(&id.workspace_id).bind(&id.chain).bind(self.store.seal_head(id, *head));
            bind_columns!(
                query,
                appended,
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

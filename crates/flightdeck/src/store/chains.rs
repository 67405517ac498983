//! Appends to audit chains.

use std::collections::BTreeMap;

use arrestor_net::seal::Unsealable;
use arrestor_rules::Time;
use arrestor_rules::audit::{ChainId, ChainKeys, Event, Head, kind};
use arrestor_rules::digest::Digest;
use serde_json::json;

use super::change::{Change, event};
use super::{Store, bind_columns, indexable};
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

struct Row {
    position: i64,
    occurred_at: Time,
    kind: String,
    session_id: Option<String>,
    prev_hash: [u8; 32],
    hmac: [u8; 32],
    hash: [u8; 32],
    bytes: Vec<u8>,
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
    fn seal_head(&self, id: &ChainId, head: Head) -> Vec<u8> {
        let plain = [&head.position.to_be_bytes()[..], &head.hash.0].concat();
        self.vault.seal(format!("chain {id}").as_bytes(), &plain)
    }

    /// The head, unless it is missing or was not written by Flightdeck.
    pub(super) fn open_head(&self, id: &ChainId, sealed: Option<&[u8]>) -> Result<Option<Head>> {
        let plain = match sealed.map(|sealed| self.vault.open(format!("chain {id}").as_bytes(), sealed)) {
            Some(Ok(plain)) => plain,
            Some(Err(Unsealable::UnknownKey)) => return Err(wrong_master_key()),
            Some(Err(Unsealable::Damaged)) | None => return Ok(None),
        };
        Ok(plain.split_first_chunk().and_then(|(position, hash)| {
            Some(Head { position: i64::from_be_bytes(*position), hash: Digest(hash.try_into().ok()?) })
        }))
    }
}

pub fn wrong_master_key() -> Error {
    Error::Internal(
        "the database was written under a master key that this replica lacks; add it to ARRESTOR_MASTER_KEY"
            .into(),
    )
}

impl Change<'_> {
    /// Call it once: taking all the locks in one sorted statement is what rules out deadlocks.
    pub async fn lock_chains(&mut self, workspace_ids: &[impl AsRef<str>]) -> Result<()> {
        let locked: Vec<(String, Option<Vec<u8>>)> = sqlx::query_as(
            r#"INSERT INTO audit_chains (workspace_id, chain)
               SELECT DISTINCT id COLLATE "C", 'main' FROM unnest($1::text[]) AS id ORDER BY 1
               ON CONFLICT (workspace_id, chain) DO UPDATE SET sealed_head = audit_chains.sealed_head
               RETURNING workspace_id, sealed_head"#,
        )
        .bind(workspace_ids.iter().map(AsRef::as_ref).collect::<Vec<_>>())
        .fetch_all(&mut *self.sql)
        .await?;
        for (workspace_id, sealed) in locked {
            let id = ChainId::main(&workspace_id);
            let trusted = self.store.open_head(&id, sealed.as_deref())?;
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

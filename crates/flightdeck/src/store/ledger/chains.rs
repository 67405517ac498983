//! Locks audit chains, appends records to them, and seals their heads.

use std::collections::BTreeMap;

use arrestor_net::seal::Unsealable;
use arrestor_rules::Time;
use arrestor_rules::audit::kind::{A2A, MAIN};
use arrestor_rules::audit::{ChainId, ChainKeys, Event, Head, Link, PLATFORM, kind};
use arrestor_rules::digest::Digest;
use serde_json::json;
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use super::block::NewBlock;
use super::outbox;
use crate::error::{Error, Result};
use crate::store::change::{Change, event};
use crate::store::workspaces::Webhook;
use crate::store::{Store, bind_columns, indexable};

/// The audit chains that one change has locked, with the records that it appends to them.
#[derive(Default)]
pub struct Chains {
    /// The locked chains, by workspace.
    locked: BTreeMap<String, Vec<Chain>>,
    /// The records for chains that are not locked yet. Few changes have any, so those chains are
    /// locked only at the commit.
    waiting_records: Vec<(ChainId, NewRecord)>,
    shipped: Option<ShippedBlocks>,
}

/// The blocks of one shipment.
pub struct ShippedBlocks {
    pub boot: Uuid,
    /// Where they begin among the bytes of the gateway's run.
    pub spool_offset: i64,
    pub blocks: Vec<NewBlock>,
}

struct Chain {
    id: ChainId,
    head: Head,
    needs_sealing: bool,
    appended: Vec<NewRecord>,
    /// How many of those are to be rows. The others follow them, in blocks.
    row_count: usize,
}

/// The columns of a [`StoredHead`], for a query of `audit_chains`.
macro_rules! head_columns {
    () => {
        "workspace_id, chain, sealed_head, greatest(
             (SELECT max(position) FROM audit_records own
              WHERE (own.workspace_id, own.chain) = (audit_chains.workspace_id, audit_chains.chain)),
             (SELECT max(last_position) FROM ledger_blocks own
              WHERE (own.workspace_id, own.chain) = (audit_chains.workspace_id, audit_chains.chain))
         ) AS last_record"
    };
}

/// A chain's sealed head as the database holds it, and the position of the chain's last record.
#[derive(sqlx::FromRow)]
struct StoredHead {
    workspace_id: String,
    chain: String,
    sealed_head: Option<Vec<u8>>,
    last_record: Option<i64>,
}

/// A record that is to be added to a chain.
#[derive(Default)]
pub struct NewRecord {
    pub position: i64,
    pub occurred_at: Time,
    pub kind: String,
    pub session_id: Option<String>,
    prev_hash: [u8; 32],
    hmac: [u8; 32],
    hash: [u8; 32],
    pub bytes: Vec<u8>,
}

impl NewRecord {
    /// A record of `bytes` that has no place in a chain yet. `event` only says how to index them.
    pub fn of<D>(event: &Event<D>, bytes: Vec<u8>) -> Self {
        Self {
            occurred_at: event.timestamp,
            kind: indexable(&event.kind).into(),
            session_id: event.session_id.as_deref().map(|id| indexable(id).into()),
            bytes,
            ..Self::default()
        }
    }

    pub fn linked(self, link: Link) -> Self {
        Self {
            position: link.position,
            prev_hash: link.prev_hash.0,
            hmac: link.hmac.0,
            hash: link.hash.0,
            ..self
        }
    }
}

impl Chain {
    /// Links a record to the head, and makes it the new head.
    fn link(&mut self, keys: &ChainKeys, record: NewRecord) {
        let link = keys.append(&self.id, &mut self.head, &record.bytes);
        self.needs_sealing = true;
        self.appended.push(record.linked(link));
    }
}

impl Chains {
    /// Appends `bytes` to the event's chain, as a row. `event` only says how to index them.
    pub fn append<D>(&mut self, keys: &ChainKeys, event: &Event<D>, bytes: Vec<u8>) {
        let id = ChainId {
            workspace_id: event.workspace_id.to_string(),
            chain: kind::chain(&event.kind).into(),
        };
        self.append_row(keys, id, NewRecord::of(event, bytes));
    }

    fn append_row(&mut self, keys: &ChainKeys, id: ChainId, record: NewRecord) {
        match self.find(&id) {
            Some(chain) => {
                chain.link(keys, record);
                chain.row_count += 1;
            }
            None => self.waiting_records.push((id, record)),
        }
    }

    /// Appends a shipment's blocks at the commit, after all rows.
    pub fn append_blocks(&mut self, shipped: ShippedBlocks) {
        self.shipped = Some(shipped);
    }

    /// Returns a chain, if it is locked.
    fn find(&mut self, id: &ChainId) -> Option<&mut Chain> {
        let chains = self.locked.get_mut(&id.workspace_id)?;
        chains.iter_mut().find(|chain| chain.id == *id)
    }
}

impl Store {
    /// Returns every workspace that has a chain, and the platform.
    pub async fn chained_workspaces(&self) -> Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT workspace_id FROM audit_chains UNION SELECT $1");
        Ok(query
            .bind(PLATFORM)
            .fetch_all(&self.database.urgent)
            .await?)
    }

    /// Reads the heads of one workspace's chains, or of all. It fails if one was altered.
    pub async fn heads(
        &self,
        sql: impl PgExecutor<'_>,
        workspace_id: Option<&str>,
    ) -> Result<Vec<(ChainId, Head)>> {
        let query = sqlx::query_as(concat!(
            "SELECT ",
            head_columns!(),
            " FROM audit_chains WHERE $1::text IS NULL OR workspace_id = $1 ORDER BY 1, 2"
        ));
        let mut heads = Vec::new();
        for stored in query.bind(workspace_id).fetch_all(sql).await? {
            let (id, head) = self.open_head(stored)?;
            let altered =
                || Error::Conflict(format!("the head of {id} was altered in the database"));
            let head = head.ok_or_else(altered)?;
            heads.push((id, head));
        }
        Ok(heads)
    }

    fn seal_head(&self, id: &ChainId, head: Head) -> Vec<u8> {
        let context = format!("chain {id}");
        self.vault.seal(context.as_bytes(), &encode_head(head))
    }

    /// Unseals a chain's head. The head is `None` if it is missing, was not written by Flightdeck,
    /// or was put back behind its records.
    fn open_head(&self, stored: StoredHead) -> Result<(ChainId, Option<Head>)> {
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

/// A head as it is sealed: its position followed by its hash.
pub fn encode_head(head: Head) -> Vec<u8> {
    [&head.position.to_be_bytes()[..], &head.hash.0].concat()
}

pub fn decode_head(plain: &[u8]) -> Option<Head> {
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
        let locked: Vec<StoredHead> = sqlx::query_as(concat!(
            "INSERT INTO audit_chains (workspace_id, chain)
             SELECT DISTINCT id COLLATE \"C\", $2 FROM unnest($1::text[]) AS id ORDER BY 1
             ON CONFLICT (workspace_id, chain) DO UPDATE SET sealed_head = audit_chains.sealed_head
             RETURNING ",
            head_columns!()
        ))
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
                row_count: 0,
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
        let stored: StoredHead = sqlx::query_as(concat!(
            "SELECT ",
            head_columns!(),
            " FROM audit_chains WHERE workspace_id = $1 AND chain = $2"
        ))
        .bind(&id.workspace_id)
        .bind(&id.chain)
        .fetch_one(&mut *self.sql)
        .await?;
        let position = stored.last_record.unwrap_or(0);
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
    pub async fn queue_webhooks(&mut self) -> Result<bool> {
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
    pub async fn write_chains(&mut self) -> Result<()> {
        self.lock_waiting_chains().await?;
        for (id, record) in std::mem::take(&mut self.chains.waiting_records) {
            self.chains.append_row(&self.store.chain_keys, id, record);
        }
        if let Some(shipped) = self.chains.shipped.take() {
            self.write_blocks(shipped).await?;
        }

        for chain in self.chains.locked.values().flatten() {
            if !chain.needs_sealing {
                continue;
            }
            let rows = &chain.appended[..chain.row_count];
            insert_rows(&mut self.sql, &chain.id, rows, None).await?;
            sqlx::query(
                "UPDATE audit_chains SET sealed_head = $3 WHERE workspace_id = $1 AND chain = $2",
            )
            .bind(&chain.id.workspace_id)
            .bind(&chain.id.chain)
            .bind(self.store.seal_head(&chain.id, chain.head))
            .execute(&mut *self.sql)
            .await?;
        }
        Ok(())
    }

    /// Locks the chains that have records or blocks waiting for them.
    async fn lock_waiting_chains(&mut self) -> Result<()> {
        let chains = &self.chains;
        let blocks = chains.shipped.iter().flat_map(|shipped| &shipped.blocks);
        let of_records = chains.waiting_records.iter().map(|(id, _)| id);
        let mut unlocked_workspaces = Vec::new();
        let mut with_a2a_chain = Vec::new();
        for id in of_records.chain(blocks.map(|block| &block.id)) {
            if !chains.locked.contains_key(&id.workspace_id) {
                unlocked_workspaces.push(id.workspace_id.clone());
            }
            if id.chain == A2A {
                with_a2a_chain.push(id.workspace_id.clone());
            }
        }

        if !unlocked_workspaces.is_empty() {
            // This change already holds rows that the chain's holder may want. So it gives up before
            // Postgres would see a deadlock, and might end the other one.
            sqlx::query("SET LOCAL lock_timeout = '500ms'")
                .execute(&mut *self.sql)
                .await?;
            self.lock(&unlocked_workspaces, MAIN).await?;
        }
        if !with_a2a_chain.is_empty() {
            // Their workspaces' main chains are locked, so nobody else can be waiting for these.
            self.lock(&with_a2a_chain, A2A).await?;
        }
        Ok(())
    }

    /// Links the blocks to their chains, writes them, and queues them for the projections.
    async fn write_blocks(&mut self, shipped: ShippedBlocks) -> Result<()> {
        let mut linked = Vec::new();
        for block in shipped.blocks {
            let chain = self.chains.find(&block.id).expect("it has been locked");
            let before = chain.head;
            let start = chain.appended.len();
            for record in block.records {
                chain.link(&self.store.chain_keys, record);
            }
            let records = &chain.appended[start..];
            linked.push(LinkedBlock {
                workspace_id: block.id.workspace_id,
                chain: block.id.chain,
                first_position: before.position + 1,
                last_position: chain.head.position,
                first_at: block.first_at,
                last_at: block.last_at,
                prev_hash: before.hash.0,
                hmacs: records.iter().flat_map(|record| record.hmac).collect(),
                events: block.events,
            });
        }

        let insert = sqlx::query(
            "WITH stored AS (
                 INSERT INTO ledger_blocks (sequence, boot, workspace_id, chain, first_position,
                     last_position, first_at, last_at, prev_hash, hmacs, events)
                 SELECT nextval('audit_records_sequence_seq'), $1, *
                 FROM unnest($3::text[], $4::text[], $5::bigint[], $6::bigint[], $7::timestamptz[],
                     $8::timestamptz[], $9::bytea[], $10::bytea[], $11::bytea[])
                 RETURNING sequence, workspace_id, last_position - first_position + 1 AS records
             )
             INSERT INTO unprojected_blocks (sequence, workspace_id, records, boot, spool_offset)
             SELECT sequence, workspace_id, records, $1, $2 FROM stored",
        );
        bind_columns!(
            insert.bind(shipped.boot).bind(shipped.spool_offset),
            linked,
            workspace_id,
            chain,
            first_position,
            last_position,
            first_at,
            last_at,
            prev_hash,
            hmacs,
            events
        )
        .execute(&mut *self.sql)
        .await?;
        Ok(())
    }
}

/// A row that is to be added to `ledger_blocks`.
struct LinkedBlock {
    workspace_id: String,
    chain: String,
    first_position: i64,
    last_position: i64,
    first_at: Time,
    last_at: Time,
    prev_hash: [u8; 32],
    hmacs: Vec<u8>,
    events: Vec<u8>,
}

/// Writes records as rows. Without a `sequence`, each gets the next number.
pub async fn insert_rows(
    sql: &mut PgConnection,
    id: &ChainId,
    records: &[NewRecord],
    sequence: Option<i64>,
) -> Result<()> {
    if records.is_empty() {
        return Ok(());
    }
    let insert = sqlx::query(
        "INSERT INTO audit_records (sequence, workspace_id, chain, position, occurred_at, type,
             session_id, prev_hash, hmac, hash, event) OVERRIDING SYSTEM VALUE
         SELECT coalesce($1, nextval('audit_records_sequence_seq')), $2, $3, *
         FROM unnest($4::bigint[], $5::timestamptz[], $6::text[], $7::text[], $8::bytea[],
             $9::bytea[], $10::bytea[], $11::bytea[])",
    );
    let insert = insert.bind(sequence).bind(&id.workspace_id).bind(&id.chain);
    bind_columns!(
        insert,
        records,
        position,
        occurred_at,
        kind,
        session_id,
        prev_hash,
        hmac,
        hash,
        bytes
    )
    .execute(sql)
    .await?;
    Ok(())
}

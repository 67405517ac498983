-- The ledger is `audit_records` and `ledger_blocks` together. Each position of a chain is in one of them.
-- What gateways ship goes into blocks, and what Flightdeck itself records into rows.

-- A run of records of one chain.
CREATE TABLE ledger_blocks (
    -- It is drawn from the same numbers as that of `audit_records`, and orders listings in the same way.
    sequence       bigint PRIMARY KEY,
    first_position bigint NOT NULL,
    last_position  bigint NOT NULL,
    -- The earliest and the latest time among its events.
    first_at       timestamptz NOT NULL,
    last_at        timestamptz NOT NULL,
    -- The gateway run that shipped it.
    boot           uuid NOT NULL,
    workspace_id   text COLLATE "C" NOT NULL,
    chain          text COLLATE "C" NOT NULL,
    -- The hash before its first record. All other hashes follow from this, the HMACs and the events.
    prev_hash      bytea NOT NULL,
    -- 32 bytes for each record.
    hmacs          bytea NOT NULL,
    -- One to a line, compressed with Zstandard.
    events         bytea NOT NULL,
    UNIQUE (workspace_id, chain, last_position)
) WITH (autovacuum_vacuum_scale_factor = 0.02, toast.autovacuum_vacuum_scale_factor = 0.02);
-- Neither can be compressed any further.
ALTER TABLE ledger_blocks ALTER hmacs SET STORAGE EXTERNAL, ALTER events SET STORAGE EXTERNAL;
CREATE INDEX blocks_by_time ON ledger_blocks (workspace_id, chain, last_at);

-- The blocks from which calls, sessions and totals are yet to be derived.
CREATE TABLE unprojected_blocks (
    sequence     bigint NOT NULL,
    -- Where its shipment began among the bytes of the gateway's run.
    spool_offset bigint NOT NULL,
    queued_at    timestamptz NOT NULL DEFAULT now(),
    boot         uuid NOT NULL,
    records      integer NOT NULL,
    workspace_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (workspace_id, sequence)
);
CREATE INDEX unprojected_by_run ON unprojected_blocks (boot, workspace_id, spool_offset);

-- The gateway runs that have shipped their last, until their unfinished calls are closed.
CREATE TABLE ended_runs (
    boot          uuid PRIMARY KEY,
    is_standalone boolean NOT NULL
);

-- Says which blocks are worth opening in a search for events.
CREATE TABLE block_index (
    sequence bigint PRIMARY KEY,
    first_at timestamptz NOT NULL,
    last_at  timestamptz NOT NULL,
    -- Checksums of the block's workspace, and of the types and sessions of its events.
    terms    integer[] NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX blocks_by_term ON block_index USING gin (terms) WITH (gin_pending_list_limit = 512);

-- Between which blocks each hour's events lie.
CREATE TABLE ledger_hours (
    hour           timestamptz NOT NULL,
    workspace_id   text COLLATE "C" NOT NULL,
    first_sequence bigint NOT NULL,
    last_sequence  bigint NOT NULL,
    PRIMARY KEY (hour, workspace_id)
) WITH (fillfactor = 70);

-- One batch may update every row of a page. With room for that, the table does not grow as it is updated.
ALTER TABLE usage SET (fillfactor = 50);

-- Model calls, summed as in `usage` but over all sessions.
CREATE TABLE usage_days (LIKE usage) WITH (fillfactor = 70);
ALTER TABLE usage_days DROP session_id, ADD PRIMARY KEY (workspace_id, day, key_name, provider_id, model);

-- One row. It says how far the data has come from the format of the first release.
CREATE TABLE storage_state (
    only_row                 boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- While this is set, a replica of the first release may be running, so no blocks are written.
    first_release_seen_at    timestamptz,
    -- `usage_days` lacks this day and the later ones. Null once it is complete.
    usage_unsummed_from      date,
    -- `session_index` lacks the sessions whose ids sort after this. Null once it is complete.
    sessions_unindexed_after text COLLATE "C"
);
INSERT INTO storage_state
SELECT true, CASE WHEN is_in_use THEN now() END, CASE WHEN is_in_use THEN '-infinity'::date END,
    CASE WHEN is_in_use THEN '' END
FROM (SELECT EXISTS (SELECT FROM audit_chains) AS is_in_use) so_far;

CREATE FUNCTION note_first_release() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE storage_state SET first_release_seen_at = now(), usage_unsummed_from = '-infinity';
    RETURN NULL;
END $$;

-- A replica of the first release does not announce itself, but it looks for due checkpoints every two
-- seconds. Later releases set `arrestor.reads_blocks` in each transaction in which they do that.
CREATE TRIGGER first_release_is_running BEFORE UPDATE OF checkpoint_due_at ON webhooks FOR EACH STATEMENT
    WHEN (current_setting('arrestor.reads_blocks', true) IS DISTINCT FROM 'on')
    EXECUTE FUNCTION note_first_release();

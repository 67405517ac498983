-- Ids compare byte by byte (COLLATE "C"): it is faster, and the same on every server.

-- One row. Whoever changes the configuration or the revocation list locks it until its commit, so
-- that versions commit in order.
CREATE TABLE deployment (
    only_row              boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    id                    uuid NOT NULL DEFAULT gen_random_uuid(),
    epoch                 bigint NOT NULL DEFAULT 1,
    list_version          bigint NOT NULL DEFAULT 0,
    configuration_version bigint NOT NULL DEFAULT 0,
    settings              jsonb NOT NULL DEFAULT '{}'
);
INSERT INTO deployment DEFAULT VALUES;

CREATE TABLE workspaces (
    id         text COLLATE "C" PRIMARY KEY,
    settings   jsonb NOT NULL DEFAULT '{}',
    disabled   boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now()
);

-- A revoked key outlives its workspace, so that its secret can never come back.
CREATE TABLE api_keys (
    digest       bytea PRIMARY KEY,
    workspace_id text COLLATE "C" NOT NULL,
    name         text COLLATE "C" NOT NULL,
    created_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires_at   timestamptz,
    revoked_at   timestamptz
);
CREATE UNIQUE INDEX api_keys_by_name ON api_keys (workspace_id, name) WHERE revoked_at IS NULL;

CREATE TABLE mcp_servers (
    workspace_id       text COLLATE "C" NOT NULL REFERENCES workspaces,
    id                 text COLLATE "C" NOT NULL,
    -- These two are for showing. Gateways get what is sealed.
    url                text NOT NULL,
    header_names       text[] NOT NULL,
    sealed_credentials bytea NOT NULL,
    -- A workspace role set the URL.
    confined           boolean NOT NULL DEFAULT false,
    PRIMARY KEY (workspace_id, id)
);

-- The published list: the latest entry for each session, key and workspace.
CREATE TABLE revocations (
    workspace_id text COLLATE "C" NOT NULL,
    subject      text COLLATE "C" NOT NULL,
    version      bigint NOT NULL UNIQUE,
    entry        jsonb NOT NULL,
    -- When a gateway that never saw the entry no longer needs it.
    lapses_at    timestamptz,
    PRIMARY KEY (workspace_id, subject)
);

-- Lets a gateway see that a version which it holds is not this database's version of that number.
CREATE TABLE list_stamps (
    version bigint PRIMARY KEY,
    stamp   uuid NOT NULL DEFAULT gen_random_uuid()
);

CREATE TABLE gateways (
    name                  text COLLATE "C" PRIMARY KEY,
    boot                  uuid NOT NULL,
    release               text NOT NULL,
    epoch                 bigint NOT NULL,
    list_version          bigint NOT NULL,
    configuration_version bigint NOT NULL,
    spool_bytes           bigint NOT NULL,
    cluster_role          text NOT NULL,
    -- Its list holds changes that this database has lost.
    is_ahead              boolean NOT NULL,
    seen_at               timestamptz NOT NULL,
    live_until            timestamptz NOT NULL,
    has_left              boolean NOT NULL
);

-- Ingest updates these rows all the time. Free space and a lone index keep that cheap.
CREATE TABLE sessions (
    workspace_id     text COLLATE "C" NOT NULL,
    session_id       text COLLATE "C" NOT NULL,
    tool_call_count  bigint NOT NULL DEFAULT 0,
    error_count      bigint NOT NULL DEFAULT 0,
    refused_count    bigint NOT NULL DEFAULT 0,
    total_latency_ms bigint NOT NULL DEFAULT 0,
    distinct_servers text[] NOT NULL DEFAULT '{}',
    distinct_tools   text[] NOT NULL DEFAULT '{}',
    key_names        text[] NOT NULL DEFAULT '{}',
    planes           text[] NOT NULL DEFAULT '{}',
    first_seen       timestamptz NOT NULL,
    last_seen        timestamptz NOT NULL,
    PRIMARY KEY (session_id, workspace_id)
) WITH (fillfactor = 70);

CREATE FUNCTION sorted_union(a text[], b text[]) RETURNS text[] LANGUAGE sql IMMUTABLE AS
$$ SELECT ARRAY(SELECT DISTINCT name COLLATE "C" FROM unnest(a || b) AS name ORDER BY 1) $$;

-- Has no subquery, so Postgres inlines it, and the usual case costs one comparison.
-- A session stops collecting names at 200, since an agent can invent them without end.
CREATE FUNCTION merge_names(known text[], seen text[]) RETURNS text[] LANGUAGE sql IMMUTABLE AS
$$ SELECT CASE WHEN known @> seen OR cardinality(known) >= 200 THEN known ELSE sorted_union(known, seen) END $$;

-- Each session's last kill, until a revival.
CREATE TABLE kills (
    workspace_id text COLLATE "C" NOT NULL,
    session_id   text COLLATE "C" NOT NULL,
    ends_at      timestamptz NOT NULL,
    source       text NOT NULL,
    reason       text,
    killed_by    text NOT NULL,
    killed_at    timestamptz NOT NULL,
    PRIMARY KEY (session_id, workspace_id)
);

CREATE TABLE approvals (
    id                 uuid PRIMARY KEY,
    binding            bytea NOT NULL,
    workspace_id       text COLLATE "C" NOT NULL,
    key_name           text NOT NULL,
    key_digest         bytea NOT NULL,
    session_id         text COLLATE "C",
    plane              text NOT NULL,
    server_id          text NOT NULL,
    tool               text NOT NULL,
    -- The JSON as the agent wrote it.
    arguments          text NOT NULL,
    arguments_digest   bytea NOT NULL,
    rule               text NOT NULL,
    trace_id           uuid NOT NULL,
    default_action     text NOT NULL,
    requested_at       timestamptz NOT NULL,
    expires_at         timestamptz NOT NULL,
    status             text NOT NULL DEFAULT 'pending',
    decided_at         timestamptz,
    decided_by         text,
    channel            text,
    waited_ms          bigint GENERATED ALWAYS AS (extract(epoch FROM decided_at - requested_at) * 1000) STORED,
    reason             text,
    voided_by          text,
    -- The newest call that waits. Only it may claim.
    waiter             uuid NOT NULL,
    -- The name by which the waiter's client can cancel it, and whether it has.
    cancel_handle      bytea,
    is_cancelled       boolean NOT NULL DEFAULT false,
    -- Set while a grant is unused.
    claimable_until    timestamptz,
    claimed_at         timestamptz,
    -- Set while no caller has been told of a denial.
    unheard_until      timestamptz
);
CREATE INDEX approvals_by_time ON approvals (requested_at);
CREATE INDEX approvals_due ON approvals (expires_at) WHERE status = 'pending';
CREATE INDEX approvals_open ON approvals (binding)
    WHERE status = 'pending' OR claimable_until IS NOT NULL OR unheard_until IS NOT NULL;
CREATE INDEX approvals_by_handle ON approvals (cancel_handle) WHERE status = 'pending' OR claimable_until IS NOT NULL;
CREATE INDEX approvals_by_key ON approvals (key_digest) WHERE status = 'pending';

CREATE TABLE calls (
    id               uuid PRIMARY KEY,
    boot             uuid NOT NULL,
    started_at       timestamptz NOT NULL,
    workspace_id     text COLLATE "C" NOT NULL,
    session_id       text COLLATE "C",
    key_name         text,
    trace_id         uuid,
    gateway          text,
    plane            text NOT NULL,
    server_id        text NOT NULL,
    tool_name        text NOT NULL,
    arguments_digest bytea NOT NULL,
    approval_id      uuid,
    code             text,
    -- Null while the call runs.
    outcome          text,
    status           integer,
    latency_ms       bigint
);
CREATE INDEX calls_by_time ON calls (started_at);
CREATE INDEX calls_by_workspace ON calls (workspace_id, started_at);
CREATE INDEX calls_by_session ON calls (session_id, started_at) WHERE session_id IS NOT NULL;
CREATE INDEX calls_running ON calls (boot) WHERE outcome IS NULL;

-- How much of each gateway run's spool is stored.
CREATE TABLE shipments (
    boot         uuid PRIMARY KEY,
    stored_bytes bigint NOT NULL DEFAULT 0,
    shipped_at   timestamptz NOT NULL DEFAULT now()
);

-- A writer locks its chain's row, which thereby orders all changes within a workspace.
CREATE TABLE audit_chains (
    workspace_id text COLLATE "C" NOT NULL,
    chain        text COLLATE "C" NOT NULL,
    -- Sealed, so that Flightdeck never continues or signs a head that someone else wrote.
    sealed_head  bytea,
    PRIMARY KEY (workspace_id, chain)
);

CREATE TABLE audit_records (
    -- Orders listings, newest first. Numbers commit out of order, so never follow it forwards.
    sequence     bigint GENERATED ALWAYS AS IDENTITY,
    position     bigint NOT NULL,
    occurred_at  timestamptz NOT NULL,
    workspace_id text COLLATE "C" NOT NULL,
    chain        text COLLATE "C" NOT NULL,
    type         text COLLATE "C" NOT NULL,
    session_id   text COLLATE "C",
    prev_hash    bytea NOT NULL,
    hmac         bytea NOT NULL,
    hash         bytea NOT NULL,
    event        bytea NOT NULL,
    PRIMARY KEY (workspace_id, chain, position)
);
CREATE INDEX audit_records_by_sequence ON audit_records (sequence);
CREATE INDEX audit_records_by_session ON audit_records (session_id) WHERE session_id IS NOT NULL;
CREATE INDEX audit_records_by_type ON audit_records (type);

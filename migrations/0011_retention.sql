-- The record up to which retention has cut a chain.
CREATE TABLE ledger_cuts (
    workspace_id text COLLATE "C" NOT NULL,
    chain        text COLLATE "C" NOT NULL,
    -- Its position and hash. Sealed, so that Flightdeck never signs a cut that someone else made.
    sealed_cut   bytea NOT NULL,
    -- Every event that was cut is older than this.
    older_than   timestamptz NOT NULL,
    PRIMARY KEY (workspace_id, chain)
);

-- The exports that are under way. Retention deletes no records that one of them may still read.
CREATE TABLE running_exports (
    id           uuid PRIMARY KEY,
    -- Null for an export of all workspaces.
    workspace_id text COLLATE "C",
    lapses_at    timestamptz NOT NULL
);

-- The sessions that have expired, and whose rows stay only because a budget counts their totals.
CREATE TABLE unlisted_sessions (
    workspace_id text COLLATE "C" NOT NULL,
    session_id   text COLLATE "C" NOT NULL,
    PRIMARY KEY (workspace_id, session_id)
);

-- What a deleted workspace has left behind expires as it would have. These are its `retention` settings.
CREATE TABLE deleted_workspaces (
    id       text COLLATE "C" PRIMARY KEY,
    settings jsonb NOT NULL
);

-- The arguments and the results of calls, as gateways have sealed them.
CREATE TABLE captured_content (
    call_id      uuid NOT NULL,
    captured_at  timestamptz NOT NULL,
    part         text NOT NULL,
    workspace_id text COLLATE "C" NOT NULL,
    session_id   text COLLATE "C",
    sealed       bytea NOT NULL,
    PRIMARY KEY (call_id, part)
) WITH (autovacuum_vacuum_scale_factor = 0.02, toast.autovacuum_vacuum_scale_factor = 0.02);
ALTER TABLE captured_content ALTER sealed SET STORAGE EXTERNAL;
CREATE INDEX content_by_time ON captured_content (workspace_id, captured_at);
CREATE INDEX content_by_session ON captured_content (session_id) WHERE session_id IS NOT NULL;

-- When a session's or a workspace's content was last erased. It also covers what was in a gateway's
-- spool then, and the arguments of approvals that were still open.
CREATE TABLE erasures (
    workspace_id text COLLATE "C" NOT NULL,
    -- Empty for the whole workspace.
    session_id   text COLLATE "C" NOT NULL,
    erased_at    timestamptz NOT NULL,
    PRIMARY KEY (workspace_id, session_id)
);
CREATE INDEX erasures_by_time ON erasures (erased_at);

-- A caller is a key's name, or `ISSUER:NAME` for one that comes with tokens. What is kept by that name
-- outlasts any one secret.

CREATE TABLE issuers (
    workspace_id text COLLATE "C" NOT NULL,
    id           text COLLATE "C" NOT NULL,
    spec         jsonb NOT NULL,
    -- A workspace role set where its keys come from.
    confined     boolean NOT NULL,
    PRIMARY KEY (workspace_id, id)
);

-- The caps that a key has of its own.
CREATE TABLE key_budgets (
    workspace_id text COLLATE "C" NOT NULL,
    name         text COLLATE "C" NOT NULL,
    budget       jsonb NOT NULL,
    PRIMARY KEY (workspace_id, name)
);

-- The callers with tokens for which something is set. Most have no row.
CREATE TABLE token_callers (
    workspace_id text COLLATE "C" NOT NULL,
    name         text COLLATE "C" NOT NULL,
    budget       jsonb NOT NULL,
    agent        text,
    created_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (workspace_id, name)
);

-- Each caller's last pause, until it is resumed.
CREATE TABLE pauses (
    workspace_id text COLLATE "C" NOT NULL,
    name         text COLLATE "C" NOT NULL,
    ends_at      timestamptz NOT NULL,
    source       text NOT NULL,
    reason       text,
    message      text,
    paused_by    text NOT NULL,
    paused_at    timestamptz NOT NULL,
    PRIMARY KEY (workspace_id, name)
);

-- What each caller's budgets count, by day.
CREATE TABLE key_spend (
    workspace_id text COLLATE "C" NOT NULL,
    name         text COLLATE "C" NOT NULL,
    day          date NOT NULL,
    calls        bigint NOT NULL,
    cost         bigint NOT NULL,
    PRIMARY KEY (workspace_id, name, day)
) WITH (fillfactor = 70);

-- This month's cost and today's calls so far. Reading them keeps nobody from writing.
INSERT INTO key_spend
SELECT workspace_id, key_name, day, sum(calls), sum(cost) FROM (
    SELECT workspace_id, key_name, day, 0 AS calls, cost FROM usage
    WHERE day >= date_trunc('month', now() AT TIME ZONE 'UTC')
    UNION ALL
    SELECT workspace_id, key_name COLLATE "C", (started_at AT TIME ZONE 'UTC')::date, 1, 0 FROM calls
    WHERE started_at >= date_trunc('day', now(), 'UTC') AND plane <> 'local'
        AND outcome IN ('success', 'error', 'unknown') AND key_name IS NOT NULL
) so_far
GROUP BY 1, 2, 3;

-- The caps whose first refusal has been announced with BUDGET_EXCEEDED.
CREATE TABLE exceeded_budgets (
    workspace_id text COLLATE "C" NOT NULL,
    -- A digest of the cap, its subject and its period.
    topic        bytea NOT NULL,
    announced_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (workspace_id, topic)
);

-- Why an approval was voided, if the first release could not read that in the approval's own row.
-- This comes last, because its lock lasts until the migration is committed.
ALTER TABLE approval_voidings ADD COLUMN cause text;

CREATE TABLE webhooks (
    workspace_id       text COLLATE "C" NOT NULL REFERENCES workspaces,
    id                 text COLLATE "C" NOT NULL,
    format             text NOT NULL,
    events             text[] NOT NULL,
    -- For showing. The rest of the URL is a secret.
    host               text NOT NULL,
    sealed_credentials bytea NOT NULL,
    -- A workspace role set the URL.
    confined           boolean NOT NULL DEFAULT false,
    -- Null unless it takes checkpoints.
    checkpoint_due_at  timestamptz,
    -- How many records the last checkpoints covered.
    checkpointed       bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (workspace_id, id)
);

-- The outbox and the delivery log. A row commits with the audit records that it names.
CREATE TABLE webhook_deliveries (
    id              uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    sequence        bigint GENERATED ALWAYS AS IDENTITY,
    workspace_id    text COLLATE "C" NOT NULL,
    webhook_id      text COLLATE "C" NOT NULL,
    type            text NOT NULL,
    -- Either records of a chain, or one event that is in none.
    chain           text COLLATE "C",
    positions       bigint[] NOT NULL DEFAULT '{}',
    event           bytea,
    -- Set for a refusal: its type, code and key, and then its session. Repeats are only counted.
    refusal         text,
    session_id      text,
    repeats         bigint NOT NULL DEFAULT 0,
    created_at      timestamptz NOT NULL DEFAULT now(),
    status          text NOT NULL DEFAULT 'pending',
    attempts        integer NOT NULL DEFAULT 0,
    -- Moved ahead while a replica sends, so that no other does, and the delivery outlives a crash.
    next_attempt_at timestamptz DEFAULT now(),
    gives_up_at     timestamptz NOT NULL DEFAULT now() + interval '24 hours',
    last_attempt_at timestamptz,
    last_status     integer,
    last_error      text,
    FOREIGN KEY (workspace_id, webhook_id) REFERENCES webhooks ON DELETE CASCADE
);
CREATE INDEX deliveries_by_webhook ON webhook_deliveries (workspace_id, webhook_id, sequence);
CREATE INDEX deliveries_due ON webhook_deliveries (workspace_id, webhook_id, next_attempt_at, sequence)
    WHERE status = 'pending';
CREATE INDEX deliveries_of_refusals ON webhook_deliveries (workspace_id, webhook_id, created_at)
    WHERE refusal IS NOT NULL;
CREATE INDEX deliveries_ended ON webhook_deliveries (last_attempt_at) WHERE status <> 'pending';

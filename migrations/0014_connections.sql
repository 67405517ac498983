-- The upstreams whose access token Flightdeck gets and renews. Most have no row.
CREATE TABLE upstream_connections (
    workspace_id       text COLLATE "C" NOT NULL,
    plane              text NOT NULL,
    id                 text COLLATE "C" NOT NULL,
    -- Its `auth` without the secret, which is among the upstream's own sealed credentials.
    auth               jsonb NOT NULL,
    -- A workspace role set the `token-url`.
    confined           boolean NOT NULL,
    state              text NOT NULL,
    problem            text,
    -- The authorization server that it was first connected to.
    issuer             text,
    connected_by       text,
    connected_at       timestamptz,

    -- The tokens, and the client that they were issued to.
    sealed_credentials bytea,
    token_digest       bytea,
    expires_at         timestamptz,
    renewed_at         timestamptz,
    -- Null if there is nothing to renew.
    renew_at           timestamptz,
    -- How many renewals in a row have failed, and how many tokens in a row the upstream has refused.
    failures           integer NOT NULL DEFAULT 0,
    refusals           integer NOT NULL DEFAULT 0,
    -- Names the one renewal that is under way.
    lease              uuid,
    leased_until       timestamptz,

    -- An authorization that an admin has begun in a browser, by the digest of its `state`.
    attempt_digest     bytea UNIQUE,
    sealed_attempt     bytea,
    attempt_ends_at    timestamptz,

    PRIMARY KEY (workspace_id, plane, id),
    FOREIGN KEY (workspace_id, plane, id) REFERENCES upstreams ON DELETE CASCADE
);

-- The arguments that a webhook's requests for approval show.
CREATE TABLE webhook_arguments (
    workspace_id text COLLATE "C" NOT NULL,
    id           text COLLATE "C" NOT NULL,
    names        text[] NOT NULL,
    PRIMARY KEY (workspace_id, id),
    FOREIGN KEY (workspace_id, id) REFERENCES webhooks ON DELETE CASCADE
);

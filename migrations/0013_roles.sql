-- A user's roles beside the one in `principals`, each in another workspace.
CREATE TABLE user_roles (
    principal_id uuid NOT NULL REFERENCES principals ON DELETE CASCADE,
    workspace_id text COLLATE "C" NOT NULL REFERENCES workspaces ON DELETE CASCADE,
    role         text NOT NULL,
    PRIMARY KEY (principal_id, workspace_id)
);

-- Digests of the names by which single sign-on has known a user, so that their token is known by those too.
CREATE TABLE user_aliases (
    principal_id uuid NOT NULL REFERENCES principals ON DELETE CASCADE,
    alias        jsonb NOT NULL,
    PRIMARY KEY (principal_id, alias)
);

-- The roles that a person's groups have given a sign-in, beside the one in `sign_ins`.
CREATE TABLE sign_in_roles (
    digest       bytea NOT NULL REFERENCES sign_ins ON DELETE CASCADE,
    workspace_id text COLLATE "C" NOT NULL REFERENCES workspaces ON DELETE CASCADE,
    role         text NOT NULL,
    PRIMARY KEY (digest, workspace_id, role)
);

-- What else is known of a sign-in. One that the first release made has no row.
CREATE TABLE sign_in_details (
    digest       bytea PRIMARY KEY REFERENCES sign_ins ON DELETE CASCADE,
    signed_in_at timestamptz NOT NULL DEFAULT now(),
    groups       text[] NOT NULL,
    -- Digests of the names by which the provider knows the person.
    aliases      jsonb NOT NULL
);

-- Where a workspace begins whose id a deleted one had. What came before is not its own.
CREATE TABLE workspace_starts (
    workspace_id text COLLATE "C" PRIMARY KEY,
    started_at   timestamptz NOT NULL,
    -- The position of its predecessors' last record, by the name of the chain.
    positions    jsonb NOT NULL
);

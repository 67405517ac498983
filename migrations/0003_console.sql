-- Admin tokens and users. A user also signs in by OpenID Connect, if its name is the verified email.
CREATE TABLE principals (
    id           uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    is_user      boolean NOT NULL,
    name         text NOT NULL,
    digest       bytea NOT NULL UNIQUE,
    role         text NOT NULL,
    workspace_id text COLLATE "C" REFERENCES workspaces ON DELETE CASCADE,
    created_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires_at   timestamptz
);
CREATE UNIQUE INDEX users_by_name ON principals (lower(name)) WHERE is_user;

-- Browsers that are signed in, and one-time links that sign one in.
CREATE TABLE sign_ins (
    digest       bytea PRIMARY KEY,
    is_link      boolean NOT NULL,
    name         text NOT NULL,
    role         text NOT NULL,
    workspace_id text COLLATE "C" REFERENCES workspaces ON DELETE CASCADE,
    -- A sign-in ends with the user or token that it came from.
    principal_id uuid REFERENCES principals ON DELETE CASCADE,
    owner_token  bytea,
    expires_at   timestamptz NOT NULL
);

-- Calls by the minute, for charts.
CREATE TABLE activity (
    minute       timestamptz NOT NULL,
    workspace_id text COLLATE "C" NOT NULL,
    calls        bigint NOT NULL,
    refused      bigint NOT NULL,
    untracked    bigint NOT NULL,
    PRIMARY KEY (minute, workspace_id)
);

CREATE INDEX calls_by_server ON calls (server_id, started_at);
CREATE INDEX calls_by_tool ON calls (tool_name, started_at);
CREATE INDEX calls_by_plane ON calls (plane, started_at) WHERE plane <> 'mcp';

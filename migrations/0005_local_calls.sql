-- Local calls are rows of `calls`. These tables hold what else is known of them.

-- A session's local calls, without those that an MCP call has carried out.
CREATE TABLE local_call_counts (
    workspace_id text COLLATE "C" NOT NULL,
    session_id   text COLLATE "C" NOT NULL,
    count        bigint NOT NULL,
    PRIMARY KEY (session_id, workspace_id)
) WITH (fillfactor = 70);

-- The local calls that an MCP call has carried out. Lists show only that MCP call.
CREATE TABLE carried_out_calls (
    id uuid PRIMARY KEY
);

-- The tools that gateways have seen MCP servers list.
CREATE TABLE listed_tools (
    workspace_id text COLLATE "C" NOT NULL,
    server_id    text COLLATE "C" NOT NULL,
    name         text COLLATE "C" NOT NULL,
    seen_on      date NOT NULL,
    PRIMARY KEY (workspace_id, server_id, name)
);

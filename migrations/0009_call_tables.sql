-- New calls go into two tables that inherit from `calls`, and so every query of `calls` finds them, also
-- one of the first release. A call is in `running_calls` until it ends, and is then written to
-- `finished_calls` once. The rows of `calls` itself are those that the first release wrote.

CREATE TABLE running_calls () INHERITS (calls);
CREATE INDEX running_calls_by_id ON running_calls (id);
CREATE INDEX running_calls_by_session ON running_calls (session_id);

CREATE TABLE finished_calls () INHERITS (calls) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX finished_calls_by_id ON finished_calls (id);
CREATE INDEX finished_calls_by_time ON finished_calls (started_at);
CREATE INDEX finished_calls_by_session ON finished_calls (session_id, started_at) WHERE session_id IS NOT NULL;
CREATE INDEX finished_calls_by_trace ON finished_calls (trace_id);
-- This one stays empty. It lets a search for running calls pass the table by.
CREATE INDEX finished_calls_running ON finished_calls (boot) WHERE outcome IS NULL;

-- A group is the calls that agree in all that a list can be filtered by, apart from session and time. So
-- one index of groups serves every such filter, and every combination of them.
CREATE FUNCTION call_group(
    workspace_id text, key_name text, plane text, server_id text, tool_name text, outcome text, code text,
    blocked boolean
) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT workspace_id || E'\n' || coalesce(key_name, '') || E'\n' || plane || E'\n' || server_id || E'\n'
        || tool_name || E'\n' || outcome || E'\n' || coalesce(code, '') || CASE WHEN blocked THEN E'\n' ELSE '' END
$$;

-- `greatest` changes no value. A query that sorts by it can use only this index, so Postgres never goes
-- through all calls by time in the hope that a group is common.
CREATE INDEX finished_calls_by_group ON finished_calls (
    hashtextextended(
        call_group(workspace_id, key_name, plane, server_id, tool_name, outcome, code,
            outcome = 'success' AND status = 403),
        0),
    greatest(started_at)
);

-- The groups that `finished_calls` holds.
CREATE TABLE call_groups (
    digest       bytea PRIMARY KEY,
    -- The group's number in the index. Two groups may share one.
    number       bigint NOT NULL,
    grown_at     timestamptz NOT NULL,
    workspace_id text COLLATE "C" NOT NULL,
    key_name     text,
    plane        text NOT NULL,
    server_id    text NOT NULL,
    tool_name    text NOT NULL,
    outcome      text NOT NULL,
    code         text,
    blocked      boolean NOT NULL
) WITH (fillfactor = 70);
CREATE INDEX call_groups_by_workspace ON call_groups (workspace_id);

CREATE FUNCTION note_call_groups() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO call_groups
    SELECT sha256(convert_to(name, 'UTF8')), hashtextextended(name, 0), now(), seen.*
    FROM (SELECT DISTINCT workspace_id, key_name, plane, server_id, tool_name, outcome, code,
              (outcome = 'success' AND status = 403) IS TRUE AS blocked
          FROM added) seen,
        call_group(workspace_id, key_name, plane, server_id, tool_name, outcome, code, blocked) name
    ORDER BY 1
    ON CONFLICT (digest) DO UPDATE SET grown_at = now();
    RETURN NULL;
END $$;

CREATE TRIGGER calls_have_finished AFTER INSERT ON finished_calls REFERENCING NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION note_call_groups();

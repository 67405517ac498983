-- A session's row changes with every call, and an index on it would have to as well. So lists are sorted
-- and searched in this copy, which is filled in once a session has been idle for a minute. While the
-- session is live, its copy holds only its name, and lists read the session itself.
CREATE TABLE session_index (
    last_seen    timestamptz,
    call_count   bigint,
    error_count  bigint,
    cost         bigint,
    workspace_id text COLLATE "C" NOT NULL,
    session_id   text COLLATE "C" NOT NULL,
    -- Hashes of its keys, its planes, and the trigrams of its id.
    terms        integer[],
    PRIMARY KEY (session_id, workspace_id)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX live_sessions ON session_index (workspace_id) WHERE last_seen IS NULL;
CREATE INDEX sessions_by_time ON session_index (workspace_id, last_seen) WHERE last_seen IS NOT NULL;
CREATE INDEX sessions_by_calls ON session_index (workspace_id, call_count, session_id) WHERE last_seen IS NOT NULL;
CREATE INDEX sessions_by_errors ON session_index (workspace_id, error_count, session_id) WHERE last_seen IS NOT NULL;
CREATE INDEX sessions_by_cost ON session_index (workspace_id, cost, session_id) WHERE last_seen IS NOT NULL;
CREATE INDEX sessions_by_term ON session_index USING gin (terms) WITH (gin_pending_list_limit = 512)
    WHERE last_seen IS NOT NULL;

-- A session's terms include those of every part of its id, and of each of its keys and planes. Trigrams
-- are of ASCII alone, because what Postgres knows of other letters' case depends on its locale.
CREATE FUNCTION session_terms(id text, key_names text[], planes text[]) RETURNS integer[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(
        SELECT hashtext(trigram)
        FROM generate_series(1, length(id) - 2) start, lower(substr(id, start, 3) COLLATE "C") trigram
        WHERE octet_length(trigram) = 3
        UNION ALL SELECT hashtext('key ' || name) FROM unnest(key_names) name
        UNION ALL SELECT hashtext('plane ' || name) FROM unnest(planes) name)
$$;

CREATE FUNCTION mark_session_live() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO session_index AS known (workspace_id, session_id) VALUES (NEW.workspace_id, NEW.session_id)
    ON CONFLICT (session_id, workspace_id) DO UPDATE
    SET last_seen = NULL, call_count = NULL, error_count = NULL, cost = NULL, terms = NULL
    WHERE known.last_seen IS NOT NULL;
    RETURN NULL;
END $$;

-- Lists a session that is killed or waits for approval, and keeps retention from deleting it meanwhile.
-- Whoever else is writing that session will list it, so a kill does not wait for them.
CREATE FUNCTION list_session(workspace text, session text, keys text[], on_planes text[]) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
BEGIN
    PERFORM FROM sessions WHERE workspace_id = workspace AND session_id = session FOR KEY SHARE;
    IF NOT FOUND THEN
        INSERT INTO sessions (workspace_id, session_id, key_names, planes, first_seen, last_seen)
        VALUES (workspace, session, keys, on_planes, now(), now()) ON CONFLICT DO NOTHING;
    END IF;
EXCEPTION WHEN lock_not_available THEN
    RETURN;
END $$;

-- These come last, because their lock lasts until the migration is committed.
CREATE TRIGGER session_has_begun AFTER INSERT ON sessions FOR EACH ROW EXECUTE FUNCTION mark_session_live();
CREATE TRIGGER session_has_resumed AFTER UPDATE ON sessions FOR EACH ROW
    WHEN (OLD.last_seen < clock_timestamp() - interval '45 seconds')
    EXECUTE FUNCTION mark_session_live();

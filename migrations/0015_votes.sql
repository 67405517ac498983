-- The approvals that need named people, or several. Most have no row.
CREATE TABLE approval_quorums (
    approval_id    uuid PRIMARY KEY,
    -- Each requirement, with how far the votes so far meet it.
    progress       jsonb NOT NULL,
    -- Digests of the names by which the caller is known.
    caller_aliases jsonb NOT NULL,
    is_met         boolean NOT NULL DEFAULT false
);

-- Who has agreed to those. A denial ends an approval, and is in its own row.
CREATE TABLE approval_votes (
    approval_id uuid NOT NULL,
    name        text NOT NULL,
    -- Which approvers they count as, and their aliases.
    voter       jsonb NOT NULL,
    channel     text NOT NULL,
    reason      text,
    voted_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (approval_id, name)
);

CREATE FUNCTION require_quorum() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM approval_quorums WHERE approval_id = NEW.id AND NOT is_met) THEN
        RAISE 'this approval needs votes, which only a newer Flightdeck can count';
    END IF;
    RETURN NEW;
END $$;

-- A replica of an older release would take one reviewer's word, or an anonymous link's.
CREATE TRIGGER approval_is_granted BEFORE UPDATE OF status ON approvals FOR EACH ROW
    WHEN (NEW.status = 'approved') EXECUTE FUNCTION require_quorum();

-- New facts get tables of their own. Replicas of the first release have statements prepared that select
-- every column, and those would fail if a table gained one. There are no foreign keys, which would lock
-- the tables that they refer to.

-- What one run of a gateway has said about itself. A gateway of the first release has no row.
CREATE TABLE gateway_reports (
    name          text COLLATE "C" PRIMARY KEY,
    boot          uuid NOT NULL,
    abilities     text[] NOT NULL,
    gaps          jsonb NOT NULL,
    clock_skew_ms bigint
);

-- What a held call sends beside its arguments, as the JSON that the reviewer is shown.
CREATE TABLE approval_extras (
    approval_id uuid PRIMARY KEY,
    extras      text NOT NULL
);

-- Who voided an approval. The approval's own row keeps the decision that came before, if there was one.
CREATE TABLE approval_voidings (
    approval_id uuid PRIMARY KEY,
    actor       text NOT NULL,
    reason      text NOT NULL,
    voided_at   timestamptz NOT NULL
);

-- A gateway is not sent a kind of stop that it does not know. Its configuration denies the caller instead,
-- so every such entry makes a new configuration.
CREATE FUNCTION advance_configuration() RETURNS trigger LANGUAGE plpgsql AS
$$ BEGIN UPDATE deployment SET configuration_version = configuration_version + 1; RETURN NULL; END $$;

CREATE TRIGGER newer_stops AFTER INSERT OR UPDATE ON revocations FOR EACH ROW
    WHEN (NEW.entry ->> 'kind' NOT IN ('session', 'key', 'workspace'))
    EXECUTE FUNCTION advance_configuration();

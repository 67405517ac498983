-- What the rules said about a call: why it was refused, or what they found in it. Most calls have no row.
CREATE TABLE call_notes (
    call_id uuid NOT NULL,
    note    jsonb NOT NULL
);
CREATE INDEX call_notes_by_call ON call_notes (call_id);

-- Whether an action was carried out, for a client whose answer was lost. An action's own transaction
-- writes `true`. A client that asks first writes `false`, and the action can then no longer commit.
CREATE TABLE action_receipts (
    id         uuid PRIMARY KEY,
    happened   boolean NOT NULL,
    written_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE webhooks (
    position   INTEGER PRIMARY KEY,
    id         TEXT NOT NULL UNIQUE,
    url        TEXT NOT NULL,
    secret     TEXT NOT NULL,
    -- A JSON list of kinds and types. Empty for all.
    events     TEXT NOT NULL,
    vm_id      TEXT,
    created_at TEXT NOT NULL,
    disabled   INTEGER NOT NULL DEFAULT 0,
    -- The number of its rows in the outbox.
    backlog    INTEGER NOT NULL DEFAULT 0,
    delivered  INTEGER NOT NULL DEFAULT 0,
    failures   INTEGER NOT NULL DEFAULT 0,
    dropped    INTEGER NOT NULL DEFAULT 0,
    last_error TEXT
) STRICT;

-- Each row has its own copy of its event, which may be forgotten before it is delivered.
CREATE TABLE outbox (
    webhook_id  TEXT NOT NULL,
    event_id    INTEGER NOT NULL,
    is_progress INTEGER NOT NULL,
    time        TEXT NOT NULL,
    message_id  TEXT NOT NULL,
    body        TEXT NOT NULL,
    PRIMARY KEY (webhook_id, event_id)
) STRICT;
CREATE INDEX outbox_progress ON outbox (webhook_id, event_id) WHERE is_progress;

-- The VMs that E2B's clients made. A row comes before its VM, so that none is left without a timeout.
CREATE TABLE sandboxes (
    position    INTEGER PRIMARY KEY AUTOINCREMENT,
    id          TEXT NOT NULL UNIQUE,
    started_at  INTEGER NOT NULL,
    ends_at     INTEGER NOT NULL,
    paused      INTEGER NOT NULL,
    request_key TEXT,
    fingerprint TEXT,
    terms       TEXT NOT NULL
) STRICT;
CREATE INDEX sandboxes_by_end     ON sandboxes (ends_at) WHERE NOT paused;
CREATE INDEX sandboxes_by_request ON sandboxes (request_key) WHERE request_key IS NOT NULL;

CREATE TRIGGER sandbox_removed AFTER DELETE ON vms BEGIN
    DELETE FROM sandboxes WHERE id = old.id;
END;

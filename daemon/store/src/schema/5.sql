CREATE TABLE ssh_keys (
    position    INTEGER PRIMARY KEY,
    id          TEXT NOT NULL UNIQUE,
    -- NULL for the operator's.
    identity    TEXT,
    fingerprint TEXT NOT NULL,
    public_key  TEXT NOT NULL,
    created_at  TEXT NOT NULL
) STRICT;
CREATE INDEX ssh_keys_by_fingerprint ON ssh_keys (fingerprint);
CREATE INDEX ssh_keys_by_identity    ON ssh_keys (identity);

CREATE TRIGGER ssh_keys_holder_removed AFTER DELETE ON identities BEGIN
    DELETE FROM ssh_keys WHERE identity = old.id;
END;
CREATE TRIGGER ssh_key_removed AFTER DELETE ON ssh_keys
WHEN NOT EXISTS (SELECT 1 FROM ssh_keys WHERE identity = old.identity)
 AND NOT EXISTS (SELECT 1 FROM tokens   WHERE identity = old.identity) BEGIN
    DELETE FROM identities WHERE id = old.identity AND managed;
END;

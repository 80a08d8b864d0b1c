CREATE TABLE identities (
    position INTEGER PRIMARY KEY,
    id       TEXT NOT NULL UNIQUE,
    managed  INTEGER NOT NULL
) STRICT;

CREATE TABLE grants (
    position   INTEGER PRIMARY KEY,
    id         TEXT NOT NULL,
    identity   TEXT NOT NULL,
    vm_id      TEXT NOT NULL,
    -- A JSON array, or JSON's null for every user.
    users      TEXT NOT NULL,
    granted_at TEXT NOT NULL,
    UNIQUE (identity, vm_id)
) STRICT;
CREATE INDEX grants_by_vm ON grants (vm_id);

CREATE TABLE tokens (
    position   INTEGER PRIMARY KEY,
    id         TEXT NOT NULL UNIQUE,
    identity   TEXT NOT NULL,
    -- BLAKE3. A token is 160 random bits, so a slow hash would add nothing.
    hash       TEXT NOT NULL UNIQUE,
    created_at TEXT NOT NULL,
    -- In Unix ms; NULL for never.
    expires_at INTEGER
) STRICT;
CREATE INDEX tokens_by_identity ON tokens (identity);
CREATE INDEX tokens_by_expiry   ON tokens (expires_at) WHERE expires_at IS NOT NULL;

CREATE TRIGGER identity_removed AFTER DELETE ON identities BEGIN
    DELETE FROM grants WHERE identity = old.id;
    DELETE FROM tokens WHERE identity = old.id;
END;
CREATE TRIGGER token_removed AFTER DELETE ON tokens
WHEN NOT EXISTS (SELECT 1 FROM tokens WHERE identity = old.identity) BEGIN
    DELETE FROM identities WHERE id = old.identity AND managed;
END;

-- A VM that is to be rebuilt under its id keeps its grants.
CREATE TRIGGER vm_buried AFTER INSERT ON deleted WHEN new.record IS NULL BEGIN
    DELETE FROM grants WHERE vm_id = new.id;
END;
CREATE TRIGGER vm_forgotten AFTER UPDATE OF record ON deleted WHEN new.record IS NULL BEGIN
    DELETE FROM grants WHERE vm_id = new.id;
END;

-- The values that secrets had before they were replaced or deleted, so that they can still be masked.
CREATE TABLE former_secrets (
    position INTEGER PRIMARY KEY,
    name     TEXT NOT NULL,
    bytes    INTEGER NOT NULL,
    sum      INTEGER NOT NULL,
    hash     BLOB NOT NULL,
    UNIQUE (name, hash)
) STRICT;

-- How often the database has been made durable. `database/mark.rs` says what that is for.
CREATE TABLE syncs (count INTEGER NOT NULL) STRICT;
INSERT INTO syncs VALUES (0);
CREATE INDEX vms_by_folder ON vms (folder);

-- The ids of revoked tokens, SSH keys, identities and grants. A guest's processes that one of them started are ended.
CREATE TABLE revocations (id TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;

-- What an expired token started runs on, so it can still be revoked.
CREATE TABLE expired_tokens (
    position INTEGER PRIMARY KEY,
    id       TEXT NOT NULL,
    identity TEXT NOT NULL,
    hash     TEXT NOT NULL
) STRICT;

-- Whether the bucket is known to say that the lease is released. It is set together with the `moved` event.
ALTER TABLE leases ADD COLUMN is_offered INTEGER NOT NULL DEFAULT 0;
UPDATE leases SET is_offered = 1 WHERE standing = 'released';

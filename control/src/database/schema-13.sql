-- The values that secrets had before they were replaced or deleted, so that they can still be masked.
CREATE TABLE former_secrets (
    position INTEGER PRIMARY KEY,
    name     TEXT NOT NULL,
    bytes    INTEGER NOT NULL,
    hash     BLOB NOT NULL,
    UNIQUE (name, hash)
) STRICT;

-- How often the database has been made durable. `database/mark.rs` says what that is for.
CREATE TABLE syncs (count INTEGER NOT NULL) STRICT;
INSERT INTO syncs VALUES (0);
CREATE INDEX vms_by_folder ON vms (folder);

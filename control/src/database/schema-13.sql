-- The values that secrets had before they were replaced or deleted, so that they can still be masked.
CREATE TABLE former_secrets (
    position INTEGER PRIMARY KEY,
    name     TEXT NOT NULL,
    bytes    INTEGER NOT NULL,
    hash     BLOB NOT NULL,
    UNIQUE (name, hash)
) STRICT;

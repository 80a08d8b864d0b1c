-- What was stored before this step was promised no eviction.
UPDATE vms       SET settings = json_set(settings, '$.life', json('{"persistence": {"type": "persistent"}}'));
UPDATE snapshots SET settings = json_set(settings, '$.life', json('{"persistence": {"type": "persistent"}}'));

-- A VM that builds a spec's layers. It stays pending until it is removed.
ALTER TABLE vms ADD COLUMN hidden      INTEGER NOT NULL DEFAULT 0;
-- What rebuilds it, if that was asked for.
ALTER TABLE vms ADD COLUMN recipe      TEXT;
-- Its place in the order of eviction, lowest first; NULL for never. Then by used_at, in Unix ms.
ALTER TABLE vms ADD COLUMN rank        INTEGER;
ALTER TABLE vms ADD COLUMN used_at     INTEGER NOT NULL DEFAULT 0;
-- The wakes that are asked for, as JSON, and the first of them in Unix seconds.
ALTER TABLE vms ADD COLUMN alarms      TEXT NOT NULL DEFAULT '{}';
ALTER TABLE vms ADD COLUMN wake_at     INTEGER;
-- Whether it is stopped only because the host went down under it.
ALTER TABLE vms ADD COLUMN interrupted INTEGER NOT NULL DEFAULT 0;
CREATE INDEX vms_by_rank    ON vms (rank, used_at) WHERE rank IS NOT NULL;
CREATE INDEX vms_by_wake_at ON vms (wake_at) WHERE wake_at IS NOT NULL;

ALTER TABLE snapshots ADD COLUMN recipe    TEXT;
ALTER TABLE snapshots ADD COLUMN rank      INTEGER;
ALTER TABLE snapshots ADD COLUMN used_at   INTEGER NOT NULL DEFAULT 0;
ALTER TABLE snapshots ADD COLUMN cache_key TEXT;
ALTER TABLE snapshots ADD COLUMN is_layer  INTEGER NOT NULL DEFAULT 0;
CREATE INDEX snapshots_by_rank    ON snapshots (rank, used_at) WHERE rank IS NOT NULL;
CREATE INDEX snapshots_by_key     ON snapshots (cache_key) WHERE cache_key IS NOT NULL;
CREATE INDEX snapshots_not_whole  ON snapshots (position) WHERE NOT whole;
CREATE INDEX snapshots_by_kind    ON snapshots (is_layer) WHERE whole;

-- Why it was evicted, and when; NULL if it was deleted.
ALTER TABLE deleted ADD COLUMN eviction TEXT;
-- The record, as JSON, of one that is to be rebuilt.
ALTER TABLE deleted ADD COLUMN record   TEXT;
CREATE INDEX deleted_by_id   ON deleted (id);
CREATE INDEX deleted_by_name ON deleted (name) WHERE name IS NOT NULL;
CREATE INDEX deleted_plainly ON deleted (position) WHERE eviction IS NULL AND record IS NULL;

-- So that no list counts every VM. A pending one is 'starting'.
CREATE TABLE vm_counts (state TEXT PRIMARY KEY, count INTEGER NOT NULL) STRICT;
INSERT INTO vm_counts
    SELECT column1, (SELECT count(*) FROM vms WHERE iif(pending IS NULL, state, 'starting') = column1)
    FROM (VALUES ('starting'), ('running'), ('suspended'), ('stopped'));

-- An index of the labels in each VM's settings.
CREATE TABLE vm_labels (
    key      TEXT NOT NULL,
    value    TEXT NOT NULL,
    position INTEGER NOT NULL,
    PRIMARY KEY (position, key)
) STRICT, WITHOUT ROWID;
CREATE INDEX vm_labels_by_value ON vm_labels (key, value, position);

CREATE TRIGGER vm_added AFTER INSERT ON vms WHEN NOT new.hidden BEGIN
    UPDATE vm_counts SET count = count + 1 WHERE state = iif(new.pending IS NULL, new.state, 'starting');
    INSERT INTO vm_labels SELECT key, value, new.position FROM json_each(new.settings, '$.labels');
END;
CREATE TRIGGER vm_removed AFTER DELETE ON vms WHEN NOT old.hidden BEGIN
    UPDATE vm_counts SET count = count - 1 WHERE state = iif(old.pending IS NULL, old.state, 'starting');
    DELETE FROM vm_labels WHERE position = old.position;
END;
CREATE TRIGGER vm_changed_state AFTER UPDATE OF state, pending ON vms WHEN NOT new.hidden BEGIN
    UPDATE vm_counts SET count = count - 1 WHERE state = iif(old.pending IS NULL, old.state, 'starting');
    UPDATE vm_counts SET count = count + 1 WHERE state = iif(new.pending IS NULL, new.state, 'starting');
END;
CREATE TRIGGER vm_changed_settings AFTER UPDATE OF settings ON vms
WHEN NOT new.hidden AND new.settings != old.settings BEGIN
    DELETE FROM vm_labels WHERE position = old.position;
    INSERT INTO vm_labels SELECT key, value, new.position FROM json_each(new.settings, '$.labels');
END;

-- The last position given out in each table. SQLite would give that of a removed last row out again,
-- and a cursor that has passed it would miss the new row.
CREATE TABLE positions (name TEXT PRIMARY KEY, last INTEGER NOT NULL) STRICT;
INSERT INTO positions VALUES
    ('vms',       (SELECT coalesce(max(position), 0) FROM vms)),
    ('snapshots', (SELECT coalesce(max(position), 0) FROM snapshots));

CREATE TABLE images (
    name       TEXT PRIMARY KEY,
    id         TEXT NOT NULL,
    config     TEXT NOT NULL,
    size_bytes INTEGER NOT NULL,
    created_at TEXT NOT NULL
) STRICT;

CREATE TABLE secrets (name TEXT PRIMARY KEY, value TEXT NOT NULL, updated_at TEXT NOT NULL) STRICT;

-- What a branch or tag was last found to be.
CREATE TABLE revisions (
    url         TEXT NOT NULL,
    rev         TEXT NOT NULL,
    revision    TEXT NOT NULL,
    resolved_at INTEGER NOT NULL,
    PRIMARY KEY (url, rev)
) STRICT;

-- The requests that had an Idempotency-Key.
CREATE TABLE requests (
    key         TEXT PRIMARY KEY,
    fingerprint TEXT NOT NULL,
    seed        BLOB NOT NULL,
    sent        INTEGER NOT NULL DEFAULT 0,
    status      INTEGER,
    reply       BLOB,
    created_at  INTEGER NOT NULL
) STRICT;
CREATE INDEX requests_by_age ON requests (created_at);

CREATE TABLE events (sequence INTEGER PRIMARY KEY AUTOINCREMENT, subject TEXT NOT NULL, body TEXT NOT NULL) STRICT;
CREATE INDEX events_by_subject ON events (subject, sequence);

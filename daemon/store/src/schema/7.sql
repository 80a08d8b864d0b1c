-- Whether the event is listed only for a reader that asks for all.
ALTER TABLE events ADD COLUMN is_detail INTEGER NOT NULL DEFAULT 0;

-- Each VM's own copy of its events, under the ids that they have in `events`.
CREATE TABLE history (
    vm         TEXT NOT NULL,
    sequence   INTEGER NOT NULL,
    kind       TEXT NOT NULL,
    -- A VM keeps the newest events of each shelf. `place` counts those that it has had there.
    shelf      INTEGER NOT NULL,
    place      INTEGER NOT NULL,
    -- Of a command's start: its id, and until its exit is recorded, the time in Unix ms.
    command    TEXT,
    open_since INTEGER,
    body       TEXT NOT NULL,
    PRIMARY KEY (vm, sequence)
) STRICT, WITHOUT ROWID;
CREATE INDEX history_by_place   ON history (vm, shelf, place);
CREATE INDEX history_by_command ON history (vm, command) WHERE command IS NOT NULL;
CREATE INDEX history_open       ON history (vm, open_since) WHERE open_since IS NOT NULL;

INSERT INTO history (vm, sequence, kind, shelf, place, body)
    SELECT subject, sequence, body ->> 'kind', 0, row_number() OVER (PARTITION BY subject ORDER BY sequence), body
    FROM events WHERE subject GLOB 'vm-*';

-- The VMs that are gone, and since when in Unix seconds.
CREATE TABLE ended_histories (position INTEGER PRIMARY KEY, vm TEXT NOT NULL, ended_at INTEGER NOT NULL) STRICT;
CREATE INDEX ended_histories_by_vm ON ended_histories (vm);
INSERT INTO ended_histories (vm, ended_at)
    SELECT DISTINCT vm, unixepoch() FROM history WHERE vm NOT IN (SELECT id FROM vms);

CREATE TRIGGER history_ended AFTER DELETE ON vms WHEN NOT old.hidden BEGIN
    INSERT INTO ended_histories (vm, ended_at) VALUES (old.id, unixepoch());
END;
CREATE TRIGGER history_goes_on AFTER INSERT ON vms BEGIN
    DELETE FROM ended_histories WHERE vm = new.id;
END;

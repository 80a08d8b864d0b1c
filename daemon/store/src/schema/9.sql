-- The answers to a guest's newest calls, any of which may come again.
CREATE TABLE answers (
    position INTEGER PRIMARY KEY,
    vm       TEXT NOT NULL,
    call     INTEGER NOT NULL,
    answer   TEXT NOT NULL
) STRICT;
CREATE INDEX answers_by_vm ON answers (vm);

CREATE TABLE progress (vm TEXT PRIMARY KEY, report TEXT NOT NULL) STRICT, WITHOUT ROWID;

CREATE TABLE waits (
    vm   TEXT NOT NULL,
    call INTEGER NOT NULL,
    name TEXT NOT NULL,
    PRIMARY KEY (vm, call)
) STRICT, WITHOUT ROWID;

CREATE TABLE signals (
    position INTEGER PRIMARY KEY,
    vm       TEXT NOT NULL,
    name     TEXT NOT NULL,
    -- The same in each try of one request.
    request  TEXT NOT NULL,
    -- The wait that it was sent to, and the Unix millisecond at which the guest confirmed that.
    call     INTEGER,
    taken_at INTEGER,
    data     TEXT NOT NULL
) STRICT;
CREATE INDEX signals_by_vm ON signals (vm);

CREATE TRIGGER calls_of_a_deleted_vm AFTER DELETE ON vms BEGIN
    DELETE FROM answers WHERE vm = old.id;
    DELETE FROM progress WHERE vm = old.id;
    DELETE FROM waits WHERE vm = old.id;
    DELETE FROM signals WHERE vm = old.id;
END;

-- What this daemon is known by in leases.
CREATE TABLE holder (id TEXT NOT NULL) STRICT;
INSERT INTO holder VALUES (lower(hex(randomblob(16))));

-- A VM with no row here is in no bucket, and runs with no lease.
CREATE TABLE leases (
    vm       TEXT PRIMARY KEY,
    bucket   TEXT NOT NULL,
    standing TEXT NOT NULL,
    epoch    INTEGER NOT NULL,
    -- Rises with each start, so that no lease is given up on a state that the VM has left.
    starts   INTEGER NOT NULL DEFAULT 0,
    -- Whether `vm push` gave it up, after which a delete here leaves the VM in the bucket.
    is_pushed INTEGER NOT NULL DEFAULT 0
) STRICT;

-- The VMs and snapshots of which the bucket is yet to hear.
CREATE TABLE replicas (
    subject   TEXT PRIMARY KEY,
    -- For a VM: its latest snapshot, and whether its lease is to be given up.
    snapshot  TEXT,
    hand_over INTEGER NOT NULL DEFAULT 0,
    -- For a snapshot: whether it is to leave the bucket.
    remove    INTEGER NOT NULL DEFAULT 0,
    -- Rises with each change, so that one which comes during a push is not lost.
    version   INTEGER NOT NULL DEFAULT 0,
    -- In Unix ms.
    queued_at INTEGER NOT NULL,
    due_at    INTEGER NOT NULL,
    tries     INTEGER NOT NULL DEFAULT 0,
    error     TEXT
) STRICT;
CREATE INDEX replicas_by_due_at ON replicas (due_at);

-- The layers of each VM's last push. Those that upkeep merges need not be sent again.
CREATE TABLE pushed_layers (
    vm     TEXT NOT NULL,
    bucket TEXT NOT NULL,
    layers TEXT NOT NULL,
    PRIMARY KEY (vm, bucket)
) STRICT;
CREATE TRIGGER vm_takes_pushed_layers AFTER DELETE ON vms BEGIN
    DELETE FROM pushed_layers WHERE vm = old.id;
END;

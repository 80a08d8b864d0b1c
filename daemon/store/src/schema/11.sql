-- For a checkpoint: its label, its reason and what it was taken of, as JSON.
ALTER TABLE snapshots ADD COLUMN checkpoint TEXT;
-- Whether its VM has neither taken a later one nor booted since.
ALTER TABLE snapshots ADD COLUMN is_last    INTEGER NOT NULL DEFAULT 0;
CREATE INDEX snapshots_by_vm ON snapshots (source_vm_id, position);

-- The forks of the races that are under way. A daemon that finds any at its start deletes them.
CREATE TABLE racers (id TEXT PRIMARY KEY) STRICT;

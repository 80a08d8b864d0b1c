//! The schema, as the steps that built it. A step that has been released never changes.

use ramet_base::error::{Error, Result};
use rusqlite::Connection;

const STEPS: &[&str] = &[
    "
    CREATE TABLE vms (
        position    INTEGER PRIMARY KEY,
        id          TEXT NOT NULL UNIQUE,
        name        TEXT UNIQUE,
        folder      TEXT NOT NULL,
        state       TEXT NOT NULL,
        settings    TEXT NOT NULL,
        created_at  TEXT NOT NULL,
        parent_id   TEXT,
        snapshot_id TEXT,
        last_exit   TEXT,
        -- Set while a create or fork is making the VM.
        pending     TEXT
    ) STRICT;
    CREATE INDEX vms_by_state ON vms (state);

    CREATE TABLE snapshots (
        position     INTEGER PRIMARY KEY,
        id           TEXT NOT NULL UNIQUE,
        name         TEXT UNIQUE,
        source_vm_id TEXT NOT NULL,
        has_memory   INTEGER NOT NULL,
        settings     TEXT NOT NULL,
        created_at   TEXT NOT NULL,
        -- 0 while it is being written or removed.
        whole        INTEGER NOT NULL
    ) STRICT;

    -- VM folders that no VM owns. Each is to be removed, with any process that serves it.
    CREATE TABLE scrap (folder TEXT PRIMARY KEY) STRICT;

    CREATE TABLE deleted (
        position INTEGER PRIMARY KEY,
        kind     TEXT NOT NULL,
        id       TEXT NOT NULL,
        name     TEXT
    ) STRICT;
",
    "
    -- From this step on, settings hold an egress policy, which an older release would ignore.
    ALTER TABLE vms ADD COLUMN ports   TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE vms ADD COLUMN traffic TEXT NOT NULL DEFAULT '{}';
    CREATE INDEX vms_with_ports ON vms (position) WHERE ports != '[]';
",
    include_str!("schema/3.sql"),
    include_str!("schema/4.sql"),
    include_str!("schema/5.sql"),
    include_str!("schema/6.sql"),
    include_str!("schema/7.sql"),
    include_str!("schema/8.sql"),
    include_str!("schema/9.sql"),
    include_str!("schema/10.sql"),
    include_str!("schema/11.sql"),
    include_str!("schema/12.sql"),
    include_str!("schema/13.sql"),
];

pub(crate) fn check_known(version: usize) -> Result<()> {
    if version > STEPS.len() {
        return Err(Error::internal(format!(
            "a newer Ramet wrote it (schema {version}; this one knows {}), so use that release",
            STEPS.len()
        )));
    }
    Ok(())
}

pub(crate) fn apply(connection: &mut Connection) -> Result<()> {
    let version: usize = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    check_known(version)?;
    for (index, step) in STEPS.iter().enumerate().skip(version) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(step)?;
        transaction.pragma_update(None, "user_version", index + 1)?;
        transaction.commit()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use ramet_protocol::api::{Persistence, VmState};

    use super::*;
    use crate::database::Database;
    use crate::records::VmRecord;
    use crate::samples::{order_of_eviction, vm};

    #[test]
    fn a_vm_of_the_first_schema_gets_the_default_policy_and_no_ports_and_never_idles() {
        let directory = tempfile::tempdir().unwrap();
        let mut vm = VmRecord { state: VmState::Suspended, ..vm("a") };
        let settings = r#"{"cpus":2,"memoryBytes":536870912,"diskBytes":8589934592,"image":"default","env":{"A":"b 'c'"}}"#;
        let old = Connection::open(directory.path().join("ramet.db")).unwrap();
        old.execute_batch(STEPS[0]).and_then(|()| old.pragma_update(None, "user_version", 1)).unwrap();
        let insert = "INSERT INTO vms (id, name, folder, state, settings, created_at)
                      VALUES (?, 'a', ?, 'suspended', ?, ?)";
        old.execute(insert, [vm.id.as_str(), &vm.folder, settings, &vm.created_at]).unwrap();
        drop(old);

        let database = Database::open(directory.path()).unwrap();
        (vm.settings.life.persistence, vm.used_at) = (Persistence::Persistent {}, 0);
        assert_eq!(database.vm("a").unwrap(), Some(vm));
        assert_eq!(database.vm_counts().unwrap().suspended_count, 1);
        assert!(order_of_eviction(&database).is_empty(), "it was made with no word of eviction");
    }
}

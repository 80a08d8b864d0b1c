//! The table of VMs, and of the folders that they leave behind.

use ramet_base::error::Result;
use ramet_protocol::api::{Name, SnapshotId, VmCounts, VmId, VmState};
use rusqlite::Connection;

use crate::checkpoints;
use crate::columns::{parsed, to_json};
use crate::database::{Database, check_name_is_free};
use crate::deleted::{RecordKind, Tombstone, bury, rank, unbury};
use crate::page::{Page, Wanted, next_position};
use crate::records::VmRecord;
use crate::rows::read_vm;

impl Database {
    pub fn vm(&self, id_or_name: &str) -> Result<Option<VmRecord>> {
        let query = "SELECT * FROM vms WHERE (id = ?1 OR name = ?1) AND NOT hidden";
        Ok(self.rows(query, [id_or_name], read_vm)?.pop())
    }

    pub fn vms(&self, state: Option<VmState>, wanted: &Wanted) -> Result<Page<VmRecord>> {
        let join = |n| {
            format!(
                " JOIN vm_labels l{n} ON l{n}.position = vms.position AND l{n}.key = ? AND l{n}.value = ?"
            )
        };
        let joins: String = (0..wanted.labels.len()).map(join).collect();
        let in_state = if state.is_some() { " AND state = ?" } else { "" };
        let query = format!("SELECT vms.* FROM vms{joins} WHERE NOT hidden{in_state}");
        let position = if joins.is_empty() { "vms.position" } else { "l0.position" };
        let params = wanted.label_params().chain(state.map(|state| state.to_string().into()));
        self.page(&query, position, params, wanted, read_vm)
    }

    pub fn vms_with_ports(&self) -> Result<Vec<VmRecord>> {
        self.rows("SELECT * FROM vms WHERE ports != '[]' ORDER BY position", [], read_vm)
    }

    pub fn running_vms(&self) -> Result<Vec<VmRecord>> {
        Ok(self.vms(Some(VmState::Running), &Wanted::default())?.entries)
    }

    /// The VMs that are still being made, and those that build layers.
    pub fn pending_vms(&self) -> Result<Vec<VmRecord>> {
        self.rows("SELECT * FROM vms WHERE state = 'running' AND pending IS NOT NULL", [], read_vm)
    }

    /// The sleeping VMs with an alarm at or before this Unix second.
    pub fn due_vms(&self, now: u64) -> Result<Vec<VmId>> {
        self.rows("SELECT id FROM vms WHERE wake_at <= ? ORDER BY wake_at", [now], |row| parsed(row, "id"))
    }

    pub fn vm_counts(&self) -> Result<VmCounts> {
        let counts: Vec<(String, u64)> =
            self.rows("SELECT state, count FROM vm_counts", [], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let of = |wanted| counts.iter().find(|(state, _)| state == wanted).map_or(0, |(_, count)| *count);
        Ok(VmCounts {
            total_count: counts.iter().map(|(_, count)| count).sum(),
            running_count: of("running"),
            suspended_count: of("suspended"),
            stopped_count: of("stopped"),
            starting_count: of("starting"),
        })
    }

    /// Adds all or none, as pending.
    pub fn add_vms(&self, vms: &[VmRecord]) -> Result<()> {
        self.write(|connection| vms.iter().try_for_each(|vm| add(connection, vm)))
    }

    /// As [`Self::add_vms`], with all that [`Self::finish_vms`] would store, and with the first one's id as the mark
    /// that they belong together.
    pub fn add_batch(&self, vms: &[VmRecord]) -> Result<()> {
        self.write(|connection| {
            for vm in vms {
                add(connection, vm).and_then(|()| save(connection, vm))?;
                let mut mark = connection.prepare_cached("UPDATE vms SET pending = ? WHERE id = ?")?;
                mark.execute([vms[0].id.as_str(), vm.id.as_str()])?;
            }
            Ok(())
        })
    }

    /// What [`Self::add_batch`] has added, and is still pending.
    pub fn pending_batches(&self) -> Result<Vec<Vec<VmRecord>>> {
        let pending = "FROM vms WHERE state = 'running' AND pending";
        let marks: Vec<String> =
            self.rows(&format!("SELECT DISTINCT pending {pending} != ''"), [], |row| row.get(0))?;
        marks
            .iter()
            .map(|mark| self.rows(&format!("SELECT * {pending} = ? ORDER BY position"), [mark], read_vm))
            .collect()
    }

    /// Stores all or none. They are then no longer pending.
    pub fn finish_vms(&self, vms: &[VmRecord]) -> Result<()> {
        self.write(|connection| vms.iter().try_for_each(|vm| finish(connection, vm)))
    }

    pub fn save_vm(&self, vm: &VmRecord) -> Result<()> {
        self.write(|connection| save(connection, vm))
    }

    /// Gives a VM a folder that was garbage until now, and makes garbage of its old one.
    pub fn move_vm(&self, vm: &VmRecord, old_folder: &str) -> Result<()> {
        self.write(|connection| {
            connection.execute("UPDATE scrap SET folder = ? WHERE folder = ?", [old_folder, &vm.folder])?;
            save(connection, vm)
        })
    }

    /// Drops VMs that never came to be, and makes garbage of their folders.
    pub fn abandon_vms(&self, vms: &[VmRecord]) -> Result<()> {
        self.write(|connection| vms.iter().try_for_each(|vm| remove(connection, vm)))
    }

    pub fn delete_vm(&self, vm: &VmRecord, eviction: Option<String>) -> Result<()> {
        let record = vm.recipe.as_ref().map(|_| to_json(vm)).transpose()?;
        self.write(|connection| {
            remove(connection, vm)?;
            bury(
                connection,
                RecordKind::Vm,
                vm.name.as_ref(),
                &Tombstone { id: vm.id.to_string(), eviction, record },
            )
        })
    }

    pub fn garbage(&self) -> Result<Vec<String>> {
        self.rows("SELECT folder FROM scrap", [], |row| row.get(0))
    }

    pub fn add_garbage(&self, folder: &str) -> Result<()> {
        self.write(|connection| add_garbage(connection, folder))
    }

    pub fn forget_garbage(&self, folder: &str) -> Result<()> {
        self.write(|connection| {
            Ok(connection.execute("DELETE FROM scrap WHERE folder = ?", [folder]).map(drop)?)
        })
    }
}

pub(crate) fn add(connection: &Connection, vm: &VmRecord) -> Result<()> {
    let insert = "INSERT INTO vms (position, id, name, folder, state, settings, created_at, parent_id,
                                   recipe, hidden, pending)
                  VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, '')";
    check_name_is_free(connection, "vms", vm.name.as_ref())?;
    connection.prepare_cached(insert)?.execute((
        next_position(connection, "vms")?,
        vm.id.as_str(),
        vm.name.as_ref().map(Name::as_str),
        &vm.folder,
        VmState::Running.to_string(),
        to_json(&vm.settings)?,
        &vm.created_at,
        vm.parent_id.as_ref().map(VmId::as_str),
        &vm.recipe,
        vm.hidden,
    ))?;
    Ok(())
}

pub(crate) fn finish(connection: &Connection, vm: &VmRecord) -> Result<()> {
    save(connection, vm)?;
    connection.prepare_cached("UPDATE vms SET pending = NULL WHERE id = ?")?.execute([vm.id.as_str()])?;
    unbury(connection, vm.id.as_str())
}

fn save(connection: &Connection, vm: &VmRecord) -> Result<()> {
    let update =
        "UPDATE vms SET folder = ?, state = ?, settings = ?, snapshot_id = ?, last_exit = ?, ports = ?,
                                 traffic = ?, rank = ?, used_at = ?, alarms = ?, wake_at = ?, interrupted = ?
                  WHERE id = ?";
    connection.prepare_cached(update)?.execute((
        &vm.folder,
        vm.state.to_string(),
        to_json(&vm.settings)?,
        vm.snapshot_id.as_ref().map(SnapshotId::as_str),
        vm.last_exit.as_ref().map(to_json).transpose()?,
        to_json(&vm.ports)?,
        to_json(&vm.traffic)?,
        rank(vm.settings.life.persistence).filter(|_| vm.state != VmState::Running),
        vm.used_at,
        to_json(&vm.alarms)?,
        vm.alarms.first().filter(|_| vm.is_asleep()),
        vm.interrupted,
        vm.id.as_str(),
    ))?;
    Ok(())
}

fn remove(connection: &Connection, vm: &VmRecord) -> Result<()> {
    connection.execute("DELETE FROM vms WHERE id = ?", [vm.id.as_str()])?;
    checkpoints::hide_all(connection, &vm.id)?;
    add_garbage(connection, &vm.folder)
}

fn add_garbage(connection: &Connection, folder: &str) -> Result<()> {
    connection.execute("INSERT OR IGNORE INTO scrap (folder) VALUES (?)", [folder])?;
    Ok(())
}

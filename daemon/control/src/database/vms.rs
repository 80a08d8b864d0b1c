//! The table of VMs, and of the folders that they leave behind.

use ramet_protocol::api::{Name, SnapshotId, VmCounts, VmId, VmState};
use rusqlite::{Connection, Row};

use super::deleted::{bury, rank, unbury};
use super::page::next_position;
use super::{
    Database, Kind, Page, Tombstone, VmRecord, Wanted, check_name_is_free, from_json, optional, parsed,
    to_json, unreadable,
};
use crate::error::Result;

pub(super) fn read(row: &Row) -> rusqlite::Result<VmRecord> {
    Ok(VmRecord {
        id: parsed(row, "id")?,
        name: optional(row, "name", |text| text.parse().ok())?,
        folder: row.get("folder")?,
        state: serde_json::from_value(row.get::<_, String>("state")?.into())
            .map_err(|_| unreadable("state"))?,
        settings: from_json(row, "settings")?,
        created_at: row.get("created_at")?,
        parent_id: optional(row, "parent_id", |text| text.parse().ok())?,
        snapshot_id: optional(row, "snapshot_id", |text| text.parse().ok())?,
        last_exit: optional(row, "last_exit", |text| serde_json::from_str(text).ok())?,
        ports: from_json(row, "ports")?,
        traffic: from_json(row, "traffic")?,
        recipe: row.get("recipe")?,
        hidden: row.get("hidden")?,
        used_at: row.get("used_at")?,
        alarms: from_json(row, "alarms")?,
        interrupted: row.get("interrupted")?,
    })
}

impl Database {
    pub fn vm(&self, id_or_name: &str) -> Result<Option<VmRecord>> {
        let query = "SELECT * FROM vms WHERE (id = ?1 OR name = ?1) AND NOT hidden";
        Ok(self.rows(query, [id_or_name], read)?.pop())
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
        self.page(&query, position, params, wanted, read)
    }

    pub fn vms_with_ports(&self) -> Result<Vec<VmRecord>> {
        self.rows("SELECT * FROM vms WHERE ports != '[]' ORDER BY position", [], read)
    }

    pub fn running_vms(&self) -> Result<Vec<VmRecord>> {
        Ok(self.vms(Some(VmState::Running), &Wanted::default())?.entries)
    }

    /// The VMs that are still being made, and those that build layers.
    pub fn pending_vms(&self) -> Result<Vec<VmRecord>> {
        self.rows("SELECT * FROM vms WHERE state = 'running' AND pending IS NOT NULL", [], read)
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
            .map(|mark| self.rows(&format!("SELECT * {pending} = ? ORDER BY position"), [mark], read))
            .collect()
    }

    /// Stores all or none. They are then no longer pending.
    pub fn finish_vms(&self, vms: &[VmRecord]) -> Result<()> {
        self.write(|connection| vms.iter().try_for_each(|vm| finish(connection, vm)))
    }

    pub fn save_vm(&self, vm: &VmRecord) -> Result<()> {
        self.write(|connection| save(connection, vm))
    }

    /// Gives a VM a folder that was scrap until now, and makes scrap of its old one.
    pub fn move_vm(&self, vm: &VmRecord, old_folder: &str) -> Result<()> {
        self.write(|connection| {
            connection.execute("UPDATE scrap SET folder = ? WHERE folder = ?", [old_folder, &vm.folder])?;
            save(connection, vm)
        })
    }

    /// Drops VMs that never came to be, and makes scrap of their folders.
    pub fn abandon_vms(&self, vms: &[VmRecord]) -> Result<()> {
        self.write(|connection| vms.iter().try_for_each(|vm| remove(connection, vm)))
    }

    pub fn delete_vm(&self, vm: &VmRecord, eviction: Option<String>) -> Result<()> {
        let record = vm.recipe.as_ref().map(|_| to_json(vm)).transpose()?;
        self.write(|connection| {
            remove(connection, vm)?;
            bury(
                connection,
                Kind::Vm,
                vm.name.as_ref(),
                &Tombstone { id: vm.id.to_string(), eviction, record },
            )
        })
    }

    pub fn scrap(&self) -> Result<Vec<String>> {
        self.rows("SELECT folder FROM scrap", [], |row| row.get(0))
    }

    pub fn add_scrap(&self, folder: &str) -> Result<()> {
        self.write(|connection| add_scrap(connection, folder))
    }

    pub fn forget_scrap(&self, folder: &str) -> Result<()> {
        self.write(|connection| {
            Ok(connection.execute("DELETE FROM scrap WHERE folder = ?", [folder]).map(drop)?)
        })
    }
}

pub(super) fn add(connection: &Connection, vm: &VmRecord) -> Result<()> {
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

pub(super) fn finish(connection: &Connection, vm: &VmRecord) -> Result<()> {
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
    super::checkpoints::hide_all(connection, &vm.id)?;
    add_scrap(connection, &vm.folder)
}

fn add_scrap(connection: &Connection, folder: &str) -> Result<()> {
    connection.execute("INSERT OR IGNORE INTO scrap (folder) VALUES (?)", [folder])?;
    Ok(())
}

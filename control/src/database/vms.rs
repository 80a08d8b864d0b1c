//! The records of VMs, and of the folders that they leave behind.

use ramet_protocol::api::{LastExit, Name, Port, SnapshotId, Traffic, Vm, VmCounts, VmId, VmState};
use rusqlite::{Connection, Row};

use super::{
    Database, Settings, check_name_is_free, from_json, now, optional, parsed, remember_deletion, to_json,
    unreadable,
};
use crate::error::Result;
use crate::ports::Published;
use crate::random;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VmRecord {
    pub id: VmId,
    pub name: Option<Name>,
    pub folder: String,
    /// Running from before the VM's process is started until after it has ended, so that recovery
    /// need look only at these.
    pub state: VmState,
    pub settings: Settings,
    pub created_at: String,
    pub parent_id: Option<VmId>,
    pub snapshot_id: Option<SnapshotId>,
    pub last_exit: Option<LastExit>,
    pub ports: Vec<Published>,
    /// Of the VM's processes that have ended.
    pub traffic: Traffic,
}

impl VmRecord {
    pub fn new(name: Option<Name>, settings: Settings) -> Result<Self> {
        let id = VmId::from_random(random()?);
        Ok(Self {
            folder: id.to_string(),
            id,
            name,
            state: VmState::Running,
            settings,
            created_at: now(),
            parent_id: None,
            snapshot_id: None,
            last_exit: None,
            ports: Vec::new(),
            traffic: Traffic::default(),
        })
    }

    /// What messages call the VM, and its host name.
    pub fn label(&self) -> &str {
        self.name.as_ref().map_or(self.id.as_str(), Name::as_str)
    }

    pub fn into_api(self, pid: Option<u32>, ports: Vec<Port>) -> Vm {
        let Settings { cpus, memory_bytes, disk_bytes, image, env, policy } = self.settings;
        Vm {
            id: self.id,
            name: self.name,
            state: self.state,
            ports,
            domains: Vec::new(),
            cpus,
            memory_bytes,
            disk_bytes,
            image,
            env,
            network: policy,
            traffic: self.traffic,
            created_at: self.created_at,
            parent_id: self.parent_id,
            snapshot_id: self.snapshot_id,
            vm_instance_id: self.folder,
            pid,
            last_exit: self.last_exit,
        }
    }

    fn read(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self {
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
        })
    }
}

impl Database {
    pub fn vm(&self, id_or_name: &str) -> Result<Option<VmRecord>> {
        Ok(self.rows("SELECT * FROM vms WHERE id = ?1 OR name = ?1", [id_or_name], VmRecord::read)?.pop())
    }

    pub fn deleted_vm(&self, id_or_name: &str) -> Result<Option<VmId>> {
        self.deleted("vm", id_or_name)
    }

    pub fn vms(&self) -> Result<Vec<VmRecord>> {
        self.rows("SELECT * FROM vms ORDER BY position", [], VmRecord::read)
    }

    pub fn vms_with_ports(&self) -> Result<Vec<VmRecord>> {
        self.rows("SELECT * FROM vms WHERE ports != '[]' ORDER BY position", [], VmRecord::read)
    }

    pub fn running_vms(&self) -> Result<Vec<VmId>> {
        self.rows("SELECT id FROM vms WHERE state = 'running'", [], |row| parsed(row, "id"))
    }

    /// The VMs that are still being made, each with the boot id that it was added under.
    pub fn pending_vms(&self) -> Result<Vec<(VmRecord, String)>> {
        let query = "SELECT * FROM vms WHERE state = 'running' AND pending IS NOT NULL";
        self.rows(query, [], |row| Ok((VmRecord::read(row)?, row.get("pending")?)))
    }

    pub fn vm_counts(&self) -> Result<VmCounts> {
        let query = "SELECT count(*), count(*) FILTER (WHERE state = 'running' AND pending IS NULL),
                            count(*) FILTER (WHERE state = 'suspended'),
                            count(*) FILTER (WHERE state = 'stopped'), count(pending)
                     FROM vms";
        let read = |row: &Row| {
            Ok(VmCounts {
                total_count: row.get(0)?,
                running_count: row.get(1)?,
                suspended_count: row.get(2)?,
                stopped_count: row.get(3)?,
                starting_count: row.get(4)?,
            })
        };
        Ok(self.rows(query, [], read)?.pop().unwrap_or_default())
    }

    /// Adds all or none, as pending.
    pub fn add_vms(&self, vms: &[VmRecord], boot_id: &str) -> Result<()> {
        let insert =
            "INSERT INTO vms (id, name, folder, state, settings, created_at, parent_id, snapshot_id, ports,
                              pending)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        self.write(|connection| {
            for vm in vms {
                check_name_is_free(connection, "vms", vm.name.as_ref())?;
                connection.prepare_cached(insert)?.execute((
                    vm.id.as_str(),
                    vm.name.as_ref().map(Name::as_str),
                    &vm.folder,
                    vm.state.to_string(),
                    to_json(&vm.settings)?,
                    &vm.created_at,
                    vm.parent_id.as_ref().map(VmId::as_str),
                    vm.snapshot_id.as_ref().map(SnapshotId::as_str),
                    to_json(&vm.ports)?,
                    boot_id,
                ))?;
            }
            Ok(())
        })
    }

    /// Stores all or none. They are then no longer pending.
    pub fn save_vms(&self, vms: &[VmRecord]) -> Result<()> {
        self.write(|connection| vms.iter().try_for_each(|vm| save(connection, vm)))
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

    pub fn delete_vm(&self, vm: &VmRecord) -> Result<()> {
        self.write(|connection| {
            remove(connection, vm)?;
            remember_deletion(connection, "vm", vm.id.as_str(), vm.name.as_ref())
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

fn save(connection: &Connection, vm: &VmRecord) -> Result<()> {
    let update =
        "UPDATE vms SET folder = ?, state = ?, settings = ?, snapshot_id = ?, last_exit = ?, ports = ?,
                        traffic = ?, pending = NULL
         WHERE id = ?";
    connection.prepare_cached(update)?.execute((
        &vm.folder,
        vm.state.to_string(),
        to_json(&vm.settings)?,
        vm.snapshot_id.as_ref().map(SnapshotId::as_str),
        vm.last_exit.as_ref().map(to_json).transpose()?,
        to_json(&vm.ports)?,
        to_json(&vm.traffic)?,
        vm.id.as_str(),
    ))?;
    Ok(())
}

fn remove(connection: &Connection, vm: &VmRecord) -> Result<()> {
    connection.execute("DELETE FROM vms WHERE id = ?", [vm.id.as_str()])?;
    add_scrap(connection, &vm.folder)
}

fn add_scrap(connection: &Connection, folder: &str) -> Result<()> {
    connection.execute("INSERT OR IGNORE INTO scrap (folder) VALUES (?)", [folder])?;
    Ok(())
}

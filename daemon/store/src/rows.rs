//! Reading the records of VMs and snapshots from their rows.

use rusqlite::Row;

use crate::columns::{from_json, optional, parsed, unreadable};
use crate::records::{SnapshotRecord, VmRecord};

pub(crate) fn read_vm(row: &Row) -> rusqlite::Result<VmRecord> {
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

pub(crate) fn read_snapshot(row: &Row) -> rusqlite::Result<SnapshotRecord> {
    Ok(SnapshotRecord {
        id: parsed(row, "id")?,
        name: optional(row, "name", |text| text.parse().ok())?,
        source_vm_id: parsed(row, "source_vm_id")?,
        has_memory: row.get("has_memory")?,
        settings: from_json(row, "settings")?,
        created_at: row.get("created_at")?,
        recipe: row.get("recipe")?,
        cache_key: row.get("cache_key")?,
        is_layer: row.get("is_layer")?,
        checkpoint: optional(row, "checkpoint", |text| serde_json::from_str(text).ok())?,
    })
}

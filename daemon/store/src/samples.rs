//! Records and faults for the tests of this crate and those above it.

use ramet_base::random;
use ramet_protocol::api::VmId;

use crate::database::Database;
use crate::records::{Settings, VmRecord};

pub fn vm(name: &str) -> VmRecord {
    let env = [("A".to_owned(), "b 'c'".to_owned())].into();
    let settings = Settings {
        cpus: 2,
        memory_bytes: 1 << 29,
        disk_bytes: 1 << 33,
        image: "default".into(),
        env,
        ..Settings::default()
    };
    VmRecord::new(VmId::from_random(random().unwrap()), Some(name.parse().unwrap()), settings)
}

pub fn order_of_eviction(database: &Database) -> Vec<String> {
    database.evictable(i8::MIN..=i8::MAX).unwrap().into_iter().map(|victim| victim.id).collect()
}

/// While `refused`, every transaction fails at its first event, as if the daemon had died there.
pub fn refuse_events(database: &Database, refused: bool) {
    let refuse =
        "CREATE TEMP TRIGGER refuse BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'refused'); END";
    database.lock().execute_batch(if refused { refuse } else { "DROP TRIGGER refuse" }).unwrap();
}

//! What one VM or snapshot takes of the disk and of memory. Measuring that reads files.

use ramet_base::blocking;
use ramet_base::error::{Error, Result};
use ramet_base::proc::proportional_bytes;
use ramet_protocol::api::{SnapshotId, Usage, VmId};
use ramet_snapshot::{Footprint, Pool};

use crate::state::Core;

/// `None` if there is no such VM or snapshot.
pub async fn measure(core: &Core, id: String) -> Result<Option<Usage>> {
    let (folder, vmm) = if let Ok(vm) = id.parse::<VmId>() {
        (core.database.vm(&id)?.map(|vm| core.home.vm_paths(&vm.folder).dir), core.process(&vm))
    } else if let Ok(snapshot) = id.parse::<SnapshotId>() {
        (core.database.snapshot(&id)?.map(|_| core.home.snapshot(&snapshot)), None)
    } else {
        return Err(Error::bad_request(format!("id: {id:?} is not the id of a VM or a snapshot")));
    };
    let Some(folder) = folder else { return Ok(None) };
    let runner = match vmm {
        Some(vmm) => vmm.read_counters().await.and_then(|status| status.runner_pid),
        None => None,
    };
    let pool = Pool::new(&core.home.pool());
    blocking(move || {
        let Footprint { stored_bytes, unique_bytes } = Footprint::of(&folder, &pool);
        Ok(Some(Usage {
            id,
            stored_bytes,
            unique_bytes,
            resident_bytes: runner.and_then(proportional_bytes),
        }))
    })
    .await
}

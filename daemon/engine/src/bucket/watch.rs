//! Checking regularly that the bucket answers, and that this daemon still has the leases of its running VMs.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ramet_base::error::Result;
use ramet_base::locked;
use ramet_protocol::api::{Code, VmId};
use ramet_protocol::limits::BUCKET_WATCH_SECONDS;
use ramet_store::SuspendCause;
use ramet_store::leases::LeaseState;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::sleep::put_to_sleep;
use crate::state::Core;
use crate::vm_lock::VmLock;

const LEAST_INTERVAL: Duration = Duration::from_secs(1);
const FAILING_INTERVAL: Duration = Duration::from_secs(4);
const AT_ONCE: usize = 8;

pub async fn run(core: Arc<Core>) {
    loop {
        check(&core).await;
        sleep(LEAST_INTERVAL).await;
        let interval = if core.buckets.is_failing() {
            FAILING_INTERVAL
        } else {
            Duration::from_secs(BUCKET_WATCH_SECONDS)
        };
        let _ = timeout(interval - LEAST_INTERVAL, core.buckets.doubted.notified()).await;
    }
}

pub(super) async fn check(core: &Arc<Core>) {
    let health =
        core.buckets.promptly(async { Ok(core.buckets.own_bucket().await?.check().await.map(drop)?) }).await;
    core.buckets.report(health);
    let running: Vec<VmId> = locked(&core.processes).keys().cloned().collect();
    for ids in running.chunks(AT_ONCE) {
        for (id, checked) in ids.iter().zip(join_all(ids.iter().map(|id| check_lease(core, id))).await) {
            match checked {
                Err(error) if error.code == Code::BucketFailed => core.buckets.report(Err(error)),
                Err(error) if error.code != Code::ShuttingDown => {
                    warn!("cannot check the lease of {id}: {error}")
                }
                _ => {}
            }
        }
    }
}

/// Suspends a VM that another daemon has taken by force, which keeps what it did meanwhile.
async fn check_lease(core: &Arc<Core>, id: &VmId) -> Result<()> {
    let Some(record) = core.database.lease(id)?.filter(|record| core.buckets.is_in_own_bucket(record)) else {
        return Ok(());
    };
    if record.standing != LeaseState::Lost && !core.buckets.is_failing() {
        match core
            .buckets
            .promptly(core.buckets.read_own(&core.buckets.own_bucket().await?, id, &record))
            .await
        {
            Err(error) if error.code != Code::WrongState => return Err(error),
            _ => {}
        }
    }
    let is_lost = |core: &Core, id: &VmId| {
        core.database.lease(id).map(|lease| lease.is_some_and(|lease| lease.standing == LeaseState::Lost))
    };
    if !is_lost(core, id)? {
        return Ok(());
    }
    let id = id.clone();
    let fenced = core.spawn(|core| async move {
        let mut lock = VmLock::acquire(&core, id.as_str()).await?;
        if is_lost(&core, &id)? {
            put_to_sleep(&mut lock, Some(SuspendCause::TakenOver)).await
        } else {
            Ok(())
        }
    });
    fenced.await
}

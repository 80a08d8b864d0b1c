//! The time that a guest has for a flush or a shutdown, which grows while it is still writing to its disk.

use std::time::Duration;

use ramet_protocol::limits::MAX_WRITING_FACTOR;
use ramet_protocol::vmm::WRITTEN_BYTES;
use tokio::time::{sleep, timeout};

use super::Vmm;

/// A guest that has written nothing for this part of its time has finished writing.
const QUIET_PARTS: u32 = 10;

impl Vmm {
    /// Returns after `time`, or up to [`MAX_WRITING_FACTOR`] times that if the guest goes on writing.
    pub(super) async fn until_time_is_up(&self, time: Duration) {
        let written = || async { self.read_counters().await?.counters.get(WRITTEN_BYTES).copied() };
        until_quiet(time, written).await
    }
}

async fn until_quiet<F: Future<Output = Option<u64>>>(time: Duration, written: impl Fn() -> F) {
    let quiet = time / QUIET_PARTS;
    let wait = async {
        sleep(time - quiet).await;
        let mut before = written().await;
        loop {
            sleep(quiet).await;
            let now = written().await;
            if now <= before {
                return;
            }
            before = now;
        }
    };
    let _ = timeout(time * MAX_WRITING_FACTOR, wait).await;
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_guest_that_is_still_writing_gets_more_time_but_not_for_ever() {
        for (writes_for, waited) in [(0, 30), (20, 30), (60, 63), (u64::MAX, 300)] {
            let began = Instant::now();
            let written = || async { Some(began.elapsed().as_secs().min(writes_for)) };
            until_quiet(Duration::from_secs(30), written).await;
            assert_eq!(began.elapsed().as_secs(), waited);
        }
    }
}

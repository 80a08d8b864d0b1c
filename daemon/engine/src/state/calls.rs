//! What the engine keeps for the calls of one running guest.

use std::sync::{Arc, Mutex};

use ramet_base::error::{Error, Result};
use ramet_base::locked;
use ramet_protocol::agent::{CallId, Notices, Wait, check_signal_name};
use ramet_protocol::api::VmProgress;
use ramet_protocol::limits::{
    CALL_RATE, GUEST_CHECKPOINT_RATE, GUEST_EVENT_RATE, MAX_OPEN_CALLS, MAX_SIGNAL_DATA_BYTES,
};
use tokio::sync::{Notify, Semaphore, watch};

use super::rate::RateLimiter;

pub struct CallState {
    pub notices: watch::Sender<Notices>,
    pub rate: tokio::sync::Mutex<RateLimiter>,
    /// A permit for each call that is under way.
    pub permits: Arc<Semaphore>,
    pub checkpoints: tokio::sync::Mutex<RateLimiter>,
    pub reports: Mutex<Reports>,
    /// Notified when a signal has been stored for the VM.
    pub signaled: Notify,
}

/// What the guest has reported, and how often that may become an event.
pub struct Reports {
    /// The guest's waits that have no answer yet, oldest first.
    pub waits: Vec<(CallId, Wait)>,
    pub waiting_events: RateLimiter,
    pub progress_events: RateLimiter,
    pub spent_events: RateLimiter,
    /// The newest progress report, if the rate limit has kept it from becoming an event.
    pub unannounced: Option<VmProgress>,
}

impl Default for CallState {
    fn default() -> Self {
        Self {
            notices: watch::Sender::default(),
            rate: RateLimiter::new(CALL_RATE).into(),
            permits: Arc::new(Semaphore::new(MAX_OPEN_CALLS)),
            checkpoints: RateLimiter::new(GUEST_CHECKPOINT_RATE).into(),
            reports: Mutex::new(Reports {
                waits: Vec::new(),
                waiting_events: RateLimiter::new(GUEST_EVENT_RATE),
                progress_events: RateLimiter::new(GUEST_EVENT_RATE),
                spent_events: RateLimiter::new(GUEST_EVENT_RATE),
                unannounced: None,
            }),
            signaled: Notify::new(),
        }
    }
}

impl CallState {
    pub fn is_waiting(&self) -> bool {
        !locked(&self.reports).waits.is_empty()
    }

    /// Puts `text` in the guest's `/run/ramet/notices/NAME`, or with none removes that file. A notice lasts through a
    /// reboot, and ends with the VM's process or the daemon's.
    pub fn set_notice(&self, name: &str, text: Option<String>) {
        self.notices.send_if_modified(|notices| match &text {
            Some(text) => notices.insert(name.into(), text.clone()).as_ref() != Some(text),
            None => notices.remove(name).is_some(),
        });
    }
}

/// Refuses a signal that no guest could be given.
pub fn check_signal(name: &str, data: &str) -> Result<()> {
    check_signal_name(name).map_err(Error::bad_request)?;
    if data.len() > MAX_SIGNAL_DATA_BYTES {
        let message = format!("a signal's data is at most {MAX_SIGNAL_DATA_BYTES} bytes, not {}", data.len());
        return Err(Error::bad_request(message));
    }
    Ok(())
}

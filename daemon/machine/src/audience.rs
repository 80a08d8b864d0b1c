//! Whether any client still waits for a request.
//!
//! Most requests are dropped when their client leaves, which releases their holds on a VM. A request with an
//! idempotency key keeps running, and so does a guarded command. Such a request runs with an [`Audience`],
//! the clients that wait for it. The holds that it takes with [`hold`] keep the VM awake only while that
//! audience is not empty.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use ramet_base::locked;

use tracing::Instrument;

use crate::activity::{Activity, Hold};

tokio::task_local! {
    static CURRENT: Audience;
}

#[derive(Clone, Default)]
pub struct Audience(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    clients: usize,
    holds: Vec<Weak<ClientHold>>,
}

/// Counts as one waiting client until it is dropped.
pub struct Attendance(Audience);

pub struct ClientHold {
    activity: Arc<Activity>,
    /// Absent while the request has no client.
    hold: Mutex<Option<Hold>>,
}

/// The audiences of the running requests by idempotency key, so that a retry can join that of the first try.
#[derive(Default)]
pub struct Audiences(Mutex<HashMap<String, Weak<Mutex<State>>>>);

/// Keeps a VM from idling for as long as the result lives and the present request has a client.
pub fn hold(activity: &Arc<Activity>) -> Arc<ClientHold> {
    let hold = Arc::new(ClientHold { activity: activity.clone(), hold: Mutex::default() });
    match Audience::current() {
        Some(audience) => audience.update(|state| state.holds.push(Arc::downgrade(&hold))),
        None => hold.set_active(true),
    }
    hold
}

impl ClientHold {
    fn set_active(&self, is_active: bool) {
        let mut hold = locked(&self.hold);
        if hold.is_some() != is_active {
            *hold = is_active.then(|| self.activity.hold());
        }
    }
}

impl Audience {
    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    /// Runs `work` with this audience. A task that `work` spawns does not inherit it.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    pub fn attend(&self) -> Attendance {
        self.update(|state| state.clients += 1);
        Attendance(self.clone())
    }

    pub fn has_client(&self) -> bool {
        locked(&self.0).clients > 0
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = locked(&self.0);
        change(&mut state);
        state.holds.retain(|hold| hold.strong_count() > 0);
        for hold in state.holds.iter().filter_map(Weak::upgrade) {
            hold.set_active(state.clients > 0);
        }
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        self.0.update(|state| state.clients -= 1);
    }
}

impl Audiences {
    pub fn of(&self, key: &str) -> Audience {
        let mut all = locked(&self.0);
        all.retain(|_, audience| audience.strong_count() > 0);
        let entry = all.entry(key.to_owned()).or_default();
        let state = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&state);
        Audience(state)
    }
}

/// Runs `work` in a task of its own, which goes on if the caller is dropped. Its audience is that of the
/// present request, or else the caller.
pub async fn outlast<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, tokio::task::JoinError> {
    let inherited = Audience::current();
    let audience = inherited.clone().unwrap_or_default();
    let _attendance = inherited.is_none().then(|| audience.attend());
    tokio::spawn(audience.scope(work).in_current_span()).await
}

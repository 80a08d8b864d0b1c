//! One simulated VMM process, and what a test can make it and its guest do.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ramet_base::clock::unix_millis;
use ramet_protocol::agent::{Answer, Call, CallId, Notices};
use ramet_protocol::net::counter;
use ramet_protocol::vmm::{Exit, State, Status};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::folder;
use crate::guest::{GuestMemory, random_id};

/// A handle on one process. Clones share it, and it can still be read after the process has ended.
#[derive(Clone)]
pub struct Process {
    pub pid: u32,
    pub(crate) dir: PathBuf,
    state: Arc<watch::Sender<ProcessState>>,
}

pub(crate) struct ProcessState {
    pub status: Status,
    pub guest: GuestMemory,
    pub has_ended: bool,
    pub is_stalled: bool,
    pub is_hung: bool,
    /// The host's memory that it holds.
    pub resident_bytes: u64,
    pub failing_routes: HashSet<String>,
    /// The route of each request that it has carried out, but for `GET /vm`.
    pub routes: Vec<String>,
    /// As of `cpu_counted_at`.
    cpu_time: Duration,
    cpu_counted_at: Instant,
}

impl ProcessState {
    pub fn guest_runs(&self) -> bool {
        self.status.state == State::Running && !(self.status.frozen || self.is_stalled || self.has_ended)
    }

    pub fn cpu_time(&self) -> Duration {
        let percent = if self.guest_runs() { self.guest.cpu_percent } else { 0 };
        self.cpu_time + self.cpu_counted_at.elapsed() * percent / 100
    }
}

impl Process {
    pub(crate) fn new(pid: u32, dir: PathBuf) -> Self {
        folder::remove_exit(&dir);
        let state = ProcessState {
            status: Status { pid, ..Status::default() },
            guest: GuestMemory::default(),
            has_ended: false,
            is_stalled: false,
            is_hung: false,
            resident_bytes: 0,
            failing_routes: HashSet::new(),
            routes: Vec::new(),
            cpu_time: Duration::ZERO,
            cpu_counted_at: Instant::now(),
        };
        Self { pid, dir, state: Arc::new(watch::Sender::new(state)) }
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&ProcessState) -> T) -> T {
        read(&self.state.borrow())
    }

    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut ProcessState) -> T) -> T {
        let mut result = None;
        self.state.send_modify(|state| {
            // The change may start or stop the vCPUs.
            state.cpu_time = state.cpu_time();
            state.cpu_counted_at = Instant::now();
            result = Some(change(state));
        });
        result.expect("the change has run")
    }

    pub(crate) async fn until(&self, condition: impl FnMut(&ProcessState) -> bool) {
        // The sender lives as long as `self`.
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    pub(crate) fn run(&self, guest: GuestMemory, state: State) {
        self.change(|process| {
            process.guest = guest;
            process.status.state = state;
            process.status.runner_pid = Some(self.pid + 1);
        });
    }

    /// Ends it, with this reason in its folder.
    pub fn exit(&self, exit: Exit) {
        if !self.has_ended() {
            // A process that never had a VM may have no folder.
            let _ = folder::write_exit(&self.dir, exit);
            self.vanish();
        }
    }

    /// Ends it as SIGKILL or a power cut does, with no reason in its folder.
    pub fn vanish(&self) {
        self.change(|state| state.has_ended = true);
    }

    pub fn has_ended(&self) -> bool {
        self.read(|state| state.has_ended)
    }

    /// While it is stalled, as by SIGSTOP, neither it nor its guest answers.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.change(|state| state.is_stalled = is_stalled);
    }

    /// While its guest is hung, the agent takes no new request. The VMM still answers.
    pub fn set_hung(&self, is_hung: bool) {
        self.change(|state| state.is_hung = is_hung);
    }

    /// From now on it refuses this route, such as `/suspend`, as if the host's disk were full.
    pub fn fail(&self, route: &str) {
        self.change(|state| state.failing_routes.insert(route.to_owned()));
    }

    /// How many requests to this route it has carried out.
    pub fn count(&self, route: &str) -> usize {
        self.read(|state| state.routes.iter().filter(|done| *done == route).count())
    }

    pub fn status(&self) -> Status {
        self.read(|state| state.status.clone())
    }

    /// How much of one CPU the guest uses from now on, whenever it runs.
    pub fn set_cpu_percent(&self, percent: u32) {
        self.change(|state| state.guest.cpu_percent = percent);
    }

    /// How much of the host's memory it holds, until it is paged out.
    pub fn set_resident_bytes(&self, bytes: u64) {
        self.change(|state| state.resident_bytes = bytes);
    }

    /// Has the guest send traffic. Returns how much of it the allowance let through.
    pub fn send(&self, bytes: u64) -> u64 {
        self.change(|ProcessState { status, .. }| {
            let sent = status.counters.entry(counter::SENT_BYTES.into()).or_default();
            let allowed = bytes.min(status.network_allowance.unwrap_or(u64::MAX).saturating_sub(*sent));
            *sent += allowed;
            if allowed > 0 {
                status.counters.insert(counter::LAST_TRAFFIC_UNIX_MILLIS.into(), unix_millis());
            }
            allowed
        })
    }

    /// Sets any of the counters that `docs/reference/vmm.md` lists.
    pub fn set_counter(&self, name: &str, value: u64) {
        self.change(|state| state.status.counters.insert(name.into(), value));
    }

    /// As `ramet-guest keep-awake`.
    pub fn keep_awake(&self, keep_awake: bool) {
        self.change(|state| state.guest.wake_requests.keep_awake = keep_awake);
    }

    /// As `ramet-guest wake-at`.
    pub fn wake_at(&self, unix_seconds: u64) {
        self.change(|state| state.guest.wake_requests.wake_at = Some(unix_seconds));
    }

    /// Puts a text in the guest's memory, by which a test can tell which state a VM has.
    pub fn remember(&self, text: &str) {
        self.change(|state| state.guest.text = text.to_owned());
    }

    pub fn remembered(&self) -> String {
        self.read(|state| state.guest.text.clone())
    }

    /// What the guest has in `/run/ramet/notices`.
    pub fn notices(&self) -> Notices {
        self.read(|state| state.guest.notices.clone())
    }

    /// Has the guest call the daemon, and waits for the answer.
    pub async fn call(&self, call: Call) -> Answer {
        self.answer(self.begin_call(call)).await
    }

    /// The guest repeats the call on each new connection until it is answered, also after a resume.
    pub fn begin_call(&self, call: Call) -> CallId {
        let id = random_id();
        self.change(|state| state.guest.unanswered.insert(id, call));
        id
    }

    /// Panics if the process ends first.
    pub async fn answer(&self, id: CallId) -> Answer {
        self.until(|state| state.has_ended || state.guest.answers.contains_key(&id)).await;
        self.read(|state| state.guest.answers.get(&id).cloned()).expect("the process ended without an answer")
    }
}

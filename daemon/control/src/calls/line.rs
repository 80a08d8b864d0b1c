//! The connection that carries a guest's calls. It is the one that carried the hello, so it costs a start
//! nothing, and no call is heard before the guest knows who it is.

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use ramet_protocol::agent::frame::{self, Frame, HEADER_BYTES};
use ramet_protocol::agent::{Answer, Call, CallId, Failure, FailureCode, Notices, Reply, Request, Wait};
use ramet_protocol::api::{Code, VmId, VmProgress};
use ramet_protocol::limits::{
    CALL_RATE, GUEST_CHECKPOINT_RATE, GUEST_EVENT_RATE, MAX_CALL_BYTES, MAX_OPEN_CALLS,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::pace::Pace;
use super::{Caller, dispatch, progress, waits};
use crate::actor::Actor;
use crate::database::VmRecord;
use crate::error::{Result, one_line};
use crate::vmm::Vmm;
use crate::{Daemon, locked, log};

/// What the daemon holds for the calls of one VM's process.
pub struct Line {
    owner: watch::Sender<Option<Owner>>,
    notices: watch::Sender<Notices>,
    calls: tokio::sync::Mutex<Pace>,
    /// One for each call under way.
    places: Arc<Semaphore>,
    pub(super) checkpoints: tokio::sync::Mutex<Pace>,
    pub(super) state: Mutex<State>,
    /// Told when a signal has come.
    pub(super) news: Notify,
}

pub(super) struct State {
    /// Those that have no answer yet, oldest first.
    pub waits: Vec<(CallId, Wait)>,
    pub waiting_events: Pace,
    pub progress_events: Pace,
    pub spent_events: Pace,
    pub unannounced: Option<VmProgress>,
}

#[derive(Clone)]
struct Owner {
    daemon: Weak<Daemon>,
    vm: VmId,
    is_builder: bool,
}

type Outcome = (CallId, Result<Option<Answer>>);

impl Default for Line {
    fn default() -> Self {
        Self {
            owner: watch::Sender::default(),
            notices: watch::Sender::default(),
            calls: Pace::new(CALL_RATE).into(),
            places: Arc::new(Semaphore::new(MAX_OPEN_CALLS)),
            checkpoints: Pace::new(GUEST_CHECKPOINT_RATE).into(),
            state: Mutex::new(State {
                waits: Vec::new(),
                waiting_events: Pace::new(GUEST_EVENT_RATE),
                progress_events: Pace::new(GUEST_EVENT_RATE),
                spent_events: Pace::new(GUEST_EVENT_RATE),
                unannounced: None,
            }),
            news: Notify::new(),
        }
    }
}

impl Line {
    /// No call is heard before this. A rollback's process, for one, runs before it is the VM's.
    pub fn open(&self, daemon: &Arc<Daemon>, vm: &VmRecord) {
        let owner = Owner { daemon: Arc::downgrade(daemon), vm: vm.id.clone(), is_builder: vm.hidden };
        self.owner.send_replace(Some(owner));
    }

    pub fn is_waiting(&self) -> bool {
        !locked(&self.state).waits.is_empty()
    }

    pub(super) fn set_notice(&self, name: &str, text: Option<String>) {
        self.notices.send_if_modified(|notices| match &text {
            Some(text) => notices.insert(name.into(), text.clone()).as_ref() != Some(text),
            None => notices.remove(name).is_some(),
        });
    }
}

/// Returns when the connection has ended, or the guest has broken the protocol.
pub async fn attend(vmm: &Arc<Vmm>, stream: UnixStream) {
    let owner =
        vmm.line.owner.subscribe().wait_for(Option::is_some).await.ok().and_then(|owner| owner.clone());
    let Some(Owner { daemon, vm, is_builder }) = owner else { return };
    let Some(daemon) = daemon.upgrade() else { return };
    let caller = Caller { daemon, vm, vmm: vmm.clone(), is_builder };
    let _ = Actor::Guest.does(converse(&caller, Link { stream, inbox: Vec::new() })).await;
    locked(&vmm.line.state).waits.clear();
}

async fn converse(caller: &Caller, mut link: Link) -> io::Result<()> {
    let line = &caller.vmm.line;
    let mut notices = line.notices.subscribe();
    let first = Request::Calls { notices: notices.borrow_and_update().clone() };
    link.send(&first).await?;
    let Reply::Waits { ids } = link.receive().await? else { return Ok(()) };
    caller.daemon.database.keep_waits(&caller.vm, &ids).unwrap_or_else(log);
    let mut under_way = FuturesUnordered::new();
    loop {
        while let Some((id, answer)) = waits::next_answer(caller) {
            link.answer((id, answer.map(Some))).await?;
        }
        let delay = [waits::next_timeout(caller), progress::announce(caller)].into_iter().flatten().min();
        tokio::select! {
            received = link.receive() => {
                let Reply::Call { id, call } = received? else { return Ok(()) };
                line.calls.lock().await.take_in_time().await;
                match begin(caller, id, call).await? {
                    Begun::Over(outcome) => link.answer(outcome).await?,
                    Begun::UnderWay(task) => under_way.push(task),
                }
            }
            Some(outcome) = under_way.next() => link.answer(outcome?).await?,
            Ok(()) = notices.changed() => {
                let request = Request::Notices { notices: notices.borrow_and_update().clone() };
                link.send(&request).await?;
            }
            () = line.news.notified() => {}
            () = sleep(delay.unwrap_or(Duration::ZERO)), if delay.is_some() => {}
        }
    }
}

enum Begun {
    Over(Outcome),
    /// It goes on if the connection ends, so that its answer is there when the call comes again.
    UnderWay(JoinHandle<Outcome>),
}

async fn begin(caller: &Caller, id: CallId, call: Call) -> io::Result<Begun> {
    let place = caller.vmm.line.places.clone().acquire_owned().await.map_err(io::Error::other)?;
    let caller = caller.clone();
    let mut work = Box::pin(Actor::Guest.does(async move {
        let _place = place;
        (id, dispatch(&caller, id, call).await)
    }));
    Ok(work.as_mut().now_or_never().map_or_else(|| Begun::UnderWay(tokio::spawn(work)), Begun::Over))
}

struct Link {
    stream: UnixStream,
    inbox: Vec<u8>,
}

impl Link {
    /// Loses nothing if it is dropped.
    async fn receive(&mut self) -> io::Result<Reply> {
        loop {
            if let Some((header, rest)) = self.inbox.split_first_chunk() {
                let (kind, length) = frame::parse_header(*header)?;
                if length > MAX_CALL_BYTES {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                if let Some(payload) = rest.get(..length).map(<[u8]>::to_vec) {
                    self.inbox.drain(..HEADER_BYTES + length);
                    return Frame { kind, payload }.message();
                }
            }
            if self.stream.read_buf(&mut self.inbox).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    async fn send(&mut self, request: &Request) -> io::Result<()> {
        self.stream.write_all(&frame::message(request)?).await
    }

    async fn answer(&mut self, (id, outcome): Outcome) -> io::Result<()> {
        let answer = match outcome {
            Ok(Some(answer)) => answer,
            // The next daemon is asked again.
            Err(error) if error.code != Code::ShuttingDown => {
                Answer::Failed(Failure::new(FailureCode::Internal, one_line(&error.message)))
            }
            _ => return Ok(()),
        };
        self.send(&Request::Answer { id, answer }).await
    }
}

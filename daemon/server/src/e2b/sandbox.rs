//! The table of sandboxes, and a sandbox's life. While it runs its VM has no idle timeout, so only its own timeout
//! ends it.
//!
//! Whoever changes a sandbox holds its lock, and does so in [`Sandboxes::batch`]. Only a kill takes no lock.

use std::sync::Arc;

use ramet_base::clock::unix_millis;
use ramet_base::config::Config;
use ramet_base::error::{Error, Result};
use ramet_base::locks::{ExclusiveLock, LockTable, SharedLock};
use ramet_engine::{Engine, Outcome, Readiness};
use ramet_protocol::api::{ChangeLife, Code, StartVm, VmId, VmState};
use ramet_protocol::limits::DEFAULT_SANDBOX_SECONDS;
use ramet_store::sandboxes::{SandboxRecord, Terms};
use ramet_store::{Database, VmRecord};

use crate::idempotency::{EarlierTry, KeyLocks, KeyedRequest};

pub struct Sandbox {
    pub record: SandboxRecord,
    pub vm: VmRecord,
}

/// What a pause keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    Memory,
    OnlyDisk,
}

/// A handle on all sandboxes. Clones share them.
#[derive(Clone)]
pub struct Sandboxes {
    /// In a batch, the handle that the engine has lent.
    pub engine: Engine,
    table: Arc<Table>,
}

struct Table {
    database: Arc<Database>,
    locks: LockTable<VmId>,
    keys: KeyLocks,
    /// A paused sandbox's VM gets this, so that it does not run for good if, say, `ramet vm exec` wakes it.
    paused_idle_seconds: u64,
}

impl Sandbox {
    /// `ramet vm suspend` is a pause too. A suspend that Ramet chose has a reason, and is no pause.
    pub fn is_paused(&self) -> bool {
        let was_asked = self.vm.last_exit.as_ref().is_some_and(|exit| exit.message.is_none());
        self.record.paused || (self.vm.state == VmState::Suspended && was_asked)
    }
}

impl EarlierTry for SandboxRecord {
    fn fingerprint(&self) -> Option<&str> {
        self.request.as_ref().map(|(_, fingerprint)| fingerprint.as_str())
    }
}

/// Reading the table.
impl Sandboxes {
    pub fn new(engine: Engine, database: Arc<Database>, config: &Config) -> Self {
        let paused_idle_seconds = config.idle_timeout_seconds.unwrap_or(DEFAULT_SANDBOX_SECONDS);
        let table =
            Table { database, locks: LockTable::default(), keys: KeyLocks::default(), paused_idle_seconds };
        Self { engine, table: Arc::new(table) }
    }

    pub fn record(&self, id: &str) -> Result<Option<SandboxRecord>> {
        self.table.database.sandbox(id)
    }

    /// Nothing if its VM has just been deleted.
    pub fn with_vm(&self, record: SandboxRecord) -> Result<Option<Sandbox>> {
        Ok(self.engine.find_vm_record(record.id.as_str())?.map(|vm| Sandbox { record, vm }))
    }

    pub fn find(&self, id: &str) -> Result<Option<Sandbox>> {
        match self.record(id)? {
            Some(record) => self.with_vm(record),
            None => Ok(None),
        }
    }

    pub fn get(&self, id: &str) -> Result<Sandbox> {
        self.find(id)?.ok_or_else(|| missing(id))
    }

    /// Up to `limit` that follow a position, each with its own position.
    pub fn page(
        &self,
        after: Option<i64>,
        newest_first: bool,
        limit: u32,
    ) -> Result<Vec<(i64, SandboxRecord)>> {
        self.table.database.sandboxes(after, newest_first, limit)
    }

    /// Those that run, or would resume for a request.
    pub fn reachable(&self) -> Result<Vec<VmId>> {
        self.table.database.reachable_sandboxes()
    }

    /// Those whose time is up, whether or not their VM was made.
    pub fn due(&self) -> Result<Vec<VmId>> {
        self.table.database.due_sandboxes(unix_millis())
    }
}

/// Locks and batches.
impl Sandboxes {
    pub async fn lock(&self, id: &VmId) -> ExclusiveLock {
        self.table.locks.exclusive(id).await
    }

    /// Keeps every change but a kill out.
    pub async fn lock_shared(&self, id: &VmId) -> SharedLock {
        self.table.locks.shared(id).await
    }

    /// For a create. Also returns the sandbox that an earlier try has made; see [`KeyLocks::claim`].
    pub async fn claim(&self, request: &KeyedRequest) -> Result<(ExclusiveLock, Option<SandboxRecord>)> {
        self.table.keys.claim(request, |key| self.table.database.sandbox_of_request(key)).await
    }

    /// As [`Engine::batch`]. The calls must be made on the handle that `work` is given.
    pub async fn batch<T, F>(&self, work: impl FnOnce(Self) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.engine.batch(|engine| work(Self { engine, table: self.table.clone() })).await
    }

    /// Runs `change` in a batch, with the sandbox's lock.
    pub async fn change<T, F>(
        &self,
        id: String,
        change: impl FnOnce(Self, Sandbox) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        self.batch(|sandboxes| async move {
            let id: VmId = id.parse().map_err(|_| missing(&id))?;
            let _lock = sandboxes.lock(&id).await;
            let sandbox = sandboxes.get(id.as_str())?;
            change(sandboxes, sandbox).await
        })
        .await
    }
}

/// Changes.
impl Sandboxes {
    /// Makes sandboxes of the VMs that `make` gives these ids. Their time starts when it is done.
    pub async fn make<T>(
        &self,
        ids: &[VmId],
        terms: &Terms,
        request: Option<KeyedRequest>,
        make: impl Future<Output = Result<T>>,
    ) -> Result<Vec<Sandbox>> {
        let mut locks = Vec::new();
        for id in ids {
            locks.push(self.lock(id).await);
        }
        let record = |id: &VmId| {
            self.table.database.save_sandbox(&SandboxRecord {
                id: id.clone(),
                started_at: unix_millis(),
                ends_at: from_now(terms.timeout_seconds),
                paused: false,
                request: request.clone().map(|request| (request.key, request.fingerprint)),
                terms: terms.clone(),
            })
        };
        // First, so that a daemon that dies half way leaves no VM without a timeout.
        ids.iter().try_for_each(record)?;
        if let Err(error) = make.await {
            ids.iter().try_for_each(|id| self.forget(id))?;
            return Err(error);
        }
        for id in ids {
            // A fork of a paused sandbox has inherited its idle timeout.
            self.set_idle_timeout(id, None).await?;
        }
        ids.iter().try_for_each(record)?;
        self.table.database.sync().await?;
        ids.iter().map(|id| self.get(id.as_str())).collect()
    }

    pub async fn set_timeout(&self, sandbox: Sandbox, seconds: u64) -> Result<()> {
        if sandbox.is_paused() {
            let message =
                format!("{} is paused, and so has no timeout; connect to it with one", sandbox.vm.id);
            return Err(Error::new(Code::WrongState, message));
        }
        self.save(&SandboxRecord { ends_at: from_now(seconds), ..sandbox.record }).await
    }

    pub async fn pause(&self, Sandbox { record, vm }: Sandbox, keep: Keep) -> Result<()> {
        self.save(&as_paused(record.clone())).await?;
        let paused = self.put_to_rest(&vm, keep).await;
        if !self.forget_if_killed(&vm.id)? && paused.is_err() {
            self.save(&record).await?;
            self.set_idle_timeout(&vm.id, None).await?;
        }
        paused
    }

    /// Leaves it running for at least this long. Only a paused one is booted for `from_disk`.
    pub async fn resume(&self, sandbox: Sandbox, seconds: u64, from_disk: bool) -> Result<Sandbox> {
        let was_paused = sandbox.is_paused();
        let Sandbox { record, vm } = sandbox;
        let start = StartVm { discard_memory: from_disk && was_paused, ..StartVm::default() };
        self.engine.start_vm(vm.id.as_str(), start, Readiness::Signal).await?;
        let least = if was_paused { 0 } else { record.ends_at };
        self.save(&SandboxRecord { paused: false, ends_at: from_now(seconds).max(least), ..record }).await?;
        self.set_idle_timeout(&vm.id, None).await?;
        self.get(vm.id.as_str())
    }

    /// The suspend of Ramet's own API, for any VM. If that is a sandbox, it is paused from then on, and so outlives
    /// its timeout whatever wakes it next. This makes its own batch, and takes the lock itself.
    pub async fn suspend_vm(&self, vm: String) -> Result<Outcome> {
        self.batch(|sandboxes| async move {
            let id = sandboxes.engine.vm_record(&vm)?.id;
            if sandboxes.record(id.as_str())?.is_none() {
                return sandboxes.engine.suspend(id.as_str()).await;
            }
            let _lock = sandboxes.lock(&id).await;
            let Some(record) = sandboxes.record(id.as_str())?.filter(|record| !record.paused) else {
                return sandboxes.engine.suspend(id.as_str()).await;
            };
            let idle_timeout_seconds = Some(Some(sandboxes.table.paused_idle_seconds));
            let life = ChangeLife { idle_timeout_seconds, ..ChangeLife::default() };
            let outcome = sandboxes.engine.suspend_and_change_life(id.as_str(), life).await?;
            if !outcome.deleted {
                sandboxes.save(&as_paused(record)).await?;
                sandboxes.forget_if_killed(&id)?;
            }
            Ok(outcome)
        })
        .await
    }

    /// Removes a row that has no VM.
    pub fn forget(&self, id: &VmId) -> Result<()> {
        self.table.database.forget_sandbox(id)
    }

    /// A kill takes no lock, so it may have come just before a save, which has then made the row again.
    fn forget_if_killed(&self, id: &VmId) -> Result<bool> {
        let is_killed = self.engine.find_vm_record(id.as_str())?.is_none();
        if is_killed {
            self.forget(id)?;
        }
        Ok(is_killed)
    }

    async fn put_to_rest(&self, vm: &VmRecord, keep: Keep) -> Result<()> {
        self.set_idle_timeout(&vm.id, Some(self.table.paused_idle_seconds)).await?;
        match (vm.state, keep) {
            (VmState::Stopped, _) | (VmState::Suspended, Keep::Memory) => Ok(()),
            (_, Keep::Memory) => self.engine.suspend(vm.id.as_str()).await.map(drop),
            (_, Keep::OnlyDisk) => self.engine.stop(vm.id.as_str()).await.map(drop),
        }
    }

    async fn save(&self, record: &SandboxRecord) -> Result<()> {
        self.table.database.save_sandbox(record)?;
        self.table.database.sync().await
    }

    async fn set_idle_timeout(&self, id: &VmId, seconds: Option<u64>) -> Result<()> {
        let life = ChangeLife { idle_timeout_seconds: Some(seconds), ..ChangeLife::default() };
        self.engine.change_life(id.as_str(), life).await
    }
}

fn as_paused(record: SandboxRecord) -> SandboxRecord {
    SandboxRecord { paused: true, ends_at: unix_millis(), ..record }
}

fn from_now(seconds: u64) -> u64 {
    unix_millis() + seconds * 1000
}

fn missing(id: &str) -> Error {
    Error::new(Code::VmNotFound, format!("there is no sandbox {id:?}"))
}

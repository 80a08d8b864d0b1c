//! The simulated host: its memory and its processes, behind the traits that the daemon uses.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use ramet_base::error::{Error, Result};
use ramet_base::layout::VmPaths;
use ramet_base::locked;
use ramet_base::locks::Overtaking;
use ramet_base::proc::{HostMemory, ProcessMemory};
use ramet_machine::{Connection, Connector, Hypervisor, VmmProcess};
use ramet_protocol::agent::Request;
use ramet_protocol::api::VmId;
use ramet_protocol::size::GIB;
use ramet_protocol::vmm::State;

use crate::agent::{self, CustomAgent};
use crate::process::Process;
use crate::routes;
use crate::stream::AgentStream;

/// Above every pid that Linux gives out, so that none is ever taken for a real process.
const FIRST_PID: u32 = 1 << 23;
const CONNECTION_BUFFER_BYTES: usize = 256 << 10;

/// Clones share the host. By default it has 64 GiB of memory, all of it free.
#[derive(Clone)]
pub struct Simulator(Arc<Mutex<HostState>>);

struct HostState {
    processes: Vec<Process>,
    /// By the name of the VM's folder.
    agents: HashMap<String, Arc<CustomAgent>>,
    total_bytes: u64,
    used_by_others: u64,
}

/// A process as the daemon holds it.
struct Attached {
    simulator: Simulator,
    process: Process,
}

impl Default for Simulator {
    fn default() -> Self {
        let state = HostState {
            processes: Vec::new(),
            agents: HashMap::new(),
            total_bytes: 64 * GIB,
            used_by_others: 0,
        };
        Self(Arc::new(Mutex::new(state)))
    }
}

impl Simulator {
    /// What is available is the rest, less what the processes hold.
    pub fn set_host_memory(&self, total_bytes: u64, used_by_others: u64) {
        let mut host = locked(&self.0);
        host.total_bytes = total_bytes;
        host.used_by_others = used_by_others;
    }

    /// The processes that have not ended, oldest first.
    pub fn processes(&self) -> Vec<Process> {
        locked(&self.0).processes.iter().filter(|process| !process.has_ended()).cloned().collect()
    }

    /// The process that runs in the VM folder of this name, if one does.
    pub fn process(&self, folder: &str) -> Option<Process> {
        self.processes().into_iter().find(|process| process.dir.ends_with(folder))
    }

    /// Gives the VM in this folder an agent of the test's own, for all connections from now on. At the first request
    /// that `accepts`, `serve` gets it with the rest of the connection, and is dropped if the process ends. The
    /// simulated agent answers the requests before that.
    pub fn set_agent<F>(
        &self,
        folder: &str,
        accepts: fn(&Request) -> bool,
        serve: impl Fn(Request, AgentStream) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        let agent =
            CustomAgent { accepts, serve: Box::new(move |request, stream| Box::pin(serve(request, stream))) };
        locked(&self.0).agents.insert(folder.to_owned(), Arc::new(agent));
    }

    pub(crate) fn add_process(&self, dir: PathBuf) -> Process {
        let mut host = locked(&self.0);
        // The next pid is its runner's.
        let process = Process::new(FIRST_PID + 2 * host.processes.len() as u32, dir);
        host.processes.push(process.clone());
        process
    }

    fn attached(&self, process: Process) -> Arc<dyn VmmProcess> {
        Arc::new(Attached { simulator: self.clone(), process })
    }
}

impl Hypervisor for Simulator {
    fn spawn<'a>(
        &'a self,
        paths: &'a VmPaths,
        _snapshot: Option<&'a Path>,
        _overtaking: &'a Overtaking<VmId>,
    ) -> BoxFuture<'a, Result<Arc<dyn VmmProcess>>> {
        Box::pin(async move {
            if self.processes().iter().any(|process| process.dir == paths.dir) {
                return Err(Error::internal("its folder is in use by another process"));
            }
            Ok(self.attached(self.add_process(paths.dir.clone())))
        })
    }

    fn find<'a>(&'a self, paths: &'a VmPaths) -> BoxFuture<'a, Result<Option<Arc<dyn VmmProcess>>>> {
        Box::pin(async move {
            let found = self.processes().into_iter().find(|process| process.dir == paths.dir);
            Ok(found.map(|process| self.attached(process)))
        })
    }

    fn attach(&self, pid: u32, _paths: &VmPaths) -> Result<Arc<dyn VmmProcess>> {
        let found = self.processes().into_iter().find(|process| process.pid == pid);
        found.map(|process| self.attached(process)).ok_or_else(|| Error::internal("its process has ended"))
    }

    fn host_memory(&self) -> Option<HostMemory> {
        let held: u64 =
            self.processes().iter().map(|process| process.read(|state| state.resident_bytes)).sum();
        let host = locked(&self.0);
        let available = host.total_bytes.saturating_sub(host.used_by_others + held);
        Some(HostMemory { total: host.total_bytes, available, shared: 0 })
    }
}

impl Connector for Attached {
    fn connect(&self) -> BoxFuture<'_, io::Result<Connection>> {
        Box::pin(async {
            if self.process.read(|state| state.has_ended || state.status.state == State::Empty) {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            let folder = self.process.dir.file_name().unwrap_or_default().to_string_lossy();
            let custom = locked(&self.simulator.0).agents.get(&*folder).cloned();
            let (daemon_end, agent_end) = tokio::io::duplex(CONNECTION_BUFFER_BYTES);
            tokio::spawn(agent::serve(self.process.clone(), AgentStream(agent_end), custom));
            let (reader, writer) = tokio::io::split(daemon_end);
            Ok(Connection::new(reader, writer))
        })
    }
}

impl VmmProcess for Attached {
    fn pid(&self) -> u32 {
        self.process.pid
    }

    fn request<'a>(
        &'a self,
        _method: &'a str,
        route: &'a str,
        body: Vec<u8>,
    ) -> BoxFuture<'a, io::Result<(u16, Vec<u8>)>> {
        Box::pin(async move {
            // A real answer never comes at once, and other tasks run meanwhile.
            tokio::task::yield_now().await;
            self.process.until(|state| state.has_ended || !state.is_stalled).await;
            if self.process.has_ended() {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            match routes::answer(&self.process, route, &body, |dir| self.simulator.add_process(dir)) {
                Ok(reply) => Ok((200, serde_json::to_vec(&reply)?)),
                Err(failure) => Ok((400, serde_json::to_vec(&failure)?)),
            }
        })
    }

    fn has_ended(&self) -> bool {
        self.process.has_ended()
    }

    fn ended(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.process.until(|state| state.has_ended))
    }

    fn end_by_force(&self) {
        self.process.vanish();
    }

    fn runner_memory(&self, _runner: u32) -> Option<ProcessMemory> {
        self.process.read(|state| {
            (!state.has_ended).then_some(ProcessMemory { private: state.resident_bytes, shared: 0 })
        })
    }

    fn runner_cpu_millis(&self, _runner: u32) -> Option<u64> {
        self.process.read(|state| (!state.has_ended).then(|| state.cpu_time().as_millis() as u64))
    }

    fn vcpu_demand(&self, _runner: u32) -> BoxFuture<'_, Option<Duration>> {
        Box::pin(async { self.process.read(|state| (!state.has_ended).then(|| state.cpu_time())) })
    }
}

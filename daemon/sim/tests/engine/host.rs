//! A data directory with a simulated hypervisor, and engines on it.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use ramet_access::Access;
use ramet_base::clock;
use ramet_base::config::Config;
use ramet_base::error::Result;
use ramet_base::home::Home;
use ramet_base::progress::Progress;
use ramet_engine::{CreateOptions, Engine, Readiness, Services};
use ramet_protocol::agent::Exec;
use ramet_protocol::api::{Code, EventKind, ForkVm, Snapshot, StartVm, Vm, VmState};
use ramet_sim::{Process, Simulator, fixtures};
use ramet_store::{Attempt, Database, VmRecord, Wanted};
use serde_json::{Value, json};
use tokio::time::{Instant, advance, sleep};

/// All that outlives a daemon.
#[derive(Clone)]
pub struct Site {
    pub home: Home,
    pub database: Arc<Database>,
    pub simulator: Simulator,
    pub config: Arc<Config>,
    _dir: Arc<tempfile::TempDir>,
}

/// An engine, and its site.
pub struct Host {
    pub engine: Engine,
    site: Site,
}

impl Site {
    /// `config` is the text of its `config.toml`.
    pub fn new(config: &str) -> Self {
        // In RAM, a flush takes no time.
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let home = Home::at(dir.path()).unwrap();
        home.create_layout().unwrap();
        Self {
            database: Arc::new(Database::open(home.path()).unwrap()),
            home,
            simulator: Simulator::default(),
            config: Arc::new(Config::parse(config).unwrap()),
            _dir: Arc::new(dir),
        }
    }

    /// An engine that does only what it is asked.
    pub fn passive_engine(&self) -> Host {
        self.passive_engine_on(ramet_base::host::Host::default())
    }

    pub fn passive_engine_on(&self, host: ramet_base::host::Host) -> Host {
        let engine = Engine::new(Services {
            home: self.home.clone(),
            config: self.config.clone(),
            host: Arc::new(host),
            database: self.database.clone(),
            access: Access::new(self.database.clone()),
            hypervisor: Arc::new(self.simulator.clone()),
        });
        Host { engine, site: self.clone() }
    }

    /// An engine that has recovered, and whose policies run. The site gets a snapshot `base`.
    pub async fn start_engine(&self) -> Host {
        if self.database.snapshot("base").unwrap().is_none() {
            fixtures::add_snapshot(&self.home, &self.database, "base");
        }
        let host = self.passive_engine();
        host.engine.recover().await.unwrap().await.unwrap();
        host.engine.start();
        host
    }

    pub fn add_vm(&self, name: &str, state: VmState) -> VmRecord {
        let vm = VmRecord { state, ..fixtures::vm(name) };
        fixtures::add_vm(&self.simulator, &self.home, &self.database, &vm);
        vm
    }

    pub fn record(&self, vm: &str) -> VmRecord {
        self.database.require_vm(vm).unwrap()
    }

    pub fn state(&self, vm: &str) -> VmState {
        self.record(vm).state
    }

    /// The message of its last exit.
    pub fn exit_message(&self, vm: &str) -> String {
        self.record(vm).last_exit.and_then(|exit| exit.message).unwrap_or_default()
    }

    #[track_caller]
    pub fn process(&self, vm: &str) -> Process {
        self.simulator.process(&self.record(vm).folder).expect("the VM has no process")
    }

    /// Oldest first.
    pub fn names(&self) -> Vec<String> {
        let vms = self.database.vms(None, &Wanted::default()).unwrap().entries;
        vms.iter().map(|vm| vm.label().to_owned()).collect()
    }

    /// The message of each of the VM's events of this kind.
    pub fn events(&self, vm: &str, kind: EventKind) -> Vec<Option<String>> {
        let events = self.database.events(Some(self.record(vm).id.as_str()), 0, 1000, true).unwrap().events;
        events.into_iter().filter(|event| event.kind == kind).map(|event| event.message).collect()
    }
}

impl Deref for Host {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Host {
    /// For a test whose clock is paused.
    pub async fn start(config: &str) -> Self {
        clock::simulate();
        Site::new(config).start_engine().await
    }

    /// `spec` starts from the snapshot `base`, unless it names an image.
    pub async fn try_create(&self, name: &str, mut spec: Value) -> Result<Vm> {
        spec["name"] = json!(name);
        if spec.get("image").is_none() {
            spec["snapshotId"] = json!("base");
        }
        let options = CreateOptions {
            attempt: attempt(),
            progress: Progress::unwatched(),
            default_image: "default",
            readiness: Readiness::Signal,
        };
        // Boxed, since a few of these futures would fill the stack in a debug build.
        Box::pin(self.engine.create_vm(serde_json::from_value(spec).unwrap(), options)).await
    }

    pub async fn create(&self, name: &str, spec: Value) -> Process {
        self.try_create(name, spec).await.unwrap();
        self.process(name)
    }

    pub async fn start_vm(&self, vm: &str) -> Result<Vm> {
        self.engine.start_vm(vm, StartVm::default(), Readiness::Signal).await
    }

    pub async fn change(&self, vm: &str, change: Value) {
        self.engine.change_vm(vm, serde_json::from_value(change).unwrap()).await.unwrap();
    }

    /// Returns the ids of the forks.
    pub async fn fork(&self, vm: &str, count: u32) -> Result<Vec<String>> {
        let forks = self.engine.fork(vm, ForkVm { count: Some(count), from: None }, attempt()).await?;
        Ok(forks.forks.iter().map(|fork| fork.id.to_string()).collect())
    }

    /// Returns the exit status.
    pub async fn exec(&self, vm: &str, command: &str) -> Result<i32> {
        let guest = self.engine.guest(vm, "run a command in").await?;
        Ok(guest.exec(Exec::shell(command)).await?.wait(|_, _| {}).await?.exit_code)
    }

    pub async fn checkpoint(&self, vm: &str, label: Option<&str>) -> Snapshot {
        self.engine.take_checkpoint(vm, label.map(str::to_owned), attempt()).await.unwrap()
    }
}

/// A site whose daemons are killed, one after another.
pub struct Restarts {
    site: Site,
    /// When the last one was.
    killed_at: Option<Instant>,
}

impl Restarts {
    pub fn new(config: &str) -> Self {
        Self { site: Site::new(config), killed_at: None }
    }

    /// Runs `life` on a runtime of its own, and then drops that with all its tasks. The paused clock goes on from
    /// where the last life left it.
    pub fn run<T>(&mut self, life: impl AsyncFnOnce(&Site) -> T) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build();
        runtime.unwrap().block_on(async {
            match self.killed_at {
                Some(time) => advance(time - Instant::now()).await,
                None => {
                    // Each runtime's clock starts at the real time, which must never overtake the simulated one.
                    advance(Duration::from_secs(3600)).await;
                    clock::simulate();
                }
            }
            let result = life(&self.site).await;
            self.killed_at = Some(Instant::now());
            result
        })
    }
}

/// Lets the engine work for so many seconds.
pub async fn wait(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

/// Moves the clock on in one step, as when the host has slept. This spares a long wait its many polls.
pub async fn skip(seconds: u64) {
    advance(Duration::from_secs(seconds)).await;
}

pub fn attempt() -> Attempt {
    Attempt::fresh().unwrap()
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, code: Code, words: &str) {
    let Err(error) = result else { panic!("it should fail with {words:?}") };
    assert!(error.code == code && error.message.contains(words), "{words}: {error:?}");
}

//! The servers, the daemons and the snapshots that the tests share.

pub mod build;
pub mod image;
pub mod registry;
pub mod s3;
pub mod server;

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ramet_protocol::api;
use ramet_tests::{Ended, Home, Job, Vm, source, text};

use registry::Registry;
use server::Server;

/// For a step that downloads or installs a whole system.
const LONG_TIMEOUT: Duration = Duration::from_secs(900);

pub static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::start);

/// The only source of packages in [`debian`].
pub static APT: LazyLock<Server> = LazyLock::new(|| {
    let server = Server::start();
    server.offer_script("greeting-words", "dash", "echo hello from apt");
    server.offer_script("greeter", "greeting-words", "greeting-words");
    server
});

/// Its daemon knows the registry's password.
pub fn home() -> &'static Home {
    static HOME: LazyLock<Home> = LazyLock::new(|| {
        let home = own_home("");
        Job::run(home.command("ramet").arg("status").env("DOCKER_CONFIG", REGISTRY.docker_config())).ok();
        home
    });
    &HOME
}

pub fn own_home(config: &str) -> Home {
    Home::configured(config).without_seal_checks()
}

/// The id of a snapshot of the image `default`.
pub fn small() -> &'static str {
    static SNAPSHOT: LazyLock<String> = LazyLock::new(|| home().boot(&[]).snapshot());
    &SNAPSHOT
}

/// Apart from [`home`], since an emulated host uses only one core.
pub fn debian_home() -> &'static Home {
    static HOME: LazyLock<Home> = LazyLock::new(|| own_home(""));
    &HOME
}

/// The id of a snapshot of the image `debian` that has started up, with BusyBox added.
pub fn debian() -> &'static str {
    static SNAPSHOT: LazyLock<String> = LazyLock::new(|| {
        patiently(debian_home().start(&["image", "pull", "debian"])).ok();
        let options = ["--image", "debian", "--memory", "256M", "--disk", "1G", "--allow", &APT.in_guest()];
        let vm = debian_home().create(&options);
        debian_home().ramet(&["vm", "cp", text(&busybox()), &vm.path("/usr/local/bin/busybox")]).ok();
        vm.sh(&format!("ramet-guest await-ready; {}", APT.as_only_source()));
        vm.snapshot()
    });
    &SNAPSHOT
}

#[track_caller]
pub fn debian_vm() -> Vm<'static> {
    debian_home().create(&["--snapshot", debian()])
}

#[track_caller]
pub fn vm_from(snapshot: &str) -> Vm<'static> {
    home().create(&["--snapshot", snapshot])
}

/// What `scripts/test-fixtures.sh` builds under this name.
pub fn fixture(name: &str) -> PathBuf {
    patiently(Job::start(Command::new(source("scripts/test-fixtures.sh")).arg(name))).ok().into()
}

/// For a job that prints little.
#[track_caller]
pub fn patiently(mut job: Job) -> Ended {
    let deadline = Instant::now() + LONG_TIMEOUT;
    while job.is_running() {
        assert!(Instant::now() < deadline, "gave up waiting for a long step");
        sleep(Duration::from_millis(50));
    }
    job.finish()
}

#[track_caller]
pub fn sh_as(vm: &Vm, user: &str, script: &str) -> Ended {
    vm.attempt("exec", &["--user", user, script])
}

#[track_caller]
pub fn assert_no_vm_named(home: &Home, name: &str) {
    assert!(!home.list().iter().any(|vm| vm.name.as_ref().map(api::Name::as_str) == Some(name)));
}

/// The output of a program on the host, which must succeed.
#[track_caller]
pub fn run(program: &str, args: &[&str]) -> String {
    Job::run(Command::new(program).args(args)).ok()
}

pub fn base64(plain: &str) -> String {
    Job::start(Command::new("base64").arg("--wrap=0")).feed(plain.into()).finish().ok()
}

/// The static one that the image `default` is made of.
pub fn busybox() -> PathBuf {
    env::var_os("RAMET_BUSYBOX").unwrap_or_else(|| run("sh", &["-c", "command -v busybox"]).into()).into()
}

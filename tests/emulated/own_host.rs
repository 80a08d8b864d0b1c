//! For the tests that need to be root, or need a whole host to themselves.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use ramet_tests::{Job, programs};

/// The steps inside have time-outs of their own.
const TIMEOUT: Duration = Duration::from_secs(3600);

/// Runs the calling test again as the root of an emulated host with this much memory, and there calls `test`.
pub fn on_own_host(memory: &str, test: impl FnOnce()) {
    on_own_host_with(memory, Vec::new, test);
}

/// `prepare` runs on the real host, and gives variables for the emulated one.
pub fn on_own_host_with(
    memory: &str,
    prepare: impl FnOnce() -> Vec<(&'static str, PathBuf)>,
    test: impl FnOnce(),
) {
    if env::var_os("RAMET_EMULATED").is_some() {
        return test();
    }
    let mut command = Command::new(programs().join("ramet"));
    command.env("RAMET_EMULATOR_MEMORY", memory).envs(prepare());
    command.args(["on-kvm", "--emulate", "--"]).arg(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    let ended = Job::start(&mut command).with_timeout(TIMEOUT).finish();
    eprint!("{}", ended.stderr);
    assert!(ended.status.success() && ended.text().contains("1 passed"), "{}", ended.text());
}

//! Which parts of a VM's confinement are in force.

use std::path::Path;

use ramet_base::home::Home;
use ramet_protocol::unix;

use super::report::{Check, Status};

/// In an emulated host, VMs are under its kernel and not under this one.
pub fn examine(home: Option<&Home>, emulated: bool) -> [Check; 3] {
    if emulated {
        let inside = "in force inside the emulated host";
        let no_limits = "none for each VM; the emulated host as a whole has fixed CPUs and memory";
        return [
            Check::passed("seccomp", inside),
            Check::passed("Landlock", inside),
            Check::passed("cgroup limits", no_limits),
        ];
    }
    [seccomp(), landlock(), cgroup(home)]
}

fn seccomp() -> Check {
    let name = "seccomp";
    match Path::new("/proc/sys/kernel/seccomp/actions_avail").exists() {
        true => Check::passed(name, "a filter for each thread, no capability and no new privileges"),
        false => Check::failed(name, Status::Error, "missing", "use a kernel with CONFIG_SECCOMP_FILTER"),
    }
}

#[allow(unsafe_code)]
fn landlock() -> Check {
    const ASK_FOR_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no attributes, and makes nothing.
    let version =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_FOR_VERSION) };
    let denied = match version {
        1..=3 => "every path",
        4..=5 => "every path, and listening",
        6.. => "every path, listening, and signals to other processes",
        _ => {
            let fix = "use Linux 5.13 or later, with landlock in its lsm= list";
            return Check::failed("Landlock", Status::Warning, "missing; seccomp alone denies paths", fix);
        }
    };
    Check::passed("Landlock", format!("version {version} denies {denied}"))
}

fn cgroup(home: Option<&Home>) -> Check {
    let name = "cgroup limits";
    let fix = "run ramet serve as a systemd service with Delegate=cpu memory pids";
    let daemon =
        home.and_then(|home| rustix::net::sockopt::socket_peercred(unix::connect(&home.socket()).ok()?).ok());
    match daemon.map(|daemon| ramet_machine::cgroup::in_force(daemon.pid.as_raw_pid().unsigned_abs())) {
        Some(Some(group)) => {
            Check::passed(name, format!("on each VM's memory, CPU and threads, in {}", group.display()))
        }
        Some(None) => Check::failed(name, Status::Warning, "none; the daemon has no delegated cgroup", fix),
        None => Check::failed(name, Status::Warning, "unknown, since no daemon runs", fix),
    }
}

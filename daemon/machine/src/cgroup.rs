//! The cgroup that a service manager has delegated to the daemon, in which each VM gets one of its own.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use ramet_protocol::vmm::CGROUP_LIMIT_ATTRIBUTE;
use tracing::warn;

const MOUNT: &str = "/sys/fs/cgroup";
/// The daemon and the launchers move to this child group, since cgroup v2 allows no process in a group that
/// has controllers enabled for its children.
const OWN_GROUP: &str = "daemon";
/// The attribute that systemd sets on a group that it has delegated. Write access is no proof of delegation,
/// since a user owns every group of their session.
const MARK: &str = "user.delegate";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

/// Makes this process's group ready for VMs and returns it, if it is delegated.
pub fn claim() -> Option<PathBuf> {
    let delegated = delegated_to(std::process::id())?;
    let prepared = prepare(&delegated).inspect_err(|error| {
        warn!("VMs run without cgroup limits: cannot use {}: {error}", delegated.display())
    });
    prepared.ok().map(|()| delegated)
}

/// The group in which the daemon with this pid limits its VMs, if it does.
pub fn in_force(pid: u32) -> Option<PathBuf> {
    delegated_to(pid).filter(|group| {
        let enabled = fs::read_to_string(group.join("cgroup.subtree_control")).unwrap_or_default();
        CONTROLLERS.iter().all(|name| enabled.split_whitespace().any(|on| on == *name))
    })
}

fn delegated_to(pid: u32) -> Option<PathBuf> {
    let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let mut group = Path::new(MOUNT).join(groups.lines().find_map(|line| line.strip_prefix("0::/"))?);
    if group.ends_with(OWN_GROUP) {
        group.pop();
    }
    let mut value = [0];
    (rustix::fs::getxattr(&group, MARK, &mut value) == Ok(1) && value == *b"1").then_some(group)
}

fn prepare(delegated: &Path) -> io::Result<()> {
    let pid = std::process::id().to_string();
    let own = delegated.join(OWN_GROUP);
    if fs::read_to_string(delegated.join("cgroup.procs"))?.lines().any(|other| other != pid) {
        return Err(io::Error::other("other processes are in it"));
    }
    let offered = fs::read_to_string(delegated.join("cgroup.controllers"))?;
    if let Some(name) = CONTROLLERS.iter().find(|name| !offered.split_whitespace().any(|on| on == **name)) {
        return Err(io::Error::other(format!("the {name} controller is not delegated")));
    }
    fs::create_dir(&own)
        .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })?;
    fs::write(own.join("cgroup.procs"), pid)?;
    fs::write(
        delegated.join("cgroup.subtree_control"),
        CONTROLLERS.map(|name| format!("+{name}")).join(" "),
    )?;
    restore_limits(delegated)
}

/// Puts back the limits of the VMs that an earlier daemon left running. They were lost because the group's
/// controllers must be disabled before systemd can start a new daemon in it.
fn restore_limits(delegated: &Path) -> io::Result<()> {
    for group in fs::read_dir(delegated)?.flatten().map(|entry| entry.path()) {
        for file in CONTROLLERS.map(|name| format!("{name}.max")) {
            let mut value = [0; 64];
            let attribute = format!("{CGROUP_LIMIT_ATTRIBUTE}{file}");
            if let Ok(length) = rustix::fs::getxattr(&group, attribute, &mut value)
                && let Err(error) = fs::write(group.join(&file), &value[..length])
            {
                warn!("cannot set {file} of {} again: {error}", group.display());
            }
        }
    }
    Ok(())
}

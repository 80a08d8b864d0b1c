//! The confinement that all of a runner's threads inherit.

use std::io;

use landlock::{ABI, Access, AccessFs, AccessNet, LandlockStatus, Ruleset, RulesetAttr, RulesetError, Scope};
use ramet_snapshot::Context;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::filters::{self, Role};
use crate::{Error, Result};

/// The newest that has been tried. An older kernel enforces the part that it knows.
const LANDLOCK: ABI = ABI::V6;

/// Must come before any thread starts or any file is opened. Returns the version of Landlock that is
/// in force, if the host has it.
pub fn confine_process() -> Result<Option<u32>> {
    close_inherited().doing("close the descriptors that the VM's process inherited")?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .doing("drop the capabilities of the VM's process")?;
    let landlock = deny_paths().map_err(|error| Error::internal(error).during("apply Landlock"))?;
    die_of_bad_accesses();
    filters::apply(Role::Starting)?;
    Ok(landlock)
}

/// Rust's handler of these signals makes a call that the filters forbid, which would hide the cause.
#[allow(unsafe_code)]
fn die_of_bad_accesses() {
    for signal in [libc::SIGBUS, libc::SIGSEGV] {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Whoever started the launcher may have left some open.
#[allow(unsafe_code)]
fn close_inherited() -> io::Result<()> {
    // SAFETY: nothing in this process owns a descriptor above the standard three yet.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } != 0 {
        // Before Linux 5.9. The listing's own descriptor is closed again by the time of the loop.
        let names = std::fs::read_dir("/proc/self/fd")?.map(|entry| Ok(entry?.file_name()));
        for name in names.collect::<io::Result<Vec<_>>>()? {
            if let Some(Ok(descriptor @ 3..)) = name.to_str().map(str::parse) {
                // SAFETY: as above.
                unsafe { libc::close(descriptor) };
            }
        }
    }
    Ok(())
}

/// With no rule, every path is denied. So are listening on TCP, and reaching another process by a
/// signal, an abstract socket or ptrace. Descriptors that the launcher passes keep their rights.
pub(super) fn deny_paths() -> std::result::Result<Option<u32>, RulesetError> {
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK))?
        .handle_access(AccessNet::BindTcp)?
        .scope(Scope::from_all(LANDLOCK))?;
    Ok(match ruleset.create()?.restrict_self()?.landlock {
        LandlockStatus::Available { effective_abi, .. } => Some((effective_abi as u32).min(LANDLOCK as u32)),
        _ => None,
    })
}

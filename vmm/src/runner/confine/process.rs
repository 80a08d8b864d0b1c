//! The confinement that all of a runner's threads inherit.

use landlock::{ABI, Access, AccessFs, AccessNet, LandlockStatus, Ruleset, RulesetAttr, RulesetError, Scope};
use ramet_snapshot::Context;
use ramet_snapshot::memory::PageMap;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::filters::{Filter, Role};
use crate::channel::close_inherited;
use crate::{Error, Result};

/// The newest Landlock ABI that has been tested. An older kernel enforces the part that it knows.
const LANDLOCK: ABI = ABI::V6;

pub struct Confined {
    /// The version that is in force, if the host has it.
    pub landlock: Option<u32>,
    pub page_map: PageMap,
}

/// Must come before any thread starts or any file is opened.
pub fn confine_process() -> Result<Confined> {
    close_inherited().doing("close the descriptors that the VM's process inherited")?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .doing("drop the capabilities of the VM's process")?;
    // Only now, so that it shows no physical address.
    let page_map = PageMap::of_this_process().doing("open /proc/self/pagemap")?;
    let landlock = deny_paths().map_err(|error| Error::internal(error).during("apply Landlock"))?;
    die_of_bad_accesses();
    Filter::of(Role::Starting)?.apply()?;
    Ok(Confined { landlock, page_map })
}

/// Rust's handler of these signals makes a call that the filters forbid, which would hide the cause.
#[allow(unsafe_code)]
fn die_of_bad_accesses() {
    for signal in [libc::SIGBUS, libc::SIGSEGV] {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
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

//! The lifecycle of VMs and snapshots, and the policy on it.
//!
//! [`Engine`] is all that can be asked of it, and knows nothing of who asks or over what protocol. Inside, each
//! module uses only those below it in this list:
//!
//! | modules | job |
//! |---|---|
//! | `interface` | the methods of [`Engine`] |
//! | `policy`, `recovery` | what happens unasked: on a timer, or when the daemon starts |
//! | `calls`, `guarded`, `unrecorded`, `gauges`, `usage` | guests' calls, guarded commands and races, lost records, measurements |
//! | `verbs` | what a client can do to a VM or a snapshot, one verb to a file |
//! | `specs`, `bucket`, `replace`, `history`, `budget` | the parts of verbs: builds, transfers, rollbacks, the commands' history, budgets |
//! | `launch` | starting a VM's process |
//! | `memory` | making room for that |
//! | `sleep` | suspending a VM |
//! | `checkpoint` | taking checkpoints |
//! | `storage`, `ports` | folders, disk space and published ports |
//! | `vm_lock` | the right to change a VM |
//! | `describe`, `crash`, `lifecycle` | a VM as the API shows it, and its state machine |
//! | `state` | the tables and locks that all work shares |
//!
//! A new process and a published port start tasks that enter at the top again, through `state::Hooks`.

mod bucket;
mod budget;
mod calls;
mod checkpoint;
mod crash;
mod describe;
mod gauges;
mod guarded;
mod history;
mod interface;
mod launch;
mod lifecycle;
mod memory;
mod policy;
mod ports;
mod recovery;
mod replace;
mod sleep;
mod specs;
mod state;
mod storage;
#[cfg(test)]
mod tests;
mod unrecorded;
mod usage;
mod verbs;
mod vm_lock;

pub use guarded::command::{GuardedOutcome, RUN, as_failure};
pub use guarded::step::{GuardRules, GuardedStep};
pub use interface::{Engine, EngineStatus, Services};
pub use lifecycle::Verb;
pub use specs::Readiness;
pub use state::Pending;
pub use storage::adopt::{Adopted, Naming};
pub use unrecorded::{list_without_daemon as list_unrecorded_folders, summary as summarize_unrecorded};
pub use verbs::create::CreateOptions;
pub use verbs::power::Outcome;

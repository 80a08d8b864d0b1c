//! The guest that a call comes from.

use std::sync::Arc;

use ramet_base::locks::ExclusiveLock;
use ramet_protocol::agent::CallId;
use ramet_protocol::api::VmId;

use crate::state::Core;
use crate::state::running::RunningVm;

#[derive(Clone)]
pub struct CallContext {
    pub core: Arc<Core>,
    pub vm: VmId,
    pub vmm: Arc<RunningVm>,
    /// Whether it only builds layers.
    pub is_builder: bool,
}

impl CallContext {
    /// A call can come again, on a new connection, while it is still under way.
    pub async fn lock_call(&self, id: CallId) -> ExclusiveLock {
        self.core.locks.calls.exclusive(&(self.vm.clone(), id)).await
    }
}

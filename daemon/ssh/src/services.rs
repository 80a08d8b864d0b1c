//! What the gateway needs of the daemon.

use std::sync::Arc;

use ramet_access::{Access, Authenticator, Permits};
use ramet_base::host::Host;
use ramet_engine::Engine;

/// The HTTP API has the same ones, so both give the same answers, and count against the same limits.
pub struct Services {
    pub engine: Engine,
    pub access: Arc<Access>,
    pub authenticator: Arc<Authenticator>,
    pub permits: Arc<Permits>,
    pub host: Arc<Host>,
}

//! The state that all requests share.

use std::sync::Arc;

use ramet_protocol::api::Code;

use crate::error::{Error, Result};
use crate::guest::Guest;
use crate::listen::Access;

pub struct Daemon {
    pub(crate) access: Access,
}

impl Daemon {
    /// The running VM with this id or name. If it is not running, the error begins
    /// "cannot `action` NAME", so pass something like "run a command in".
    pub async fn guest(self: &Arc<Self>, vm: &str, action: &str) -> Result<Guest> {
        Err(Error::new(Code::VmNotFound, format!("cannot {action} {vm}: there is no such VM")))
    }
}

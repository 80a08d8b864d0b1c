//! The domain under which the gateway serves guests' ports.

use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;

/// What follows `PORT-VM.` in a host name: DNS labels, in lower case.
#[derive(Clone, Debug)]
pub struct Suffix(String);

impl Default for Suffix {
    fn default() -> Self {
        Self("localhost".to_owned())
    }
}

impl FromStr for Suffix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let suffix = text.trim_matches('.').to_ascii_lowercase();
        if !suffix.split('.').all(is_label) {
            return Err(format!("{text:?} is not a domain name like preview.example.com"));
        }
        Ok(Self(suffix))
    }
}

impl fmt::Display for Suffix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Suffix {
    /// The port, and the VM's id or name, in `PORT-VM.SUFFIX[:GATEWAY_PORT]`.
    pub fn route(&self, host: &str) -> Option<(NonZeroU16, String)> {
        let name = host.split(':').next()?.to_ascii_lowercase();
        let (label, suffix) = name.strip_suffix('.').unwrap_or(&name).split_once('.')?;
        let (port, vm) = label.split_once('-')?;
        (suffix == self.0 && is_label(port) && is_label(vm)).then_some((port.parse().ok()?, vm.to_owned()))
    }
}

fn is_label(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

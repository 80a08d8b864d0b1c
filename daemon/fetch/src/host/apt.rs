//! The host's apt mirrors and proxies, as apt itself reads them.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use crate::program;

const TIMEOUT: Duration = Duration::from_secs(30);
pub const DEBIAN: &str = "http://deb.debian.org/debian";
pub const DEBIAN_SECURITY: &str = "http://deb.debian.org/debian-security";

/// Empty on a host without apt. URLs have no final slash.
#[derive(Default)]
pub struct Apt {
    pub debian: Option<String>,
    pub security: Option<String>,
    pub ubuntu: Option<String>,
    /// By scheme.
    pub proxies: BTreeMap<&'static str, String>,
}

impl Apt {
    pub fn of_host() -> Self {
        let ask = |program, arguments: &[&str]| {
            program::output(Command::new(program).args(arguments), b"", TIMEOUT).unwrap_or_default()
        };
        let mut apt = Self::default();
        for scheme in ["http", "https"] {
            let key = format!("Acquire::{scheme}::Proxy");
            let listing = ask("apt-config", &["dump", "--format", "%f %v%n", &key]);
            let proxy = listing
                .lines()
                .filter_map(|line| line.split_once(' '))
                .find(|(name, value)| name.eq_ignore_ascii_case(&key) && value.contains("://"));
            apt.proxies.extend(proxy.map(|(_, value)| (scheme, value.to_owned())));
        }

        // A repository's label says what it is, but is known only once its lists are fetched.
        let targets = ["indextargets", "--format", "$(REPO_URI) $(LABEL)"];
        let listing =
            ask("apt-get", &targets) + &ask("apt-get", &[&targets[..], &["--no-release-info"]].concat());
        let mut labels = BTreeMap::new();
        for (uri, label) in listing.lines().filter_map(|line| line.split_once(' ')) {
            let Some(url) = first_url(uri) else { continue };
            let label = *labels.entry(uri).or_insert(label);
            let name =
                if label == "$(LABEL)" { url.splitn(4, '/').nth(3).unwrap_or_default() } else { label };
            let slot = match &name.to_ascii_lowercase()[..] {
                "debian" => &mut apt.debian,
                "debian-security" => &mut apt.security,
                "ubuntu" => &mut apt.ubuntu,
                _ => continue,
            };
            slot.get_or_insert(url);
        }
        apt
    }

    /// A host with a mirror of its own may reach no other, so its lack of one for security counts.
    pub fn debian_mirrors(self) -> (String, Option<String>) {
        match self.debian {
            Some(mirror) => (mirror, self.security),
            None => (DEBIAN.into(), Some(DEBIAN_SECURITY.into())),
        }
    }
}

/// Cloud images name a file that lists mirrors.
fn first_url(uri: &str) -> Option<String> {
    let list = match uri.trim_end_matches('/').strip_prefix("mirror+file:") {
        Some(path) => std::fs::read_to_string(path).ok()?,
        None => uri.into(),
    };
    let mut urls = list.lines().filter_map(|line| line.split_whitespace().next());
    let url = urls.find(|url| url.starts_with("http://") || url.starts_with("https://"))?;
    Some(url.trim_end_matches('/').into())
}

//! Resolves the path of a file call as a command in the guest would.

use ramet_base::error::Result;
use ramet_protocol::agent::{Reply, Request};
use ramet_protocol::api::Code;

use super::Guest;
use super::link::unexpected_reply;

impl Guest {
    /// An absolute path. `~` and `~NAME` are as in a shell, and a relative path starts where a command of
    /// `user` does. The end of the path stays as it is, since a last `/` or `/.` has a meaning.
    pub async fn resolve(&self, user: Option<&str>, path: &str) -> Result<String> {
        if path.starts_with('/') {
            return Ok(path.into());
        }
        let user = user.or(self.user.as_deref());
        if let Some(after_tilde) = path.strip_prefix('~') {
            let (name, rest) = after_tilde.split_once('/').unwrap_or((after_tilde, ""));
            if let Some(home) = expand_tilde(self, user, name).await? {
                return Ok(join(&home, rest));
            }
        }
        Ok(join(&starting_directory(self, user).await?, path))
    }
}

/// Returns `None` if there is no user `name`. Then `~name` is an ordinary file name.
async fn expand_tilde(guest: &Guest, user: Option<&str>, name: &str) -> Result<Option<String>> {
    if name.is_empty() {
        return match guest.env.get("HOME").filter(|home| home.starts_with('/')) {
            Some(home) => Ok(Some(home.clone())),
            None => home(guest, user).await.map(Some),
        };
    }
    // The agent would take these for a user's number, or for a user and a group.
    if name.parse::<u32>().is_ok() || name.contains(':') {
        return Ok(None);
    }
    match home(guest, Some(name)).await {
        Err(error) if error.code == Code::BadRequest => Ok(None),
        found => found.map(Some),
    }
}

async fn starting_directory(guest: &Guest, user: Option<&str>) -> Result<String> {
    let workdir = guest.workdir.as_deref().unwrap_or_default();
    if workdir.starts_with('/') {
        return Ok(workdir.into());
    }
    let home = home(guest, user).await?;
    // A command whose user cannot enter its home starts at the root.
    match guest.stat(&join(&home, "."), user).await {
        Err(error) if matches!(error.code, Code::NotFound | Code::Forbidden | Code::BadRequest) => {
            Ok(join("/", workdir))
        }
        entered => entered.map(|_| join(&home, workdir)),
    }
}

async fn home(guest: &Guest, user: Option<&str>) -> Result<String> {
    // For a command with no user, the agent looks nothing up either.
    let Some(user) = user else { return Ok("/root".into()) };
    match guest.ask(Request::Home { user: user.into() }).await? {
        Reply::Home { path } => Ok(path),
        _ => Err(unexpected_reply()),
    }
}

fn join(directory: &str, rest: &str) -> String {
    format!("{}/{rest}", directory.trim_end_matches('/'))
}

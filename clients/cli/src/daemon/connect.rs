//! Choosing the daemon that a command talks to.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ramet_base::home::Home;
use ramet_client::{Client, Endpoint, Remote};

use super::autostart;

/// A client of the daemon at `RAMET_URL`, or else of the local one, which the first request starts.
pub fn from_env() -> Result<Client> {
    let api_key = api_key()?;
    let endpoint = match variable("RAMET_URL") {
        Some(url) => {
            let ca_file = env::var_os("RAMET_CA_FILE").filter(|file| !file.is_empty()).map(PathBuf::from);
            Endpoint::Remote(Remote::parse(&url, ca_file)?)
        }
        None => {
            let home = Home::from_env()?;
            Endpoint::OnDemand(Box::new(move || autostart::connect(&home, &[])))
        }
    };
    Ok(Client::new(endpoint).with_api_key(api_key))
}

/// A client of the local daemon that never starts one.
pub fn without_autostart(home: &Home) -> Client {
    Client::new(Endpoint::Unix(home.socket()))
}

pub fn api_key() -> Result<Option<String>> {
    let api_key = variable("RAMET_API_KEY");
    ensure!(
        api_key.as_ref().is_none_or(|key| key.bytes().all(|byte| byte.is_ascii_graphic())),
        "RAMET_API_KEY holds a character that no key has"
    );
    Ok(api_key)
}

/// An environment variable, trimmed. A blank one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

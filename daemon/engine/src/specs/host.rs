//! The host's package mirrors, proxies and certificates, for a guest that asks for them.

use ramet_base::error::{Error, Result};
use ramet_protocol::agent::Exec;
use ramet_protocol::api::ChangePolicy;
use ramet_protocol::fetch::HostSettings;
use ramet_spec::{Layer, Step};
use ramet_store::Settings;

const TITLE: &str = "host settings";

/// Adds the host's variables and network rules to `settings`. Returns the layer that writes its files, which
/// goes under a spec's own.
pub fn apply(host: HostSettings, settings: &mut Settings) -> Result<Layer> {
    settings.env.extend(host.env);
    let change = ChangePolicy { allow: host.allow, ..ChangePolicy::default() };
    settings.policy = settings.policy.with(&change).map_err(Error::bad_request)?;
    let write = |(path, text): (_, String)| Step::Write { path, bytes: text.into(), mode: None, owner: None };
    let run =
        |script: String| Step::Run { title: TITLE.into(), exec: Exec::argv(["/bin/sh", "-c", &script]) };
    let steps = host.files.into_iter().map(write).chain(host.script.map(run)).collect();
    Ok(Layer { title: TITLE.into(), steps, discriminator: None })
}

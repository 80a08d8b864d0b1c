//! The host's package mirrors, proxies and certificates, for a guest that asks for them.

use std::time::Instant;

use ramet_protocol::agent::Exec;
use ramet_protocol::api::ChangePolicy;
use ramet_protocol::fetch::{HostSettings, Job, Report};
use ramet_spec::{Layer, Step};

use crate::database::Settings;
use crate::error::{Context, Error, Result};
use crate::fetcher::{Fetch, out_of_turn};
use crate::progress::Progress;
use crate::{Daemon, locked};

const TITLE: &str = "host settings";

/// They are kept for as long as a branch's commit is, and only in memory.
pub async fn read(daemon: &Daemon, afresh: bool, progress: &Progress) -> Result<HostSettings> {
    let kept = locked(&daemon.fetcher.host_settings).clone();
    if let Some((settings, at)) = kept
        && !afresh
        && at.elapsed().as_secs() < daemon.config.revision_cache_seconds
    {
        return Ok(settings);
    }
    let fetched = Fetch::run(daemon, &Job::HostSettings, progress).await;
    let (Report::HostSettings(settings), _) = fetched.context("cannot read the host's settings")? else {
        return Err(out_of_turn());
    };
    *locked(&daemon.fetcher.host_settings) = Some((settings.clone(), Instant::now()));
    Ok(settings)
}

/// Returns the layer that does the rest, which goes under a spec's own.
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

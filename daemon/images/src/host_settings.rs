//! Reading the host's package mirrors, proxies and certificates.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use ramet_base::config::Config;
use ramet_base::error::{Context, Result};
use ramet_base::locked;
use ramet_base::progress::Progress;
use ramet_protocol::fetch::{HostSettings, Job, Report};

use crate::fetcher::{Fetcher, unexpected_reply};

pub struct HostSettingsCache {
    config: Arc<Config>,
    fetcher: Arc<Fetcher>,
    /// As last read, and when.
    last: Mutex<Option<(HostSettings, Instant)>>,
}

impl HostSettingsCache {
    pub fn new(config: Arc<Config>, fetcher: Arc<Fetcher>) -> Self {
        Self { config, fetcher, last: Mutex::default() }
    }

    /// Unless `refresh` is set, settings that were read within `revisionCacheSeconds` are used again. They
    /// are kept only in memory.
    pub async fn read(&self, refresh: bool, progress: &Progress) -> Result<HostSettings> {
        let kept = locked(&self.last).clone();
        if let Some((settings, at)) = kept
            && !refresh
            && at.elapsed().as_secs() < self.config.revision_cache_seconds
        {
            return Ok(settings);
        }
        let fetched = self.fetcher.run(&Job::HostSettings, progress).await;
        let (Report::HostSettings(settings), _) = fetched.context("cannot read the host's settings")? else {
            return Err(unexpected_reply());
        };
        *locked(&self.last) = Some((settings.clone(), Instant::now()));
        Ok(settings)
    }
}

//! Git repositories. The fetcher clones them on the host, so their credentials reach no guest.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::clock::unix_seconds;
use ramet_base::config::Config;
use ramet_base::error::{Context, Error, Result};
use ramet_base::progress::{Claims, Progress};
use ramet_base::shutdown::Closing;
use ramet_protocol::api::Code;
use ramet_protocol::fetch::{Credentials, Job, Report, Revision};
use ramet_protocol::limits::STALE_LOOKUP_SECONDS;
use ramet_spec::Checkout;
use ramet_store::Database;
use tokio::fs::File;

use crate::fetcher::{Fetch, Fetcher, unexpected_reply};

/// In full, by SHA-1 or SHA-256.
fn is_commit(rev: &str) -> bool {
    [40, 64].contains(&rev.len()) && rev.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub struct Repositories {
    database: Arc<Database>,
    config: Arc<Config>,
    fetcher: Arc<Fetcher>,
    /// By URL and revision.
    lookups: Claims<(String, String)>,
}

impl Repositories {
    pub fn new(
        database: Arc<Database>,
        config: Arc<Config>,
        fetcher: Arc<Fetcher>,
        closing: Closing,
    ) -> Self {
        Self { database, config, fetcher, lookups: Claims::new(closing) }
    }

    /// The commit that a checkout stands for. Unless `refresh` is set, a recent answer is used again, and so
    /// is an old one if the server gives none.
    pub async fn resolve(&self, checkout: &Checkout, refresh: bool, progress: &Progress) -> Result<Revision> {
        let url = &checkout.url;
        let rev = checkout.rev.as_deref().unwrap_or_default();
        let credentials = self.credentials(checkout)?;
        if is_commit(rev) {
            return Ok(Revision { commit: rev.to_ascii_lowercase(), branch: None });
        }
        let asked_at = unix_seconds();
        // Concurrent builds share one lookup.
        let claim = self.lookups.claim(&(url.clone(), rev.to_owned()), progress, None).await?;
        let recorded = self.database.revision(url, rev)?.filter(|_| !refresh);
        let now = unix_seconds();
        // A lookup that began after this request has seen every push that came before the request.
        let is_recent = |at| at <= now && (at > asked_at || now - at < self.config.revision_cache_seconds);
        let job = Job::Resolve { url: url.clone(), revision: checkout.rev.clone(), credentials };
        let lookup = self.fetcher.run(&job, &claim.progress);
        let found = match recorded {
            None => lookup.await?,
            Some((revision, at)) if is_recent(at) => return Ok(revision),
            Some((revision, _)) => {
                let late = |_| {
                    Error::new(Code::FetchFailed, format!("{url} did not answer in {STALE_LOOKUP_SECONDS} s"))
                };
                match tokio::time::timeout(Duration::from_secs(STALE_LOOKUP_SECONDS), lookup)
                    .await
                    .map_err(late)
                    .flatten()
                {
                    Ok(found) => found,
                    Err(error) if error.code == Code::ShuttingDown => return Err(error),
                    Err(error) => {
                        progress.notice(format_args!(
                            "{error}; using the commit last seen, {:.12}",
                            revision.commit
                        ));
                        return Ok(revision);
                    }
                }
            }
        };
        let (Report::Revision(revision), _) = found else { return Err(unexpected_reply()) };
        self.database.record_revision(url, rev, &revision, now)?;
        Ok(revision)
    }

    /// A tar archive of the clone, which lasts as long as the [`Fetch`].
    pub async fn archive(&self, checkout: &Checkout, progress: &Progress) -> Result<(File, Fetch)> {
        let revision =
            checkout.resolved.clone().ok_or_else(|| Error::internal("a revision was not resolved"))?;
        let job =
            Job::Checkout { url: checkout.url.clone(), revision, credentials: self.credentials(checkout)? };
        let (Report::Tree { path }, files) = self.fetcher.run(&job, progress).await? else {
            return Err(unexpected_reply());
        };
        Ok((File::open(path).await.context(format!("cannot read the clone of {}", checkout.url))?, files))
    }

    fn credentials(&self, checkout: &Checkout) -> Result<Option<Credentials>> {
        let Some(named) = &checkout.secret else { return Ok(checkout.given.clone()) };
        Ok(Some(Credentials {
            username: named.username.clone(),
            password: self.database.require_secret(&named.secret)?,
        }))
    }
}

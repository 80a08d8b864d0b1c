//! Git repositories. The fetcher clones them on the host, so their credentials reach no guest.

use std::time::Duration;

use ramet_protocol::api::Code;
use ramet_protocol::fetch::{Credentials, Job, Report, Revision};
use ramet_protocol::limits::STALE_LOOKUP_SECONDS;
use ramet_spec::Checkout;
use tokio::fs::File;

use crate::database::unix_millis;
use crate::error::{Context, Error, Result};
use crate::fetcher::{Fetch, out_of_turn};
use crate::progress::Progress;
use crate::{Daemon, secrets};

/// The commit that a checkout stands for. Unless `afresh`, a recent answer is used again, and so is
/// an old one if the server gives none.
pub async fn resolve(
    daemon: &Daemon,
    checkout: &Checkout,
    afresh: bool,
    progress: &Progress,
) -> Result<Revision> {
    let (url, rev) = (&checkout.url, checkout.rev.as_deref().unwrap_or_default());
    let credentials = credentials(daemon, checkout)?;
    if is_commit(rev) {
        return Ok(Revision { commit: rev.to_ascii_lowercase(), branch: None });
    }
    let asked_at = unix_millis() / 1000;
    // So that builds at once share their lookups.
    let claim = progress.claim(daemon, &format!("revision {url} {rev}"), None).await?;
    let recorded = daemon.database.revision(url, rev)?.filter(|_| !afresh);
    let now = unix_millis() / 1000;
    // A lookup that began after this request has seen every push that came before the request.
    let is_recent = |at| at <= now && (at > asked_at || now - at < daemon.config.revision_cache_seconds);
    let job = Job::Resolve { url: url.clone(), revision: checkout.rev.clone(), credentials };
    let lookup = Fetch::run(daemon, &job, &claim.progress);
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
                    progress
                        .notice(format_args!("{error}; using the commit last seen, {:.12}", revision.commit));
                    return Ok(revision);
                }
            }
        }
    };
    let (Report::Revision(revision), _) = found else { return Err(out_of_turn()) };
    daemon.database.record_revision(url, rev, &revision, now)?;
    Ok(revision)
}

/// A tar archive of the clone, which lasts as long as the [`Fetch`].
pub async fn archive(daemon: &Daemon, checkout: &Checkout, progress: &Progress) -> Result<(File, Fetch)> {
    let revision = checkout.resolved.clone().ok_or_else(|| Error::internal("a revision was not resolved"))?;
    let job =
        Job::Checkout { url: checkout.url.clone(), revision, credentials: credentials(daemon, checkout)? };
    let (Report::Tree { path }, files) = Fetch::run(daemon, &job, progress).await? else {
        return Err(out_of_turn());
    };
    Ok((File::open(path).await.context(format!("cannot read the clone of {}", checkout.url))?, files))
}

fn credentials(daemon: &Daemon, checkout: &Checkout) -> Result<Option<Credentials>> {
    let Some(named) = &checkout.secret else { return Ok(checkout.given.clone()) };
    Ok(Some(Credentials {
        username: named.username.clone(),
        password: secrets::value(daemon, &named.secret)?,
    }))
}

/// In full, by SHA-1 or SHA-256.
fn is_commit(rev: &str) -> bool {
    [40, 64].contains(&rev.len()) && rev.bytes().all(|byte| byte.is_ascii_hexdigit())
}

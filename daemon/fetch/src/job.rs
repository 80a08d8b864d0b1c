//! Runs one job.

use ramet_protocol::fetch::{Job, Order, Report};

use crate::error::failure;
use crate::stream::Watcher;
use crate::{debian, git, host, image};

/// Returns the job's last report.
pub fn run(Order { job, directory }: Order, watcher: Watcher) -> Report {
    let result = match job {
        Job::Debian { mirror, refresh } => debian::image(mirror, refresh, watcher).map(Report::Image),
        Job::Pull { reference, credentials, insecure, known } => {
            image::pull(&reference, credentials, &insecure, known.as_deref(), &directory, watcher)
        }
        Job::Import { archive } => image::import(&archive, &directory, watcher).map(Report::Image),
        Job::Resolve { url, revision, credentials } => {
            git::resolve(&url, revision.as_deref(), credentials, &directory).map(Report::Revision)
        }
        Job::Checkout { url, revision, credentials } => {
            git::checkout(&url, &revision, credentials, &directory, watcher).map(|path| Report::Tree { path })
        }
        Job::HostSettings => host::settings().map(Report::HostSettings),
    };
    result.unwrap_or_else(|error| Report::Failed(failure(&error)))
}

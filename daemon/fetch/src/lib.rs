//! Carries out the jobs of `ramet_protocol::fetch`, without root.

mod debian;
mod ext4;
mod git;
mod host;
mod image;
mod program;
mod stream;

use std::io::{self, ErrorKind};

use ramet_protocol::api::{Code, Failure};
use ramet_protocol::fetch::{Job, Order, Progress, Report};

#[cfg(any(test, feature = "fuzzing"))]
pub use image::fuzzing;
pub use program::give_up;

const MAX_MESSAGE_CHARS: usize = 1000;

/// Where progress goes.
pub type Watcher<'a> = &'a (dyn Fn(Progress) + Sync);

/// Returns the job's last report.
pub fn carry_out(Order { job, directory }: Order, watcher: Watcher) -> Report {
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

/// An error whose code is not [`Code::FetchFailed`].
fn refusal(code: Code, message: impl Into<String>) -> Failure {
    Failure { code, message: message.into() }
}

fn failure(error: &anyhow::Error) -> Failure {
    let code = error.chain().find_map(|cause| match cause.downcast_ref::<io::Error>() {
        Some(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
            Some(Code::NoSpace)
        }
        Some(error) => error.get_ref()?.downcast_ref::<Failure>().map(|failure| failure.code),
        None => cause.downcast_ref::<Failure>().map(|failure| failure.code),
    });
    // The text may quote what a server or an archive sent, so it is not trusted.
    let text = format!("{error:#}");
    let message = text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_MESSAGE_CHARS);
    refusal(code.unwrap_or(Code::FetchFailed), message.collect::<String>())
}

/// The first of these variables that is set and not empty.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

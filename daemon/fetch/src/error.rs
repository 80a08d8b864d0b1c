//! Turns errors into the failure that a job reports.

use std::io::{self, ErrorKind};

use ramet_protocol::api::{Code, Failure};

const MAX_MESSAGE_CHARS: usize = 1000;

/// An error whose code is not [`Code::FetchFailed`].
pub fn refusal(code: Code, message: impl Into<String>) -> Failure {
    Failure { code, message: message.into() }
}

pub fn failure(error: &anyhow::Error) -> Failure {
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

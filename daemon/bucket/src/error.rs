use std::error::Error as Cause;
use std::fmt::Display;
use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The bucket does not answer, or will not serve us for now.
    #[error("{0}")]
    Unavailable(String),
    /// An object is missing, cut, altered or of a later format.
    #[error("{0}")]
    Damaged(String),
    /// A URL, a setting or a key is wrong.
    #[error("{0}")]
    Misused(String),
    #[error(transparent)]
    Local(#[from] ramet_snapshot::Error),
    /// An error from the destination that a pull writes to.
    #[error(transparent)]
    Receiver(Box<dyn Cause + Send + Sync>),
}

impl Error {
    pub(crate) fn local(cause: impl Display) -> Self {
        let cause = io::Error::other(cause.to_string());
        ramet_snapshot::Error::Io { action: "work on the bucket".into(), cause }.into()
    }
}

/// Why a request failed, without the library's account of its retries.
pub(crate) fn explain(error: &object_store::Error) -> String {
    let root = std::iter::successors(Some(error as &dyn Cause), |&cause| cause.source()).last();
    let root = root.map(ToString::to_string).unwrap_or_default();
    let element = |name: &str| Some(root.split_once(&format!("<{name}>"))?.1.split_once("</")?.0);
    let cause = match (element("Code"), element("Message")) {
        (Some(code), Some(message)) => format!("{code}: {message}"),
        _ => root.trim_end_matches([' ', ':']).to_owned(),
    };
    let cause: String = cause.chars().filter(|c| !c.is_control()).take(300).collect();
    match error {
        object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. } => {
            format!("{cause}; check the credentials")
        }
        _ => cause,
    }
}

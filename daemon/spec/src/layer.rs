//! A build step ([`Layer`]): the actions ([`Step`]) between two snapshots, and the key that it is cached by.

use base64::prelude::{BASE64_STANDARD, Engine};
use ramet_protocol::agent::{Exec, Program};
use ramet_protocol::fetch::{Credentials, Revision};
use ramet_protocol::limits::{MAX_STEP_COMMAND_BYTES, STEP_TIMEOUT_SECONDS};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::json;

use crate::{Error, text};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    /// One short line.
    pub title: String,
    pub steps: Vec<Step>,
    /// Goes into the cache key, and has no other effect.
    pub discriminator: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Step {
    /// Any status but 0 fails it. The image's environment goes under that of `exec`.
    Run {
        /// The command as its user knows it.
        title: String,
        exec: Exec,
    },
    Write {
        path: String,
        #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
        bytes: Vec<u8>,
        mode: Option<u32>,
        owner: Option<String>,
    },
    Checkout(Checkout),
}

/// A clone, made on the host and unpacked at `path` as root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkout {
    /// It has no password in it.
    pub url: String,
    pub rev: Option<String>,
    /// What `rev` was found to be. To be set before a key is asked for.
    pub resolved: Option<Revision>,
    /// Absolute. Its parent exists.
    pub path: String,
    pub secret: Option<GitCredentials>,
    /// The credentials that were in the URL.
    #[serde(skip)]
    pub given: Option<Credentials>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GitCredentials {
    pub username: String,
    /// The name of the secret that holds the password.
    pub secret: String,
}

impl Layer {
    pub(crate) fn new(title: &str, steps: Vec<Step>) -> Self {
        Self { title: text::summary(title), steps, discriminator: None }
    }

    /// Covers the parent's key and all that the steps see, but no title, timeout or credentials.
    pub fn key(&self, parent: &str) -> String {
        let steps = self.steps.iter().map(|step| match step {
            Step::Run { exec, .. } => json!(["run", exec.command, exec.user, exec.workdir, exec.env]),
            Step::Write { path, bytes, mode, owner } => {
                json!(["write", path, blake3::hash(bytes).to_hex().as_str(), mode, owner])
            }
            Step::Checkout(Checkout { url, path, resolved: Some(Revision { commit, branch }), .. }) => {
                json!(["checkout", url, path, commit, branch])
            }
            Step::Checkout(Checkout { url, path, rev, .. }) => json!(["checkout", url, path, rev]),
        });
        let inputs = json!([parent, self.discriminator, steps.collect::<Vec<_>>()]);
        blake3::hash(inputs.to_string().as_bytes()).to_hex().to_string()
    }

    pub fn checkouts(&mut self) -> impl Iterator<Item = &mut Checkout> {
        self.steps.iter_mut().filter_map(|step| match step {
            Step::Checkout(checkout) => Some(checkout),
            _ => None,
        })
    }
}

impl Step {
    pub(crate) fn run(title: impl Into<String>, exec: Exec) -> Self {
        let timeout_ms = exec.timeout_ms.or(Some(u64::from(STEP_TIMEOUT_SECONDS) * 1000));
        Self::Run { title: title.into(), exec: Exec { timeout_ms, ..exec } }
    }

    /// Runs one of our scripts as root. What users wrote reaches it as arguments, and so stays text.
    pub(crate) fn script(
        title: impl Into<String>,
        script: &str,
        arguments: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let shell = ["/bin/sh", "-ec", script, "ramet"].map(String::from);
        Self::run(title, Exec::argv(shell.into_iter().chain(arguments.into_iter().map(Into::into))))
    }

    /// Refuses a command that no kernel would start.
    pub(crate) fn check(&self) -> crate::Result<()> {
        let Self::Run { title, exec } = self else { return Ok(()) };
        let words = match &exec.command {
            Program::Shell(script) => std::slice::from_ref(script),
            Program::Argv(words) => words,
        };
        let fault = if words.iter().any(|word| word.contains('\0')) {
            "has a zero byte".to_owned()
        } else if words.iter().map(String::len).sum::<usize>() > MAX_STEP_COMMAND_BYTES {
            format!("is over {MAX_STEP_COMMAND_BYTES} bytes")
        } else {
            return Ok(());
        };
        Err(Error::bad(format!("the command {:?} {fault}", text::summary(title))))
    }
}

fn to_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(de::Error::custom)
}

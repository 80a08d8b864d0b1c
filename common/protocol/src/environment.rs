//! The variables that each helper process gets. The daemon's own environment may hold the keys to a
//! bucket, or whatever else its user's shell had, so a helper gets only those on its list.
//!
//! A name that ends in `*` stands for all that start so.

use std::env;
use std::process::Command;

use crate::fetch::Job;
use crate::net::HOST_ADDRESS_VARIABLE;
use crate::parts::GUEST_DIR_VARIABLE;

/// Lists more variables for git and Docker's credential helpers, with commas between them.
pub const FETCH_VARIABLE: &str = "RAMET_FETCH_ENV";

/// Is `1` for every process in an emulated host.
pub const EMULATED_VARIABLE: &str = "RAMET_EMULATED";
/// Asks `ramet serve` for an emulated host, as `--emulate` does.
pub const EMULATE_VARIABLE: &str = "RAMET_EMULATE";
/// Makes a VMM compare all memory with the sealed stack inside each pause, and die if they differ.
pub const CHECK_SEALS_VARIABLE: &str = "RAMET_CHECK_SEALS";

pub const VMM: &[&str] = &[
    "TMPDIR",
    "RUST_BACKTRACE",
    CHECK_SEALS_VARIABLE,
    EMULATED_VARIABLE,
    GUEST_DIR_VARIABLE,
    HOST_ADDRESS_VARIABLE,
];
/// What any of the host's programs may need in order to run.
pub const PROGRAM: &[&str] = &["PATH", "LD_LIBRARY_PATH", "TMPDIR", "TZ", "LANG", "LC_*"];

const USER: &[&str] = &["HOME", "USER", "LOGNAME", "XDG_*", "RUST_BACKTRACE"];
const PROXIES: &[&str] = &[
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
];
const CERTIFICATES: &[&str] =
    &["SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"];
/// Where credential helpers find the user's keyring, or `pass` its store.
const KEYRINGS: &[&str] = &["DBUS_SESSION_BUS_ADDRESS", "GNUPGHOME", "PASSWORD_STORE_DIR"];
const DEBIAN: &[&str] = &["APT_CONFIG", "RAMET_CACHE"];
/// Not `GIT_*`, which would take in a user's `GIT_TOKEN`.
const GIT: &[&str] = &[
    "GIT_CONFIG*",
    "GIT_SSH*",
    "GIT_SSL_*",
    "GIT_HTTP_*",
    "GIT_PROXY_*",
    "GIT_EXEC_PATH",
    "SSH_AUTH_SOCK",
    "KRB5CCNAME",
];
const PACKAGE_INDEXES: &[&str] = &[
    "APT_CONFIG",
    "PIP_CONFIG_FILE",
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "PIP_TRUSTED_HOST",
    "NPM_CONFIG_REGISTRY",
    "NPM_CONFIG_USERCONFIG",
    "npm_config_registry",
    "npm_config_userconfig",
];

/// Whether this process runs in an emulated host.
pub fn is_emulated() -> bool {
    env::var_os(EMULATED_VARIABLE).is_some_and(|value| value == "1")
}

/// Leaves `command` only these of this process's variables. Call it before adding any.
pub fn restrict<'a>(command: &'a mut Command, allowed: &[&str]) -> &'a mut Command {
    let variables = env::vars_os().filter(|(name, _)| is_listed(&name.to_string_lossy(), allowed));
    command.env_clear().envs(variables)
}

/// The same for `ramet-fetch`, and so for the programs that it runs for this job.
pub fn restrict_to_job<'a>(command: &'a mut Command, job: &Job) -> &'a mut Command {
    restrict(command, &for_job(job, &env::var(FETCH_VARIABLE).unwrap_or_default()))
}

fn for_job<'a>(job: &Job, added: &'a str) -> Vec<&'a str> {
    let added: Vec<_> = added.split(',').map(str::trim).collect();
    let own = match job {
        Job::Import { .. } => Vec::new(),
        Job::Debian { .. } => [PROXIES, CERTIFICATES, DEBIAN].concat(),
        Job::HostSettings => [PROXIES, CERTIFICATES, PACKAGE_INDEXES].concat(),
        Job::Pull { .. } => [PROXIES, CERTIFICATES, KEYRINGS, &["DOCKER_CONFIG"], &added].concat(),
        Job::Resolve { .. } | Job::Checkout { .. } => [PROXIES, CERTIFICATES, KEYRINGS, GIT, &added].concat(),
    };
    [PROGRAM, USER, &own].concat()
}

fn is_listed(name: &str, list: &[&str]) -> bool {
    list.iter().any(|entry| entry.strip_suffix('*').map_or(name == *entry, |start| name.starts_with(start)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_gets_what_it_needs_and_what_the_operator_adds() {
        let names = ["PATH", "https_proxy", "SSH_AUTH_SOCK", "GIT_SSH_COMMAND", "GIT_TOKEN", "AWS_REGION"];
        let given = |job: &Job, added| names.map(|name| is_listed(name, &for_job(job, added)));
        let git = Job::Resolve { url: String::new(), revision: None, credentials: None };
        assert_eq!(given(&git, ""), [true, true, true, true, false, false]);
        assert_eq!(given(&git, "GH_TOKEN, AWS_*"), [true, true, true, true, false, true]);
        let import = Job::Import { archive: "a".into() };
        assert_eq!(given(&import, "AWS_*"), [true, false, false, false, false, false]);
    }
}

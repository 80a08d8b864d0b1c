//! The CA certificates that the host trusts beyond its distribution's.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ramet_protocol::limits::MAX_HOST_CERTIFICATES;

use crate::environment::variable;

const ADDED: [&str; 3] = [
    "/usr/local/share/ca-certificates",
    "/etc/pki/ca-trust/source/anchors",
    "/etc/ca-certificates/trust-source/anchors",
];
const VARIABLES: [&str; 4] = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];
const DISTRIBUTION: &str = "/usr/share/ca-certificates/mozilla";
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";
const MAX_DEPTH: u32 = 3;

/// As PEM. Nothing else of those files, such as a key, comes along.
pub fn extra() -> Result<String> {
    let named = VARIABLES.iter().filter_map(|name| variable(&[name])).map(PathBuf::from);
    let mut ours = BTreeSet::new();
    let mut usual = BTreeSet::new();
    ADDED.iter().map(PathBuf::from).chain(named).for_each(|path| gather(&path, MAX_DEPTH, &mut ours));
    gather(Path::new(DISTRIBUTION), MAX_DEPTH, &mut usual);
    let extra: Vec<_> = ours.difference(&usual).map(|body| format!("{BEGIN}\n{body}{END}\n")).collect();
    ensure!(
        extra.len() <= MAX_HOST_CERTIFICATES,
        "the host has over {MAX_HOST_CERTIFICATES} CA certificates of its own"
    );
    Ok(extra.concat())
}

fn gather(path: &Path, depth: u32, found: &mut BTreeSet<String>) {
    if path.is_file() {
        let text = String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        for (body, _) in text.split(BEGIN).skip(1).filter_map(|rest| rest.split_once(END)) {
            let digits: Vec<char> = body.chars().filter(|c| !c.is_whitespace()).collect();
            found.insert(digits.chunks(64).flat_map(|line| line.iter().chain(&['\n'])).collect());
        }
    } else if depth > 0 {
        fs::read_dir(path)
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|entry| gather(&entry.path(), depth - 1, found));
    }
}

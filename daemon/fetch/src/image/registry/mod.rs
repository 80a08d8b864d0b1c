//! Images in a registry.

mod client;
mod download;
mod http;
mod retry;

use std::io::{Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::distribution::Reference;
use ramet_protocol::api::Code;
use ramet_protocol::fetch::{Credentials, Image, Progress, Report};

use super::manifest::Descriptor;
use super::{Store, choose, document, parse, unpack};
use crate::error::refusal;
use crate::stream::{Hasher, Watcher};
use client::Registry;
use download::Download;

pub fn pull(
    name: &str,
    credentials: Option<Credentials>,
    insecure: &[String],
    known: Option<&str>,
    directory: &Path,
    watcher: Watcher,
) -> Result<Report> {
    let reference: Reference = name
        .parse()
        .map_err(|error| refusal(Code::BadRequest, format!("{name:?} is not an image reference: {error}")))?;
    watcher(Progress { message: format!("looking up {name}"), ..Progress::default() });
    let pull = || {
        let registry = Registry::new(&reference, credentials, insecure, watcher)?;
        let version = reference.digest().or(reference.tag()).unwrap_or("latest");
        let top = registry.get_manifest(version)?;
        let top = document(&top[..], reference.digest().unwrap_or_default(), "its manifest")?;
        let parts = choose(&registry, parse(&top, "its manifest")?)?;
        if known == Some(&parts.0.digest) {
            return Ok(Report::Unchanged);
        }
        let digest = Some(Hasher::sha256().with(&top).finish());
        unpack(&registry, parts, directory, watcher).map(|image| Report::Image(Image { digest, ..image }))
    };
    pull().with_context(|| format!("cannot pull {name}"))
}

impl Store for Registry<'_> {
    fn manifest(&self, manifest: &Descriptor) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(Cursor::new(self.get_manifest(&manifest.digest)?)))
    }

    fn blob(&self, blob: &Descriptor) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(Download::start(self, blob)?))
    }
}

//! From an OCI or Docker image, wherever it is kept, to a disk.

mod archive;
mod credentials;
mod entries;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod layers;
mod manifest;
mod registry;

use std::fmt::Display;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ramet_protocol::api::{Code, Failure};
use ramet_protocol::fetch::{Image, Progress};
use ramet_protocol::limits::{MAX_IMAGE_LAYERS, MAX_IMAGE_SIZE, MAX_MANIFEST_SIZE};

use crate::error::refusal;
use crate::stream::{Hasher, Tap, Watcher, decompress, watched};
use manifest::{Configuration, Descriptor, Manifest};

pub use archive::import;
pub use layers::OciLayers;
pub use registry::pull;

const MAX_INDEX_DEPTH: usize = 4;

/// A registry or an archive. It is not trusted to check what it gives.
trait Store {
    fn blob(&self, blob: &Descriptor) -> Result<Box<dyn Read + '_>>;

    fn manifest(&self, manifest: &Descriptor) -> Result<Box<dyn Read + '_>> {
        self.blob(manifest)
    }
}

/// Follows indexes to the image for this platform.
fn choose(store: &dyn Store, mut manifest: Manifest) -> Result<(Descriptor, Vec<Descriptor>)> {
    for _ in 0..MAX_INDEX_DEPTH {
        ensure!(
            manifest.schema_version != 1,
            "its manifest has Docker's first format, which is not supported"
        );
        if let Some(config) = manifest.config {
            return Ok((config, manifest.layers.unwrap_or_default()));
        }
        let chosen = manifest.for_this_platform()?;
        manifest =
            parse(&document(store.manifest(chosen)?, &chosen.digest, "its manifest")?, "its manifest")?;
    }
    anyhow::bail!("its indexes are nested over {MAX_INDEX_DEPTH} deep")
}

/// Reads a manifest or configuration, and checks its digest unless that is empty.
fn document(reader: impl Read, digest: &str, what: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_MANIFEST_SIZE.0 + 1).read_to_end(&mut bytes)?;
    let fits = bytes.len() as u64 <= MAX_MANIFEST_SIZE.0;
    ensure!(fits, refusal(Code::TooLarge, format!("{what} is over {MAX_MANIFEST_SIZE}")));
    if !digest.is_empty() {
        Hasher::like(digest)?.with(&bytes).verify(digest, what)?;
    }
    Ok(bytes)
}

fn parse<T: serde::de::DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).with_context(|| format!("{what} is malformed"))
}

fn unpack(
    store: &dyn Store,
    (config, blobs): (Descriptor, Vec<Descriptor>),
    directory: &Path,
    watcher: Watcher,
) -> Result<Image> {
    let bytes = document(store.blob(&config)?, &config.digest, "its configuration")?;
    let configuration: Configuration = parse(&bytes, "its configuration")?;
    let (diff_ids, config) = configuration.into_parts()?;
    let count = blobs.len();
    ensure!(count <= MAX_IMAGE_LAYERS, too_large(format_args!("{MAX_IMAGE_LAYERS} layers")));
    ensure!(diff_ids.len() == count, "it has {count} layers, but digests for {}", diff_ids.len());
    let total = blobs.iter().fold(0, |sum: u64, blob| sum.saturating_add(blob.size));
    ensure!(total <= MAX_IMAGE_SIZE.0, too_large(MAX_IMAGE_SIZE));

    let path = directory.join("disk.img");
    let mut layers = OciLayers::create(&path)?;
    let mut done = 0;
    for (number, (blob, diff_id)) in (1..).zip(blobs.iter().zip(&diff_ids)) {
        let message = format!("unpacking layer {number} of {count}");
        let reader =
            store.blob(blob).map(|reader| watched(reader, Progress { message, done, total }, watcher));
        reader
            .and_then(|reader| add_layer(&mut layers, reader, blob, diff_id))
            .with_context(|| format!("layer {number}"))?;
        done += blob.size;
    }
    // Docker makes the working directory when a container starts, so no OCI layer need have it.
    if let Some(workdir) = &config.workdir {
        layers.make_directory(workdir).context("its working directory")?;
    }
    watcher(Progress { message: "writing the file system".into(), done, total });
    let id = Hasher::sha256().with(&bytes).finish();
    Ok(Image { id, digest: None, names: Vec::new(), path, extents: layers.finish()?, config })
}

fn add_layer(layers: &mut OciLayers, reader: impl Read, blob: &Descriptor, diff_id: &str) -> Result<()> {
    let has_digest = !blob.digest.is_empty();
    let mut packed = if has_digest { Hasher::like(&blob.digest)? } else { Hasher::sha256() };
    let mut unpacked = Hasher::like(diff_id)?;
    let mut reader = packed.tap(reader.take(blob.size));
    let added = decompress(&mut reader).and_then(|(tar, _)| layers.add(unpacked.tap(tar)));
    // Corruption first shows as some error of the format. Read on to the end, since a wrong digest is the
    // clearer error.
    let drained = io::copy(&mut { reader }, &mut io::sink());
    if has_digest && drained.is_ok() {
        packed.verify(&blob.digest, "it")?;
    }
    added?;
    drained?;
    unpacked.verify(diff_id, "its content")
}

fn too_large(limit: impl Display) -> Failure {
    refusal(Code::TooLarge, format!("an image can have at most {limit}"))
}

/// Adds what is read to `count`, which may not pass the size of an image.
fn within_size(reader: impl Read, count: &mut u64) -> impl Read {
    Tap(reader, |bytes: &[u8]| {
        *count += bytes.len() as u64;
        if *count > MAX_IMAGE_SIZE.0 { Err(io::Error::other(too_large(MAX_IMAGE_SIZE))) } else { Ok(()) }
    })
}

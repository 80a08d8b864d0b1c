//! Images in the archives of `docker save` and in OCI layouts.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ramet_protocol::fetch::{Image, Progress};
use ramet_protocol::limits::MAX_ARCHIVE_MEMBERS;
use serde::Deserialize;
use tar::EntryType;

use super::entries::{Entries, names};
use super::manifest::{Descriptor, Manifest};
use super::{Store, choose, document, parse, unpack, within_size};
use crate::stream::{Hasher, Watcher, decompress, watched};

const MAX_LINKS: usize = 8;
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

pub fn import(path: &Path, directory: &Path, watcher: Watcher) -> Result<Image> {
    let import = || {
        let archive = Archive::open(path, directory, watcher)?;
        let (names, parts) =
            if archive.find("manifest.json").is_ok() { archive.saved() } else { archive.layout() }?;
        anyhow::Ok(Image { names, ..unpack(&archive, parts, directory, watcher)? })
    };
    import().context("cannot import the archive")
}

enum Member {
    File { start: u64, size: u64 },
    Link(Vec<u8>),
}

struct Archive {
    /// Not compressed.
    file: File,
    members: BTreeMap<Vec<u8>, Member>,
}

/// An image's names, configuration and OCI layers.
type Found = (Vec<String>, (Descriptor, Vec<Descriptor>));

/// An entry of `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl Archive {
    fn open(path: &Path, directory: &Path, watcher: Watcher) -> Result<Self> {
        let metadata = path.metadata().with_context(|| path.display().to_string())?;
        ensure!(metadata.is_file(), "{} is not a file", path.display());
        let mut file = File::open(path).with_context(|| path.display().to_string())?;
        let watch = |message: &str, file: &File| {
            let progress = Progress { message: message.into(), done: 0, total: file.metadata()?.len() };
            io::Result::Ok(watched(file.try_clone()?, progress, watcher))
        };
        if let (tar, true) = decompress(watch("reading the archive", &file)?)? {
            let path = directory.join("unpacked.tar");
            file = File::create_new(&path)?;
            std::fs::remove_file(path)?;
            io::copy(&mut within_size(tar, &mut 0), &mut file)?;
        }
        file.rewind()?;

        let mut entries = Entries::new(BufReader::new(watch("reading the archive", &file)?));
        let mut members = BTreeMap::new();
        while let Some(entry) = entries.next()? {
            let member = match entry.header.entry_type() {
                EntryType::Regular => Member::File { start: entries.position, size: entry.size },
                EntryType::Link => Member::Link(entry.link),
                // Docker's old format uses a symbolic link for an OCI layer that occurs twice.
                EntryType::Symlink => Member::Link([&entry.path[..], b"/../", &entry.link].concat()),
                _ => continue,
            };
            members.extend(tidy(&entry.path).map(|path| (path, member)));
            let fits = members.len() <= MAX_ARCHIVE_MEMBERS;
            ensure!(fits, "it has over {MAX_ARCHIVE_MEMBERS} members; is it from `docker save`?");
        }
        Ok(Self { file, members })
    }

    /// A member's start and size.
    fn find(&self, name: &str) -> Result<(u64, u64)> {
        let mut path = name.as_bytes();
        for _ in 0..MAX_LINKS {
            match tidy(path).and_then(|path| self.members.get(&path)) {
                Some(Member::File { start, size }) => return Ok((*start, *size)),
                Some(Member::Link(target)) => path = target,
                None => break,
            }
        }
        bail!("the archive lacks {name:?}")
    }

    fn read(&self, name: &str) -> Result<impl Read + use<'_>> {
        let (start, size) = self.find(name)?;
        (&self.file).seek(SeekFrom::Start(start))?;
        Ok((&self.file).take(size))
    }

    fn json<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<T> {
        parse(&document(self.read(name)?, "", name)?, name)
    }

    fn saved(&self) -> Result<Found> {
        let mut images: Vec<Saved> = self.json("manifest.json")?;
        only_one(images.iter().map(|image| &image.config))?;
        let names = images.iter().flat_map(|image| image.repo_tags.iter().flatten()).cloned().collect();
        let image = images.swap_remove(0);
        let describe = |member: String| {
            let (_, size) = self.find(&member)?;
            // A blob is named for its digest. In the old format the configuration is too, but the OCI layers
            // are not.
            let name = member.strip_prefix("blobs/").unwrap_or(&member).trim_end_matches(".json");
            let digest = [name.replace('/', ":"), format!("sha256:{name}")];
            let digest = digest.into_iter().find(|digest| Hasher::like(digest).is_ok()).unwrap_or_default();
            anyhow::Ok(Descriptor { digest, size, member: Some(member), ..Descriptor::default() })
        };
        let layers = image.layers.into_iter().flatten().map(describe).collect::<Result<_>>()?;
        Ok((names, (describe(image.config)?, layers)))
    }

    fn layout(&self) -> Result<Found> {
        let is_layout = self.find("index.json").is_ok();
        ensure!(
            is_layout,
            "it has no manifest.json or index.json, so it is not a `docker save` or OCI archive"
        );
        let index: Manifest = self.json("index.json")?;
        let entries = || index.manifests.iter().flatten().filter(|entry| entry.may_run_here());
        index.for_this_platform()?;
        only_one(entries().map(|entry| &entry.digest))?;
        let names = entries()
            .filter_map(|entry| NAME_ANNOTATIONS.iter().find_map(|key| entry.annotations.as_ref()?.get(*key)))
            // The second annotation is often just a tag.
            .filter(|name| name.contains(['/', ':']));
        Ok((names.cloned().collect(), choose(self, index)?))
    }
}

impl Store for Archive {
    fn blob(&self, blob: &Descriptor) -> Result<Box<dyn Read + '_>> {
        let member =
            blob.member.clone().unwrap_or_else(|| format!("blobs/{}", blob.digest.replace(':', "/")));
        Ok(Box::new(self.read(&member)?))
    }
}

fn only_one<'a>(images: impl Iterator<Item = &'a String>) -> Result<()> {
    let count = BTreeSet::from_iter(images).len();
    ensure!(count == 1, "it holds {count} images; save one image in each archive");
    Ok(())
}

fn tidy(path: &[u8]) -> Option<Vec<u8>> {
    Some(names(path)?.join(&b'/'))
}

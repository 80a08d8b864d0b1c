//! Applies OCI layers in order, as the OCI image specification's `layer.md` says.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ramet_protocol::api::Code;
use ramet_protocol::limits::{MAX_IMAGE_ENTRIES, MAX_IMAGE_METADATA, MAX_IMAGE_SIZE};
use tar::{EntryType, Header};

use super::entries::{Entries, Entry, names};
use super::{too_large, within_size};
use crate::error::refusal;
use crate::ext4::{self, Blocks, Kind, Link, Metadata, Node, NodeId};

const ROOT: NodeId = 0;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Begins the names of what AUFS kept for itself.
const RESERVED: &[u8] = b".wh..wh.";
const MAX_NAME_BYTES: usize = 255;
const MAX_SYMLINKS: usize = 40;

/// The file tree that OCI layers build. It is in memory, and no path in an OCI layer is ever used as a path
/// on the host.
pub struct OciLayers {
    blocks: Blocks,
    nodes: Vec<Node>,
    layer: usize,
    entries: usize,
    metadata_bytes: u64,
    bytes: u64,
}

impl OciLayers {
    pub fn create(path: &Path) -> Result<Self> {
        let blocks = Blocks::create(path).with_context(|| format!("cannot make {}", path.display()))?;
        Ok(Self {
            blocks,
            nodes: vec![Node::directory(0o755)],
            layer: 0,
            entries: 0,
            metadata_bytes: 0,
            bytes: 0,
        })
    }

    /// Reads `tar` to its very end.
    pub fn add(&mut self, tar: impl Read) -> Result<()> {
        self.layer += 1;
        let mut bytes = self.bytes;
        let mut entries = Entries::new(within_size(tar, &mut bytes));
        while let Some(entry) = entries.next()? {
            self.apply(&entry, &mut entries.content)
                .with_context(|| format!("{:?}", String::from_utf8_lossy(&entry.path)))?;
        }
        io::copy(&mut { entries }.content.into_inner(), &mut io::sink())?;
        self.bytes = bytes;
        Ok(())
    }

    /// Makes a directory and its parents, unless it exists or a file is in its way.
    pub fn make_directory(&mut self, path: &str) -> Result<()> {
        let path = names(path.as_bytes()).filter(|_| !path.contains('\0'));
        self.walk(&path.context("it is not a path within the image")?, true).map(drop)
    }

    /// Returns where the image has data.
    pub fn finish(self) -> Result<Vec<Range<u64>>> {
        ext4::finish(self.blocks, self.nodes)
    }

    fn apply(&mut self, entry: &Entry, content: impl Read) -> Result<()> {
        let path = names(&entry.path).ok_or_else(|| refusal(Code::Damaged, "the path leaves the root"))?;
        let is_directory = match entry.header.entry_type() {
            EntryType::Regular => entry.path.ends_with(b"/"),
            kind => kind == EntryType::Directory,
        };
        let Some((&name, parents)) = path.split_last() else {
            ensure!(is_directory, "the root is not a directory");
            self.nodes[ROOT].metadata = metadata(entry)?;
            return Ok(());
        };
        if path.iter().any(|name| name.starts_with(RESERVED) && *name != OPAQUE) {
            return Ok(());
        }
        if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            self.count(0)?;
            if let Some(parent) = self.walk(parents, name == OPAQUE)? {
                self.hide(parent, Some(hidden).filter(|_| name != OPAQUE));
            }
            return Ok(());
        }

        let parent = self.walk(parents, true)?.context("its parent is not a directory")?;
        let node = if entry.header.entry_type() == EntryType::Link {
            self.link_target(&entry.link)?
        } else {
            let metadata = metadata(entry)?;
            self.metadata_bytes += metadata.attributes.as_ref().map_or(0, Vec::len) as u64;
            match self.child(parent, name).filter(|old| is_directory && self.nodes[*old].entries().is_some())
            {
                Some(old) => {
                    self.nodes[old].metadata = metadata;
                    old
                }
                None => {
                    let kind = if is_directory {
                        Kind::Directory(BTreeMap::new())
                    } else {
                        self.kind(entry, content)?
                    };
                    self.push(Node { metadata, kind })
                }
            }
        };
        self.count(name.len() + entry.link.len())?;
        self.link(parent, name, node)
    }

    fn kind(&mut self, entry: &Entry, content: impl Read) -> Result<Kind> {
        let kind = entry.header.entry_type();
        let is_sparse = entry.records.keys().any(|key| key.starts_with(b"GNU.sparse."));
        ensure!(!is_sparse && kind != EntryType::GNUSparse, "GNU tar's sparse files are not supported");
        Ok(match kind {
            EntryType::Regular | EntryType::Continuous => {
                ensure!(entry.size <= MAX_IMAGE_SIZE.0, too_large(MAX_IMAGE_SIZE));
                Kind::File { size: entry.size, extents: self.blocks.store(content)? }
            }
            EntryType::Symlink if entry.link.is_empty() => bail!("the link has no target"),
            EntryType::Symlink => Kind::Symlink(entry.link.clone()),
            EntryType::Char | EntryType::Block => {
                let major = entry.header.device_major()?.unwrap_or(0);
                let minor = entry.header.device_minor()?.unwrap_or(0);
                ensure!(major < 1 << 12 && minor < 1 << 20, "Linux has no device {major}:{minor}");
                Kind::Device { is_block: kind == EntryType::Block, major, minor }
            }
            EntryType::Fifo => Kind::Fifo,
            _ => bail!("tar entries of type {:?} are not supported", char::from(kind.as_byte())),
        })
    }

    fn link_target(&mut self, target: &[u8]) -> Result<NodeId> {
        let shown = String::from_utf8_lossy(target);
        let leaves = || refusal(Code::Damaged, format!("its hard link to {shown:?} leaves the root"));
        let found = match names(target).ok_or_else(leaves)?.split_last() {
            Some((name, parents)) => self.walk(parents, false)?.and_then(|parent| self.child(parent, name)),
            None => None,
        };
        found
            .filter(|node| self.nodes[*node].entries().is_none())
            .with_context(|| format!("it is a hard link to {shown:?}, which is not a file of the image"))
    }

    /// Finds a directory, following links as a process whose root is the image would. With
    /// `is_written`, makes those that are missing, and counts them all as part of this layer.
    fn walk(&mut self, path: &[&[u8]], is_written: bool) -> Result<Option<NodeId>> {
        let mut ahead: Vec<Vec<u8>> = path.iter().rev().map(|name| name.to_vec()).collect();
        let mut here = ROOT;
        let mut above = Vec::new();
        let mut symlinks = 0;
        while let Some(name) = ahead.pop() {
            let node = match (&name[..], self.child(here, &name)) {
                (b"" | b".", _) => continue,
                (b"..", _) => {
                    here = above.pop().unwrap_or(ROOT);
                    continue;
                }
                (_, Some(node)) => node,
                (_, None) if is_written => {
                    self.count(name.len())?;
                    self.push(Node::directory(0o755))
                }
                (_, None) => return Ok(None),
            };
            match &self.nodes[node].kind {
                Kind::Directory(_) => {
                    if is_written {
                        self.link(here, &name, node)?;
                    }
                    above.push(std::mem::replace(&mut here, node));
                }
                Kind::Symlink(target) => {
                    symlinks += 1;
                    ensure!(symlinks <= MAX_SYMLINKS, "the path has too many symbolic links");
                    if target.starts_with(b"/") {
                        here = ROOT;
                        above = Vec::new();
                    }
                    ahead.extend(target.rsplit(|byte| *byte == b'/').map(<[u8]>::to_vec));
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(here))
    }

    /// Removes what lower layers put at one name of a directory, or at all. A whiteout may come
    /// after the entries of its own layer, and those stay.
    fn hide(&mut self, directory: NodeId, name: Option<&[u8]>) {
        let layer = self.layer;
        let mut ahead = vec![(directory, name)];
        while let Some((node, name)) = ahead.pop() {
            let Kind::Directory(entries) = &mut self.nodes[node].kind else { continue };
            let Some(name) = name else {
                entries.retain(|_, link| link.layer == layer);
                ahead.extend(entries.values().map(|link| (link.node, None)));
                continue;
            };
            match entries.get(name) {
                Some(link) if link.layer == layer => ahead.push((link.node, None)),
                _ => drop(entries.remove(name)),
            }
        }
    }

    fn child(&self, directory: NodeId, name: &[u8]) -> Option<NodeId> {
        Some(self.nodes[directory].entries()?.get(name)?.node)
    }

    fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn link(&mut self, directory: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        ensure!(name.len() <= MAX_NAME_BYTES, "a name is over {MAX_NAME_BYTES} bytes long");
        if let Kind::Directory(entries) = &mut self.nodes[directory].kind {
            entries.insert(name.to_vec(), Link { node, layer: self.layer });
        }
        Ok(())
    }

    fn count(&mut self, metadata_bytes: usize) -> Result<()> {
        self.entries += 1;
        self.metadata_bytes += metadata_bytes as u64;
        ensure!(self.entries <= MAX_IMAGE_ENTRIES, too_large(format_args!("{MAX_IMAGE_ENTRIES} files")));
        let fits = self.metadata_bytes <= MAX_IMAGE_METADATA.0;
        ensure!(fits, too_large(format_args!("{MAX_IMAGE_METADATA} of names and attributes")));
        Ok(())
    }
}

fn metadata(entry: &Entry) -> Result<Metadata> {
    let id = |name, field| u32::try_from(entry.number(name, field)?).context("its owner's id is too large");
    let attributes = entry
        .records
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?, &value[..])));
    let mode = if entry.header.entry_type().is_symlink() { 0o777 } else { entry.header.mode().unwrap_or(0) };
    Ok(Metadata {
        mode: (mode & 0o7777) as u16,
        uid: id("uid", Header::uid)?,
        gid: id("gid", Header::gid)?,
        mtime: match entry.text("mtime") {
            Some(text) => time(text).context("its mtime is not a number")?,
            None => (entry.header.mtime().unwrap_or(0) as i64, 0),
        },
        attributes: ext4::encode_attributes(attributes)?,
    })
}

/// Parses a time in decimal seconds.
fn time(text: &str) -> Option<(i64, u32)> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: i128 = format!("{seconds}{fraction:0<9.9}").parse().ok()?;
    Some((
        nanoseconds.div_euclid(1_000_000_000).try_into().ok()?,
        nanoseconds.rem_euclid(1_000_000_000) as u32,
    ))
}

//! Writes an ext4 file system in one pass. The format is that of the kernel's
//! `Documentation/filesystems/ext4`.
//!
//! The writer is our own because the others do not fit. `mke2fs -d` and `debugfs` need each file on the host
//! first, and without root, or for some names, cannot make what an OCI layer describes. The `arcbox-ext4`
//! crate writes no journal, which a VM's disk needs in order to survive a crash. `bux-e2fs` and `ext4-mkfs`
//! wrap C libraries, which would then handle the names and attributes of an untrusted image.
//!
//! A file's data goes to its final place as it arrives, and everything else follows once the tree is known,
//! which `flex_bg` allows. `meta_bg` lets the result grow to any size with no blocks reserved for that.

mod blocks;
mod groups;
mod inode;
mod xattr;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};

pub use blocks::{Blocks, Extent};
pub use xattr::encode as encode_attributes;

const BLOCK: usize = 4096;
const GROUP_BLOCKS: u32 = 32768;
/// One for each 16 KiB, in the groups that a guest adds too.
const GROUP_INODES: u32 = 8192;
const INODE_BYTES: usize = 256;
const ROOT_INODE: u32 = 2;
const JOURNAL_INODE: u32 = 8;
const FIRST_INODE: u32 = 11;
const MAX_LINKS: u32 = 65000;
const UUID: [u8; 16] = *b"rame\x74\x00\x40\x00\x80\0\0\0\0\0\0\x02";

/// An index into a list of nodes, of which the first is the root.
pub type NodeId = usize;

#[derive(Default)]
pub struct Metadata {
    /// Without the type.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub mtime: (i64, u32),
    /// From [`encode_attributes`].
    pub attributes: Option<Vec<u8>>,
}

pub struct Node {
    pub metadata: Metadata,
    pub kind: Kind,
}

pub enum Kind {
    Directory(BTreeMap<Vec<u8>, Link>),
    File { size: u64, extents: Vec<Extent> },
    Symlink(Vec<u8>),
    Device { is_block: bool, major: u32, minor: u32 },
    Fifo,
}

#[derive(Clone, Copy)]
pub struct Link {
    pub node: NodeId,
    /// The last OCI layer that wrote at or below this name.
    pub layer: usize,
}

impl Node {
    pub fn directory(mode: u16) -> Self {
        Self { metadata: Metadata { mode, ..Metadata::default() }, kind: Kind::Directory(BTreeMap::new()) }
    }

    pub fn entries(&self) -> Option<&BTreeMap<Vec<u8>, Link>> {
        if let Kind::Directory(entries) = &self.kind { Some(entries) } else { None }
    }

    /// Its type in an inode's mode, and in a directory's entry.
    fn types(&self) -> (u16, u8) {
        match self.kind {
            Kind::File { .. } => (0o100000, 1),
            Kind::Directory(_) => (0o040000, 2),
            Kind::Device { is_block: false, .. } => (0o020000, 3),
            Kind::Device { is_block: true, .. } => (0o060000, 4),
            Kind::Fifo => (0o010000, 5),
            Kind::Symlink(_) => (0o120000, 7),
        }
    }
}

/// A node's place in the file system.
#[derive(Clone, Copy, Default)]
struct Place {
    /// Zero if no name leads to it.
    inode: u32,
    links: u32,
    parent: u32,
}

/// Writes all but the files' data, and returns where the image has data.
pub fn finish(mut blocks: Blocks, mut nodes: Vec<Node>) -> Result<Vec<Range<u64>>> {
    let lost = Link { node: nodes.len(), layer: 0 };
    nodes.push(Node::directory(0o700));
    if let Kind::Directory(entries) = &mut nodes[0].kind {
        entries.entry(b"lost+found".to_vec()).or_insert(lost);
    }
    let (order, places) = number(&nodes)?;
    for (node, place) in nodes.iter().zip(&places) {
        if let (Kind::File { extents, .. }, 0) = (&node.kind, place.inode) {
            extents.iter().for_each(|extent| blocks.free(extent));
        }
    }

    let mut table = vec![0; (FIRST_INODE as usize - 2 + order.len()) * INODE_BYTES];
    let mut directories = Vec::new();
    for id in order {
        let node = &nodes[id];
        let place = places[id];
        let listing = node.entries().map(|entries| {
            directories.push(place.inode);
            let children = entries
                .iter()
                .map(|(name, link)| (&name[..], places[link.node].inode, nodes[link.node].types().1));
            inode::listing(
                [(&b"."[..], place.inode, 2), (b"..", place.parent, 2)].into_iter().chain(children),
            )
        });
        let bytes = inode::encode(&mut blocks, node, place.links, listing.as_deref())?;
        put(&mut table, (place.inode as usize - 1) * INODE_BYTES, bytes);
    }
    let journal = inode::journal(&mut blocks)?;
    put(&mut table, (JOURNAL_INODE as usize - 1) * INODE_BYTES, journal);
    groups::write(&mut blocks, &table, &directories, &journal)?;
    Ok(blocks.data_ranges()?)
}

/// Numbers the nodes that the root leads to, with the files of a directory next to each other.
fn number(nodes: &[Node]) -> Result<(Vec<NodeId>, Vec<Place>)> {
    let mut places = vec![Place::default(); nodes.len()];
    places[0] = Place { inode: ROOT_INODE, links: 2, parent: ROOT_INODE };
    let mut order = vec![0];
    let mut next = 0;
    while let Some(&parent) = order.get(next) {
        next += 1;
        for (name, &Link { node, .. }) in nodes[parent].entries().into_iter().flatten() {
            if places[node].inode == 0 {
                places[node].inode = FIRST_INODE - 1 + order.len() as u32;
                order.push(node);
            }
            places[node].links += 1;
            let name = String::from_utf8_lossy(name);
            ensure!(places[node].links <= MAX_LINKS, "{name:?} has over {MAX_LINKS} hard links");
            if nodes[node].entries().is_some() {
                places[node].links += 1;
                places[node].parent = places[parent].inode;
                places[parent].links += 1;
            }
        }
    }
    Ok((order, places))
}

fn put(target: &mut [u8], offset: usize, bytes: impl AsRef<[u8]>) {
    let bytes = bytes.as_ref();
    target[offset..offset + bytes.len()].copy_from_slice(bytes);
}

/// Puts little-endian numbers of one width at their offsets.
fn put_all<const WIDTH: usize>(target: &mut [u8], fields: &[(usize, u32)]) {
    for (offset, value) in fields {
        put(target, *offset, &value.to_le_bytes()[..WIDTH]);
    }
}

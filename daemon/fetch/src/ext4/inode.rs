//! Inodes, with their extent trees and directory listings, and the journal.

use std::io;

use super::blocks::offset;
use super::{BLOCK, Blocks, Extent, INODE_BYTES, Kind, MAX_LINKS, Metadata, Node, UUID, put, put_all};

pub type Inode = [u8; INODE_BYTES];

/// `i_block`, which holds the root of the extent tree, a short link's target or a device's number.
pub const MAP: std::ops::Range<usize> = 0x28..0x64;
const USES_EXTENTS: u32 = 0x80000;
const ENTRY_BYTES: usize = 12;
/// The journal takes 64 MiB, or 16 MiB in an image that holds less than 64.
const SMALL_JOURNAL: u32 = 4096;
const JOURNAL: u32 = 16384;

/// A directory's `listing` is its content.
pub fn encode(blocks: &mut Blocks, node: &Node, links: u32, listing: Option<&[u8]>) -> io::Result<Inode> {
    let mut inode = [0; INODE_BYTES];
    let mut store = |inode: &mut Inode, bytes: &[u8]| {
        let extents = blocks.store(bytes)?;
        io::Result::Ok((bytes.len() as u64, map(blocks, inode, &extents)?))
    };
    let (size, mut count) = match &node.kind {
        Kind::Directory(_) => store(&mut inode, listing.unwrap_or_default())?,
        Kind::Symlink(target) if target.len() >= MAP.len() => store(&mut inode, target)?,
        Kind::Symlink(target) => {
            put(&mut inode, MAP.start, target);
            (target.len() as u64, 0)
        }
        Kind::File { size, extents } => (*size, map(blocks, &mut inode, extents)?),
        Kind::Device { major, minor, .. } => {
            let field = match major | minor {
                ..256 => (MAP.start, major << 8 | minor),
                _ => (MAP.start + 4, minor & 0xff | major << 8 | (minor & !0xff) << 12),
            };
            put_all::<4>(&mut inode, &[field]);
            (0, 0)
        }
        Kind::Fifo => (0, 0),
    };
    let Metadata { mode, uid, gid, mtime: (seconds, nanoseconds), ref attributes } = node.metadata;
    if let Some(attributes) = attributes {
        put_all::<4>(&mut inode, &[(0x68, blocks.add(attributes)?)]);
        count += 1;
    }
    // Two more bits of seconds lie below the nanoseconds.
    let seconds = seconds.clamp(i32::MIN.into(), i64::from(i32::MAX) + (3 << 32));
    let extra = ((seconds - i64::from(seconds as i32)) >> 32) as u32 | nanoseconds << 2;
    for (field, extra_field) in [(0x8, 0x8c), (0xc, 0x84), (0x10, 0x88), (0x90, 0x94)] {
        put_all::<4>(&mut inode, &[(field, seconds as u32), (extra_field, extra)]);
    }
    // A directory with too many subdirectories to count says 1.
    let links = if links > MAX_LINKS { 1 } else { links };
    let mode = u32::from(node.types().0 | mode);
    put_all::<2>(&mut inode, &[(0, mode), (0x2, uid), (0x78, uid >> 16), (0x18, gid), (0x7a, gid >> 16)]);
    put_all::<2>(&mut inode, &[(0x1a, links), (0x80, 32)]);
    put_all::<4>(&mut inode, &[(0x4, size as u32), (0x6c, (size >> 32) as u32), (0x1c, count * 8)]);
    Ok(inode)
}

/// Gives the inode an extent tree, and returns how many blocks the data and the tree take.
fn map(blocks: &mut Blocks, inode: &mut Inode, extents: &[Extent]) -> io::Result<u32> {
    let mut count = extents.iter().map(|extent| extent.count).sum();
    // An entry of a leaf, like one of an index, is three words and begins with a logical block.
    let mut level: Vec<[u32; 3]> = extents.iter().map(|e| [e.logical, e.count, e.start]).collect();
    let mut depth = 0;
    while level.len() > capacity(MAP.len()) {
        let mut above = Vec::new();
        for entries in level.chunks(capacity(BLOCK)) {
            above.push([entries[0][0], blocks.add(&tree_node(entries, depth, BLOCK))?, 0]);
            count += 1;
        }
        level = above;
        depth += 1;
    }
    put(inode, MAP.start, tree_node(&level, depth, MAP.len()));
    put_all::<4>(inode, &[(0x20, USES_EXTENTS)]);
    Ok(count)
}

fn capacity(bytes: usize) -> usize {
    bytes / ENTRY_BYTES - 1
}

fn tree_node(entries: &[[u32; 3]], depth: u32, size: usize) -> Vec<u8> {
    let mut node = vec![0; ENTRY_BYTES];
    put_all::<2>(
        &mut node,
        &[(0, 0xf30a), (2, entries.len() as u32), (4, capacity(size) as u32), (6, depth)],
    );
    node.extend(entries.iter().flatten().flat_map(|word| word.to_le_bytes()));
    node
}

/// Encodes a directory's content from each entry's name, inode and type.
pub fn listing<'a>(entries: impl Iterator<Item = (&'a [u8], u32, u8)>) -> Vec<u8> {
    // The last entry of a block reaches to its end.
    let close_block = |bytes: &mut Vec<u8>, last: usize| {
        let end = bytes.len().next_multiple_of(BLOCK);
        bytes.resize(end, 0);
        put_all::<2>(bytes, &[(last + 4, (end - last) as u32)]);
    };
    let mut bytes = Vec::new();
    let mut last = 0;
    for (name, inode, kind) in entries {
        let length = (8 + name.len()).next_multiple_of(4);
        if bytes.len() % BLOCK + length > BLOCK {
            close_block(&mut bytes, last);
        }
        last = bytes.len();
        bytes.extend(inode.to_le_bytes());
        bytes.extend((length as u16).to_le_bytes());
        bytes.extend([name.len() as u8, kind]);
        bytes.extend(name);
        bytes.resize(last + length, 0);
    }
    close_block(&mut bytes, last);
    bytes
}

/// An empty journal, which is a hole but for its first block.
pub fn journal(blocks: &mut Blocks) -> io::Result<Inode> {
    let count = if blocks.next < JOURNAL { SMALL_JOURNAL } else { JOURNAL };
    let extents = blocks.allocate(0, count);
    let mut header = [0; BLOCK];
    // The magic number, version 2, the block size, length, first block, first sequence number and users.
    let fields =
        [(0, 0xc03b_3998), (4, 4), (0xc, BLOCK as u32), (0x10, count), (0x14, 1), (0x18, 1), (0x40, 1)];
    put_all::<4>(&mut header, &fields.map(|(field, value)| (field, value.swap_bytes())));
    put(&mut header, 0x30, UUID);
    blocks.write(extents[0].start, &header)?;
    let metadata = Metadata { mode: 0o600, ..Metadata::default() };
    encode(blocks, &Node { metadata, kind: Kind::File { size: offset(count), extents } }, 1, None)
}

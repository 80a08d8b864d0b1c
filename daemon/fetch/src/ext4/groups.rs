//! Block groups: their bitmaps, inode tables and descriptors, and the superblock.

use std::io;
use std::ops::Range;

use super::blocks::offset;
use super::inode::{Inode, MAP};
use super::{
    BLOCK, Blocks, FIRST_INODE, GROUP_BLOCKS, GROUP_INODES, INODE_BYTES, JOURNAL_INODE, UUID, put, put_all,
};

const DESCRIPTOR_BYTES: usize = 64;
/// How many groups share a block of descriptors.
const META_GROUP: u32 = (BLOCK / DESCRIPTOR_BYTES) as u32;
const TABLE_BYTES: usize = GROUP_INODES as usize * INODE_BYTES;
/// Enough to boot on a disk that is no larger than the image.
const SPARE_BLOCKS: u32 = 4096;
const SPARE_INODES: u32 = 1024;
/// The image is a whole number of MiB.
const SIZE_STEP: u32 = 256;
const TABLE_IS_ZEROED: u32 = 4;

/// has_journal, ext_attr and dir_index.
const COMPATIBLE: u32 = 0x4 | 0x8 | 0x20;
/// filetype, meta_bg, extent, 64bit and flex_bg.
const INCOMPATIBLE: u32 = 0x2 | 0x10 | 0x40 | 0x80 | 0x200;
/// sparse_super, large_file, huge_file, uninit_bg, dir_nlink and extra_isize. uninit_bg lets a guest
/// add groups without writing their inode tables.
const READ_ONLY_COMPATIBLE: u32 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;

fn has_superblock(group: u32) -> bool {
    group == 0 || [3_u32, 5, 7].iter().any(|base| base.pow(group.ilog(*base)) == group)
}

fn has_descriptors(group: u32) -> bool {
    [0, 1, META_GROUP - 1].contains(&(group % META_GROUP))
}

/// The blocks at the start of a group that hold its copies of the superblock and the group descriptors.
pub fn head(group: u32) -> Range<u32> {
    let start = group * GROUP_BLOCKS;
    start..start + u32::from(has_superblock(group)) + u32::from(has_descriptors(group))
}

/// `table` has the inodes in use, which are the first ones. `directories` is in order.
pub fn write(blocks: &mut Blocks, table: &[u8], directories: &[u32], journal: &Inode) -> io::Result<()> {
    let inodes = (table.len() / INODE_BYTES) as u32;
    // Where each group has its two bitmaps and its table, which may themselves call for a group.
    let mut places = Vec::new();
    let size = loop {
        let for_inodes = (inodes + SPARE_INODES - 1) / GROUP_INODES * GROUP_BLOCKS + 1;
        let size = (blocks.next + SPARE_BLOCKS).max(for_inodes).next_multiple_of(SIZE_STEP);
        if places.len() as u32 >= size.div_ceil(GROUP_BLOCKS) {
            break size;
        }
        places.push(blocks.allocate_run(2 + (TABLE_BYTES / BLOCK) as u32));
    };
    let groups = places.len() as u32;
    (0..groups).for_each(|group| blocks.mark(head(group), true));
    blocks.mark(size..groups * GROUP_BLOCKS, true);
    blocks.used.resize(groups as usize * BLOCK, 0);
    blocks.file.set_len(offset(size))?;

    let mut descriptors = Vec::new();
    let mut free_blocks = 0;
    let mut tables = table.chunks(TABLE_BYTES);
    for ((group, place), bitmap) in (0..).zip(places).zip(blocks.used.chunks(BLOCK)) {
        let table = tables.next().unwrap_or_default();
        let used = (table.len() / INODE_BYTES) as u32;
        let mut inode_bitmap = [0xff_u8; BLOCK];
        (used..GROUP_INODES).for_each(|inode| inode_bitmap[inode as usize / 8] &= !(1 << (inode % 8)));
        blocks.write(place, &[bitmap, &inode_bitmap, table].concat())?;

        let free = bitmap.iter().map(|byte| byte.count_zeros()).sum();
        free_blocks += free;
        let before = |group: u32| directories.partition_point(|inode| *inode <= group * GROUP_INODES) as u32;
        let mut descriptor = [0; DESCRIPTOR_BYTES];
        put_all::<4>(&mut descriptor, &[(0, place), (4, place + 1), (8, place + 2)]);
        put_all::<2>(
            &mut descriptor,
            &[(0xc, free), (0xe, GROUP_INODES - used), (0x1c, GROUP_INODES - used)],
        );
        put_all::<2>(&mut descriptor, &[(0x10, before(group + 1) - before(group)), (0x12, TABLE_IS_ZEROED)]);
        let sum =
            crc16(&[&UUID, &group.to_le_bytes()[..], &descriptor[..0x1e], &descriptor[0x20..]].concat());
        put(&mut descriptor, 0x1e, sum.to_le_bytes());
        descriptors.extend(descriptor);
    }

    let mut superblock = superblock(journal);
    let all_inodes = groups * GROUP_INODES;
    put_all::<4>(
        &mut superblock,
        &[(0, all_inodes), (4, size), (0xc, free_blocks), (0x10, all_inodes - inodes)],
    );
    for group in 0..groups {
        put_all::<2>(&mut superblock, &[(0x5a, group)]);
        if has_superblock(group) {
            let boot_sector: &[u8] = if group == 0 { &[0; 1024] } else { &[] };
            blocks.write(head(group).start, &[boot_sector, &superblock].concat())?;
        }
        if has_descriptors(group) {
            let shared = descriptors.chunks(BLOCK).nth((group / META_GROUP) as usize);
            blocks.write(head(group).end - 1, shared.unwrap_or_default())?;
        }
    }
    Ok(())
}

/// The superblock, without its counts.
fn superblock(journal: &Inode) -> [u8; 1024] {
    let mut bytes = [0; 1024];
    let words = [
        (0x18, BLOCK.ilog2() - 10),
        (0x1c, BLOCK.ilog2() - 10),
        (0x20, GROUP_BLOCKS),
        (0x24, GROUP_BLOCKS),
        (0x28, GROUP_INODES),
        (0x4c, 1), // the revision
        (0x54, FIRST_INODE),
        (0x5c, COMPATIBLE),
        (0x60, INCOMPATIBLE),
        (0x64, READ_ONLY_COMPATIBLE),
        (0xe0, JOURNAL_INODE),
        (0x100, 0xc), // mount with user_xattr and acl
        (0x160, 1),   // directory hashes are signed
        (0x174, 4),   // 16 groups keep their tables together
    ];
    put_all::<4>(&mut bytes, &words);
    let halves = [
        (0x36, 0xffff), // no check after some number of mounts
        (0x38, 0xef53),
        (0x3a, 1), // clean
        (0x3c, 1), // go on after errors
        (0x58, INODE_BYTES as u32),
        (0xfc, 0x101), // half MD4 for directories, and the copy of the journal's inode below
        (0xfe, DESCRIPTOR_BYTES as u32),
        (0x15c, 32), // the extra fields that an inode has, and should have
        (0x15e, 32),
    ];
    put_all::<2>(&mut bytes, &halves);
    put(&mut bytes, 0x68, UUID);
    put(&mut bytes, 0xec, UUID); // the seed of directory hashes
    put(&mut bytes, 0x10c, [&journal[MAP], &journal[0x6c..0x70], &journal[4..8]].concat());
    bytes
}

fn crc16(bytes: &[u8]) -> u16 {
    let step = |sum: u16, _| (sum >> 1) ^ ((sum & 1) * 0xa001);
    bytes.iter().fold(!0, |sum, byte| (0..8).fold(sum ^ u16::from(*byte), step))
}

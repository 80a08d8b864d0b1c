//! A block of extended attributes.

use anyhow::{Context, Result, ensure};

use super::{BLOCK, put, put_all};

const HEADER_BYTES: usize = 32;
const ENTRY_BYTES: usize = 16;
const ACCESS_ACL: u8 = 2;
const DEFAULT_ACL: u8 = 3;
const PREFIXES: [(&str, u8); 5] = [
    ("user.", 1),
    ("system.posix_acl_access", ACCESS_ACL),
    ("system.posix_acl_default", DEFAULT_ACL),
    ("trusted.", 4),
    ("security.", 6),
];

/// Leaves out the attributes of other systems, such as `com.apple.*`, as Docker does.
pub fn encode<'a>(attributes: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Result<Option<Vec<u8>>> {
    let mut entries = Vec::new();
    for (name, value) in attributes {
        let known = |(prefix, index): &(&str, u8)| Some((*index, name.strip_prefix(prefix.as_bytes())?));
        let Some((index, name)) = PREFIXES.iter().find_map(known) else { continue };
        let is_acl = matches!(index, ACCESS_ACL | DEFAULT_ACL);
        let is_valid = name.is_empty() == is_acl && name.len() < 256 && !name.contains(&0);
        ensure!(is_valid, "an extended attribute has a bad name");
        let value = if is_acl { stored_acl(value).context("its ACL is malformed")? } else { value.to_vec() };
        entries.push((index, name.len(), name, value));
    }
    if entries.is_empty() {
        return Ok(None);
    }
    // The kernel's search relies on this order.
    entries.sort();

    let mut block = vec![0; BLOCK];
    put_all::<4>(&mut block, &[(0, 0xea02_0000), (4, 1), (8, 1)]);
    let mut front = HEADER_BYTES;
    let mut back = BLOCK;
    for (index, _, name, value) in entries {
        let length = (ENTRY_BYTES + name.len()).next_multiple_of(4);
        let padded = value.len().next_multiple_of(4);
        // Four zeros end the entries.
        ensure!(front + length + 4 + padded <= back, "its extended attributes take over {BLOCK} bytes");
        back -= padded;
        put(&mut block, back, &value);
        let hash = name.iter().fold(0_u32, |hash, byte| hash.rotate_left(5) ^ u32::from(*byte));
        let words = block[back..back + padded].as_chunks().0.iter();
        let hash = words.fold(hash, |hash, word| hash.rotate_left(16) ^ u32::from_le_bytes(*word));
        let entry = &mut block[front..];
        put(entry, 0, [name.len() as u8, index]);
        put_all::<2>(entry, &[(2, if padded == 0 { 0 } else { back as u32 })]);
        put_all::<4>(entry, &[(8, value.len() as u32), (12, hash)]);
        put(entry, ENTRY_BYTES, name);
        front += length;
    }
    Ok(Some(block))
}

/// ext4 has its own version number, and leaves out the id of an entry that names nobody.
fn stored_acl(value: &[u8]) -> Option<Vec<u8>> {
    const NAMED_USER: u8 = 2;
    const NAMED_GROUP: u8 = 8;
    let (entries, []) = value.strip_prefix(&[2, 0, 0, 0])?.as_chunks::<8>() else { return None };
    let stored =
        entries.iter().flat_map(|e| if matches!(e[0], NAMED_USER | NAMED_GROUP) { e } else { &e[..4] });
    Some([1, 0, 0, 0].iter().chain(stored).copied().collect())
}

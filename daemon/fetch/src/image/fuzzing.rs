//! The fuzz target `layers`: the OCI layers of an image, through to the file system that they make.

use std::io::{Read, Write};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use flate2::write::GzEncoder;
use ramet_fuzz_kit::{Input, Target, join, noise, scratch, split};
use tar::EntryType::{self, Block, Char, Directory, Fifo, GNULongLink, GNULongName, Link, Regular, Symlink};
use tar::Header;

use super::OciLayers;
use crate::stream::decompress;

pub const TARGET: Target = Target { name: "layers", run, seeds };

/// Starts a part that is a layer's own bytes. Any other part is a series of choices.
const AS_IT_IS: &[u8] = b"=";
/// A few KiB of zstd unpack to over 100 MiB, which only slows the search.
const MAX_LAYER_BYTES: u64 = 4 << 20;
const NAMES: [&[u8]; 10] =
    [b"a", b"b", b"c", b"a", b"b", b".", b".wh.a", b".wh.b", b".wh..wh..opq", &[b'n'; 255]];
const ACL: &[u8] = b"\x02\0\0\0\x01\0\x07\0\xff\xff\xff\xff\x02\0\x05\0\xe8\x03\0\0";

/// Each part is a layer.
fn run(input: &[u8]) -> bool {
    let root = scratch();
    let path = root.path().join("disk.img");
    let Ok(extents) = unpack(input, &path) else { return false };
    let length = path.metadata().unwrap().len();
    assert!(extents.iter().all(|extent| extent.end <= length));
    // `e2fsck` takes longer than all the rest. It wants `lost+found` to be a directory, and Linux does not.
    if input.len().is_multiple_of(4) && !input.windows(10).any(|name| name == b"lost+found") {
        let mut e2fsck = Command::new("e2fsck");
        let checked = e2fsck.env("PATH", "/usr/sbin:/sbin:/usr/bin").arg("-fn").arg(&path).output().unwrap();
        assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stdout));
    }
    true
}

fn unpack(input: &[u8], path: &Path) -> Result<Vec<std::ops::Range<u64>>> {
    let mut layers = OciLayers::create(path)?;
    for part in split(input) {
        let layer = part.strip_prefix(AS_IT_IS).map_or_else(|| tar(part), <[u8]>::to_vec);
        layers.add(decompress(&layer[..])?.0.take(MAX_LAYER_BYTES))?;
    }
    layers.make_directory("/a/b")?;
    layers.finish()
}

/// Entries with right checksums, which few changes of a header's bytes would leave.
fn tar(choices: &[u8]) -> Vec<u8> {
    let mut input = Input::new(choices);
    let mut tar = Vec::new();
    while !input.is_empty() {
        let kind = input.pick(&[Directory, Regular, Symlink, Directory, Regular, Link, Char, Block, Fifo]);
        let mut header = Header::new_gnu();
        header.set_mode(input.usually(0o755) as u32);
        header.set_uid(input.usually(0));
        header.set_gid(input.usually(0));
        header.set_mtime(input.usually(1));
        header.set_device_major(input.usually(1) as u32).unwrap();
        header.set_device_minor(input.usually(3) as u32).unwrap();
        append(&mut tar, Header::new_gnu(), GNULongName, &path(&mut input));
        if matches!(kind, Symlink | Link) {
            append(&mut tar, Header::new_gnu(), GNULongLink, &path(&mut input));
        }
        while input.rarely() {
            append(&mut tar, Header::new_gnu(), EntryType::XHeader, &record(&mut input));
        }
        let content = if kind == Regular { content(&mut input) } else { Vec::new() };
        append(&mut tar, header, kind, &content);
    }
    tar
}

fn append(tar: &mut Vec<u8>, mut header: Header, kind: EntryType, content: &[u8]) {
    header.set_entry_type(kind);
    header.set_size(content.len() as u64);
    header.set_cksum();
    tar.extend_from_slice(header.as_bytes());
    tar.extend_from_slice(content);
    tar.resize(tar.len().next_multiple_of(512), 0);
}

fn path(input: &mut Input) -> Vec<u8> {
    let name = |_| match input.byte() {
        ..232 => input.pick(&NAMES),
        232..244 => input.pick(&[&b".."[..], b""]),
        244.. => input.bytes(),
    };
    let names: Vec<_> = (0..3).map(name).collect();
    names[input.below(3)..].join(&b'/')
}

/// Blocks of data and of zeros in turn, so that a file can have many extents.
fn content(input: &mut Input) -> Vec<u8> {
    let blocks = if input.rarely() { input.below(16) } else { 0 };
    let mut content: Vec<u8> = (0..blocks).flat_map(|block| [(block % 2) as u8; 4096]).collect();
    content.extend_from_slice(input.bytes());
    content
}

/// A pax record.
fn record(input: &mut Input) -> Vec<u8> {
    let keys = ["size", "uid", "mtime", "path", "linkpath", "SCHILY.xattr.user.", "SCHILY.xattr.security.a"];
    let (key, value) = match input.below(4) {
        0 => (input.pick(&keys), input.number().cast_signed().to_string().into_bytes()),
        1 => (input.pick(&keys), input.bytes().repeat(input.below(128))),
        2 => ("SCHILY.xattr.user.a", input.bytes().to_vec()),
        _ => ("SCHILY.xattr.system.posix_acl_access", [ACL, input.bytes()].concat()),
    };
    let rest = [b" ", key.as_bytes(), b"=", &value, b"\n"].concat();
    [format!("{:05}", rest.len() + 5).into_bytes(), rest].concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let mut small = Vec::new();
    append(&mut small, Header::new_gnu(), EntryType::XHeader, b"12 path=a/c\n14 mtime=-1.5\n");
    append(&mut small, Header::new_ustar(), Regular, b"content");
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzip.write_all(&small).unwrap();
    let packed = [gzip.finish().unwrap(), zstd::bulk::compress(&small, 1).unwrap(), small];
    let chosen = noise(64, 24);
    let chosen = chosen.chunks(2).map(join).chain(chosen.iter().cloned());
    packed.iter().map(|layer| [AS_IT_IS, layer].concat()).chain(chosen).collect()
}

#[test]
fn known_inputs_pass_and_many_seeds_are_accepted() {
    let accepted = TARGET.replay();
    assert!(accepted > 0.2, "{accepted}");
}

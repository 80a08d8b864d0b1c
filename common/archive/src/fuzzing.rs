//! The fuzz target `archive`: hostile entries, unpacked beside files that they must not touch.
//!
//! Paths are made of a few names, and an absolute one leads into the scratch directory.

use std::collections::BTreeMap;
use std::fs::{self, Metadata, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use ramet_fuzz_kit::{Input, Target, noise, scratch};
use tar::{EntryType, Header};

use crate::{TEMPORARY_PREFIX, Trust, unpack};

pub const TARGET: Target = Target { name: "archive", run, seeds: || noise(64, 60) };

const MAX_ENTRIES: usize = 16;
/// The most parts of a path. The destination lies as deep, so no `..` leaves the scratch directory.
const DEPTH: usize = 3;
const BLOCK_BYTES: usize = 512;

fn run(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    let root = scratch();
    let parent = root.path().join("a/".repeat(DEPTH));
    let destination = parent.join("copy");
    fs::create_dir_all(&parent).unwrap();
    fs::write(parent.join("b"), "outside").unwrap();
    let source = input.pick(&["top", "top", "."]);
    // What the archive may change.
    let mut copy = destination.clone();
    if input.flag() {
        fs::create_dir(&destination).unwrap();
        fs::write(destination.join("b"), "beside").unwrap();
        symlink("..", destination.join("up")).unwrap();
        copy.extend((source != ".").then_some(source));
    }
    let is_trusted = input.rarely();
    let trust = if is_trusted { Trust::Full } else { Trust::OnlyCopyOf(source.as_ref()) };
    // A trusted archive names its own top.
    let copy = if is_trusted { &destination } else { &copy };
    let archive = Forger { input, top: source, parent: &parent, bytes: Vec::new() }.archive();

    let before = list(root.path(), copy);
    let _refused = unpack(&archive[..], &destination, trust);
    let after = list(root.path(), copy);

    let outside = |all: &BTreeMap<PathBuf, Metadata>| -> Vec<_> {
        let outside = all.iter().filter(|(path, _)| !path.starts_with(copy));
        let describe = |(path, found): (&PathBuf, &Metadata)| {
            let content = (!found.is_dir()).then(|| (found.len(), found.nlink(), found.modified().unwrap()));
            (path.clone(), found.ino(), found.mode(), content)
        };
        outside.map(describe).collect()
    };
    assert_eq!(outside(&after), outside(&before));
    let made: Vec<_> = after.iter().filter(|(path, _)| !before.contains_key(*path)).collect();
    for (path, found) in &made {
        assert!(!path.file_name().unwrap().as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()), "{path:?}");
        if !is_trusted && found.is_file() {
            assert_eq!(found.mode() & 0o6000, 0, "{path:?}");
            // A file system rounds up to its own blocks.
            let allowed = archive.len() as u64 + 2 * found.blksize();
            assert!(found.blocks() * 512 <= allowed, "{path:?} takes more space than its archive");
        }
    }
    !made.is_empty()
}

/// Opens up the directories in `copy`, so that any user can read and remove them.
fn list(root: &Path, copy: &Path) -> BTreeMap<PathBuf, Metadata> {
    let mut all = BTreeMap::new();
    let mut todo = vec![root.to_owned()];
    while let Some(path) = todo.pop() {
        let found = path.symlink_metadata().unwrap();
        if found.is_dir() {
            if path.starts_with(copy) {
                fs::set_permissions(&path, Permissions::from_mode(0o700)).unwrap();
            }
            todo.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        }
        all.insert(path, found);
    }
    all
}

struct Forger<'a, 'b> {
    input: &'a mut Input<'b>,
    top: &'a str,
    parent: &'a Path,
    bytes: Vec<u8>,
}

impl Forger<'_, '_> {
    fn archive(mut self) -> Vec<u8> {
        use EntryType::*;
        if !self.input.rarely() {
            self.entry(Directory, self.top.as_bytes());
        }
        for _ in 0..MAX_ENTRIES {
            if self.input.is_empty() {
                break;
            }
            let usual =
                self.input.pick(&[Regular, Directory, Directory, Symlink, Symlink, Link, Fifo, GNUSparse]);
            let kind = if self.input.rarely() { EntryType::new(self.input.byte()) } else { usual };
            let path = self.path();
            self.entry(kind, &path);
        }
        if self.input.rarely() {
            self.bytes.truncate(self.input.below(self.bytes.len() + 1));
        }
        self.bytes
    }

    fn path(&mut self) -> Vec<u8> {
        let top = self.top.as_bytes();
        let long = [b'n'; 200];
        let odd = [&b".."[..], b".", b"", b"up", b"copy", b"\xff\n", b"a\0b", &long];
        let start = match self.input.below(8) {
            0..6 => Some(top),
            6 => Some(self.parent.as_os_str().as_bytes()),
            _ => None,
        };
        let mut parts = Vec::from_iter(start);
        for _ in 0..self.input.pick(&[1, 1, 1, 2, 2, DEPTH, 0]) {
            parts.push(if self.input.below(4) == 3 {
                self.input.pick(&odd)
            } else {
                self.input.pick(&[b"a", b"b"])
            });
        }
        // An empty first part would make the path absolute.
        parts.into_iter().skip_while(|part| part.is_empty()).collect::<Vec<_>>().join(&b'/')
    }

    fn entry(&mut self, kind: EntryType, path: &[u8]) {
        let target = if kind.is_symlink() || kind.is_hard_link() { self.path() } else { Vec::new() };
        let mut header = Header::new_gnu();
        self.name(&mut header.as_old_mut().name, path, EntryType::GNULongName, "path");
        self.name(&mut header.as_old_mut().linkname, &target, EntryType::GNULongLink, "linkpath");
        header.set_mode(self.input.usually(0o6755) as u32);
        header.set_mtime(self.input.usually(1));
        let content = vec![b'x'; if kind.is_file() { self.input.pick(&[1, 0, 600]) } else { 0 }];
        header.set_size(self.input.usually(content.len() as u64));
        if let Some(gnu) = header.as_gnu_mut().filter(|_| kind.is_gnu_sparse()) {
            let hole = self.input.pick(&[0, 512, 1 << 20]);
            gnu.sparse[0].set_offset(hole);
            gnu.sparse[0].set_length(self.input.usually(0));
            gnu.set_real_size(hole);
        }
        self.append(header, kind, &content);
    }

    /// Puts a name in its field, or before its entry in one of the two ways for long ones.
    fn name(&mut self, field: &mut [u8], name: &[u8], gnu: EntryType, pax_key: &str) {
        if name.len() <= field.len() && !self.input.rarely() {
            return field[..name.len()].copy_from_slice(name);
        }
        let (kind, content) = match self.input.flag() {
            false => (gnu, name.to_owned()),
            true => {
                let start = format!("{:04} {pax_key}=", "0000 =\n".len() + pax_key.len() + name.len());
                (EntryType::XHeader, [start.as_bytes(), name, b"\n"].concat())
            }
        };
        let mut header = Header::new_gnu();
        header.set_size(self.input.usually(content.len() as u64));
        self.append(header, kind, &content);
    }

    fn append(&mut self, mut header: Header, kind: EntryType, content: &[u8]) {
        header.set_entry_type(kind);
        header.set_cksum();
        self.bytes.extend([header.as_bytes(), content].concat());
        self.bytes.resize(self.bytes.len().next_multiple_of(BLOCK_BYTES), 0);
    }
}

#[test]
fn known_inputs_pass_and_most_seeds_unpack_something() {
    assert!(TARGET.replay() > 0.5);
}

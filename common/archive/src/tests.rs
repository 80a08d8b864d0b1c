use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use tar::{Builder, EntryType, Header};
use tempfile::tempdir;

use crate::{Attributes, Source, Trust, unpack, write_file};

fn packed(source: &Path) -> Vec<u8> {
    let mut archive = Vec::new();
    Source::open(source).unwrap().pack(&mut archive).unwrap();
    archive
}

fn copy(source: &Path, destination: &Path) -> std::io::Result<()> {
    unpack(packed(source).as_slice(), destination, Trust::OnlyCopyOf(source))
}

/// Entries as (type, name, link target), written without the library's checks.
fn forged(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for (kind, name, target) in entries {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(*kind);
        header.set_mode(0o4755);
        header.set_size(0);
        header.set_cksum();
        builder.append(&header, &[][..]).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn a_tree_keeps_its_names_modes_and_links() {
    let root = tempdir().unwrap();
    let source = root.path().join("source");
    let copied = root.path().join("copy");
    let odd = format!("sub/-a 'b\" %20 é\n{}", "x".repeat(200));
    fs::create_dir_all(source.join("sub")).unwrap();
    fs::write(source.join(&odd), "text").unwrap();
    fs::set_permissions(source.join(&odd), PermissionsExt::from_mode(0o751)).unwrap();
    fs::set_permissions(source.join("sub"), PermissionsExt::from_mode(0o750)).unwrap();
    fs::hard_link(source.join(&odd), source.join("hard")).unwrap();
    symlink("..//nowhere/./", source.join("soft")).unwrap();

    copy(&source, &copied).unwrap();
    let file = copied.join(&odd).metadata().unwrap();
    assert_eq!(fs::read(copied.join(&odd)).unwrap(), b"text");
    assert_eq!((file.mode() & 0o7777, file.mtime()), (0o751, source.join(&odd).metadata().unwrap().mtime()));
    assert_eq!(copied.join("sub").metadata().unwrap().mode() & 0o7777, 0o750);
    assert_eq!(copied.join("hard").metadata().unwrap().ino(), file.ino());
    assert_eq!(fs::read_link(copied.join("soft")).unwrap().as_os_str(), "..//nowhere/./");
}

#[test]
fn the_destination_is_read_as_docker_cp_reads_it() {
    let root = tempdir().unwrap();
    let path = |name| root.path().join(name);
    fs::create_dir(path("tree")).unwrap();
    fs::create_dir(path("into")).unwrap();
    fs::write(path("tree/file"), "").unwrap();
    for (source, destination, result) in [
        ("tree/file", "renamed", "renamed"),
        ("tree", "into", "into/tree/file"),
        ("tree/.", "into", "into/file"),
        ("tree/.", "new", "new/file"),
        ("renamed", "into/", "into/renamed"),
    ] {
        copy(&path(source), &path(destination)).unwrap();
        assert!(path(result).is_file(), "{source} to {destination}");
    }
    for (source, destination) in [("renamed", "absent/"), ("renamed", "absent/file"), ("tree", "renamed")] {
        assert!(copy(&path(source), &path(destination)).is_err(), "{source} to {destination}");
    }
}

#[test]
fn a_cut_archive_leaves_the_old_file_whole_and_nothing_else() {
    let from = tempdir().unwrap();
    let to = tempdir().unwrap();
    fs::write(from.path().join("file"), [7; 100_000]).unwrap();
    fs::write(to.path().join("file"), "old").unwrap();
    assert!(unpack(&packed(&from.path().join("file"))[..50_000], to.path(), Trust::Full).is_err());
    assert_eq!(fs::read(to.path().join("file")).unwrap(), b"old");
    assert_eq!(fs::read_dir(to.path()).unwrap().count(), 1);
}

#[test]
fn no_entry_reaches_outside_the_destination() {
    use EntryType::{Directory, Link, Regular, Symlink};
    let top = (Directory, "top", "");
    for entries in [
        &[(Regular, "other", "")][..],
        &[(Directory, ".", ""), (Regular, "other", "")],
        &[top, (Regular, "other", "")],
        &[top, (Regular, "top/../other", "")],
        &[top, (Symlink, "top/up", ".."), (Regular, "top/up/other", "")],
        &[top, (Symlink, "top/up", ".."), (Directory, "top/up", "")],
        &[(Symlink, "top", "."), (Regular, "top/other", "")],
        &[top, (Link, "top/stolen", "secret")],
        &[top, (Symlink, "top/up", ".."), (Link, "top/stolen", "top/up/secret")],
    ] {
        let root = tempdir().unwrap();
        fs::write(root.path().join("secret"), "").unwrap();
        let result = unpack(forged(entries).as_slice(), root.path(), Trust::OnlyCopyOf("/top".as_ref()));
        assert!(result.is_err(), "{entries:?}");
        assert!(
            !root.path().join("other").exists() && !root.path().join("top/stolen").exists(),
            "{entries:?}"
        );
    }
}

#[test]
fn a_link_from_a_guest_never_becomes_the_destination_of_the_next_copy() {
    let root = tempdir().unwrap();
    let secret = root.path().join("secret");
    let trust = Trust::OnlyCopyOf("top".as_ref());
    fs::write(&secret, "kept").unwrap();
    let link = forged(&[(EntryType::Symlink, "top", "secret")]);
    let file = forged(&[(EntryType::Regular, "top", "")]);
    for (destination, takes_links) in [(root.path().join("copy"), false), (root.path().to_owned(), true)] {
        assert_eq!(unpack(link.as_slice(), &destination, trust).is_ok(), takes_links);
        unpack(file.as_slice(), &destination, trust).unwrap();
        assert_eq!(fs::read(&secret).unwrap(), b"kept");
    }
}

#[test]
fn a_guest_cannot_replace_its_top_entry_with_a_link() {
    for again in ["top", "./top"] {
        let root = tempdir().unwrap();
        let archive = forged(&[(EntryType::Regular, "top", ""), (EntryType::Symlink, again, "secret")]);
        let copy = root.path().join("copy");
        assert!(unpack(archive.as_slice(), &copy, Trust::OnlyCopyOf("top".as_ref())).is_err());
        assert!(copy.symlink_metadata().unwrap().is_file());
    }
}

#[test]
fn a_file_from_a_guest_is_never_set_user_id() {
    let root = tempdir().unwrap();
    let archive = forged(&[(EntryType::Regular, "top", "")]);
    unpack(archive.as_slice(), root.path(), Trust::OnlyCopyOf("top".as_ref())).unwrap();
    assert_eq!(root.path().join("top").metadata().unwrap().mode() & 0o7777, 0o755);
}

#[test]
fn one_header_from_a_guest_cannot_take_up_space() {
    let root = tempdir().unwrap();
    let mut header = Header::new_gnu();
    header.set_path("top").unwrap();
    header.set_entry_type(EntryType::GNUSparse);
    header.set_mode(0o644);
    header.set_size(0);
    let gnu = header.as_gnu_mut().unwrap();
    gnu.sparse[0].set_offset(1 << 20);
    gnu.sparse[0].set_length(0);
    gnu.set_real_size(1 << 20);
    header.set_cksum();
    let archive = &header.as_bytes()[..];
    unpack(archive, root.path(), Trust::OnlyCopyOf("top".as_ref())).unwrap();
    let made = root.path().join("top").metadata().unwrap();
    assert_eq!((made.len(), made.blocks()), (1 << 20, 0));
}

fn space(path: &Path) -> u64 {
    fs::File::open(path).and_then(|file| file.sync_all().and(file.metadata())).unwrap().blocks() * 512
}

#[test]
fn a_hole_takes_no_space_in_the_archive_or_the_copy() {
    let from = tempdir().unwrap();
    let to = tempdir().unwrap();
    let file = fs::File::create(from.path().join("holes")).unwrap();
    file.set_len(1 << 40).and_then(|()| file.write_all_at(b"middle", 1 << 39)).unwrap();
    for name in ["a", "z"] {
        fs::write(from.path().join(name), name).unwrap();
    }
    // An archive of all the zeros does not fit.
    let mut archive = vec![0; 16 << 10];
    Source::open(&from.path().join(".")).unwrap().pack(&mut archive[..]).unwrap();
    unpack(&archive[..], to.path(), Trust::OnlyCopyOf(".".as_ref())).unwrap();

    let copied = fs::File::open(to.path().join("holes")).unwrap();
    let mut middle = [1; 8];
    copied.read_exact_at(&mut middle, (1 << 39) - 1).unwrap();
    assert_eq!((&middle, copied.metadata().unwrap().len()), (b"\0middle\0", 1 << 40));
    assert!(space(&to.path().join("holes")) < 64 << 10);
    assert_eq!(["a", "z"].map(|name| fs::read(to.path().join(name)).unwrap()), [b"a", b"z"]);
}

#[test]
fn a_file_of_any_number_of_extents_is_the_same_after_our_unpacking_and_after_tars() {
    for count in [0, 3, 4, 25, 26, 3000] {
        let root = tempdir().unwrap();
        let name = "long name ".repeat(20);
        let source = root.path().join(&name);
        let ours = root.path().join("ours");
        let file = fs::File::create(&source).unwrap();
        file.set_len(10_000).unwrap();
        for index in 0..count {
            file.write_all_at(&[index as u8 | 1; 5], (index * 4 + index % 3) * 4096 + 7).unwrap();
        }
        copy(&source, &ours).unwrap();
        let content = fs::read(&source).unwrap();
        assert!(fs::read(&ours).unwrap() == content, "{count}");
        assert!(space(&ours) <= space(&source) + (64 << 10), "{count}");

        fs::write(root.path().join("tar"), packed(&source)).unwrap();
        let theirs = std::process::Command::new("tar").arg("-xOf").arg(root.path().join("tar")).output();
        assert!(theirs.unwrap().stdout == content, "{count}");
    }
}

#[test]
fn zeros_that_are_written_become_a_hole() {
    let root = tempdir().unwrap();
    let path = root.path().join("file");
    let content = [&b"start"[..], &[0; 1 << 20], b"middle", &[0; 1 << 20]].concat();
    write_file(&path, &content[..], Attributes::default()).unwrap();
    assert!(fs::read(&path).unwrap() == content && space(&path) < 64 << 10);
}

#[test]
fn an_endless_name_is_refused() {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(1 << 40);
    header.set_cksum();
    let endless = std::io::Read::chain(&header.as_bytes()[..], std::io::repeat(b'a'));
    let error = unpack(endless, tempdir().unwrap().path(), Trust::Full).unwrap_err();
    assert!(error.to_string().contains("64 KiB"), "{error}");
}

#[test]
fn writing_a_file_keeps_its_mode_and_the_link_to_it() {
    let root = tempdir().unwrap();
    let file = root.path().join("new/file");
    let link = root.path().join("link");
    write_file(&file, &b"one"[..], Attributes::default()).unwrap();
    fs::set_permissions(&file, PermissionsExt::from_mode(0o700)).unwrap();
    symlink(&file, &link).unwrap();
    write_file(&link, &b"two"[..], Attributes::default()).unwrap();
    assert_eq!(fs::read(&file).unwrap(), b"two");
    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o700);
}

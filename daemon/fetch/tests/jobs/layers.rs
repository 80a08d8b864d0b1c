use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use ramet_protocol::api::Code;
use tar::{EntryType, Header};

use crate::fixtures::{Tar, tar};
use crate::{Host, output};

#[test]
fn owners_modes_times_devices_and_links_survive() {
    let device = |major, minor| {
        move |header: &mut Header| header.set_device_major(major).and(header.set_device_minor(minor)).unwrap()
    };
    let long = "t".repeat(60);
    let layer = tar()
        .entry(EntryType::Directory, b"./", b"", |header| header.set_mode(0o711))
        .entry(EntryType::Directory, b"tmp/", b"", |header| header.set_mode(0o1777))
        .pax(&[("uid", b"100000"), ("gid", b"70000"), ("mtime", b"4294967297.5")])
        .entry(EntryType::Regular, b"/bin/su", b"x", |header| header.set_mode(0o4751))
        .entry(EntryType::Char, b"null", b"", device(1, 3))
        .entry(EntryType::Block, b"disk", b"", device(259, 70000))
        .entry(EntryType::Fifo, b"pipe", b"", |_| ())
        .symlink("short", &long[1..])
        .symlink("long", &long);
    let host = Host::new();
    let disk = host.image(host.import_layers([layer]));
    disk.has("/", &["Mode: 0711"]);
    disk.has("tmp", &["Mode: 01777", "mtime: 0x60000000:00000000"]);
    disk.has("bin", &["Mode: 0755", "User: 0 Group: 0"]);
    disk.has("bin/su", &["Mode: 04751", "User: 100000 Group: 70000", "mtime: 0x00000001:77359401"]);
    disk.has("null", &["character special", "number: 01:03"]);
    disk.has("disk", &["block special", "number: 259:70000"]);
    disk.has("pipe", &["FIFO"]);
    disk.has("short", &[&format!("dest: \"{}\"", &long[1..])]);
    assert_eq!(disk.read("long"), long);
}

#[test]
fn any_name_survives() {
    let long = b"\n".repeat(255);
    let names = [&b"a b"[..], b"\"q' \\", b"line\nbreak\r", b"\xff\xfe", b"-rf", b"<2>", b"#%$(x)", &long];
    let layer = names.iter().fold(tar(), |tar, name| tar.file([b"d/", *name].concat(), name));
    let host = Host::new();
    host.image(host.import_layers([layer])).debugfs("rdump d .");
    for name in names {
        assert_eq!(std::fs::read(host.path("d").join(OsStr::from_bytes(name))).unwrap(), name);
    }
}

#[test]
fn extended_attributes_and_acls_survive() {
    // Bit 1 and bit 3 make a newline.
    let capability = b"\x01\0\0\x02\n\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
    let entry = |tag: u8, id: u32| [[tag, 0, 6, 0], id.to_le_bytes()].concat();
    let acl =
        [vec![2, 0, 0, 0], entry(1, 0), entry(2, 1000), entry(4, 0), entry(16, 0), entry(32, 0)].concat();
    let attributes = [
        ("SCHILY.xattr.security.capability", &capability[..]),
        ("SCHILY.xattr.system.posix_acl_access", &acl),
        ("SCHILY.xattr.user.empty", b""),
        ("SCHILY.xattr.user.größe", &[7; 1001]),
        ("SCHILY.xattr.trusted.t", b"t"),
    ];
    let layer = tar().pax(&attributes).file("f", "").pax(&[("SCHILY.xattr.com.apple.x", b"x")]).file("g", "");
    let host = Host::new();
    let disk = host.image(host.import_layers([layer.pax(&attributes[4..]).symlink("l", "f")]));
    for (key, value) in attributes {
        disk.debugfs(&format!("ea_get -f value f {}", &key["SCHILY.xattr.".len()..]));
        assert_eq!(std::fs::read(host.path("value")).unwrap(), value, "{key}");
    }
    assert_eq!(disk.ask("ea_list g"), "");
    let large = tar().pax(&[("SCHILY.xattr.user.x", &[1; 4096])]).file("f", "");
    host.refuses(host.import_layers([large]), Code::FetchFailed, "\"f\": its extended attributes take over");
}

#[test]
fn whiteouts_hide_only_what_lower_layers_made() {
    let files = |names: &[&str]| names.iter().fold(tar(), |tar, name| tar.file(name, ""));
    let lower = files(&["gone", "kept", "tree/a/b", "opaque/old", "opaque/sub/old", "again", "was-tree/x"]);
    let upper = files(&[
        ".wh.gone",
        ".wh.tree",
        ".wh.never",
        "opaque/before",
        "opaque/sub/new",
        "opaque/.wh..wh..opq",
    ]);
    let upper = upper.file("opaque/after", "").file("again", "new").file(".wh.again", "");
    let upper = upper.file("was-tree", "").file("was-tree/.wh.x", "").file(".wh..wh.plnk/1", "");
    let host = Host::new();
    let disk = host.image(host.import_layers([lower, upper]));
    assert_eq!(disk.list("/"), "again kept lost+found opaque was-tree");
    assert_eq!(disk.list("opaque"), "after before sub");
    assert_eq!(disk.list("opaque/sub"), "new");
    assert_eq!(disk.read("again"), "new");
    disk.has("was-tree", &["regular"]);
}

#[test]
fn hard_links_share_an_inode_across_layers_and_outlive_their_first_name() {
    let first = tar().file("a", "old").hard_link("b", "a").file("x", "x").hard_link("y", "./x");
    let host = Host::new();
    let last = tar().file("a", "new").file(".wh.x", "");
    let disk = host.image(host.import_layers([first, tar().hard_link("d/c", "/a"), last]));
    assert_eq!(disk.ask("stat b"), disk.ask("stat d/c"));
    disk.has("b", &["Links: 2"]);
    assert_eq!(["a", "b", "y"].map(|name| disk.read(name)), ["new", "old", "x"]);
}

#[test]
fn files_under_a_symlink_land_at_its_target_within_the_root() {
    let lower = tar().file("usr/lib/old", "").symlink("lib", "usr/lib").symlink("var/run", "/run");
    let lower = lower.symlink("usr/up", "../../../..").symlink("replaced", "usr");
    let upper =
        tar().file("lib/new", "").file("lib/.wh.old", "").file("var/run/pid", "").file("usr/up/top", "");
    let host = Host::new();
    let disk = host.image(host.import_layers([lower, upper.directory("replaced").file("replaced/own", "")]));
    assert_eq!(disk.list("/"), "lib lost+found replaced run top usr var");
    assert_eq!(["usr/lib", "run", "replaced"].map(|path| disk.list(path)), ["new", "pid", "own"]);
    disk.has("lib", &["symlink"]);
}

#[test]
fn a_bad_entry_is_refused_by_name() {
    let huge = |header: &mut Header| header.set_size(1 << 50);
    let cases = [
        (tar().file("a/../../x", ""), Code::Damaged, "layer 1: \"a/../../x\": the path leaves the root"),
        (tar().hard_link("l", "../x"), Code::Damaged, "leaves the root"),
        (tar().hard_link("l", "absent"), Code::FetchFailed, "not a file of the image"),
        (tar().directory("d").hard_link("d/l", "d"), Code::FetchFailed, "not a file of the image"),
        (tar().symlink("l", "l").file("l/x", ""), Code::FetchFailed, "too many symbolic links"),
        (tar().file("f", "").file("f/x", ""), Code::FetchFailed, "not a directory"),
        (tar().file(".", ""), Code::FetchFailed, "the root is not a directory"),
        (tar().file("n".repeat(256), ""), Code::FetchFailed, "over 255 bytes"),
        (tar().pax(&[("uid", b"4294967296")]).file("f", ""), Code::FetchFailed, "too large"),
        (tar().entry(EntryType::XHeader, b"p", b"", huge), Code::FetchFailed, "a tar header is over"),
        (tar().entry(EntryType::Regular, b"f", b"", huge), Code::TooLarge, "at most 128"),
        (tar().pax(&[("size", b"9000")]).file("f", ""), Code::FetchFailed, "cut short"),
        (tar().entry(EntryType::GNUSparse, b"f", b"", |_| ()), Code::FetchFailed, "sparse files"),
    ];
    let host = Host::new();
    for (layer, code, cause) in cases {
        host.refuses(host.import_layers([layer]), code, cause);
    }
}

#[test]
fn a_file_of_many_pieces_and_a_large_directory_read_back() {
    // More extents than four blocks of them hold, which takes a tree of two levels.
    let pieces = (0..3000_u32).map(|block| vec![(block % 2 * (block % 251 + 1)) as u8; 4096]);
    let content = [Vec::from_iter(pieces).concat(), vec![0; 5000]].concat();
    let layer = (0..9000).fold(tar(), |tar, number| tar.directory(&format!("many/{number}")));
    let host = Host::new();
    let disk = host.image(host.import_layers([layer.file("sparse", &content)]));
    assert!(disk.debugfs("cat sparse") == content);
    assert_eq!(disk.list("many").split(' ').count(), 9000);
    let stored: u64 = disk.image.extents.iter().map(|extent| extent.end - extent.start).sum();
    assert!(stored < 50 << 20, "{stored}");
}

#[test]
fn a_file_spans_block_groups_and_a_replaced_one_takes_no_room() {
    let content = b"0123456".repeat(20 << 20);
    let host = Host::new();
    let layers = [tar().file("old", &content[..20 << 20]), tar().file("old", "").file("large", &content)];
    let disk = host.image(host.import_layers(layers));
    assert!(disk.debugfs("cat large") == content);
    let stored: u64 = disk.image.extents.iter().map(|extent| extent.end - extent.start).sum();
    assert!(stored < 141 << 20, "{stored}");
}

#[test]
fn an_empty_image_is_small_and_grows_to_a_tebibyte() {
    let host = Host::new();
    let disk = host.image(host.import_layers([Tar::default()]));
    let path = &disk.image.path;
    assert_eq!(path.metadata().unwrap().len(), 35 << 20);
    output(host.command("resize2fs").env("RESIZE2FS_FORCE_LAZY_ITABLE_INIT", "1").arg(path).arg("1T"));
    output(host.command("e2fsck").arg("-fn").arg(path));
    assert!(disk.ask("stats -h").contains("Block count: 268435456"));
}

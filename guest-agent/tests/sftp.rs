//! `ramet-guest sftp` on this machine's files, with OpenSSH's client and with broken packets.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::{Command, Output, Stdio};

const SERVER: &str = env!("CARGO_BIN_EXE_ramet-guest");

fn feed(command: &mut Command, input: &[u8]) -> Output {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap()
}

/// Returns all that the client printed. A line that may fail starts with `-`.
fn sftp(directory: &Path, batch: &str) -> String {
    let server = format!("'{SERVER}' sftp");
    let output =
        feed(Command::new("sftp").args(["-b", "-", "-D", &server]).current_dir(directory), batch.as_bytes());
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    text
}

#[test]
fn a_tree_goes_both_ways_with_its_modes_times_and_odd_names() {
    let root = tempfile::tempdir().unwrap();
    let tree = root.path().join("tree");
    let content = Vec::from_iter((0..700_001).map(|n| (n % 251) as u8));
    fs::create_dir_all(tree.join("many")).unwrap();
    (0..250).for_each(|number| fs::write(tree.join(format!("many/{number}")), "").unwrap());
    let odd = OsStr::from_bytes(b"-a \"b\" 100% \xe9");
    fs::write(tree.join(odd), &content).unwrap();
    fs::set_permissions(tree.join(odd), fs::Permissions::from_mode(0o750)).unwrap();
    fs::File::open(tree.join(odd)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();

    sftp(root.path(), "put -fpr tree there\nget -pr there back\n");
    let back = root.path().join("back");
    assert_eq!(fs::read(back.join(odd)).unwrap(), content);
    let status = back.join(odd).metadata().unwrap();
    assert_eq!((status.mode() & 0o7777, status.mtime()), (0o750, 0));
    assert_eq!(back.join("many").read_dir().unwrap().count(), 250);
}

#[test]
fn files_are_linked_renamed_resumed_listed_and_removed() {
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("whole"), "first second").unwrap();
    fs::write(root.path().join("part"), "FIRST").unwrap();
    let batch = "reput whole part\nmkdir d\nrename part d/f\nln -s f d/soft\nln d/f d/hard\nchmod 4711 d/f\n\
                 ls -l d\ndf\n-rmdir d\n-get nothing\nrm whole\n";
    let text = sftp(root.path(), batch);
    assert_eq!(fs::read_to_string(root.path().join("d/soft")).unwrap(), "FIRST second");
    assert_eq!(fs::read_link(root.path().join("d/soft")).unwrap(), Path::new("f"));
    assert!(!root.path().join("whole").exists());
    for part in ["-rws--x--x    2 ", "lrwxrwxrwx", "%Capacity", "Failure", "not found"] {
        assert!(text.contains(part), "{part}: {text}");
    }
}

#[test]
fn the_zeros_of_an_upload_take_no_space() {
    let root = tempfile::tempdir().unwrap();
    let content = [&[0; 3 << 20][..], b"middle", &[0; 3 << 20]].concat();
    fs::write(root.path().join("zeros"), &content).unwrap();
    sftp(root.path(), "put zeros there\n");
    let there = root.path().join("there");
    assert!(fs::read(&there).unwrap() == content && there.metadata().unwrap().blocks() * 512 < 64 << 10);
}

#[test]
fn a_broken_request_is_refused_and_an_oversized_one_ends_the_session() {
    let packets: [&[u8]; 4] = [
        b"\0\0\0\x09\x11\0\0\0\x01\xff\xff\xff\xff",
        b"\0\0\0\x05\x63\0\0\0\x02",
        b"\0\0\0\x0a\x04\0\0\0\x03\0\0\0\x01x",
        b"\xff\xff\xff\xff",
    ];
    let output = feed(Command::new(SERVER).arg("sftp"), &packets.concat());
    let replies = String::from_utf8_lossy(&output.stdout);
    for reason in ["cut short", "request 99 is not supported", "no such file is open"] {
        assert!(replies.contains(reason), "{replies}");
    }
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("at most 262144 bytes"));
}

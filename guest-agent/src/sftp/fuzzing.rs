//! The fuzz target `sftp`: a session of any packets, in a scratch directory that none can leave.

use std::fs::{self, Permissions};
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;

use ramet_fuzz_kit::{Target, join, scratch, split};
use ramet_protocol::limits::MAX_SFTP_PACKET_BYTES;

use super::requests::EXTENSIONS;
use super::wire::{Fields, Packet};
use super::{INIT, STATUS, serve};

pub const TARGET: Target = Target { name: "sftp", run, seeds };

/// Each reply may be a full packet, and all are read back at once.
const MAX_REQUESTS: usize = 32;

/// Changes the process's working directory while it runs.
fn run(input: &[u8]) -> bool {
    let requests: Vec<_> = split(input).into_iter().take(MAX_REQUESTS).map(confined).collect();
    let framed = |request: &Vec<u8>| [&(request.len() as u32).to_be_bytes()[..], request].concat();
    let stream: Vec<_> = requests.iter().flat_map(framed).collect();

    let root = scratch();
    let before = std::env::current_dir().unwrap();
    let directory = root.path().join("in");
    let mut output = fs::File::create_new(root.path().join("out")).unwrap();
    fs::create_dir(&directory).unwrap();
    std::env::set_current_dir(&directory).unwrap();
    let result = serve(&stream[..], output.as_fd());
    std::env::set_current_dir(before).unwrap();
    // So that any user can remove them.
    let open_up = |path| fs::set_permissions(path, Permissions::from_mode(0o700)).unwrap();
    open_up(directory.clone());
    let entries = fs::read_dir(directory).unwrap().flatten();
    entries.filter(|entry| entry.file_type().unwrap().is_dir()).for_each(|entry| open_up(entry.path()));

    let mut replies = Vec::new();
    output.rewind().and_then(|()| output.read_to_end(&mut replies)).unwrap();
    let mut replies = Fields(&replies);
    let mut all_succeed = true;
    // Each request has one reply, up to the first that is too short to have an id.
    for request in requests.iter().take_while(|request| request.len() >= 5) {
        let reply = replies.bytes().unwrap();
        assert!(reply.len() <= MAX_SFTP_PACKET_BYTES && (request[0] == INIT || reply[1..5] == request[1..5]));
        all_succeed &= reply[0] != STATUS || reply[5..9] == [0; 4];
    }
    assert!(replies.0.is_empty());
    assert_eq!(result.is_ok(), requests.iter().all(|request| request.len() >= 5));
    result.is_ok() && all_succeed
}

/// With no `/` and no `..`, any field that is read as a path names an entry of the directory.
fn confined(request: &[u8]) -> Vec<u8> {
    let mut last = 0;
    let confine = |&byte: &u8| {
        last = if byte == b'/' || [last, byte] == *b".." { b'_' } else { byte };
        last
    };
    request.iter().map(confine).collect()
}

/// Sessions that open a file and a directory, and then make one request of each kind.
fn seeds() -> Vec<Vec<u8>> {
    let file = 1u64.to_be_bytes();
    let directory = 2u64.to_be_bytes();
    let of = |kind, first: &[u8]| Packet::new(kind, 7).bytes(first);
    let extended = |index: usize| of(200, EXTENSIONS[index].0.as_bytes());
    let uid = rustix::process::geteuid().as_raw();
    let gid = rustix::process::getegid().as_raw();
    let change = |packet: Packet| packet.u32(15).u64(9).u32(uid).u32(gid).u32(0o640).u32(1).u32(2);
    let sessions = [
        vec![of(6, &file).u64(3).bytes("text"), of(5, &file).u64(0).u32(99), of(8, &file), of(4, &file)],
        vec![change(of(9, b"f")), change(of(10, &file)), change(extended(5).bytes("f"))],
        vec![of(12, &directory), of(7, b"f"), of(17, b"f"), of(16, b"new")],
        vec![of(14, b"d").u32(0), of(15, b"d"), of(18, b"f").bytes("g"), of(13, b"g")],
        vec![of(20, b"f").bytes("l"), of(19, b"l"), extended(3).bytes("f").bytes("h")],
        vec![extended(1).bytes("."), extended(2).bytes(file), extended(4).bytes(file), extended(6)],
        vec![extended(7).bytes("f"), extended(0).bytes("f").bytes("g")],
    ];
    let whole = |requests: Vec<Packet>| {
        let start = [Packet::new(INIT, 3), of(3, b"f").u32(11).u32(0), of(11, b".")];
        join(
            &start.into_iter().chain(requests).map(|packet| packet.finish().split_off(4)).collect::<Vec<_>>(),
        )
    };
    sessions.map(whole).into()
}

#[test]
fn known_inputs_pass_and_each_seed_succeeds() {
    assert_eq!(TARGET.replay(), 1.0);
}

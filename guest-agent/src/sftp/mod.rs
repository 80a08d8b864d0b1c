//! `ramet-guest sftp`: an SFTP server of version 3 (draft-ietf-secsh-filexfer-02), with the extensions
//! in OpenSSH's PROTOCOL file that its clients rely on. It has only the rights of its process.
//!
//! The server is our own because the library for this, `russh-sftp`, needs tokio, which every guest would
//! then hold in its memory. It also takes file names as UTF-8 strings, and Linux allows any bytes.

mod attributes;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod open_file;
mod requests;
mod wire;

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;

use ramet_protocol::limits::MAX_SFTP_PACKET_BYTES;

use crate::invalid;
use requests::{EXTENSIONS, Session};
use wire::{Fields, Packet};

const INIT: u8 = 1;
const VERSION: u8 = 2;
const STATUS: u8 = 101;

/// Answers requests in order, until the input ends.
pub fn serve(mut input: impl Read, output: BorrowedFd) -> io::Result<()> {
    let mut output = File::from(output.try_clone_to_owned()?);
    let mut session = Session::default();
    let mut request = Vec::new();
    loop {
        let mut length = [0; 4];
        match input.read_exact(&mut length) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            result => result?,
        }
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_SFTP_PACKET_BYTES {
            return Err(invalid(format!(
                "an SFTP request has at most {MAX_SFTP_PACKET_BYTES} bytes, not {length}"
            )));
        }
        request.resize(length, 0);
        input.read_exact(&mut request)?;
        let mut fields = Fields(&request);
        let reply = match (fields.u8()?, fields.u32()?) {
            (INIT, _) => EXTENSIONS
                .iter()
                .fold(Packet::new(VERSION, 3), |reply, (name, version)| reply.bytes(name).bytes(version)),
            (kind, id) => session.answer(kind, id, &mut fields).unwrap_or_else(|error| failure(id, &error)),
        };
        output.write_all(&reply.finish())?;
    }
}

fn success(id: u32) -> Packet {
    Packet::new(STATUS, id).u32(0).bytes("Success").bytes("en")
}

fn failure(id: u32, error: &io::Error) -> Packet {
    let code = match error.kind() {
        ErrorKind::UnexpectedEof => 1,
        ErrorKind::NotFound | ErrorKind::NotADirectory => 2,
        ErrorKind::PermissionDenied => 3,
        ErrorKind::InvalidData => 5,
        ErrorKind::Unsupported => 8,
        _ => 4,
    };
    Packet::new(STATUS, id).u32(code).bytes(error.to_string()).bytes("en")
}

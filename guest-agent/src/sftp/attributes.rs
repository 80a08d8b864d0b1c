//! A file's size, owner, mode and times: draft-ietf-secsh-filexfer-02, sections 5 and 7.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, Gid, Timespec, Timestamps, Uid, chownat, futimens, utimensat};

use super::wire::{Fields, Packet};
use crate::process::Accounts;

const SIZE: u32 = 1;
const OWNER: u32 = 2;
const MODE: u32 = 4;
const TIMES: u32 = 8;
const MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
const HALF_A_YEAR: Duration = Duration::from_secs(182 * 86_400);

/// What a client wants changed.
pub struct Attributes {
    size: Option<u64>,
    owner: Option<(u32, u32)>,
    pub mode: Option<u32>,
    times: Option<Timestamps>,
}

impl Attributes {
    /// Attributes are the last field of any request that has them, so their extensions can stay unread.
    pub fn read(fields: &mut Fields) -> io::Result<Self> {
        let flags = fields.u32()?;
        let has = |flag| flags & flag != 0;
        let time = |seconds: u32| Timespec { tv_sec: seconds.into(), tv_nsec: 0 };
        Ok(Self {
            size: has(SIZE).then(|| fields.u64()).transpose()?,
            owner: if has(OWNER) { Some((fields.u32()?, fields.u32()?)) } else { None },
            mode: has(MODE).then(|| fields.u32()).transpose()?.map(|mode| mode & 0o7777),
            times: if has(TIMES) {
                Some(Timestamps { last_access: time(fields.u32()?), last_modification: time(fields.u32()?) })
            } else {
                None
            },
        })
    }

    /// A new owner clears the set-id bits, and a new size the time, so the order matters.
    pub fn give_to_file(&self, file: &File) -> io::Result<()> {
        self.size.map(|size| file.set_len(size)).transpose()?;
        self.owner.map(|(uid, gid)| fchown(file, Some(uid), Some(gid))).transpose()?;
        self.mode.map(|mode| file.set_permissions(Permissions::from_mode(mode))).transpose()?;
        self.times.as_ref().map(|times| futimens(file, times)).transpose()?;
        Ok(())
    }

    pub fn give_to_path(&self, path: &Path, follow_link: bool) -> io::Result<()> {
        let flags = if follow_link { AtFlags::empty() } else { AtFlags::SYMLINK_NOFOLLOW };
        if !follow_link && path.is_symlink() && (self.size.is_some() || self.mode.is_some()) {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "a link has no size or mode to set"));
        }
        self.size.map(|size| File::options().write(true).open(path)?.set_len(size)).transpose()?;
        if let Some((uid, gid)) = self.owner {
            let given = |id| Some(id).filter(|id| *id != u32::MAX);
            chownat(CWD, path, given(uid).map(Uid::from_raw), given(gid).map(Gid::from_raw), flags)?;
        }
        self.mode.map(|mode| fs::set_permissions(path, Permissions::from_mode(mode))).transpose()?;
        self.times.as_ref().map(|times| utimensat(CWD, path, times, flags)).transpose()?;
        Ok(())
    }
}

pub fn put(packet: Packet, status: &Metadata) -> Packet {
    let time = |seconds: i64| seconds.clamp(0, u32::MAX.into()) as u32;
    let packet = packet.u32(SIZE | OWNER | MODE | TIMES).u64(status.size());
    packet
        .u32(status.uid())
        .u32(status.gid())
        .u32(status.mode())
        .u32(time(status.atime()))
        .u32(time(status.mtime()))
}

/// A line of `ls -l`, which clients show as it is. Its time is UTC.
pub fn long_name(name: &OsStr, status: &Metadata, accounts: &Accounts) -> Vec<u8> {
    let modified =
        SystemTime::UNIX_EPOCH + Duration::from_secs(status.mtime().clamp(0, u32::MAX.into()) as u64);
    let stamp = humantime::format_rfc3339_seconds(modified).to_string();
    let month = MONTHS[stamp[5..7].parse::<usize>().unwrap_or(1) - 1];
    let is_recent = modified.elapsed().is_ok_and(|age| age < HALF_A_YEAR);
    let when = if is_recent { &stamp[11..16] } else { &stamp[..4] };
    let [owner, group] = accounts.names(status.uid(), status.gid());
    let mode = letters(status.mode());
    let links = status.nlink();
    let size = status.size();
    let day = &stamp[8..10];
    let line = format!("{mode} {links:>4} {owner:<8.32} {group:<8.32} {size:>8} {month} {day} {when:>5} ");
    [line.as_bytes(), name.as_bytes()].concat()
}

fn letters(mode: u32) -> String {
    let mut letters = *b"?rwxrwxrwx";
    letters[0] = b"?pc?d?b?-?l?s???"[mode as usize >> 12 & 15];
    (1..10).filter(|place| mode & 1 << (9 - place) == 0).for_each(|place| letters[place] = b'-');
    for (bit, place, letter) in [(0o4000, 3, b's'), (0o2000, 6, b's'), (0o1000, 9, b't')] {
        if mode & bit != 0 {
            letters[place] = if letters[place] == b'x' { letter } else { letter.to_ascii_uppercase() };
        }
    }
    letters.map(char::from).iter().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mode_reads_as_in_ls() {
        let modes = [0o100_644, 0o041_777, 0o120_777, 0o106_710, 0o102_600];
        assert_eq!(
            modes.map(super::letters),
            ["-rw-r--r--", "drwxrwxrwt", "lrwxrwxrwx", "-rws--s---", "-rw---S---"]
        );
    }
}

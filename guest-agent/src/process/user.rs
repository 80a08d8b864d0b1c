//! Who a command runs as. A static program has no name service, so this reads the files.

use std::{fs, io};

use ramet_protocol::agent::Failure;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::bad_request;

/// Used if the image's /etc/passwd has no entry for root.
const ROOT: &str = "root:x:0:0::/root:";

#[derive(Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub home: String,
    pub shell: Option<String>,
    /// `None` means the agent's own credentials.
    pub credentials: Option<Credentials>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Credentials {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

impl User {
    /// The default, root, reads no file.
    pub fn find(wanted: Option<&str>) -> Result<Self, Failure> {
        match wanted {
            None => Ok(Self { name: "root".into(), home: "/root".into(), shell: None, credentials: None }),
            Some(wanted) => Accounts::read().resolve(wanted),
        }
    }
}

impl Credentials {
    /// Leaves the calling thread only this user's rights to files. Its real id stays, so that the
    /// user cannot signal it.
    pub fn assume_in_thread(&self) -> io::Result<()> {
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(None, self.gid, None)?;
        Ok(set_thread_res_uid(None, self.uid, None)?)
    }
}

pub struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    pub fn read() -> Self {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self { passwd: read("/etc/passwd"), group: read("/etc/group") }
    }

    /// As in Docker, a number needs no entry, and its group is then 0.
    fn resolve(&self, wanted: &str) -> Result<User, Failure> {
        let (user, wanted_group) =
            wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
        let entry = rows(&self.passwd).find(|row| row[0] == user || row[2] == user);
        let [name, _, uid, gid, _, home, shell] = entry.unwrap_or([user, "", user, "0", "", "/", ""]);
        let uid = id(uid).ok_or_else(|| bad_request(format!("the guest has no user {user:?}")))?;
        let gid = match wanted_group {
            Some(wanted) => rows(&self.group).find(|row| row[0] == wanted).map_or(wanted, |row| row[2]),
            None => gid,
        };
        let gid = id(gid).ok_or_else(|| bad_request(format!("the guest has no group {gid:?}")))?;
        let memberships = rows(&self.group)
            .filter(|row| wanted_group.is_none() && row[3].split(',').any(|member| member == name));
        let groups = memberships.filter_map(|row| id(row[2])).chain([gid]).map(Gid::from_raw).collect();
        let credentials = Some(Credentials { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups });
        let shell = (!shell.is_empty()).then(|| shell.into());
        Ok(User { name: name.into(), home: home.into(), shell, credentials })
    }

    /// The names of a user and a group, or else their numbers.
    pub fn names(&self, uid: u32, gid: u32) -> [String; 2] {
        [(&self.passwd, uid), (&self.group, gid)].map(|(table, number)| {
            let row = rows(table).find(|row| id(row[2]) == Some(number));
            row.map_or_else(|| number.to_string(), |row| row[0].into())
        })
    }
}

/// The first seven fields of each line.
fn rows(table: &str) -> impl Iterator<Item = [&str; 7]> {
    table.lines().chain([ROOT]).map(|line| {
        let mut fields = line.split(':');
        std::array::from_fn(|_| fields.next().unwrap_or_default())
    })
}

/// The largest number means "no change" to the kernel.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(wanted: &str) -> Option<(u32, u32, Vec<u32>)> {
        let passwd = "ann:x:1000:100::/home/ann:/bin/sh\n";
        let group = "sudo:x:27:bob,ann\nweb:x:33:\n";
        let user = Accounts { passwd: passwd.into(), group: group.into() }.resolve(wanted);
        let Credentials { uid, gid, groups } = user.ok()?.credentials?;
        Some((uid.as_raw(), gid.as_raw(), groups.iter().map(|gid| gid.as_raw()).collect()))
    }

    #[test]
    fn users_and_groups_are_found_by_name_or_number() {
        assert_eq!(ids("ann"), Some((1000, 100, vec![27, 100])));
        assert_eq!(ids("1000"), ids("ann"));
        assert_eq!(ids("ann:web"), Some((1000, 33, vec![33])));
        assert_eq!(ids("5:6"), Some((5, 6, vec![6])));
        assert_eq!(ids("root:root"), Some((0, 0, vec![0])));
    }

    #[test]
    fn an_unknown_user_or_group_never_falls_back_to_root() {
        for wanted in ["bob", "", "ann:none", "ann:", "-1", "4294967295"] {
            assert_eq!(ids(wanted), None, "{wanted}");
        }
    }
}

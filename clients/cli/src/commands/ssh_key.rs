//! `ramet ssh-key`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use ramet_protocol::api::{AddSshKey, SshKey, SshKeyList};
use ramet_protocol::limits::MAX_SSH_KEY_BYTES;

use super::token::show_grants;
use crate::daemon::connect;
use crate::input;
use crate::output::{Output, table};

#[derive(Subcommand)]
pub enum Command {
    /// Let a public key in by SSH, and print its id; by default to every VM, as any user
    Add {
        /// A .pub file, or - for standard input
        file: PathBuf,
        /// Only to this VM; may be repeated
        #[arg(long = "vm", value_name = "VM", value_parser = NonEmptyStringValueParser::new())]
        vms: Option<Vec<String>>,
        /// Only as this Linux user; may be repeated
        #[arg(long = "user", value_name = "U", requires = "vms")]
        users: Option<Vec<String>>,
        /// Only to what this identity is granted
        #[arg(long, value_name = "ID", conflicts_with = "vms")]
        identity: Option<String>,
    },
    /// List the keys
    List,
    /// Delete a key, and end its connections
    Delete {
        /// Its id, or a fingerprint for every entry of that key
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        id: String,
    },
}

pub fn run(command: Command, output: Output) -> Result<()> {
    let client = connect::from_env()?;
    match command {
        Command::Add { file, vms, users, identity } => {
            // More than the limit, so that the daemon refuses a long key instead of a truncated one.
            let public_key = input::read_text(&file, 2 * MAX_SSH_KEY_BYTES as u64)?;
            // The daemon would refuse it too, but it must not leave this machine.
            ensure!(
                !public_key.contains("PRIVATE KEY"),
                "this is a private key; give the .pub file beside it"
            );
            let key = client.add_ssh_key(&AddSshKey { public_key, identity_id: identity, vms, users })?;
            output.result(&key, || format!("{}\n", key.id))
        }
        Command::List => {
            let SshKeyList { keys } = client.list_ssh_keys()?;
            let head = ["ID", "FINGERPRINT", "COMMENT", "VMS (USERS)"].map(String::from);
            output.result(&keys, || table([head].into_iter().chain(keys.iter().map(row))))
        }
        Command::Delete { id } => output.result(&client.delete_ssh_key(&id)?, String::new),
    }
}

fn row(key: &SshKey) -> [String; 4] {
    let comment = key.public_key.splitn(3, ' ').nth(2).unwrap_or("-");
    let grants = key.grants.as_deref().map_or("all (any)".into(), show_grants);
    [key.id.clone(), key.fingerprint.clone(), comment.to_owned(), grants]
}

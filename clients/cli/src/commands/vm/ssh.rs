//! `ramet vm ssh`. It opens the session that the SSH gateway would, by way of the API, so it needs no
//! SSH client, key or port of its own.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use ramet_client::Client;
use ramet_protocol::api::Vm;
use serde_json::json;

use super::exec;
use crate::daemon::connect;
use crate::output::Output;

#[derive(Args, Default)]
pub struct Options {
    /// The VM's id or name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    vm: String,
    /// The words of a shell command, joined by spaces as ssh does [default: the user's shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
    /// USER[:GROUP], by name or number [default: the VM's user, or root]
    #[arg(long, short)]
    user: Option<String>,
    /// Run the command on a terminal; a shell gets one if the input is one
    #[arg(long, short)]
    tty: bool,
    /// Do not connect, but print a block for ~/.ssh/config that names the VM as VM.ramet
    #[arg(long, conflicts_with_all = ["command", "tty"])]
    print_config: bool,
}

pub fn run(options: Options, output: Output) -> Result<ExitCode> {
    if options.print_config {
        let config = config(&connect::from_env()?, &options)?;
        return output.result(&json!({ "config": config }), || config.clone()).map(|()| ExitCode::SUCCESS);
    }
    let Options { vm, command, user, tty, .. } = options;
    let tty = tty || command.is_empty() && io::stdin().is_terminal();
    Ok(exec::run(exec::Options::session(vm, command.join(" "), user, tty), output))
}

pub fn shell(vm: &Vm) -> Result<ExitCode> {
    run(Options { vm: vm.id.to_string(), ..Options::default() }, Output { json: false })
}

/// The host key is in the block, so ssh neither asks about it nor writes to `known_hosts`.
fn config(client: &Client, options: &Options) -> Result<String> {
    let vm = client.get_vm(&options.vm)?;
    let status = client.status()?;
    let (port, host_key) =
        status.ssh_port.zip(status.ssh_host_key).context("the daemon has no SSH gateway")?;
    let host = match (client.remote(), status.ssh_address) {
        (Some(remote), _) => remote.host().to_owned(),
        (None, Some(address)) if !address.is_unspecified() => address.to_string(),
        (None, _) => "localhost".to_owned(),
    };
    let name = vm.name.map_or(vm.id.to_string(), |name| name.to_string());
    let user = options.user.as_ref().map_or(name.clone(), |user| format!("{name}+{user}"));
    ensure!(is_plain(&user, "._-+"), "{user:?} cannot be a user name in ssh's configuration");
    ensure!(is_plain(&host_key, " -+/="), "the daemon's host key is damaged");
    Ok(format!(
        "Host {name}.ramet\n    HostName {host}\n    Port {port}\n    User {user}\n    HostKeyAlias ramet\n    \
         KnownHostsCommand /usr/bin/env echo ramet {host_key}\n"
    ))
}

fn is_plain(text: &str, signs: &str) -> bool {
    text.chars().all(|letter| letter.is_ascii_alphanumeric() || signs.contains(letter))
}

//! The `ramet` command.

mod commands;
mod daemon;
mod input;
mod manual;
mod options;
mod output;

use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{
    bench, bucket, doctor, events, image, move_to_native, on_kvm, recover, secret, serve, shutdown, snapshot,
    ssh_key, status, token, ui, vm, webhook,
};
use crate::daemon::packed;
use crate::output::Output;

/// Linux VMs for long-running agents, which sleep on disk, wake fast and fork.
///
/// Any command starts the local daemon if none runs. RAMET_HOME names its data directory;
/// RAMET_URL and RAMET_API_KEY name a daemon elsewhere, and RAMET_CA_FILE its certificate.
#[derive(Parser)]
#[command(name = "ramet", version)]
struct Cli {
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Create, fork, suspend and use VMs
    #[command(subcommand)]
    Vm(vm::Command),
    /// Build, list, check and delete snapshots
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// List, delete and prune what is in S3 storage
    #[command(subcommand)]
    Bucket(bucket::Command),
    /// List, pull, import and delete images
    #[command(subcommand)]
    Image(image::Command),
    /// Store values on the host that commands get as environment
    #[command(subcommand)]
    Secret(secret::Command),
    /// Create, list and revoke tokens that open only some VMs
    #[command(subcommand)]
    Token(token::Command),
    /// Add, list and delete the public keys that SSH lets in
    #[command(subcommand)]
    SshKey(ssh_key::Command),
    /// Show what has happened to VMs and snapshots
    Events(events::Options),
    /// Create, list, test and delete the URLs that events are sent to
    #[command(subcommand)]
    Webhook(webhook::Command),
    /// Print a URL that signs in to the web page, and open it in a browser
    Ui(ui::Options),
    /// Run the daemon in the foreground, and print its URL when it is ready
    Serve(serve::Serve),
    /// Show the daemon's address and what it holds; --json adds the API key
    Status,
    /// Suspend every VM, then end the daemon
    Shutdown,
    /// Set a damaged database aside, and bring back the VMs and snapshots that have no record
    Recover(recover::Options),
    /// Show what this host can do, and how to fix what it cannot
    Doctor(doctor::Options),
    /// Take the VMs and snapshots out of an emulated host, once KVM works
    MoveToNative(move_to_native::Options),
    /// Measure boot, resume and fork on this host, beside QEMU and Firecracker
    Bench(bench::Bench),
    /// Run a command where KVM works: here if it does, or else in an emulated host
    OnKvm(on_kvm::OnKvm),
    /// Print the script with which a shell completes these commands
    Completions(manual::Completions),
    /// Write a man page for each command
    #[command(hide = true)]
    ManPages(manual::ManPages),
    #[command(name = ramet_emulator::INIT_SUBCOMMAND, hide = true)]
    EmulatedInit,
}

fn main() -> ExitCode {
    ramet_protocol::resolver::use_built_in_sources();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        // The first line names the option and the fault; the usage would add nothing.
        Err(error) if error.kind() == ErrorKind::ValueValidation => {
            let text = error.to_string();
            output::notice(text.lines().next().unwrap_or_default().trim_start_matches("error: "));
            return ExitCode::from(2);
        }
        Err(error) => error.exit(),
    };
    run(cli.command, Output { json: cli.json }).unwrap_or_else(|error| {
        output::report(&error);
        ExitCode::FAILURE
    })
}

fn run(command: Command, output: Output) -> Result<ExitCode> {
    if matches!(
        command,
        Command::Doctor(_) | Command::MoveToNative(_) | Command::Bench(_) | Command::OnKvm(_)
    ) {
        packed::restart_unpacked()?;
    }
    match command {
        Command::Vm(command) => return vm::run(command, output),
        Command::Snapshot(command) => snapshot::run(command, output)?,
        Command::Bucket(command) => bucket::run(command, output)?,
        Command::Image(command) => image::run(command, output)?,
        Command::Secret(command) => secret::run(command, output)?,
        Command::Token(command) => token::run(command, output)?,
        Command::SshKey(command) => ssh_key::run(command, output)?,
        Command::Events(options) => events::run(options, output)?,
        Command::Webhook(command) => webhook::run(command, output)?,
        Command::Ui(options) => ui::run(options, output)?,
        Command::Serve(options) => return serve::run(options),
        Command::Status => status::run(output)?,
        Command::Shutdown => shutdown::run(output)?,
        Command::Recover(options) => recover::run(options, output)?,
        Command::Doctor(options) => return doctor::run(options, output),
        Command::MoveToNative(options) => move_to_native::run(options, output)?,
        Command::Bench(options) => return bench::run(options, output),
        Command::OnKvm(options) => {
            ramet_images::parts::map_images();
            return Ok(on_kvm::run(options));
        }
        Command::Completions(options) => manual::completions(options, Cli::command(), output)?,
        Command::ManPages(options) => manual::man_pages(options, Cli::command())?,
        Command::EmulatedInit => return Err(ramet_emulator::init().into()),
    }
    Ok(ExitCode::SUCCESS)
}

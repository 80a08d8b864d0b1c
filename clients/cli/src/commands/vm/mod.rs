//! `ramet vm`.

mod budget;
mod checkpoint;
mod cp;
mod create;
mod exec;
mod history;
mod name;
mod race;
mod show;
mod signal;
mod ssh;
mod terminal;

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Subcommand;
use ramet_protocol::api::{
    AwaitVm, ChangeLife, ChangePolicy, ChangeVm, ForkVm, Forks, PortList, Publish, PullVm, PushVm, Refusals,
    ResizeVm, RollbackVm, SnapshotVm, StartVm, Vm, VmList,
};
use ramet_protocol::size::Size;

use self::name::VmName;
use self::show::warn;
use super::bucket;
use crate::daemon::connect;
use crate::options::life::{KeepOptions, LabelFilter, LifeOptions};
use crate::options::network::ChangeOptions;
use crate::options::values::parse_variable;
use crate::output::{self, Output, network, table};

#[derive(Subcommand)]
pub enum Command {
    /// Create a VM and print its id, once a command can run in it
    Create(Box<create::Options>),
    /// Run a command in a VM, and pass on its exit status
    Exec(exec::Options),
    /// Open a shell or run a command as SSH would, with no set-up
    Ssh(ssh::Options),
    /// List a VM's running and recent commands
    Commands(VmName),
    /// Open a shell that outlasts this command and a suspend, or join it again; Ctrl-] leaves
    Terminal(terminal::Options),
    /// List a user's terminals
    Terminals(terminal::TerminalOwner),
    /// Copy a file or directory into or out of a VM
    Cp(cp::Options),
    /// Copy a VM, with its memory and processes, and print the id of each fork
    Fork {
        #[command(flatten)]
        vm: VmName,
        /// How many forks to make; all are made, or none
        #[arg(long, value_name = "N", default_value_t = 1)]
        count: u32,
        /// Fork one of its checkpoints or snapshots, and not its present state
        #[arg(long, value_name = "CHECKPOINT")]
        from: Option<String>,
    },
    /// Run each command in a fork of its own, and give the VM the state of the first that succeeds
    Race(race::Options),
    /// Take a checkpoint, which goes by the VM's rules and with the VM, and print its id
    Checkpoint {
        #[command(flatten)]
        vm: VmName,
        label: Option<String>,
    },
    /// List a VM's checkpoints
    Checkpoints(VmName),
    /// Save a VM's memory and disk while it runs, and print the snapshot's id
    Snapshot {
        #[command(flatten)]
        vm: VmName,
        /// A DNS label that can stand for the id
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        keeping: KeepOptions,
        /// A label, on top of the VM's; may be repeated
        #[arg(long = "label", value_name = "K=V", value_parser = parse_variable)]
        labels: Vec<(String, String)>,
    },
    /// Put a VM back to any snapshot; it keeps its id and name
    Rollback {
        #[command(flatten)]
        vm: VmName,
        /// The snapshot's id or name
        snapshot: String,
    },
    /// Publish a guest's TCP port on the host, and print its URL
    Publish {
        #[command(flatten)]
        vm: VmName,
        /// The host's port is a free one unless given, and on loopback unless ADDRESS: comes first
        #[arg(value_name = "[HOST_PORT:]PORT")]
        port: Publish,
    },
    /// Stop publishing a guest's port, and end its connections
    Unpublish {
        #[command(flatten)]
        vm: VmName,
        /// The port in the guest
        port: u16,
    },
    /// Show or change a VM's egress policy and rate limits, in any state
    Network {
        #[command(flatten)]
        vm: VmName,
        #[command(flatten)]
        change: ChangeOptions,
    },
    /// Show, set or raise the limits that a VM shares with its forks, in any state
    Budget(budget::Options),
    /// Change a VM's idle timeout, persistence, labels, checkpoints or time to wake, without waking it
    Set {
        #[command(flatten)]
        vm: VmName,
        #[command(flatten)]
        life: LifeOptions,
        /// Remove this label; may be repeated
        #[arg(long, value_name = "K")]
        unlabel: Vec<String>,
        /// Wake it then, if it is suspended: 2030-01-31T09:00:00Z, +30m, or never
        #[arg(long, value_name = "WHEN")]
        wake_at: Option<String>,
    },
    /// Grow a VM's disk, or change the memory and vCPUs of one that is stopped
    #[command(group = clap::ArgGroup::new("sizes").required(true).multiple(true))]
    Resize {
        #[command(flatten)]
        vm: VmName,
        /// How many vCPUs
        #[arg(long, value_name = "N", group = "sizes")]
        cpus: Option<u32>,
        /// Its new memory
        #[arg(long, value_name = "SIZE", group = "sizes")]
        memory: Option<Size>,
        /// At least its present size
        #[arg(long, value_name = "SIZE", group = "sizes")]
        disk: Option<Size>,
    },
    /// Wait until a VM is stopped or deleted, and print how it ended; a crash gives status 1
    Wait {
        #[command(flatten)]
        vm: VmName,
        /// Fail after this long
        #[arg(long, value_name = "SECONDS")]
        timeout: Option<u64>,
    },
    /// Answer a guest's `ramet-guest wait NAME`, now or to come, and wake the VM
    Signal(signal::Options),
    /// Save a VM to disk and end its process; an ephemeral VM is deleted
    Suspend(VmName),
    /// Suspend a VM, save it in the daemon's bucket, and give up its lease for any daemon there to take
    Push {
        #[command(flatten)]
        vm: VmName,
        /// Send even what the bucket has, to mend objects that were damaged there
        #[arg(long)]
        resend: bool,
    },
    /// Take a VM over from the daemon's bucket, by its id, without starting it
    Pull {
        #[command(flatten)]
        vm: VmName,
        /// Take it as it was last saved, even from a daemon that holds its lease
        #[arg(long)]
        force: bool,
    },
    /// Resume a suspended VM, or boot a stopped one; one that is in the daemon's bucket is taken over
    Start {
        #[command(flatten)]
        vm: VmName,
        /// Boot a suspended VM from its disk, for when its memory cannot be restored on this host
        #[arg(long)]
        discard_memory: bool,
        /// Start it even if its lease is held by another daemon, or its bucket does not answer
        #[arg(long)]
        force: bool,
        /// Return only once the guest has finished starting up
        #[arg(long)]
        wait_ready: bool,
        /// How long that may take [default: 120]
        #[arg(long, value_name = "SECONDS", requires = "wait_ready")]
        ready_timeout: Option<u64>,
    },
    /// Shut the guest down, and keep its disk
    Stop(VmName),
    /// Cut the guest's power, and keep its disk
    Kill(VmName),
    /// End a VM and remove its disk; its snapshots and forks stay
    Delete {
        #[command(flatten)]
        vm: VmName,
        /// Never rebuild it, even if it was made with --recreate
        #[arg(long)]
        forget: bool,
    },
    /// List the VMs
    List {
        /// Only those in this state
        #[arg(long, value_parser = ["running", "suspended", "stopped"])]
        state: Option<String>,
        #[command(flatten)]
        labels: LabelFilter,
    },
    /// Show a VM's state and settings
    Inspect(VmName),
    /// Print what has happened to a VM, and who asked: verbs, commands and checkpoints
    History(history::Options),
    /// Print a VM's serial console
    Logs {
        #[command(flatten)]
        vm: VmName,
        /// Print what its egress policy has refused instead
        #[arg(long)]
        network: bool,
    },
}

pub fn run(command: Command, output: Output) -> Result<ExitCode> {
    let client = connect::from_env();
    let quietly = |vm: Vm| {
        warn(&vm);
        output.result(&vm, String::new)
    };
    match command {
        Command::Create(options) => return create::run(&client?, *options, output),
        Command::History(options) => history::run(&client?, options, output)?,
        Command::Ssh(options) => return ssh::run(options, output),
        Command::Exec(options) => return Ok(exec::run(options, output)),
        Command::Commands(vm) => exec::list(&client?, &vm.vm, output)?,
        Command::Terminal(options) => return terminal::run(&client?, &options, output),
        Command::Terminals(owner) => terminal::list(&client?, &owner, output)?,
        Command::Cp(options) => return cp::run(options, output),
        Command::Checkpoint { vm, label } => checkpoint::take(&client?, &vm.vm, label, output)?,
        Command::Race(options) => race::run(&client?, options, output)?,
        Command::Checkpoints(vm) => checkpoint::list(&client?, &vm.vm, output)?,
        Command::Fork { vm, count, from } => {
            let Forks { forks, .. } = client?.fork_vm(&vm.vm, &ForkVm { count: Some(count), from })?;
            output.result(&forks, || forks.iter().map(|fork| format!("{}\n", fork.id)).collect())?;
        }
        Command::Snapshot { vm, name, keeping, labels } => {
            let request = SnapshotVm {
                name: name.map(TryInto::try_into).transpose()?,
                persistence: keeping.persistence()?,
                labels: labels.into_iter().collect(),
            };
            let snapshot = client?.snapshot_vm(&vm.vm, &request)?;
            output.result(&snapshot, || format!("{}\n", snapshot.id))?;
        }
        Command::Rollback { vm, snapshot } => {
            quietly(client?.rollback_vm(&vm.vm, &RollbackVm { snapshot_id: snapshot })?)?;
        }
        Command::Publish { vm, port } => {
            let port = client?.publish_port(&vm.vm, &port)?;
            network::warn(&vm.vm, std::slice::from_ref(&port));
            output.result(&port, || format!("{}\n", port.url))?;
        }
        Command::Unpublish { vm, port } => {
            let PortList { ports } = client?.unpublish_port(&vm.vm, port)?;
            output.result(&ports, String::new)?;
        }
        Command::Network { vm, change } => {
            let change = ChangePolicy::from(change);
            let policy = if change == ChangePolicy::default() {
                client?.get_policy(&vm.vm)?
            } else {
                client?.change_policy(&vm.vm, &change)?
            };
            output.result(&policy, || table(network::policy_rows(&policy)))?;
        }
        Command::Budget(options) => budget::run(&client?, options, output)?,
        Command::Set { vm, life, unlabel, wake_at } => {
            let ChangeLife { idle_timeout_seconds, activity_threshold_bytes, persistence, checkpoints } =
                life.change()?;
            let request = ChangeVm {
                idle_timeout_seconds,
                activity_threshold_bytes,
                persistence,
                checkpoints,
                labels: life.labels.into_iter().collect(),
                remove_labels: unlabel,
                wake_at,
            };
            quietly(client?.change_vm(&vm.vm, &request)?)?;
        }
        Command::Resize { vm, cpus, memory, disk } => {
            quietly(client?.resize_vm(&vm.vm, &ResizeVm { cpus, memory, disk, ..ResizeVm::default() })?)?;
        }
        Command::Wait { vm, timeout } => {
            let exit = client?.await_vm(&vm.vm, &AwaitVm { timeout_seconds: timeout })?;
            output.result(&exit, || format!("{}\n", exit.exit_status))?;
            if let Some(message) =
                exit.message.filter(|_| exit.exit_status == ramet_protocol::api::ExitReason::Crashed)
            {
                bail!("{} crashed: {message}", vm.vm);
            }
        }
        Command::Signal(options) => signal::run(&client?, options, output)?,
        Command::Suspend(vm) => {
            let suspended = client?.suspend_vm(&vm.vm)?;
            if suspended.deleted {
                output::notice(format_args!("{} was ephemeral, so it is deleted", vm.vm));
            }
            warn(&suspended.vm);
            output.result(&suspended, String::new)?;
        }
        Command::Push { vm, resend } => {
            let pushed = client?.push_vm(&vm.vm, &PushVm { resend })?;
            bucket::report_push(&pushed, &pushed.id, output)?;
        }
        Command::Pull { vm, force } => {
            let pulled = client?.pull_vm(&vm.vm, &PullVm { force })?;
            warn(&pulled);
            output.result(&pulled, || format!("{}\n", pulled.id))?;
        }
        Command::Start { vm, discard_memory, force, wait_ready, ready_timeout } => {
            let client = client?;
            if force {
                warn(&client.pull_vm(&vm.vm, &PullVm { force })?);
            }
            let request = StartVm {
                discard_memory,
                wait_for_ready_signal: wait_ready,
                ready_signal_timeout_seconds: ready_timeout,
                ..StartVm::default()
            };
            quietly(client.start_vm(&vm.vm, &request)?)?;
        }
        Command::Stop(vm) => {
            let stopped = client?.stop_vm(&vm.vm)?;
            if stopped.forced {
                output::notice(format_args!("{} did not shut down in time, so its power was cut", vm.vm));
            }
            output.result(&stopped, String::new)?;
        }
        Command::Kill(vm) => quietly(client?.kill_vm(&vm.vm)?)?,
        Command::Delete { vm, forget } => {
            output.result(&client?.delete_vm(&vm.vm, forget)?, String::new)?;
        }
        Command::List { state, labels } => {
            let VmList { vms, .. } = client?.list_vms(state.as_deref(), &labels.labels)?;
            vms.iter().for_each(warn);
            output.result(&vms, || show::list(&vms))?;
        }
        Command::Inspect(vm) => {
            let vm = client?.get_vm(&vm.vm)?;
            output.result(&vm, || show::describe(&vm))?;
        }
        Command::Logs { vm, network: true } => {
            let Refusals { refusals } = client?.list_refusals(&vm.vm)?;
            output.result(&refusals, || network::refusals(&refusals))?;
        }
        Command::Logs { vm, network: false } => {
            let logs = client?.get_logs(&vm.vm)?;
            output.result(&logs, || output::program_output(&logs.console))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

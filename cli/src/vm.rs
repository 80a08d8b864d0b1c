//! `ramet vm`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use ramet_protocol::api::{
    ChangePolicy, CreateVm, DeletedVm, Empty, ForkVm, Forks, Policy, Port, PortList, Publish, Refusals,
    RollbackVm, Snapshot, SnapshotVm, StartVm, StoppedVm, Vm, VmList, VmLogs,
};
use ramet_protocol::size::Size;

use crate::client::{Client, escape};
use crate::network::{self, ChangeOptions, PolicyOptions};
use crate::output::{self, Output, field_rows, or_dash, table};

#[derive(Subcommand)]
pub enum Command {
    /// Create a VM and print its id, once a command can run in it
    Create(Box<Create>),
    /// Run a command in a VM, and pass on its exit status
    Exec(crate::exec::Options),
    /// List a VM's running and recent commands
    Commands(Target),
    /// Copy a file or directory into or out of a VM
    Cp(crate::cp::Options),
    /// Copy a VM, with its memory and processes, and print the id of each fork
    Fork {
        #[command(flatten)]
        vm: Target,
        /// How many forks to make; all are made, or none
        #[arg(long, value_name = "N", default_value_t = 1)]
        count: u32,
    },
    /// Save a VM's memory and disk while it runs, and print the snapshot's id
    Snapshot {
        #[command(flatten)]
        vm: Target,
        /// A DNS label that can stand for the id
        #[arg(long)]
        name: Option<String>,
    },
    /// Put a VM back to any snapshot; it keeps its id and name
    Rollback {
        #[command(flatten)]
        vm: Target,
        /// The snapshot's id or name
        snapshot: String,
    },
    /// Publish a guest's TCP port on the host, and print its URL
    Publish {
        #[command(flatten)]
        vm: Target,
        /// The host's port is a free one unless given, and on loopback unless ADDRESS: comes first
        #[arg(value_name = "[HOST_PORT:]PORT")]
        port: Publish,
    },
    /// Stop publishing a guest's port, and end its connections
    Unpublish {
        #[command(flatten)]
        vm: Target,
        /// The port in the guest
        port: u16,
    },
    /// Show or change a VM's egress policy and rate limits, in any state
    Network {
        #[command(flatten)]
        vm: Target,
        #[command(flatten)]
        change: ChangeOptions,
    },
    /// Save a VM to disk and end its process
    Suspend(Target),
    /// Resume a suspended VM, or boot a stopped one
    Start {
        #[command(flatten)]
        vm: Target,
        /// Boot a suspended VM from its disk, for when its memory cannot be restored on this host
        #[arg(long)]
        discard_memory: bool,
    },
    /// Shut the guest down, and keep its disk
    Stop(Target),
    /// Cut the guest's power, and keep its disk
    Kill(Target),
    /// End a VM and remove its disk; its snapshots and forks stay
    Delete(Target),
    /// List the VMs
    List,
    /// Show a VM's state and settings
    Inspect(Target),
    /// Print a VM's serial console
    Logs {
        #[command(flatten)]
        vm: Target,
        /// Print what its egress policy has refused instead
        #[arg(long)]
        network: bool,
    },
}

#[derive(Args)]
pub struct Target {
    /// The VM's id or name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    vm: String,
}

#[derive(Args)]
pub struct Create {
    /// A DNS label that can stand for the id; also the guest's host name
    #[arg(long)]
    name: Option<String>,
    /// How many vCPUs [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// [default: 512M]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// [default: 8G]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// A vmlinux or bzImage to boot instead of Ramet's kernel
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The root file system [default: default]
    #[arg(long, value_name = "REF", conflicts_with = "snapshot")]
    image: Option<String>,
    /// Start from this snapshot, by id or name
    #[arg(long, value_name = "ID")]
    snapshot: Option<String>,
    /// A variable for every command in the VM; may be repeated
    #[arg(long, value_name = "K=V", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Publish a guest's TCP port on the host's loopback, or on ADDRESS: if that comes first; may be repeated
    #[arg(long, value_name = "[HOST_PORT:]PORT")]
    publish: Vec<Publish>,
    #[command(flatten)]
    policy: PolicyOptions,
}

pub fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl Target {
    fn route(&self, rest: &str) -> String {
        format!("/v1/vms/{}{rest}", escape(&self.vm))
    }
}

pub fn run(command: Command, output: Output) -> Result<ExitCode> {
    let client = Client::from_env();
    let quietly = |vm: Vm| {
        warn(&vm);
        output.result(&vm, String::new)
    };
    match command {
        Command::Create(options) => create(&client?, *options, output)?,
        Command::Exec(options) => return Ok(crate::exec::run(options, output)),
        Command::Commands(vm) => crate::exec::list(&client?, &vm.route("/commands"), output)?,
        Command::Cp(options) => return crate::cp::run(options, output),
        Command::Fork { vm, count } => {
            let Forks { forks, .. } = client?.post(&vm.route("/fork"), &ForkVm { count: Some(count) })?;
            output.result(&forks, || forks.iter().map(|fork| format!("{}\n", fork.id)).collect())?;
        }
        Command::Snapshot { vm, name } => {
            let request = SnapshotVm { name: name.map(TryInto::try_into).transpose()? };
            let snapshot: Snapshot = client?.post(&vm.route("/snapshot"), &request)?;
            output.result(&snapshot, || format!("{}\n", snapshot.id))?;
        }
        Command::Rollback { vm, snapshot } => {
            quietly(client?.post(&vm.route("/rollback"), &RollbackVm { snapshot_id: snapshot })?)?;
        }
        Command::Publish { vm, port } => {
            let port: Port = client?.post(&vm.route("/ports"), &port)?;
            network::warn(&vm.vm, std::slice::from_ref(&port));
            output.result(&port, || format!("{}\n", port.url))?;
        }
        Command::Unpublish { vm, port } => {
            let PortList { ports } = client?.delete(&vm.route(&format!("/ports/{port}")))?;
            output.result(&ports, String::new)?;
        }
        Command::Network { vm, change } => {
            let (route, change) = (vm.route("/network"), ChangePolicy::from(change));
            let is_question = change == ChangePolicy::default();
            let policy: Policy =
                if is_question { client?.get(&route)? } else { client?.post(&route, &change)? };
            output.result(&policy, || table(network::policy_rows(&policy)))?;
        }
        Command::Suspend(vm) => quietly(client?.post(&vm.route("/suspend"), &Empty {})?)?,
        Command::Start { vm, discard_memory } => {
            quietly(client?.post(&vm.route("/start"), &StartVm { discard_memory })?)?;
        }
        Command::Stop(vm) => {
            let stopped: StoppedVm = client?.post(&vm.route("/stop"), &Empty {})?;
            if stopped.forced {
                output::notice(format_args!("{} did not shut down in time, so its power was cut", vm.vm));
            }
            output.result(&stopped, String::new)?;
        }
        Command::Kill(vm) => quietly(client?.post(&vm.route("/kill"), &Empty {})?)?,
        Command::Delete(vm) => output.result(&client?.delete::<DeletedVm>(&vm.route(""))?, String::new)?,
        Command::List => {
            let VmList { vms, .. } = client?.get("/v1/vms")?;
            vms.iter().for_each(warn);
            output.result(&vms, || list(&vms))?;
        }
        Command::Inspect(vm) => {
            let vm: Vm = client?.get(&vm.route(""))?;
            output.result(&vm, || describe(&vm))?;
        }
        Command::Logs { vm, network: true } => {
            let Refusals { refusals } = client?.get(&vm.route("/network/refusals"))?;
            output.result(&refusals, || network::refusals(&refusals))?;
        }
        Command::Logs { vm, network: false } => {
            let logs: VmLogs = client?.get(&vm.route("/logs"))?;
            output.result(&logs, || logs.console.clone())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn create(client: &Client, options: Create, output: Output) -> Result<()> {
    let request = CreateVm {
        name: options.name.map(TryInto::try_into).transpose()?,
        cpus: options.cpus,
        memory: options.memory,
        disk: options.disk,
        // The daemon has another working directory.
        kernel: options.kernel.map(std::path::absolute).transpose()?,
        image: options.image,
        snapshot_id: options.snapshot,
        env: options.env.into_iter().collect(),
        publish: options.publish,
        network: options.policy.into(),
    };
    let vm: Vm = client.post("/v1/vms", &request)?;
    warn(&vm);
    for port in vm.ports.iter().filter(|_| !output.json) {
        output::notice(format_args!("port {} is at {}", port.port, port.url));
    }
    output.result(&vm, || format!("{}\n", vm.id))
}

fn warn(vm: &Vm) {
    network::warn(vm.name.as_ref().map_or(vm.id.as_str(), |name| name.as_str()), &vm.ports);
}

fn list(vms: &[Vm]) -> String {
    let head = ["ID", "NAME", "STATE", "CPUS", "MEMORY", "DISK", "CREATED", "PORTS"].map(String::from);
    let rows = vms.iter().map(|vm| {
        [
            vm.id.to_string(),
            or_dash(vm.name.as_ref()),
            vm.state.to_string(),
            vm.cpus.to_string(),
            Size(vm.memory_bytes).to_string(),
            Size(vm.disk_bytes).to_string(),
            vm.created_at.clone(),
            or_dash(network::summary(&vm.ports)),
        ]
    });
    table([head].into_iter().chain(rows))
}

fn describe(vm: &Vm) -> String {
    let env: Vec<_> = vm.env.iter().map(|(name, value)| format!("{name}={value:?}")).collect();
    let last_exit = vm.last_exit.as_ref().map(|exit| match &exit.message {
        Some(message) => format!("{}: {message}", exit.reason),
        None => exit.reason.clone(),
    });
    let fields = field_rows([
        ("id", Some(vm.id.to_string())),
        ("name", vm.name.as_ref().map(ToString::to_string)),
        ("state", Some(vm.state.to_string())),
        ("last exit", last_exit),
        ("pid", vm.pid.map(|pid| pid.to_string())),
        ("cpus", Some(vm.cpus.to_string())),
        ("memory", Some(Size(vm.memory_bytes).to_string())),
        ("disk", Some(Size(vm.disk_bytes).to_string())),
        ("image", Some(vm.image.clone())),
        ("env", (!env.is_empty()).then(|| env.join(" "))),
        ("fork of", vm.parent_id.as_ref().map(ToString::to_string)),
        ("snapshot", vm.snapshot_id.as_ref().map(ToString::to_string)),
        ("created", Some(vm.created_at.clone())),
    ]);
    let ports = vm.ports.iter().map(network::port_row);
    table(
        fields
            .chain(ports)
            .chain(network::policy_rows(&vm.network))
            .chain(network::traffic_rows(&vm.traffic)),
    )
}

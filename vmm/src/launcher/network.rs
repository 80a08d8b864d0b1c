//! A VM's network settings, and what the runner cannot find out or open for itself.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use ramet_net::{Config, Tap, dns};
use ramet_protocol::limits::MAX_HOSTS_FILE_BYTES;
use ramet_protocol::net::{Backend, Base, Egress, HOST_ADDRESS_VARIABLE, Network, Settings};
use ramet_protocol::vmm::Allowance;
use ramet_snapshot::Capture;

use super::Launcher;
use super::client::Client;
use crate::orders::{Order, Wiring};
use crate::{Error, Result, lock};

/// How long a VM that has just ended may take to let go of its TAP device.
const TAP_TIMEOUT: Duration = Duration::from_secs(2);

impl Launcher {
    pub(super) fn change_network(&self, change: &Network, client: Client) -> Result<()> {
        let folder = &self.home.folder;
        self.with_vm_for(client, |vm| {
            let settings = changed(&vm.machine.network, change)?;
            if settings.backend != vm.machine.network.backend {
                return Err(Error::wrong_state(
                    "a network's back end changes only at a boot, restore or fork",
                ));
            }
            let wiring = wiring(&settings)?;
            let before = std::mem::replace(&mut vm.machine.network, settings);
            // Save the settings first, so that a crash cannot undo a restriction that the client was told is
            // in force.
            let recorded = if vm.schedule.settle.is_some() { vm.settle(folder) } else { vm.commit(folder) };
            recorded.inspect_err(|_| vm.machine.network = before)?;
            lock(&self.status).network = vm.machine.network.clone();
            vm.runner.ask(&Order::Rewire(wiring), &[])
        })
    }

    /// Sets the network allowance. It can be set before there is a VM, so that it applies from the guest's
    /// first instruction.
    pub(super) fn allow(
        &self,
        Allowance { network_bytes, runner_pid }: Allowance,
        client: Client,
    ) -> Result<()> {
        let vm = self.vm();
        client.check()?;
        if runner_pid.is_some() && runner_pid != vm.as_ref().map(|vm| vm.runner.pid()) {
            return Err(Error::wrong_state("that allowance is for another runner"));
        }
        if let Some(vm) = &*vm {
            vm.runner.ask::<()>(&Order::Allow(network_bytes), &[])?;
        }
        lock(&self.status).network_allowance = network_bytes;
        Ok(())
    }
}

pub fn changed(settings: &Settings, change: &Network) -> Result<Settings> {
    settings.with(change).map_err(Error::bad_request)
}

pub fn with_change(mut capture: Capture, change: &Network) -> Result<Capture> {
    capture.machine.network = changed(&capture.machine.network, change)?;
    Ok(capture)
}

pub fn for_child(parent: &Settings, change: &Network) -> Result<Settings> {
    match changed(parent, change)? {
        Settings { backend: Backend::Tap(name), .. } if parent.backend == Backend::Tap(name.clone()) => {
            Err(Error::bad_request(format_args!(
                "a child cannot share the TAP device {name}; give each its own network.backend"
            )))
        }
        settings => Ok(settings),
    }
}

pub fn wiring(settings: &Settings) -> Result<Wiring> {
    let nat = match settings.backend {
        Backend::Nat => Some(nat(settings, settings.egress.clone())?),
        // A NAT that refuses everything fails the guest's connections at once, where dropping frames would
        // leave them to time out.
        Backend::None => Some(nat(settings, Egress { base: Base::None, ..Egress::default() })?),
        Backend::Tap(_) => None,
    };
    Ok(Wiring { nat, needs_device: settings.backend != Backend::None, limits: settings.rate_limits })
}

fn nat(settings: &Settings, egress: Egress) -> Result<Config> {
    let host = std::env::var_os(HOST_ADDRESS_VARIABLE).map_or(Ok(Ipv4Addr::LOCALHOST), |text| {
        let bad =
            || Error::bad_request(format_args!("{HOST_ADDRESS_VARIABLE} is {text:?}, not an IPv4 address"));
        text.to_str().and_then(|text| text.parse().ok()).ok_or_else(bad)
    })?;
    let servers = match &settings.dns[..] {
        [] => dns::servers(&read_lines("/etc/resolv.conf")),
        given => given.to_vec(),
    };
    Ok(Config { egress, host, servers, hosts: dns::hosts(&read_lines("/etc/hosts")) })
}

/// A file that cannot be read is empty, as it is to the host's own resolver.
fn read_lines(path: &str) -> String {
    let mut bytes = Vec::with_capacity(4096);
    let _ = File::open(path).and_then(|file| file.take(MAX_HOSTS_FILE_BYTES).read_to_end(&mut bytes));
    if bytes.len() as u64 == MAX_HOSTS_FILE_BYTES {
        bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').unwrap_or(0));
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn open_tap(settings: &Settings) -> Result<Option<OwnedFd>> {
    let Backend::Tap(name) = &settings.backend else { return Ok(None) };
    let deadline = Instant::now() + TAP_TIMEOUT;
    let error = loop {
        match Tap::open(name) {
            Ok(device) => return Ok(Some(device)),
            Err(error) if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5))
            }
            Err(error) => break error,
        }
    };
    let advice = match error.kind() {
        ErrorKind::ResourceBusy => "it serves one VM at a time",
        _ => "create it with `ip tuntap add NAME mode tap user USER`",
    };
    Err(Error::bad_request(format_args!("cannot open the TAP device {name:?}: {error}; {advice}")))
}

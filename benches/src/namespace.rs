//! A network of one VM's own, with no way out. Every guest has the same address, so two TAP devices
//! cannot share one.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ramet_protocol::net::{GATEWAY_ADDRESS, GUEST_NETWORK};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub const TAP: &str = "tap0";
const CURRENT: &str = "/proc/thread-self/ns/net";

pub struct Namespace(File);

impl Namespace {
    /// Needs root, if only that of a user namespace.
    #[allow(unsafe_code)]
    pub fn new() -> Result<Self> {
        let unshare = || {
            // SAFETY: only unsharing the table of descriptors can do harm.
            unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }?;
            ip("link set lo up")?;
            Ok(Self(File::open(CURRENT)?))
        };
        std::thread::spawn(unshare).join().ok().context("a thread panicked")?
    }

    /// The sockets and processes that `work` makes stay in the namespace.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let move_to = |file: &File| move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network));
        let outside = File::open(CURRENT)?;
        move_to(&self.0)?;
        let result = work();
        move_to(&outside)?;
        result
    }

    /// Makes [`TAP`] the guest's gateway.
    pub fn add_tap(&self) -> Result<()> {
        self.enter(|| {
            ip(&format!("tuntap add {TAP} mode tap"))?;
            ip(&format!("address add {GATEWAY_ADDRESS}/{} dev {TAP}", GUEST_NETWORK.prefix()))?;
            ip(&format!("link set {TAP} up"))
        })
    }

    /// passt does not start without one.
    pub fn add_default_route(&self) -> Result<()> {
        let steps = [
            "link add out type veth peer name nowhere",
            "link set nowhere up",
            "link set out up",
            "address add 192.0.2.2/24 dev out",
            "route add default via 192.0.2.1",
        ];
        self.enter(|| steps.into_iter().try_for_each(ip))
    }
}

fn ip(arguments: &str) -> Result<()> {
    let mut command = Command::new("ip");
    let output = command.env("PATH", "/usr/sbin:/sbin:/usr/bin").args(arguments.split(' ')).output();
    let output = output.context("cannot run ip; install iproute2")?;
    ensure!(output.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

//! QEMU's microvm. It has no vsock without root, so the agent is on a virtio-serial port.

use std::fs::File;
use std::io::Seek;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ramet_protocol::agent::SERIAL_PORT_ARG;
use ramet_protocol::agent::client::Client;
use ramet_protocol::net::{GATEWAY_ADDRESS, GUEST_ADDRESS, GUEST_NETWORK};
use ramet_protocol::size::{MIB, Size, TIB};
use serde_json::json;
use tempfile::{TempDir, tempfile_in};

use super::product::{Product, QemuRam};
use super::qmp::Qmp;
use super::vm::{Commands, Fork, NetBackend, TMPFS, Vm, copy_disk};
use crate::lab::Lab;
use crate::process::Process;
use crate::{files, wait};

/// No device, firmware step or table that the guest can do without.
const MACHINE: &str = "microvm,memory-backend=ram,acpi=off,x-option-roms=off,rtc=off";
/// The monitor and the agent's port are sockets on standard input and output, so nothing polls.
const ARGUMENTS: &str = "-accel kvm -cpu host -smp 1 -nodefaults -no-user-config -no-reboot -display none \
    -global virtio-mmio.force-legacy=false -serial file:console \
    -chardev socket,id=monitor,fd=0 -mon chardev=monitor,mode=control \
    -drive id=disk,file=disk,format=raw,if=none,cache=writeback -device virtio-blk-device,drive=disk \
    -device virtio-serial-device,max_ports=2 -chardev socket,id=agent,fd=1 \
    -device virtserialport,chardev=agent,name=agent";

pub struct Qemu<'a> {
    lab: &'a Lab,
    memory: Size,
    ram: QemuRam,
    /// Further arguments.
    network: String,
    running: Option<Running>,
    passt: Option<Process>,
    dir: TempDir,
    next_child: Option<Box<Self>>,
    /// What it was forked from. It is held so that freeing it is not on the clock.
    origin: Option<File>,
}

struct Running {
    process: Process,
    monitor: Qmp,
    agent: UnixStream,
}

impl<'a> Qemu<'a> {
    pub fn prepare(lab: &'a Lab, memory: Size, parent: &Path, ram: QemuRam) -> Result<Self> {
        Self::with_disk(lab, memory, parent, ram, &lab.image)
    }

    fn with_disk(lab: &'a Lab, memory: Size, parent: &Path, ram: QemuRam, disk: &Path) -> Result<Self> {
        let dir = files::scratch_in(parent)?;
        copy_disk(disk, dir.path())?;
        Ok(Self {
            lab,
            memory,
            ram,
            network: String::new(),
            running: None,
            passt: None,
            dir,
            next_child: None,
            origin: None,
        })
    }

    fn spawn(&mut self, is_restore: bool) -> Result<()> {
        let size = format!("{}M", self.memory.0 / MIB);
        let backend = match self.ram {
            QemuRam::Migrated => "memory-backend-ram",
            QemuRam::Mapped if is_restore => "memory-backend-file,mem-path=memory,share=off",
            QemuRam::Mapped => "memory-backend-file,mem-path=memory,share=on",
        };
        let mut command = Command::new(self.lab.qemu.as_ref().context("there is no QEMU")?);
        command.current_dir(self.dir()).args(["-M", MACHINE, "-m", &size]).args(ARGUMENTS.split_whitespace());
        command.arg("-object").arg(format!("{backend},id=ram,size={size}"));
        command.args(self.network.split_whitespace());
        if is_restore {
            command.args(["-incoming", "defer"]);
        } else {
            command.arg("-kernel").arg(&self.lab.kernel).arg("-initrd").arg(&self.lab.initrd);
            command.arg("-append").arg(format!("{} {SERIAL_PORT_ARG}=agent", crate::host::kernel_args()));
        }
        let (monitor, its_monitor) = UnixStream::pair()?;
        let (agent, its_agent) = UnixStream::pair()?;
        agent.set_read_timeout(Some(wait::timeout()))?;
        command.stdin(OwnedFd::from(its_monitor)).stdout(OwnedFd::from(its_agent));
        let process = Process::spawn(&mut command, &self.dir().join("log"))?;
        self.running = Some(Running { process, monitor: Qmp::new(monitor)?, agent });
        Ok(())
    }

    fn start_passt(&mut self) -> Result<()> {
        let prefix = GUEST_NETWORK.prefix();
        let socket = self.dir().join("passt");
        let arguments =
            format!("-f -e -q -4 --runas 0:0 -s passt -a {GUEST_ADDRESS} -n {prefix} -g {GATEWAY_ADDRESS}");
        let mut command = Command::new("passt");
        command.current_dir(self.dir()).args(arguments.split(' '));
        let passt = Process::spawn(&mut command, &self.dir().join("passt.log"))?;
        wait::until("passt to listen", Duration::from_millis(50), || {
            ensure!(passt.is_alive(), "passt ended: {}", passt.last_words());
            Ok(socket.exists())
        })?;
        self.passt = Some(passt);
        Ok(())
    }

    fn monitor<T>(&mut self, talk: impl FnOnce(&mut Qmp) -> Result<T>) -> Result<T> {
        let Running { process, monitor, .. } = self.running.as_mut().context("the VM does not run")?;
        talk(monitor).with_context(|| format!("QEMU ({})", process.last_words()))
    }

    fn greet(&mut self) -> Result<()> {
        self.monitor(|monitor| monitor.call("qmp_capabilities", json!({})))
    }

    fn prepare_migration(&mut self) -> Result<()> {
        let capabilities = json!({"capabilities": [
            {"capability": "events", "state": true},
            {"capability": "x-ignore-shared", "state": self.ram == QemuRam::Mapped},
        ]});
        self.monitor(|monitor| monitor.call("migrate-set-capabilities", capabilities))
    }

    /// Lifts the limit of speed, and asks for a short pause.
    fn prepare_saving(&mut self) -> Result<()> {
        self.prepare_migration()?;
        let parameters = json!({"max-bandwidth": TIB, "downtime-limit": 10});
        self.monitor(|monitor| monitor.call("migrate-set-parameters", parameters))
    }

    fn restore(&mut self, state: &File) -> Result<()> {
        self.greet()?;
        self.prepare_migration()?;
        self.monitor(|monitor| monitor.migrate("migrate-incoming", state))
    }
}

impl<'a> Vm<'a> for Qemu<'a> {
    fn name(&self) -> &'static str {
        Product::Qemu(self.ram).name()
    }

    fn dir(&self) -> &Path {
        self.dir.path()
    }

    fn plug(&mut self, backend: NetBackend) -> Result<()> {
        let device = "-device virtio-net-device,netdev=net";
        let prefix = GUEST_NETWORK.prefix();
        self.network = match backend {
            NetBackend::Nat => format!(
                "{device} -netdev user,id=net,ipv6=off,net={GUEST_ADDRESS}/{prefix},host={GATEWAY_ADDRESS}"
            ),
            // The MTU that passt would give by DHCP.
            NetBackend::Passt => {
                self.start_passt()?;
                format!(
                    "{device},host_mtu=65520 -netdev stream,id=net,server=off,addr.type=unix,addr.path=passt"
                )
            }
            NetBackend::Tap => bail!("QEMU is not measured on a TAP device"),
        };
        Ok(())
    }

    fn boot(&mut self) -> Result<()> {
        self.spawn(false)?;
        self.greet()
    }

    fn suspend(&mut self) -> Result<()> {
        let path = self.dir().join("state");
        if !path.exists() {
            let state = File::create(path)?;
            self.prepare_saving()?;
            self.monitor(|monitor| monitor.migrate("migrate", &state))?;
            rustix::fs::syncfs(state)?;
        }
        self.running = None;
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        self.spawn(true)?;
        self.restore(&File::open(self.dir().join("state"))?)
    }

    fn prepare_fork(&mut self) -> Result<()> {
        let disk = self.dir().join("disk");
        self.next_child =
            Some(Box::new(Self::with_disk(self.lab, self.memory, self.lab.scratch(), self.ram, &disk)?));
        self.prepare_saving()
    }

    /// A live migration to tmpfs, after which both sides run.
    fn fork(&mut self) -> Result<Fork<'a>> {
        let mut child = self.next_child.take().context("the fork was not prepared")?;
        child.spawn(true)?;
        let mut state = tempfile_in(TMPFS)?;
        let pause = self.monitor(|monitor| {
            monitor.migrate("migrate", &state)?;
            monitor.resume_after_migration()?;
            monitor.last_pause()
        })?;
        state.rewind()?;
        child.restore(&state)?;
        child.origin = Some(state);
        Ok(Fork { child, pause: Some(pause) })
    }

    fn connect(&self) -> Result<Box<dyn Commands + '_>> {
        Ok(Box::new(Client::new(self.running.as_ref().context("the VM does not run")?.agent.try_clone()?)))
    }

    fn pids(&self) -> Result<Vec<u32>> {
        Ok(self.running.iter().map(|running| running.process.pid()).collect())
    }
}

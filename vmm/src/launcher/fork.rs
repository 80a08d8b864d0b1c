//! Forking: seal the parent, which runs on, and start each child on the sealed stack.

use std::path::Path;
use std::process::Stdio;

use ramet_protocol::limits::MAX_FORK_COUNT;
use ramet_protocol::vmm::{Child, Fork, Forked};
use ramet_snapshot::{Capture, Context, Manifest};

use super::client::Client;
use super::signals::Signals;
use super::vm::{Purpose, Vm, descriptors};
use super::{Launcher, Options, network};
use crate::channel::{Channel, own_program};
use crate::stopwatch::Stopwatch;
use crate::{Error, Result, lock};

/// The argument that makes `ramet-vmm` wait for its VM on standard input.
pub const CHILD_FLAG: &str = "--child";

impl Launcher {
    pub(super) fn fork(&self, request: &Fork, client: Client) -> Result<Forked> {
        let count = request.children.len();
        if !(1..=MAX_FORK_COUNT as usize).contains(&count) {
            return Err(Error::bad_request(format_args!(
                "a fork has 1 to {MAX_FORK_COUNT} children, not {count}"
            )));
        }
        self.with_vm_for(client, |vm| {
            let mut children = Vec::new();
            let forked = self.start_children(vm, request, client, &mut children);
            if forked.is_err() {
                children.into_iter().for_each(Channel::dismiss);
            }
            forked
        })
    }

    fn start_children(
        &self,
        vm: &mut Vm,
        request: &Fork,
        client: Client,
        children: &mut Vec<Channel>,
    ) -> Result<Forked> {
        let mut watch = Stopwatch::start();
        let networks =
            request.children.iter().map(|child| network::for_child(&vm.machine.network, &child.network));
        let networks = networks.collect::<Result<Vec<_>>>()?;
        // The processes start first, and get ready while the parent is sealed.
        let mut pids = Vec::new();
        for child in &request.children {
            let (channel, pid) = self.spawn_child(child)?;
            children.push(channel);
            pids.push(pid);
        }
        watch.lap("spawn");

        let purpose = if request.to_disk { Purpose::Save } else { Purpose::Share };
        let (capture, seal) = vm.seal(&self.home.folder, purpose, &mut watch)?;
        let (mut manifest, files) = (capture.manifest(), descriptors(capture.layers()).collect::<Vec<_>>());
        let allowance = lock(&self.status).network_allowance;
        // A child that has failed and gone cannot be sent to, but has left its reason.
        for (child, network) in children.iter().zip(networks) {
            manifest.machine.network = network;
            let _ = child.send(&(&manifest, allowance), &files);
        }
        for (channel, child) in children.iter().zip(&request.children) {
            channel.answer::<()>().map_err(|error| {
                error.during(format_args!("start the child at {}", child.socket.display()))
            })?;
        }
        watch.lap("restoreChildren");
        client.check()?;

        // Until now each child was paused, and would have vanished if its channel had closed.
        children.iter().for_each(|child| drop(child.send(&(), &[])));
        children.iter().for_each(|child| drop(child.answer::<()>()));
        watch.lap("resumeChildren");
        lock(&self.status).last_fork = watch.finish();
        Ok(Forked { pids, seal })
    }

    fn spawn_child(&self, child: &Child) -> Result<(Channel, u32)> {
        let (channel, input) = Channel::pair()?;
        let mut command = own_program(input);
        command.arg(CHILD_FLAG).stdout(Stdio::null());
        let paths: [(_, Option<&Path>); 4] = [
            ("--socket", Some(&child.socket)),
            ("--dir", child.dir.as_deref()),
            ("--pool", self.home.pool.as_ref().map(|pool| pool.path())),
            ("--cgroup", self.cgroup.as_ref().map(|cgroup| cgroup.parent())),
        ];
        for (flag, path) in paths.into_iter().filter_map(|(flag, path)| Some((flag, path?))) {
            command.arg(flag).arg(path);
        }
        Ok((channel, command.spawn().doing("start a child's process")?.id()))
    }
}

/// The child's side. Its parent reports its errors.
pub(super) fn become_child(options: &Options, signals: Signals) -> Result<()> {
    // It outlives its parent, and its parent's terminal.
    let _ = rustix::process::setsid();
    let parent = Channel::from_stdin()?;
    let launcher = match Launcher::new(options) {
        Ok(launcher) => launcher,
        Err(error) => return parent.send(&Err::<(), _>(error), &[]),
    };
    let restored = launcher.start(&mut launcher.vm(), true, || {
        let ((manifest, allowance), mut files) = parent.receive::<(Manifest, Option<u64>)>()?;
        lock(&launcher.status).network_allowance = allowance;
        // On descriptors of its own, the child counts as a holder and hears of write errors itself.
        launcher.adopt(&Capture::from_manifest(&manifest, &mut |layer| files.take_layer(layer)?.reopen())?)
    });
    let wanted = parent.send(&restored, &[]).and(restored).and_then(|()| parent.receive::<()>());
    if wanted.is_err() {
        launcher.withdraw();
        return Ok(());
    }
    let _ = parent.send(&launcher.with_vm(|vm| launcher.set_paused(vm, false)), &[]);
    launcher.serve(signals)
}

//! Forking: seal the parent, which runs on, and start each child on the sealed stack.

use ramet_protocol::limits::MAX_FORK_COUNT;
use ramet_protocol::vmm::{Fork, Forked, Place};
use ramet_snapshot::{Capture, Manifest};

use super::client::Client;
use super::signals::Signals;
use super::spare::Spare;
use super::vm::{Vm, descriptors};
use super::{Launcher, Options, network};
use crate::channel::Channel;
use crate::orders::Purpose;
use crate::stopwatch::Stopwatch;
use crate::{Error, Result, lock};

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
            let process = self.take_child(&mut vm.next_child)?;
            let _ =
                process.channel.send(&Place { socket: child.socket.clone(), dir: child.dir.clone() }, &[]);
            children.push(process.channel);
            pids.push(process.pid);
        }
        watch.lap("spawn");

        let purpose = if request.to_disk { Purpose::Save } else { Purpose::Share };
        let (capture, seal) = vm.seal(&self.home.folder, purpose, &mut watch)?;
        let mut manifest = capture.manifest();
        let files = descriptors(capture.layers()).collect::<Vec<_>>();
        let synced: Vec<bool> = capture.layers().map(|layer| layer.is_synced()).collect();
        let allowance = lock(&self.status).network_allowance;
        // A child that has failed and gone cannot be sent to, but has left its reason.
        for (child, network) in children.iter().zip(networks) {
            manifest.machine.network = network;
            let _ = child.send(&(&manifest, &synced, allowance), &files);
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
        vm.schedule.after_fork();
        lock(&self.status).last_fork = watch.finish();
        Ok(Forked { pids, seal })
    }
}

/// The child's side. Its parent reports its errors.
pub(super) fn become_child(options: Options, signals: Signals) -> Result<()> {
    let parent = Channel::from_stdin()?;
    let spare = Spare::new(options.cgroup.as_deref());
    let Ok((place, _)) = parent.receive::<Place>() else {
        spare.into_iter().for_each(Spare::dismiss);
        return Ok(());
    };
    let launcher = match spare.and_then(|spare| Launcher::new(spare, &options.at(place))) {
        Ok(launcher) => launcher,
        Err(error) => return parent.send(&Err::<(), _>(error), &[]),
    };
    let restored = launcher.start(&mut launcher.vm(), true, || {
        let ((manifest, synced, allowance), mut files) =
            parent.receive::<(Manifest, Vec<bool>, Option<u64>)>()?;
        lock(&launcher.status).network_allowance = allowance;
        // The child opens each layer anew, so that it counts as a holder and gets its own report of write
        // errors.
        let capture = Capture::from_manifest(&manifest, &mut |layer| files.take_layer(layer)?.reopen())?;
        capture.layers().zip(synced).for_each(|(layer, is_synced)| layer.note_synced_if(is_synced));
        launcher.adopt(&capture)
    });
    let wanted = parent.send(&restored, &[]).and(restored).and_then(|()| parent.receive::<()>());
    if wanted.is_err() {
        launcher.withdraw();
        return Ok(());
    }
    let _ = parent.send(&launcher.with_vm(|vm| launcher.set_paused(vm, false)), &[]);
    launcher.serve(signals)
}

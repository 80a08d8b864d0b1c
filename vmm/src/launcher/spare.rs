//! A launcher that is started before there is a VM for it, so that no start waits for two programs to load.

use std::io::{self, BufRead, Read};
use std::path::Path;
use std::process::Stdio;

use ramet_protocol::limits::MAX_VMM_REQUEST_BYTES;
use ramet_protocol::vmm::Place;
use ramet_snapshot::Context;

use super::cgroup::Cgroup;
use super::config::parse;
use super::freezer::Freezer;
use super::process::Runner;
use super::upkeep::Upkeep;
use super::{Launcher, Options};
use crate::Result;
use crate::channel::{Channel, close_inherited, own_program};

/// The argument that makes `ramet-vmm` wait for a parent's launcher on standard input.
pub const CHILD_FLAG: &str = "--child";

/// The parts of a launcher that need no directory.
pub struct Spare {
    pub upkeep: Upkeep,
    pub freezer: Freezer,
    /// If it could not be started, the VM's start tries again and says why.
    pub runner: Option<Runner>,
    pub cgroup: Option<Cgroup>,
}

impl Spare {
    pub fn new(cgroup: Option<&Path>) -> Result<Self> {
        let upkeep = Upkeep::new()?;
        let freezer = Freezer::new()?;
        let cgroup = cgroup.map(Cgroup::create).transpose()?;
        Ok(Self { upkeep, freezer, runner: Runner::spawn(cgroup.as_ref()).ok(), cgroup })
    }

    /// Cleans up a spare that is not needed after all.
    pub fn dismiss(self) {
        self.runner.into_iter().for_each(Runner::end);
        self.cgroup.iter().for_each(Cgroup::sweep);
    }
}

/// Releases the files and the working directory inherited from the parent process, which the VM may outlive
/// by weeks.
pub fn release_inherited(options: &mut Options) -> io::Result<()> {
    for path in
        [&mut options.pool, &mut options.cgroup, &mut options.dir, &mut options.standby].into_iter().flatten()
    {
        *path = std::path::absolute(&path)?;
    }
    std::env::set_current_dir("/").and_then(|()| close_inherited())
}

/// Reads the socket and the directory from standard input. Returns `None` if that ends first.
pub fn read_place() -> Result<Option<Place>> {
    let mut line = Vec::new();
    let read = io::stdin().lock().take(MAX_VMM_REQUEST_BYTES as u64).read_until(b'\n', &mut line);
    (read.doing("read standard input")? > 0).then(|| parse(&line)).transpose()
}

/// The process for a fork's child, before it is told its socket and directory.
pub struct Child {
    pub channel: Channel,
    pub pid: u32,
}

impl Launcher {
    /// Returns the child process that was started ahead if it is still waiting, and otherwise starts one.
    pub(super) fn take_child(&self, ahead: &mut Option<Child>) -> Result<Child> {
        ahead.take().filter(|child| child.channel.is_quiet()).map_or_else(|| self.spawn_child(), Ok)
    }

    fn spawn_child(&self) -> Result<Child> {
        let (channel, input) = Channel::pair()?;
        let mut command = own_program(input);
        command.arg(CHILD_FLAG).stdout(Stdio::null());
        let paths = [
            ("--pool", self.home.pool.as_ref().map(|pool| pool.path())),
            ("--cgroup", self.cgroup.as_ref().map(|cgroup| cgroup.parent())),
        ];
        for (flag, path) in paths.into_iter().filter_map(|(flag, path)| Some((flag, path?))) {
            command.arg(flag).arg(path);
        }
        Ok(Child { channel, pid: command.spawn().doing("start a child's process")?.id() })
    }
}

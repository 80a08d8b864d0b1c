//! The supervisor: starts an emulated host, and stays with it until its job has ended.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, PipeReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use ramet_protocol::environment::{EMULATE_VARIABLE, EMULATED_VARIABLE};
use ramet_protocol::limits::EMULATOR_BOOT_TIMEOUT;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::disk::Disk;
use crate::error::{Context, Error, Result};
use crate::initramfs::Initramfs;
use crate::job::{INITRAMFS_PROGRAMS, JOB_FILE, Job, Kind, TMPDIR};
use crate::link::{Frame, Link, Message};
use crate::machine;
use crate::qemu::Qemu;

const CONSOLE_TAIL_BYTES: usize = 8192;
const CONSOLE_TAIL_LINES: usize = 60;

/// A running emulated host. Its power is cut when this is dropped. If this process dies instead, a
/// command's host goes with it, and a daemon's first suspends its VMs.
pub struct Host {
    qemu: Child,
    kind: Kind,
    socket: BufReader<UnixStream>,
    link: Arc<Link>,
    monitor: UnixStream,
    console: Option<JoinHandle<String>>,
}

impl Job {
    /// A job with this process's environment and working directory.
    pub(crate) fn new(kind: Kind, program: OsString, args: Vec<OsString>) -> Self {
        let workdir = std::env::current_dir().unwrap_or_else(|_| "/".into());
        let installed = std::env::current_exe().ok().and_then(|path| Some(path.parent()?.to_owned()));
        let own = [(EMULATED_VARIABLE, "1"), (EMULATE_VARIABLE, "0"), ("TMPDIR", TMPDIR)];
        Self {
            kind,
            program,
            args,
            env: std::env::vars_os().chain(own.map(|(name, value)| (name.into(), value.into()))).collect(),
            needed: installed.into_iter().chain([workdir.clone()]).map(OsString::from).collect(),
            workdir: workdir.into(),
            writable: Vec::new(),
            resolver_file: fs::canonicalize("/etc/resolv.conf").ok().map(OsString::from),
            has_throttled_disk: false,
            real_addresses: BTreeSet::new(),
        }
    }
}

impl Host {
    /// `programs` are put in the emulated host's memory, beside this executable. `cpus` run guests.
    pub fn start(
        kernel: &Path,
        cpus: usize,
        job: &Job,
        disks: &[Disk],
        programs: &[PathBuf],
    ) -> Result<Self> {
        // QEMU holds a descriptor for each shared file in use, and we one for each connection.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

        let kernel = File::open(kernel).cannot(format_args!("open the kernel {}", kernel.display()))?;
        let initramfs = initramfs(job, programs).cannot("write the emulated host's initramfs")?;
        let action = "start QEMU";
        let (socket, far_socket) = UnixStream::pair().cannot(action)?;
        socket.set_read_timeout(Some(EMULATOR_BOOT_TIMEOUT)).cannot(action)?;
        let link = Link::new(socket.try_clone().cannot(action)?, None);
        let (monitor, far_monitor) = UnixStream::pair().cannot(action)?;
        let (console, far_console) = io::pipe().cannot(action)?;
        let console = thread::Builder::new().spawn(|| last_lines(console)).cannot(action)?;
        let qemu = Qemu {
            kernel: &kernel,
            initramfs: &initramfs,
            link: &far_socket,
            monitor: &far_monitor,
            memory: machine::memory()?,
            cpus,
            tsc_khz: machine::tsc_khz(),
            disks,
            writable: &job.writable,
            may_outlive: job.kind == Kind::Daemon,
        }
        .command()?
        .stdin(Stdio::null())
        .stdout(far_console.try_clone().cannot(action)?)
        .stderr(far_console)
        .spawn()
        .cannot(action)?;
        Ok(Self {
            qemu,
            kind: job.kind,
            socket: BufReader::with_capacity(1 << 17, socket),
            link,
            monitor,
            console: Some(console),
        })
    }

    pub fn pid(&self) -> u32 {
        self.qemu.id()
    }

    pub fn link(&self) -> Arc<Link> {
        self.link.clone()
    }

    /// The connection to QEMU's own monitor, which speaks QMP.
    pub fn monitor(&self) -> io::Result<UnixStream> {
        self.monitor.try_clone()
    }

    /// Passes on the job's output and forwarded connections, and returns its exit status.
    pub fn supervise(&mut self, stderr: &mut dyn Write) -> Result<u8> {
        loop {
            let passed_on = match self.link.receive(&mut self.socket) {
                Ok(Frame::Stdout(bytes)) => {
                    io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())
                }
                Ok(Frame::Stderr(bytes)) => stderr.write_all(&bytes),
                Ok(Frame::Message(Message::AskTime { asked })) => {
                    // Init asks before it does anything else, so the boot is over.
                    let _ = self.socket.get_ref().set_read_timeout(None);
                    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                    let _ = self.link.send(&Frame::Message(Message::Time { asked, now }));
                    Ok(())
                }
                Ok(Frame::Message(Message::Exited(status))) => {
                    self.link.drain(Duration::from_secs(1));
                    return Ok(status);
                }
                Ok(Frame::Message(Message::Failed(why))) => {
                    return Err(Error(format!("the emulated host {why}")));
                }
                Ok(_) => return Err(self.failure(&io::Error::other("it sent a frame out of turn"))),
                Err(cause) => return Err(self.failure(&cause)),
            };
            // Nobody reads the output any more, which would have ended a command here too.
            if self.kind == Kind::Command
                && passed_on.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
            {
                let _ = self.link.send(&Frame::Message(Message::Stop));
            }
        }
    }

    fn failure(&mut self, cause: &io::Error) -> Error {
        let _ = self.qemu.kill();
        let what = match cause.kind() {
            io::ErrorKind::WouldBlock => format!("did not boot in {} s", EMULATOR_BOOT_TIMEOUT.as_secs()),
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => "stopped early".to_owned(),
            _ => format!("failed: {cause}"),
        };
        let console = self.console.take().and_then(|thread| thread.join().ok()).unwrap_or_default();
        if console.is_empty() {
            return Error(format!(
                "the emulated host {what}; its console is empty, so QEMU may have been killed"
            ));
        }
        let _ = writeln!(io::stderr(), "{console}");
        Error(format!("the emulated host {what}; the last lines of its console are above"))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}

fn initramfs(job: &Job, programs: &[PathBuf]) -> io::Result<File> {
    let mut archive = Initramfs::new()?;
    archive.add_bytes(JOB_FILE, &serde_json::to_vec(job)?)?;
    archive.add_directory(INITRAMFS_PROGRAMS)?;
    // This name leads to the running executable even after a build has replaced its file.
    archive.add_program(&format!("{INITRAMFS_PROGRAMS}/ramet"), "/proc/self/exe".as_ref())?;
    for program in programs {
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        archive.add_program(&format!("{INITRAMFS_PROGRAMS}/{name}"), program)?;
    }
    archive.finish()
}

/// Reads the console to its end.
fn last_lines(mut console: PipeReader) -> String {
    let mut tail = VecDeque::new();
    let mut chunk = [0; 1024];
    while let Ok(count @ 1..) = console.read(&mut chunk) {
        tail.extend(&chunk[..count]);
        tail.drain(..tail.len().saturating_sub(CONSOLE_TAIL_BYTES));
    }
    let text = String::from_utf8_lossy(tail.make_contiguous());
    let lines: Vec<_> = text.trim().lines().collect();
    lines[lines.len().saturating_sub(CONSOLE_TAIL_LINES)..].join("\n")
}

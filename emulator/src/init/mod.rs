//! Process 1 of the emulated host.

mod clock;
mod free_space;
mod mounts;
mod network;
mod process;
mod real_host;

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ramet_protocol::limits::{EMULATOR_BOOT_TIMEOUT, EMULATOR_ORPHAN_TIMEOUT};
use rustix::process::{Resource, Rlimit, getpid, setrlimit};
use rustix::system::{RebootCommand, reboot, sethostname};

use crate::error::{Context, Error, Result};
use crate::job::{JOB_FILE, Job};
use crate::link::{Frame, Link, Message, Target};
use process::Runner;

/// The first port of the first virtio device.
const LINK_DEVICE: &str = "/dev/vport0p1";
/// How long the supervisor has to answer the first question.
const FIRST_ANSWER: Duration = Duration::from_secs(30);

/// Sets the emulated host up, does its job, and powers it off. Returns only to say why it could not.
pub fn init() -> Error {
    if !getpid().is_init() || !Path::new("/").join(JOB_FILE).exists() {
        return Error("this command is only for the first process of an emulated host".into());
    }
    let runner = Arc::new(Runner::default());
    let (gained, new_addresses) = mpsc::channel();
    let link = match open_link(&runner, gained) {
        Ok(link) => link,
        Err(error) => return error,
    };
    let last = match work(&link, &runner, new_addresses) {
        Ok(status) => Message::Exited(status),
        Err(error) => Message::Failed(error.to_string()),
    };
    let _ = link.send(&Frame::Message(last));
    // The supervisor cuts the power once it has read that; to do so here could lose output that
    // waits for a slow reader.
    loop {
        thread::park();
    }
}

fn work(link: &Arc<Link>, runner: &Runner, new_addresses: mpsc::Receiver<Ipv4Addr>) -> Result<u8> {
    let job = fs::read(Path::new("/").join(JOB_FILE)).cannot("read its job")?;
    let job: Job = serde_json::from_slice(&job).cannot("read its job")?;
    mounts::enter_root(&job)?;
    network::start().cannot("set up its network")?;
    real_host::mark(&job.real_addresses).cannot("mark the real host's addresses")?;
    thread::spawn(|| new_addresses.into_iter().for_each(|address| drop(real_host::mark(&[address].into()))));
    tune_kernel().cannot("tune its kernel")?;
    sethostname(b"localhost").cannot("set its name")?;
    let status = runner.run(&job, link)?;
    link.drain(Duration::from_secs(1));
    mounts::unmount_disk(job.kind)?;
    Ok(status)
}

/// Returns once the clock is right.
fn open_link(runner: &Arc<Runner>, gained: mpsc::Sender<Ipv4Addr>) -> Result<Arc<Link>> {
    let action = "open the link to the supervisor";
    mounts::mount_devices()?;
    // The driver learns of its ports a moment after it has started.
    let port = retry(|| File::options().read(true).write(true).open(LINK_DEVICE), || true).cannot(action)?;
    let waiter = runner.clone();
    let connect = move |target: &Target| connect(target, &waiter);
    let link = Link::new(port.try_clone().cannot(action)?, Some(Box::new(connect)));
    // A supervisor that has died already never answers, and the disk must not stay locked.
    let (answered, wait_for_answer) = mpsc::channel::<()>();
    thread::spawn(move || {
        if wait_for_answer.recv_timeout(FIRST_ANSWER) == Err(mpsc::RecvTimeoutError::Timeout) {
            let _ = reboot(RebootCommand::PowerOff);
        }
    });
    // A write waits until the port's other end is known to be open; a read would see its end.
    clock::ask(&link).cannot(action)?;

    let (clock_set, wait_for_clock) = mpsc::sync_channel(1);
    let receiver = link.clone();
    let runner = runner.clone();
    thread::spawn(move || {
        let mut port = BufReader::with_capacity(1 << 16, port);
        while let Ok(frame) = receiver.receive(&mut port) {
            match frame {
                Frame::Message(Message::Time { asked, now }) => {
                    clock::adjust(asked, now);
                    let _ = clock_set.try_send(());
                }
                Frame::Message(Message::RealAddress(address)) => drop(gained.send(address)),
                Frame::Message(Message::RealFreeBytes(bytes)) => drop(free_space::follow(bytes)),
                Frame::Message(Message::Stop) => runner.stop(),
                _ => break,
            }
        }
        outlive_supervisor(&runner);
    });
    wait_for_clock.recv().cannot(action)?;
    drop(answered);
    let asker = link.clone();
    thread::spawn(move || clock::keep_asking(&asker));
    Ok(link)
}

/// Lets the daemon suspend its VMs, and powers off. Any thread that writes to the link now waits for
/// ever, so this counts on none of them.
fn outlive_supervisor(runner: &Runner) {
    runner.stop();
    let start = Instant::now();
    while runner.is_running() && start.elapsed() < EMULATOR_ORPHAN_TIMEOUT {
        thread::sleep(Duration::from_millis(50));
    }
    rustix::fs::sync();
    let _ = reboot(RebootCommand::PowerOff);
}

/// A client that arrives while the daemon is starting, or starting again, waits for it.
fn connect(target: &Target, runner: &Runner) -> io::Result<OwnedFd> {
    retry(|| target.connect(), || !runner.is_stopping())
}

fn retry<T>(attempt: impl Fn() -> io::Result<T>, worth_it: impl Fn() -> bool) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if worth_it() && start.elapsed() < EMULATOR_BOOT_TIMEOUT => {
                thread::sleep(
                    (start.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(200)),
                );
            }
            result => return result,
        }
    }
}

fn tune_kernel() -> io::Result<()> {
    // Guests map much more memory than they touch.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
    // QEMU keeps translated code by its address, so at a random one each new process is translated
    // afresh, which triples the time that a VMM takes to start.
    fs::write("/proc/sys/kernel/randomize_va_space", "0")?;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) })?)
}

//! QEMU's command line. Files go to it as descriptors wherever it can take one.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use ramet_protocol::environment::{PROGRAM, restrict};
use ramet_protocol::size::{MIB, Size};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::INIT_SUBCOMMAND;
use crate::disk::Disk;
use crate::error::Result;
use crate::job::{INITRAMFS_PROGRAMS, ROOT_TAG, writable_tag};
use crate::tools::{find_qemu, tie_to_this_thread};

/// KVM's guests are unreliable on five-level paging here. With ERMS or FSRM, Linux and glibc copy
/// memory by `rep movsb`, which QEMU emulates a byte at a time.
const CPU: &str = "max,la57=off,erms=off,fsrm=off";
/// Takes the place of [`CPU`], to try a VM on another model.
const CPU_VARIABLE: &str = "RAMET_EMULATOR_CPU";

/// QEMU can lose an interrupt as it enters a guest; a periodic tick makes that a delay, not a hang.
/// The other two turn off checks of one timer against another, which fail on a busy machine.
const TIMER_ARGS: &str = "nohz=off highres=off tsc=reliable no_timer_check";

pub struct Qemu<'a> {
    pub kernel: &'a File,
    pub initramfs: &'a File,
    pub link: &'a UnixStream,
    pub monitor: &'a UnixStream,
    pub memory: Size,
    /// How many of the emulated host's CPUs run guests.
    pub cpus: usize,
    pub tsc_khz: u64,
    pub disks: &'a [Disk],
    pub writable: &'a [OsString],
    /// Whether QEMU is left to power off by itself when this process dies.
    pub may_outlive: bool,
}

impl Qemu<'_> {
    /// The console goes to the command's standard output. Start it before `self`'s files close.
    pub fn command(&self) -> Result<Command> {
        let mut command = Command::new(find_qemu()?);
        restrict(&mut command, &[PROGRAM, &["QEMU_MODULE_DIR"]].concat());
        command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        let mut option = |name: &str, value: &dyn AsRef<OsStr>| {
            command.arg(name).arg(value);
        };
        option("-accel", &"tcg,thread=multi");
        option("-machine", &"q35,memory-backend=ram,sata=off,smbus=off,smm=off,vmport=off");
        option("-cpu", &std::env::var_os(CPU_VARIABLE).filter(|cpu| !cpu.is_empty()).unwrap_or(CPU.into()));
        // Whenever any CPU restores its FPU, QEMU rewrites a word of CPU 0's state without a lock
        // (`cpu_clear_ignne`), and that word also says whether CPU 0 runs a guest. So where there are
        // several, CPU 0 is an extra one, which the kernel keeps every process off.
        let (cpus, isolation) = if self.cpus == 1 { (1, "") } else { (self.cpus + 1, "isolcpus=0") };
        option("-smp", &cpus.to_string());
        let mebibytes = self.memory.0 / MIB;
        option("-m", &format!("{mebibytes}M"));
        option("-object", &format!("memory-backend-ram,id=ram,size={mebibytes}M,reserve=off"));

        option("-kernel", &path_of(self.kernel));
        option("-initrd", &path_of(self.initramfs));
        let clock = format!("{TIMER_ARGS} tsc_early_khz={}", self.tsc_khz);
        let init = format!("rdinit=/{INITRAMFS_PROGRAMS}/ramet -- {INIT_SUBCOMMAND}");
        // An emulated CPU does not speculate.
        option(
            "-append",
            &format!("console=ttyS0 quiet panic=-1 mitigations=off {isolation} {clock} {init}"),
        );
        option("-serial", &"file:/proc/self/fd/1");

        // First, so that init knows the name of its device.
        option("-device", &"virtio-serial-pci,max_ports=2");
        option("-chardev", &format!("socket,id=link,fd={}", self.link.as_raw_fd()));
        option("-device", &"virtserialport,chardev=link,nr=1");
        option("-chardev", &format!("socket,id=monitor,fd={}", self.monitor.as_raw_fd()));
        option("-mon", &"chardev=monitor,mode=control");
        option("-device", &"virtio-rng-pci");
        option("-device", &"virtio-balloon-pci,free-page-reporting=on");
        option("-netdev", &"user,id=net,ipv6=off");
        option("-device", &"virtio-net-pci,netdev=net,romfile=");
        for (index, disk) in self.disks.iter().enumerate() {
            option("-drive", &drive(index, disk));
            option("-device", &format!("virtio-blk-pci,drive=disk{index}"));
        }
        option("-virtfs", &share(ROOT_TAG, "/".as_ref(), "on"));
        for (index, directory) in self.writable.iter().enumerate() {
            option("-virtfs", &share(&writable_tag(index), directory, "off"));
        }

        let files = [self.kernel, self.initramfs].into_iter().chain(self.disks.iter().map(|disk| &disk.file));
        let sockets = [self.link, self.monitor].map(UnixStream::as_raw_fd);
        inherit(&mut command, files.map(File::as_raw_fd).chain(sockets).collect());
        if self.may_outlive {
            command.process_group(0);
        } else {
            tie_to_this_thread(&mut command);
        }
        Ok(command)
    }
}

fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn drive(index: usize, disk: &Disk) -> String {
    let cache = if disk.durable { "writeback" } else { "unsafe" };
    let throttle = disk.throttle.map_or_else(String::new, |limit| {
        let bytes = limit.bytes_per_second;
        let operations = limit.operations_per_second;
        format!(",throttling.bps-total={bytes},throttling.iops-total={operations}")
    });
    // Let QEMU pause on a full real disk only where the supervisor will resume it.
    let on_error = if disk.durable { "enospc" } else { "report" };
    let fixed = format!("if=none,format=raw,file.locking=off,discard=unmap,werror={on_error}");
    format!("id=disk{index},file={},cache={cache},{fixed}{throttle}", path_of(&disk.file))
}

fn share(tag: &str, directory: &OsStr, read_only: &str) -> OsString {
    let options = format!("local,mount_tag={tag},security_model=none,multidevs=remap,readonly={read_only}");
    let mut option = format!("{options},path=").into_bytes();
    for &byte in directory.as_bytes() {
        option.push(byte);
        // QEMU takes a single comma for the end of the value, so it is doubled.
        if byte == b',' {
            option.push(byte);
        }
    }
    OsString::from_vec(option)
}

#[allow(unsafe_code)]
fn inherit(command: &mut Command, descriptors: Vec<RawFd>) {
    let keep_open = move || {
        descriptors.iter().try_for_each(|&descriptor| {
            // SAFETY: the caller keeps each descriptor open until the command has started.
            Ok(fcntl_setfd(unsafe { BorrowedFd::borrow_raw(descriptor) }, FdFlags::empty())?)
        })
    };
    // SAFETY: between fork and exec, `keep_open` only makes system calls.
    unsafe { command.pre_exec(keep_open) };
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_comma_in_a_shared_path_starts_no_option() {
        let option = super::share("t", "/a b,readonly=off".as_ref(), "on");
        assert!(option.to_str().unwrap().ends_with("readonly=on,path=/a b,,readonly=off"));
    }
}

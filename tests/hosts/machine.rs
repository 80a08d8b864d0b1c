//! Boots one of Debian's kernels on an emulated CPU, and runs a script there.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ramet_tests::{Job, host, programs, source, text};
use tempfile::TempDir;

const TIMEOUT: Duration = Duration::from_secs(1800);
const END: &str = "ended with status ";
const MEBIBYTES: &str = "1536";
/// An emulated CPU does not speculate. Guests here keep their mitigations, as they do on hardware.
const KERNEL_ARGS: &str =
    "console=ttyS0,115200 loglevel=5 panic=-1 mitigations=off tsc=reliable cryptomgr.notests";

#[derive(Clone, Copy, Debug)]
pub enum Cpu {
    /// QEMU's `-cpu`. Two CPUs run guests in parallel.
    Amd(&'static str),
    /// A model of Bochs's, and the rate of its TSC in MHz.
    Intel(&'static str, u32),
}

/// A disk with Ramet's programs and a data directory, which one machine after another boots with.
pub struct Disk(TempDir);

impl Disk {
    pub fn new() -> Self {
        let disk = Self(host::scratch());
        // Bochs wants whole cylinders of 16 heads and 63 sectors.
        disk.shell(
            r#"mkdir -p root/programs
               cp -rL --sparse=always "$1"/ramet "$1"/ramet-vmm "$1"/ramet-fetch "$1"/guest root/programs
               truncate -s $((16000 * 16 * 63 * 512)) disk
               mke2fs -q -t ext4 -E lazy_itable_init=0,root_owner=0:0 -d root disk
               rm -rf root"#,
            &[&programs()],
        );
        disk
    }

    /// Returns what `script` prints. The daemon is shut down after it, which suspends the VMs.
    #[track_caller]
    pub fn run(&self, cpu: Cpu, linux: &str, script: &str) -> String {
        let start = Instant::now();
        let linux = part(linux);
        fs::write(self.path("script"), script).unwrap();
        self.shell(
            r#"rm -rf root console output; mkdir -p root/bin
               cp "$(command -v busybox)" root/bin; cp -r "$1"/modules script root; install "$2" root/init
               (cd root && find . | busybox cpio -o -H newc) >initrd 2>/dev/null"#,
            &[&linux, &source("tests/hosts/init.sh")],
        );
        let mut command = match cpu {
            Cpu::Amd(model) => qemu(model, &linux),
            Cpu::Intel(model, megahertz) => self.bochs(model, megahertz, &linux),
        };
        let mut emulator = Job::start(command.current_dir(&self.0));
        let read =
            |name| String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned();
        let has_ended = || read("output").split_once(END).is_some_and(|(_, rest)| rest.contains('.'));
        while !has_ended() && emulator.is_running() && start.elapsed() < TIMEOUT {
            sleep(Duration::from_millis(200));
        }
        let complaint = if emulator.is_running() { String::new() } else { emulator.finish().stderr };
        let output = read("output");
        let passed = output.strip_suffix(&format!("{END}0.\n")).or(output.strip_suffix(&format!("{END}0.")));
        let name = format!("{cpu:?} with {}", linux.file_name().unwrap().display());
        let passed =
            passed.unwrap_or_else(|| panic!("{name} failed:\n{}\n{output}\n{complaint}", read("console")));
        eprintln!("{name} took {:.0?}", start.elapsed());
        passed.trim().to_owned()
    }

    fn bochs(&self, model: &str, megahertz: u32, linux: &Path) -> Command {
        let root = part("bochs");
        let boot = format!(
            "default linux\nlabel linux\nkernel vmlinuz\nappend initrd=initrd {KERNEL_ARGS} tsc_early_khz={megahertz}000\n"
        );
        fs::write(self.path("isolinux.cfg"), boot).unwrap();
        // A new Intel CPU has its fast strings on, in bit 0 of MISC_ENABLE.
        fs::write(self.path("msrs"), "0x1a0 0 00000000 00000001 00000000 00000000 00000000 00000000\n")
            .unwrap();
        self.shell(
            r#"rm -rf cd disk.lock; mkdir cd
               cp isolinux.cfg initrd "$2"/vmlinuz "$1"/usr/lib/ISOLINUX/isolinux.bin cd
               cp "$1"/usr/lib/syslinux/modules/bios/ldlinux.c32 cd
               cp "$1"/usr/share/bochs/BIOS-bochs-latest bios; cp "$1"/usr/share/vgabios/vgabios.bin vgabios
               xorriso -as mkisofs -quiet -o cd.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table cd"#,
            &[&root, linux],
        );
        // Time there is a count of instructions. Bochs deadlocks if it logs from its signal handler.
        let settings = format!(
            "cpu: model={model}, count=1, ips={megahertz}000000, ignore_bad_msrs=1, msrs=msrs, reset_on_triple_fault=0
             memory: guest={MEBIBYTES}, host={MEBIBYTES}
             clock: sync=none, time0=utc
             romimage: file=bios, options=fastboot
             vgaromimage: file=vgabios
             pci: enabled=1, chipset=i440fx
             ata0-master: type=disk, path=disk, mode=flat
             ata1-master: type=cdrom, path=cd.iso, status=inserted
             boot: cdrom
             com1: enabled=1, mode=file, dev=console
             com2: enabled=1, mode=file, dev=output
             display_library: nogui
             speaker: enabled=0
             info: action=ignore
             error: action=ignore
             panic: action=fatal\n"
        );
        fs::write(self.path("bochsrc"), settings).unwrap();
        let mut command = Command::new(root.join("bochs"));
        command.args(["-q", "-f", "bochsrc"]);
        command
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    #[track_caller]
    fn shell(&self, script: &str, arguments: &[&Path]) {
        let script = format!("PATH=$PATH:/usr/sbin:/sbin\n{script}");
        Job::run(Command::new("sh").args(["-ec", &script, "sh"]).args(arguments).current_dir(&self.0)).ok();
    }
}

fn qemu(model: &str, linux: &Path) -> Command {
    let root = part("qemu");
    let libraries = ["lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu"].map(|path| root.join(path));
    let mut command = Command::new(libraries[0].join("ld-linux-x86-64.so.2"));
    command.arg("--library-path").arg(std::env::join_paths(&libraries).unwrap());
    command.arg(root.join("usr/bin/qemu-system-x86_64"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(root.join(firmware));
    }
    command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-machine", "q35"]);
    // As in the emulated host, no guest may run on CPU 0, and the tick is periodic; see docs/guides/emulation.md.
    let args = format!("{KERNEL_ARGS} isolcpus=0 nohz=off highres=off no_timer_check");
    command.args([
        "-accel",
        "tcg,thread=multi",
        "-smp",
        "3",
        "-m",
        MEBIBYTES,
        "-cpu",
        model,
        "-append",
        &args,
    ]);
    command.args(["-kernel", text(&linux.join("vmlinuz")), "-initrd", "initrd"]);
    command.args(["-serial", "file:console", "-serial", "file:output"]);
    command.args(["-drive", "file=disk,format=raw,if=virtio,cache=unsafe"]);
    command
}

fn part(name: &str) -> PathBuf {
    let getting = Job::start(Command::new(source("tests/hosts/debian.sh")).arg(name));
    getting.with_timeout(TIMEOUT).finish().ok().into()
}

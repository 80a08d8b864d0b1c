//! What tests run in a guest, and the checks of it.

use std::fs;
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::{Home, Job, Vm, host};

/// The count is a shell variable, so it lives only as long as that process's memory does.
const COUNTER: &str = r#"
    mkfifo /run/ask /run/answer
    sh -c 'while read -r _; do n=$((n + 1)); echo $$ $n; done' <>/run/ask 1<>/run/answer 2>/dev/null &"#;

/// Two workers rewrite files without end, one in memory and one on the disk. Each sums its bytes on
/// their way into a file, and checks them before it next overwrites that file.
const LOAD: &str = r#"
    work() {
        mkdir "$1" && cd "$1"
        while [ ! -e /run/halt ]; do
            slot=$((round % 8)) round=$((round + 1))
            [ ! -e $slot ] || [ "$(dd if=$slot bs=256k $2 status=none | md5sum)" = "$(cat $slot.sum)" ] ||
                echo "$1/$slot changed in round $round" >>/run/faults
            rm -f $slot
            dd if=/dev/urandom bs=256k count=1 status=none | tee $slot | md5sum >$slot.sum
            [ $slot != 3 ] || sync $slot
            touch started
        done
        touch halted
    }
    : >/run/faults
    work /dev/shm/load >/dev/null 2>>/run/faults &
    work /root/load iflag=direct >/dev/null 2>>/run/faults &
    until [ -e /dev/shm/load/started ] && [ -e /root/load/started ]; do sleep 0.2; done"#;

const CHECK_LOAD: &str = r#"
    rm /dev/shm/load/started /root/load/started
    until [ -s /run/faults ] || [ -e /dev/shm/load/started -a -e /root/load/started ]; do sleep 0.2; done
    touch /run/halt
    until [ -s /run/faults ] || [ -e /dev/shm/load/halted -a -e /root/load/halted ]; do sleep 0.2; done
    sync; echo 3 >/proc/sys/vm/drop_caches
    for file in /dev/shm/load/? /root/load/?; do
        [ "$(md5sum <$file)" = "$(cat $file.sum)" ] || echo "$file changed"
    done
    cat /run/faults"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pid: u32,
    count: u32,
}

impl Count {
    /// What the same process answers when it has been asked `times` more.
    pub fn plus(self, times: u32) -> Self {
        Self { count: self.count + times, ..self }
    }
}

/// A number that a guest keeps twice: in its memory, and flushed to its disk. Zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub memory: u32,
    pub disk: u32,
}

impl Mark {
    pub fn both(number: u32) -> Self {
        Self { memory: number, disk: number }
    }

    /// What a boot leaves of it.
    pub fn booted(self) -> Self {
        Self { memory: 0, ..self }
    }
}

impl Home {
    /// Gives a VM a new [`Mark`], and returns the one that it had, read past the guest's cache.
    #[track_caller]
    pub fn swap_mark(&self, vm: &str, number: u32) -> Mark {
        let script = format!(
            "[ ! -e /run/mark ] || read -r memory </run/mark
             echo ${{memory:-0}}
             [ ! -e /root/mark ] && echo 0 || dd if=/root/mark bs=4k iflag=direct status=none
             echo {number} >/run/mark; echo {number} >/root/mark; sync"
        );
        let answer = self.sh(vm, &script);
        let numbers: Vec<u32> = answer.lines().filter_map(|line| line.parse().ok()).collect();
        let [memory, disk] = numbers[..] else { panic!("the mark of {vm} is damaged: {answer:?}") };
        Mark { memory, disk }
    }
}

impl Vm<'_> {
    /// Starts a process that counts how often it is asked, and asks it once.
    #[track_caller]
    pub fn start_counter(&self) -> Count {
        self.sh(COUNTER);
        self.count()
    }

    #[track_caller]
    pub fn count(&self) -> Count {
        let answer = self.sh("echo >/run/ask; read -r answer </run/answer; echo $answer");
        let (pid, count) = answer.split_once(' ').unwrap();
        Count { pid: pid.parse().unwrap(), count: count.parse().unwrap() }
    }

    /// Adds a word to a file in memory and to one on the disk, and flushes that.
    #[track_caller]
    pub fn note(&self, word: &str) {
        self.sh(&format!("echo {word} >>/run/notes; echo {word} >>/root/notes; sync"));
    }

    /// The words of [`Vm::note`] in memory, and those on the disk, read past the guest's cache.
    #[track_caller]
    pub fn notes(&self) -> [String; 2] {
        let both = self.sh("echo $(cat /run/notes)/$(dd if=/root/notes bs=64k iflag=direct status=none)");
        let (memory, disk) = both.split_once('/').unwrap();
        [memory.to_owned(), disk.to_owned()]
    }

    #[track_caller]
    pub fn start_load(&self) {
        self.sh(LOAD);
    }

    /// Sees that the load goes on, ends it, and checks every file that it wrote.
    #[track_caller]
    pub fn check_load(&self) {
        assert_eq!(self.sh(CHECK_LOAD), "");
    }

    /// Runs the host's `e2fsck` on the bytes of the guest's disk.
    #[track_caller]
    pub fn check_file_system(&self) {
        let script = "fsfreeze --freeze / && dd if=/dev/vda bs=1M iflag=direct && fsfreeze --unfreeze /";
        let disk = self.attempt("exec", &[script]);
        let scratch = host::scratch();
        assert!(disk.status.success(), "{}", disk.stderr);
        let image = scratch.path().join("disk");
        fs::write(&image, disk.stdout).unwrap();
        Job::run(Command::new("e2fsck").env("PATH", "/usr/sbin:/sbin:/usr/bin").arg("-fn").arg(image)).ok();
    }

    /// The guest's time must lie between the host's before and after it is asked.
    #[track_caller]
    pub fn check_clock(&self) {
        let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
        let before = now();
        let guest = self.sh("date +%s").parse::<u64>().unwrap();
        let after = now();
        assert!((before - 1..=after + 1).contains(&guest), "the guest says {guest}, not {before} to {after}");
    }
}

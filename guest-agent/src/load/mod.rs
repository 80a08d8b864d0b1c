//! `ramet-guest load ORDER`: known work for benchmarks and tests.
//!
//! The first order starts a resident process, which keeps its memory from one order to the next.
//!
//! | order | does | prints |
//! |---|---|---|
//! | `fill SIZE` | holds that much new memory, with no two pages alike; `fill 0` frees it | |
//! | `grow SIZE` | holds that much more, which no other order changes | nanoseconds |
//! | `dirty SIZE` | changes that many pages in a row, from where it last stopped | |
//! | `scatter SIZE` | changes that many pages, spread evenly over all it holds | |
//! | `rewrite SIZE`, `rewrite-scattered SIZE` | as `dirty` and `scatter`, but the same pages each time | nanoseconds |
//! | `churn SIZE` | goes on rewriting that much as fast as it can; `churn 0` stops | |
//! | `lost` | ends the churn after one more pass | the nanoseconds by which it fell behind its first pace |
//! | `trickle SIZE` | goes on changing that much each second; `trickle 0` stops | |
//! | `stall` | | the longest gap in the trickle or the churn since the last `stall`, in nanoseconds |
//! | `sum SIZE` | reads that much, from the start | its checksum |
//! | `sample` | reads a word of some pages from all that it holds | their checksum |
//! | `spin STEPS` | computes, and changes words at random | nanoseconds |
//! | `read SIZE`, `write SIZE` | direct I/O on a file, in order | nanoseconds |
//! | `read-random SIZE`, `write-random SIZE` | the same, 4 KiB at a time anywhere in that file | nanoseconds |
//! | `download SIZE SERVER`, `upload SIZE SERVER` | moves that much over TCP | nanoseconds |
//! | `download-file PATH SERVER`, `upload-file PATH SERVER` | moves a file over TCP; a download ends with a flush | nanoseconds |
//! | `sink SIZE ADDRESS`, `source SIZE ADDRESS` | listens, and in the background takes that much from one client and says `ok`, or sends it | |
//! | `connect COUNT SERVER` | has that many connections at once echo four bytes | nanoseconds |
//! | `verify` | keeps checking memory, disk, clocks and registers; fails if any has changed | how often it was ordered |
//! | `registers` | | the bits of XCR0 whose registers `verify` holds |
//!
//! An order for the disk makes one request at a time, or N if it ends in `depth N`.

mod aio;
mod churn;
mod disk;
mod memory;
mod network;
mod verify;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use ramet_protocol::size::Size;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::cannot;
use aio::Direction;
use churn::Churn;
use disk::{Disk, Pattern};
use memory::Memory;
use verify::Verifier;

/// An abstract socket, so that nothing is written to the disk.
const SOCKET: &str = "ramet-load";
/// The order that makes this process the resident one, with its listener on standard input.
const RESIDE: &str = "reside";
const MAX_ORDER_BYTES: u64 = 256;
const TRICKLE_STEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
const NO_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// Has the resident process carry out an order, and prints its answer.
pub fn run(order: &str) -> io::Result<()> {
    if order == RESIDE {
        return reside(&io::stdin().as_fd().try_clone_to_owned()?.into());
    }
    let address = SocketAddr::from_abstract_name(SOCKET)?;
    if let Ok(listener) = UnixListener::bind_addr(&address) {
        let mut resident = Command::new("/proc/self/exe");
        resident.args(["load", RESIDE]).process_group(0);
        resident.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::null());
        resident.spawn().map_err(cannot("start the resident process"))?;
    }
    let mut stream = UnixStream::connect_addr(&address)?;
    stream.write_all(format!("{order}\n").as_bytes())?;
    match io::read_to_string(stream)?.split_once(' ') {
        Some(("ok", answer)) => io::stdout().write_all(answer.as_bytes()),
        Some((_, problem)) => Err(io::Error::other(format!("cannot {order}: {problem}"))),
        None => Err(io::Error::other(format!("cannot {order}: the resident process ended"))),
    }
}

fn reside(listener: &UnixListener) -> io::Result<()> {
    let mut load = Load::default();
    loop {
        let timeout = match (&load.churn, &load.trickle) {
            (Some(_), _) => Some(&NO_WAIT),
            (None, Some(_)) => Some(&TRICKLE_STEP),
            (None, None) => None,
        };
        let is_called = poll(&mut [PollFd::new(listener, PollFlags::IN)], timeout) == Ok(1);
        load.keep_trickling();
        load.keep_churning();
        if is_called {
            // A caller that has gone is no reason to drop the memory.
            let _ = listener.accept().and_then(|(stream, _)| load.answer(&stream));
        }
    }
}

#[derive(Default)]
struct Load {
    memory: Memory,
    grown: Vec<Memory>,
    disk: Disk,
    churn: Option<Churn>,
    trickle: Option<Trickle>,
    longest_gap: Duration,
    verifier: Option<Verifier>,
}

struct Trickle {
    bytes_per_second: u64,
    last_step: Instant,
}

impl Load {
    fn answer(&mut self, mut stream: &UnixStream) -> io::Result<()> {
        let mut order = String::new();
        BufReader::new(stream.take(MAX_ORDER_BYTES)).read_line(&mut order)?;
        let reply = match self.obey(order.trim()) {
            Ok(Some(number)) => format!("ok {number}\n"),
            Ok(None) => "ok ".to_owned(),
            Err(error) => format!("failed {error}"),
        };
        stream.write_all(reply.as_bytes())
    }

    fn obey(&mut self, order: &str) -> io::Result<Option<u64>> {
        let (order, depth) = order.split_once(" depth ").unwrap_or((order, "1"));
        let depth = || depth.parse().map_err(io::Error::other);
        let (verb, argument) = order.split_once(' ').unwrap_or((order, ""));
        // A size may have a space in it too.
        let (argument, server) =
            argument.rsplit_once(' ').filter(|(_, last)| last.contains(':')).unwrap_or((argument, ""));
        let server = || server.parse().map_err(io::Error::other);
        let amount = || argument.parse().map(|Size(amount)| amount).map_err(io::Error::other);
        let start = Instant::now();
        let timed = |()| Some(start.elapsed().as_nanos() as u64);
        let mut on_disk =
            |direction, pattern| self.disk.transfer(direction, pattern, amount()?, depth()?).map(timed);
        match verb {
            "fill" => {
                self.grown.clear();
                self.memory.fill(amount()?).map(|()| None)
            }
            "grow" => {
                let mut more = Memory::default();
                more.fill(amount()?)?;
                self.grown.push(more);
                Ok(timed(()))
            }
            "dirty" => self.memory.dirty(amount()?).map(|()| None),
            "scatter" => self.memory.scatter(amount()?).map(|()| None),
            "rewrite" => self.memory.rewind().dirty(amount()?).map(timed),
            "rewrite-scattered" => self.memory.rewind().scatter(amount()?).map(timed),
            "churn" => {
                self.churn = match amount()? {
                    0 => None,
                    bytes => Some(Churn::start(&mut self.memory, bytes)?),
                };
                self.longest_gap = Duration::ZERO;
                Ok(None)
            }
            "lost" => {
                let mut churn = self.churn.take().ok_or_else(|| io::Error::other("there is no churn"))?;
                self.longest_gap = self.longest_gap.max(churn.pass(&mut self.memory)?);
                Ok(Some(churn.lost().as_nanos() as u64))
            }
            "trickle" => {
                let bytes_per_second = amount()?;
                self.trickle =
                    (bytes_per_second > 0).then_some(Trickle { bytes_per_second, last_step: start });
                Ok(None)
            }
            "stall" => Ok(Some(std::mem::take(&mut self.longest_gap).as_nanos() as u64)),
            "sum" => self.memory.sum(amount()?).map(Some),
            "sample" => {
                Ok(Some(memory::checksum([&self.memory].into_iter().chain(&self.grown).map(Memory::sample))))
            }
            "spin" => self.memory.spin(amount()?).map(timed),
            "read" => on_disk(Direction::Read, Pattern::Sequential),
            "write" => on_disk(Direction::Write, Pattern::Sequential),
            "read-random" => on_disk(Direction::Read, Pattern::Random),
            "write-random" => on_disk(Direction::Write, Pattern::Random),
            "download" => network::download(server()?, amount()?).map(timed),
            "upload" => network::upload(server()?, amount()?).map(timed),
            "download-file" => network::download_file(server()?, argument).map(timed),
            "upload-file" => network::upload_file(server()?, argument).map(timed),
            "sink" => network::sink(server()?, amount()?).map(|()| None),
            "source" => network::source(server()?, amount()?).map(|()| None),
            "connect" => network::connect(server()?, amount()?).map(timed),
            "verify" => match &self.verifier {
                Some(verifier) => verifier.verify().map(Some),
                None => self.verifier.insert(Verifier::start()?).verify().map(Some),
            },
            "registers" => Ok(Some(verify::held_components())),
            _ => Err(io::Error::other("there is no such order")),
        }
    }

    fn keep_churning(&mut self) {
        let Some(churn) = &mut self.churn else { return };
        match churn.slice(&mut self.memory) {
            Ok(gap) => self.longest_gap = self.longest_gap.max(gap),
            Err(_) => self.churn = None,
        }
    }

    fn keep_trickling(&mut self) {
        let Some(trickle) = &mut self.trickle else { return };
        let gap = std::mem::replace(&mut trickle.last_step, Instant::now()).elapsed();
        self.longest_gap = self.longest_gap.max(gap);
        if self.memory.dirty((trickle.bytes_per_second as f64 * gap.as_secs_f64()) as u64).is_err() {
            self.trickle = None;
        }
    }
}

/// Steps a linear congruential generator, and returns a number below `bound`.
fn random_below(state: &mut u64, bound: u64) -> u64 {
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    ((u128::from(*state) * u128::from(bound)) >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::Load;

    #[test]
    fn the_checksum_changes_with_each_write_and_only_then() {
        let mut load = Load::default();
        let mut sum_after = |order| load.obey(order).and_then(|_| load.obey("sum 1M")).unwrap().unwrap();
        let sums = ["fill 1M", "dirty 4K", "scatter 8K", "spin 10"].map(&mut sum_after);
        assert_eq!(std::collections::BTreeSet::from(sums).len(), 4);
        assert_eq!(sum_after("stall"), sums[3]);
    }

    #[test]
    fn the_sample_covers_rewritten_and_grown_memory() {
        let mut load = Load::default();
        let mut sample_after = |order| load.obey(order).and_then(|_| load.obey("sample")).unwrap().unwrap();
        let samples = ["fill 4M", "rewrite 1M", "rewrite-scattered 1M", "grow 1M"].map(&mut sample_after);
        assert_eq!(std::collections::BTreeSet::from(samples).len(), 4);
        assert_eq!(sample_after("fill 4M"), samples[0]);
    }

    #[test]
    fn a_churn_that_is_held_up_reports_the_stall() {
        let mut load = Load::default();
        load.obey("fill 1M").and_then(|_| load.obey("churn 1M")).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(20));
        load.obey("lost").unwrap();
        assert!(load.obey("stall").unwrap().unwrap() >= 20_000_000);
        assert!(load.obey("lost").is_err());
    }

    #[test]
    fn a_size_keeps_its_unit_after_a_space() {
        let mut load = Load::default();
        load.obey("fill 1 MiB").unwrap();
        assert_eq!(load.obey("sum 1 MiB").unwrap(), load.obey("sum 1048576").unwrap());
    }

    #[test]
    fn an_order_that_cannot_be_met_is_refused() {
        for order in [
            "",
            "read 1M depth 0",
            "read 1M depth x",
            "dance 1M",
            "fill",
            "fill 99999T",
            "dirty 4K",
            "scatter 4K",
            "sum 4K",
            "spin 1",
        ] {
            assert!(Load::default().obey(order).is_err(), "{order}");
        }
    }
}

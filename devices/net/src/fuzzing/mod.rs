//! The fuzz target `frames`: a guest that talks through the NAT, and spoils some of its frames.
//!
//! The policy lets it reach one port on loopback, and its resolver is another. Both are its own.

mod guest;
mod servers;

use std::sync::LazyLock;
use std::time::Duration;

use ramet_fuzz_kit::{Input, Target, noise};

use crate::fake::LACKS_PEEK_OFFSET;
use crate::{Link, Offloads};
use guest::Guest;
use servers::Servers;

pub const TARGET: Target = Target { name: "frames", run, seeds: || noise(32, 400) };

const MAX_STEPS: usize = 64;
const FRAMES_PER_STEP: usize = 32;
/// The most data that either side sends at once.
const MAX_DATA_BYTES: usize = 60_000;

/// What a stream holds at `offset`, in either direction.
fn stream_bytes(offset: i64, length: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| (0..251).cycle().take(251 + (64 << 10)).collect());
    &BYTES[offset.rem_euclid(251) as usize..][..length]
}

fn data_length(input: &mut Input) -> usize {
    input.pick(&[0, 0, 1, 9, 100, 600, 2000, MAX_DATA_BYTES])
}

fn run(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    LACKS_PEEK_OFFSET.set(input.flag());
    let mut servers = Servers::new();
    let mut guest = Guest::new(&servers);
    for _ in 0..MAX_STEPS {
        match input.below(32) {
            _ if input.is_empty() => break,
            0..3 => guest.connect(input),
            3..14 => guest.send_segments(input),
            14..17 => guest.send_datagram(input),
            17 => guest.send_other(input),
            18..24 => servers.serve_stream(input, !guest.has_spoiled),
            24 => servers.echo(input),
            25..28 => servers.resolve(input),
            28 | 29 => guest.now += Duration::from_secs(input.pick(&[1, 2, 10, 30, 60])),
            30 => {
                let checksum = input.flag();
                guest.offloads = Offloads { checksum, segmentation: checksum && input.flag() };
            }
            _ => match input.below(3) {
                0 => guest.nat.reset(),
                1 => guest.nat.configure(servers.config(input.flag())),
                _ => guest.restore(&servers),
            },
        }
        if !input.rarely() {
            let room = input.pick(&[guest::LARGEST_ROOM, guest::LARGEST_ROOM, 1526, 150]);
            (0..FRAMES_PER_STEP).all(|_| guest.receive(room));
        }
    }
    let has_connected = guest.has_connected();
    guest.nat.reset();
    assert!((0..10_000).any(|_| !guest.receive(guest::LARGEST_ROOM)), "the NAT never falls silent");
    let held = guest.nat.counters().into_iter().filter(|(name, _)| ["flows", "backlogBytes"].contains(name));
    assert_eq!(held.map(|(_, count)| count).collect::<Vec<_>>(), [0, 0]);
    has_connected
}

#[test]
fn known_inputs_pass_and_most_seeds_connect() {
    ramet_tests::world::isolated(|_| assert!(TARGET.replay() > 0.5));
}

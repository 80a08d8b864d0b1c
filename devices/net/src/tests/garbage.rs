use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::{Config as Cases, RngSeed, TestRunner};
use ramet_protocol::net::HOST_ADDRESS;
use ramet_tests::world::{PUBLIC, answer, isolated};

use super::*;
use crate::dns::message::Question;
use crate::{Malformed, is_traffic};

fn for_seeded_cases<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let cases = Cases { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Cases::default() };
    let case = |value| {
        test(value);
        Ok(())
    };
    TestRunner::new(cases).run(&strategy, case).unwrap();
}

/// Valid messages with a few bytes changed, and perhaps cut short.
fn spoiled(messages: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let changes = prop::collection::vec((0..200usize, prop_oneof![0..16u8, any::<u8>()]), 0..4);
    (prop::sample::select(messages), changes, 0..400usize).prop_map(|(mut message, changes, length)| {
        let whole = message.len();
        changes.into_iter().for_each(|(at, byte)| message[at % whole] = byte);
        message.truncate(length);
        message
    })
}

#[test]
fn frames_that_are_cut_forged_or_spoiled_are_malformed() {
    let mut guest = Guest::new(config(Base::None, &[], &[]));
    let good = frame(HOST_ADDRESS, UDP, &udp(9, b"data"));
    let forged =
        [&good[..LINK_BYTES], &wire::ip_header(HOST_ADDRESS, HOST_ADDRESS, UDP, 0, 12), &good[46..]].concat();
    let spoiled = [&good[..34], &[1], &good[35..]].concat();
    for frame in (0..good.len()).map(|length| &good[..length]).chain([&forged[..], &spoiled]) {
        assert_eq!(guest.nat.send(&[IoSlice::new(frame)]), Err(Malformed), "{frame:?}");
    }
}

#[test]
fn no_frame_stops_the_nat() {
    isolated(|_| {
        let syn = Tcp { flags: SYN, max_segment: Some(1), window_scale: Some(7), ..Tcp::default() };
        let frames = vec![
            frame(GATEWAY_ADDRESS, TCP, &syn.to_bytes(1, 53)),
            frame(HOST_ADDRESS, TCP, &syn.to_bytes(1, 80)),
            frame(GATEWAY_ADDRESS, UDP, &udp(53, &query(HOST_NAME, 1))),
            frame(HOST_ADDRESS, UDP, &udp(9, b"data")),
            frame(GATEWAY_ADDRESS, wire::ICMP, &[8, 0, 0, 0, 0, 1, 0, 1]),
        ];
        for_seeded_cases(64, prop::collection::vec((spoiled(frames), any::<bool>()), 100), |frames| {
            let mut guest = Guest::on_loopback();
            for (mut frame, mend_checksum) in frames {
                if let Some(header) = frame.get_mut(LINK_BYTES..LINK_BYTES + 20).filter(|_| mend_checksum) {
                    header[10..12].fill(0);
                    let checksum = !wire::sum(&[header]);
                    header[10..12].copy_from_slice(&checksum.to_be_bytes());
                }
                let _ = (is_traffic(&[&frame[..]]), guest.nat.send(&[IoSlice::new(&frame)]));
                guest.nat.receive(&mut [IoSliceMut::new(&mut vec![0; frame.len() * 3])]);
            }
            guest.nat.reset();
            while guest.nat.receive(&mut [IoSliceMut::new(&mut [0; 1526])]).is_some() {}
            assert_eq!(guest.resolve(HOST_NAME), Some(HOST_ADDRESS));
        });
    });
}

#[test]
fn no_segment_keeps_a_connection_from_being_freed() {
    isolated(|world| {
        let listener = world.listen(80);
        let near = || prop_oneof![4 => Just(0), 4 => -9..9i32, 1 => any::<i32>()];
        let flags = prop_oneof![20 => Just(0), 2 => Just(wire::FIN), 1 => any::<u8>()];
        let step = (near(), near(), flags, prop_oneof![0..3u16, any::<u16>()], 0..9usize, 0..20u64);
        for_seeded_cases(128, (prop::collection::vec(step, 40), any::<bool>()), |(steps, to_dns)| {
            let mut guest = Guest::new(config(Base::Internet, &[], &[]));
            let mut stream =
                if to_dns { guest.connect(GATEWAY_ADDRESS, 53) } else { guest.connect(PUBLIC[0], 80) }
                    .unwrap();
            if !to_dns {
                listener.accept().unwrap().0.write_all(&[1; 20]).unwrap();
            }
            for (ahead, acknowledging, flags, window, length, seconds) in steps {
                stream.acknowledged = stream.acknowledged.wrapping_add_signed(acknowledging % 9);
                stream = Stream { sequence: stream.sequence.wrapping_add_signed(ahead), window, ..stream };
                guest.write(&mut stream, flags & !SYN, &[0, 0, 1, 0, 0, 9, 0, 0][..length]);
                guest.skew += Duration::from_secs(seconds);
                assert!((0..100).any(|_| guest.try_next().is_none()));
            }
            guest.write(&mut stream, RST, &[]);
            assert_eq!(["flows", "backlogBytes"].map(|name| guest.counter(name)), [0, 0]);
        });
    });
}

#[test]
fn no_dns_message_is_read_beyond_its_end_or_for_ever() {
    let asked = query("alias.test", 1);
    let question = Question::parse(&asked).unwrap();
    for_seeded_cases(4000, spoiled(vec![answer(&asked, 512), asked.clone()]), |message| {
        let (names, addresses) = question.addresses_in(&message);
        assert!(names[0] == "alias.test" && addresses.len() <= 2 * names.len());
        assert!(!question.is_answered_by(&message) || message[..2] == asked[..2]);
        assert!(Question::parse(&message).is_none_or(|question| question.name.is_ascii()));
    });
}

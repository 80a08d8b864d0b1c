//! The fuzz target `agent`: any stream of frames, as the host and as the agent read it.

use std::fmt::Debug;
use std::io::{self, Read, Write};

use ramet_fuzz_kit::{Target, join, split};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::client::Client;
use super::frame::{self, Frame};
use super::{Answer, Exec, Input, Reply, Request};

pub const TARGET: Target = Target { name: "agent", run, seeds };

/// An agent that says the same whatever it is told.
struct Recording<'a>(&'a [u8]);

impl Read for Recording<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Recording<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A part that starts with `{` gets the header of a message. Any other goes as it is.
fn run(input: &[u8]) -> bool {
    let framed = |part: &[u8]| match part {
        [b'{', ..] => [&[0][..], &(part.len() as u32).to_le_bytes(), part].concat(),
        _ => part.to_vec(),
    };
    let stream: Vec<_> = split(input).into_iter().flat_map(framed).collect();
    if let Ok(output) = Client::new(Recording(&stream)).exec(Exec::default()) {
        assert!(output.stdout.len() + output.stderr.len() < stream.len());
    }
    let mut rest = &stream[..];
    let mut is_understood = true;
    while !rest.is_empty() {
        let Ok(frame) = Frame::read(&mut rest) else { return false };
        let reply = read::<Reply>(&frame);
        if let Some(Reply::Call { call, .. }) = &reply {
            is_understood &= call.check().is_ok();
        }
        let others = [read::<Request>(&frame).is_some(), read::<Input>(&frame).is_some()];
        is_understood &= reply.is_some()
            | others.contains(&true)
            | read::<Answer>(&frame).is_some()
            | (frame.kind != frame::Kind::Message);
    }
    is_understood
}

/// What is read must mean the same once it is passed on or stored.
fn read<T: Serialize + DeserializeOwned + PartialEq + Debug>(frame: &Frame) -> Option<T> {
    let message: T = frame.message().ok()?;
    let again = Frame::read(&mut &frame::message(&message).unwrap()[..]).unwrap();
    assert_eq!(again.message::<T>().unwrap(), message);
    Some(message)
}

fn seeds() -> Vec<Vec<u8>> {
    let status = r#""size":1,"isFile":true,"isDirectory":false,"isSymlink":false,"permissions":"644",
        "owner":"root","group":"0","modified":"2020-01-01T00:00:00Z""#;
    let exec = r#""command":["ls","-l"],"id":"a","user":"a:b","env":{"A":"b"},"timeoutMs":5,"stdin":true,
        "tty":{"rows":24,"cols":80}"#;
    let call = |call: &str| format!(r#""call","id":1,"call":{{"type":{call}}}"#);
    let messages = [
        r#""hello","version":5"#,
        r#""commands","commands":[{"id":"a","command":"ls","pid":2,"exitCode":-1,"startedAtMs":3}]"#,
        r#""directory","entries":[{"name":"\u00e9","kind":"file"}]"#,
        &format!(r#""entries","entries":[{{"path":"/a","link":"b","status":{{{status}}}}}]"#),
        &format!(r#""status",{status}"#),
        r#""changed","eventType":"rename","filename":"/a""#,
        r#""knock","id":1,"from":"[::1%2]:80""#,
        r#""wishes","keepAwake":true,"wakeAt":1700000000"#,
        r#""waits","ids":[1,18446744073709551615]"#,
        r#""failed","code":"NO_SPACE","message":"full""#,
        &call(r#""progress","percent":50,"message":"half""#),
        &call(r#""wait","name":"go","until":9"#),
        &call(r#""spend","amount":"18000000000.25e-1","note":"a""#),
        &call(r#""spend","amount":1.5e-05"#),
        &call(r#""endWait","wait":1,"took":true"#),
        &format!(r#""exec",{exec}"#),
        &format!(r#""hello","vmId":"a","hostName":"a","unixNanos":1,"entropy":{:?}"#, [7; 32]),
        r#""writeFile","path":"/a","mode":420,"owner":"a""#,
        r#""dial","host":"a.test","port":80"#,
        r#""calls","notices":{"budget":"spent"}"#,
        r#""answer","id":1,"answer":{"type":"signal","data":"a"}"#,
        r#""resize","rows":1,"cols":2"#,
    ];
    let message = |rest: &str| format!(r#"{{"type":{rest}}}"#).into_bytes();
    let command = [
        message(r#""started","id":"a","tty":false,"droppedBytes":0,"keptBytes":1,"pid":2"#),
        frame::data(b"output"),
        b"\x02\x01\0\0\0!".to_vec(),
        message(r#""exited","exitCode":3,"timedOut":false"#),
    ];
    messages.into_iter().map(message).chain([join(&command)]).collect()
}

#[test]
fn known_inputs_pass_and_each_seed_is_understood() {
    assert_eq!(TARGET.replay(), 1.0);
}

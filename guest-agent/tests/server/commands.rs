use std::io::Write;
use std::net::Shutdown;
use std::path::Path;
use std::{fs, thread};

use ramet_protocol::agent::{Exec, FailureCode, Input, Reply, Request, VERSION, WindowSize, frame};
use ramet_protocol::limits::{MAX_COMMAND_ID_BYTES, MAX_ENDED_COMMANDS, MAX_KEPT_OUTPUT_BYTES};

use crate::{Agent, eventually, refusal};

#[test]
fn one_connection_serves_a_hello_and_then_commands() {
    let agent = Agent::start();
    let mut client = agent.connect();
    assert_eq!(client.hello("vm1", "name").unwrap(), VERSION);
    let mut exec = agent.shell("echo $RAMET_VM_ID $A; ls >&2; exit 3");
    exec.env.insert("A".into(), "$b".into());
    let output = client.exec(exec).unwrap();
    assert_eq!(
        (output.exit.exit_code, &*output.stdout, &*output.stderr),
        (3, &b"vm1 $b\n"[..], &b"socket\n"[..])
    );
    assert_eq!(client.exec(Exec::argv(["printf", "%s", "a 'b'"])).unwrap().stdout, b"a 'b'");
}

#[test]
fn a_program_that_cannot_run_ends_as_in_a_shell() {
    let agent = Agent::start();
    let status = |program| agent.connect().exec(Exec::argv([program])).unwrap().exit.exit_code;
    assert_eq!((status("no-such-program"), status("/")), (127, 126));
}

#[test]
fn an_impossible_command_is_refused() {
    let agent = Agent::start();
    for exec in [
        Exec::argv([""; 0]),
        Exec::shell("a\0b"),
        Exec { id: Some("x".repeat(MAX_COMMAND_ID_BYTES + 1)), ..Exec::default() },
        Exec { id: Some("entrypoint".into()), ..Exec::default() },
        Exec { workdir: Some("/no/such".into()), ..Exec::default() },
        Exec { user: Some("no-such-user".into()), ..Exec::default() },
        Exec { env: [("A=B".into(), String::new())].into(), ..Exec::default() },
    ] {
        assert_eq!(refusal(agent.connect().exec(exec)), FailureCode::BadRequest);
    }
    assert_eq!(refusal(agent.connect().request(&Request::Attach { id: "x".into() })), FailureCode::NotFound);
}

#[test]
fn a_background_process_does_not_hold_the_command_and_may_go_on_writing() {
    let agent = Agent::start();
    let output = agent.run("mkfifo go; (read x <go; head -c 1000000 /dev/zero && touch alive) & echo hi");
    assert_eq!(output.stdout, b"hi\n");
    fs::write(agent.path("go"), "\n").unwrap();
    eventually(|| Path::new(&agent.path("alive")).exists());
}

#[test]
fn a_detached_commands_result_outlasts_those_that_were_waited_for() {
    let agent = Agent::start();
    let exec = Exec { id: Some("kept".into()), detached: true, ..Exec::argv(["true"]) };
    agent.connect().exec(exec).unwrap();
    (0..=MAX_ENDED_COMMANDS).for_each(|_| drop(agent.connect().exec(Exec::argv(["true"])).unwrap()));
    assert!(matches!(agent.connect().request(&Request::Output { id: "kept".into() }), Ok(Reply::Started(_))));
}

#[test]
fn a_closed_pipe_ends_its_writer_quietly() {
    assert_eq!(Agent::start().run("yes | head -n 1").stderr, b"");
}

#[test]
fn binary_input_comes_back_the_same() {
    let agent = Agent::start();
    let sent: Vec<u8> =
        (0..5_000_000u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let (mut client, _) = agent.begin(Exec { stdin: true, ..Exec::argv(["cat"]) });
    let input = [frame::data(&sent), frame::message(&Input::End).unwrap()].concat();
    let mut writer = client.stream().try_clone().unwrap();
    thread::spawn(move || writer.write_all(&input));
    assert!(client.finish().unwrap().stdout == sent);
}

#[test]
fn input_arrives_even_if_its_sender_reads_no_more_output() {
    for tty in [None, Some(WindowSize { rows: 24, cols: 80 })] {
        let agent = Agent::start();
        let script = "head -n 20000 | tee copy; touch done";
        let (client, _) = agent.begin(Exec { stdin: true, tty, ..agent.shell(script) });
        client.stream().shutdown(Shutdown::Read).unwrap();
        let lines: Vec<_> = (0..20_000).map(|number| format!("line {number}\n")).collect();
        for batch in lines.chunks(100) {
            client.stream().write_all(&frame::data(batch.concat().as_bytes())).unwrap();
        }
        drop(client);
        eventually(|| Path::new(&agent.path("done")).exists());
        assert!(fs::read_to_string(agent.path("copy")).unwrap() == lines.concat());
    }
}

#[test]
fn a_sender_that_reads_no_more_is_not_counted_and_its_unread_input_is_given_up() {
    let agent = Agent::start();
    let (client, _) = agent.begin(Exec { stdin: true, ..Exec::shell("while echo; do sleep 0.1; done") });
    client.stream().shutdown(Shutdown::Read).unwrap();
    let writer = thread::spawn(move || client.stream().write_all(&frame::data(&vec![0; 8 << 20])));
    eventually(|| {
        let list = agent.connect().request(&Request::ListCommands).unwrap();
        matches!(list, Reply::Commands { commands } if commands[0].attached_count == 0)
    });
    eventually(|| writer.is_finished());
    assert!(writer.join().unwrap().is_err());
}

#[test]
fn a_slow_reader_holds_back_only_its_own_command() {
    let agent = Agent::start();
    let (mut slow, _) = agent.begin(agent.shell("head -c 8000000 /dev/zero; touch done"));
    assert_eq!(agent.run("sleep 0.3; ls").stdout, b"socket\n");
    assert_eq!(slow.finish().unwrap().stdout.len(), 8_000_000);
}

#[test]
fn a_timeout_kills_the_children_too() {
    let agent = Agent::start();
    let exec = Exec { timeout_ms: Some(2000), ..agent.shell("sleep 300 & printf $!; wait") };
    let output = agent.connect().exec(exec).unwrap();
    assert_eq!((output.exit.exit_code, output.exit.timed_out), (124, true));
    let command_line =
        format!("/proc/{}/cmdline", str::from_utf8(&output.stdout).unwrap().parse::<u32>().unwrap());
    eventually(|| fs::read(&command_line).unwrap_or_default().is_empty());
}

#[test]
fn a_signal_passes_input_that_the_command_does_not_read() {
    let agent = Agent::start();
    let (mut client, id) = agent.begin(Exec { stdin: true, ..Exec::argv(["sleep", "300"]) });
    let mut writer = client.stream().try_clone().unwrap();
    thread::spawn(move || writer.write_all(&frame::data(&vec![0; 4 << 20])));
    assert_eq!(agent.connect().request(&Request::Signal { id, signal: libc::SIGTERM }).unwrap(), Reply::Done);
    assert_eq!(client.finish().unwrap().exit.exit_code, 143);
}

#[test]
fn a_command_outlives_its_connection_and_its_newest_output_is_kept() {
    let agent = Agent::start();
    let script = "head -c 3000000 /dev/zero; touch written; read line; echo $line";
    let (_, id) = agent.begin(Exec { stdin: true, ..agent.shell(script) });
    eventually(|| Path::new(&agent.path("written")).exists());
    let mut client = agent.connect();
    let dropped = client.start(&Request::Attach { id }).unwrap().dropped_bytes as usize;
    client.stream().write_all(&frame::data(b"end\n")).unwrap();
    let output = client.finish().unwrap().stdout;
    assert!(output.ends_with(b"\0end\n") && dropped > MAX_KEPT_OUTPUT_BYTES);
    assert_eq!(dropped + output.len(), 3_000_004);
}

#[test]
fn only_the_latest_ended_commands_are_remembered() {
    let agent = Agent::start();
    let mut client = agent.connect();
    for number in 0..=MAX_ENDED_COMMANDS {
        client.exec(Exec::argv(["sh", "-c", &format!("exit {number}")])).unwrap();
    }
    let Ok(Reply::Commands { commands }) = client.request(&Request::ListCommands) else { panic!() };
    assert_eq!((commands.len(), commands[0].exit_code), (MAX_ENDED_COMMANDS, Some(1)));
}

#[test]
fn a_terminal_has_the_size_it_is_given_and_ends_its_input() {
    let agent = Agent::start();
    let tty = Some(WindowSize { rows: 1, cols: 2 });
    let (mut client, _) = agent.begin(Exec { tty, ..Exec::shell("cat >/dev/null; stty size </dev/tty") });
    client.send(&Input::Resize(WindowSize { rows: 30, cols: 100 })).unwrap();
    client.send(&Input::End).unwrap();
    assert_eq!(client.finish().unwrap().stdout, b"30 100\r\n");
}

#[test]
fn an_unknown_request_is_refused_and_garbage_closes_only_its_connection() {
    let agent = Agent::start();
    let mut client = agent.connect();
    client.send(&std::collections::BTreeMap::from([("type", "novel")])).unwrap();
    let reply = client.receive().unwrap().message().unwrap();
    assert!(matches!(reply, Reply::Failed(failure) if failure.code == FailureCode::Unsupported));
    client.stream().write_all(&[255; 9]).unwrap();
    assert!(client.receive().is_err());
    assert_eq!(agent.run("true").exit.exit_code, 0);
}

#[test]
fn a_command_that_is_sent_again_with_its_id_runs_once() {
    let agent = Agent::start();
    let exec = Exec { id: Some("once".into()), ..agent.shell("echo run >>runs; cat runs") };
    assert_eq!(agent.begin(exec.clone()).1, "once");
    for _ in 0..2 {
        assert_eq!(agent.connect().exec(exec.clone()).unwrap().stdout, b"run\n");
    }
}

#[test]
fn the_given_path_survives_the_profile_and_leads_to_ramet_guest() {
    let agent = Agent::start();
    let exec = Exec { env: [("PATH".into(), "/image:/bin".into())].into(), ..agent.shell("echo :$PATH:") };
    let path = String::from_utf8(agent.connect().exec(exec).unwrap().stdout).unwrap();
    assert!(path.contains(":/image:/bin:/run/ramet/bin:"), "{path}");
}

#[test]
fn a_value_of_the_environment_is_in_no_list_argument_or_error() {
    let agent = Agent::start();
    let with = |name: &str| Exec {
        env: [(name.into(), "hunter2".into())].into(),
        ..agent.shell("cat /proc/$$/cmdline; echo ${#KEY}")
    };
    let output = String::from_utf8(agent.connect().exec(with("KEY")).unwrap().stdout).unwrap();
    let list = agent.connect().request(&Request::ListCommands).unwrap();
    let error = agent.connect().exec(with("KEY=hunter2")).unwrap_err();
    assert!(output.ends_with("7\n") && !format!("{output} {list:?} {error}").contains("hunter2"));
}

#[test]
fn a_feeder_gets_answers_in_place_of_output_and_a_follower_only_what_is_new() {
    let agent = Agent::start();
    let exec = Exec { stdin: true, note: Some("mine".into()), ..agent.shell("echo old; cat") };
    let (mut first, id) = agent.begin(exec);
    assert_eq!(first.receive().unwrap().payload, b"old\n");
    let note = agent.connect().request(&Request::Note { id: id.clone() }).unwrap();
    assert_eq!(note, Reply::Note { note: Some("mine".into()) });

    let mut follower = agent.connect();
    let mut feeder = agent.connect();
    assert!(follower.start(&Request::Follow { id: id.clone() }).unwrap().pid.is_some());
    feeder.start(&Request::Feed { id }).unwrap();
    feeder.stream().write_all(&frame::data(b"new")).unwrap();
    assert_eq!(follower.receive().unwrap().payload, b"new");
    feeder.send(&Input::End).unwrap();
    let replies: [Reply; 3] = std::array::from_fn(|_| feeder.receive().unwrap().message().unwrap());
    assert!(matches!(replies, [Reply::Done, Reply::Done, Reply::Exited(_)]), "{replies:?}");
}

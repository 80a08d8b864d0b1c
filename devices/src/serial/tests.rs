use std::io::Read;

use event_manager::{EventManager, SubscriberOps};

use super::*;
use crate::virtio::fake::irq_to;

const DATA: u8 = 0;
const INTERRUPT_ENABLE: u8 = 1;
const MODEM_CONTROL: u8 = 4;
const LINE_STATUS: u8 = 5;

struct Rig {
    serial: Serial,
    terminal: UnixStream,
    interrupt: EventFd,
    event_loop: EventManager<Serial>,
}

impl Rig {
    fn new(state: Option<&SerialState>) -> Result<Self, Error> {
        let (console, terminal) = UnixStream::pair().unwrap();
        terminal.set_nonblocking(true).unwrap();
        let interrupt = new_event()?;
        let line = irq_to(&interrupt);
        let serial = match state {
            Some(state) => Serial::restore(console, line, state)?,
            None => Serial::new(console, line)?,
        };
        let mut event_loop = EventManager::new().unwrap();
        event_loop.add_subscriber(serial.clone());
        Ok(Self { serial, terminal, interrupt, event_loop })
    }

    fn run(&mut self) {
        assert!((0..20).any(|_| self.event_loop.run_with_timeout(0).unwrap() == 0), "the device spins");
    }

    fn guest_reads_all(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.run();
        while self.serial.read(LINE_STATUS) & 1 != 0 {
            bytes.push(self.serial.read(DATA));
            self.run();
        }
        bytes
    }

    fn terminal_reads_all(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        loop {
            let before = bytes.len();
            self.run();
            assert_eq!(self.terminal.read_to_end(&mut bytes).unwrap_err().kind(), io::ErrorKind::WouldBlock);
            if bytes.len() == before {
                return bytes;
            }
        }
    }
}

fn text(length: usize) -> Vec<u8> {
    (0..length).map(|n| (n % 251) as u8).collect()
}

#[test]
fn output_waits_for_a_slow_reader_up_to_a_limit() {
    let mut rig = Rig::new(None).unwrap();
    let written = text(2 * MAX_CONSOLE_BACKLOG_BYTES);
    written.iter().for_each(|&byte| rig.serial.write(DATA, byte));
    let read = rig.terminal_reads_all();
    assert!((MAX_CONSOLE_BACKLOG_BYTES..written.len()).contains(&read.len()));
    assert!(written.starts_with(&read));
    rig.serial.write(DATA, b'x');
    assert_eq!(rig.terminal_reads_all(), b"x");
}

#[test]
fn input_beyond_the_fifo_arrives_whole_even_if_the_console_closes() {
    let mut rig = Rig::new(None).unwrap();
    rig.serial.write(INTERRUPT_ENABLE, 1);
    rig.terminal.write_all(&text(1000)).unwrap();
    rig.terminal.shutdown(std::net::Shutdown::Both).unwrap();
    rig.serial.write(DATA, b'x');
    assert_eq!(rig.guest_reads_all(), text(1000));
    assert!(rig.interrupt.read().is_ok());
}

#[test]
fn input_waits_while_the_guest_tests_the_uart_in_loopback() {
    let mut rig = Rig::new(None).unwrap();
    rig.serial.write(MODEM_CONTROL, 0x10);
    rig.terminal.write_all(b"ls").unwrap();
    assert_eq!(rig.guest_reads_all(), b"");
    rig.serial.write(MODEM_CONTROL, 0);
    assert_eq!(rig.guest_reads_all(), b"ls");
}

#[test]
fn restore_keeps_input_and_repeats_its_interrupt_once_the_loop_runs() {
    let mut parent = Rig::new(None).unwrap();
    parent.serial.write(INTERRUPT_ENABLE, 1);
    parent.terminal.write_all(b"ls").unwrap();
    parent.run();
    let mut child = Rig::new(Some(&parent.serial.save())).unwrap();
    assert_eq!(child.serial.save(), parent.serial.save());
    assert!(child.interrupt.read().is_err());
    child.run();
    assert_eq!(child.interrupt.read().unwrap(), 1);
    assert_eq!([parent.guest_reads_all(), child.guest_reads_all()], [b"ls"; 2]);
}

#[test]
fn restore_refuses_more_input_than_the_fifo_holds() {
    let mut state = Rig::new(None).unwrap().serial.save();
    state.input = text(FIFO_BYTES + 1);
    assert!(matches!(Rig::new(Some(&state)), Err(Error::BadState { .. })));
}

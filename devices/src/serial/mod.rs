//! A 16550 UART whose line is a Unix socket.

mod state;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::convert::Infallible;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use ramet_protocol::limits::MAX_CONSOLE_BACKLOG_BYTES;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use vm_superio::Trigger;
use vm_superio::serial::NoEvents;
use vmm_sys_util::eventfd::EventFd;

use crate::{Error, Irq, clear, new_event, signal};
pub use state::SerialState;

/// The size of vm-superio's input FIFO.
const FIFO_BYTES: usize = 64;

/// Clones are handles to the same device. A vCPU never waits for the console's other end.
#[derive(Clone)]
pub struct Serial(Arc<Mutex<Port>>);

struct Port {
    uart: vm_superio::Serial<Interrupt, NoEvents, ConsoleSocket>,
    /// How a vCPU asks the event loop for a turn.
    wake: EventFd,
    /// The socket may hold input that did not fit in the FIFO.
    input_waits: bool,
    watches_output: bool,
}

/// Silent after a restore until the event loop runs, by when the interrupt controller is restored too.
struct Interrupt {
    raise: Irq,
    /// While it is silent: whether an edge is owed.
    held: Cell<Option<bool>>,
}

impl Trigger for Interrupt {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Self::E> {
        match self.held.get() {
            Some(_) => self.held.set(Some(true)),
            None => (self.raise)(),
        }
        Ok(())
    }
}

struct ConsoleSocket {
    socket: UnixStream,
    /// A socket is full after a few hundred writes of one byte, so a short delay must not lose any.
    backlog: Vec<u8>,
}

impl Write for ConsoleSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = MAX_CONSOLE_BACKLOG_BYTES - self.backlog.len();
        self.backlog.extend(bytes.iter().take(room));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.send_backlog();
        Ok(())
    }
}

impl ConsoleSocket {
    fn send_backlog(&mut self) {
        if !self.backlog.is_empty() {
            match send(&self.socket, &self.backlog, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(sent) => _ = self.backlog.drain(..sent),
                Err(Errno::AGAIN) => {}
                Err(_) => self.backlog.clear(),
            }
        }
    }

    /// Edge-triggered, so that neither a full FIFO nor the end of the input spins the loop.
    fn events(&self) -> Events {
        let output = if self.backlog.is_empty() { EventSet::empty() } else { EventSet::OUT };
        Events::new(&self.socket, EventSet::IN | EventSet::EDGE_TRIGGERED | output)
    }
}

impl Serial {
    /// `console` takes the guest's output and gives its input.
    pub fn new(console: UnixStream, interrupt: Irq) -> Result<Self, Error> {
        Self::from_uart(console, Interrupt { raise: interrupt, held: None.into() }, &Default::default())
    }

    /// An interrupt that was pending is raised again when the event loop starts.
    pub fn restore(console: UnixStream, interrupt: Irq, state: &SerialState) -> Result<Self, Error> {
        let interrupt = Interrupt { raise: interrupt, held: Some(false).into() };
        let serial = Self::from_uart(console, interrupt, &state.clone().into())?;
        signal(&serial.lock().wake);
        Ok(serial)
    }

    pub fn save(&self) -> SerialState {
        self.lock().uart.state().into()
    }

    pub fn read(&self, offset: u8) -> u8 {
        let mut port = self.lock();
        let value = port.uart.read(offset);
        port.wake_if_needed();
        value
    }

    pub fn write(&self, offset: u8, value: u8) {
        let mut port = self.lock();
        // Neither `ConsoleSocket` nor `Interrupt` ever fails.
        let _ = port.uart.write(offset, value);
        port.wake_if_needed();
    }

    fn from_uart(
        socket: UnixStream,
        interrupt: Interrupt,
        state: &vm_superio::serial::SerialState,
    ) -> Result<Self, Error> {
        let output = ConsoleSocket { socket, backlog: Vec::new() };
        let uart = vm_superio::Serial::from_state(state, interrupt, NoEvents, output)
            .map_err(|error| Error::BadState { device: "serial", reason: error.to_string() })?;
        let port = Port { uart, wake: new_event()?, input_waits: false, watches_output: false };
        Ok(Self(Arc::new(Mutex::new(port))))
    }

    fn lock(&self) -> MutexGuard<'_, Port> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Port {
    fn wake_if_needed(&mut self) {
        let input = self.input_waits && self.uart.fifo_capacity() == FIFO_BYTES;
        let output = !self.watches_output && !self.uart.writer().backlog.is_empty();
        if input || output {
            signal(&self.wake);
        }
    }

    /// Takes from the socket only what the UART accepts, which in loopback mode is nothing.
    fn receive(&mut self) {
        let mut bytes = [0; FIFO_BYTES];
        let peeked = recv(&self.uart.writer().socket, &mut bytes, RecvFlags::DONTWAIT | RecvFlags::PEEK);
        let length = peeked.map_or(0, |(length, _)| length);
        let taken = self.uart.enqueue_raw_bytes(&bytes[..length]).unwrap_or(0);
        if taken > 0 {
            // These bytes were just seen there.
            let _ = recv(&self.uart.writer().socket, &mut bytes[..taken], RecvFlags::DONTWAIT);
        }
        self.input_waits = taken < length || length == FIFO_BYTES;
    }
}

impl MutEventSubscriber for Serial {
    fn init(&mut self, ops: &mut EventOps) {
        let port = self.lock();
        for events in [Events::new(&port.wake, EventSet::IN), port.uart.writer().events()] {
            ops.add(events).expect("the event loop takes a device's descriptors");
        }
    }

    fn process(&mut self, _: Events, ops: &mut EventOps) {
        let port = &mut *self.lock();
        clear(&port.wake);
        let interrupt = port.uart.interrupt_evt();
        if interrupt.held.take() == Some(true) {
            (interrupt.raise)();
        }
        port.receive();
        let output = port.uart.writer_mut();
        output.send_backlog();
        let output_waits = !output.backlog.is_empty();
        if output_waits != port.watches_output && ops.modify(output.events()).is_ok() {
            port.watches_output = output_waits;
        }
    }
}

//! The one channel between the supervisor and the emulated host: a virtio serial port that carries
//! messages, the job's output, and any number of forwarded connections.
//!
//! QEMU's own port forwarding would open a TCP port to every local user. The link is a socket pair
//! that only the supervisor and QEMU hold.

mod frame;
mod listener;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use frame::StreamId;
pub use frame::{Frame, MAX_PAYLOAD_BYTES, Message, Target};
pub use listener::Listener;
use stream::Stream;

/// Makes the connection that the peer asked for. It may block.
type Connect = dyn Fn(&Target) -> io::Result<OwnedFd> + Send + Sync;

pub struct Link {
    writer: Mutex<Box<dyn Write + Send>>,
    /// Only init's end has one: nothing in the emulated host can ask the supervisor to connect.
    connect: Option<Box<Connect>>,
    streams: Mutex<HashMap<StreamId, Arc<Stream>>>,
    stream_ended: Condvar,
    next_id: AtomicU32,
}

impl Link {
    pub fn new(writer: impl Write + Send + 'static, connect: Option<Box<Connect>>) -> Arc<Self> {
        Arc::new(Self {
            writer: Mutex::new(Box::new(writer)),
            connect,
            streams: Mutex::default(),
            stream_ended: Condvar::new(),
            next_id: AtomicU32::new(0),
        })
    }

    pub fn send(&self, frame: &Frame) -> io::Result<()> {
        let bytes = frame.encode()?;
        lock(&self.writer).write_all(&bytes)
    }

    /// Serves the streams until a frame arrives that belongs to none, and returns that. It never
    /// waits for a socket, so a slow connection holds up no other.
    pub fn receive(self: &Arc<Self>, reader: &mut impl Read) -> io::Result<Frame> {
        // A frame may cross the end of its stream on the way.
        let find = |id| lock(&self.streams).get(&id).cloned().into_iter();
        loop {
            match Frame::read(reader)? {
                Frame::Open(id, target) => self.on_open(id, target)?,
                Frame::Data(id, bytes) => find(id).try_for_each(|stream| stream.on_data(&bytes))?,
                Frame::Credit(id, count) => find(id).for_each(|stream| stream.on_credit(count)),
                Frame::Finish(id) => find(id).for_each(|stream| stream.on_finish()),
                Frame::Refuse(id) => find(id).for_each(|stream| stream.on_refuse()),
                Frame::Reset(id) => find(id).for_each(|stream| stream.on_reset()),
                other => return Ok(other),
            }
        }
    }

    /// Joins a socket to a new connection to `target` at the other end, until both are done.
    pub fn forward(&self, socket: OwnedFd, target: Target) {
        let (id, stream) = loop {
            let id = StreamId(self.next_id.fetch_add(1, Ordering::Relaxed));
            if let Some(stream) = self.add(id, &target) {
                break (id, stream);
            }
        };
        if self.send(&Frame::Open(id, target)).is_ok() {
            stream.carry(self, socket);
        }
        self.remove(id);
    }

    /// Gives the open streams a while to pass on their last bytes. True if all have ended.
    pub fn drain(&self, timeout: Duration) -> bool {
        let waited = self.stream_ended.wait_timeout_while(lock(&self.streams), timeout, |s| !s.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).0.is_empty()
    }

    fn on_open(self: &Arc<Self>, id: StreamId, target: Target) -> io::Result<()> {
        let Some(stream) = self.connect.as_ref().and_then(|_| self.add(id, &target)) else {
            return Err(io::Error::other("the peer opened a stream that it may not"));
        };
        let link = self.clone();
        let carried = stream.clone();
        let spawned = thread::Builder::new().spawn(move || {
            match link.connect.as_ref().and_then(|connect| connect(&target).ok()) {
                Some(socket) => carried.carry(&link, socket),
                None => carried.abandon(&link),
            }
            link.remove(id);
        });
        if spawned.is_err() {
            stream.abandon(self);
            self.remove(id);
        }
        Ok(())
    }

    /// `None` if the id is taken.
    fn add(&self, id: StreamId, target: &Target) -> Option<Arc<Stream>> {
        let stream = Arc::new(Stream::new(id, matches!(target, Target::Port(_))));
        let mut streams = lock(&self.streams);
        (!streams.contains_key(&id)).then(|| streams.entry(id).or_insert(stream).clone())
    }

    fn remove(&self, id: StreamId) {
        lock(&self.streams).remove(&id);
        self.stream_ended.notify_all();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

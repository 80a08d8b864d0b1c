//! The virtio entropy device (virtio 1.2, 5.4), fed by the host's `getrandom`.

#[cfg(test)]
mod tests;

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use crate::virtio::{Device, Queue, Turn};

/// A device may fill less than it is offered. Linux asks for 64 bytes at a time.
const MAX_REQUEST_BYTES: usize = 4096;

#[derive(Default)]
pub struct Entropy {
    bytes: u64,
}

/// Empty by design: clones of a VM must not share random bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EntropyState {}

impl Entropy {
    pub fn new() -> Self {
        Self::default()
    }
}

impl Device for Entropy {
    type State = EntropyState;

    const NAME: &'static str = "entropy";
    const ID: u32 = VIRTIO_ID_RNG;
    const FEATURES: u64 = 0;
    const QUEUE_SIZES: &'static [u16] = &[16];

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn process(&mut self, queues: &mut [Queue], _: u64) -> Turn {
        let queue = &mut queues[0];
        let mut random = [0; MAX_REQUEST_BYTES];
        while let Some(mut request) = queue.pop() {
            if request.writable.is_empty() || !request.readable.is_empty() {
                queue.reject(request);
                continue;
            }
            let wanted = request.writable.len().min(MAX_REQUEST_BYTES);
            // A driver that gets no bytes asks again.
            let filled = getrandom(&mut random[..wanted], GetRandomFlags::empty()).unwrap_or(0);
            request.writable.put(&random[..filled]);
            self.bytes += filled as u64;
            queue.complete(request, filled);
        }
        Turn::Done
    }

    fn reset(&mut self) {}

    fn save(&self) -> EntropyState {
        EntropyState {}
    }

    fn load(&mut self, _: &EntropyState) -> Result<(), String> {
        Ok(())
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![("bytes", self.bytes)]
    }
}

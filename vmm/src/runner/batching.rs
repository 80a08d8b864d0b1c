//! Letting a guest that uploads keep its CPU.
//!
//! Where the devices' thread shares a CPU with a vCPU, each kick would preempt the vCPU for one
//! frame, and each frame would cost an interrupt. A thread under `SCHED_BATCH` preempts none when it
//! wakes, so frames gather until the vCPU halts or its slice ends. An idle CPU still runs it at once.
#![allow(unsafe_code)]

use event_manager::{EventOps, Events, MutEventSubscriber};
use ramet_devices::net::Net;
use ramet_devices::virtio::Mmio;

pub struct Batching {
    net: Mmio<Net>,
    /// `None` if the process was started under a scheduling policy other than the default, which is then left
    /// alone.
    is_on: Option<bool>,
}

impl Batching {
    pub fn new(net: Mmio<Net>) -> Self {
        // SAFETY: the argument is a number.
        let policy = unsafe { libc::sched_getscheduler(0) };
        Self { net, is_on: (policy == libc::SCHED_OTHER).then_some(false) }
    }
}

impl MutEventSubscriber for Batching {
    fn init(&mut self, ops: &mut EventOps) {
        self.net.init(ops);
    }

    fn process(&mut self, events: Events, ops: &mut EventOps) {
        self.net.process(events, ops);
        let wanted = self.net.with(|net| net.is_streaming());
        if self.is_on == Some(!wanted) {
            self.is_on = Some(wanted);
            let policy = if wanted { libc::SCHED_BATCH } else { libc::SCHED_OTHER };
            // SAFETY: it reads one `sched_param`. A failure costs only speed.
            unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 }) };
        }
    }
}

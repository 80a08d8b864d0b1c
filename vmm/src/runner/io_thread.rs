//! A thread that runs devices.

use event_manager::{EventManager, EventOps, Events, MutEventSubscriber, SubscriberOps};

use super::confine::{Role, Spawner};
use super::gate::{Closed, Gate};
use crate::{Error, Result};

pub type Subscriber = Box<dyn MutEventSubscriber + Send>;

pub struct IoThread(Gate);

impl IoThread {
    /// Starts the thread, held until the returned value is dropped.
    pub fn spawn(
        spawner: &mut Spawner,
        role: Role,
        name: &str,
        subscribers: Vec<Subscriber>,
    ) -> Result<(Self, Closed)> {
        let thread = Self(Gate::default());
        let held = thread.hold();
        if subscribers.is_empty() {
            return Ok((thread, held));
        }
        let mut manager =
            EventManager::new().map_err(|error| Error::internal(error).during("create an event loop"))?;
        for inner in subscribers {
            manager.add_subscriber(Gated { gate: thread.0.clone(), inner });
        }
        let run = move || {
            loop {
                if let Err(error) = manager.run() {
                    super::die(format_args!("a device's event loop failed: {error}"));
                }
            }
        };
        spawner.spawn(role, name, run)?;
        Ok((thread, held))
    }

    /// Waits for the request in hand, if there is one, and holds the thread before the next.
    pub fn hold(&self) -> Closed {
        self.0.close(|| ())
    }
}

struct Gated {
    gate: Gate,
    inner: Subscriber,
}

impl MutEventSubscriber for Gated {
    fn init(&mut self, ops: &mut EventOps) {
        self.inner.init(ops);
    }

    fn process(&mut self, events: Events, ops: &mut EventOps) {
        let _inside = self.gate.enter();
        self.inner.process(events, ops);
    }
}

//! The table of flows, with indexes so that no packet, event or timer costs a walk through it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Instant;

use super::datagram::Datagrams;
use crate::dns::query::Query;
use crate::tcp::Connection;
use crate::wire::Ends;

/// Never used twice, so a late event finds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FlowId(pub(super) u64);

impl FlowId {
    pub(super) const NONE: Self = Self(0);
}

/// An IP protocol, and the ends.
pub type Key = (u8, Ends);

pub enum Flow {
    Tcp(Connection),
    Datagrams(Datagrams),
    Query(Query),
}

struct Entry {
    flow: Flow,
    key: Option<Key>,
    /// When the flow's timer fires: at or before its deadline. A deadline usually moves later, and then needs
    /// no new timer.
    alarm: Option<Instant>,
    held_bytes: usize,
}

#[derive(Default)]
pub struct Flows {
    entries: BTreeMap<FlowId, Box<Entry>>,
    by_key: BTreeMap<Key, FlowId>,
    alarms: BTreeSet<(Instant, FlowId)>,
    /// Those that may have a frame for the guest.
    ready: BTreeSet<FlowId>,
    last_served: FlowId,
    last_id: FlowId,
    held_bytes: usize,
}

impl Flow {
    pub fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Tcp(connection) => connection.deadline(),
            Self::Datagrams(datagrams) => Some(datagrams.deadline),
            Self::Query(query) => Some(query.deadline),
        }
    }

    pub fn awaits_answer(&self, now: Instant) -> bool {
        match self {
            Self::Tcp(connection) => connection.awaits_answer(now),
            Self::Datagrams(datagrams) => datagrams.awaits_answer(),
            Self::Query(_) => true,
        }
    }
}

impl Flows {
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// The memory that all flows hold for data on its way.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn new_id(&mut self) -> FlowId {
        self.last_id.0 += 1;
        self.last_id
    }

    pub fn insert(&mut self, id: FlowId, key: Option<Key>, flow: Flow) {
        self.by_key.extend(key.map(|key| (key, id)));
        self.entries.insert(id, Box::new(Entry { flow, key, alarm: None, held_bytes: 0 }));
    }

    pub fn find(&self, key: Key) -> Option<FlowId> {
        self.by_key.get(&key).copied()
    }

    /// A change must be followed by [`Flows::index`].
    pub fn get(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.entries.get_mut(&id).map(|entry| &mut entry.flow)
    }

    pub fn all(&self) -> impl Iterator<Item = (FlowId, Option<Key>, &Flow)> {
        self.entries.iter().map(|(id, entry)| (*id, entry.key, &entry.flow))
    }

    pub fn remove(&mut self, id: FlowId) -> Option<Flow> {
        let entry = self.entries.remove(&id)?;
        entry.key.map(|key| self.by_key.remove(&key));
        entry.alarm.map(|alarm| self.alarms.remove(&(alarm, id)));
        self.ready.remove(&id);
        self.held_bytes -= entry.held_bytes;
        Some(entry.flow)
    }

    pub fn index(&mut self, id: FlowId) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let (is_ready, held_bytes) = match &entry.flow {
            Flow::Tcp(connection) => (connection.may_have_frames(), connection.held_bytes()),
            Flow::Datagrams(datagrams) => (datagrams.readable, 0),
            Flow::Query(_) => (false, 0),
        };
        _ = if is_ready { self.ready.insert(id) } else { self.ready.remove(&id) };
        self.held_bytes = self.held_bytes + held_bytes - std::mem::replace(&mut entry.held_bytes, held_bytes);
        if let Some(deadline) = entry.flow.deadline()
            && entry.alarm.is_none_or(|alarm| deadline < alarm)
        {
            entry.alarm.replace(deadline).map(|alarm| self.alarms.remove(&(alarm, id)));
            self.alarms.insert((deadline, id));
        }
    }

    pub fn any_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next flow that may have a frame. Flows are served round-robin, one frame each.
    pub fn next_ready(&mut self) -> Option<FlowId> {
        let later = self.ready.range((Bound::Excluded(self.last_served), Bound::Unbounded)).next();
        self.last_served = *later.or(self.ready.first())?;
        Some(self.last_served)
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|alarm| alarm.0)
    }

    pub fn pop_alarm(&mut self, now: Instant) -> Option<FlowId> {
        self.next_alarm().filter(|alarm| *alarm <= now)?;
        let (_, id) = self.alarms.pop_first()?;
        self.entries.get_mut(&id)?.alarm = None;
        Some(id)
    }
}

//! Saving and restoring the transport.

use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};
use virtio_queue::QueueT;
use vm_memory::GuestAddress;

use super::{Device, Mmio, Queue};
use crate::{Error, GuestRam, Irq};

/// The saved state of a transport and its device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MmioState<S> {
    pub(crate) status: u32,
    pub(crate) interrupt_status: u32,
    pub(crate) config_generation: u32,
    pub(crate) driver_features: u64,
    pub(crate) device_features_select: u32,
    pub(crate) driver_features_select: u32,
    pub(crate) queue_select: u32,
    pub(crate) queues: Vec<QueueState>,
    pub device: S,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct QueueState {
    pub size: u16,
    pub ready: bool,
    pub descriptor_table: u64,
    pub available_ring: u64,
    pub used_ring: u64,
    pub next_available: u16,
    pub next_used: u16,
}

impl<D: Device> Mmio<D> {
    /// Changes nothing: the device can go on afterwards.
    pub fn save(&self) -> MmioState<D::State> {
        let locked = self.lock();
        MmioState {
            status: self.0.status.load(Ordering::SeqCst),
            interrupt_status: self.0.interrupt_status.load(Ordering::SeqCst),
            config_generation: self.config().generation,
            driver_features: locked.driver_features,
            device_features_select: locked.device_features_select,
            driver_features_select: locked.driver_features_select,
            queue_select: locked.queue_select,
            queues: locked.queues.iter().map(Queue::save).collect(),
            device: locked.device.save(),
        }
    }

    /// Touches no guest RAM. When the event loop starts, each queue is kicked, and an interrupt that
    /// the driver had not acknowledged is raised again.
    pub fn restore(
        device: D,
        ram: GuestRam,
        interrupt: Irq,
        state: &MmioState<D::State>,
    ) -> Result<Self, Error> {
        let mmio = Self::new(device, ram, interrupt)?;
        mmio.load(state).map_err(|reason| Error::BadState { device: D::NAME, reason })?;
        mmio.kick();
        Ok(mmio)
    }

    fn load(&self, state: &MmioState<D::State>) -> Result<(), String> {
        let &MmioState { status, interrupt_status, driver_features, .. } = state;
        if !Self::allows(status, driver_features) {
            return Err(format!("status {status:#x} with features {driver_features:#x} is not supported"));
        }
        if interrupt_status & !(VIRTIO_MMIO_INT_VRING | VIRTIO_MMIO_INT_CONFIG) != 0 {
            return Err(format!("interrupt status {interrupt_status:#x} is not supported"));
        }
        if state.queues.len() != D::QUEUE_SIZES.len() {
            return Err(format!("it has {} queues, not {}", D::QUEUE_SIZES.len(), state.queues.len()));
        }
        let mut locked = self.lock();
        for (index, (queue, saved)) in locked.queues.iter_mut().zip(&state.queues).enumerate() {
            queue.load(saved).map_err(|reason| format!("queue {index}: {reason}"))?;
        }
        locked.device.load(&state.device)?;
        locked.driver_features = driver_features;
        locked.apply_features();
        locked.device_features_select = state.device_features_select;
        locked.driver_features_select = state.driver_features_select;
        locked.queue_select = state.queue_select;
        locked.owes_interrupt = interrupt_status != 0;
        self.config().generation = state.config_generation;
        self.0.status.store(status, Ordering::SeqCst);
        self.0.interrupt_status.store(interrupt_status, Ordering::SeqCst);
        Ok(())
    }
}

impl Queue {
    fn save(&self) -> QueueState {
        QueueState {
            size: self.ring.size(),
            ready: self.ring.ready(),
            descriptor_table: self.ring.desc_table(),
            available_ring: self.ring.avail_ring(),
            used_ring: self.ring.used_ring(),
            next_available: self.next_available(),
            next_used: self.ring.next_used(),
        }
    }

    fn load(&mut self, state: &QueueState) -> Result<(), String> {
        let ring = &mut self.ring;
        ring.try_set_size(state.size)
            .and_then(|()| ring.try_set_desc_table_address(GuestAddress(state.descriptor_table)))
            .and_then(|()| ring.try_set_avail_ring_address(GuestAddress(state.available_ring)))
            .and_then(|()| ring.try_set_used_ring_address(GuestAddress(state.used_ring)))
            .map_err(|error| error.to_string())?;
        ring.set_next_avail(state.next_available);
        ring.set_next_used(state.next_used);
        if state.ready && !self.enable() {
            return Err("its rings lie outside the guest's memory".into());
        }
        Ok(())
    }
}

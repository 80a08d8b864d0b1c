//! The MMIO registers (virtio 1.2, 4.2.2).

use std::sync::atomic::Ordering;

use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::QueueT;

use super::mmio::Locked;
use super::{Device, Mmio, Queue};
use crate::signal;

/// The register to which a driver writes a queue's index, as 32 bits, to kick it.
pub const QUEUE_NOTIFY: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"RAMT");

/// A device's registers, as a vCPU reaches them. Offsets count from the device's base address.
pub trait Registers: Send + Sync {
    fn read(&self, offset: u64, data: &mut [u8]);
    fn write(&self, offset: u64, data: &[u8]);
}

impl<D: Device> Registers for Mmio<D> {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if self.try_read(offset, data).is_none() {
            data.fill(0);
            self.0.bad_accesses.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if self.try_write(offset, data).is_none() {
            self.0.bad_accesses.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl<D: Device> Mmio<D> {
    fn try_read(&self, offset: u64, data: &mut [u8]) -> Option<()> {
        let offset = u32::try_from(offset).ok()?;
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            data.copy_from_slice(self.config().bytes.get(start as usize..)?.get(..data.len())?);
            return Some(());
        }
        let value = match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => D::ID,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_INTERRUPT_STATUS => self.0.interrupt_status.load(Ordering::SeqCst),
            VIRTIO_MMIO_STATUS => self.0.status.load(Ordering::SeqCst),
            VIRTIO_MMIO_CONFIG_GENERATION => self.config().generation,
            VIRTIO_MMIO_DEVICE_FEATURES => match self.lock().device_features_select {
                0 => Self::FEATURES as u32,
                1 => (Self::FEATURES >> 32) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => {
                self.lock().selected().map_or(0, |queue| queue.ring.max_size().into())
            }
            VIRTIO_MMIO_QUEUE_READY => self.lock().selected().is_some_and(|queue| queue.ring.ready()).into(),
            // A length of all ones says that there is no such shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => return None,
        };
        *<&mut [u8; 4]>::try_from(data).ok()? = value.to_le_bytes();
        Some(())
    }

    fn try_write(&self, offset: u64, data: &[u8]) -> Option<()> {
        let offset = u32::try_from(offset).ok()?;
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            // A driver can change no field, but the balloon's driver writes back the size that it read.
            return self.config().bytes.get(start as usize..)?.starts_with(data).then_some(());
        }
        let value = u32::from_le_bytes(data.try_into().ok()?);
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => signal(self.queue_events().get(value as usize)?),
            VIRTIO_MMIO_INTERRUPT_ACK => _ = self.0.interrupt_status.fetch_and(!value, Ordering::SeqCst),
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => self.lock().device_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => self.lock().driver_features_select = value,
            VIRTIO_MMIO_QUEUE_SEL => self.lock().queue_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES => self.write_driver_features(value)?,
            VIRTIO_MMIO_STATUS if value == 0 => self.reset(),
            VIRTIO_MMIO_STATUS => self.write_status(value)?,
            _ => write_queue(self.lock().selected()?, offset, value)?,
        }
        Some(())
    }

    fn write_driver_features(&self, value: u32) -> Option<()> {
        let mut locked = self.lock();
        let settled = self.0.status.load(Ordering::SeqCst) & VIRTIO_CONFIG_S_FEATURES_OK != 0;
        if settled || locked.driver_features_select > 1 {
            return None;
        }
        let shift = 32 * locked.driver_features_select;
        locked.driver_features &= !(u64::from(u32::MAX) << shift);
        locked.driver_features |= u64::from(value) << shift;
        Some(())
    }

    /// A refused status is not stored, which is how a driver learns that its features are refused.
    fn write_status(&self, status: u32) -> Option<()> {
        let mut locked = self.lock();
        let old = self.0.status.load(Ordering::SeqCst);
        if old & !status != 0 || !Self::allows(status, locked.driver_features) {
            return None;
        }
        self.0.status.store(status, Ordering::SeqCst);
        locked.apply_features();
        if status & !old & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
            // Kicks and host events that came earlier were not acted on.
            self.kick();
        }
        Some(())
    }

    /// Whether a driver that asked for `features` can reach `status` (virtio 1.2, 3.1.1).
    pub(super) fn allows(status: u32, features: u64) -> bool {
        let acceptable = features & !Self::FEATURES == 0 && features & 1 << VIRTIO_F_VERSION_1 != 0;
        let found = VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER;
        let negotiated = found | VIRTIO_CONFIG_S_FEATURES_OK;
        match status & !VIRTIO_CONFIG_S_FAILED {
            0 | VIRTIO_CONFIG_S_ACKNOWLEDGE => true,
            step if step & !VIRTIO_CONFIG_S_DRIVER_OK == negotiated => acceptable,
            step => step == found,
        }
    }

    fn reset(&self) {
        let mut locked = self.lock();
        locked.device.reset();
        locked.queues.iter_mut().for_each(Queue::reset);
        locked.driver_features = 0;
        locked.device_features_select = 0;
        locked.driver_features_select = 0;
        locked.queue_select = 0;
        self.0.interrupt_status.store(0, Ordering::SeqCst);
        self.0.status.store(0, Ordering::SeqCst);
    }
}

impl<D> Locked<D> {
    fn selected(&mut self) -> Option<&mut Queue> {
        self.queues.get_mut(self.queue_select as usize)
    }

    pub(super) fn apply_features(&mut self) {
        let event_idx = self.driver_features & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
        self.queues.iter_mut().for_each(|queue| queue.ring.set_event_idx(event_idx));
    }
}

fn write_queue(queue: &mut Queue, offset: u32, value: u32) -> Option<()> {
    let ring = &mut queue.ring;
    match offset {
        VIRTIO_MMIO_QUEUE_READY if value == 0 => queue.disable(),
        VIRTIO_MMIO_QUEUE_READY => queue.enable().then_some(())?,
        // `enable` checked the layout, so it must not change.
        _ if ring.ready() => return None,
        VIRTIO_MMIO_QUEUE_NUM => ring.try_set_size(value.try_into().ok()?).ok()?,
        VIRTIO_MMIO_QUEUE_DESC_LOW => ring.set_desc_table_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => ring.set_desc_table_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => ring.set_avail_ring_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => ring.set_avail_ring_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_USED_LOW => ring.set_used_ring_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_USED_HIGH => ring.set_used_ring_address(None, Some(value)),
        _ => return None,
    }
    Some(())
}

//! A manifest on its way between hosts.

use std::collections::HashSet;

use ramet_protocol::limits::{
    MAX_DISK, MAX_FOREIGN_BOOT_FILE, MAX_FOREIGN_LAYERS, MAX_FOREIGN_STATE, MAX_KERNEL_ARGS_BYTES,
    check_machine,
};
use ramet_protocol::net::Settings;
use ramet_protocol::size::Size;

use super::manifest_file;
use crate::disk::Disk;
use crate::{Capture, Error, LayerId, LayerRecord, Manifest, PAGE_SIZE, Result, Runs, cbor};

/// The manifest of a VM at rest, within Ramet's limits, with a hash for every layer.
#[derive(Clone, Debug)]
pub struct Outline(Manifest);

impl Outline {
    pub const MAX_BYTES: usize = manifest_file::MAX_BYTES as usize;

    /// Reads the layers that have no hash yet.
    pub fn of(capture: &Capture) -> Result<Self> {
        capture.layers().try_for_each(|layer| layer.ensure_hash())?;
        Self::checked(capture.manifest())
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Self::checked(manifest_file::decode(bytes)?)
    }

    /// The bytes of a folder's `manifest`.
    pub fn encode(&self) -> Result<Vec<u8>> {
        manifest_file::encode(&self.0)
    }

    pub fn manifest(&self) -> &Manifest {
        &self.0
    }

    /// In the order of [`Capture::layers`]. Only the hash and the length identify a layer's content, since
    /// the sender can choose any id.
    pub fn layers(&self) -> impl Iterator<Item = &LayerRecord> {
        let Manifest { machine, disk, memory, .. } = &self.0;
        let stacks = disk.iter().chain(memory.iter().map(|saved| &saved.stack));
        [&machine.kernel].into_iter().chain(&machine.initrd).chain(stacks.flat_map(|stack| &stack.layers))
    }

    /// Equal for two copies of one VM: it leaves out what a host changes when it takes one in.
    pub fn fingerprint(&self) -> Result<String> {
        let mut bare = self.0.clone();
        bare.machine.network = Settings::default();
        bare.memory
            .iter_mut()
            .for_each(|saved| (saved.working_set, saved.untrusted) = (Runs::default(), false));
        let stacks = bare.disk.iter_mut().chain(bare.memory.iter_mut().map(|saved| &mut saved.stack));
        let boot = [&mut bare.machine.kernel].into_iter().chain(&mut bare.machine.initrd);
        boot.chain(stacks.flat_map(|stack| &mut stack.layers)).for_each(|layer| layer.id = LayerId::NONE);
        Ok(blake3::hash(&cbor::encode(&bare)?).to_hex().to_string())
    }

    fn checked(manifest: Manifest) -> Result<Self> {
        let outline = Self(manifest);
        outline.check_machine().and_then(|()| outline.check_layers()).map_err(Error::Invalid)?;
        Ok(outline)
    }

    fn check_machine(&self) -> std::result::Result<(), String> {
        let Manifest { machine, disk, top, memory } = &self.0;
        check_machine(machine.cpus, Size(machine.memory_pages.saturating_mul(PAGE_SIZE)))?;
        if top.is_some() {
            Err("it is of a running VM".into())
        } else if machine.args.len() > MAX_KERNEL_ARGS_BYTES || machine.args.contains('\0') {
            Err(format!("kernel arguments are at most {MAX_KERNEL_ARGS_BYTES} bytes, none of them zero"))
        } else if disk.as_ref().is_some_and(|disk| disk.pages > MAX_DISK.0 / PAGE_SIZE) {
            Err(format!("its disk is over {MAX_DISK}"))
        } else if memory.as_ref().is_some_and(|saved| saved.state.len() as u64 > MAX_FOREIGN_STATE.0) {
            Err(format!("its saved state is over {MAX_FOREIGN_STATE}"))
        } else {
            Ok(())
        }
    }

    fn check_layers(&self) -> std::result::Result<(), String> {
        let Manifest { machine, disk, memory, .. } = &self.0;
        let boot = [&machine.kernel].into_iter().chain(&machine.initrd);
        let mut longest: Vec<_> = boot.map(|layer| (layer, MAX_FOREIGN_BOOT_FILE.0)).collect();
        // A layer that was a top still ends in its bitmap.
        let disk = disk.iter().map(|stack| (stack, Disk::top_length(stack.pages)));
        let memory = memory.iter().map(|saved| (&saved.stack, machine.memory_pages * PAGE_SIZE));
        for (stack, length) in disk.chain(memory) {
            if stack.layers.len() > MAX_FOREIGN_LAYERS {
                return Err(format!("its memory or disk has over {MAX_FOREIGN_LAYERS} layers"));
            }
            longest.extend(stack.layers.iter().map(|layer| (layer, length)));
        }
        let mut seen = HashSet::new();
        for (LayerRecord { id, length, pages, hash }, longest) in longest {
            if *length > longest || *pages > length.div_ceil(PAGE_SIZE) {
                return Err(format!("layer {id} is larger than it can be"));
            } else if hash.is_none() {
                return Err(format!("layer {id} has no hash"));
            } else if !seen.insert(id) {
                return Err(format!("layer {id} is named twice"));
            }
        }
        Ok(())
    }
}

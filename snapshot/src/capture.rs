//! A whole VM as sealed layers, and the manifest that describes one.

use std::sync::Arc;

use ramet_protocol::cpu::CpuBaseline;
use ramet_protocol::net::Settings;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Error, Layer, LayerId, LayerRecord, PAGE_SIZE, Result, Runs, Stack, StackRecord};

/// What a VM boots with. `L` is an open layer or its record.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine<L = Arc<Layer>> {
    pub cpus: u32,
    #[serde(default, skip_serializing_if = "CpuBaseline::is_host")]
    pub cpu_baseline: CpuBaseline,
    pub memory_pages: u64,
    pub kernel: L,
    pub initrd: Option<L>,
    pub args: String,
    /// Here, and not with the devices, so that a policy outlasts the VM's memory.
    pub network: Settings,
}

/// What a VM needs, beyond its disk, to go on where it was. `S` is an open stack or its record.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedMemory<S = Stack> {
    pub stack: S,
    /// The vCPUs and devices, which only the VMM reads.
    pub state: ByteBuf,
    /// The pages that the guest touched after its last resume.
    pub working_set: Runs,
    /// Whether `state` came from another host, and so may be forged. The state of the next seal is made here,
    /// and is trusted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub untrusted: bool,
}

#[derive(Clone, Debug)]
pub struct Capture {
    pub machine: Machine,
    pub disk: Option<Stack>,
    /// Absent for a stopped VM.
    pub memory: Option<SavedMemory>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub machine: Machine<LayerRecord>,
    pub disk: Option<StackRecord>,
    /// The file that a running VM writes its disk to. Never present together with `memory`.
    pub top: Option<LayerId>,
    pub memory: Option<SavedMemory<StackRecord>>,
}

impl Manifest {
    pub fn has_memory(&self) -> bool {
        self.memory.is_some()
    }

    pub(crate) fn layer_ids(&self) -> Vec<LayerId> {
        let stacks = self.disk.iter().chain(self.memory.iter().map(|saved| &saved.stack));
        let boot = [&self.machine.kernel].into_iter().chain(&self.machine.initrd);
        boot.chain(stacks.flat_map(|stack| &stack.layers)).map(|layer| layer.id).chain(self.top).collect()
    }
}

impl<L> Machine<L> {
    fn try_map<M>(&self, convert: &mut impl FnMut(&L) -> Result<M>) -> Result<Machine<M>> {
        Ok(Machine {
            cpus: self.cpus,
            cpu_baseline: self.cpu_baseline,
            memory_pages: self.memory_pages,
            kernel: convert(&self.kernel)?,
            initrd: self.initrd.as_ref().map(convert).transpose()?,
            args: self.args.clone(),
            network: self.network.clone(),
        })
    }
}

impl<S> SavedMemory<S> {
    fn with_stack<T>(&self, stack: T) -> SavedMemory<T> {
        let Self { state, working_set, untrusted, .. } = self;
        SavedMemory { stack, state: state.clone(), working_set: working_set.clone(), untrusted: *untrusted }
    }
}

impl Capture {
    /// `open` is called for each layer, in the order of [`Capture::layers`].
    pub fn from_manifest(
        manifest: &Manifest,
        open: &mut impl FnMut(&LayerRecord) -> Result<Arc<Layer>>,
    ) -> Result<Self> {
        let machine = manifest.machine.try_map(open)?;
        let disk = manifest.disk.as_ref().map(|disk| Stack::from_record(disk, open)).transpose()?;
        let Some(saved) = &manifest.memory else { return Ok(Self { machine, disk, memory: None }) };
        let stack = Stack::from_record(&saved.stack, open)?;
        // Any layer may be mapped under any page, so each must be as long as the memory.
        let fits = stack.all().count() == machine.memory_pages
            && stack.layers().iter().all(|layer| layer.length() / PAGE_SIZE == machine.memory_pages);
        if !fits || manifest.top.is_some() {
            return Err(Error::Invalid("its memory does not belong to its machine".to_owned()));
        }
        Ok(Self { machine, disk, memory: Some(saved.with_stack(stack)) })
    }

    pub fn manifest(&self) -> Manifest {
        let Machine { cpus, cpu_baseline, memory_pages, kernel, initrd, args, network } =
            self.machine.clone();
        Manifest {
            machine: Machine {
                cpus,
                cpu_baseline,
                memory_pages,
                kernel: kernel.record(),
                initrd: initrd.map(|layer| layer.record()),
                args,
                network,
            },
            disk: self.disk.as_ref().map(Stack::record),
            top: None,
            memory: self.memory.as_ref().map(|saved| saved.with_stack(saved.stack.record())),
        }
    }

    pub fn layers(&self) -> impl Iterator<Item = &Arc<Layer>> {
        let stacks = self.disk.iter().chain(self.memory.iter().map(|saved| &saved.stack));
        [&self.machine.kernel].into_iter().chain(&self.machine.initrd).chain(stacks.flat_map(Stack::layers))
    }

    /// This capture with each layer exchanged for a copy of it.
    pub fn try_map(&self, copy: &mut impl FnMut(&Arc<Layer>) -> Result<Arc<Layer>>) -> Result<Self> {
        Ok(Self {
            machine: self.machine.try_map(copy)?,
            disk: self.disk.as_ref().map(|disk| disk.try_map(copy)).transpose()?,
            memory: match &self.memory {
                Some(saved) => Some(saved.with_stack(saved.stack.try_map(copy)?)),
                None => None,
            },
        })
    }
}

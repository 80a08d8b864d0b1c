//! The x86-64 machine: its address map, its firmware tables, and the state that KVM keeps of it.

pub mod acpi;
pub mod baseline;
pub mod boot;
pub mod chipset;
pub mod cpu;
pub mod cpuid;
pub mod kernel;
pub mod layout;
pub mod msr;
pub mod raw;
pub mod stats;
mod withdrawn;

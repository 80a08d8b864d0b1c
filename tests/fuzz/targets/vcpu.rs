#![no_main]

ramet_fuzz::fuzz!(ramet_vmm::runner::fuzzing::TARGET);

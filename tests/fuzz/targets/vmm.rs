#![no_main]

ramet_fuzz::fuzz!(ramet_vmm::launcher::fuzzing::TARGET);

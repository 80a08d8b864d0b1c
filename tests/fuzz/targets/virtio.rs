#![no_main]

ramet_fuzz::fuzz!(ramet_devices::fuzzing::TARGET);

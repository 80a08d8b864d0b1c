#![no_main]

ramet_fuzz::fuzz!(ramet_transfer::fuzzing::TARGET);

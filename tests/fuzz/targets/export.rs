#![no_main]

ramet_fuzz::fuzz!(ramet_control::transfer::fuzzing::TARGET);

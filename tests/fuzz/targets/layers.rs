#![no_main]

ramet_fuzz::fuzz!(ramet_fetch::fuzzing::TARGET);

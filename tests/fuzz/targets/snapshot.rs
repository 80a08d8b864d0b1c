#![no_main]

ramet_fuzz::fuzz!(ramet_snapshot::fuzzing::TARGET);

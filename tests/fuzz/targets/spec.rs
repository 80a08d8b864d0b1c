#![no_main]

ramet_fuzz::fuzz!(ramet_spec::fuzzing::TARGET);

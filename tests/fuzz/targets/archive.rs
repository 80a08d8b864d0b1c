#![no_main]

ramet_fuzz::fuzz!(ramet_archive::fuzzing::TARGET);

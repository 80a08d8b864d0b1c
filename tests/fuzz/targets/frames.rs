#![no_main]

ramet_fuzz::fuzz!(ramet_net::fuzzing::TARGET);

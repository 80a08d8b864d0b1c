#![no_main]

ramet_fuzz::fuzz!(ramet_protocol::agent::fuzzing::TARGET);

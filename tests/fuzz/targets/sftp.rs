#![no_main]

ramet_fuzz::fuzz!(ramet_guest::sftp::fuzzing::TARGET);

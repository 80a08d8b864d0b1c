//! Benchmarks of Ramet beside its peers.

//! The devices of a Ramet VM.

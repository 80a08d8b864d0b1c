//! Seals, merges and rebases while real threads write, discard and read. No KVM is needed.
//!
//! Worker threads stand for a guest's vCPUs and devices, and stop only for a pause. The test's own
//! thread stands for the VMM, and makes the same calls in the same order. The tests check that
//!
//! - a worker always reads what it last wrote,
//! - a sealed stack holds what the workers had written when they were paused, and
//! - it still does later, after the parent and its forks have written on.
//!
//! A seed fixes what the VMM does, but not how the threads interleave, so a failure may take several
//! runs to come back. Nothing depends on timing: where the workers must get a turn, the VMM waits
//! until they have taken a number of steps. So the tests also work on one core, or on a busy host.
//!
//! Start reading at `memory.rs`, then `vm.rs` and `guest.rs`.

mod checkpoint;
mod content;
mod dirty_log;
mod disk;
mod guest;
mod memory;
mod random;
mod vm;
mod workers;

//! The engine, through its public interface, on the simulated hypervisor.
//!
//! The tests of policy run on a paused clock, so a `wait` of minutes takes no time. Those of `ports` and `export`
//! use real sockets and threads, and so the real clock.

mod admission;
mod budget_accounts;
mod budgets;
mod calls;
mod checkpoints;
mod eviction;
mod export;
mod host;
mod idling;
mod ports;
mod recovery;
mod shutdown;
mod stalls;

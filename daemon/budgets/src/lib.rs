//! Budgets: what a VM and its forks may use together. This crate keeps the accounts; the engine acts on them.
//!
//! A budget is no part of a VM's record or settings, so no rollback or snapshot carries it. A VM without one costs
//! a look-up at each start, and nothing while it runs.

mod account;
mod budgets;
#[cfg(test)]
mod ledger_tests;
mod network;
mod shares;
mod usage;

pub use account::{Account, Reservation};
pub use budgets::Budgets;
pub use usage::ProcessUsage;

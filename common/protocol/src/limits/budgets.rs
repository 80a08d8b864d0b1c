//! The limits of budgets.

/// How long a VM runs on after its budget is used up, unless the budget says, and how long it can.
pub const DEFAULT_GRACE_SECONDS: u64 = 30;
pub const MAX_GRACE_SECONDS: u64 = 60 * 60;
/// How often the use of a running VM that has a budget is read.
pub const BUDGET_CHECK_MILLIS: u64 = 500;
/// While any of a network budget is left, each way into a VM may move this much between two checks.
pub const LEAST_NETWORK_SHARE_BYTES: u64 = 64 << 10;

//! Dividing what is left of a network budget among its running VMs, so that together they cannot exceed it
//! between two checks. Each VM has two channels: its network device, and its ports.

use std::collections::HashMap;

use ramet_protocol::limits::LEAST_NETWORK_SHARE_BYTES;

/// How many times larger the share of a channel is if it has moved bytes since the last check.
const BUSY_WEIGHT: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    Device,
    Ports,
}

/// By the VM's process.
#[derive(Default)]
pub struct Shares(HashMap<(u32, Channel), Share>);

#[derive(Default)]
struct Share {
    /// What it may move without being charged first.
    held: u64,
    /// Its byte counter at the last check.
    moved: u64,
    weight: u64,
}

impl Shares {
    /// Returns the byte count at which a channel is to stop. Its counter is at `moved`, and it stops at
    /// `allowance` until it gets the new count. So what it gives up now goes to the others only after its
    /// next check.
    pub fn allot(&mut self, key: (u32, Channel), left: u64, moved: u64, allowance: Option<u64>) -> u64 {
        let before = self.0.remove(&key).unwrap_or_default();
        let weight = if moved == before.moved { 1 } else { BUSY_WEIGHT };
        let weights = self.0.values().map(|share| share.weight).sum::<u64>() + weight;
        let free = self.0.values().fold(left, |free, share| free.saturating_sub(share.held));
        let fair = (u128::from(left) * u128::from(weight) / u128::from(weights)) as u64;
        let granted = fair.min(free).max(LEAST_NETWORK_SHARE_BYTES.min(left));
        let held = granted.max(allowance.unwrap_or(0).saturating_sub(moved));
        self.0.insert(key, Share { held, moved, weight });
        moved.saturating_add(granted)
    }

    /// Registers a process's channels, so that the first one to ask does not get everything.
    pub fn enter(&mut self, pid: u32) {
        self.0.extend(
            [Channel::Device, Channel::Ports]
                .map(|way| ((pid, way), Share { weight: 1, ..Share::default() })),
        );
    }

    pub fn leave(&mut self, pid: u32) {
        self.0.retain(|(holder, _), _| *holder != pid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = 1 << 30;

    /// Each busy VM moves all that it may at once. Returns the number of checks until nothing is left, and
    /// the total moved.
    fn race(vms: u32, busy: u32) -> (u32, u64) {
        let mut shares = Shares::default();
        let mut charged = 0;
        let mut counters = vec![(0, 0, Some(0)); vms as usize];
        for check in 1.. {
            for (pid, (read, moved, allowance)) in (0..).zip(&mut counters) {
                charged += *moved - std::mem::replace(read, *moved);
                let allowed =
                    shares.allot((pid, Channel::Device), LIMIT.saturating_sub(charged), *moved, *allowance);
                *allowance = Some(allowed);
                *moved = if pid + busy >= vms { allowed } else { 0 };
            }
            if charged >= LIMIT {
                return (check, counters.iter().map(|(_, moved, _)| moved).sum());
            }
        }
        unreachable!()
    }

    #[test]
    fn vms_of_any_speed_pass_a_limit_by_at_most_a_least_share_each() {
        for (vms, busy) in [(1, 1), (2, 2), (50, 50), (50, 3), (10, 1)] {
            let (checks, total) = race(vms, busy);
            assert!(total <= LIMIT + u64::from(vms) * LEAST_NETWORK_SHARE_BYTES, "{vms} {busy}: {total}");
            assert!(checks < 50, "idle VMs held {busy} of {vms} back for {checks} checks");
        }
    }
}

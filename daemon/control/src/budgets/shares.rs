//! Dividing what is left of a network budget among the ways into its running VMs, so that they cannot
//! pass it together between two looks.

use std::collections::HashMap;

use ramet_protocol::limits::LEAST_NETWORK_SHARE_BYTES;

/// How many times more goes to a way that has just been used.
const BUSY_WEIGHT: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Way {
    Device,
    Ports,
}

/// By the VM's process.
#[derive(Default)]
pub struct Shares(HashMap<(u32, Way), Share>);

#[derive(Default)]
struct Share {
    /// What it may move without being charged first.
    held: u64,
    /// Its counter at the last look.
    moved: u64,
    weight: u64,
}

impl Shares {
    /// The count at which a way is to stop. It has `moved` so much, and stops at `allowance` until it
    /// is told otherwise; so what it gives up now goes to the others only after its next look.
    pub fn allot(&mut self, key: (u32, Way), left: u64, moved: u64, allowance: Option<u64>) -> u64 {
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

    /// So that the first to ask does not take all.
    pub fn enter(&mut self, pid: u32) {
        self.0.extend(
            [Way::Device, Way::Ports].map(|way| ((pid, way), Share { weight: 1, ..Share::default() })),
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

    /// Each busy VM moves all that it may at once. Returns the looks until none is left, and the total.
    fn race(vms: u32, busy: u32) -> (u32, u64) {
        let (mut shares, mut charged) = (Shares::default(), 0);
        let mut counters = vec![(0, 0, Some(0)); vms as usize];
        for look in 1.. {
            for (pid, (read, moved, allowance)) in (0..).zip(&mut counters) {
                charged += *moved - std::mem::replace(read, *moved);
                let allowed =
                    shares.allot((pid, Way::Device), LIMIT.saturating_sub(charged), *moved, *allowance);
                *allowance = Some(allowed);
                *moved = if pid + busy >= vms { allowed } else { 0 };
            }
            if charged >= LIMIT {
                return (look, counters.iter().map(|(_, moved, _)| moved).sum());
            }
        }
        unreachable!()
    }

    #[test]
    fn vms_of_any_speed_pass_a_limit_by_at_most_a_least_share_each() {
        for (vms, busy) in [(1, 1), (2, 2), (50, 50), (50, 3), (10, 1)] {
            let (looks, total) = race(vms, busy);
            assert!(total <= LIMIT + u64::from(vms) * LEAST_NETWORK_SHARE_BYTES, "{vms} {busy}: {total}");
            assert!(looks < 50, "idle VMs held {busy} of {vms} back for {looks} looks");
        }
    }
}

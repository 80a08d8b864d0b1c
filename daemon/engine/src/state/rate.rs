//! A token bucket, which limits how often a guest may do something.

use std::time::Duration;

use ramet_protocol::limits::Rate;
use tokio::time::{Instant, sleep};

pub struct RateLimiter {
    rate: Rate,
    /// When the bucket will be full again.
    full_at: Instant,
}

impl RateLimiter {
    pub fn new(rate: Rate) -> Self {
        Self { rate, full_at: Instant::now() }
    }

    /// Takes a token, or returns how long it is until there is one.
    pub fn take(&mut self) -> Result<(), Duration> {
        let now = Instant::now();
        let interval = Duration::from_secs(1) / self.rate.per_second;
        let full_at = self.full_at.max(now) + interval;
        match (full_at - now).saturating_sub(interval * self.rate.burst) {
            Duration::ZERO => {
                self.full_at = full_at;
                Ok(())
            }
            delay => Err(delay),
        }
    }

    /// Waits for a token, and takes it.
    pub async fn acquire(&mut self) {
        while let Err(delay) = self.take() {
            sleep(delay).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_followed_by_the_rate_and_a_rest_saves_up_no_more_than_a_burst() {
        let mut limiter = RateLimiter::new(Rate { burst: 3, per_second: 2 });
        for _ in 0..2 {
            assert_eq!(
                [(); 4].map(|()| limiter.take()),
                [Ok(()), Ok(()), Ok(()), Err(Duration::from_millis(500))]
            );
            sleep(Duration::from_secs(60)).await;
        }
    }
}

//! Tracks the tunnels to and from a guest on which a client may be waiting for an answer. The network device
//! does the same for the connections that the guest makes through it.

use std::sync::{Arc, Mutex, Weak};

use ramet_base::locked;
use ramet_protocol::exchange::Exchange;
use ramet_protocol::limits::MAX_ANSWER_WAIT;
use tokio::time::Instant;

/// The open conversations of one VM's process.
#[derive(Default)]
pub struct Conversations(Mutex<Vec<Weak<Mutex<State>>>>);

/// Follows one connection, for as long as it lives.
pub struct Conversation(Arc<Mutex<State>>);

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Guest,
    Outside,
}

struct State {
    client: Side,
    exchange: Exchange,
    last_data: Instant,
    is_over: bool,
}

impl Conversations {
    pub fn begin(&self, client: Side) -> Conversation {
        let state =
            State { client, exchange: Exchange::default(), last_data: Instant::now(), is_over: false };
        let state = Arc::new(Mutex::new(state));
        let mut all = locked(&self.0);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&state));
        Conversation(state)
    }

    pub fn any_awaits_answer(&self) -> bool {
        locked(&self.0).iter().filter_map(Weak::upgrade).any(|state| {
            let state = locked(&state);
            !state.is_over && state.exchange.may_await_answer() && state.last_data.elapsed() < MAX_ANSWER_WAIT
        })
    }
}

impl Conversation {
    pub fn sent(&self, side: Side, bytes: &[u8]) {
        let mut state = locked(&self.0);
        state.last_data = Instant::now();
        if side == state.client {
            state.exchange.client_sent(bytes)
        } else {
            state.exchange.server_sent(bytes)
        }
    }

    /// An HTTP client that stops sending has left. Another may have only finished its request.
    pub fn ended(&self, side: Side) {
        let mut state = locked(&self.0);
        state.is_over |= side != state.client || state.exchange.is_http();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_request_waits_until_its_client_leaves_or_the_bound_has_passed() {
        let all = Conversations::default();
        let http = all.begin(Side::Outside);
        assert!(!all.any_awaits_answer());
        http.sent(Side::Outside, b"GET / HTTP/1.1\r\n\r\n");
        assert!(all.any_awaits_answer());
        http.ended(Side::Outside);
        assert!(!all.any_awaits_answer());

        let other = all.begin(Side::Guest);
        other.sent(Side::Guest, b"\x16hello");
        other.sent(Side::Outside, b"\x16hello");
        other.ended(Side::Guest);
        assert!(all.any_awaits_answer());
        tokio::time::advance(MAX_ANSWER_WAIT).await;
        assert!(!all.any_awaits_answer());
    }
}

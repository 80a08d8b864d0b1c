//! Opening connections to a guest's agent.

use std::io;
use std::time::Duration;

use futures_util::future::BoxFuture;
use ramet_base::host::TimeScale;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep};

pub(crate) type Reader = Box<dyn AsyncRead + Send + Sync + Unpin>;
pub(crate) type Writer = Box<dyn AsyncWrite + Send + Sync + Unpin>;

/// The pause between two tries to connect grows from the first of these to the second, on a real host.
const SHORTEST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// Opens streams to one guest's agent.
pub trait Connector: Send + Sync {
    /// One try. It fails while the agent does not listen, as during a boot.
    fn connect(&self) -> BoxFuture<'_, io::Result<Connection>>;
}

/// A stream on which the agent awaits a request. Dropping the writer ends that direction.
pub struct Connection {
    pub(crate) reader: Reader,
    pub(crate) writer: Writer,
}

impl Connection {
    pub fn new(
        reader: impl AsyncRead + Send + Sync + Unpin + 'static,
        writer: impl AsyncWrite + Send + Sync + Unpin + 'static,
    ) -> Self {
        Self { reader: Box::new(reader), writer: Box::new(writer) }
    }
}

/// Tries until the agent listens. If `give_up` returns true after a failed try, that try's error is returned.
pub(crate) async fn connect_until(
    connector: &dyn Connector,
    scale: TimeScale,
    give_up: impl Fn() -> bool,
) -> io::Result<Connection> {
    let began = Instant::now();
    loop {
        match connector.connect().await {
            // Each try takes time from the guest. This pause adds at most 2% to the wait.
            Err(_) if !give_up() => {
                sleep((began.elapsed() / 50).clamp(SHORTEST_PAUSE, scale.of(LONGEST_PAUSE))).await
            }
            connected => return connected,
        }
    }
}

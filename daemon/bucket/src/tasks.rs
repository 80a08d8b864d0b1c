//! A few requests at a time, which is what bounds the memory of a push or a pull.

use tokio::task::JoinSet;

use crate::{Error, Result};

const AT_ONCE: usize = 4;

/// A bounded set of running tasks. Dropping it cancels them.
#[derive(Default)]
pub(crate) struct Tasks(JoinSet<Result<()>>);

impl Tasks {
    /// Starts `task` once there is room for it. An error comes from an earlier task.
    pub async fn start(&mut self, task: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
        self.wait_until(AT_ONCE - 1).await?;
        self.0.spawn(task);
        Ok(())
    }

    pub async fn finish(mut self) -> Result<()> {
        self.wait_until(0).await
    }

    async fn wait_until(&mut self, left: usize) -> Result<()> {
        while self.0.len() > left {
            self.0.join_next().await.transpose().map_err(Error::local)?.transpose()?;
        }
        Ok(())
    }
}

//! Images and secrets: what a VM is made from.

use bytes::Bytes;
use futures_util::Stream;
use ramet_base::error::Result;
use ramet_base::progress::Progress;
use ramet_images::fetcher::Fetch;
use ramet_protocol::api::{Image, PullImage, Secret};

use super::Engine;
use crate::state::Pending;
use crate::storage::space;

impl Engine {
    /// The built-in images come first.
    pub fn list_images(&self) -> Result<Vec<Image>> {
        self.core.images.list()
    }

    /// It is cancelled if `progress` loses its client.
    pub fn pull_image(&self, request: PullImage, progress: Progress) -> Pending<'_, Image> {
        self.run(|core| async move { core.images.pull(request, space::for_image(&core), progress).await })
    }

    /// The first half of an import: receives an archive.
    pub async fn upload_image(&self, archive: impl Stream<Item = Result<Bytes>>) -> Result<Fetch> {
        self.core.images.upload(archive, space::for_image(&self.core)).await
    }

    /// The second half. Without a name, the image gets those in its archive.
    pub fn import_image(
        &self,
        upload: Fetch,
        name: Option<String>,
        progress: Progress,
    ) -> Pending<'_, Vec<Image>> {
        self.run(|core| async move { core.images.import(upload, name, &progress).await })
    }

    /// VMs that were made from it are not harmed. Returns its name as it is stored.
    pub fn delete_image(&self, name: &str) -> Pending<'_, String> {
        let name = name.to_owned();
        self.run(|core| async move { core.images.delete(name).await })
    }

    /// Their names, and no values.
    pub fn list_secrets(&self) -> Result<Vec<Secret>> {
        self.core.database.secrets()
    }

    /// Commands that start from now on get the new value.
    pub async fn set_secret(&self, name: &str, value: &str) -> Result<Secret> {
        self.core.database.store_secret(name, value).await
    }

    /// VMs that name it go on working without it.
    pub async fn delete_secret(&self, name: &str) -> Result<()> {
        self.core.database.remove_secret(name).await
    }
}

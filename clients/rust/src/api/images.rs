//! Images.

use std::io::Read;

use anyhow::Result;
use ramet_protocol::api::{DeletedImage, Image, ImageList, PullImage};

use crate::client::Client;
use crate::route::{Query, escape};
use crate::updates::{self, Updates};

impl Client {
    pub fn list_images(&self) -> Result<ImageList> {
        self.get("/v1/images")
    }

    pub fn pull_image(&self, request: &PullImage) -> Result<Updates<Image>> {
        Ok(Updates::new(self.send(updates::request("/v1/images/pull").json(request)?)?))
    }

    /// `archive` is from `docker save`, or an OCI archive.
    pub fn import_images(&self, name: Option<&str>, archive: impl Read) -> Result<Updates<ImageList>> {
        let route = format!("/v1/images/import{}", Query::default().with_each("name", name));
        let request = updates::request(&route).header("Content-Type", "application/x-tar");
        Ok(Updates::new(self.upload(request, archive)?))
    }

    pub fn delete_image(&self, name: &str) -> Result<DeletedImage> {
        self.delete(&format!("/v1/images/{}", escape(name)))
    }
}

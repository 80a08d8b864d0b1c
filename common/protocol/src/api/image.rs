//! The bodies of the image routes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The small built-in image, with a shell and BusyBox's tools.
pub const DEFAULT_IMAGE: &str = "default";
/// The built-in image with systemd and apt.
pub const DEBIAN_IMAGE: &str = "debian";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Image {
    pub name: String,
    /// The digest of its configuration. Null for `default`, and for `debian` until it is made.
    pub id: Option<String>,
    pub origin: ImageOrigin,
    /// What it takes on the host, once for all its names and VMs.
    pub size_bytes: u64,
    /// The smallest disk that holds it. Zero until it is made.
    pub min_disk_bytes: u64,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// What starts as a service in each of its VMs.
    pub entrypoint: Vec<String>,
    /// When it was stored here. RFC 3339, in UTC.
    pub created_at: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub enum ImageOrigin {
    BuiltIn,
    Pulled,
    /// It cannot be fetched again, and so is never evicted.
    #[default]
    Imported,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct ImageList {
    pub images: Vec<Image>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PullImage {
    /// An OCI reference, or `debian`.
    pub reference: String,
    /// Make `debian` anew from the mirror, instead of taking it from the user's cache.
    #[serde(default)]
    pub no_cache: bool,
    pub docker_credentials: Option<DockerCredentials>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct DeletedImage {
    pub name: String,
}

/// Used for one pull, in place of those in Docker's file, and never stored.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields, expecting = "a table with `registry`, `username` and `password`")]
pub struct DockerCredentials {
    /// The only registry that they are sent to.
    pub registry: String,
    pub username: String,
    pub password: String,
}

impl std::fmt::Debug for DockerCredentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "DockerCredentials for {}", self.registry)
    }
}

//! The settings that only the real host knows, on their way to a daemon in an emulated host.

use std::env;
use std::ffi::OsString;

use crate::config::bucket::BucketConfig;

const KEY: &str = "RAMET_OUTER_BUCKET_KEY";
const HOST_NAME: &str = "RAMET_OUTER_HOST_NAME";

/// The outer process's side: variables for the daemon's environment.
pub fn pass_on(bucket: &BucketConfig) -> [(OsString, OsString); 2] {
    [(KEY, &bucket.key), (HOST_NAME, &bucket.host_name)]
        .map(|(name, value)| (name.into(), value.clone().unwrap_or_default().into()))
}

/// The daemon's side. Call it before [`BucketConfig::complete`].
pub fn receive(bucket: &mut BucketConfig) {
    let variable = |name| env::var(name).ok().filter(|text| !text.is_empty());
    bucket.key = variable(KEY);
    bucket.host_name = bucket.host_name.take().or(variable(HOST_NAME));
}

//! A bucket without a service, for the tests of other crates.

use std::sync::Arc;

use ramet_bucket::object_store::ObjectStore;
use ramet_bucket::{Bucket, Key};

use super::buckets::Buckets;

impl Buckets {
    /// Puts `store` behind the daemon's own bucket. Panics if there is none, or if it has been used.
    pub fn use_store(&self, store: Arc<dyn ObjectStore>, key: Option<Key>) {
        let bucket = Bucket::new(store, self.own_location().unwrap().clone(), key, self.counters.clone());
        assert!(self.own.set(bucket).is_ok(), "the bucket is open already");
    }
}

//! Which bucket a request means, and whose credentials it goes with.

use futures_util::future::BoxFuture;
use ramet_base::error::{Error, Result};
use ramet_base::outbound::Client;
use ramet_bucket::object_store::client::{HttpClient, HttpError, HttpRequest, HttpResponse, HttpService};
use ramet_bucket::{Bucket, Key, Location, Role, s3};
use ramet_protocol::api::BucketAccess;

use super::buckets::Buckets;
use crate::clean::Trust;

#[derive(Debug)]
struct Routed(Client);

impl HttpService for Routed {
    fn call<'a: 'b, 'b>(
        &'a self,
        mut request: HttpRequest,
    ) -> BoxFuture<'b, Result<HttpResponse, HttpError>> {
        HttpService::call(self.0.route(&mut request), request)
    }
}

impl Buckets {
    /// The one in `config.toml`, the only one that keeps leases: a later wake has no client to ask for credentials.
    pub async fn own_bucket(&self) -> Result<Bucket> {
        let open = async || self.open_bucket(self.own_location()?.clone(), BucketAccess::default()).await;
        self.own.get_or_try_init(open).await.cloned()
    }

    pub(crate) fn own_location(&self) -> Result<&Location> {
        let none =
            || Error::bad_request("the daemon has no bucket of its own; set bucket.url in its config.toml");
        self.config.bucket.url.as_ref().ok_or_else(none)
    }

    pub async fn bucket_at(&self, url: Option<&str>, given: BucketAccess) -> Result<Bucket> {
        self.bucket(url.map(str::parse).transpose()?, given).await
    }

    pub async fn bucket(&self, location: Option<Location>, given: BucketAccess) -> Result<Bucket> {
        let location = location.map_or_else(|| self.own_location().cloned(), Ok)?;
        if Some(&location) == self.config.bucket.url.as_ref() && given == BucketAccess::default() {
            return self.own_bucket().await;
        }
        self.open_bucket(location, given).await
    }

    async fn open_bucket(&self, location: Location, given: BucketAccess) -> Result<Bucket> {
        let config = &self.config.bucket;
        let is_elsewhere = self.is_elsewhere(&location, &given);
        let access = if is_elsewhere {
            given
        } else {
            self.described(&location).or(given).or(BucketAccess::from_env())
        };
        let key = access.key.as_ref().or(config.key.as_ref()).filter(|key| !key.is_empty());
        let key = key.map(|key| Key::new(key)).transpose()?;
        let http = HttpClient::new(Routed(self.outbound.client().await?));
        let role = (config.instance_role && !is_elsewhere).then(Role::from_env);
        let store = s3::connect(&location, &access, role.as_ref(), http)?;
        Ok(Bucket::new(store, location, key, self.counters.clone()))
    }

    /// What `config.toml` says, if it is of this bucket.
    fn described(&self, location: &Location) -> BucketAccess {
        let config = &self.config.bucket;
        let is_described = config.url.as_ref().is_none_or(|own| own.bucket() == location.bucket());
        if is_described { config.access() } else { BucketAccess::default() }
    }

    /// Whether a client has chosen another service, which gets none of the daemon's credentials or trust.
    fn is_elsewhere(&self, location: &Location, given: &BucketAccess) -> bool {
        self.described(location).endpoint.is_none()
            && given.endpoint.is_some()
            && given.endpoint != BucketAccess::from_env().endpoint
    }

    /// Only the daemon's own key proves anything: a client's may have come with the snapshot.
    pub fn trust_in(&self, bucket: &Bucket, given: &BucketAccess) -> Trust {
        let config = &self.config.bucket;
        let has_own_key = bucket.is_encrypted() && (given.key.is_none() || given.key == config.key);
        let is_own =
            config.url.as_ref() == Some(bucket.location()) && !self.is_elsewhere(bucket.location(), given);
        if config.trusted.map_or(has_own_key, |trusted| trusted && (is_own || has_own_key)) {
            Trust::Trusted
        } else {
            Trust::Untrusted
        }
    }
}

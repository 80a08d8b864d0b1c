//! Sending and fetching what a folder holds, be it a snapshot's or a VM's.

use std::path::PathBuf;
use std::sync::Arc;

use ramet_base::blocking;
use ramet_base::error::{Error, Result};
use ramet_bucket::{Bucket, ObjectName, Push};
use ramet_protocol::api::{Code, VmId, VmState};
use ramet_snapshot::{Folder, Layer, LayerRecord, Outline};
use ramet_store::Settings;

use super::buckets::Buckets;
use crate::clean::Trust;
use crate::incoming::{Checked, Incoming};
use crate::outgoing::Outgoing;

/// What the bucket says of a state.
pub struct Offer<'a> {
    pub vm: &'a VmId,
    pub outline: &'a Outline,
    pub settings: &'a Settings,
    pub data_bytes: u64,
}

fn is_same(one: &LayerRecord, other: &LayerRecord) -> bool {
    (one.hash, one.length, one.pages) == (other.hash, other.length, other.pages)
}

/// A copy that has rotted here must not spoil the good one in the bucket.
fn is_intact(layer: &Layer) -> bool {
    layer.read_all(|_, _| Ok(())).is_ok_and(|hash| layer.record().hash.is_some_and(|known| *known == hash))
}

impl Buckets {
    /// `vm` is the one whose state it is, or was.
    pub async fn send_state(&self, push: &Push, vm: &VmId, content: &Outgoing) -> Result<ObjectName> {
        let earlier = self.database.pushed_layers(vm, &push.bucket().location().to_string())?;
        let earlier: Vec<_> = earlier.iter().filter_map(|name| ObjectName::parse(name)).collect();
        let state = push.send(&content.outline, &content.layers, &earlier).await?;
        self.remember_layers(push.bucket(), vm, &content.outline).map(|()| state)
    }

    pub fn remember_layers(&self, bucket: &Bucket, vm: &VmId, outline: &Outline) -> Result<()> {
        let names: Vec<_> = bucket.layer_names(outline).iter().map(ToString::to_string).collect();
        self.database.set_pushed_layers(vm, &bucket.location().to_string(), &names)
    }

    /// A layer that is on this host already is shared, and not fetched. `check_fits` is awaited first if the
    /// state is untrusted.
    pub async fn fetch_state(
        &self,
        bucket: &Bucket,
        offer: Offer<'_>,
        trust: Trust,
        check_fits: impl Future<Output = Result<()>>,
    ) -> Result<Checked> {
        if trust == Trust::Untrusted {
            check_fits.await?;
        }
        let home = self.home.clone();
        let folders = self.kindred_folders(offer.vm)?;
        let outline = offer.outline.clone();
        let settings = offer.settings.clone();
        let data_bytes = offer.data_bytes;
        let (incoming, missing) = blocking(move || {
            let mut incoming = Incoming::begin(&home, &outline, &settings, data_bytes, trust)?;
            // A folder that has gone or changed meanwhile only has nothing to give.
            let captures =
                folders.iter().filter_map(|dir| Folder::open(dir).and_then(|folder| folder.load()).ok());
            let mut here: Vec<Arc<Layer>> =
                captures.flat_map(|capture| capture.layers().cloned().collect::<Vec<_>>()).collect();
            let mut missing = Vec::new();
            for (index, wanted) in outline.layers().enumerate() {
                match here.iter().find(|layer| is_same(&layer.record(), wanted)).cloned() {
                    Some(layer) if is_intact(&layer) => {
                        here.retain(|other| other.id() != layer.id());
                        incoming.share(index, &layer)?;
                    }
                    _ => missing.push((index, wanted.clone())),
                }
            }
            Ok((Arc::new(incoming), missing))
        })
        .await?;
        let pull = async {
            for (index, layer) in missing {
                let incoming = incoming.clone();
                let write = move |offset, bytes: &[u8]| {
                    incoming
                        .write_pages(index, offset, bytes)
                        .map_err(|error| ramet_bucket::Error::Receiver(error.into()))
                };
                bucket.pull_layer(&layer, write).await?;
            }
            Ok(())
        };
        let pulled = tokio::select! {
        pulled = pull => pulled,
        // A transfer may take longer than a shutdown should.
        () = self.closing.begun() => Err(Error::new(Code::ShuttingDown, "the daemon is shutting down")),
        };
        blocking(move || {
            pulled?;
            Arc::into_inner(incoming).ok_or_else(|| Error::internal("a write is still under way"))?.finish()
        })
        .await
    }

    fn kindred_folders(&self, vm: &VmId) -> Result<Vec<PathBuf>> {
        let own = self.database.vm(vm.as_str())?.filter(|vm| vm.state != VmState::Running);
        let snapshots = self.database.kindred_snapshots(vm)?;
        let snapshots = snapshots.iter().map(|id| self.home.snapshot(id));
        Ok(own.map(|vm| self.home.vm_paths(&vm.folder).dir).into_iter().chain(snapshots).collect())
    }
}

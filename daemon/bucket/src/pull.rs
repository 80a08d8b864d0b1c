//! Fetching a layer's pages.

use std::sync::Arc;

use ramet_snapshot::{LayerRecord, PAGE_SIZE};

use crate::tasks::Tasks;
use crate::tree::{Kind, PAGE, Place, SEGMENT_PAGES};
use crate::{Bucket, Result, blocking};

impl Bucket {
    /// Gives `write` each offset and its bytes, in any order and on threads that may block. They lie
    /// within the layer, and none comes twice. The caller then checks the layer's hash.
    pub async fn pull_layer(
        &self,
        layer: &LayerRecord,
        write: impl Fn(u64, &[u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        let write = Arc::new(write);
        let length = layer.length;
        let mut tasks = Tasks::default();
        for (number, name) in self.layer(self.layer_name(layer)).await?.segments {
            let segment = self.segment(name).await?;
            let offset =
                move |place: &Place| (u64::from(number) * SEGMENT_PAGES + u64::from(place.page)) * PAGE_SIZE;
            let mut places = vec![Vec::new(); segment.chunks.len()];
            for (place, _) in segment.pages() {
                if offset(&place) >= length {
                    return Err(self.damaged(&Kind::Segment.path(name), "has pages outside its layer"));
                }
                places[usize::from(place.chunk)].push(place);
            }
            for (places, (name, pages)) in places.into_iter().zip(segment.chunks) {
                let bucket = self.clone();
                let write = write.clone();
                let scatter = move |data: Vec<u8>| {
                    let continues =
                        |one: &Place, next: &Place| (one.page + 1, one.slot + 1) == (next.page, next.slot);
                    places.chunk_by(continues).try_for_each(|run| {
                        let count = (length - offset(&run[0])).min((run.len() * PAGE) as u64) as usize;
                        write(offset(&run[0]), &data[usize::from(run[0].slot) * PAGE..][..count])
                    })
                };
                let fetch = async move {
                    let data = bucket.chunk(name, pages).await?;
                    blocking(move || scatter(data)).await
                };
                tasks.start(fetch).await?;
            }
        }
        tasks.finish().await
    }
}

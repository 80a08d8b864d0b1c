use ramet_bucket::object_store::ObjectStoreExt;
use ramet_protocol::api::{
    BucketAccess, DeleteFromBucket, PullSnapshot, PulledSnapshot, PushSnapshot, Pushed, UseBucket,
};
use ramet_snapshot::{Draft, merge};

use super::*;

impl Host {
    async fn push(&self, id: &SnapshotId, resend: bool) -> Pushed {
        let request = PushSnapshot { resend, ..PushSnapshot::default() };
        self.engine.push_snapshot(id.as_str(), request).await.unwrap()
    }

    async fn pull(&self, id: &SnapshotId) -> Result<PulledSnapshot> {
        self.engine.pull_snapshot(PullSnapshot { url: Some(id.to_string()), ..PullSnapshot::default() }).await
    }

    async fn assert_pulls(&self, id: &SnapshotId, from: &Host) -> PulledSnapshot {
        let pulled = self.pull(id).await.unwrap();
        assert_eq!(fingerprint(&self.core.home.snapshot(id)), fingerprint(&from.core.home.snapshot(id)));
        pulled
    }
}

#[tokio::test]
async fn only_what_is_missing_travels_even_after_layers_were_merged() {
    let objects = Arc::new(InMemory::new());
    let [from, to, fresh] = [(); 3].map(|()| Host::on(&objects, KEY, ""));
    let vm = from.add_vm();
    let base = memory("base", 9);
    let changed = on_top(base.clone(), 100, &seeded("change", 1 << 20));
    let ids: Vec<_> = changed.layers().iter().map(|layer| layer.id()).collect();
    let merged =
        changed.with_replacement(&ids, merge::merge(&changed, &ids, Draft::in_ram(PAGES).unwrap()).unwrap());
    let [base, changed, merged] = [base, changed, merged].map(|memory| from.add_snapshot(&vm, memory));

    for (id, mebibytes) in [(&base, 9), (&changed, 1), (&changed, 0), (&merged, 0)] {
        assert_eq!(from.push(id, false).await.sent_bytes / MIB, mebibytes);
    }
    assert_eq!(to.assert_pulls(&base, &from).await.received_bytes / MIB, 9);
    assert_eq!(to.assert_pulls(&changed, &from).await.received_bytes / MIB, 1);
    fresh.assert_pulls(&merged, &from).await;
}

#[tokio::test]
async fn a_key_hides_the_content_and_is_what_earns_trust() {
    let secret = seeded("secret", 4096);
    for key in [None, KEY] {
        let objects = Arc::new(InMemory::new());
        let [from, to] = [(); 2].map(|()| Host::on(&objects, key, ""));
        let id = from.add_snapshot(&from.add_vm(), memory("secret", 1));
        from.push(&id, false).await;
        let mut is_readable = false;
        for object in all(&objects).await {
            let bytes = objects.get(&object.location).await.unwrap().bytes().await.unwrap();
            is_readable |= bytes.windows(32).any(|window| window == &secret[..32]);
        }
        assert_eq!(is_readable, key.is_none());
        to.assert_pulls(&id, &from).await;
        assert_eq!(
            to.core.database.require_snapshot(id.as_str()).unwrap().settings.secrets.is_empty(),
            key.is_none()
        );

        let stranger = Host::on(&objects, Some(&"x".repeat(32)), "");
        let words = if key.is_some() { "another key" } else { "is not encrypted" };
        assert_refused(stranger.pull(&id).await, Code::BadRequest, words);
    }
}

#[tokio::test]
async fn no_cut_or_altered_object_gets_in_and_a_resend_mends_it() {
    for key in [None, KEY] {
        let objects = Arc::new(InMemory::new());
        let [from, to] = [(); 2].map(|()| Host::on(&objects, key, ""));
        let id = from.add_snapshot(&from.add_vm(), memory("damage", 1));
        from.push(&id, false).await;
        for object in all(&objects).await.iter().filter(|object| object.location.extension().is_none()) {
            let whole = objects.get(&object.location).await.unwrap().bytes().await.unwrap();
            let mut altered = whole.to_vec();
            altered[whole.len() / 2] ^= 1;
            for bad in [whole[..whole.len() - 1].to_vec(), altered] {
                objects.put(&object.location, bad.into()).await.unwrap();
                assert_refused(to.pull(&id).await, Code::Damaged, object.location.as_ref());
                to.assert_nothing_stored();
            }
            from.push(&id, true).await;
        }
        to.assert_pulls(&id, &from).await;
    }
}

#[tokio::test]
async fn a_prune_keeps_just_what_is_still_named() {
    let objects = Arc::new(InMemory::new());
    let [from, to] = [(); 2].map(|()| Host::on(&objects, None, ""));
    let vm = from.add_vm();
    let base = memory("base", 2);
    let changed = on_top(base.clone(), 5000, &seeded("change", 1 << 20));
    let [base, changed] = [base, changed].map(|memory| from.add_snapshot(&vm, memory));
    from.push(&base, false).await;
    from.push(&changed, false).await;
    let delete_and_prune = async |id: &SnapshotId| {
        let request = DeleteFromBucket { id: id.to_string(), url: None, access: BucketAccess::default() };
        from.engine.delete_from_bucket(request).await.unwrap();
        let pruned = from.engine.prune_bucket(UseBucket::default()).await.unwrap();
        (pruned.deleted_bytes / MIB, pruned.kept_bytes / MIB)
    };
    assert_eq!(delete_and_prune(&changed).await, (1, 2));
    assert_refused(to.pull(&changed).await, Code::SnapshotNotFound, "ramet bucket list");
    to.assert_pulls(&base, &from).await;
    assert_eq!(delete_and_prune(&base).await, (2, 0));
    assert_eq!(all(&objects).await.len(), 1);
}

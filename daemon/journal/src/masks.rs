//! The mask for each VM's secrets.

use std::collections::BTreeMap;

use ramet_base::error::Error;
use ramet_base::mask::Mask;
use ramet_protocol::api::{Event, EventDetails};
use ramet_store::VmRecord;
use tracing::warn;

use crate::journal::Journal;

impl Journal {
    /// For the secrets that this VM has now.
    pub fn mask(&self, vm: &VmRecord) -> Mask {
        match self.database.secret_values(&vm.settings.secrets) {
            Ok(values) => self.mask_with(vm, &values),
            Err(error) => hide_all(vm, &error),
        }
    }

    /// As [`Self::mask`], for a caller that has read the secrets' values already.
    pub fn mask_with(&self, vm: &VmRecord, values: &BTreeMap<String, String>) -> Mask {
        if vm.settings.secrets.is_empty() {
            return Mask::default();
        }
        match self.database.former_values(&vm.settings.secrets) {
            Ok(former) => Mask::new(values.values().map(String::as_str), former),
            Err(error) => hide_all(vm, &error),
        }
    }

    /// As [`Self::mask`], by id. What is no VM, or no longer one, has no secrets.
    pub fn mask_by_id(&self, id: &str) -> Mask {
        match self.database.vm(id) {
            Ok(vm) => vm.map(|vm| self.mask(&vm)).unwrap_or_default(),
            Err(_) => Mask::hiding_all(),
        }
    }

    /// Masks each field that a user or a guest can choose. Call it before the message is cut.
    pub(crate) fn mask_event(&self, event: &mut Event) {
        let EventDetails { name, command, user, .. } = &mut event.details;
        let texts: Vec<_> = [&mut event.message, name, command, user].into_iter().flatten().collect();
        if !texts.is_empty() {
            let mask = self.mask_by_id(&event.subject);
            for text in texts {
                *text = mask.apply(text);
            }
        }
    }
}

fn hide_all(vm: &VmRecord, error: &Error) -> Mask {
    warn!("cannot read the secrets of {}, so all its text is masked: {error}", vm.id);
    Mask::hiding_all()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ramet_store::Database;
    use ramet_store::samples::vm;

    use super::*;

    const KEY: &str = "-----BEGIN KEY-----\nMIIEvQIBADANBg\nab==\n-----END KEY-----\n";

    #[tokio::test]
    async fn a_value_stays_masked_after_it_is_replaced_or_deleted_and_only_for_its_own_vms() {
        let home = tempfile::tempdir().unwrap();
        let first = Database::open(home.path()).unwrap();
        for value in ["first\n", KEY, "third"] {
            first.store_secret("TOKEN", value).await.unwrap();
        }
        first.remove_secret("TOKEN").await.unwrap();
        drop(first);

        let journal = Journal::new(Arc::new(Database::open(home.path()).unwrap()), Vec::new());
        let mut holder = vm("holder");
        holder.settings.secrets.push("TOKEN".into());
        let text = "é first, MIIEvQIBADANBg, third";
        assert_eq!(journal.mask(&holder).apply(text), "é ***, ***, ***");
        assert_eq!(journal.mask(&vm("other")).apply(text), text);
    }
}

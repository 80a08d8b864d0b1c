//! Finding out how a service treats conditional writes, on which leases depend.
//!
//! Each probe has an object of its own. On a shared one, daemons that start together would spoil each
//! other's ETags, and SeaweedFS keeps contending writers waiting for many seconds.

use object_store::{PutMode, UpdateVersion};

use crate::{Bucket, Error, Result, random};

const CONTENT: &[u8] = b"A test of conditional writes. It can be deleted.";

/// How a service wants an ETag in `If-Match`.
#[derive(Clone, Copy)]
pub(crate) enum TagForm {
    /// As the service gave it, which is in quotes.
    Verbatim,
    /// Some versions of Ceph, as behind DigitalOcean Spaces, refuse the quotes that they sent.
    Unquoted,
}

impl TagForm {
    pub fn if_match(self, tag: Option<&str>) -> PutMode {
        let tag = match self {
            Self::Verbatim => tag,
            Self::Unquoted => tag.map(|tag| tag.trim_matches('"')),
        };
        PutMode::Update(UpdateVersion { e_tag: tag.map(str::to_owned), version: None })
    }
}

impl Bucket {
    /// Fails unless the service can keep leases. One that ignores a condition would let two hosts hold
    /// one lease, and one that refuses a true condition would let no lease change.
    pub async fn check_conditions(&self) -> Result<()> {
        self.tag_form().await.map(drop)
    }

    /// Probes the service at the first call.
    pub(crate) async fn tag_form(&self) -> Result<TagForm> {
        let probe = async || {
            self.prepare().await?;
            let path = format!("probes/{:032x}", u128::from_le_bytes(random()?));
            let form = self.probe(&path).await;
            // Credentials that may not delete can still keep leases.
            let _ = self.delete(&path).await;
            form
        };
        self.tag_form.get_or_try_init(probe).await.copied()
    }

    async fn probe(&self, path: &str) -> Result<TagForm> {
        let is_written =
            async |mode| Ok::<_, Error>(self.put_bytes(path, CONTENT.into(), mode).await?.is_some());
        let ignores = || self.keeps_no_leases("ignores If-None-Match or If-Match");
        is_written(PutMode::Overwrite).await?;
        if is_written(PutMode::Create).await? {
            return Err(ignores());
        }
        let tag = self.get_bytes(path, CONTENT.len()).await?.and_then(|(_, tag)| tag);
        let tag = tag.ok_or_else(|| self.keeps_no_leases("gives no ETag"))?;
        for form in [TagForm::Verbatim, TagForm::Unquoted] {
            if is_written(form.if_match(Some(&tag))).await? {
                let wrong = form.if_match(Some(&format!("\"{:032}\"", 0)));
                return if is_written(wrong).await? { Err(ignores()) } else { Ok(form) };
            }
        }
        Err(self.keeps_no_leases("refuses If-Match with the right ETag"))
    }

    pub(crate) fn keeps_no_leases(&self, fault: &str) -> Error {
        Error::Misused(format!("the service behind {} {fault}, so it cannot keep leases", self.location()))
    }
}

//! Finding out how a service treats conditional writes, on which leases depend.
//!
//! The probe writes the prefix's marker over itself, so it does no harm whatever the service does.

use object_store::{PutMode, UpdateVersion};

use crate::bucket::{MARKER, MAX_MARKER_BYTES};
use crate::{Bucket, Error, Result};

/// Where an ETag is no hash of the content, another daemon's probe changes it and spoils a round.
const ROUNDS: usize = 5;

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
            self.expect_refusal(PutMode::Create).await?;
            let form = self.accepted_form().await?;
            self.expect_refusal(form.if_match(Some(&format!("\"{:032}\"", 0)))).await?;
            Ok(form)
        };
        self.tag_form.get_or_try_init(probe).await.copied()
    }

    async fn expect_refusal(&self, false_condition: PutMode) -> Result<()> {
        if self.write_marker(false_condition).await? {
            return Err(self.keeps_no_leases("ignores If-None-Match or If-Match"));
        }
        Ok(())
    }

    async fn accepted_form(&self) -> Result<TagForm> {
        let mut refused = None;
        for _ in 0..ROUNDS {
            let Some((_, tag)) = self.get_bytes(MARKER, MAX_MARKER_BYTES).await? else { continue };
            let tag = tag.ok_or_else(|| self.keeps_no_leases("gives no ETag"))?;
            if refused.as_ref() == Some(&tag) {
                return Err(self.keeps_no_leases("refuses If-Match with the right ETag"));
            }
            for form in [TagForm::Verbatim, TagForm::Unquoted] {
                if self.write_marker(form.if_match(Some(&tag))).await? {
                    return Ok(form);
                }
            }
            refused = Some(tag);
        }
        Err(Error::Unavailable(format!("{}/{MARKER} keeps changing; try again", self.location())))
    }

    pub(crate) fn keeps_no_leases(&self, fault: &str) -> Error {
        Error::Misused(format!("the service behind {} {fault}, so it cannot keep leases", self.location()))
    }
}

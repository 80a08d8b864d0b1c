//! The names of stored images. Several can have one id, and then share its file.

use ramet_base::error::Result;
use ramet_protocol::api::ImageOrigin;
use ramet_protocol::fetch::ImageConfig;
use rusqlite::Row;
use serde::{Deserialize, Serialize};

use crate::columns::{from_json, to_json};
use crate::database::Database;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ImageRecord {
    pub name: String,
    pub id: String,
    pub details: Details,
    /// The size of its file system, which is mostly holes.
    pub size_bytes: u64,
    pub created_at: String,
}

/// Stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Details {
    pub origin: ImageOrigin,
    /// What its registry knows it by, wherever its tag has moved.
    pub digest: Option<String>,
    pub config: ImageConfig,
}

pub(crate) fn read(row: &Row) -> rusqlite::Result<ImageRecord> {
    Ok(ImageRecord {
        name: row.get("name")?,
        id: row.get("id")?,
        details: from_json(row, "config")?,
        size_bytes: row.get("size_bytes")?,
        created_at: row.get("created_at")?,
    })
}

impl Database {
    pub fn image(&self, name: &str) -> Result<Option<ImageRecord>> {
        Ok(self.rows("SELECT * FROM images WHERE name = ?", [name], read)?.pop())
    }

    pub fn images_with_id(&self, id: &str) -> Result<Vec<ImageRecord>> {
        self.rows("SELECT * FROM images WHERE id = ? ORDER BY name", [id], read)
    }

    /// Oldest first.
    pub fn images(&self) -> Result<Vec<ImageRecord>> {
        self.rows("SELECT * FROM images ORDER BY created_at, name", [], read)
    }

    /// Each takes the place of any image of its name.
    pub fn put_images(&self, images: &[ImageRecord]) -> Result<()> {
        self.write(|connection| {
            for image in images {
                let row =
                    (&image.name, &image.id, to_json(&image.details)?, image.size_bytes, &image.created_at);
                connection.execute("REPLACE INTO images VALUES (?, ?, ?, ?, ?)", row)?;
            }
            Ok(())
        })
    }

    pub fn delete_images(&self, images: &[ImageRecord]) -> Result<()> {
        self.write(|connection| {
            for image in images {
                connection.execute("DELETE FROM images WHERE name = ?", [&image.name])?;
            }
            Ok(())
        })
    }
}

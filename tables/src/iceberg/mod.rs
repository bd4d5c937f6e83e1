//! The files of Iceberg's format 2, as bytes: table metadata, manifest lists, manifests and position delete files.
//!
//! Only Siltlog writes its tables, so the decoders read only what the encoders write. Each kind of file carries a
//! checksum that other readers ignore, because a damaged path or count could make a sweep delete a live file.
//!
//! Invariant: nothing here does I/O, reads a clock or draws a random number, and equal inputs give equal bytes.

mod avro;
mod deletes;
mod manifest;
mod manifest_list;
mod metadata;
mod metrics;
mod partition;
mod schema;
mod snapshots;
#[cfg(test)]
mod tests;

pub(crate) use deletes::{decode_deletes, encode_deletes};
pub(crate) use manifest::{EntryStatus, ManifestContent, ManifestEncoder, ManifestEntry, decode_manifest};
pub(crate) use manifest_list::{ManifestFile, decode_manifest_list, encode_manifest_list};
pub use metadata::TableMetadata;
pub(crate) use metadata::{MetadataError, MetadataUpdate};
pub(crate) use metrics::Metrics;
pub use schema::Schema;
pub use snapshots::{Operation, Snapshot};

/// Says why stored bytes are not what Siltlog wrote.
pub(crate) type Malformed = &'static str;

const WRONG_CHECKSUM: Malformed = "its checksum is wrong";
/// The name under which a file holds its CRC-32, as eight hexadecimal digits.
const CHECKSUM_KEY: &str = "siltlog.checksum";

fn checksum<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut crc = flate2::Crc::new();
    pieces.into_iter().for_each(|piece| crc.update(piece));
    format!("{:08x}", crc.sum())
}

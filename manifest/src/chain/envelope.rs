//! The wrapping of stored metadata: magic, format version, length, two checksums, then a Protocol Buffers message.
//!
//! The header has a checksum of its own, so that a damaged version is not taken for a newer one, nor a damaged length
//! acted on.

use bytes::{BufMut, Bytes};
use crc_fast::crc32_iscsi as crc32c;

use crate::ManifestError;

pub const COMMIT_MAGIC: [u8; 4] = *b"SLCM";
pub(crate) const CHECKPOINT_MAGIC: [u8; 4] = *b"SLCP";
pub(crate) const PARCEL_MAGIC: [u8; 4] = *b"SLPA";
pub(crate) const PEER_MAGIC: [u8; 4] = *b"SLPM";
pub(crate) const FORMAT_VERSION: u32 = 1;
const HEADER_BYTES: usize = 24;

pub fn seal(magic: [u8; 4], message: &impl prost::Message) -> Bytes {
    let mut bytes = vec![0; HEADER_BYTES];
    message.encode(&mut bytes).expect("a Vec has room");
    let (header, body) = bytes.split_at_mut(HEADER_BYTES);
    let (mut fields, _) = header.split_at_mut(HEADER_BYTES - 4);
    fields.put_slice(&magic);
    fields.put_u32(FORMAT_VERSION);
    fields.put_u64(body.len() as u64);
    fields.put_u32(crc32c(body));
    let header_crc = crc32c(&header[..HEADER_BYTES - 4]);
    header[HEADER_BYTES - 4..].copy_from_slice(&header_crc.to_be_bytes());
    bytes.into()
}

/// How long the envelope is, from its first bytes.
pub fn size_bytes(key: &str, magic: [u8; 4], bytes: &[u8]) -> Result<u64, ManifestError> {
    if bytes.len() < HEADER_BYTES {
        return Err(corrupt(key, "it is cut short"));
    }
    if bytes[..4] != magic {
        return Err(corrupt(key, "it does not begin as such an object does"));
    }
    if crc32c(&bytes[..20]) != word(bytes, 20) {
        return Err(corrupt(key, "its header fails its checksum"));
    }
    match word(bytes, 4) {
        FORMAT_VERSION => {
            Ok((u64::from(word(bytes, 8)) << 32 | u64::from(word(bytes, 12))).saturating_add(HEADER_BYTES as u64))
        }
        version => Err(ManifestError::Upgrade { key: key.to_owned(), what: format!("format version {version}") }),
    }
}

/// Reads the message. Bytes after the envelope are left alone.
pub fn open<M: prost::Message + Default>(key: &str, magic: [u8; 4], bytes: &[u8]) -> Result<M, ManifestError> {
    let end = size_bytes(key, magic, bytes)?;
    let body = bytes.get(HEADER_BYTES..end as usize).ok_or_else(|| corrupt(key, "it is cut short"))?;
    if crc32c(body) != word(bytes, 16) {
        return Err(corrupt(key, "it fails its checksum"));
    }
    M::decode(body).map_err(|error| corrupt(key, error))
}

pub fn corrupt(key: &str, why: impl ToString) -> ManifestError {
    ManifestError::Corrupt { key: key.to_owned(), why: why.to_string() }
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(bytes[at..at + 4].try_into().expect("the slice has four bytes"))
}

//! The wrapping of stored metadata: magic, version, length, two checksums, then a Protocol Buffers message.
//!
//! The version of a stored object is the store's format level. Messages between peers have a version of their own, so
//! that raising one leaves the other alone.
//!
//! The header has a checksum of its own, so that a damaged version is not taken for a newer one, nor a damaged length
//! acted on.

use bytes::{BufMut, Bytes};
use crc_fast::crc32_iscsi as crc32c;

use crate::ManifestError;
use crate::state::{Contradiction, FormatLevel};

pub const COMMIT_MAGIC: [u8; 4] = *b"SLCM";
pub(crate) const CHECKPOINT_MAGIC: [u8; 4] = *b"SLCP";
pub(crate) const PARCEL_MAGIC: [u8; 4] = *b"SLPA";
pub(crate) const PEER_MAGIC: [u8; 4] = *b"SLPM";
pub(crate) const PEER_VERSION: u32 = 1;
const HEADER_BYTES: usize = 24;

pub fn seal(magic: [u8; 4], version: u32, message: &impl prost::Message) -> Bytes {
    let mut bytes = vec![0; HEADER_BYTES];
    message.encode(&mut bytes).expect("a Vec has room");
    let (header, body) = bytes.split_at_mut(HEADER_BYTES);
    let (mut fields, _) = header.split_at_mut(HEADER_BYTES - 4);
    fields.put_slice(&magic);
    fields.put_u32(version);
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
    let newest = if magic == PEER_MAGIC { PEER_VERSION } else { FormatLevel::NEWEST.0 };
    if version(bytes) > newest {
        return Err(ManifestError::Upgrade { key: key.to_owned(), what: format!("format level {}", version(bytes)) });
    }
    Ok((u64::from(word(bytes, 8)) << 32 | u64::from(word(bytes, 12))).saturating_add(HEADER_BYTES as u64))
}

/// Of an envelope whose header has been checked.
pub fn version(bytes: &[u8]) -> u32 {
    word(bytes, 4)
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

/// The error for an object that passes its checksums, and that the state cannot take.
pub fn rejected(key: &str, why: Contradiction) -> ManifestError {
    match why {
        Contradiction::UNKNOWN_KIND => ManifestError::Upgrade { key: key.to_owned(), what: why.to_string() },
        why => corrupt(key, why),
    }
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(bytes[at..at + 4].try_into().expect("the slice has four bytes"))
}

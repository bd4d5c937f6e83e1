//! The wrapping of stored metadata: magic, version, length, two checksums, then a Protocol Buffers message.
//!
//! The version of a stored object is the store's format level. Messages between peers have a version of their own, so
//! that raising one leaves the other alone.
//!
//! The header has a checksum of its own, so that a damaged version is not taken for a newer one, nor a damaged length
//! acted on.

use bytes::{BufMut, Bytes};
use crc_fast::crc32_iscsi as crc32c;
use siltlog_metadata::{Contradiction, FormatLevel};

use crate::error::ManifestError;

pub const COMMIT_MAGIC: [u8; 4] = *b"SLCM";
pub(crate) const CHECKPOINT_MAGIC: [u8; 4] = *b"SLCP";
/// Begins an object in the inbox.
pub const SUBMISSION_BATCH_MAGIC: [u8; 4] = *b"SLPA";
/// Begins a message between nodes.
pub const PEER_MAGIC: [u8; 4] = *b"SLPM";
pub const PEER_VERSION: u32 = 1;
const HEADER_BYTES: usize = 24;

/// Wraps `message` in an envelope.
pub fn encode(magic: [u8; 4], version: u32, message: &impl prost::Message) -> Bytes {
    encode_with(magic, version, |bytes| message.encode(bytes).expect("a Vec has room"))
}

/// Wraps the message that `append` adds to a buffer in an envelope.
pub(crate) fn encode_with(magic: [u8; 4], version: u32, append: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut bytes = vec![0; HEADER_BYTES];
    append(&mut bytes);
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

/// Checks the header at the start of `bytes`, and returns the size of the whole envelope.
pub fn size_bytes(key: &str, magic: [u8; 4], bytes: &[u8]) -> Result<u64, ManifestError> {
    if bytes.len() < HEADER_BYTES {
        return Err(corrupt(key, "it is cut short"));
    }
    if bytes[..4] != magic {
        return Err(corrupt(key, "it does not begin as such an object does"));
    }
    if crc32c(&bytes[..20]) != u32_at(bytes, 20) {
        return Err(corrupt(key, "its header fails its checksum"));
    }
    let newest = if magic == PEER_MAGIC { PEER_VERSION } else { FormatLevel::NEWEST.0 };
    if version(bytes) > newest {
        return Err(ManifestError::Upgrade { key: key.to_owned(), what: format!("format level {}", version(bytes)) });
    }
    Ok((u64::from(u32_at(bytes, 8)) << 32 | u64::from(u32_at(bytes, 12))).saturating_add(HEADER_BYTES as u64))
}

/// The version of an envelope, whose header must have been checked.
pub fn version(bytes: &[u8]) -> u32 {
    u32_at(bytes, 4)
}

/// Checks the envelope and reads its message. Bytes after the envelope are left alone.
pub fn decode<M: prost::Message + Default>(key: &str, magic: [u8; 4], bytes: &[u8]) -> Result<M, ManifestError> {
    M::decode(message_bytes(key, magic, bytes)?).map_err(|error| corrupt(key, error))
}

/// Checks the envelope, and returns its message as it is encoded.
pub(crate) fn message_bytes<'a>(key: &str, magic: [u8; 4], bytes: &'a [u8]) -> Result<&'a [u8], ManifestError> {
    let end = size_bytes(key, magic, bytes)?;
    let body = bytes.get(HEADER_BYTES..end as usize).ok_or_else(|| corrupt(key, "it is cut short"))?;
    if crc32c(body) != u32_at(bytes, 16) {
        return Err(corrupt(key, "it fails its checksum"));
    }
    Ok(body)
}

/// Flips one bit of the envelope, if that makes it pass its checksums. Returns whether it did.
///
/// CRC32C tells any single flipped bit of such a message from every other, and from any two.
pub fn correct_bit(magic: [u8; 4], bytes: &mut [u8]) -> bool {
    const POLYNOMIAL: u32 = 0x82f6_3b78;
    let correct = |covered: &mut [u8], crc: u32| {
        // What a bit's flip does to the checksum depends only on how far the bit is from the end.
        let effects = std::iter::successors(Some(POLYNOMIAL), |effect| Some(effect >> 1 ^ ((effect & 1) * POLYNOMIAL)));
        let difference = crc32c(covered) ^ crc;
        let from_end = effects.take(covered.len() * 8).position(|effect| effect == difference);
        from_end.inspect(|bit| covered[covered.len() - 1 - bit / 8] ^= 0x80 >> (bit % 8)).is_some()
    };
    if bytes.len() < HEADER_BYTES {
        return false;
    }
    let (header_crc, body_crc, true_header_crc) = (u32_at(bytes, 20), u32_at(bytes, 16), crc32c(&bytes[..20]));
    if (true_header_crc ^ header_crc).is_power_of_two() {
        bytes[20..HEADER_BYTES].copy_from_slice(&true_header_crc.to_be_bytes());
        return true;
    }
    match size_bytes("", magic, bytes) {
        Ok(end) => bytes.get_mut(HEADER_BYTES..end as usize).is_some_and(|body| correct(body, body_crc)),
        Err(_) => correct(&mut bytes[..20], header_crc),
    }
}

/// The error for an object whose bytes are damaged.
pub fn corrupt(key: &str, why: impl ToString) -> ManifestError {
    ManifestError::Corrupt { key: key.to_owned(), why: why.to_string() }
}

/// The error for an object that passes its checksums, but that the state cannot take.
pub fn rejected(key: &str, why: Contradiction) -> ManifestError {
    match why {
        Contradiction::UNKNOWN_KIND => ManifestError::Upgrade { key: key.to_owned(), what: why.to_string() },
        why => corrupt(key, why),
    }
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(bytes[at..at + 4].try_into().expect("the slice has four bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_flipped_bit_is_corrected_and_no_two_are() {
        let intact = [&encode(COMMIT_MAGIC, 1, &"some facts of a commit".to_owned())[..], b"records"].concat();
        let bits = (intact.len() - b"records".len()) * 8;
        for (first, second) in (0..bits).flat_map(|first| [(first, None), (first, Some((first * 7 + 1) % bits))]) {
            let mut bytes = intact.clone();
            [first].into_iter().chain(second).for_each(|bit| bytes[bit / 8] ^= 1 << (bit % 8));
            let is_corrected =
                correct_bit(COMMIT_MAGIC, &mut bytes) && decode::<String>("", COMMIT_MAGIC, &bytes).is_ok();
            assert_eq!((is_corrected, bytes == intact), (second.is_none(), second.is_none()), "{first} and {second:?}");
        }
    }
}

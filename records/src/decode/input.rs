//! Reads the primitives that Avro's and Protobuf's binary encodings share.

use super::DecodeError;

/// The bytes of a value that have not been read yet.
pub(super) struct Input<'a>(pub &'a [u8]);

const TRUNCATED: DecodeError = DecodeError::Malformed("it ends too soon");
pub(super) const OUT_OF_RANGE: DecodeError = DecodeError::Malformed("a number is too large for its type");

impl<'a> Input<'a> {
    #[inline]
    pub fn varint(&mut self) -> Result<u64, DecodeError> {
        let mut number = 0;
        for (at, byte) in self.0.iter().enumerate() {
            if at == 9 && *byte > 1 {
                return Err(OUT_OF_RANGE);
            }
            number |= u64::from(byte & 0x7f) << (7 * at);
            if *byte < 0x80 {
                self.0 = &self.0[at + 1..];
                return Ok(number);
            }
        }
        Err(TRUNCATED)
    }

    #[inline]
    pub fn zigzag(&mut self) -> Result<i64, DecodeError> {
        self.varint().map(|number| (number >> 1) as i64 ^ -((number & 1) as i64))
    }

    #[inline]
    pub fn zigzag_32(&mut self) -> Result<i32, DecodeError> {
        self.zigzag()?.try_into().map_err(|_| OUT_OF_RANGE)
    }

    #[inline]
    pub fn take(&mut self, length: impl TryInto<usize>) -> Result<&'a [u8], DecodeError> {
        length.try_into().ok().and_then(|length| self.0.split_off(..length)).ok_or(TRUNCATED)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        self.take(N).map(|bytes| bytes.try_into().expect("it has that length"))
    }

    /// Fails unless everything has been read. Bytes that are left over show that the schema is not the value's.
    pub fn finish(self) -> Result<(), DecodeError> {
        if self.0.is_empty() { Ok(()) } else { Err(DecodeError::Malformed("bytes are left over")) }
    }
}

#[inline]
pub(super) fn text(bytes: &[u8]) -> Result<&str, DecodeError> {
    str::from_utf8(bytes).map_err(|_| DecodeError::Malformed("a string is not UTF-8"))
}

pub(super) fn boolean(number: u64) -> Result<bool, DecodeError> {
    if number > 1 { Err(DecodeError::Malformed("a boolean is neither 0 nor 1")) } else { Ok(number == 1) }
}

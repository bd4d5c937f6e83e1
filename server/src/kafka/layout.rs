//! Checks a request's sizes before kafka-protocol decodes it.
//!
//! The crate checks only that an array's count is no greater than the bytes that are left. A decoded element can take a
//! hundred times its size on the wire, so one request could still take gigabytes. The crate also accepts strings that
//! are too long to be sent back in an older version's response.

use anyhow::{Context, Result, bail, ensure};
use kafka_protocol::messages::ApiKey;

/// The most array elements and tagged fields in one request. Decoded, each takes far more memory than on the wire.
const MAX_ELEMENTS: usize = 250_000;

/// A kind of request whose fields are known. `layouts.rs` has these for every API.
pub(super) trait RequestLayout {
    const API_KEY: ApiKey;
    const FIELDS: &[Field];
}

/// A field, and the first and last version that have it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Field(pub FieldType, pub i16, pub i16);

/// How a field is encoded, as far as that decides its size.
#[derive(Debug, Clone, Copy)]
pub(super) enum FieldType {
    /// Numbers, booleans and ids, of this many bytes together.
    Fixed(usize),
    /// A string, which may be null.
    Text,
    /// Bytes or record batches, which may be null.
    Blob,
    Array(&'static FieldType),
    Struct(&'static [Field]),
    NullableStruct(&'static [Field]),
}

pub(super) const fn since(first: i16, field_type: FieldType) -> Field {
    Field(field_type, first, i16::MAX)
}

pub(super) const fn between(first: i16, last: i16, field_type: FieldType) -> Field {
    Field(field_type, first, last)
}

/// Steps over a frame's fields without decoding them.
struct LayoutChecker<'a> {
    rest: &'a [u8],
    version: i16,
    is_flexible: bool,
    /// The array elements and tagged fields that have been counted so far.
    elements: usize,
}

/// Checks a whole frame, header included. Bytes after the body are ignored, as Kafka ignores them.
pub(super) fn check(frame: &[u8], body: &'static [Field], version: i16, is_flexible: bool) -> Result<()> {
    // The header's client id has the old encoding in every version.
    let mut checker = LayoutChecker { rest: frame, version, is_flexible: false, elements: 0 };
    checker.skip(FieldType::Fixed(8))?;
    checker.skip(FieldType::Text)?;
    checker.is_flexible = is_flexible;
    checker.tagged_fields()?;
    checker.skip(FieldType::Struct(body))
}

impl<'a> LayoutChecker<'a> {
    fn skip(&mut self, field_type: FieldType) -> Result<()> {
        match field_type {
            FieldType::Fixed(size_bytes) => drop(self.take(size_bytes)?),
            FieldType::Text => {
                let len = self.length(2)?;
                ensure!(len <= i16::MAX as usize, "a string is longer than {} bytes", i16::MAX);
                self.take(len)?;
            }
            FieldType::Blob => drop(self.length(4).and_then(|len| self.take(len))?),
            FieldType::Array(element) => {
                let count = self.length(4)?;
                (0..self.add_elements(count)?).try_for_each(|_| self.skip(*element))?;
            }
            FieldType::Struct(fields) => {
                for Field(field_type, first, last) in fields {
                    if (*first..=*last).contains(&self.version) {
                        self.skip(*field_type)?;
                    }
                }
                self.tagged_fields()?;
            }
            FieldType::NullableStruct(fields) => match self.take(1)?[0] as i8 {
                -1 => {}
                1 => self.skip(FieldType::Struct(fields))?,
                marker => bail!("a nullable structure has the marker {marker}"),
            },
        }
        Ok(())
    }

    /// Steps over a structure's tagged fields by their sizes. kafka-protocol reads a tag that it knows by its type
    /// instead, and so could end up at another position. That is harmless only while no advertised version has a known
    /// tag that holds an array or comes before one. Before such a version is advertised, this check must learn to read
    /// that tag by its type too.
    fn tagged_fields(&mut self) -> Result<()> {
        if self.is_flexible {
            let count = self.varint()?;
            for _ in 0..self.add_elements(count)? {
                self.varint()?;
                self.varint().and_then(|size_bytes| self.take(size_bytes))?;
            }
        }
        Ok(())
    }

    /// Reads the length of a string, of bytes or of an array, which takes `length_bytes` unless it is compact. Null
    /// counts as empty.
    fn length(&mut self, length_bytes: usize) -> Result<usize> {
        if self.is_flexible {
            return Ok(self.varint()?.saturating_sub(1));
        }
        let bytes = self.take(length_bytes)?;
        let len = bytes[1..].iter().fold(i64::from(bytes[0] as i8), |len, byte| len << 8 | i64::from(*byte));
        ensure!(len >= -1, "a length is negative");
        Ok(len.max(0) as usize)
    }

    /// Counts an array's elements or a structure's tagged fields against the limits, and returns `count`.
    fn add_elements(&mut self, count: usize) -> Result<usize> {
        ensure!(count <= self.rest.len(), "it counts {count} elements in {} bytes", self.rest.len());
        self.elements += count;
        ensure!(self.elements <= MAX_ELEMENTS, "it has more than the limit of {MAX_ELEMENTS} elements");
        Ok(count)
    }

    fn varint(&mut self) -> Result<usize> {
        let mut value = 0u64;
        for shift in (0..35).step_by(7) {
            let byte = self.take(1)?[0];
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(u32::try_from(value).context("a varint overflows")? as usize);
            }
        }
        bail!("a varint is too long")
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).context("it is cut short")
    }
}

//! The part of Avro that manifests need: the binary encoding, and a container file with one deflated block.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use serde_json::{Value, json};

use super::{CHECKSUM_KEY, Malformed, WRONG_CHECKSUM, checksum};

/// Values that are being encoded.
#[derive(Default)]
pub(super) struct AvroWriter(pub Vec<u8>);

/// The bytes that have not been decoded yet.
pub(super) struct AvroReader<'a>(pub &'a [u8]);

const MAGIC: &[u8] = b"Obj\x01";
/// Readers search for this marker only to split a file, which they never do with a manifest, so it need not be random.
const SYNC_MARKER: &[u8; 16] = b"\x9d\x1fsiltlog\xe2\x07sync\xb4";
const TRUNCATED: Malformed = "it ends too soon";

impl AvroWriter {
    pub fn long(&mut self, number: impl Into<i64>) {
        let number = number.into();
        let mut rest = ((number << 1) ^ (number >> 63)) as u64;
        while rest >= 0x80 {
            self.0.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.0.push(rest as u8);
    }

    pub fn count(&mut self, count: u64) {
        self.long(count as i64);
    }

    pub fn bytes(&mut self, bytes: impl AsRef<[u8]>) {
        self.count(bytes.as_ref().len() as u64);
        self.0.extend_from_slice(bytes.as_ref());
    }

    /// Writes the first branch of a field that [`optional`] declares.
    pub fn null(&mut self) {
        self.long(0);
    }

    /// Begins the second branch of a field that [`optional`] declares. The value comes next.
    pub fn some(&mut self) -> &mut Self {
        self.long(1);
        self
    }

    /// Writes an array or a map, in one block.
    pub fn array<T>(&mut self, items: impl IntoIterator<Item = T>, mut write: impl FnMut(&mut Self, T)) {
        let items = Vec::from_iter(items);
        if !items.is_empty() {
            self.count(items.len() as u64);
            items.into_iter().for_each(|item| write(self, item));
        }
        self.count(0);
    }

    /// Wraps what has been written, which is `records` values of `schema`, in a container file.
    pub fn into_file(self, schema: &Value, records: usize, properties: &[(&str, String)]) -> Vec<u8> {
        let own = [
            ("avro.schema", schema.to_string()),
            ("avro.codec", "deflate".into()),
            (CHECKSUM_KEY, checksum([&self.0[..]])),
        ];
        let mut file = Self(MAGIC.into());
        file.array(own.iter().chain(properties), |file, (name, value)| {
            file.bytes(name);
            file.bytes(value);
        });
        file.0.extend(SYNC_MARKER);
        if records > 0 {
            let mut block = DeflateEncoder::new(Vec::new(), Compression::default());
            file.count(records as u64);
            file.bytes(block.write_all(&self.0).and_then(|()| block.finish()).expect("memory takes every write"));
            file.0.extend(SYNC_MARKER);
        }
        file.0
    }
}

impl<'a> AvroReader<'a> {
    pub fn long(&mut self) -> Result<i64, Malformed> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.take(1)?[0];
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((number >> 1) as i64 ^ -((number & 1) as i64));
            }
        }
        Err("a number is too long")
    }

    /// Reads an int or a long that must fit `T`.
    pub fn number<T: TryFrom<i64>>(&mut self) -> Result<T, Malformed> {
        self.long()?.try_into().map_err(|_| "a number is out of range")
    }

    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.number()?;
        self.take(length)
    }

    pub fn string(&mut self) -> Result<&'a str, Malformed> {
        str::from_utf8(self.bytes()?).map_err(|_| "a string is not UTF-8")
    }

    /// Reads the branch of an optional field, and returns whether a value follows.
    pub fn is_some(&mut self) -> Result<bool, Malformed> {
        Ok(self.long()? != 0)
    }

    /// Reads the branch of an optional field that Siltlog always fills.
    pub fn some(&mut self) -> Result<&mut Self, Malformed> {
        if self.is_some()? { Ok(self) } else { Err("a field is null") }
    }

    /// Calls `read` for each item of an array or a map.
    pub fn array(&mut self, mut read: impl FnMut(&mut Self) -> Result<(), Malformed>) -> Result<(), Malformed> {
        while let count @ 1.. = self.number::<u64>()? {
            (0..count).try_for_each(|_| read(self))?;
        }
        Ok(())
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..length).ok_or(TRUNCATED)
    }

    fn expect(&mut self, bytes: &[u8]) -> Result<(), Malformed> {
        if self.take(bytes.len())? == bytes { Ok(()) } else { Err("it is not an Avro file that Siltlog wrote") }
    }
}

/// Checks a container file, and decodes each of its records with `read`.
pub(super) fn read_file<T>(
    file: &[u8],
    mut read: impl FnMut(&mut AvroReader) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    let (mut file, mut stored_checksum) = (AvroReader(file), &[][..]);
    file.expect(MAGIC)?;
    file.array(|file| {
        let (name, value) = (file.string()?, file.bytes()?);
        if name == CHECKSUM_KEY {
            stored_checksum = value;
        }
        Ok(())
    })?;
    file.expect(SYNC_MARKER)?;
    let (mut count, mut block) = (0, Vec::new());
    if !file.0.is_empty() {
        count = file.number()?;
        DeflateDecoder::new(file.bytes()?).read_to_end(&mut block).map_err(|_| "it cannot be decompressed")?;
        file.expect(SYNC_MARKER)?;
    }
    if checksum([&block[..]]).as_bytes() != stored_checksum {
        return Err(WRONG_CHECKSUM);
    }
    let (mut block, mut records) = (AvroReader(&block), Vec::new());
    while !block.0.is_empty() {
        records.push(read(&mut block)?);
    }
    if records.len() == count && file.0.is_empty() { Ok(records) } else { Err("its count of records is wrong") }
}

/// Declares a record. Engines match its fields by their ids.
pub(super) fn record(name: &str, fields: Vec<Value>) -> Value {
    json!({"type": "record", "name": name, "fields": fields})
}

pub(super) fn required(id: i32, name: &str, kind: impl Into<Value>) -> Value {
    json!({"name": name, "type": kind.into(), "field-id": id})
}

pub(super) fn optional(id: i32, name: &str, kind: impl Into<Value>) -> Value {
    json!({"name": name, "type": ["null", kind.into()], "default": null, "field-id": id})
}

pub(super) fn list(element_id: i32, kind: impl Into<Value>) -> Value {
    json!({"type": "array", "items": kind.into(), "element-id": element_id})
}

/// Declares a map from column ids to `kind`. It is an array of pairs, since Avro's own maps have strings for keys.
pub(super) fn map_by_column(key_id: i32, kind: &str) -> Value {
    let value_id = key_id + 1;
    let pair = vec![required(key_id, "key", "int"), required(value_id, "value", kind)];
    json!({"type": "array", "logicalType": "map", "items": record(&format!("k{key_id}_v{value_id}"), pair)})
}

//! Decodes an Avro container file by the schema in its header. It shares no code with the product's encoder.

use std::io::Read;

use flate2::read::DeflateDecoder;
use serde_json::{Map, Value, json};

struct Decoder<'a>(&'a [u8]);

/// Returns the file's records. Bytes become arrays of numbers.
pub fn records(file: &[u8]) -> Vec<Value> {
    let mut file = Decoder(file.strip_prefix(b"Obj\x01").expect("an Avro file"));
    let header = file.blocks(|entry| (entry.bytes(), entry.bytes()));
    let property = |name: &str| header.iter().find(|(key, _)| *key == name.as_bytes()).unwrap().1;
    let (schema, marker) = (serde_json::from_slice(property("avro.schema")).unwrap(), file.take(16));
    assert_eq!(property("avro.codec"), b"deflate");
    let mut records = Vec::new();
    while !file.0.is_empty() {
        let (count, mut plain) = (file.long(), Vec::new());
        DeflateDecoder::new(file.bytes()).read_to_end(&mut plain).unwrap();
        let mut block = Decoder(&plain);
        records.extend((0..count).map(|_| block.value(&schema)));
        assert!(block.0.is_empty() && file.take(16) == marker, "an Avro block does not end with its records");
    }
    records
}

impl<'a> Decoder<'a> {
    fn value(&mut self, schema: &Value) -> Value {
        if let Some(branches) = schema.as_array() {
            let branch = self.long();
            return self.value(&branches[branch as usize]);
        }
        match schema.as_str().or(schema["type"].as_str()).unwrap() {
            "null" => Value::Null,
            "boolean" => json!(self.take(1) == [1]),
            "int" | "long" => json!(self.long()),
            "bytes" => json!(self.bytes()),
            "string" => json!(str::from_utf8(self.bytes()).unwrap()),
            "array" => Value::Array(self.blocks(|item| item.value(&schema["items"]))),
            "record" => {
                let field = |field: &Value| (field["name"].as_str().unwrap().to_owned(), self.value(&field["type"]));
                Value::Object(Map::from_iter(schema["fields"].as_array().unwrap().iter().map(field)))
            }
            other => panic!("no manifest has the Avro type {other}"),
        }
    }

    /// Reads the items of an array or a map.
    fn blocks<T>(&mut self, mut read: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let mut items = Vec::new();
        while let count @ 1.. = self.long() {
            items.extend((0..count).map(|_| read(self)));
        }
        items
    }

    fn long(&mut self) -> i64 {
        let size = self.0.iter().position(|byte| *byte < 0x80).unwrap() + 1;
        let zigzag = self.take(size).iter().rev().fold(0, |high, byte| high << 7 | u64::from(byte & 0x7f));
        (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)
    }

    fn bytes(&mut self) -> &'a [u8] {
        let size = self.long();
        self.take(size as usize)
    }

    fn take(&mut self, size: usize) -> &'a [u8] {
        self.0.split_off(..size).unwrap()
    }
}

//! Converts any Kafka message to a JSON tree of named fields. It parses the message's `Debug` output, so no field can
//! be left out by mistake.

use std::fmt::Debug;

use bytes::Buf;
use serde_json::{Map, Value, json};
use siltlog_segment::Batches;

pub fn of(message: &impl Debug) -> Value {
    Parser { rest: &format!("{message:?}") }.value("")
}

/// A parser for `Debug` output.
struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    /// Parses the value of `field`. The bytes of a `records` field are decoded as record batches.
    fn value(&mut self, field: &str) -> Value {
        if self.eat("Some(") {
            let value = self.value(field);
            self.eat(")");
            value
        } else if self.eat("[") {
            let mut items = Vec::new();
            while !self.eat("]") {
                push_or_merge(&mut items, self.value(field));
                self.eat(", ");
            }
            items.into()
        } else if self.eat("{") {
            self.fields()
        } else if self.eat("b\"") {
            if field == "records" { batches(unescape(self.quoted())) } else { self.quoted().into() }
        } else if self.eat("\"") {
            self.quoted().into()
        } else {
            match self.word() {
                _ if self.eat(" { ") => self.fields(),
                "None" => Value::Null,
                word => word.parse().unwrap_or_else(|_| word.into()),
            }
        }
    }

    fn fields(&mut self) -> Value {
        let mut fields = Map::new();
        while !self.eat(" }") && !self.eat("}") {
            let field = self.word();
            self.eat(": ");
            let value = self.value(field);
            if field != "unknown_tagged_fields" || value != json!({}) {
                fields.insert(field.into(), value);
            }
            self.eat(", ");
        }
        fields.into()
    }

    /// Consumes `start` if the input begins with it, and returns whether it did.
    fn eat(&mut self, start: &str) -> bool {
        self.rest.strip_prefix(start).map(|rest| self.rest = rest).is_some()
    }

    fn word(&mut self) -> &'a str {
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.find([' ', ',', ':', ')', ']']).unwrap_or(self.rest.len()));
        word
    }

    /// Consumes the rest of a quoted string, and returns it with its escapes still in place.
    fn quoted(&mut self) -> &'a str {
        let (bytes, mut end) = (self.rest.as_bytes(), 0);
        while bytes[end] != b'"' {
            end += if bytes[end] == b'\\' { 2 } else { 1 };
        }
        let text = &self.rest[..end];
        self.rest = &self.rest[end + 1..];
        text
    }
}

/// Appends `item` to a list, or merges it into an earlier entry for the same topic. It makes no difference to a client
/// whether a topic's partitions come under one entry or under several.
fn push_or_merge(items: &mut Vec<Value>, mut item: Value) {
    let is_topic =
        |item: &Value| item.as_object().is_some_and(|fields| fields.len() <= 3) && item["error_code"].is_null();
    let list = ["partitions", "partition_responses"].into_iter().find(|list| is_topic(&item) && item[list].is_array());
    let is_same = |other: &&mut Value| ["name", "topic", "topic_id"].iter().all(|key| other[key] == item[key]);
    match list.and_then(|list| Some((list, items.iter_mut().find(is_same)?))) {
        Some((list, earlier)) => earlier[list].as_array_mut().unwrap().append(item[list].as_array_mut().unwrap()),
        None => items.push(item),
    }
}

fn unescape(text: &str) -> Vec<u8> {
    let (mut bytes, mut rest) = (Vec::new(), text.bytes());
    while let Some(byte) = rest.next() {
        bytes.push(match (byte == b'\\').then(|| rest.next().unwrap()) {
            None => byte,
            Some(b'x') => rest.by_ref().take(2).fold(0, |sum, c| sum * 16 + char::from(c).to_digit(16).unwrap() as u8),
            Some(b'n') => b'\n',
            Some(b'r') => b'\r',
            Some(b't') => b'\t',
            Some(b'0') => 0,
            Some(itself) => itself,
        });
    }
    bytes
}

/// Decodes the complete record batches in `bytes`. Clients ignore a last batch that a size limit has cut short.
fn batches(bytes: Vec<u8>) -> Value {
    let complete = Batches(bytes.into()).map_while(Result::ok).map(|batch| {
        let mut rest = &batch.bytes()[..];
        json!({
            "base_offset": rest.get_i64(),
            "length": rest.get_i32(),
            "leader_epoch": rest.get_i32(),
            "magic": rest.get_i8(),
            "passes_crc": (rest.advance(4), batch.passes_crc()).1,
            "attributes": rest.get_i16(),
            "last_offset_delta": rest.get_i32(),
            "base_timestamp": rest.get_i64(),
            "max_timestamp": rest.get_i64(),
            "producer_id": rest.get_i64(),
            "producer_epoch": rest.get_i16(),
            "base_sequence": rest.get_i32(),
            "record_count": rest.get_i32(),
            "body": rest.escape_ascii().to_string(),
        })
    });
    complete.collect()
}

/// Returns whether `field` has `value` anywhere in `tree`.
pub fn has(tree: &Value, field: &str, value: impl Into<Value>) -> bool {
    let value = value.into();
    any(tree, field, &|found| *found == value)
}

/// Returns whether `field` has a value that passes `test` anywhere in `tree`.
pub fn any(tree: &Value, field: &str, test: &dyn Fn(&Value) -> bool) -> bool {
    match tree {
        Value::Array(items) => items.iter().any(|item| any(item, field, test)),
        Value::Object(fields) => {
            fields.iter().any(|(name, value)| (name == field && test(value)) || any(value, field, test))
        }
        _ => false,
    }
}

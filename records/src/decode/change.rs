//! Understands Debezium's change events, in whichever format they were written.

use std::cmp::Ordering;
use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};
use siltlog_segment::Record;

use super::json::verbatim;
use super::{Decoded, Frame, Part, Value};
use crate::json::{Document, Json};

/// What a change event says, apart from the row itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChangeEvent {
    pub operation: Operation,
    /// The database, schema and table that the event comes from.
    pub table: String,
    pub position: SourcePosition,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    /// A snapshot's read, an insert or an update. The event's `after` is the whole row.
    Upsert,
    Delete,
    /// Every row of the table is deleted. The event has no key, and is in only some of the topic's partitions.
    Truncate,
}

/// When the database made a change. It orders events that are in different partitions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SourcePosition {
    /// This comes first because a log's numbers start again when a database is moved or upgraded.
    pub time_ms: i64,
    /// The place in the database's log, or zero if the connector gives none that is understood.
    pub log_position: i64,
}

/// The field of the envelope that has the row after the change.
pub const AFTER: &str = "after";
/// The field that Debezium's `ExtractNewRecordState` adds to a row, when it is told to keep deletes as rows.
const DELETED: &str = "__deleted";
/// What Debezium puts in a column whose large value has not changed, since the database has not sent it.
const UNAVAILABLE: &str = "__debezium_unavailable_value";

impl ChangeEvent {
    /// Returns `None` if `value` is not Debezium's envelope, or if it does not have the row of a relational table.
    /// `timestamp_ms` stands in for a missing time.
    pub fn of(value: &Value<'_>, timestamp_ms: i64) -> Option<Self> {
        let source = value.member("source").filter(|source| source.member("connector").is_some())?;
        let operation = match value.member("op")?.as_str()? {
            "r" | "c" | "u" if matches!(value.member(AFTER)?, Value::Struct(_) | Value::Map(_)) => Operation::Upsert,
            "d" => Operation::Delete,
            "t" => Operation::Truncate,
            _ => return None,
        };
        let text = |name: &str| source.member(name).and_then(Value::as_str);
        let integer = |name: &str| source.member(name).and_then(Value::as_integer);
        // PostgreSQL has an `lsn`, Oracle an `scn`, and MySQL a numbered `file` and a `pos` in it.
        let binlog = || {
            text("file")?.rsplit('.').next()?.parse::<i64>().ok()?.checked_mul(1 << 32)?.checked_add(integer("pos")?)
        };
        let log_position = integer("lsn").or_else(|| text("scn")?.parse().ok()).or_else(binlog).unwrap_or(0);
        Some(Self {
            operation,
            table: ["db", "schema", "table"].map(|name| text(name).unwrap_or_default()).join("."),
            position: SourcePosition { time_ms: integer("ts_ms").unwrap_or(timestamp_ms), log_position },
        })
    }
}

impl SourcePosition {
    /// Compares two changes of one database. Its clock can step back, so within a minute the log decides.
    pub fn compare(self, other: Self) -> Ordering {
        const CLOCK_STEP_MS: u64 = 60_000;
        match self.log_position.min(other.log_position) > 0 && self.time_ms.abs_diff(other.time_ms) < CLOCK_STEP_MS {
            true => self.log_position.cmp(&other.log_position),
            false => self.cmp(&other),
        }
    }
}

/// Whether these bytes, in any format, have Debezium's placeholder for a large value.
pub fn mentions_unavailable(bytes: &[u8]) -> bool {
    static PLACEHOLDER: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(UNAVAILABLE));
    PLACEHOLDER.find(bytes).is_some()
}

/// Whether the record's value could be a change event or a delete. It spares most plain JSON from being parsed.
pub fn may_matter(record: &Record<'_>) -> bool {
    static WORDS: LazyLock<[Finder<'_>; 3]> = LazyLock::new(|| [r#""op""#, r#""payload""#, DELETED].map(Finder::new));
    record.value.is_some_and(|value| {
        !value.starts_with(b"{")
            || Frame::of(Part::Value, record).is_some()
            || WORDS.iter().any(|word| word.find(value).is_some())
    })
}

/// Turns JSON that has no schema into a value, if it may be a change event.
pub fn schemaless_event(document: Document<'_>) -> Option<Value<'_>> {
    let has = |name: &[u8]| document.root.children().any(|member| member.written_name() == name);
    (has(b"op") && has(b"source") && !document.has_half_pair).then(|| verbatim(document.root).ok())?
}

/// Whether a record with this value says that its key is deleted, without being a change event.
pub fn is_deleted_row(decoded: &Decoded<'_>) -> bool {
    let is_marker = |member: Json<'_>| {
        member.written_name() == DELETED.as_bytes() && matches!(member.text(), b"true" | br#""true""#)
    };
    match decoded {
        _ if decoded.is_null() => true,
        Decoded::Typed(typed) => typed
            .value
            .member(DELETED)
            .is_some_and(|mark| *mark == Value::Boolean(true) || mark.as_str() == Some("true")),
        Decoded::Json(document) => document.root.children().any(is_marker),
        _ => false,
    }
}

/// Whether a column has Debezium's placeholder and not its value. The placeholder takes the form of the column's type.
pub fn is_unavailable(column: &Value<'_>) -> bool {
    /// The placeholder in base64, as JSON with no schema has it for bytes.
    const BASE64: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";
    /// The UUID that Java derives from the placeholder's bytes.
    const UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
    match column {
        Value::String(text) => [UNAVAILABLE, BASE64].contains(&&**text),
        Value::Bytes(bytes) => **bytes == *UNAVAILABLE.as_bytes(),
        Value::List(elements) if let [only] = &elements[..] => is_unavailable(only) || only.as_str() == Some(UUID),
        Value::List(numbers) => {
            numbers.iter().map(Value::as_integer).eq(UNAVAILABLE.bytes().map(|byte| Some(byte.into())))
        }
        Value::Map(entries) => matches!(&entries[..], [(name, _)] if name == UNAVAILABLE),
        _ => false,
    }
}

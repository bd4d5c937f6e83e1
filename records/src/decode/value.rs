//! A decoded key or value, as a tree of typed values that borrows from the record and from its schema.

use std::borrow::Cow;

use super::{DecodeError, JsonStyle};

/// One value of any format. A date or a time is always within the range that its JSON form can spell.
#[derive(Debug, Clone, PartialEq)]
pub enum Value<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f32),
    Double(f64),
    /// The number `unscaled` divided by ten to the `scale`.
    Decimal {
        unscaled: i128,
        scale: i32,
    },
    String(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// Days since 1970.
    Date(i32),
    /// Nanoseconds since midnight.
    Time(i64),
    Timestamp(Instant),
    /// A date and time on a wall clock, in no zone.
    LocalTimestamp(Instant),
    List(Vec<Value<'a>>),
    /// Entries whose names are data, so that a null entry differs from a missing one.
    Map(Vec<Member<'a>>),
    /// Fields whose names come from the schema.
    Struct(Vec<Member<'a>>),
    /// Valid JSON text, such as a number that no other variant holds exactly.
    Json(Cow<'a, [u8]>),
}

/// A struct's field or a map's entry.
pub type Member<'a> = (Cow<'a, str>, Value<'a>);

/// Microseconds since 1970, and the nanoseconds beyond them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Instant {
    pub micros: i64,
    pub nanos: u16,
}

/// What is left of the limits on one decoded value. Without them, a few bytes could stand for billions of nulls.
pub(super) struct ValueBudget {
    values_left: usize,
    name_bytes_left: usize,
}

/// The deepest nesting that is decoded.
pub const MAX_DEPTH: usize = 100;
/// The most values, at any depth, that one key or value is decoded into.
pub const MAX_VALUES: usize = 900_000;
/// The schema's field names and symbols, counting each use of them, may come to this much for each value allowed.
const NAME_BYTES_PER_VALUE: usize = 64;

impl<'a> Value<'a> {
    /// Makes a map that is sorted by name. Of entries with one name the last is kept, as Avro and Protobuf specify.
    pub(super) fn map(mut entries: Vec<Member<'a>>) -> Self {
        entries.reverse();
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        entries.dedup_by(|a, b| a.0 == b.0);
        Self::Map(entries)
    }

    /// The value as the name of a map's entry: a string's own text, or else JSON.
    pub(super) fn into_name(self) -> Cow<'a, str> {
        match self {
            Self::String(text) => text,
            other => String::from_utf8_lossy(&other.to_json(JsonStyle::Display)).trim_matches('"').to_owned().into(),
        }
    }

    /// The fields of a struct or the entries of a map. Other values have none.
    pub fn members(&self) -> &[Member<'a>] {
        match self {
            Self::Struct(members) | Self::Map(members) => members,
            _ => &[],
        }
    }

    pub fn member(&self, name: &str) -> Option<&Self> {
        self.members().iter().find(|(found, _)| found == name).map(|(_, value)| value)
    }

    /// Takes out the member of this name, and leaves null in its place.
    pub fn take_member(&mut self, name: &str) -> Self {
        let (Self::Struct(members) | Self::Map(members)) = self else { return Self::Null };
        let member = members.iter_mut().find(|(found, _)| found == name);
        member.map_or(Self::Null, |(_, value)| std::mem::replace(value, Self::Null))
    }

    pub fn into_members(self) -> Vec<Member<'a>> {
        if let Self::Struct(members) | Self::Map(members) = self { members } else { Vec::new() }
    }

    pub fn as_integer(&self) -> Option<i64> {
        if let Self::Integer(integer) = self { Some(*integer) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }
}

impl ValueBudget {
    pub fn new(max_values: usize) -> Self {
        Self { values_left: max_values, name_bytes_left: max_values * NAME_BYTES_PER_VALUE }
    }

    /// Accounts for `values` more values at `depth`, which repeat `name_bytes` of the schema's names.
    #[inline]
    pub fn spend(&mut self, values: usize, name_bytes: usize, depth: usize) -> Result<(), DecodeError> {
        if values > self.values_left || name_bytes > self.name_bytes_left || depth > MAX_DEPTH {
            return Err(DecodeError::TooLarge);
        }
        self.values_left -= values;
        self.name_bytes_left -= name_bytes;
        Ok(())
    }
}

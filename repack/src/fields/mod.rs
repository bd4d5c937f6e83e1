//! Finds the fields of a value, and says which of them belong in the same column.
//! Invariant: the fields' literals and items, in order, spell the value exactly.
//!
//! Nothing else depends on understanding a value. A wrong guess about its format only makes the block larger.

mod avro;
mod json;
mod protobuf;

pub use avro::{AvroLayout, AvroLayouts, AvroType};

use crate::varint;

/// A value's fields beyond this many stay together as one, which bounds the memory that a large value takes.
const MAX_FIELDS: usize = 1 << 16;

/// A zero and a schema's id, which Confluent's serializers put before a value.
const FRAME_BYTES: usize = 5;

/// A part of a value: bytes that are likely to be the same in other values, and then an item that is not.
pub struct Field<'a> {
    pub literal: &'a [u8],
    pub label: Label,
    pub item: Item<'a>,
}

impl<'a> Field<'a> {
    /// The only field of a value that `item` spells.
    fn alone(value: &'a [u8], item: Item<'a>) -> Self {
        // The literal points into the value, because `memcmp` is very slow on the dangling pointer of `&[]`.
        Self { literal: &value[..0], label: Label::default(), item }
    }
}

#[derive(Clone, Copy)]
pub enum Item<'a> {
    None,
    Text(&'a [u8]),
    /// An integer in its shortest decimal spelling.
    Decimal(i64),
    /// The bits of an unsigned varint in its shortest spelling.
    Varint(i64),
}

/// A hash of a field's name. Items with the same label share a column, so a collision does no harm.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Label(u64);

impl Label {
    fn and(self, part: u64) -> Self {
        Self((self.0.rotate_left(23) ^ part).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn of(name: &[u8]) -> Self {
        Self(name.iter().fold(1, |hash: u64, &byte| hash.rotate_left(7) ^ u64::from(byte)))
    }
}

/// Keeps a value in one piece.
pub fn whole<'a>(value: &'a [u8], fields: &mut Vec<Field<'a>>) {
    fields.push(Field::alone(value, Item::Text(value)));
}

/// Cuts a record's key or value, if it is Avro with a known layout, or looks like Protobuf, JSON or an integer.
pub fn of_value<'a>(value: &'a [u8], layouts: &mut AvroLayouts<'_>, fields: &mut Vec<Field<'a>>) {
    let start = if value.len() > FRAME_BYTES && value[0] == 0 { FRAME_BYTES } else { 0 };
    let mut cutter = Cutter { value, end_of_last: 0, fields };
    if (start > 0 && avro::cut(&mut cutter, layouts))
        || protobuf::cut(&mut cutter, start)
        || json::cut(&mut cutter, start)
    {
        cutter.finish();
    } else if let Some(number) = json::integer(value) {
        fields.push(Field::alone(value, Item::Decimal(number)));
    } else {
        whole(value, fields);
    }
}

/// Cuts a record's headers, so that each header's value is an item.
pub fn of_headers<'a>(headers: &'a [u8], fields: &mut Vec<Field<'a>>) {
    let mut cutter = Cutter { value: headers, end_of_last: 0, fields };
    let (mut rest, mut position) = (headers, 0);
    varint::take(&mut rest);
    while let Some(Some(key)) = varint::take_nullable(&mut rest) {
        let start = headers.len() - rest.len();
        let Some(value) = varint::take_nullable(&mut rest) else { break };
        // A header's key may repeat with another meaning, so the label includes its position.
        let label = Label::of(key).and(position);
        position += 1;
        match value {
            Some(_) => cutter.text(start, headers.len() - rest.len(), label),
            None => cutter.literal(headers.len() - rest.len()),
        }
    }
    cutter.finish();
}

/// Makes fields of a value. It is told where the items are, in order, and takes all that lies between for literals.
struct Cutter<'a, 'f> {
    value: &'a [u8],
    /// Where the last field ends.
    end_of_last: usize,
    fields: &'f mut Vec<Field<'a>>,
}

impl<'a> Cutter<'a, '_> {
    /// Notes that `item` is spelled by the bytes from `start` to `end`.
    #[inline]
    fn item(&mut self, start: usize, end: usize, label: Label, item: Item<'a>) {
        if self.fields.len() < MAX_FIELDS {
            self.fields.push(Field { literal: &self.value[self.end_of_last..start], label, item });
            self.end_of_last = end;
        }
    }

    #[inline]
    fn text(&mut self, start: usize, end: usize, label: Label) {
        self.item(start, end, label, Item::Text(&self.value[start..end]));
    }

    /// Ends a field that has no item. Otherwise, each combination of neighbouring nulls would be a different literal.
    fn literal(&mut self, end: usize) {
        // A reader refuses a step that spells nothing, as one for an Avro null outside a union would.
        if end > self.end_of_last {
            self.item(end, end, Label::default(), Item::None);
        }
    }

    /// Forgets all but the first `field_count` fields, which end at `end_of_last`.
    fn rewind(&mut self, (field_count, end_of_last): (usize, usize)) {
        self.fields.truncate(field_count);
        self.end_of_last = end_of_last;
    }

    /// The place to which [`Self::rewind`] can return.
    fn mark(&self) -> (usize, usize) {
        (self.fields.len(), self.end_of_last)
    }

    fn finish(self) {
        match &self.value[self.end_of_last..] {
            [] if self.fields.is_empty() => whole(self.value, self.fields),
            [] => {}
            literal => self.fields.push(Field { literal, label: Label::default(), item: Item::None }),
        }
    }
}

//! Cuts an Avro value so that its numbers and strings are items, each labelled with its path. Avro does not mark where
//! a field ends, so this needs the layout of the schema that the value's frame names.

use foldhash::HashMap;

use super::{Cutter, FRAME_BYTES, Item, Label};
use crate::varint;

/// A value that is nested more deeply stays in one piece.
const MAX_DEPTH: usize = 64;

/// Nulls and empty records take no bytes, so a short value could stand for any number of them. A value stays in one
/// piece if it has more parts than this for each of its bytes.
const MAX_PARTS_PER_BYTE: usize = 8;

/// The most schema ids that are looked up for one block, since each may take the parsing of a schema.
const MAX_LAYOUTS: usize = 64;

/// As much of an Avro schema as it takes to find the fields of a value.
#[derive(Debug, Clone)]
pub struct AvroLayout {
    /// The types refer to each other by their positions in this list.
    pub types: Vec<AvroType>,
    /// The position of the value's own type.
    pub root: usize,
}

/// How an Avro type is encoded.
#[derive(Debug, Clone)]
pub enum AvroType {
    Null,
    /// An int, a long, an enum or a boolean.
    Varint,
    /// A float, a double or a fixed, with its size in bytes.
    Fixed(usize),
    /// Bytes or a string.
    Bytes,
    Array(usize),
    Map(usize),
    Union(Vec<usize>),
    Record(Vec<usize>),
}

/// The layouts that a block has needed so far, by schema id.
pub struct AvroLayouts<'a> {
    layout_of: &'a dyn Fn(i32) -> Option<AvroLayout>,
    known: HashMap<i32, Option<AvroLayout>>,
}

impl<'a> AvroLayouts<'a> {
    pub fn new(layout_of: &'a dyn Fn(i32) -> Option<AvroLayout>) -> Self {
        Self { layout_of, known: HashMap::default() }
    }

    fn get(&mut self, schema_id: i32) -> Option<&AvroLayout> {
        if self.known.len() < MAX_LAYOUTS {
            self.known.entry(schema_id).or_insert_with(|| (self.layout_of)(schema_id));
        }
        self.known.get(&schema_id)?.as_ref()
    }
}

/// Cuts a value that has Confluent's frame. Returns false, having cut nothing, unless it fits its schema's layout.
pub fn cut(cutter: &mut Cutter<'_, '_>, layouts: &mut AvroLayouts<'_>) -> bool {
    let Some((&[_, id @ ..], rest)) = cutter.value.split_first_chunk::<FRAME_BYTES>() else { return false };
    let Some(layout) = layouts.get(i32::from_be_bytes(id)) else { return false };
    let (mark, parts_left) = (cutter.mark(), cutter.value.len() * MAX_PARTS_PER_BYTE);
    let mut walk = Walk { layout, cutter, rest, parts_left };
    let fits = walk.part(layout.root, Label::of(&id), 0).is_some() && walk.rest.is_empty();
    if !fits {
        cutter.rewind(mark);
    }
    fits
}

/// A pass over one value. Each method takes what it names off `rest`, or returns `None` if that is not there.
struct Walk<'a, 'f, 'w> {
    layout: &'w AvroLayout,
    cutter: &'w mut Cutter<'a, 'f>,
    rest: &'a [u8],
    parts_left: usize,
}

impl Walk<'_, '_, '_> {
    fn position(&self) -> usize {
        self.cutter.value.len() - self.rest.len()
    }

    fn part(&mut self, avro_type: usize, label: Label, depth: usize) -> Option<()> {
        self.parts_left = self.parts_left.checked_sub(1).filter(|_| depth <= MAX_DEPTH)?;
        match self.layout.types.get(avro_type)? {
            AvroType::Null => self.cutter.literal(self.position()),
            AvroType::Varint => _ = self.varint(label)?,
            AvroType::Fixed(size_bytes) => {
                let start = self.position();
                self.rest.split_off(..*size_bytes)?;
                self.cutter.text(start, self.position(), label);
            }
            AvroType::Bytes => self.bytes(label)?,
            AvroType::Array(items) => self.blocks(false, *items, label, depth)?,
            AvroType::Map(values) => self.blocks(true, *values, label, depth)?,
            // The branch's number becomes a literal, since the value's shape depends on it anyway.
            AvroType::Union(branches) => {
                let branch = usize::try_from(varint::take_signed(&mut self.rest)?).ok()?;
                self.part(*branches.get(branch)?, label.and(branch as u64), depth + 1)?;
            }
            AvroType::Record(fields) => {
                for (index, &field) in fields.iter().enumerate() {
                    self.part(field, label.and(index as u64), depth + 1)?;
                }
            }
        }
        Some(())
    }

    fn varint(&mut self, label: Label) -> Option<i64> {
        let start = self.position();
        let raw = varint::take(&mut self.rest)?;
        self.cutter.item(start, self.position(), label, Item::Varint(raw as i64));
        Some(varint::unzigzag(raw))
    }

    fn bytes(&mut self, label: Label) -> Option<()> {
        let start = self.position();
        varint::take_nullable(&mut self.rest)??;
        self.cutter.text(start, self.position(), label);
        Some(())
    }

    /// An array or a map is a series of blocks. Each begins with its count, and a count of zero ends the series.
    fn blocks(&mut self, has_keys: bool, items: usize, label: Label, depth: usize) -> Option<()> {
        loop {
            let count = varint::take_signed(&mut self.rest)?;
            self.cutter.literal(self.position());
            match count {
                0 => return Some(()),
                // A negative count is followed by the block's size.
                ..0 => _ = self.varint(label)?,
                _ => {}
            }
            for _ in 0..count.unsigned_abs() {
                if has_keys {
                    self.bytes(label.and(0))?;
                }
                self.part(items, label.and(1), depth + 1)?;
            }
        }
    }
}

//! Sorts the fields of values into columns.

use foldhash::HashMap;

use super::{MAX_COLUMNS, NO_COLUMN, kind};
use crate::body::BodyWriter;
use crate::dictionary::Dictionary;
use crate::fields::{self, Field, Item, Label};
use crate::{numbers, texts};

/// Once a block has this many different steps, its further values are kept whole. They have too little in common to
/// gain from more, and the steps would take many times the block's size in memory.
const MAX_STEPS: usize = 1 << 16;

#[derive(Default)]
pub struct ValueWriter<'a> {
    /// How many fields the values so far have had.
    pub field_count: usize,
    shapes: Dictionary<Vec<u32>>,
    steps: Vec<Step<'a>>,
    step_positions: HashMap<(&'a [u8], Option<ColumnName>), u32>,
    columns: Vec<Column<'a>>,
    column_positions: HashMap<ColumnName, usize>,
    /// The fields and the shape of the latest value. They are kept to reuse their memory.
    fields: Vec<Field<'a>>,
    shape: Vec<u32>,
}

/// A column's label and its kind.
type ColumnName = (Label, i64);

struct Step<'a> {
    literal: &'a [u8],
    name: Option<ColumnName>,
    column: Option<usize>,
    /// The step that followed this one last time. It usually does again, which saves a look-up.
    successor: u32,
}

/// Only one of `texts` and `numbers` is used, according to `kind`.
#[derive(Default)]
struct Column<'a> {
    kind: i64,
    texts: Dictionary<&'a [u8]>,
    numbers: Vec<i64>,
}

impl<'a> ValueWriter<'a> {
    /// Adds a value, which `cut` divides into fields.
    pub fn push(&mut self, value: Option<&'a [u8]>, cut: impl FnOnce(&'a [u8], &mut Vec<Field<'a>>)) {
        let mut fields = std::mem::take(&mut self.fields);
        match value {
            Some(value) if self.steps.len() < MAX_STEPS => cut(value, &mut fields),
            Some(value) => fields::whole(value, &mut fields),
            None => {}
        }
        self.field_count += fields.len();
        let mut previous = self.shape.last().copied();
        self.shape.clear();
        for field in fields.drain(..) {
            let step = self.step_for(&field, previous);
            previous = Some(step);
            self.shape.push(step);
            match (field.item, self.steps[step as usize].column) {
                (Item::Text(text), Some(column)) => self.columns[column].texts.push(&text),
                (Item::Decimal(number) | Item::Varint(number), Some(column)) => {
                    self.columns[column].numbers.push(number)
                }
                _ => {}
            }
        }
        self.shapes.push(&self.shape[..]);
        self.fields = fields;
    }

    fn step_for(&mut self, field: &Field<'a>, previous: Option<u32>) -> u32 {
        let name = match field.item {
            Item::None => None,
            Item::Text(_) => Some((field.label, kind::TEXT)),
            Item::Decimal(_) => Some((field.label, kind::DECIMAL)),
            Item::Varint(_) => Some((field.label, kind::VARINT)),
        };
        if let Some(previous) = previous {
            let guess = self.steps[previous as usize].successor;
            if self.steps[guess as usize].name == name && self.steps[guess as usize].literal == field.literal {
                return guess;
            }
        }
        let next_position = self.steps.len() as u32;
        let step = *self.step_positions.entry((field.literal, name)).or_insert(next_position);
        if step == next_position {
            let column = name.map(|name| self.column_for(name));
            self.steps.push(Step { literal: field.literal, name, column, successor: step });
        }
        if let Some(previous) = previous {
            self.steps[previous as usize].successor = step;
        }
        step
    }

    fn column_for(&mut self, mut name: ColumnName) -> usize {
        // The last columns are kept for all further labels to share, one for each kind.
        if self.columns.len() >= MAX_COLUMNS - kind::COUNT && !self.column_positions.contains_key(&name) {
            name.0 = Label::default();
        }
        *self.column_positions.entry(name).or_insert_with(|| {
            self.columns.push(Column { kind: name.1, ..Column::default() });
            self.columns.len() - 1
        })
    }

    /// Whether any value has been cut.
    pub fn has_split(&self) -> bool {
        self.steps.iter().any(|step| !step.literal.is_empty())
    }

    pub fn write(&self, body: &mut BodyWriter) {
        numbers::write(&self.columns.iter().map(|column| column.kind).collect::<Vec<_>>(), body);
        texts::write(&self.steps.iter().map(|step| step.literal).collect::<Vec<_>>(), body);
        let step_columns = self.steps.iter().map(|step| step.column.map_or(NO_COLUMN, |column| column as i64));
        numbers::write(&step_columns.collect::<Vec<_>>(), body);
        let shapes = &self.shapes.distinct;
        numbers::write(&shapes.iter().map(|shape| shape.len() as i64).collect::<Vec<_>>(), body);
        numbers::write_references(&shapes.iter().flatten().map(|&step| step.into()).collect::<Vec<_>>(), body);
        numbers::write_references(&self.shapes.references, body);
        for column in &self.columns {
            if column.kind == kind::TEXT {
                texts::write(&column.texts.distinct, body);
                numbers::write_references(&column.texts.references, body);
            } else {
                numbers::write(&column.numbers, body);
            }
        }
    }
}

//! Puts values together again from their shapes and columns.

use std::vec::IntoIter;

use super::buffer::Buffer;
use super::{MAX_COLUMNS, NO_COLUMN, kind};
use crate::body::BodyReader;
use crate::texts::{self, Span};
use crate::{UnpackError, dictionary, numbers};

const BAD_STEP: UnpackError = UnpackError::Damaged("a step is malformed");
const EXHAUSTED: UnpackError = UnpackError::Damaged("a column has too few items");

pub struct ValueReader<'a> {
    /// The body, in which the literals and the texts lie.
    body: &'a [u8],
    columns: Vec<Column>,
    /// The steps of all the distinct shapes, back to back.
    steps: Vec<Step>,
    /// For each remaining value, where its shape begins and ends in `steps`.
    shapes: IntoIter<(u32, u32)>,
    buffer: Buffer,
}

/// The items of a column that no value has taken yet.
enum Column {
    Text(IntoIter<Span>),
    Decimal(IntoIter<i64>),
    Varint(IntoIter<i64>),
}

#[derive(Clone, Copy)]
struct Step {
    literal: Span,
    column: Option<u16>,
}

impl<'a> ValueReader<'a> {
    /// Reads what [`super::ValueWriter::write`] wrote. No value may be longer than `limit_bytes`.
    pub fn read(body: &mut BodyReader<'a>, limit_bytes: usize) -> Result<Self, UnpackError> {
        let body_bytes = body.rest();
        let kinds = numbers::read(body)?;
        if kinds.len() > MAX_COLUMNS {
            return Err(UnpackError::Damaged("it has too many columns"));
        }
        let distinct_steps = read_steps(body, kinds.len())?;
        let shape_lengths = numbers::read(body)?;
        let steps = numbers::read_exactly(numbers::total(&shape_lengths)?, body)?;
        let steps = steps.into_iter().map(|step| distinct_steps.get(step as usize).copied().ok_or(BAD_STEP));
        let mut end = 0;
        let bounds = |length: i64| {
            end += length as u32;
            (end - length as u32, end)
        };
        let distinct_shapes: Vec<_> = shape_lengths.into_iter().map(bounds).collect();
        Ok(Self {
            body: body_bytes,
            steps: steps.collect::<Result<_, _>>()?,
            shapes: dictionary::resolve(&numbers::read(body)?, &distinct_shapes)?.into_iter(),
            columns: kinds.into_iter().map(|kind| read_column(kind, body)).collect::<Result<_, _>>()?,
            buffer: Buffer::new(limit_bytes),
        })
    }

    /// Returns the next value, which is `None` if it is null.
    pub fn next(&mut self) -> Result<Option<&[u8]>, UnpackError> {
        let (start, end) = self.shapes.next().ok_or(EXHAUSTED)?;
        let mut len = 0;
        for step in &self.steps[start as usize..end as usize] {
            len = self.buffer.put_text(len, step.literal, self.body)?;
            let Some(column) = step.column else { continue };
            len = match &mut self.columns[usize::from(column)] {
                Column::Text(texts) => self.buffer.put_text(len, texts.next().ok_or(EXHAUSTED)?, self.body)?,
                Column::Decimal(numbers) => self.buffer.put_decimal(len, numbers.next().ok_or(EXHAUSTED)?)?,
                Column::Varint(numbers) => self.buffer.put_varint(len, numbers.next().ok_or(EXHAUSTED)?)?,
            };
        }
        Ok((start < end).then(|| self.buffer.first(len)))
    }
}

fn read_steps(body: &mut BodyReader<'_>, column_count: usize) -> Result<Vec<Step>, UnpackError> {
    let literals = texts::read(body)?;
    let columns = numbers::read_exactly(literals.len(), body)?;
    let step = |(literal, column): (Span, i64)| match column {
        // A step that neither writes a byte nor uses up an item could be repeated for longer than any limit allows.
        NO_COLUMN if literal.len() > 0 => Ok(Step { literal, column: None }),
        _ if (0..column_count as i64).contains(&column) => Ok(Step { literal, column: Some(column as u16) }),
        _ => Err(BAD_STEP),
    };
    literals.into_iter().zip(columns).map(step).collect()
}

fn read_column(kind: i64, body: &mut BodyReader<'_>) -> Result<Column, UnpackError> {
    match kind {
        kind::TEXT => {
            let distinct = texts::read(body)?;
            Ok(Column::Text(dictionary::resolve(&numbers::read(body)?, &distinct)?.into_iter()))
        }
        kind::DECIMAL => Ok(Column::Decimal(numbers::read(body)?.into_iter())),
        kind::VARINT => Ok(Column::Varint(numbers::read(body)?.into_iter())),
        _ => Err(UnpackError::Damaged("a column's kind is unknown")),
    }
}

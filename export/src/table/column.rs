//! Builds a column from the values that are present, so a thousand sparse columns cost no more than their records. The
//! nulls are filled in one leaf at a time, as the column becomes Arrow arrays.

use std::sync::Arc;

use arrow_array::types::{Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type};
use arrow_array::types::{TimestampMicrosecondType, TimestampMillisecondType, TimestampNanosecondType};
use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, ListArray, MapArray, PrimitiveArray, StringArray,
    StructArray,
};
use arrow_buffer::{BooleanBufferBuilder, NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, Field, FieldRef, Fields, TimeUnit};
use parquet::errors::Result;

/// One column of a row group. A value's position is its row, or its index among all the elements of the enclosing list.
/// Values must be pushed in order of position.
pub(super) struct ColumnBuilder {
    field: FieldRef,
    count: u32,
    /// The position of each value. It stays empty for as long as no position has been skipped.
    positions: Vec<u32>,
    values: ColumnData,
}

/// The values that are present. `ends` has where each value ends, in bytes or in list elements.
enum ColumnData {
    Booleans(Vec<bool>),
    Integers(Vec<i64>),
    Doubles(Vec<f64>),
    Decimals(Vec<i128>),
    Bytes { ends: Vec<i32>, bytes: Vec<u8> },
    List { ends: Vec<i32>, elements: Box<ColumnBuilder> },
    Map { ends: Vec<i32>, keys: Box<ColumnBuilder>, values: Box<ColumnBuilder> },
    Struct(Vec<ColumnBuilder>),
}

/// One of a column's leaves, wrapped in all the lists, maps and structs around it.
pub(super) struct Leaf {
    pub field: FieldRef,
    pub array: ArrayRef,
    /// Which of the array's leaves it is. A map must have both keys and values, so there may be others.
    pub index: usize,
}

const MAP_ENTRIES: &str = "key_value";

impl ColumnBuilder {
    pub fn new(field: &FieldRef) -> Self {
        let values = match field.data_type() {
            DataType::Boolean => ColumnData::Booleans(Vec::new()),
            DataType::Float32 | DataType::Float64 => ColumnData::Doubles(Vec::new()),
            DataType::Decimal128(..) => ColumnData::Decimals(Vec::new()),
            DataType::Utf8 | DataType::Binary => ColumnData::Bytes { ends: Vec::new(), bytes: Vec::new() },
            DataType::List(element) => ColumnData::List { ends: Vec::new(), elements: Self::new(element).into() },
            DataType::Map(entries, _) if let DataType::Struct(pair) = entries.data_type() => ColumnData::Map {
                ends: Vec::new(),
                keys: Self::new(&pair[0]).into(),
                values: Self::new(&pair[1]).into(),
            },
            DataType::Struct(fields) => ColumnData::Struct(fields.iter().map(Self::new).collect()),
            _ => ColumnData::Integers(Vec::new()),
        };
        Self { field: field.clone(), count: 0, positions: Vec::new(), values }
    }

    pub fn len(&self) -> usize {
        self.count as usize
    }

    #[inline]
    pub fn push_boolean(&mut self, position: u32, value: bool) {
        let ColumnData::Booleans(values) = self.advance_to(position) else {
            unreachable!("the column is not of booleans")
        };
        values.push(value);
    }

    #[inline(always)]
    pub fn push_integer(&mut self, position: u32, value: i64) {
        let ColumnData::Integers(values) = self.advance_to(position) else {
            unreachable!("the column is not of integers")
        };
        values.push(value);
    }

    #[inline]
    pub fn push_double(&mut self, position: u32, value: f64) {
        let ColumnData::Doubles(values) = self.advance_to(position) else {
            unreachable!("the column is not of doubles")
        };
        values.push(value);
    }

    #[inline]
    pub fn push_decimal(&mut self, position: u32, value: i128) {
        let ColumnData::Decimals(values) = self.advance_to(position) else {
            unreachable!("the column is not of decimals")
        };
        values.push(value);
    }

    #[inline]
    pub fn push_bytes(&mut self, position: u32, value: &[u8]) {
        let ColumnData::Bytes { ends, bytes } = self.advance_to(position) else {
            unreachable!("the column is not of bytes")
        };
        bytes.extend_from_slice(value);
        ends.push(bytes.len() as i32);
    }

    /// Adds a list of `length`. Returns the column for its elements, and the position of the first of them.
    pub fn push_list(&mut self, position: u32, length: usize) -> (&mut Self, u32) {
        let ColumnData::List { ends, elements } = self.advance_to(position) else {
            unreachable!("the column is not of lists")
        };
        let start = ends.last().copied().unwrap_or(0);
        ends.push(start + length as i32);
        (elements, start as u32)
    }

    /// Adds a map with these keys. Returns the column for its values, and the position of the first of them.
    pub fn push_map<'k>(&mut self, position: u32, names: impl Iterator<Item = &'k [u8]>) -> (&mut Self, u32) {
        let ColumnData::Map { ends, keys, values } = self.advance_to(position) else {
            unreachable!("the column is not of maps")
        };
        let start = keys.count;
        names.for_each(|name| keys.push_bytes(keys.count, name));
        ends.push(keys.count as i32);
        (values, start)
    }

    /// Adds a struct. Returns the columns for its fields, which take values at the same position.
    pub fn push_struct(&mut self, position: u32) -> &mut [Self] {
        let ColumnData::Struct(fields) = self.advance_to(position) else {
            unreachable!("the column is not of structs")
        };
        fields
    }

    /// Counts one more value at `position`, and returns the data that the caller must push it to.
    #[inline(always)]
    fn advance_to(&mut self, position: u32) -> &mut ColumnData {
        if position != self.count {
            if self.positions.is_empty() {
                self.positions.extend(0..self.count);
            }
            self.positions.push(position);
        }
        self.count += 1;
        &mut self.values
    }

    /// Gives `visit` each leaf in order, as an array of `length`.
    pub fn into_leaves(self, length: usize, visit: &mut dyn FnMut(Leaf) -> Result<()>) -> Result<()> {
        let Self { field, count, mut positions, values } = self;
        if positions.is_empty() && (count as usize) < length {
            positions.extend(0..count);
        }
        let layout = SparseLayout::new(positions, count as usize, length);
        let mut emit_at = |array: ArrayRef, index: usize| {
            visit(Leaf { field: Field::clone(&field).with_data_type(array.data_type().clone()).into(), array, index })
        };
        let mut emit = |array: ArrayRef| emit_at(array, 0);
        let (kind, nulls) = (field.data_type(), layout.nulls.clone());
        match values {
            ColumnData::Booleans(values) => emit(Arc::new(BooleanArray::new(layout.values(values).into(), nulls))),
            ColumnData::Doubles(values) if *kind == DataType::Float32 => {
                emit(layout.array::<Float32Type>(values.into_iter().map(|value| value as f32).collect(), kind))
            }
            ColumnData::Doubles(values) => emit(layout.array::<Float64Type>(values, kind)),
            ColumnData::Decimals(values) => emit(layout.array::<Decimal128Type>(values, kind)),
            ColumnData::Integers(values) => {
                let narrow = |values: Vec<i64>| values.into_iter().map(|value| value as i32).collect();
                emit(match kind {
                    DataType::Int32 => layout.array::<Int32Type>(narrow(values), kind),
                    DataType::Date32 => layout.array::<Date32Type>(narrow(values), kind),
                    DataType::Timestamp(TimeUnit::Millisecond, _) => {
                        layout.array::<TimestampMillisecondType>(values, kind)
                    }
                    DataType::Timestamp(TimeUnit::Microsecond, _) => {
                        layout.array::<TimestampMicrosecondType>(values, kind)
                    }
                    DataType::Timestamp(..) => layout.array::<TimestampNanosecondType>(values, kind),
                    _ => layout.array::<Int64Type>(values, kind),
                })
            }
            ColumnData::Bytes { ends, bytes } if *kind == DataType::Utf8 => {
                emit(Arc::new(StringArray::try_new(layout.offsets(&ends), bytes.into(), nulls)?))
            }
            ColumnData::Bytes { ends, bytes } => {
                emit(Arc::new(BinaryArray::try_new(layout.offsets(&ends), bytes.into(), nulls)?))
            }
            ColumnData::List { ends, elements } => {
                let offsets = layout.offsets(&ends);
                elements.into_leaves(ends.last().map_or(0, |end| *end as usize), &mut |leaf| {
                    emit_at(
                        Arc::new(ListArray::try_new(leaf.field, offsets.clone(), leaf.array, nulls.clone())?),
                        leaf.index,
                    )
                })
            }
            ColumnData::Map { ends, keys, values } => {
                let (offsets, entry_count, mut key_leaf) = (layout.offsets(&ends), keys.len(), None);
                keys.into_leaves(entry_count, &mut |leaf| {
                    key_leaf = Some(leaf);
                    Ok(())
                })?;
                let map =
                    |values: Leaf| map_array(&offsets, [key_leaf.as_ref().expect("keys are a leaf"), &values], &nulls);
                let field = Field::new("value", DataType::Boolean, true).into();
                emit_at(map(Leaf { field, array: Arc::new(BooleanArray::new_null(entry_count)), index: 0 })?, 0)?;
                values.into_leaves(entry_count, &mut |leaf| {
                    let index = leaf.index + 1;
                    emit_at(map(leaf)?, index)
                })
            }
            ColumnData::Struct(fields) => fields.into_iter().try_for_each(|column| {
                column.into_leaves(length, &mut |leaf| {
                    emit_at(
                        Arc::new(StructArray::try_new([leaf.field].into(), vec![leaf.array], nulls.clone())?),
                        leaf.index,
                    )
                })
            }),
        }
    }
}

/// The entries of a map from strings to `value`, under the names that Parquet specifies.
pub(super) fn map_entries(value: DataType) -> FieldRef {
    let pair = vec![Field::new("key", DataType::Utf8, false), Field::new("value", value, true)];
    Field::new_struct(MAP_ENTRIES, pair, false).into()
}

/// Makes a map of its keys and values. Their fields are kept, since those may carry ids.
fn map_array(offsets: &OffsetBuffer<i32>, pair: [&Leaf; 2], nulls: &Option<NullBuffer>) -> Result<ArrayRef> {
    let fields = Fields::from(pair.map(|leaf| leaf.field.clone()));
    let entries = StructArray::try_new(fields.clone(), pair.map(|leaf| leaf.array.clone()).into(), None)?;
    let field = Field::new_struct(MAP_ENTRIES, fields, false).into();
    Ok(Arc::new(MapArray::try_new(field, offsets.clone(), entries, nulls.clone(), false)?))
}

/// Spreads the values that are present over an array of `length`, with nulls between them.
struct SparseLayout {
    positions: Vec<u32>,
    length: usize,
    /// `None` if every position has a value.
    nulls: Option<NullBuffer>,
}

impl SparseLayout {
    fn new(positions: Vec<u32>, count: usize, length: usize) -> Self {
        let nulls = (count < length).then(|| {
            let mut validity = BooleanBufferBuilder::new(length);
            validity.append_n(length, false);
            positions.iter().for_each(|position| validity.set_bit(*position as usize, true));
            NullBuffer::new(validity.finish())
        });
        Self { positions, length, nulls }
    }

    fn values<T: Copy + Default>(&self, values: Vec<T>) -> Vec<T> {
        if self.nulls.is_none() {
            return values;
        }
        let mut spread = vec![T::default(); self.length];
        self.positions.iter().zip(values).for_each(|(position, value)| spread[*position as usize] = value);
        spread
    }

    fn array<T: ArrowPrimitiveType>(&self, values: Vec<T::Native>, kind: &DataType) -> ArrayRef {
        Arc::new(PrimitiveArray::<T>::new(self.values(values).into(), self.nulls.clone()).with_data_type(kind.clone()))
    }

    fn offsets(&self, ends: &[i32]) -> OffsetBuffer<i32> {
        if self.nulls.is_none() {
            return OffsetBuffer::new([&[0], ends].concat().into());
        }
        let (mut offsets, mut start) = (Vec::with_capacity(self.length + 1), 0);
        for (position, end) in self.positions.iter().zip(ends) {
            offsets.resize(*position as usize + 1, start);
            start = *end;
        }
        offsets.resize(self.length + 1, start);
        OffsetBuffer::new(offsets.into())
    }
}

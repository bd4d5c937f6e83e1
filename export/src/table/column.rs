//! A column as it is filled. It holds only the values that there are, so a thousand sparse columns cost no more than
//! their records; the nulls are put in one leaf at a time, as it becomes an Arrow array.

use std::sync::Arc;

use arrow_array::types::{Date32Type, Decimal128Type, Float64Type, Int32Type, Int64Type};
use arrow_array::types::{TimestampMicrosecondType, TimestampMillisecondType, TimestampNanosecondType};
use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, ListArray, PrimitiveArray, StringArray, StructArray,
};
use arrow_buffer::{BooleanBufferBuilder, NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, Field, FieldRef, TimeUnit};
use parquet::errors::Result;

pub(super) struct Column {
    field: FieldRef,
    count: u32,
    /// The row of each value, or its place among all the elements of the list around it. Empty while none is left out.
    places: Vec<u32>,
    values: Data,
}

enum Data {
    Booleans(Vec<bool>),
    Integers(Vec<i64>),
    Doubles(Vec<f64>),
    Decimals(Vec<i128>),
    Bytes { ends: Vec<i32>, bytes: Vec<u8> },
    List { ends: Vec<i32>, elements: Box<Column> },
    Struct(Vec<Column>),
}

impl Column {
    pub fn new(field: &FieldRef) -> Self {
        let values = match field.data_type() {
            DataType::Boolean => Data::Booleans(Vec::new()),
            DataType::Float64 => Data::Doubles(Vec::new()),
            DataType::Decimal128(..) => Data::Decimals(Vec::new()),
            DataType::Utf8 | DataType::Binary => Data::Bytes { ends: Vec::new(), bytes: Vec::new() },
            DataType::List(element) => Data::List { ends: Vec::new(), elements: Self::new(element).into() },
            DataType::Struct(fields) => Data::Struct(fields.iter().map(Self::new).collect()),
            _ => Data::Integers(Vec::new()),
        };
        Self { field: field.clone(), count: 0, places: Vec::new(), values }
    }

    pub fn len(&self) -> usize {
        self.count as usize
    }

    #[inline]
    pub fn push_boolean(&mut self, place: u32, value: bool) {
        let Data::Booleans(values) = self.at(place) else { unreachable!("the column is not of booleans") };
        values.push(value);
    }

    #[inline(always)]
    pub fn push_integer(&mut self, place: u32, value: i64) {
        let Data::Integers(values) = self.at(place) else { unreachable!("the column is not of integers") };
        values.push(value);
    }

    #[inline]
    pub fn push_double(&mut self, place: u32, value: f64) {
        let Data::Doubles(values) = self.at(place) else { unreachable!("the column is not of doubles") };
        values.push(value);
    }

    #[inline]
    pub fn push_decimal(&mut self, place: u32, value: i128) {
        let Data::Decimals(values) = self.at(place) else { unreachable!("the column is not of decimals") };
        values.push(value);
    }

    #[inline]
    pub fn push_bytes(&mut self, place: u32, value: &[u8]) {
        let Data::Bytes { ends, bytes } = self.at(place) else { unreachable!("the column is not of bytes") };
        bytes.extend_from_slice(value);
        ends.push(bytes.len() as i32);
    }

    /// Returns the column for its elements, and the place of the first of them.
    pub fn push_list(&mut self, place: u32, length: usize) -> (&mut Self, u32) {
        let Data::List { ends, elements } = self.at(place) else { unreachable!("the column is not of lists") };
        let start = ends.last().copied().unwrap_or(0);
        ends.push(start + length as i32);
        (elements, start as u32)
    }

    /// Returns the columns for its fields, which take values at the same place.
    pub fn push_struct(&mut self, place: u32) -> &mut [Self] {
        let Data::Struct(fields) = self.at(place) else { unreachable!("the column is not of structs") };
        fields
    }

    #[inline(always)]
    fn at(&mut self, place: u32) -> &mut Data {
        if place != self.count {
            if self.places.is_empty() {
                self.places.extend(0..self.count);
            }
            self.places.push(place);
        }
        self.count += 1;
        &mut self.values
    }

    /// Gives `take` one array of `length` for each leaf, in order, inside all the lists and structs around that leaf.
    pub fn into_leaves(self, length: usize, take: &mut dyn FnMut(FieldRef, ArrayRef) -> Result<()>) -> Result<()> {
        let Self { field, count, mut places, values } = self;
        if places.is_empty() && (count as usize) < length {
            places.extend(0..count);
        }
        let spread = Spread::new(places, count as usize, length);
        let mut give =
            |array: ArrayRef| take(Field::clone(&field).with_data_type(array.data_type().clone()).into(), array);
        let (kind, nulls) = (field.data_type(), spread.nulls.clone());
        match values {
            Data::Booleans(values) => give(Arc::new(BooleanArray::new(spread.values(values).into(), nulls))),
            Data::Doubles(values) => give(spread.array::<Float64Type>(values, kind)),
            Data::Decimals(values) => give(spread.array::<Decimal128Type>(values, kind)),
            Data::Integers(values) => {
                let narrow = |values: Vec<i64>| values.into_iter().map(|value| value as i32).collect();
                give(match kind {
                    DataType::Int32 => spread.array::<Int32Type>(narrow(values), kind),
                    DataType::Date32 => spread.array::<Date32Type>(narrow(values), kind),
                    DataType::Timestamp(TimeUnit::Millisecond, _) => {
                        spread.array::<TimestampMillisecondType>(values, kind)
                    }
                    DataType::Timestamp(TimeUnit::Microsecond, _) => {
                        spread.array::<TimestampMicrosecondType>(values, kind)
                    }
                    DataType::Timestamp(..) => spread.array::<TimestampNanosecondType>(values, kind),
                    _ => spread.array::<Int64Type>(values, kind),
                })
            }
            Data::Bytes { ends, bytes } if *kind == DataType::Utf8 => {
                give(Arc::new(StringArray::try_new(spread.offsets(&ends), bytes.into(), nulls)?))
            }
            Data::Bytes { ends, bytes } => {
                give(Arc::new(BinaryArray::try_new(spread.offsets(&ends), bytes.into(), nulls)?))
            }
            Data::List { ends, elements } => {
                let offsets = spread.offsets(&ends);
                elements.into_leaves(ends.last().map_or(0, |end| *end as usize), &mut |field, array| {
                    give(Arc::new(ListArray::try_new(field, offsets.clone(), array, nulls.clone())?))
                })
            }
            Data::Struct(fields) => fields.into_iter().try_for_each(|column| {
                column.into_leaves(length, &mut |field, array| {
                    give(Arc::new(StructArray::try_new([field].into(), vec![array], nulls.clone())?))
                })
            }),
        }
    }
}

/// Puts values in their places.
struct Spread {
    places: Vec<u32>,
    length: usize,
    /// `None` if every place has a value.
    nulls: Option<NullBuffer>,
}

impl Spread {
    fn new(places: Vec<u32>, count: usize, length: usize) -> Self {
        let nulls = (count < length).then(|| {
            let mut is_there = BooleanBufferBuilder::new(length);
            is_there.append_n(length, false);
            places.iter().for_each(|place| is_there.set_bit(*place as usize, true));
            NullBuffer::new(is_there.finish())
        });
        Self { places, length, nulls }
    }

    fn values<T: Copy + Default>(&self, values: Vec<T>) -> Vec<T> {
        if self.nulls.is_none() {
            return values;
        }
        let mut spread = vec![T::default(); self.length];
        self.places.iter().zip(values).for_each(|(place, value)| spread[*place as usize] = value);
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
        for (place, end) in self.places.iter().zip(ends) {
            offsets.resize(*place as usize + 1, start);
            start = *end;
        }
        offsets.resize(self.length + 1, start);
        OffsetBuffer::new(offsets.into())
    }
}

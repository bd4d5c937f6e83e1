//! Protobuf's wire types, and the scalar types that are encoded in them.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use crate::decode::input::{self, Input, OUT_OF_RANGE};
use crate::decode::value::ValueBudget;
use crate::decode::{DecodeError, Value, ValueType};

/// How the bytes that follow a field's tag are delimited.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum WireType {
    Varint,
    Fixed64,
    Delimited,
    StartGroup,
    EndGroup,
    Fixed32,
}

pub(super) enum ScalarType {
    Double,
    Float,
    Int32,
    Int64,
    Uint32,
    Uint64,
    Sint32,
    Sint64,
    Fixed32,
    Fixed64,
    Sfixed32,
    Sfixed64,
    Bool,
    String,
    Bytes,
    Enum(Arc<EnumType>),
}

pub(super) struct EnumType {
    pub symbols: HashMap<i32, String>,
    pub default: String,
}

impl WireType {
    /// Reads a field's number and wire type.
    #[inline]
    pub fn read_tag(input: &mut Input<'_>) -> Result<(u32, Self), DecodeError> {
        const ALL: [WireType; 6] = {
            use WireType::*;
            [Varint, Fixed64, Delimited, StartGroup, EndGroup, Fixed32]
        };
        let tag = u32::try_from(input.varint()?).map_err(|_| OUT_OF_RANGE)?;
        Ok((tag >> 3, *ALL.get(tag as usize & 7).ok_or(DecodeError::Malformed("a field has no known wire type"))?))
    }

    pub fn skip(self, input: &mut Input<'_>) -> Result<(), DecodeError> {
        match self {
            Self::Varint => input.varint().map(drop),
            Self::Fixed64 => input.take(8).map(drop),
            Self::Delimited => delimited(input).map(drop),
            Self::StartGroup | Self::EndGroup => Ok(()),
            Self::Fixed32 => input.take(4).map(drop),
        }
    }
}

impl ScalarType {
    #[inline]
    pub fn wire_type(&self) -> WireType {
        match self {
            Self::Double | Self::Fixed64 | Self::Sfixed64 => WireType::Fixed64,
            Self::Float | Self::Fixed32 | Self::Sfixed32 => WireType::Fixed32,
            Self::String | Self::Bytes => WireType::Delimited,
            _ => WireType::Varint,
        }
    }

    pub fn value_type(&self) -> ValueType {
        match self {
            Self::Double => ValueType::Double,
            Self::Float => ValueType::Float,
            Self::Int32 | Self::Sint32 | Self::Sfixed32 => ValueType::Int32,
            Self::Int64 | Self::Sint64 | Self::Sfixed64 | Self::Uint32 | Self::Fixed32 => ValueType::Int64,
            Self::Uint64 | Self::Fixed64 => ValueType::decimal(20, 0),
            Self::Bool => ValueType::Boolean,
            Self::String | Self::Enum(_) => ValueType::String,
            Self::Bytes => ValueType::Bytes,
        }
    }

    /// The value of a field that has no presence and was left out.
    pub fn zero(&self) -> Value<'_> {
        match self {
            Self::Double => Value::Double(0.0),
            Self::Float => Value::Float(0.0),
            Self::Uint64 | Self::Fixed64 => unsigned(0),
            Self::Bool => Value::Boolean(false),
            Self::String => Value::String("".into()),
            Self::Bytes => Value::Bytes(Vec::new().into()),
            Self::Enum(kind) => Value::String(kind.default.as_str().into()),
            _ => Value::Integer(0),
        }
    }

    #[inline(always)]
    pub fn read<'a>(&'a self, input: &mut Input<'a>, budget: &mut ValueBudget) -> Result<Value<'a>, DecodeError> {
        Ok(match self {
            Self::Double => Value::Double(f64::from_le_bytes(input.array()?)),
            Self::Float => Value::Float(f32::from_le_bytes(input.array()?)),
            Self::Int32 => Value::Integer(int32(input)?.into()),
            Self::Int64 => Value::Integer(input.varint()? as i64),
            Self::Uint32 => Value::Integer(u32::try_from(input.varint()?).map_err(|_| OUT_OF_RANGE)?.into()),
            Self::Uint64 => unsigned(input.varint()?),
            Self::Sint32 => Value::Integer(input.zigzag_32()?.into()),
            Self::Sint64 => Value::Integer(input.zigzag()?),
            Self::Fixed32 => Value::Integer(u32::from_le_bytes(input.array()?).into()),
            Self::Fixed64 => unsigned(u64::from_le_bytes(input.array()?)),
            Self::Sfixed32 => Value::Integer(i32::from_le_bytes(input.array()?).into()),
            Self::Sfixed64 => Value::Integer(i64::from_le_bytes(input.array()?)),
            Self::Bool => Value::Boolean(input::boolean(input.varint()?)?),
            Self::String => Value::String(input::text(delimited(input)?)?.into()),
            Self::Bytes => Value::Bytes(delimited(input)?.into()),
            Self::Enum(kind) => {
                // An enum may hold a number that its schema has no symbol for.
                let number = int32(input)?;
                let symbol: Cow<'_, str> =
                    kind.symbols.get(&number).map_or_else(|| number.to_string().into(), Into::into);
                budget.spend(0, symbol.len(), 0)?;
                Value::String(symbol)
            }
        })
    }
}

#[inline]
pub(super) fn delimited<'a>(input: &mut Input<'a>) -> Result<&'a [u8], DecodeError> {
    let length = input.varint()?;
    input.take(length)
}

/// Reads an int32. A negative one has ten bytes, or from some encoders five.
#[inline]
fn int32(input: &mut Input<'_>) -> Result<i32, DecodeError> {
    let number = input.varint()? as i64;
    if (i32::MIN.into()..=u32::MAX.into()).contains(&number) { Ok(number as i32) } else { Err(OUT_OF_RANGE) }
}

fn unsigned(number: u64) -> Value<'static> {
    Value::Decimal { unscaled: number.into(), scale: 0 }
}

//! Decodes a record into what its row is made from. Every pass of a run does that here, and so they all agree.

use std::borrow::Cow;
use std::sync::Arc;

use siltlog_metadata::Offset;
use siltlog_records::decode::change::{self, AFTER, ChangeEvent};
use siltlog_records::decode::{
    Declaration, DecodeError, Decoded, Decoder, Member, Part, SchemaCatalog, SchemaKey, TypedValue, Value, ValueType,
};
use siltlog_records::json::{Document, Parser};
use siltlog_segment::Record;

use super::declared::DeclaredTypes;
use crate::ExportError;
use crate::latest::RowCompletion;

/// A record from the log or from an exported file.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub partition: u32,
    pub offset: Offset,
    pub record: &'a Record<'a>,
    pub stored: StoredDecoding<'a>,
}

/// What an earlier run decoded, for a row that comes from a file. The row keeps it even if its schemas are gone.
#[derive(Default, Clone, Copy)]
pub struct StoredDecoding<'a> {
    /// The schema's id and name. If they are there, the record's value is the JSON form of the one that was decoded.
    pub schema: Option<(Option<i32>, &'a str)>,
    /// The JSON form of the key, which lacks any part that its column could not hold.
    pub key: Option<&'a [u8]>,
    /// The JSON form of the row's [`RowChange`](super::RowChange).
    pub change: Option<&'a [u8]>,
}

/// How a run decodes records. Each of its workers makes a [`RowDecoder`] from it.
#[derive(Default, Clone)]
pub struct RowDecoding {
    /// It is `None` if schemas and change events get no special treatment.
    pub catalog: Option<SchemaCatalog>,
    /// It is there for a table of latest values, in which a change event stands for its row.
    pub completion: Option<Arc<RowCompletion>>,
}

pub struct RowDecoder {
    parser: Parser,
    values: Option<Decoder>,
    keys: Option<Decoder>,
    completion: Option<Arc<RowCompletion>>,
    /// Values that have a schema are taken as bytes, or as plain JSON if they are Kafka Connect's.
    pub skips_typed_values: bool,
}

/// What becomes of a record's value.
pub enum RowValue<'a> {
    Tombstone,
    /// JSON that has no schema, or that was decoded by an earlier run.
    Json(Document<'a>),
    Typed(TypedRow<'a>),
    /// The value stays as bytes. If it names a schema, the error says why.
    Raw(Option<DecodeError>),
}

/// The fields of a decoded value, each of which is for one column.
pub struct TypedRow<'a> {
    pub members: Vec<Member<'a>>,
    /// It is `None` for a change event in JSON without a schema.
    pub schema: Option<RowSchema<'a>>,
    /// The change event whose row this is, in a table of latest values.
    pub event: Option<ChangeEvent>,
}

#[derive(Clone, Copy)]
pub struct RowSchema<'a> {
    pub declaration: &'a Arc<Declaration>,
    pub name: &'a str,
    /// The row is the `after` of a change event, and not the whole value.
    pub is_after: bool,
}

/// The column for a value that has no fields, such as a string.
const VALUE_FIELD: &str = "value";

impl<'a> Row<'a> {
    pub fn of_log(partition: u32, offset: Offset, record: &'a Record<'a>) -> Self {
        Self { partition, offset, record, stored: StoredDecoding::default() }
    }
}

impl RowDecoding {
    pub fn decoder(&self) -> RowDecoder {
        let [values, keys] = [(); 2].map(|()| self.catalog.clone().map(Decoder::new));
        RowDecoder {
            parser: Parser::default(),
            values,
            keys,
            completion: self.completion.clone(),
            skips_typed_values: false,
        }
    }

    /// Fails if the registry has other schemas under the ids that earlier runs used, since it would turn records into
    /// wrong rows. This may block.
    pub fn check_registry(&self, earlier: &DeclaredTypes) -> Result<(), ExportError> {
        let Some(catalog) = &self.catalog else { return Ok(()) };
        let differs =
            |(id, used): &(&i32, &u64)| catalog.fingerprint(SchemaKey::Id(**id)).is_some_and(|found| found != **used);
        earlier.fingerprints().find(differs).map_or(Ok(()), |(id, _)| Err(ExportError::OtherRegistry { id: *id }))
    }

    /// Whether a schema that earlier runs lacked can now be had. This may block.
    pub fn finds_missing_schema(&self, earlier: &DeclaredTypes) -> Result<bool, ExportError> {
        let Some(catalog) = &self.catalog else { return Ok(false) };
        let is_found = earlier.missing_schemas().any(|key| catalog.fingerprint(key).is_some());
        self.check().map(|()| is_found)
    }

    /// Fails if a record may have been left undecoded or incomplete for a reason that is not in the record. This must
    /// be called before anything that was decoded is relied on.
    pub fn check(&self) -> Result<(), ExportError> {
        if let Some(failure) = self.catalog.as_ref().and_then(SchemaCatalog::failure) {
            return Err(ExportError::Registry(failure.to_string()));
        }
        self.completion.as_ref().map_or(Ok(()), |completion| completion.check())
    }
}

impl RowDecoder {
    /// Returns the row's value, and its key if that has a schema.
    pub fn decode<'a>(&'a mut self, row: Row<'a>) -> (RowValue<'a>, Result<Option<TypedValue<'a>>, DecodeError>) {
        let key = match self.keys.as_mut().map(|keys| keys.decode(Part::Key, row.record)) {
            Some(Decoded::Typed(key)) if key.value != Value::Null => Ok(Some(key)),
            Some(Decoded::Failed(error)) => Err(error),
            _ => Ok(None),
        };
        let Some(bytes) = row.record.value else { return (RowValue::Tombstone, key) };
        let values = self.values.as_mut().filter(|_| row.stored.schema.is_none());
        let decoded = values.map(|values| values.decode(Part::Value, row.record));
        let value = match decoded.filter(|decoded| !(self.skips_typed_values && matches!(decoded, Decoded::Typed(_)))) {
            Some(decoded) => row_value(decoded, row, self.completion.as_deref()),
            None => self.parser.parse_document(bytes).map_or(RowValue::Raw(None), RowValue::Json),
        };
        (value, key)
    }
}

fn row_value<'a>(decoded: Decoded<'a>, row: Row<'a>, completion: Option<&'a RowCompletion>) -> RowValue<'a> {
    let after = |value: &mut Value<'a>| {
        let (completion, event) = (completion?, ChangeEvent::of(value, row.record.timestamp_ms)?);
        let mut members = value.take_member(AFTER).into_members();
        completion.complete(&mut members, &event, (row.partition, row.offset));
        Some((members, event))
    };
    match decoded {
        Decoded::Typed(TypedValue { declaration, name, mut value, .. }) if value != Value::Null => {
            let after = after(&mut value);
            let schema = Some(RowSchema { declaration, name, is_after: after.is_some() });
            let has_fields = has_fields(&declaration.value_type) && matches!(value, Value::Struct(_) | Value::Map(_));
            let (members, event) = match after {
                Some((members, event)) => (members, Some(event)),
                None if has_fields => (value.into_members(), None),
                None => (vec![(VALUE_FIELD.into(), value)], None),
            };
            RowValue::Typed(TypedRow { members, schema, event })
        }
        Decoded::Json(document) => {
            let event = completion.and_then(|_| change::schemaless_event(document));
            match event.and_then(|mut event| after(&mut event)) {
                Some((members, event)) => RowValue::Typed(TypedRow { members, schema: None, event: Some(event) }),
                None => RowValue::Json(document),
            }
        }
        Decoded::Failed(error) => RowValue::Raw(Some(error)),
        Decoded::Null | Decoded::Typed(_) | Decoded::Opaque => RowValue::Raw(None),
    }
}

fn has_fields(declared: &ValueType) -> bool {
    matches!(declared, ValueType::Struct(_) | ValueType::Undeclared)
}

impl RowSchema<'_> {
    /// The type of the rows that have this schema.
    pub fn row_type(&self) -> Cow<'_, ValueType> {
        match &self.declaration.value_type {
            whole if self.is_after => Cow::Borrowed(whole.field(AFTER).unwrap_or(&ValueType::Undeclared)),
            whole if has_fields(whole) => Cow::Borrowed(whole),
            whole => Cow::Owned(ValueType::Struct(vec![(VALUE_FIELD.into(), whole.clone())])),
        }
    }
}

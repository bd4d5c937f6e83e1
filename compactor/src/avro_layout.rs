//! Tells repacking where the fields of an Avro value lie, from the schemas in the store's registry.

use siltlog_metadata::SchemaId;
use siltlog_metadata::schemas::{SchemaType, Schemas};
use siltlog_registry::avro::Kind;
use siltlog_registry::{Dependency, ParsedSchema};
use siltlog_repack::{AvroLayout, AvroType};

/// Returns `None` unless the registry has an Avro schema with this id.
pub(crate) fn avro_layout(schemas: &Schemas, id: SchemaId) -> Option<AvroLayout> {
    let stored = schemas.by_id(id).filter(|schema| schema.kind() == SchemaType::Avro)?;
    let dependency = |(name, text): (&str, &str)| Dependency { name: name.into(), text: text.into() };
    let dependencies: Vec<_> = schemas.dependencies(stored).into_iter().map(dependency).collect();
    let parsed = ParsedSchema::parse(siltlog_registry::SchemaType::Avro, &stored.text, &dependencies);
    let Ok(ParsedSchema::Avro(schema)) = parsed else { return None };
    let types = schema.node_ids().map(|id| match &schema.node(id).kind {
        Kind::Null => AvroType::Null,
        Kind::Boolean | Kind::Int | Kind::Long | Kind::Enum { .. } => AvroType::Varint,
        Kind::Float => AvroType::Fixed(4),
        Kind::Double => AvroType::Fixed(8),
        Kind::Fixed { size, .. } => AvroType::Fixed(*size),
        Kind::Bytes | Kind::String => AvroType::Bytes,
        Kind::Array(items) => AvroType::Array(items.index()),
        Kind::Map(values) => AvroType::Map(values.index()),
        Kind::Union(branches) => AvroType::Union(branches.iter().map(|branch| branch.index()).collect()),
        Kind::Record { fields, .. } => AvroType::Record(fields.iter().map(|field| field.node.index()).collect()),
    });
    Some(AvroLayout { types: types.collect(), root: schema.root().index() })
}

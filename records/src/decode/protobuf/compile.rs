//! Compiles a `.proto` file's descriptors into a reader, and works out the types that its messages declare.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use prost_reflect::{EnumDescriptor, FieldDescriptor, Kind, MessageDescriptor};
use siltlog_registry::protobuf::Schema;

use super::scalar::{EnumType, ScalarType};
use super::well_known::WellKnownType;
use super::{Cardinality, Field, FieldKind, Message, ProtobufReader};
use crate::decode::logical::{LogicalType, Storage};
use crate::decode::numbering::Numbering;
use crate::decode::types::Shape;
use crate::decode::{Declaration, SchemaOrigin, ValueType};

/// The enums that have been compiled, by name.
type Enums = HashMap<String, Arc<EnumType>>;

/// A part of a message's type.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TypeNode {
    Message(usize),
    /// A message's field, by their indexes.
    Field(usize, usize),
    /// One element of such a field, or the field itself if it is singular.
    Element(usize, usize),
}

impl ProtobufReader {
    pub fn compile(origin: SchemaOrigin, schema: &Schema) -> Self {
        let (file, mut enums) = (schema.file(), Enums::new());
        let top_level = file.file_descriptor_proto().message_type.iter().map(|message| match file.package_name() {
            "" => message.name().to_owned(),
            package => format!("{package}.{}", message.name()),
        });
        let top_level_count = top_level.len();
        let messages = Numbering::compile_from(top_level, |name, numbers| {
            let descriptor = file.parent_pool().get_message_by_name(name).expect("the name is from the pool");
            compile_message(&descriptor, numbers, &mut enums)
        });
        Self { origin, messages, top_level_count }
    }

    pub(super) fn declare(&self, index: usize) -> Declaration {
        let value_type = ValueType::of_node(TypeNode::Message(index), &|node| self.shape(node));
        Declaration::new(Some(self.origin), &self.messages[index].name, value_type)
    }

    fn shape(&self, node: TypeNode) -> Shape<'_, TypeNode> {
        match node {
            TypeNode::Message(index) => match self.messages[index].well_known.map(WellKnownType::value_type) {
                Some(Some(leaf)) => Shape::Leaf(leaf),
                Some(None) => Shape::AnyOf(vec![TypeNode::Field(index, 0)]),
                None => {
                    let fields = self.messages[index].fields.iter().enumerate();
                    Shape::Struct(fields.map(|(at, field)| (&field.name[..], TypeNode::Field(index, at))).collect())
                }
            },
            TypeNode::Field(index, at) | TypeNode::Element(index, at) => {
                let field = &self.messages[index].fields[at];
                match (node, field.cardinality, &field.kind) {
                    (TypeNode::Field(..), Cardinality::Repeated, _) => Shape::List(TypeNode::Element(index, at)),
                    (_, Cardinality::Map, FieldKind::Message(entry)) => Shape::Map(TypeNode::Field(*entry, 1)),
                    _ if let Some(logical) = field.logical => Shape::Leaf(logical.value_type()),
                    (_, _, FieldKind::Scalar(scalar)) => Shape::Leaf(scalar.value_type()),
                    (_, _, FieldKind::Message(inner) | FieldKind::Group(inner)) => {
                        Shape::AnyOf(vec![TypeNode::Message(*inner)])
                    }
                }
            }
        }
    }
}

fn compile_message(descriptor: &MessageDescriptor, numbers: &mut Numbering<String>, enums: &mut Enums) -> Message {
    let proto = descriptor.descriptor_proto();
    // Fields keep the order of the file, except in a map's entry, whose key must come first.
    let mut fields = Vec::from_iter(proto.field.iter().filter_map(|field| descriptor.get_field(field.number() as u32)));
    if descriptor.is_map_entry() {
        fields.sort_by_key(FieldDescriptor::number);
    }
    let nested = proto.nested_type.iter().map(|nested| format!("{}.{}", descriptor.full_name(), nested.name()));
    Message {
        name: descriptor.full_name().to_owned(),
        indexes_by_number: fields.iter().map(FieldDescriptor::number).zip(0..).collect(),
        name_bytes: fields.iter().map(|field| field.name().len()).sum(),
        nested: nested.map(|name| numbers.of(name)).collect(),
        well_known: WellKnownType::of(descriptor.full_name(), &Vec::from_iter(fields.iter().map(|field| field.name())))
            .filter(|_| !descriptor.is_map_entry()),
        fields: fields.iter().map(|field| compile_field(field, numbers, enums)).collect(),
        declaration: OnceLock::new(),
    }
}

fn compile_field(field: &FieldDescriptor, numbers: &mut Numbering<String>, enums: &mut Enums) -> Field {
    let scalar = FieldKind::Scalar;
    let kind = match field.kind() {
        Kind::Double => scalar(ScalarType::Double),
        Kind::Float => scalar(ScalarType::Float),
        Kind::Int32 => scalar(ScalarType::Int32),
        Kind::Int64 => scalar(ScalarType::Int64),
        Kind::Uint32 => scalar(ScalarType::Uint32),
        Kind::Uint64 => scalar(ScalarType::Uint64),
        Kind::Sint32 => scalar(ScalarType::Sint32),
        Kind::Sint64 => scalar(ScalarType::Sint64),
        Kind::Fixed32 => scalar(ScalarType::Fixed32),
        Kind::Fixed64 => scalar(ScalarType::Fixed64),
        Kind::Sfixed32 => scalar(ScalarType::Sfixed32),
        Kind::Sfixed64 => scalar(ScalarType::Sfixed64),
        Kind::Bool => scalar(ScalarType::Bool),
        Kind::String => scalar(ScalarType::String),
        Kind::Bytes => scalar(ScalarType::Bytes),
        Kind::Enum(kind) => scalar(ScalarType::Enum(
            enums.entry(kind.full_name().into()).or_insert_with(|| compile_enum(&kind)).clone(),
        )),
        Kind::Message(message) if field.is_group() => FieldKind::Group(numbers.of(message.full_name().into())),
        Kind::Message(message) => FieldKind::Message(numbers.of(message.full_name().into())),
    };
    let is_entry = |kind: Kind| kind.as_message().is_some_and(|entry| entry.fields().map(|f| f.number()).eq([1, 2]));
    let cardinality = match field.cardinality() {
        prost_reflect::Cardinality::Repeated if field.is_map() && is_entry(field.kind()) => Cardinality::Map,
        prost_reflect::Cardinality::Repeated => Cardinality::Repeated,
        prost_reflect::Cardinality::Required => Cardinality::Required,
        _ if field.parent_message().is_map_entry() || !field.supports_presence() => Cardinality::Implicit,
        _ => Cardinality::Optional,
    };
    let oneof = field.containing_oneof().filter(|oneof| oneof.fields().len() > 1);
    Field {
        name: field.name().to_owned(),
        number: field.number(),
        oneof: oneof.map(|_| field.field_descriptor_proto().oneof_index() as usize),
        logical: connect_type(field),
        kind,
        cardinality,
    }
}

/// Where several symbols have one number, the first stands for it.
fn compile_enum(kind: &EnumDescriptor) -> Arc<EnumType> {
    let values = kind.enum_descriptor_proto().value.iter().rev();
    let symbols = values.map(|value| (value.number(), value.name().to_owned())).collect();
    Arc::new(EnumType { symbols, default: kind.default_value().name().to_owned() })
}

/// Returns the logical type that Connect's converter has named in the field's `confluent.field_meta` option.
pub(crate) fn connect_type(field: &FieldDescriptor) -> Option<LogicalType> {
    let storage = match field.kind() {
        Kind::Int32 | Kind::Int64 => Storage::Integer,
        Kind::String => Storage::String,
        _ => return None,
    };
    let option = field.parent_pool().get_extension_by_name("confluent.field_meta")?;
    let options = field.options();
    let meta = options.has_extension(&option).then(|| options.get_extension(&option))?;
    let params = meta.as_message()?.get_field_by_name("params")?;
    let name = params.as_map()?.get(&prost_reflect::MapKey::String("connect.name".into()))?;
    LogicalType::of_connect(name.as_str()?, storage, |_| None)
}

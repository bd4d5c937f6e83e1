//! The checks that `protoc` makes of a parsed file and that `prost-reflect` relies on, but does not make itself.

use std::ops::Range;

use prost_reflect::{DescriptorPool, Kind};
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto};

use super::join;
use crate::limits::{MAX_NAME_BYTES, MAX_NUMBER_RANGES};
use crate::{InvalidSchema, invalid};

pub(super) fn check(file: &FileDescriptorProto) -> Result<(), InvalidSchema> {
    check_scope(file.package(), &file.message_type, &file.enum_type)
}

fn check_scope(scope: &str, messages: &[DescriptorProto], enums: &[EnumDescriptorProto]) -> Result<(), InvalidSchema> {
    for enumeration in enums {
        let ranges = enumeration.reserved_range.iter().map(|range| range.start().into()..i64::from(range.end()) + 1);
        check_ranges(ranges.collect()).map_err(|error| error.within(join(scope, enumeration.name())))?;
    }
    for message in messages {
        let name = join(scope, message.name());
        check_message(&name, message).map_err(|error| error.within(&name))?;
        check_scope(&name, &message.nested_type, &message.enum_type)?;
    }
    Ok(())
}

fn check_message(name: &str, message: &DescriptorProto) -> Result<(), InvalidSchema> {
    check_name_length(name)?;
    let reserved = message.reserved_range.iter().map(|range| range.start().into()..range.end().into());
    let extensions = message.extension_range.iter().map(|range| range.start().into()..range.end().into());
    check_ranges(reserved.chain(extensions).collect())?;
    let reserved: std::collections::HashSet<&str> = message.reserved_name.iter().map(String::as_str).collect();
    if let Some(field) = message.field.iter().find(|field| reserved.contains(field.name())) {
        invalid!("the field name {:?} is reserved", field.name());
    }
    if is_map_entry(message) && !has_key_and_value(message) {
        invalid!("a map's entry must have only the fields key = 1, which is an integer, bool or string, and value = 2");
    }
    if name.starts_with("google.protobuf.") && name.ends_with("Options") && !agrees_with_builtin(name, message) {
        invalid!("this gives Protobuf's own options other types than they have");
    }
    Ok(())
}

pub(super) fn check_name_length(full_name: &str) -> Result<(), InvalidSchema> {
    if full_name.len() > MAX_NAME_BYTES {
        invalid!("a message's full name is longer than {MAX_NAME_BYTES} bytes");
    }
    Ok(())
}

fn check_ranges(mut ranges: Vec<Range<i64>>) -> Result<(), InvalidSchema> {
    if ranges.len() > MAX_NUMBER_RANGES {
        invalid!("there are more than {MAX_NUMBER_RANGES} ranges of reserved or extension numbers");
    }
    ranges.sort_by_key(|range| range.start);
    if let Some(range) = ranges.iter().find(|range| range.is_empty()) {
        invalid!("the range that begins at {} ends before it", range.start);
    }
    if let Some(pair) = ranges.windows(2).find(|pair| pair[1].start < pair[0].end) {
        invalid!("the number {} is in two ranges", pair[1].start);
    }
    Ok(())
}

/// Java's serializers may spell a map out, as a message with the option `map_entry`.
fn is_map_entry(message: &DescriptorProto) -> bool {
    let mut options = message.options.iter().flat_map(|options| &options.uninterpreted_option);
    options.any(|option| {
        option.name.iter().any(|part| part.name_part == "map_entry") && option.identifier_value() == "true"
    })
}

fn has_key_and_value(entry: &DescriptorProto) -> bool {
    let [key, value] = &entry.field[..] else { return false };
    let is = |field: &FieldDescriptorProto, name, number| {
        (field.name(), field.number(), field.label(), field.oneof_index) == (name, number, Label::Optional, None)
    };
    let is_key_type = key.type_name.is_none() && !matches!(key.r#type(), Type::Double | Type::Float | Type::Bytes);
    is(key, "key", 1) && is(value, "value", 2) && is_key_type && value.r#type() != Type::Group
}

/// Some clients register their own copy of `descriptor.proto`. `prost-reflect` encodes options by that copy, and panics
/// if it cannot decode them by its own.
fn agrees_with_builtin(name: &str, message: &DescriptorProto) -> bool {
    let Some(builtin) = DescriptorPool::global().get_message_by_name(name) else { return true };
    builtin.fields().all(|known| {
        let number = known.number() as i32;
        let agrees = |field: &FieldDescriptorProto| match known.kind() {
            Kind::Enum(kind) => {
                message.enum_type.iter().any(|nested| nested.name() == kind.name())
                    && [kind.name(), &format!(".{}", kind.full_name())].contains(&field.type_name())
            }
            Kind::Message(_) => known.name() == "uninterpreted_option" || field.type_name.is_some(),
            _ => field.r#type == known.field_descriptor_proto().r#type,
        };
        let same_label = |field: &FieldDescriptorProto| field.label() == known.field_descriptor_proto().label();
        let same_name = |field: &FieldDescriptorProto| field.name() == known.name();
        let mut fields = message.field.iter().filter(|field| field.number() == number);
        fields.all(|field| agrees(field) && same_label(field) && same_name(field))
            && !message.extension_range.iter().any(|range| (range.start()..range.end()).contains(&number))
    })
}

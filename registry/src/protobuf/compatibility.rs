//! Which changes to a Protobuf schema keep its data readable. Fields are matched by number, and messages by name.

use std::collections::{HashMap, HashSet};

use prost_reflect::{Cardinality, FieldDescriptor, FileDescriptor, Kind, MessageDescriptor, OneofDescriptor};

use super::Schema;
use crate::comparison::{self, Incompatibility, Needs, Rules, Step};

pub(crate) fn incompatibilities(reader: &Schema, writer: &Schema) -> Vec<Incompatibility> {
    comparison::incompatibilities(&Evolution { reader: &reader.file, writer: &writer.file }, Reads::File, "")
}

struct Evolution<'a> {
    reader: &'a FileDescriptor,
    writer: &'a FileDescriptor,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Reads {
    File,
    /// The reader's message can read the writer's. Their full names differ only for the entries of a map.
    Message {
        reader: String,
        writer: String,
    },
}

impl Reads {
    fn message(reader: &MessageDescriptor, writer: &MessageDescriptor) -> Self {
        Self::Message { reader: reader.full_name().to_owned(), writer: writer.full_name().to_owned() }
    }
}

impl Rules for Evolution<'_> {
    type Claim = Reads;

    fn examine(&self, claim: &Reads, needs: &mut Needs<Reads>) {
        let Reads::Message { reader, writer } = claim else { return self.files(needs) };
        let reader = self.reader.parent_pool().get_message_by_name(reader);
        if let Some((reader, writer)) = reader.zip(self.writer.parent_pool().get_message_by_name(writer)) {
            fields(&reader, &writer, needs);
            oneofs(&reader, &writer, needs);
        }
    }
}

impl Evolution<'_> {
    fn files(&self, needs: &mut Needs<Reads>) {
        let (package, written) = (self.reader.package_name(), self.writer.package_name());
        if package != written {
            let reason = format_args!("the reader's package is {package:?}, and the writer's is {written:?}");
            return needs.refute(Step::Here, reason);
        }
        let messages = self.writer.parent_pool().all_messages();
        for writer in messages.filter(|message| message.parent_file() == *self.writer && !message.is_map_entry()) {
            let step = Step::Field(writer.full_name()[package.len()..].trim_start_matches('.'));
            match self.reader.parent_pool().get_message_by_name(writer.full_name()) {
                Some(reader) => needs.require(step, Reads::message(&reader, &writer)),
                None => needs.refute(step, format_args!("the reader lacks this message")),
            }
        }
    }
}

fn fields(reader: &MessageDescriptor, writer: &MessageDescriptor, needs: &mut Needs<Reads>) {
    needs.spend(reader.fields().len() + writer.fields().len());
    let is_required = |field: &FieldDescriptor| field.cardinality() == Cardinality::Required;
    for field in reader.fields() {
        let (step, number) = (Step::Field(field.name()), field.number());
        let written = writer.get_field(number);
        if is_required(&field) && !written.as_ref().is_some_and(is_required) {
            needs.refute(step, format_args!("the reader requires field {number}, and the writer does not"));
        }
        if let Some(written) = written {
            types(&field, &written, needs);
        }
    }
    for written in writer.fields().filter(|field| is_required(field) && reader.get_field(field.number()).is_none()) {
        let number = written.number();
        needs.refute(Step::Field(written.name()), format_args!("the reader lacks field {number}, which is required"));
    }
}

fn types(field: &FieldDescriptor, written: &FieldDescriptor, needs: &mut Needs<Reads>) {
    let (step, number) = (Step::Field(field.name()), field.number());
    match (field.kind(), written.kind()) {
        (Kind::Message(reader), Kind::Message(writer))
            if field.is_group() == written.is_group()
                && (reader.full_name() == writer.full_name() || field.is_map() || written.is_map()) =>
        {
            needs.require(step, Reads::message(&reader, &writer));
        }
        (reader, writer) if encoding(&reader).is_none() || encoding(&reader) != encoding(&writer) => {
            let (reader, writer) = (describe(field), describe(written));
            needs.refute(step, format_args!("field {number} is {reader} for the reader, and {writer} for the writer"));
        }
        // Repeated numbers may be packed, which a reader of one number does not understand.
        (reader, _) if field.is_list() != written.is_list() && encoding(&reader) != Some(Encoding::Bytes) => {
            let side = if field.is_list() { "reader" } else { "writer" };
            needs.refute(step, format_args!("field {number} is a number that is repeated only for the {side}"));
        }
        _ => {}
    }
}

/// Scalar types can be read as each other if they are encoded alike.
#[derive(PartialEq)]
enum Encoding {
    Varint,
    ZigZag,
    Fixed32,
    Fixed64,
    Float,
    Double,
    Bytes,
}

fn encoding(kind: &Kind) -> Option<Encoding> {
    Some(match kind {
        Kind::Int32 | Kind::Int64 | Kind::Uint32 | Kind::Uint64 | Kind::Bool | Kind::Enum(_) => Encoding::Varint,
        Kind::Sint32 | Kind::Sint64 => Encoding::ZigZag,
        Kind::Fixed32 | Kind::Sfixed32 => Encoding::Fixed32,
        Kind::Fixed64 | Kind::Sfixed64 => Encoding::Fixed64,
        Kind::Float => Encoding::Float,
        Kind::Double => Encoding::Double,
        Kind::String | Kind::Bytes => Encoding::Bytes,
        Kind::Message(_) => return None,
    })
}

fn describe(field: &FieldDescriptor) -> String {
    match field.kind() {
        _ if field.is_map() => "a map".to_owned(),
        _ if field.is_group() => "a group".to_owned(),
        kind => format!("{kind:?}"),
    }
}

fn oneofs(reader: &MessageDescriptor, writer: &MessageDescriptor, needs: &mut Needs<Reads>) {
    // A reader keeps only one field of a oneof, so it would lose data if the writer can set two of them.
    for oneof in declared_oneofs(reader) {
        let mut written = oneof.fields().filter_map(|field| writer.get_field(field.number()));
        let Some(first) = written.next() else { continue };
        if let Some(other) = written.find(|other| oneof_of(other).is_none() || oneof_of(other) != oneof_of(&first)) {
            let (first, other) = (first.name(), other.name());
            let reason = format_args!("the reader has {first} and {other} in this oneof, and the writer can set both");
            needs.refute(Step::Field(oneof.name()), reason);
        }
    }
    // A oneof may be removed as a whole. While it remains, a missing field would read as none being set.
    let by_name: HashMap<String, OneofDescriptor> =
        declared_oneofs(reader).map(|oneof| (oneof.name().to_owned(), oneof)).collect();
    for written in declared_oneofs(writer) {
        let renamed = || written.fields().find_map(|field| oneof_of(&reader.get_field(field.number())?));
        let Some(oneof) = by_name.get(written.name()).cloned().or_else(renamed) else { continue };
        if !needs.spend(oneof.fields().len()) {
            return;
        }
        let numbers: HashSet<u32> = oneof.fields().map(|field| field.number()).collect();
        for field in written.fields().filter(|field| !numbers.contains(&field.number())) {
            let (name, number) = (oneof.name(), field.number());
            needs.refute(Step::Field(field.name()), format_args!("the reader's oneof {name} lacks field {number}"));
        }
    }
}

fn declared_oneofs(message: &MessageDescriptor) -> impl Iterator<Item = OneofDescriptor> {
    message.oneofs().filter(|oneof| !oneof.is_synthetic())
}

fn oneof_of(field: &FieldDescriptor) -> Option<OneofDescriptor> {
    field.containing_oneof().filter(|oneof| !oneof.is_synthetic())
}

//! Avro's rules of schema resolution, with the verdicts of Java's `SchemaCompatibility`. Logical types play no part.

use std::collections::{HashMap, HashSet};
use std::{fmt, slice};

use super::{Field, Kind, Name, NodeId, Schema};
use crate::comparison::{self, Incompatibility, Needs, Rules, Step};

pub(crate) fn incompatibilities(reader: &Schema, writer: &Schema) -> Vec<Incompatibility> {
    let root = reader.node(reader.root).kind.name().map_or("", Name::simple);
    comparison::incompatibilities(&Resolution { reader, writer }, Reads(reader.root, writer.root), root)
}

struct Resolution<'a> {
    reader: &'a Schema,
    writer: &'a Schema,
}

/// The reader's type can read every value of the writer's type.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Reads(NodeId, NodeId);

impl Rules for Resolution<'_> {
    type Claim = Reads;

    fn examine(&self, &Reads(reader_id, writer_id): &Reads, needs: &mut Needs<Reads>) {
        let (reader, writer) = (&self.reader.node(reader_id).kind, &self.writer.node(writer_id).kind);
        match (reader, writer) {
            (Kind::Union(readers), Kind::Union(writers)) => self.branches(readers, writers, needs),
            (Kind::Union(readers), _) => self.branches(readers, slice::from_ref(&writer_id), needs),
            (_, Kind::Union(writers)) => {
                writers.iter().for_each(|&branch| needs.require(Step::Here, Reads(reader_id, branch)));
            }
            _ if !is_readable_as(reader, writer) => needs.refute(
                Step::Here,
                format_args!("the writer's {} cannot be read as {}", Described(writer), Described(reader)),
            ),
            (Kind::Array(reader), Kind::Array(writer)) => needs.require(Step::Items, Reads(*reader, *writer)),
            (Kind::Map(reader), Kind::Map(writer)) => needs.require(Step::Values, Reads(*reader, *writer)),
            _ => named_types(reader, writer, needs),
        }
    }
}

impl Resolution<'_> {
    /// Each of the writer's branches needs a branch of the reader's that can read it.
    fn branches(&self, readers: &[NodeId], writers: &[NodeId], needs: &mut Needs<Reads>) {
        // A union may have thousands of records, so they are found by name. Types without a name are listed under "".
        let mut by_name: HashMap<&str, Vec<NodeId>> = HashMap::new();
        for &branch in readers {
            let name = self.reader.node(branch).kind.name();
            let aliases = name.map_or(&[][..], |name| &name.aliases);
            needs.spend(1 + aliases.len());
            for key in aliases.iter().map(String::as_str).chain([name.map_or("", Name::simple)]) {
                by_name.entry(key).or_default().push(branch);
            }
        }
        for &branch in writers {
            let writer = &self.writer.node(branch).kind;
            let keys = writer.name().map_or(vec![""], |name| vec![name.simple(), &name.full]);
            let mut candidates: Vec<NodeId> =
                keys.iter().filter_map(|key| by_name.get(key)).flatten().copied().collect();
            if !needs.spend(candidates.len()) {
                return;
            }
            candidates.retain(|&reader| is_readable_as(&self.reader.node(reader).kind, writer));
            // The last candidate explains a failure, so it should be the type of the same full name.
            let full_name = writer.name().map(|name| &name.full);
            candidates.sort_by_key(|&reader| self.reader.node(reader).kind.name().map(|name| &name.full) == full_name);
            if candidates.is_empty() {
                let writer = Described(writer);
                needs.refute(Step::Here, format_args!("the reader's union has no branch for the writer's {writer}"));
            } else {
                needs.require_any(Step::Here, candidates.into_iter().map(|reader| Reads(reader, branch)).collect());
            }
        }
    }
}

/// Whether the types are of one kind, or the writer's can be promoted to the reader's.
fn is_readable_as(reader: &Kind, writer: &Kind) -> bool {
    reader.word() == writer.word()
        || matches!(
            (reader, writer),
            (Kind::Long, Kind::Int)
                | (Kind::Float, Kind::Int | Kind::Long)
                | (Kind::Double, Kind::Int | Kind::Long | Kind::Float)
                | (Kind::Bytes, Kind::String)
                | (Kind::String, Kind::Bytes)
        )
}

fn named_types(reader: &Kind, writer: &Kind, needs: &mut Needs<Reads>) {
    let Some((name, written)) = reader.name().zip(writer.name()) else { return };
    needs.spend(name.aliases.len());
    if name.simple() != written.simple() && !name.aliases.contains(&written.full) {
        let reader = Described(reader);
        needs.refute(Step::Here, format_args!("the reader's {reader} has no alias for the writer's {}", written.full));
    }
    match (reader, writer) {
        (Kind::Fixed { size, .. }, Kind::Fixed { size: written, .. }) if size != written => {
            needs.refute(Step::Here, format_args!("the reader's size is {size} bytes, and the writer's is {written}"));
        }
        (Kind::Enum { symbols, default: None, .. }, Kind::Enum { symbols: written, .. }) => {
            needs.spend(symbols.len() + written.len());
            let known: HashSet<&String> = symbols.iter().collect();
            let missing: Vec<&String> = written.iter().filter(|symbol| !known.contains(symbol)).collect();
            if !missing.is_empty() {
                let reader = Described(reader);
                needs.refute(Step::Here, format_args!("the reader's {reader} has no default, and lacks {missing:?}"));
            }
        }
        (Kind::Record { fields, .. }, Kind::Record { fields: written, .. }) => record_fields(fields, written, needs),
        _ => {}
    }
}

fn record_fields(fields: &[Field], written: &[Field], needs: &mut Needs<Reads>) {
    needs.spend(fields.len() + written.len());
    let written: HashMap<&String, &Field> = written.iter().map(|field| (&field.name, field)).collect();
    for field in fields {
        needs.spend(field.aliases.len());
        let step = Step::Field(&field.name);
        let mut sources = [&field.name].into_iter().chain(&field.aliases).filter_map(|name| written.get(name));
        let Some(source) = sources.next() else {
            if field.default.is_none() {
                needs.refute(step, format_args!("the writer lacks this field, and the reader has no default for it"));
            }
            continue;
        };
        match sources.find(|other| other.name != source.name) {
            Some(other) => needs.refute(
                step,
                format_args!("its aliases match two of the writer's fields, {} and {}", source.name, other.name),
            ),
            None => needs.require(step, Reads(field.node, source.node)),
        }
    }
}

struct Described<'a>(&'a Kind);

impl fmt::Display for Described<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.word())?;
        self.0.name().map_or(Ok(()), |name| write!(f, " {}", name.full))
    }
}

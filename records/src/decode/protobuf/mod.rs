//! Decodes Protobuf's binary encoding. A field that the schema lacks is an error, since it would be lost otherwise.

pub(crate) mod compile;
mod scalar;
pub(crate) mod well_known;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use self::scalar::{ScalarType, WireType};
use self::well_known::WellKnownType;
use super::input::Input;
use super::logical::LogicalType;
use super::value::ValueBudget;
use super::{Declaration, DecodeError, Frame, MAX_DEPTH, Member, SchemaOrigin, TypedValue, Value};

/// A `.proto` file in a form that is quick to read values with.
pub(super) struct ProtobufReader {
    origin: SchemaOrigin,
    /// The file's own top-level messages, followed by every message that they contain or use.
    messages: Vec<Message>,
    top_level_count: usize,
}

struct Message {
    name: String,
    fields: Vec<Field>,
    indexes_by_number: HashMap<u32, usize>,
    name_bytes: usize,
    /// The messages that are declared within this one.
    nested: Vec<usize>,
    well_known: Option<WellKnownType>,
    /// It is made when a record first has this type.
    declaration: OnceLock<Arc<Declaration>>,
}

struct Field {
    name: String,
    number: u32,
    kind: FieldKind,
    cardinality: Cardinality,
    oneof: Option<usize>,
    logical: Option<LogicalType>,
}

enum FieldKind {
    Scalar(ScalarType),
    Message(usize),
    Group(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cardinality {
    /// The field is left out when it has its type's zero value. Only a map's entry has a message field of this kind.
    Implicit,
    Optional,
    Required,
    Repeated,
    Map,
}

/// The reading of one value.
struct Reading<'a> {
    messages: &'a [Message],
    budget: ValueBudget,
}

/// What has been read of one message.
struct PartialMessage<'a> {
    members: Vec<Member<'a>>,
    /// The bytes of the singular message fields, by field. They are read last, since a field that comes twice is merged.
    submessages: Vec<(usize, &'a [u8])>,
    /// The field that was last set in each oneof.
    oneof_cases: Vec<(usize, usize)>,
}

const NO_SUCH_MESSAGE: DecodeError = DecodeError::Malformed("its message index names no message of the schema");
const WRONG_WIRE_TYPE: DecodeError = DecodeError::Malformed("a field is not encoded as its type requires");

impl ProtobufReader {
    pub fn read<'a>(&'a self, frame: Frame<'a>, budget: ValueBudget) -> Result<TypedValue<'a>, DecodeError> {
        let mut input = Input(frame.header_rest.unwrap_or(frame.payload));
        let index = self.read_message_index(&mut input)?;
        let payload = if frame.header_rest.is_some() { frame.payload } else { input.0 };
        let value = Reading { messages: &self.messages, budget }.message(index, &[payload], 0)?;
        let message = &self.messages[index];
        let declaration = message.declaration.get_or_init(|| self.declare(index).into());
        Ok(TypedValue { declaration, name: &message.name, label: None, value, stable_bytes: Some(payload) })
    }

    /// Reads the path to the record's message among those of the file. An empty path means the first message.
    fn read_message_index(&self, input: &mut Input<'_>) -> Result<usize, DecodeError> {
        let length = if input.0.is_empty() { 0 } else { input.zigzag()? };
        let mut next = || usize::try_from(input.zigzag()?).map_err(|_| NO_SUCH_MESSAGE);
        let mut index = if length == 0 { 0 } else { next()? };
        if index >= self.top_level_count || length < 0 {
            return Err(NO_SUCH_MESSAGE);
        }
        for _ in 1..length {
            index = *self.messages[index].nested.get(next()?).ok_or(NO_SUCH_MESSAGE)?;
        }
        Ok(index)
    }
}

impl<'a> Reading<'a> {
    /// Reads the message that `parts` encode when they are joined.
    fn message(&mut self, index: usize, parts: &[&'a [u8]], depth: usize) -> Result<Value<'a>, DecodeError> {
        let message = &self.messages[index];
        self.budget.spend(message.fields.len(), message.name_bytes, depth)?;
        let members = message.fields.iter().map(|field| (field.name.as_str().into(), Value::Null)).collect();
        let mut partial = PartialMessage { members, submessages: Vec::new(), oneof_cases: Vec::new() };
        for part in parts {
            let (mut input, mut guess) = (Input(part), 0);
            while !input.0.is_empty() {
                let (number, wire_type) = WireType::read_tag(&mut input)?;
                let at = message.find(number, guess)?;
                self.field(&message.fields[at], at, wire_type, &mut input, &mut partial, depth)?;
                guess = at + 1;
            }
        }
        let members = self.finish(message, partial, depth)?;
        match message.well_known {
            Some(well_known) => well_known.convert(members),
            None => Ok(Value::Struct(members)),
        }
    }

    /// Reads one occurrence of the field at index `at`.
    #[inline(always)]
    fn field(
        &mut self,
        field: &'a Field,
        at: usize,
        wire_type: WireType,
        input: &mut Input<'a>,
        partial: &mut PartialMessage<'a>,
        depth: usize,
    ) -> Result<(), DecodeError> {
        field.oneof.into_iter().for_each(|oneof| partial.choose_case(oneof, at));
        let is_repeated = matches!(field.cardinality, Cardinality::Repeated | Cardinality::Map);
        let (message, bytes) = match (&field.kind, wire_type) {
            (FieldKind::Scalar(scalar), _) if scalar.wire_type() == wire_type => {
                let value = scalar.read(input, &mut self.budget)?;
                if !is_repeated {
                    partial.members[at].1 = value;
                    return Ok(());
                }
                return self.append(field, &mut partial.members[at].1, value);
            }
            (FieldKind::Scalar(scalar), WireType::Delimited) if is_repeated => {
                let mut packed = Input(scalar::delimited(input)?);
                while !packed.0.is_empty() {
                    let value = scalar.read(&mut packed, &mut self.budget)?;
                    self.append(field, &mut partial.members[at].1, value)?;
                }
                return Ok(());
            }
            (FieldKind::Message(message), WireType::Delimited) => (*message, scalar::delimited(input)?),
            (FieldKind::Group(message), WireType::StartGroup) => (*message, group(input, field.number)?),
            _ => return Err(WRONG_WIRE_TYPE),
        };
        if !is_repeated {
            partial.submessages.push((at, bytes));
            return self.budget.spend(1, 0, depth);
        }
        // A list is a level of its own, while a map's entries stand for the map.
        let value =
            self.message(message, &[bytes], depth + 1 + usize::from(field.cardinality == Cardinality::Repeated))?;
        self.append(field, &mut partial.members[at].1, value)
    }

    fn append(&mut self, field: &Field, list: &mut Value<'a>, element: Value<'a>) -> Result<(), DecodeError> {
        let element = field.apply_logical(element)?;
        match list {
            Value::List(elements) => elements.push(element),
            _ => *list = Value::List(vec![element]),
        }
        self.budget.spend(1, 0, 0)
    }

    /// Reads the singular message fields, and gives the fields that were left out their values.
    fn finish(
        &mut self,
        message: &'a Message,
        partial: PartialMessage<'a>,
        depth: usize,
    ) -> Result<Vec<Member<'a>>, DecodeError> {
        let PartialMessage { mut members, mut submessages, .. } = partial;
        submessages.sort_by_key(|(at, _)| *at);
        for parts in submessages.chunk_by(|a, b| a.0 == b.0) {
            let (at, bytes) = (parts[0].0, Vec::from_iter(parts.iter().map(|(_, bytes)| *bytes)));
            if let FieldKind::Message(index) | FieldKind::Group(index) = message.fields[at].kind {
                members[at].1 = self.message(index, &bytes, depth + 1)?;
            }
        }
        for (field, (_, value)) in message.fields.iter().zip(&mut members) {
            match (field.cardinality, &mut *value, &field.kind) {
                (Cardinality::Implicit, Value::Null, FieldKind::Scalar(scalar)) => *value = scalar.zero(),
                (Cardinality::Implicit, Value::Null, FieldKind::Message(index)) => {
                    *value = self.message(*index, &[], depth + 1)?;
                }
                (Cardinality::Required, Value::Null, _) => {
                    return Err(DecodeError::Malformed("a required field is missing"));
                }
                (Cardinality::Repeated, Value::Null, _) => *value = Value::List(Vec::new()),
                (Cardinality::Map, Value::Null, _) => *value = Value::Map(Vec::new()),
                (Cardinality::Map, Value::List(entries), _) => {
                    *value = Value::map(entries.drain(..).map(entry).collect())
                }
                _ => {}
            }
            if field.logical.is_some() {
                *value = field.apply_logical(std::mem::replace(value, Value::Null))?;
            }
        }
        Ok(members)
    }
}

impl Message {
    #[inline]
    fn find(&self, number: u32, guess: usize) -> Result<usize, DecodeError> {
        // Fields mostly come in order, less those that are zero.
        let near = (guess..self.fields.len()).take(4).find(|at| self.fields[*at].number == number);
        let found = near.or_else(|| self.indexes_by_number.get(&number).copied());
        found.ok_or(DecodeError::Malformed("it has a field that its schema lacks"))
    }
}

impl Field {
    fn apply_logical<'a>(&self, stored: Value<'a>) -> Result<Value<'a>, DecodeError> {
        match self.logical {
            Some(logical) => logical.apply(stored),
            None => Ok(stored),
        }
    }
}

impl PartialMessage<'_> {
    /// Makes the field at `at` the one that is set in `oneof`, and clears the one that was.
    fn choose_case(&mut self, oneof: usize, at: usize) {
        match self.oneof_cases.iter_mut().find(|(found, _)| *found == oneof) {
            Some((_, case)) if *case != at => {
                self.members[*case].1 = Value::Null;
                self.submessages.retain(|(field, _)| field != case);
                *case = at;
            }
            Some(_) => {}
            None => self.oneof_cases.push((oneof, at)),
        }
    }
}

/// Turns the message in which Protobuf encodes a map's entry into a member, whose name is the key as text.
fn entry(message: Value<'_>) -> Member<'_> {
    let Value::Struct(members) = message else { unreachable!("a map's entry is an ordinary message") };
    let [(_, key), (_, value)] = members.try_into().expect("a map's entry has a key and a value");
    (key.into_name(), value)
}

/// Takes the fields of a group whose start has been read, and its end.
fn group<'a>(input: &mut Input<'a>, number: u32) -> Result<&'a [u8], DecodeError> {
    let (start, mut open) = (input.0, vec![number]);
    loop {
        let length = start.len() - input.0.len();
        match WireType::read_tag(input)? {
            (_, WireType::StartGroup) if open.len() == MAX_DEPTH => return Err(DecodeError::TooLarge),
            (number, WireType::StartGroup) => open.push(number),
            (number, WireType::EndGroup) if open.pop() != Some(number) => return Err(WRONG_WIRE_TYPE),
            (_, WireType::EndGroup) if open.is_empty() => return Ok(&start[..length]),
            (_, other) => other.skip(input)?,
        }
    }
}

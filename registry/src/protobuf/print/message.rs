//! Prints messages and their fields.
//!
//! A record names its message by its position among the nested types, and maps and groups declare nested types too. So
//! messages are printed between the fields wherever that is needed to keep their positions.

use std::collections::{HashMap, HashSet};

use prost_types::field_descriptor_proto::{Label, Type};

use super::{Printed, Printer, bracketed, number_range};
use crate::protobuf::element::Element;
use crate::protobuf::join;
use crate::protobuf::options::{default_literal, quoted};
use crate::{InvalidSchema, invalid};

const MAX_FIELD_NUMBER: i32 = (1 << 29) - 1;

/// The messages that are declared directly in a file or a message.
struct Scope<'a> {
    name: &'a str,
    types: Vec<Element>,
    /// The position of the type that each map or group declares, by the field's name.
    implied: HashMap<String, usize>,
    /// All types from this position on are implied by fields, so their order does not matter.
    ordered: usize,
    printed: Vec<bool>,
    /// Every type before this position has been printed.
    next: usize,
}

impl<'a> Scope<'a> {
    fn new(name: &'a str, types: Vec<Element>, fields: &[Element], extensions: &[Element]) -> Self {
        let positions: HashMap<String, usize> =
            types.iter().enumerate().filter_map(|(position, nested)| Some((nested.text("name")?, position))).collect();
        let implied = fields.iter().chain(extensions).filter_map(|field| {
            let (field_name, type_name) = (field.text("name")?, field.text("type_name")?);
            let simple = type_name.rsplit('.').next()?;
            let position = *positions.get(simple)?;
            let is_nested = type_name == simple || type_name.strip_prefix('.') == Some(&join(name, simple));
            let is_group = field_type(field) == Some(Type::Group) && simple.to_ascii_lowercase() == field_name;
            let is_map = || simple == camel_case(&field_name, true) + "Entry" && is_map(field, &types[position]);
            (is_nested && (is_group || is_map())).then_some((field_name, position))
        });
        let implied: HashMap<String, usize> = implied.collect();
        let taken: HashSet<&usize> = implied.values().collect();
        let ordered = (0..types.len()).rfind(|position| !taken.contains(position)).map_or(0, |last| last + 1);
        Self { name, printed: vec![false; types.len()], types, implied, ordered, next: 0 }
    }

    /// The position of the type that `field` declares, unless that has had to be printed as a message.
    fn implied_by(&self, field: &Element) -> Option<usize> {
        self.implied.get(&field.text("name")?).copied().filter(|&position| !self.printed[position])
    }
}

impl Printer<'_> {
    /// Prints the fields, messages, enums and extensions of a file or a message.
    pub(super) fn declarations(&mut self, parent: &Element, name: &str, types: &str) -> Printed {
        let (mut fields, extensions) = (parent.children("field"), parent.children("extension"));
        self.sort(&mut fields, |field| field.number("number"));
        let mut scope = Scope::new(name, parent.children(types), &fields, &extensions);
        self.fields(&fields, &parent.children("oneof_decl"), &mut scope)?;
        for block in extensions.chunk_by(|a, b| a.text("extendee") == b.text("extendee")) {
            // Only one group to a block can be sure of its position.
            for block in block.chunk_by(|_, next| field_type(next) != Some(Type::Group)) {
                self.messages_before(&block[0], &mut scope)?;
                self.gap();
                self.open(&format!("extend {}", self.symbols.shorten(&block[0].dotted_name("extendee")?, name)))?;
                block.iter().try_for_each(|field| self.field(field, false, &mut scope))?;
                self.close()?;
            }
        }
        self.messages_until(scope.types.len(), &mut scope)?;
        parent.children("enum_type").iter().try_for_each(|enumeration| self.enumeration(enumeration, name))
    }

    fn messages_before(&mut self, field: &Element, scope: &mut Scope) -> Printed {
        scope.implied_by(field).map_or(Ok(()), |position| self.messages_until(position.min(scope.ordered), scope))
    }

    fn messages_until(&mut self, end: usize, scope: &mut Scope) -> Printed {
        for position in scope.next..end {
            if !std::mem::replace(&mut scope.printed[position], true) {
                let message = &scope.types[position];
                self.gap();
                self.message(&format!("message {}", message.name()?), message, scope.name)?;
                self.gap();
            }
        }
        scope.next = scope.next.max(end);
        Ok(())
    }

    fn message(&mut self, head: &str, message: &Element, scope: &str) -> Printed {
        let name = join(scope, &message.name()?);
        crate::protobuf::checks::check_name_length(&name)?;
        self.open(head)?;
        self.option_statements(message, &name)?;
        self.reservations(message, 1, MAX_FIELD_NUMBER)?;
        for range in message.children("extension_range") {
            let options = bracketed(&self.options(&range, &name)?);
            self.line(&format!("extensions {}{options};", number_range(&range, 1, MAX_FIELD_NUMBER)))?;
        }
        self.gap();
        self.declarations(message, &name, "nested_type")?;
        self.close()
    }

    fn fields(&mut self, fields: &[Element], oneofs: &[Element], scope: &mut Scope) -> Printed {
        // A proto3 field that is `optional` is in a oneof of its own, which the text does not show.
        let oneof_of = |field: &Element| field.number("oneof_index").filter(|_| !field.is_set("proto3_optional"));
        let mut members: HashMap<i32, Vec<&Element>> = HashMap::new();
        for field in fields {
            oneof_of(field).inspect(|&index| members.entry(index).or_default().push(field));
        }
        for field in fields {
            let Some(index) = oneof_of(field) else {
                self.messages_before(field, scope)?;
                self.field(field, false, scope)?;
                continue;
            };
            let Some(members) = members.remove(&index) else { continue };
            let Some(oneof) = oneofs.get(index as usize) else { invalid!("{} has no oneof {index}", scope.name) };
            if let Some(group) = members.iter().find(|member| scope.implied_by(member).is_some()) {
                self.messages_before(group, scope)?;
            }
            self.open(&format!("oneof {}", oneof.name()?))?;
            self.option_statements(oneof, scope.name)?;
            members.iter().try_for_each(|member| self.field(member, true, scope))?;
            self.close()?;
        }
        Ok(())
    }

    fn field(&mut self, field: &Element, in_oneof: bool, scope: &mut Scope) -> Printed {
        let name = field.name()?;
        let label = match label(field) {
            Label::Repeated => "repeated ",
            Label::Required => "required ",
            Label::Optional if in_oneof || (self.is_proto3 && !field.is_set("proto3_optional")) => "",
            Label::Optional => "optional ",
        };
        let number = field.number("number").unwrap_or(0);
        let tail = format!("= {number}{}", bracketed(&self.field_options(field, &name, scope.name)?));
        let is_group = field_type(field) == Some(Type::Group);
        let Some(position) = scope.implied_by(field) else {
            if is_group {
                invalid!("the group {} cannot be written as text in its place", join(scope.name, &name));
            }
            return self.line(&format!("{label}{} {name} {tail};", self.type_name(field, scope.name)?));
        };
        scope.printed[position] = true;
        let implied = &scope.types[position];
        if is_group {
            return self.message(&format!("{label}group {} {tail}", implied.name()?), implied, scope.name);
        }
        let entry = join(scope.name, &implied.name()?);
        let types = implied.children("field").into_iter().map(|field| self.type_name(&field, &entry));
        self.line(&format!("map<{}> {name} {tail};", types.collect::<Result<Vec<_>, _>>()?.join(", ")))
    }

    fn field_options(&self, field: &Element, name: &str, scope: &str) -> Result<Vec<String>, InvalidSchema> {
        let mut options = Vec::new();
        if let Some(default) = field.text("default_value") {
            options.push(format!("default = {}", default_literal(&default, field_type(field))?));
        }
        if let Some(json_name) = field.text("json_name").filter(|json_name| *json_name != camel_case(name, false)) {
            options.push(format!("json_name = {}", quoted(json_name.as_bytes())));
        }
        options.extend(self.options(field, scope)?);
        Ok(options)
    }

    fn type_name(&self, field: &Element, scope: &str) -> Result<String, InvalidSchema> {
        match (field.dotted_name("type_name")?, field_type(field)) {
            (name, _) if !name.is_empty() => Ok(self.symbols.shorten(&name, scope).to_owned()),
            (_, None | Some(Type::Message | Type::Enum | Type::Group)) => invalid!("{} has no type", field.name()?),
            (_, Some(scalar)) => Ok(scalar.as_str_name().trim_start_matches("TYPE_").to_ascii_lowercase()),
        }
    }
}

fn field_type(field: &Element) -> Option<Type> {
    Type::try_from(field.number("type")?).ok()
}

fn label(field: &Element) -> Label {
    field.number("label").and_then(|label| Label::try_from(label).ok()).unwrap_or(Label::Optional)
}

/// Whether `map<K, V>` says everything that the field and the type of its entries do.
fn is_map(field: &Element, entry: &Element) -> bool {
    let is_only_map_entry = |options: Element| options.is_set("map_entry") && options.encoded_len() == 2;
    let is_plain = |field: &Element, name: &str, number| {
        field.text("name").as_deref() == Some(name)
            && field.number("number") == Some(number)
            && label(field) == Label::Optional
    };
    label(field) == Label::Repeated
        && field.text("extendee").is_none()
        && entry.options().is_some_and(is_only_map_entry)
        && ["nested_type", "enum_type", "extension"].iter().all(|list| entry.children(list).is_empty())
        && matches!(&entry.children("field")[..], [k, v] if is_plain(k, "key", 1) && is_plain(v, "value", 2))
}

fn camel_case(name: &str, capitalize_first: bool) -> String {
    let words = name.split('_').enumerate().flat_map(|(index, word)| {
        let capitalize = capitalize_first || index > 0;
        word.chars().enumerate().map(move |(at, c)| if capitalize && at == 0 { c.to_ascii_uppercase() } else { c })
    });
    words.collect()
}

//! Writes a valid Avro schema in one spelling, which is that of Java's `Schema.toString`.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::{Kind, Node, defined_name, qualify, reserved_properties, split_name};
use crate::json_text;

type Object = Map<String, Value>;

const FIELD_PROPERTIES: &[&str] = &["name", "type", "doc", "default", "order", "aliases"];

pub(super) fn canonical(json: &Value, nodes: &[Node]) -> Value {
    Printer::new(nodes, false).schema(json, "")
}

/// Also sorts aliases, and the properties that Avro does not define.
pub(super) fn normalized(json: &Value, nodes: &[Node]) -> Value {
    Printer::new(nodes, true).schema(&json_text::sorted(json), "")
}

struct Printer<'a> {
    full_names: HashSet<&'a str>,
    sort_aliases: bool,
}

impl<'a> Printer<'a> {
    fn new(nodes: &'a [Node], sort_aliases: bool) -> Self {
        let full_names = nodes.iter().filter_map(|node| Some(node.kind.name()?.full.as_str())).collect();
        Self { full_names, sort_aliases }
    }

    fn schema(&self, json: &Value, namespace: &str) -> Value {
        match json {
            Value::String(name) => self.reference(name, namespace).into(),
            Value::Array(branches) => branches.iter().map(|branch| self.schema(branch, namespace)).collect(),
            Value::Object(object) => self.object(object, namespace),
            _ => json.clone(),
        }
    }

    /// Leaves out the enclosing namespace, unless the simple name could then mean another type.
    fn reference<'n>(&self, name: &'n str, enclosing: &str) -> &'n str {
        let (namespace, simple) = split_name(name);
        let is_taken = Kind::primitive(simple).is_some() || self.full_names.contains(simple);
        if namespace == enclosing && !is_taken { simple } else { name }
    }

    fn object(&self, object: &Object, enclosing: &str) -> Value {
        let word = object.get("type").and_then(Value::as_str).unwrap_or_default();
        let mut out = Object::from_iter([("type".to_owned(), word.into())]);
        match word {
            "record" | "error" | "enum" | "fixed" => return self.definition(word, object, enclosing, out),
            "array" => drop(out.insert("items".to_owned(), self.schema(&object["items"], enclosing))),
            "map" => drop(out.insert("values".to_owned(), self.schema(&object["values"], enclosing))),
            _ if object.len() == 1 || Kind::primitive(word).is_none() => return self.reference(word, enclosing).into(),
            _ => {}
        }
        copy_others(object, reserved_properties(word), &mut out);
        out.into()
    }

    fn definition(&self, word: &str, object: &Object, enclosing: &str, mut out: Object) -> Value {
        let full = defined_name(object, enclosing).unwrap_or_default();
        let (namespace, simple) = split_name(&full);
        out.insert("name".to_owned(), simple.into());
        if namespace != enclosing {
            out.insert("namespace".to_owned(), namespace.into());
        }
        copy(object, "doc", Value::is_string, &mut out);
        match word {
            "enum" => {
                copy(object, "symbols", Value::is_array, &mut out);
                copy(object, "default", Value::is_string, &mut out);
            }
            "fixed" => copy(object, "size", Value::is_number, &mut out),
            _ => {
                let fields = object["fields"].as_array().into_iter().flatten().filter_map(Value::as_object);
                out.insert("fields".to_owned(), fields.map(|field| self.field(field, namespace)).collect());
            }
        }
        copy_others(object, reserved_properties(word), &mut out);
        self.copy_aliases(object, &mut out, |alias| match split_name(&qualify(alias, namespace)) {
            (space, simple) if space == namespace => simple.to_owned(),
            (space, simple) => format!("{space}.{simple}"),
        });
        out.into()
    }

    fn field(&self, field: &Object, namespace: &str) -> Value {
        let mut out = Object::new();
        copy(field, "name", Value::is_string, &mut out);
        out.insert("type".to_owned(), self.schema(&field["type"], namespace));
        copy(field, "doc", Value::is_string, &mut out);
        copy(field, "default", |_| true, &mut out);
        let order = field.get("order").and_then(Value::as_str).map(str::to_lowercase);
        out.extend(order.filter(|order| order != "ascending").map(|order| ("order".to_owned(), order.into())));
        self.copy_aliases(field, &mut out, str::to_owned);
        copy_others(field, FIELD_PROPERTIES, &mut out);
        out.into()
    }

    fn copy_aliases(&self, from: &Object, to: &mut Object, spell: impl Fn(&str) -> String) {
        let aliases = from.get("aliases").and_then(Value::as_array).into_iter().flatten();
        let mut aliases: Vec<String> = aliases.filter_map(Value::as_str).map(spell).collect();
        if self.sort_aliases {
            aliases.sort();
        }
        if !aliases.is_empty() {
            to.insert("aliases".to_owned(), aliases.into());
        }
    }
}

fn copy(from: &Object, key: &str, is_wanted: fn(&Value) -> bool, to: &mut Object) {
    to.extend(from.get(key).filter(|value| is_wanted(value)).map(|value| (key.to_owned(), value.clone())));
}

fn copy_others(from: &Object, reserved: &[&str], to: &mut Object) {
    let others = from.iter().filter(|(key, _)| !reserved.contains(&key.as_str()));
    to.extend(others.map(|(key, value)| (key.clone(), value.clone())));
}

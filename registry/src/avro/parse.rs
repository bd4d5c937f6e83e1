//! Turns an Avro schema's JSON into nodes.
//!
//! Two things that Java's parser refuses by default are accepted, because registries hold them: a default that does not
//! fit its field, and a namespace with other characters than a name may have. Kafka Connect makes namespaces of topics'
//! names, which often have hyphens.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Map, Value};

use super::{Field, Kind, Name, Node, NodeId, defined_name, qualify, reserved_properties, split_name};
use crate::limits::MAX_NAME_BYTES;
use crate::{InvalidSchema, invalid};

type Object = Map<String, Value>;

#[derive(Default)]
pub(super) struct Parser {
    nodes: Vec<Node>,
    defined: HashMap<String, NodeId>,
    /// Names that have been used before their definition, and the nodes that are kept for them.
    awaited: BTreeMap<String, NodeId>,
}

impl Parser {
    pub fn parse(&mut self, json: &Value, namespace: &str) -> Result<NodeId, InvalidSchema> {
        match json {
            Value::String(name) => self.find(name, namespace),
            Value::Array(branches) => {
                let branches = branches.iter().map(|branch| self.parse(branch, namespace)).collect::<Result<_, _>>()?;
                Ok(self.add(Kind::Union(branches), Map::new()))
            }
            Value::Object(object) => self.parse_object(object, namespace),
            _ => invalid!("a type must be a name, an object or an array, and not {json}"),
        }
    }

    /// Makes the checks that have to wait until every name is defined.
    pub fn finish(self) -> Result<Vec<Node>, InvalidSchema> {
        if let Some(name) = self.awaited.keys().next() {
            invalid!("the type {name:?} is not defined in the schema or its references");
        }
        for node in &self.nodes {
            let Kind::Union(branches) = &node.kind else { continue };
            let mut seen = HashSet::new();
            for kind in branches.iter().map(|branch| &self.nodes[branch.0].kind) {
                let name = kind.name().map_or(kind.word(), |name| &name.full);
                if matches!(kind, Kind::Union(_)) {
                    invalid!("a union cannot have another union as a branch");
                } else if !seen.insert(name) {
                    invalid!("a union has the branch {name:?} twice");
                }
            }
        }
        Ok(self.nodes)
    }

    fn parse_object(&mut self, object: &Object, namespace: &str) -> Result<NodeId, InvalidSchema> {
        let Some(word) = object.get("type").and_then(Value::as_str) else {
            invalid!("a type that is written as an object needs a \"type\" that is a string");
        };
        let reserved = reserved_properties(word);
        let attributes = object.iter().filter(|(key, _)| !reserved.contains(&key.as_str()));
        let attributes = attributes.map(|(key, value)| (key.clone(), value.clone())).collect();
        let kind = match word {
            "record" | "error" | "enum" | "fixed" => return self.define(word, object, attributes, namespace),
            "array" => Kind::Array(self.parse(required(object, "an array", "items")?, namespace)?),
            "map" => Kind::Map(self.parse(required(object, "a map", "values")?, namespace)?),
            _ => match Kind::primitive(word) {
                Some(kind) => kind,
                None => return self.find(word, namespace),
            },
        };
        Ok(self.add(kind, attributes))
    }

    fn define(
        &mut self,
        word: &str,
        object: &Object,
        attributes: Object,
        enclosing: &str,
    ) -> Result<NodeId, InvalidSchema> {
        let name = parse_name(word, object, enclosing)?;
        let full = name.full.clone();
        let earlier = self.defined.get(&full).copied();
        let id = earlier.or_else(|| self.awaited.remove(&full)).unwrap_or_else(|| self.add(Kind::Null, Map::new()));
        self.defined.insert(full.clone(), id);
        let kind = match word {
            "enum" => parse_enum(name, object).map_err(|error| error.within(&full))?,
            "fixed" => match object.get("size").and_then(Value::as_u64).filter(|&size| size <= i32::MAX as u64) {
                Some(size) => Kind::Fixed { name, size: size as usize },
                None => invalid!("the fixed type {full:?} needs a \"size\" that is a whole number of bytes"),
            },
            _ if earlier.is_some() => invalid!("the type {full:?} is defined twice"),
            _ => Kind::Record { fields: self.parse_fields(&name, object)?, name },
        };
        let node = Node { kind, attributes };
        // Java lets an enum or a fixed type be defined again in the same way.
        if earlier.is_some() && self.nodes[id.0] != node {
            invalid!("the type {full:?} is defined twice");
        }
        self.nodes[id.0] = node;
        Ok(id)
    }

    fn parse_fields(&mut self, record: &Name, object: &Object) -> Result<Vec<Field>, InvalidSchema> {
        let Some(definitions) = object.get("fields").and_then(Value::as_array) else {
            invalid!("the record {:?} needs an array of \"fields\"", record.full);
        };
        let mut seen = HashSet::new();
        let mut fields = Vec::new();
        for definition in definitions {
            let Some((object, name)) = definition.as_object().zip(definition["name"].as_str()) else {
                invalid!("each field of {:?} must be an object with a \"name\"", record.full);
            };
            if !seen.insert(name) {
                invalid!("the record {:?} has the field {name:?} twice", record.full);
            }
            let field = self.parse_field(name, object, split_name(&record.full).0);
            fields.push(field.map_err(|error| error.within(format_args!("{}.{name}", record.simple())))?);
        }
        Ok(fields)
    }

    fn parse_field(&mut self, name: &str, object: &Object, namespace: &str) -> Result<Field, InvalidSchema> {
        check_name(name)?;
        if let Some(order) = object.get("order")
            && !matches!(order.as_str().map(str::to_lowercase).as_deref(), Some("ascending" | "descending" | "ignore"))
        {
            invalid!("the order must be \"ascending\", \"descending\" or \"ignore\", and not {order}");
        }
        Ok(Field {
            name: name.to_owned(),
            node: self.parse(required(object, "a field", "type")?, namespace)?,
            default: object.get("default").cloned(),
            aliases: aliases(object)?.into_iter().map(str::to_owned).collect(),
        })
    }

    fn find(&mut self, name: &str, namespace: &str) -> Result<NodeId, InvalidSchema> {
        if let Some(kind) = Kind::primitive(name) {
            return Ok(self.add(kind, Map::new()));
        }
        let full = checked_length(qualify(name, namespace))?;
        let known = self.defined.get(&full).or_else(|| self.defined.get(name)).or_else(|| self.awaited.get(&full));
        Ok(known.copied().unwrap_or_else(|| {
            let id = self.add(Kind::Null, Map::new());
            self.awaited.insert(full, id);
            id
        }))
    }

    fn add(&mut self, kind: Kind, attributes: Object) -> NodeId {
        self.nodes.push(Node { kind, attributes });
        NodeId(self.nodes.len() - 1)
    }
}

fn parse_name(word: &str, object: &Object, enclosing: &str) -> Result<Name, InvalidSchema> {
    let Some(full) = defined_name(object, enclosing) else { invalid!("the type {word:?} needs a \"name\"") };
    let full = checked_length(full)?;
    let (namespace, simple) = split_name(&full);
    check_name(simple)?;
    if Kind::primitive(&full).is_some() {
        invalid!("a type cannot be named {full:?}, which is a primitive type");
    }
    let aliases = aliases(object)?.into_iter().map(|alias| checked_length(qualify(alias, namespace)));
    Ok(Name { aliases: aliases.collect::<Result<_, _>>()?, full })
}

fn parse_enum(name: Name, object: &Object) -> Result<Kind, InvalidSchema> {
    let Some(symbols) = object.get("symbols").and_then(strings) else {
        invalid!("an enum needs \"symbols\" that are an array of strings");
    };
    let mut seen = HashSet::new();
    for &symbol in &symbols {
        check_name(symbol)?;
        if !seen.insert(symbol) {
            invalid!("the symbol {symbol:?} is listed twice");
        }
    }
    let default = object.get("default").and_then(Value::as_str);
    if let Some(default) = default.filter(|default| !seen.contains(default)) {
        invalid!("the default {default:?} is not one of the symbols");
    }
    let symbols = symbols.into_iter().map(str::to_owned).collect();
    Ok(Kind::Enum { name, symbols, default: default.map(str::to_owned) })
}

fn required<'a>(object: &'a Object, what: &str, key: &str) -> Result<&'a Value, InvalidSchema> {
    object.get(key).ok_or_else(|| InvalidSchema::new(format_args!("{what} needs {key:?}")))
}

fn aliases(object: &Object) -> Result<Vec<&str>, InvalidSchema> {
    let aliases = object.get("aliases").map_or(Some(Vec::new()), strings);
    aliases.ok_or_else(|| InvalidSchema::new("\"aliases\" must be an array of strings"))
}

fn strings(json: &Value) -> Option<Vec<&str>> {
    json.as_array()?.iter().map(Value::as_str).collect()
}

fn check_name(name: &str) -> Result<(), InvalidSchema> {
    let begins_well = name.starts_with(|first: char| first.is_alphabetic() || first == '_');
    if !begins_well || !name.chars().all(|c| c.is_alphanumeric() || c == '_') {
        invalid!("{name:?} is not a valid name: use letters, digits and underscores, and no digit first");
    }
    checked_length(name).map(drop)
}

fn checked_length<T: AsRef<str>>(name: T) -> Result<T, InvalidSchema> {
    if name.as_ref().len() > MAX_NAME_BYTES {
        invalid!("a name is longer than {MAX_NAME_BYTES} bytes: {}", name.as_ref());
    }
    Ok(name)
}

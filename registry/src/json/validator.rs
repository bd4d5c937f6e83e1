//! Validates values with the `jsonschema` crate, which is given a [`Graph`] as one flat list of definitions.

use std::collections::HashSet;

use jsonschema::{Draft, PatternOptions, ValidationError};
use serde_json::{Map, Value, json};

use super::graph::{ANYTHING, Graph, Id, NOTHING, Subschema};
use crate::limits::{MAX_PATTERN_BYTES, MAX_VALIDATION_DEPTH};
use crate::{InvalidSchema, abbreviate};

/// What the `regex` crate allows one pattern by default.
const MAX_BYTES_OF_ONE_PATTERN: usize = 10 << 20;

#[derive(Debug)]
pub(super) struct Validator {
    compiled: jsonschema::Validator,
    max_value_depth: usize,
}

impl Validator {
    pub fn new(graph: &Graph) -> Result<Self, InvalidSchema> {
        let max_value_depth = MAX_VALIDATION_DEPTH / graph.combinator_depth()?;
        let definitions =
            graph.subschemas.iter().enumerate().map(|(id, subschema)| (id.to_string(), definition(subschema)));
        let flat = json!({"allOf": [reference(graph.root)], "$defs": definitions.collect::<Map<_, _>>()});
        let compiled = compile(&flat, pattern_count(graph)).map_err(|error| {
            let path = error.instance_path().to_string();
            let mut tokens = path.splitn(4, '/').skip(2);
            match tokens.next().and_then(|id| graph.subschemas.get(id.parse::<Id>().ok()?)) {
                Some(at) => InvalidSchema::new(&error).within([&at.location, tokens.next().unwrap_or("")].join("/")),
                None => InvalidSchema::new(&error),
            }
        })?;
        Ok(Self { compiled, max_value_depth })
    }

    pub fn validate(&self, value: &Value) -> Result<(), String> {
        if is_deeper(value, self.max_value_depth) {
            return Err(format!("the value nests more than {} levels deep", self.max_value_depth));
        }
        self.compiled.validate(value).map_err(|error| {
            let reason = abbreviate(&error.masked_with(abbreviate(&error.instance().to_string(), 60)).to_string(), 300);
            match error.instance_path().to_string().trim_start_matches('/') {
                "" => reason,
                path => format!("{}: {reason}", abbreviate(&path.replace('/', "."), 200)),
            }
        })
    }
}

/// Compiles a schema of draft 2020-12 that is one of `patterns` to share the memory for patterns.
pub(super) fn compile(schema: &Value, patterns: usize) -> Result<jsonschema::Validator, ValidationError<'static>> {
    let pattern_bytes = (MAX_PATTERN_BYTES / patterns.max(1)).min(MAX_BYTES_OF_ONE_PATTERN);
    jsonschema::options()
        .offline()
        .with_draft(Draft::Draft202012)
        .with_pattern_options(PatternOptions::fancy_regex().size_limit(pattern_bytes))
        .build(schema)
}

pub(super) fn pattern_count(graph: &Graph) -> usize {
    let patterns = graph.subschemas.iter().flat_map(|subschema| {
        let names = subschema.map("patternProperties").keys().map(String::as_str);
        names.chain(subschema.assertions.get("pattern").and_then(Value::as_str))
    });
    patterns.collect::<HashSet<_>>().len()
}

fn definition(subschema: &Subschema) -> Value {
    let mut keywords = subschema.assertions.clone();
    for (&keyword, &id) in &subschema.singles {
        keywords.insert(keyword.to_owned(), reference(id));
    }
    for (&keyword, ids) in &subschema.lists {
        keywords.insert(keyword.to_owned(), ids.iter().copied().map(reference).collect());
    }
    for (&keyword, ids) in &subschema.maps {
        keywords.insert(keyword.to_owned(), ids.iter().map(|(name, &id)| (name.clone(), reference(id))).collect());
    }
    keywords.into()
}

fn reference(id: Id) -> Value {
    match id {
        ANYTHING => true.into(),
        NOTHING => false.into(),
        _ => json!({"$ref": format!("#/$defs/{id}")}),
    }
}

fn is_deeper(value: &Value, levels: usize) -> bool {
    match value {
        Value::Array(items) => levels == 0 || items.iter().any(|item| is_deeper(item, levels - 1)),
        Value::Object(members) => levels == 0 || members.values().any(|member| is_deeper(member, levels - 1)),
        _ => false,
    }
}

//! Validates values against a [`Graph`].
//!
//! The `jsonschema` crate checks the keywords that have no subschemas. Subschemas are applied here, because the crate
//! takes exponential time on a recursive schema whose branches descend into the same property.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use jsonschema::{Draft, PatternOptions, ValidationError};
use serde_json::{Map, Value, json};

use super::documents::address;
use super::graph::{ANYTHING, Graph, Id, NOTHING};
use crate::limits::{MAX_PATTERN_BYTES, MAX_VALIDATION_DEPTH, MAX_VALIDATION_STEPS};
use crate::{InvalidSchema, abbreviate};

/// What the `regex` crate allows one pattern by default.
const MAX_BYTES_OF_ONE_PATTERN: usize = 10 << 20;

#[derive(Debug)]
pub(super) struct Validator {
    /// For each subschema, its keywords that have no subschemas.
    assertions: Vec<Arc<jsonschema::Validator>>,
    /// The patterns of `patternProperties`.
    name_patterns: HashMap<String, Arc<jsonschema::Validator>>,
}

impl Validator {
    pub fn new(graph: &Graph) -> Result<Self, InvalidSchema> {
        let (pattern_count, mut compiled) = (pattern_count(graph), HashMap::new());
        let mut compile_once = |schema: Value, location: &str| {
            let key = schema.to_string();
            if !compiled.contains_key(&key) {
                let place = |error: &ValidationError| format!("{location}{}", error.instance_path());
                let validator =
                    compile(&schema, pattern_count).map_err(|e| InvalidSchema::new(&e).within(place(&e)))?;
                compiled.insert(key.clone(), Arc::new(validator));
            }
            Ok::<_, InvalidSchema>(compiled[&key].clone())
        };
        let (mut assertions, mut name_patterns) = (Vec::new(), HashMap::new());
        for subschema in &graph.subschemas {
            assertions.push(compile_once(subschema.assertions.clone().into(), &subschema.location)?);
            for pattern in subschema.map("patternProperties").keys() {
                name_patterns.insert(pattern.clone(), compile_once(json!({"pattern": pattern}), &subschema.location)?);
            }
        }
        Ok(Self { assertions, name_patterns })
    }

    pub fn validate(&self, graph: &Graph, value: &Value) -> Result<(), String> {
        let mut run = Validation { validator: self, graph, known: HashMap::new(), steps: 0, depth: 0, gave_up: false };
        let outcome = run.apply(graph.root, value, &mut None);
        if run.gave_up {
            return Err("the value is too deep or too large to be validated against this schema".to_owned());
        }
        outcome.map_err(|failure| {
            let Failure { id, value, reason, path } = *failure;
            let shown = abbreviate(&value.to_string(), 60);
            let reason = match (reason, self.assertions[id].validate(value)) {
                (None, Err(error)) => abbreviate(&error.masked_with(shown).to_string(), 300),
                (reason, _) => format!("{shown} {}", reason.unwrap_or("is not valid")),
            };
            let path: Vec<String> = path.iter().rev().map(|step| abbreviate(step, 100)).collect();
            if path.is_empty() { reason } else { format!("{}: {reason}", path.join(".")) }
        })
    }
}

/// Compiles keywords of draft 2020-12, whose pattern is one of `patterns` that share the memory for them.
pub(super) fn compile(schema: &Value, patterns: usize) -> Result<jsonschema::Validator, ValidationError<'static>> {
    let pattern_bytes = (MAX_PATTERN_BYTES / patterns.max(1)).min(MAX_BYTES_OF_ONE_PATTERN);
    jsonschema::options()
        .offline()
        .with_draft(Draft::Draft202012)
        .with_pattern_options(PatternOptions::fancy_regex().size_limit(pattern_bytes))
        .build(schema)
}

pub(super) fn pattern_count(graph: &Graph) -> usize {
    let with_pattern = graph.subschemas.iter().filter(|subschema| subschema.assertions.contains_key("pattern"));
    let names = graph.subschemas.iter().flat_map(|subschema| subschema.map("patternProperties").keys().cloned());
    with_pattern.map(|subschema| json!(subschema.assertions).to_string()).chain(names).collect::<HashSet<_>>().len()
}

/// The validation of one value.
struct Validation<'a, 'v> {
    validator: &'a Validator,
    graph: &'a Graph,
    /// The outcomes for nested arrays and objects, by subschema and by the value's address.
    known: HashMap<(Id, usize), Outcome<'v>>,
    steps: usize,
    depth: usize,
    /// A limit has been passed, so no outcome means anything.
    gave_up: bool,
}

type Outcome<'v> = Result<(), Box<Failure<'v>>>;

/// The positions of the items or properties that have been evaluated, if some keyword needs to know.
type Evaluated = Option<BTreeSet<usize>>;

#[derive(Clone)]
struct Failure<'v> {
    id: Id,
    value: &'v Value,
    /// It is `None` if one of the subschema's assertions has failed.
    reason: Option<&'static str>,
    /// The way to the value, innermost first.
    path: Vec<Arc<str>>,
}

fn fail<'v>(id: Id, value: &'v Value, reason: Option<&'static str>) -> Outcome<'v> {
    Err(Box::new(Failure { id, value, reason, path: Vec::new() }))
}

impl<'v> Validation<'_, 'v> {
    /// Adds to `evaluated` only if the value is valid.
    fn apply(&mut self, id: Id, value: &'v Value, evaluated: &mut Evaluated) -> Outcome<'v> {
        self.steps += 1;
        self.gave_up |= self.steps > MAX_VALIDATION_STEPS || self.depth >= MAX_VALIDATION_DEPTH;
        if id == NOTHING || self.gave_up {
            return fail(id, value, Some("is not allowed here"));
        } else if !self.validator.assertions[id].is_valid(value) {
            return fail(id, value, None);
        }
        let unevaluated = if value.is_array() { "unevaluatedItems" } else { "unevaluatedProperties" };
        let unevaluated = self.graph.subschemas[id].single(unevaluated);
        let mut own = (evaluated.is_some() || unevaluated.is_some()).then(BTreeSet::new);
        self.depth += 1;
        let outcome = self.combinators(id, value, &mut own).and_then(|()| match value {
            Value::Object(members) => self.properties(id, value, members, unevaluated, &mut own),
            Value::Array(items) => self.items(id, value, items, unevaluated, &mut own),
            _ => Ok(()),
        });
        self.depth -= 1;
        if let (Ok(()), Some(evaluated)) = (&outcome, evaluated) {
            evaluated.extend(own.into_iter().flatten());
        }
        outcome
    }

    fn combinators(&mut self, id: Id, value: &'v Value, evaluated: &mut Evaluated) -> Outcome<'v> {
        let subschema = &self.graph.subschemas[id];
        self.steps += subschema.map("dependentSchemas").len();
        let dependents = subschema.map("dependentSchemas").iter().filter(|(name, _)| value.get(name).is_some());
        for &part in subschema.list("allOf").iter().chain(dependents.map(|(_, dependent)| dependent)) {
            self.apply(part, value, evaluated)?;
        }
        if let Some(branches) = subschema.branches() {
            let (mut matches, mut nested_failures) = (0, Vec::new());
            for &branch in branches {
                match self.apply(branch, value, evaluated) {
                    Ok(()) => matches += 1,
                    Err(failure) => nested_failures.extend((!failure.path.is_empty()).then_some(failure)),
                }
            }
            match matches {
                // Only one branch has the value's type, so it is the one that was meant.
                0 if nested_failures.len() == 1 => return Err(nested_failures.remove(0)),
                0 => return fail(id, value, Some("matches no branch of its anyOf or oneOf")),
                2.. if !subschema.list("oneOf").is_empty() => {
                    return fail(id, value, Some("matches several branches of its oneOf"));
                }
                _ => {}
            }
        }
        if subschema.single("not").is_some_and(|forbidden| self.apply(forbidden, value, &mut None).is_ok()) {
            return fail(id, value, Some("matches a schema that it must not"));
        }
        let Some(condition) = subschema.single("if") else { return Ok(()) };
        let consequence = if self.apply(condition, value, evaluated).is_ok() { "then" } else { "else" };
        self.apply(subschema.single(consequence).unwrap_or(ANYTHING), value, evaluated)
    }

    fn properties(
        &mut self,
        id: Id,
        object: &'v Value,
        members: &'v Map<String, Value>,
        unevaluated: Option<Id>,
        evaluated: &mut Evaluated,
    ) -> Outcome<'v> {
        let subschema = &self.graph.subschemas[id];
        if subschema.maps.is_empty() && subschema.singles.is_empty() {
            return Ok(());
        }
        let (declared, patterns) = (subschema.map("properties"), subschema.map("patternProperties"));
        for (position, (name, member)) in members.iter().enumerate() {
            self.steps += 1 + patterns.len();
            if subschema.single("propertyNames").is_some_and(|names| !self.accepts_name(names, name)) {
                return fail(id, object, Some("has a property whose name is not allowed"));
            }
            let name_patterns = &self.validator.name_patterns;
            let matching = patterns.iter().filter(|(pattern, _)| name_patterns[*pattern].is_valid(&json!(name)));
            let mut schemas = declared.get(name).into_iter().chain(matching.map(|(_, id)| id)).copied().peekable();
            let is_new = evaluated.as_ref().is_none_or(|evaluated| !evaluated.contains(&position));
            let rest = subschema.single("additionalProperties").or(unevaluated.filter(|_| is_new));
            let rest = rest.filter(|_| schemas.peek().is_none());
            for schema in schemas.chain(rest) {
                self.descend(schema, member, || name.as_str().into())?;
                evaluated.as_mut().map(|evaluated| evaluated.insert(position));
            }
            if self.gave_up || self.steps > MAX_VALIDATION_STEPS {
                return self.apply(NOTHING, object, &mut None);
            }
        }
        Ok(())
    }

    fn accepts_name(&mut self, names: Id, name: &str) -> bool {
        let mut run = Validation { known: HashMap::new(), ..*self };
        let name = json!(name);
        let is_valid = run.apply(names, &name, &mut None).is_ok();
        (self.steps, self.gave_up) = (run.steps, run.gave_up);
        is_valid
    }

    fn items(
        &mut self,
        id: Id,
        array: &'v Value,
        items: &'v [Value],
        unevaluated: Option<Id>,
        evaluated: &mut Evaluated,
    ) -> Outcome<'v> {
        let (subschema, mut contained) = (&self.graph.subschemas[id], 0);
        if subschema.singles.is_empty() && subschema.list("prefixItems").is_empty() {
            return Ok(());
        }
        self.steps += items.len();
        for (position, item) in items.iter().enumerate() {
            let is_new = evaluated.as_ref().is_none_or(|evaluated| !evaluated.contains(&position));
            let schema = subschema.list("prefixItems").get(position).copied().or(subschema.single("items"));
            let step = || position.to_string().into();
            if let Some(schema) = schema.or(unevaluated.filter(|_| is_new)) {
                self.descend(schema, item, step)?;
            } else if subschema.single("contains").is_some_and(|wanted| self.descend(wanted, item, step).is_ok()) {
                contained += 1;
            } else {
                continue;
            }
            evaluated.as_mut().map(|evaluated| evaluated.insert(position));
        }
        let bound = |keyword, default| subschema.assertions.get(keyword).and_then(Value::as_f64).unwrap_or(default);
        let allowed = bound("minContains", 1.0)..=bound("maxContains", f64::MAX);
        if subschema.single("contains").is_some() && !allowed.contains(&f64::from(contained)) {
            return fail(id, array, Some("has too few or too many items that match its \"contains\""));
        }
        Ok(())
    }

    fn descend(&mut self, id: Id, value: &'v Value, step: impl Fn() -> Arc<str>) -> Outcome<'v> {
        let key = (value.is_object() || value.is_array()).then(|| (id, address(value)));
        let outcome = key.and_then(|key| self.known.get(&key).cloned()).unwrap_or_else(|| {
            let steps_before = self.steps;
            let outcome = self.apply(id, value, &mut None);
            // What is quick to find out again is not worth its memory.
            self.known.extend(key.filter(|_| self.steps - steps_before > 64).map(|key| (key, outcome.clone())));
            outcome
        });
        outcome.map_err(|mut failure| {
            failure.path.push(step());
            failure
        })
    }
}

//! Compares the keywords for objects. An object is open unless `additionalProperties` limits its other properties.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde_json::Value;

use super::values::{Types, Values, spelling};
use super::{Claim, Inclusion};
use crate::comparison::{Needs, Step};
use crate::json::graph::{ANYTHING, Id, NOTHING, Subschema};

impl Inclusion {
    pub(super) fn objects_accept(&self, id: Id, values: &Rc<Values>, needs: &mut Needs<Claim>) {
        let reader = &self.subschemas[id];
        if reader.maps.is_empty() && reader.singles.is_empty() && reader.assertions.keys().all(|key| key == "type") {
            return;
        }
        let declared =
            values.accepted_by.iter().chain([&id]).flat_map(|&id| self.subschemas[id].map("properties").keys());
        let names: BTreeSet<&str> = declared.map(String::as_str).collect();
        let required: BTreeSet<&str> = self.written(values, "required").flat_map(strings).collect();
        needs.spend(names.len() + required.len());
        // This subschema bounds the properties that the writer does not name.
        let mut writers = values.accepted_by.iter().map(|&id| &self.subschemas[id]);
        let bounding = writers.clone().find(|writer| writer.single("additionalProperties") == Some(NOTHING));
        let bounding = bounding.or_else(|| writers.find(|writer| writer.single("additionalProperties").is_some()));
        let closed = bounding.filter(|writer| {
            writer.single("additionalProperties") == Some(NOTHING) && writer.map("patternProperties").is_empty()
        });

        for name in names {
            if !needs.spend(values.accepted_by.len() / 8) {
                return;
            }
            self.property_accepts(id, name, values, needs);
        }
        self.other_properties_accept(reader, values, bounding.unwrap_or(&self.subschemas[ANYTHING]), needs);
        for name in reader.assertions.get("required").into_iter().flat_map(strings) {
            if needs.spend(1) && !required.contains(name) {
                needs.refute(
                    Step::Field(name),
                    format_args!("the reader requires this property, and the writer does not"),
                );
            }
        }
        self.dependencies_accept(reader, values, &required, needs);
        self.names_accept(reader, values, closed, needs);
        let least = self.least(values, "minProperties").max(required.len() as u64);
        let most = closed.map_or(u64::MAX, |writer| writer.map("properties").len() as u64);
        self.sizes_accept(
            id,
            ["minProperties", "maxProperties"],
            least,
            most.min(self.most(values, "maxProperties")),
            needs,
        );
    }

    fn property_accepts(&self, id: Id, name: &str, values: &Values, needs: &mut Needs<Claim>) {
        let step = Step::Field(name);
        let Some(mut readers) = self.property(id, name) else {
            return needs.refute(step, format_args!("the reader's patternProperties cannot be matched with this name"));
        };
        if readers.is_empty() {
            // Taking the property to be unevaluated can only make the reader seem stricter.
            readers.extend(self.subschemas[id].single("unevaluatedProperties"));
        }
        let written = self.written_property(values, name);
        let is_named = |&writer: &Id| self.subschemas[writer].map("properties").contains_key(name);
        let is_new = written.iter().all(|&written| written == ANYTHING) && !values.accepted_by.iter().any(is_named);
        for reader in readers {
            let claim = Claim::Includes(reader, written.clone());
            if reader == NOTHING {
                needs.require_or(
                    step,
                    vec![claim],
                    format_args!("the writer allows this property, and the reader does not"),
                );
            } else if is_new {
                let reason = format_args!(
                    "only the reader declares this property, and the writer's open object allows any value here"
                );
                needs.require_or(step, vec![claim], reason);
            } else {
                needs.require(step, claim);
            }
        }
    }

    /// Checks the properties that neither side names.
    fn other_properties_accept(
        &self,
        reader: &Subschema,
        values: &Values,
        writer: &Subschema,
        needs: &mut Needs<Claim>,
    ) {
        let (patterns, written_patterns) = (reader.map("patternProperties"), writer.map("patternProperties"));
        let written_rest = writer.single("additionalProperties").unwrap_or(ANYTHING);
        for (pattern, &schema) in patterns {
            if !needs.spend(values.accepted_by.len()) {
                return;
            }
            let same =
                values.accepted_by.iter().filter_map(|&id| self.subschemas[id].map("patternProperties").get(pattern));
            let same: Vec<Id> = same.copied().collect();
            if same.is_empty() {
                for &written in written_patterns.values().chain([&written_rest]) {
                    needs.require(Step::Field(pattern), Claim::Includes(schema, vec![written]));
                }
            } else {
                needs.require(Step::Field(pattern), Claim::Includes(schema, same));
            }
        }
        let Some(rest) = reader.single("additionalProperties").or(reader.single("unevaluatedProperties")) else {
            return;
        };
        for (pattern, &written) in written_patterns.iter().filter(|(pattern, _)| !patterns.contains_key(*pattern)) {
            needs.require(Step::Field(pattern), Claim::Includes(rest, vec![written]));
        }
        let claim = Claim::Includes(rest, vec![written_rest]);
        if rest == NOTHING {
            let reason = format_args!("the writer allows additional properties, and the reader does not");
            needs.require_or(Step::Here, vec![claim], reason);
        } else {
            needs.require(Step::Values, claim);
        }
    }

    fn dependencies_accept(
        &self,
        reader: &Subschema,
        values: &Values,
        required: &BTreeSet<&str>,
        needs: &mut Needs<Claim>,
    ) {
        let may_have =
            |name| self.written_property(values, name).iter().all(|&id| !self.subschemas.types(id).is_empty());
        let lists = reader.assertions.get("dependentRequired").and_then(Value::as_object).into_iter().flatten();
        for (name, others) in lists.filter(|(name, _)| may_have(name)) {
            let written = self.written(values, "dependentRequired").flat_map(|lists| strings(&lists[name]));
            let written: BTreeSet<&str> = written.chain([name.as_str()]).collect();
            needs.spend(written.len() + strings(others).count());
            for other in strings(others).filter(|other| !required.contains(other) && !written.contains(other)) {
                let reason =
                    format_args!("the reader requires this property if there is {name:?}, and the writer does not");
                needs.refute(Step::Field(other), reason);
            }
        }
        for (name, &schema) in reader.map("dependentSchemas").iter().filter(|(name, _)| may_have(name)) {
            let written =
                values.accepted_by.iter().filter_map(|&id| self.subschemas[id].map("dependentSchemas").get(name));
            let values = self.narrowed(values, &written.copied().collect::<Vec<_>>());
            needs.require(Step::Here, Claim::Accepts(schema, values.only(Types::OBJECT)));
        }
    }

    fn names_accept(&self, reader: &Subschema, values: &Values, closed: Option<&Subschema>, needs: &mut Needs<Claim>) {
        let Some(schema) = reader.single("propertyNames") else { return };
        let written = values.accepted_by.iter().filter_map(|&id| self.subschemas[id].single("propertyNames"));
        let names = self.values_of(&written.collect::<Vec<_>>()).only(Types::STRING);
        let reason = format_args!("the reader's propertyNames refuses a name that the writer allows");
        let any_name = Claim::Accepts(schema, Rc::clone(&names));
        let Some(closed) = closed else { return needs.require_or(Step::Here, vec![any_name], reason) };
        for name in closed.map("properties").keys() {
            let this_name = Claim::Accepts(schema, names.only_constant(spelling(&name.as_str().into())));
            needs.require_or(Step::Field(name), vec![any_name.clone(), this_name], reason);
        }
    }

    fn written_property(&self, values: &Values, name: &str) -> Vec<Id> {
        self.subschemas.spend(values.accepted_by.len() / 8);
        values.accepted_by.iter().filter_map(|&id| self.property(id, name)).flatten().collect()
    }

    /// The subschemas that an object applies to a property, or `None` if a pattern could not be tried.
    fn property(&self, id: Id, name: &str) -> Option<Vec<Id>> {
        let object = &self.subschemas[id];
        let mut schemas = Vec::from_iter(object.map("properties").get(name).copied());
        for (pattern, &schema) in object.map("patternProperties") {
            if self.subschemas.passes("pattern", &pattern.as_str().into(), &name.into())? {
                schemas.push(schema);
            }
        }
        if schemas.is_empty() {
            schemas.extend(object.single("additionalProperties"));
        }
        Some(schemas)
    }
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

//! Compares the keywords for arrays.

use serde_json::Value;

use super::bounds::refute_keyword;
use super::values::Values;
use super::{Claim, Inclusion};
use crate::comparison::{Needs, Step};
use crate::json::graph::Id;

impl Inclusion {
    pub(super) fn arrays_accept(&self, id: Id, values: &Values, needs: &mut Needs<Claim>) {
        let reader = &self.subschemas[id];
        let prefixes = values.accepted_by.iter().chain([&id]).map(|&id| self.subschemas[id].list("prefixItems").len());
        // Every position from this one on has the same subschemas.
        let rest = prefixes.max().unwrap_or(0);
        let mut most = self.most(values, "maxItems");
        for position in 0..=rest {
            if position as u64 >= most || !needs.spend(values.accepted_by.len()) {
                break;
            }
            let written: Vec<Id> = values.accepted_by.iter().filter_map(|&id| self.item(id, position)).collect();
            if written.iter().any(|&item| self.subschemas.types(item).is_empty()) {
                most = position as u64;
            // Taking every item to be unevaluated can only make the reader seem stricter.
            } else if let Some(item) = self.item(id, position).or(reader.single("unevaluatedItems")) {
                let name = position.to_string();
                let step = if position == rest { Step::Items } else { Step::Field(&name) };
                needs.require(step, Claim::Includes(item, written));
            }
        }
        self.sizes_accept(id, ["minItems", "maxItems"], self.least(values, "minItems"), most, needs);
        let unique = Value::Bool(true);
        if reader.assertions.get("uniqueItems") == Some(&unique)
            && most > 1
            && !self.written(values, "uniqueItems").any(|written| *written == unique)
        {
            refute_keyword("uniqueItems", &unique, needs);
        }
        if let Some(wanted) = reader.single("contains") {
            // With a maximum, a wider subschema could match too many items.
            let alike = values.accepted_by.iter().filter(|&&writer| self.subschemas.have_same_keywords(id, writer));
            let written = alike.filter_map(|&writer| self.subschemas[writer].single("contains"));
            let options = written.filter(|_| !reader.assertions.contains_key("maxContains"));
            let options = options.map(|written| Claim::Includes(wanted, vec![written])).collect();
            needs.require_or(Step::Here, options, format_args!("the reader's \"contains\" is new or stricter"));
        }
    }

    fn item(&self, id: Id, position: usize) -> Option<Id> {
        let array = &self.subschemas[id];
        let unevaluated = || array.single("unevaluatedItems").filter(|_| array.combined().next().is_none());
        array.list("prefixItems").get(position).copied().or(array.single("items")).or_else(unevaluated)
    }
}

//! A JSON Schema as numbered subschemas, with the keywords of draft 2020-12 and no references left to resolve.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::limits::{MAX_COMBINATOR_DEPTH, MAX_COMBINED_SUBSCHEMAS};
use crate::{InvalidSchema, invalid};

/// A subschema's position in its graph.
pub(super) type Id = usize;

/// The schemas `true` and `false`, which begin every graph.
pub(super) const ANYTHING: Id = 0;
pub(super) const NOTHING: Id = 1;

#[derive(Debug)]
pub(super) struct Graph {
    pub subschemas: Vec<Subschema>,
    pub root: Id,
}

/// A `$ref` is a member of `allOf`. So is each `anyOf`, `oneOf`, `not`, `if` and `contains`, as a subschema that has
/// nothing else, which lets two schemas be compared part by part.
#[derive(Clone, Debug, Default)]
pub(super) struct Subschema {
    /// The keywords that have no subschemas, such as `type` and `minimum`.
    pub assertions: Map<String, Value>,
    /// The keywords that have one subschema, such as `items`.
    pub singles: BTreeMap<&'static str, Id>,
    /// The keywords that have a list of subschemas, such as `allOf`.
    pub lists: BTreeMap<&'static str, Vec<Id>>,
    /// The keywords that have subschemas by name, such as `properties`.
    pub maps: BTreeMap<&'static str, BTreeMap<String, Id>>,
    /// The end of the subschema's path in its document, for messages.
    pub location: String,
}

impl Subschema {
    pub fn single(&self, keyword: &str) -> Option<Id> {
        self.singles.get(keyword).copied()
    }

    pub fn list(&self, keyword: &str) -> &[Id] {
        self.lists.get(keyword).map_or(&[], Vec::as_slice)
    }

    pub fn map(&self, keyword: &str) -> &BTreeMap<String, Id> {
        static EMPTY: BTreeMap<String, Id> = BTreeMap::new();
        self.maps.get(keyword).unwrap_or(&EMPTY)
    }

    /// The branches of an `anyOf` or a `oneOf`.
    pub fn branches(&self) -> Option<&[Id]> {
        self.lists.get("anyOf").or(self.lists.get("oneOf")).map(Vec::as_slice)
    }

    /// The subschemas that apply to the same value as this one.
    pub fn combined(&self) -> impl Iterator<Item = Id> {
        let lists = ["allOf", "anyOf", "oneOf"].into_iter().flat_map(|keyword| self.list(keyword));
        let singles = ["not", "if", "then", "else"].into_iter().filter_map(|keyword| self.singles.get(keyword));
        lists.chain(singles).chain(self.map("dependentSchemas").values()).copied()
    }

    pub fn children(&self) -> impl Iterator<Item = Id> {
        let named = self.maps.values().flat_map(BTreeMap::values);
        self.singles.values().chain(self.lists.values().flatten()).chain(named).copied()
    }

    pub fn children_mut(&mut self) -> impl Iterator<Item = &mut Id> {
        let named = self.maps.values_mut().flat_map(BTreeMap::values_mut);
        self.singles.values_mut().chain(self.lists.values_mut().flatten()).chain(named)
    }
}

/// How much applies to a value together with a subschema.
#[derive(Clone, Copy)]
struct Extent {
    depth: usize,
    subschemas: usize,
}

impl Graph {
    /// Checks the limits on subschemas that apply to the same value.
    pub fn check_combinators(&self) -> Result<(), InvalidSchema> {
        let mut extents = vec![None; self.subschemas.len()];
        (0..self.subschemas.len()).try_for_each(|id| self.extent(id, &mut Vec::new(), &mut extents).map(drop))
    }

    fn extent(&self, id: Id, path: &mut Vec<Id>, known: &mut [Option<Extent>]) -> Result<Extent, InvalidSchema> {
        if let Some(extent) = known[id] {
            return Ok(extent);
        }
        let location = &self.subschemas[id].location;
        if path.contains(&id) {
            invalid!("{location}: this refers to itself without descending into a property or an item");
        }
        let mut extent = Extent { depth: 1, subschemas: 1 };
        path.push(id);
        if path.len() <= MAX_COMBINATOR_DEPTH {
            for child in self.subschemas[id].combined() {
                let child = self.extent(child, path, known)?;
                extent = Extent {
                    depth: extent.depth.max(child.depth + 1),
                    subschemas: extent.subschemas + child.subschemas,
                };
            }
        }
        if path.len().max(extent.depth) > MAX_COMBINATOR_DEPTH {
            invalid!("{location}: references and combinators nest more than {MAX_COMBINATOR_DEPTH} levels deep");
        } else if extent.subschemas > MAX_COMBINED_SUBSCHEMAS {
            invalid!("{location}: this applies more than {MAX_COMBINED_SUBSCHEMAS} subschemas to one value");
        }
        path.pop();
        known[id] = Some(extent);
        Ok(extent)
    }
}

//! The subschemas of a reader and a writer in one list, with what is asked about them again and again.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::ops::Index;
use std::rc::Rc;

use serde_json::{Value, json};

use super::values::{Types, spelling};
use crate::json::graph::{ANYTHING, Graph, Id, NOTHING, Subschema};
use crate::json::validator;
use crate::limits::MAX_COMPARISON_STEPS;

/// What compiling a pattern costs, in the steps of a comparison.
const COMPILATION_STEPS: usize = 200;

pub(super) struct Subschemas {
    all: Vec<Subschema>,
    /// Subschemas have the same number here if they differ at most in the subschemas that they have.
    shapes: Vec<usize>,
    types: Vec<Cell<Option<Types>>>,
    /// The spellings of the values that `enum` and `const` allow.
    constants: Vec<Option<BTreeSet<Rc<str>>>>,
    validators: RefCell<HashMap<String, Option<jsonschema::Validator>>>,
    pattern_count: usize,
    /// The work since the comparison last asked, and in all.
    steps: Cell<(usize, usize)>,
}

impl Index<Id> for Subschemas {
    type Output = Subschema;

    fn index(&self, id: Id) -> &Subschema {
        &self.all[id]
    }
}

impl Subschemas {
    /// The reader's subschemas keep their ids. Also returns the new id of the writer's root.
    pub fn of_both(reader: &Graph, writer: &Graph) -> (Self, Id) {
        let moved = |id: Id| if id > NOTHING { id + reader.subschemas.len() } else { id };
        let mut all = reader.subschemas.clone();
        for mut subschema in writer.subschemas.iter().cloned() {
            subschema.children_mut().for_each(|child| *child = moved(*child));
            all.push(subschema);
        }
        let mut this = Self {
            shapes: Vec::new(),
            types: vec![Cell::new(None); all.len()],
            constants: all.iter().map(constants).collect(),
            all,
            validators: RefCell::default(),
            pattern_count: validator::pattern_count(reader) + validator::pattern_count(writer),
            steps: Cell::default(),
        };
        (0..this.all.len()).for_each(|id| this.replace_unevaluated_properties(id));
        let mut numbers = HashMap::new();
        let number = |subschema| {
            let next = numbers.len();
            *numbers.entry(shape(subschema)).or_insert(next)
        };
        this.shapes = this.all.iter().map(number).collect();
        (this, moved(writer.root))
    }

    /// Writes `unevaluatedProperties` as `additionalProperties`, if the evaluated names do not depend on the value.
    fn replace_unevaluated_properties(&mut self, id: Id) {
        let Some(rest) = self.all[id].single("unevaluatedProperties") else { return };
        let parts = self.with_parts(&[id]);
        let is_fixed = |&part: &Id| {
            let subschema = &self.all[part];
            let has_more = subschema.singles.contains_key("unevaluatedProperties")
                || subschema.maps.contains_key("patternProperties");
            subschema.combined().count() == subschema.list("allOf").len()
                && subschema.single("additionalProperties").is_none()
                && (part == id || !has_more)
        };
        let names = || parts.iter().flat_map(|&part| self.all[part].map("properties").keys());
        if parts.iter().all(is_fixed) && self.spend(names().count()) {
            let names: Vec<String> = names().cloned().collect();
            let subschema = &mut self.all[id];
            for name in names {
                subschema.maps.entry("properties").or_default().entry(name).or_insert(ANYTHING);
            }
            subschema.singles.remove("unevaluatedProperties");
            subschema.singles.insert("additionalProperties", rest);
        }
    }

    /// The subschemas, and all that they include through `allOf`.
    pub fn with_parts(&self, ids: &[Id]) -> BTreeSet<Id> {
        let (mut found, mut waiting) = (BTreeSet::new(), ids.to_vec());
        while let Some(id) = waiting.pop().filter(|_| self.spend(1)) {
            if id != ANYTHING && found.insert(id) {
                waiting.extend(self.all[id].list("allOf"));
            }
        }
        found
    }

    pub fn have_same_keywords(&self, one: Id, other: Id) -> bool {
        self.shapes[one] == self.shapes[other]
    }

    /// The types of which the subschema may accept some value. This recurses only as deeply as combinators nest.
    pub fn types(&self, id: Id) -> Types {
        if let Some(types) = self.types[id].get() {
            return types;
        }
        let subschema = &self.all[id];
        let mut types = subschema.assertions.get("type").map_or(Types::ALL, Types::named);
        if let Some(constants) = self.constants(id) {
            types = types.and(constants.iter().map(|constant| Types::of_spelling(constant)).collect());
        }
        if let Some(branches) = subschema.branches() {
            types = types.and(branches.iter().map(|&branch| self.types(branch)).collect());
        }
        if subschema.single("not") == Some(ANYTHING) {
            types = Types::NONE;
        }
        types = subschema.list("allOf").iter().fold(types, |types, &part| types.and(self.types(part)));
        self.types[id].set(Some(types));
        types
    }

    pub fn constants(&self, id: Id) -> Option<&BTreeSet<Rc<str>>> {
        self.constants[id].as_ref()
    }

    /// Whether `value` passes one keyword that has no subschemas. Returns `None` if that cannot be found out.
    pub fn passes(&self, keyword: &str, argument: &Value, value: &Value) -> Option<bool> {
        let schema = json!({keyword: argument});
        let key = schema.to_string();
        if !self.spend(1 + (key.len() + value.as_str().map_or(0, str::len)) / 64) {
            return None;
        }
        let mut validators = self.validators.borrow_mut();
        let validator = validators.entry(key).or_insert_with(|| {
            self.spend(COMPILATION_STEPS);
            validator::compile(&schema, self.pattern_count).ok()
        });
        validator.as_ref().map(|validator| validator.is_valid(value))
    }

    /// Counts work. Returns false once the comparison is bound to be given up, so that no answer matters any more.
    pub fn spend(&self, steps: usize) -> bool {
        let (recent, total) = self.steps.get();
        self.steps.set((recent + steps, total + steps));
        total + steps <= MAX_COMPARISON_STEPS
    }

    pub fn take_steps(&self) -> usize {
        self.steps.replace((0, self.steps.get().1)).0
    }
}

fn constants(subschema: &Subschema) -> Option<BTreeSet<Rc<str>>> {
    let listed = subschema.assertions.get("enum").and_then(Value::as_array);
    let listed: Option<BTreeSet<_>> = listed.map(|values| values.iter().map(spelling).collect());
    let Some(only) = subschema.assertions.get("const").map(spelling) else { return listed };
    Some([only].into_iter().filter(|only| listed.as_ref().is_none_or(|listed| listed.contains(only))).collect())
}

fn shape(subschema: &Subschema) -> String {
    let singles: Vec<_> = subschema.singles.keys().collect();
    let lists: Vec<_> = subschema.lists.iter().map(|(keyword, ids)| (keyword, ids.len())).collect();
    let maps: Vec<_> = subschema.maps.iter().map(|(keyword, ids)| (keyword, Vec::from_iter(ids.keys()))).collect();
    json!([subschema.assertions, singles, lists, maps]).to_string()
}

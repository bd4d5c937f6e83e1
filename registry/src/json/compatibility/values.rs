//! What is known about the values that a writer may produce at one place.

use std::collections::BTreeSet;
use std::fmt;
use std::rc::Rc;

use serde_json::Value;

use super::{Claim, Inclusion};
use crate::comparison::Needs;
use crate::json::graph::Id;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Values {
    pub types: Types,
    /// The spelling of the one value, in the case of an `enum` that is being looked at.
    pub constant: Option<Rc<str>>,
    pub accepted_by: Rc<BTreeSet<Id>>,
    pub rejected_by: Rc<BTreeSet<Id>>,
    /// Each `anyOf` or `oneOf` in `accepted_by` whose branch is not known.
    undecided: Rc<BTreeSet<Id>>,
}

impl Values {
    pub fn only(&self, types: Types) -> Rc<Self> {
        Rc::new(Self { types: self.types.and(types), ..self.clone() })
    }

    pub fn only_constant(&self, spelling: Rc<str>) -> Rc<Self> {
        Rc::new(Self { types: self.types.and(Types::of_spelling(&spelling)), constant: Some(spelling), ..self.clone() })
    }
}

impl Inclusion {
    /// The values that all of `writers` accept.
    pub(super) fn values_of(&self, writers: &[Id]) -> Rc<Values> {
        let none = Rc::<BTreeSet<Id>>::default;
        let all =
            Values { types: Types::ALL, constant: None, accepted_by: none(), rejected_by: none(), undecided: none() };
        Rc::new(self.narrowed(&all, writers))
    }

    pub(super) fn narrowed(&self, values: &Values, writers: &[Id]) -> Values {
        self.subschemas.spend(values.accepted_by.len() + values.rejected_by.len());
        let mut values = values.clone();
        for id in self.subschemas.with_parts(writers) {
            if Rc::make_mut(&mut values.accepted_by).insert(id) {
                let writer = &self.subschemas[id];
                values.types = values.types.and(self.subschemas.types(id));
                Rc::make_mut(&mut values.rejected_by).extend(writer.single("not"));
                Rc::make_mut(&mut values.undecided).extend(writer.branches().map(|_| id));
            }
        }
        values
    }

    pub(super) fn has_cases(&self, values: &Values) -> bool {
        !values.undecided.is_empty() || self.constants(values).is_some()
    }

    /// Splits the values by the branches of an `anyOf` or a `oneOf`, or else by the members of an `enum`.
    pub(super) fn cases(&self, values: &Values, needs: &mut Needs<Claim>) -> Vec<Rc<Values>> {
        let Some(&choice) = values.undecided.first() else {
            let constants = self.constants(values).into_iter().flatten();
            let constants = constants.take_while(|_| needs.spend(1 + values.accepted_by.len() / 8));
            return constants.map(|constant| values.only_constant(constant.clone())).collect();
        };
        let writer = &self.subschemas[choice];
        let mut cases = Vec::new();
        for (position, &branch) in writer.branches().unwrap_or_default().iter().enumerate() {
            let mut case = self.narrowed(values, &[branch]);
            Rc::make_mut(&mut case.undecided).remove(&choice);
            // Nothing asks what an object is rejected by, and a topic's `oneOf` may list hundreds of them.
            let rivals = if case.types == Types::OBJECT { &[] } else { writer.list("oneOf") };
            if !self.subschemas.spend(1 + rivals.len() / 8) {
                break;
            }
            let rivals = rivals.iter().enumerate().filter(|(other, _)| *other != position).map(|(_, &rival)| rival);
            Rc::make_mut(&mut case.rejected_by).extend(rivals);
            cases.push(Rc::new(case));
        }
        cases
    }

    /// The shortest of the writer's lists of constants, unless one constant has been picked already.
    pub(super) fn constants(&self, values: &Values) -> Option<&BTreeSet<Rc<str>>> {
        let lists = values.accepted_by.iter().filter_map(|&id| self.subschemas.constants(id));
        lists.min_by_key(|list| list.len()).filter(|_| values.constant.is_none())
    }

    /// Guesses how likely it is that the reader's `branch` is a version of the writer's, by the names of properties.
    pub(super) fn resemblance(&self, branch: Id, values: &Values) -> usize {
        let reader = &self.subschemas[branch];
        let parts = [branch].into_iter().chain(reader.list("allOf").iter().copied().take(2));
        let pairs = parts.flat_map(|part| values.accepted_by.iter().map(move |&writer| (part, writer)));
        let likeness = pairs.map(|(part, writer)| {
            let (declared, written) =
                (self.subschemas[part].map("properties"), self.subschemas[writer].map("properties"));
            let shared = declared.iter().take(16).filter_map(|(name, &one)| Some((one, *written.get(name)?)));
            shared.map(|(one, other)| 1 + usize::from(self.subschemas.have_same_keywords(one, other))).sum::<usize>()
        });
        self.subschemas.spend(values.accepted_by.len() / 4);
        likeness.sum()
    }
}

/// A value's JSON, spelled so that values which JSON Schema holds to be equal have equal text.
pub(super) fn spelling(value: &Value) -> Rc<str> {
    fn respell_numbers(value: &mut Value) {
        match value {
            Value::Number(number) if number.is_f64() => {
                let whole = number.as_f64().filter(|number| number.fract() == 0.0);
                *number =
                    whole.and_then(|whole| serde_json::Number::from_i128(whole as i128)).unwrap_or(number.clone());
            }
            Value::Array(items) => items.iter_mut().for_each(respell_numbers),
            Value::Object(members) => members.values_mut().for_each(respell_numbers),
            _ => {}
        }
    }
    let mut value = crate::json_text::sorted(value);
    respell_numbers(&mut value);
    value.to_string().into()
}

/// A set of JSON's types, in which numbers are divided into integers and fractions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    pub const FRACTION: Self = Self(8);
    pub const NUMBER: Self = Self(4 | 8);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);

    /// The types that the keyword `type` names.
    pub fn named(names: &Value) -> Self {
        match names.as_str() {
            Some("null") => Self::NULL,
            Some("boolean") => Self::BOOLEAN,
            Some("integer") => Self::INTEGER,
            Some("number") => Self::NUMBER,
            Some("string") => Self::STRING,
            Some("array") => Self::ARRAY,
            Some("object") => Self::OBJECT,
            _ => names.as_array().into_iter().flatten().map(Self::named).collect(),
        }
    }

    pub fn of_spelling(spelling: &str) -> Self {
        match spelling.as_bytes().first() {
            Some(b'n') => Self::NULL,
            Some(b't' | b'f') => Self::BOOLEAN,
            Some(b'"') => Self::STRING,
            Some(b'[') => Self::ARRAY,
            Some(b'{') => Self::OBJECT,
            _ if spelling.parse::<f64>().is_ok_and(|number| number.fract() == 0.0) => Self::INTEGER,
            _ => Self::FRACTION,
        }
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Whether the sets have a type in common.
    pub fn has(self, other: Self) -> bool {
        !self.and(other).is_empty()
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn each(self) -> impl Iterator<Item = Self> {
        (0..7).map(|bit| Self(1 << bit)).filter(move |&one| self.has(one))
    }
}

impl FromIterator<Self> for Types {
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        Self(sets.into_iter().fold(0, |all, set| all | set.0))
    }
}

impl fmt::Display for Types {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["null", "booleans", "integers", "fractions", "strings", "arrays", "objects"];
        let names: Vec<&str> = self.each().map(|one| names[one.0.trailing_zeros() as usize]).collect();
        f.write_str(&names.join(", "))
    }
}

//! The types that schemas declare, in the same terms for every format, and how the types of several schemas combine.
//!
//! An export's ledger stores these types, so their serialized names must never change.

use serde::{Deserialize, Serialize};

use super::{Member, Value};

/// The type of a decoded value. Any value may be null.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ValueType {
    /// There is no value other than null.
    #[default]
    Null,
    /// The schema allows any JSON here.
    Undeclared,
    Boolean,
    Int32,
    Int64,
    Float,
    Double,
    Decimal(Digits),
    /// Text, which includes an enum's symbols, UUIDs and times of day.
    String,
    Bytes,
    Date,
    Timestamp,
    TimestampNanos,
    LocalTimestamp,
    List(Box<ValueType>),
    Map(Box<ValueType>),
    Struct(Vec<(String, ValueType)>),
    /// Schemas have given the value types that have nothing in common.
    Mixed,
    /// A value of no fixed shape, such as that of a type within itself.
    Json,
}

/// How many digits a decimal has before and after its point.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digits {
    pub whole: u32,
    pub scale: u32,
    /// The schema sets no bound, so the digits are those of the values that [`ValueType::widen_for`] has been given.
    pub is_unbounded: bool,
}

/// What one node of a compiled schema holds. Its parts are other nodes, so a schema may refer to itself.
pub(super) enum Shape<'a, N = usize> {
    Leaf(ValueType),
    List(N),
    Map(N),
    Struct(Vec<(&'a str, N)>),
    /// A value of any of these nodes.
    AnyOf(Vec<N>),
}

/// Spells out the graph of a compiled schema as a tree.
struct Expansion<'a, N> {
    shape_of: &'a dyn Fn(N) -> Shape<'a, N>,
    ancestors: Vec<N>,
    nodes_left: usize,
}

/// Beyond these limits a type is [`ValueType::Json`]. A small schema that uses each of its named types twice would
/// otherwise expand to billions of fields.
const MAX_TYPE_NODES: usize = 10_000;
const MAX_TYPE_DEPTH: usize = 20;
const MAX_ANCESTORS: usize = 100;
/// A merged struct gains no more fields beyond these. Connect's schemas can have names that are really data.
const MAX_MERGED_FIELDS: usize = 1000;

impl ValueType {
    pub(super) const UNBOUNDED_DECIMAL: Self = Self::Decimal(Digits { whole: 0, scale: 0, is_unbounded: true });

    pub(super) fn decimal(whole: u32, scale: u32) -> Self {
        Self::Decimal(Digits { whole, scale, is_unbounded: false })
    }

    /// Returns the type of the node `root` of a compiled schema.
    pub(super) fn of_node<'a, N: Copy + Eq>(root: N, shape_of: &'a dyn Fn(N) -> Shape<'a, N>) -> Self {
        Expansion { shape_of, ancestors: Vec::new(), nodes_left: MAX_TYPE_NODES }.expand(root, 0)
    }

    /// Makes this the narrowest type that also holds the values of `other`. Apart from the order of fields, the result
    /// does not depend on the order in which types are merged.
    pub fn merge(&mut self, other: &Self) {
        use ValueType::*;
        *self = match (&mut *self, other) {
            (_, Null) | (Json, _) => return,
            (Null, _) | (Undeclared, _) | (_, Json) => other.clone(),
            (_, Undeclared) => return,
            (List(ours), List(theirs)) | (Map(ours), Map(theirs)) => return ours.merge(theirs),
            (Struct(ours), Struct(theirs)) => return merge_fields(ours, theirs),
            (ours, theirs) if ours == theirs => return,
            (Int32 | Int64, Int32 | Int64) => Int64,
            (Timestamp | TimestampNanos, Timestamp | TimestampNanos) => TimestampNanos,
            (ours, theirs) => match (ours.digits(), theirs.digits()) {
                (Some(ours), Some(theirs)) => Decimal(ours.max(theirs)),
                _ if ours.is_number() && theirs.is_number() => Double,
                _ => Mixed,
            },
        };
    }

    /// Widens each unbounded decimal within this type, so that it holds its part of `value`.
    pub fn widen_for(&mut self, value: &Value<'_>) {
        match (self, value) {
            (Self::Decimal(digits), Value::Decimal { unscaled, scale }) if digits.is_unbounded => {
                let count = unscaled.unsigned_abs().checked_ilog10().map_or(0, |log| log + 1);
                *digits = digits.max(Digits::of(count, *scale));
            }
            (Self::Decimal(digits), Value::Json(_)) if digits.is_unbounded => digits.whole = u32::MAX,
            (Self::List(element), Value::List(values)) => values.iter().for_each(|value| element.widen_for(value)),
            (Self::Map(entry), Value::Map(entries)) => entries.iter().for_each(|(_, value)| entry.widen_for(value)),
            (this, Value::Struct(members)) => this.widen_for_members(members),
            _ => {}
        }
    }

    /// Does what [`Self::widen_for`] does, for a struct with these `members`.
    pub fn widen_for_members(&mut self, members: &[Member<'_>]) {
        let Self::Struct(fields) = self else { return };
        for (guess, (name, value)) in members.iter().enumerate() {
            position(fields, name, guess).into_iter().for_each(|at| fields[at].1.widen_for(value));
        }
    }

    /// Whether `test` holds for this type, or for one within it.
    pub fn contains(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self)
            || match self {
                Self::List(inner) | Self::Map(inner) => inner.contains(test),
                _ => self.fields().iter().any(|(_, field)| field.contains(test)),
            }
    }

    /// The fields of a struct. Other types have none.
    pub fn fields(&self) -> &[(String, Self)] {
        if let Self::Struct(fields) = self { fields } else { &[] }
    }

    pub fn field(&self, name: &str) -> Option<&Self> {
        self.fields().iter().find(|(found, _)| found == name).map(|(_, field)| field)
    }

    fn digits(&self) -> Option<Digits> {
        match self {
            Self::Int32 => Some(Digits::of(10, 0)),
            Self::Int64 => Some(Digits::of(19, 0)),
            Self::Decimal(digits) => Some(*digits),
            _ => None,
        }
    }

    fn is_number(&self) -> bool {
        self.digits().is_some() || matches!(self, Self::Float | Self::Double)
    }
}

fn merge_fields(ours: &mut Vec<(String, ValueType)>, theirs: &[(String, ValueType)]) {
    for (at, (name, field)) in theirs.iter().enumerate() {
        match position(ours, name, at) {
            Some(at) => ours[at].1.merge(field),
            None if ours.len() < MAX_MERGED_FIELDS => ours.push((name.clone(), field.clone())),
            None => {}
        }
    }
}

/// Finds a field by name, trying `guess` first.
fn position(fields: &[(String, ValueType)], name: &str, guess: usize) -> Option<usize> {
    let is_at = |at: &usize| fields.get(*at).is_some_and(|(found, _)| found == name);
    std::iter::once(guess).chain(0..fields.len()).find(is_at)
}

impl Digits {
    /// The digits of a decimal with this precision and scale. A negative scale stands for zeros before the point.
    pub(super) fn of(precision: u32, scale: i32) -> Self {
        let whole = precision.saturating_add_signed(scale.saturating_neg());
        Self { whole, scale: scale.max(0) as u32, is_unbounded: false }
    }

    fn max(self, other: Self) -> Self {
        let is_unbounded = self.is_unbounded || other.is_unbounded;
        Self { whole: self.whole.max(other.whole), scale: self.scale.max(other.scale), is_unbounded }
    }
}

impl<N: Copy + Eq> Expansion<'_, N> {
    /// `depth` counts the lists, maps and structs around the node.
    fn expand(&mut self, node: N, depth: usize) -> ValueType {
        let is_exhausted = self.nodes_left == 0 || self.ancestors.len() == MAX_ANCESTORS;
        self.nodes_left = self.nodes_left.saturating_sub(1);
        let is_cut = is_exhausted || self.ancestors.contains(&node);
        self.ancestors.push(node);
        let expanded = match (self.shape_of)(node) {
            Shape::Leaf(leaf) => leaf,
            _ if is_cut => ValueType::Json,
            Shape::AnyOf(branches) => branches.into_iter().fold(ValueType::Null, |mut merged, branch| {
                merged.merge(&self.expand(branch, depth));
                merged
            }),
            _ if depth == MAX_TYPE_DEPTH => ValueType::Json,
            Shape::List(element) => ValueType::List(self.expand(element, depth + 1).into()),
            Shape::Map(entry) => ValueType::Map(self.expand(entry, depth + 1).into()),
            Shape::Struct(fields) => {
                let fields = fields.into_iter().map(|(name, node)| (name.to_owned(), self.expand(node, depth + 1)));
                ValueType::Struct(fields.collect())
            }
        };
        self.ancestors.pop();
        expanded
    }
}

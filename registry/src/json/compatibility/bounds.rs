//! Compares the keywords for constants, numbers and strings, and the bounds on sizes.

use std::cmp::Ordering;

use serde_json::{Number, Value};

use super::values::{Types, Values};
use super::{Claim, Inclusion};
use crate::comparison::{Needs, Step};
use crate::json::graph::Id;

const SCALAR_KEYWORDS: [&str; 8] =
    ["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "pattern"];

/// One end of a range of numbers: its keywords, and on which side of it the range lies.
#[derive(Clone, Copy)]
struct End {
    inclusive: &'static str,
    exclusive: &'static str,
    inside: Ordering,
}

const LOWER: End = End { inclusive: "minimum", exclusive: "exclusiveMinimum", inside: Ordering::Greater };
const UPPER: End = End { inclusive: "maximum", exclusive: "exclusiveMaximum", inside: Ordering::Less };

impl Inclusion {
    pub(super) fn assertions_accept(&self, id: Id, values: &Values, needs: &mut Needs<Claim>) {
        match (self.subschemas.constants(id), &values.constant) {
            (Some(allowed), Some(constant)) if !allowed.contains(constant) => {
                needs.refute(Step::Here, format_args!("the writer allows {constant}, and the reader's enum does not"));
            }
            (Some(allowed), None) if !self.are_all_among(values, |constant| allowed.contains(constant)) => {
                needs.refute(Step::Here, format_args!("the reader allows only certain values, and the writer others"));
            }
            _ => {}
        }
        let reader = &self.subschemas[id].assertions;
        let constant = parsed_constant(values);
        for (keyword, argument) in SCALAR_KEYWORDS.iter().filter_map(|&keyword| Some((keyword, reader.get(keyword)?))) {
            let holds = match &constant {
                Some(constant) => self.subschemas.passes(keyword, argument, constant) == Some(true),
                None => self.implies(values, keyword, argument),
            };
            if !holds {
                refute_keyword(keyword, argument, needs);
            }
        }
    }

    /// Whether the subschema's own keywords show that it accepts none of the values.
    pub(super) fn assertions_reject(&self, id: Id, values: &Values) -> bool {
        let reader = &self.subschemas[id].assertions;
        if self.subschemas.constants(id).is_some_and(|allowed| self.are_all_among(values, |one| !allowed.contains(one)))
        {
            return true;
        }
        if let Some(constant) = parsed_constant(values) {
            let mut keywords = SCALAR_KEYWORDS.iter().filter_map(|&keyword| Some((keyword, reader.get(keyword)?)));
            return keywords
                .any(|(keyword, argument)| self.subschemas.passes(keyword, argument, &constant) == Some(false));
        }
        let is_beyond = |end: End, opposite: End| {
            reader.get(end.inclusive).is_some_and(|bound| self.is_within(values, opposite, bound, true))
                || reader.get(end.exclusive).is_some_and(|bound| self.is_within(values, opposite, bound, false))
        };
        values.types.without(Types::NUMBER).is_empty() && (is_beyond(LOWER, UPPER) || is_beyond(UPPER, LOWER))
    }

    /// Whether the values are few enough to list, and each passes `test`.
    fn are_all_among(&self, values: &Values, test: impl Fn(&str) -> bool) -> bool {
        let is_fine = |constant: &str| !values.types.has(Types::of_spelling(constant)) || test(constant);
        match (&values.constant, self.constants(values)) {
            (Some(constant), _) => test(constant),
            (None, Some(constants)) => {
                self.subschemas.spend(constants.len()) && constants.iter().all(|one| is_fine(one))
            }
            (None, None) => {
                values.types.without([Types::NULL, Types::BOOLEAN].into_iter().collect()).is_empty()
                    && ["null", "true", "false"].into_iter().all(is_fine)
            }
        }
    }

    /// Whether the writer's keywords imply one of the reader's.
    fn implies(&self, values: &Values, keyword: &str, argument: &Value) -> bool {
        match keyword {
            "minLength" | "maxLength" | "pattern" if !values.types.has(Types::STRING) => true,
            "minLength" => self.least(values, keyword) >= size(argument),
            "maxLength" => self.most(values, keyword) <= size(argument),
            "pattern" => self.written(values, keyword).any(|pattern| pattern == argument),
            _ if !values.types.has(Types::NUMBER) => true,
            "multipleOf" => {
                let one = (!values.types.has(Types::FRACTION)).then_some(Value::from(1));
                let mut units = self.written(values, keyword).chain(&one);
                units.any(|unit| unit == argument || self.subschemas.passes(keyword, argument, unit) == Some(true))
            }
            "minimum" | "exclusiveMinimum" => self.is_within(values, LOWER, argument, keyword == LOWER.exclusive),
            _ => self.is_within(values, UPPER, argument, keyword == UPPER.exclusive),
        }
    }

    /// Whether all the numbers are on the inner side of `bound`, and differ from it if `strictly` is set.
    fn is_within(&self, values: &Values, end: End, bound: &Value, strictly: bool) -> bool {
        let inclusive = self.written(values, end.inclusive).map(|written| (written, false));
        let mut written = inclusive.chain(self.written(values, end.exclusive).map(|written| (written, true)));
        written.any(|(written, is_exclusive)| {
            let (Some(written), Some(bound)) = (written.as_number(), bound.as_number()) else { return false };
            let tightened = nearest_integer(written, end, is_exclusive).filter(|_| !values.types.has(Types::FRACTION));
            let (written, is_exclusive) =
                tightened.as_ref().map_or((written, is_exclusive), |integer| (integer, false));
            match compare(written, bound) {
                Ordering::Equal => is_exclusive || !strictly,
                side => side == end.inside,
            }
        })
    }

    /// The writer's lower bound on a size.
    pub(super) fn least(&self, values: &Values, keyword: &str) -> u64 {
        self.written(values, keyword).map(size).max().unwrap_or(0)
    }

    /// The writer's upper bound on a size.
    pub(super) fn most(&self, values: &Values, keyword: &str) -> u64 {
        self.written(values, keyword).map(size).min().unwrap_or(u64::MAX)
    }

    /// Checks the reader's bounds on a size, given the sizes that the writer allows.
    pub(super) fn sizes_accept(&self, id: Id, keywords: [&str; 2], least: u64, most: u64, needs: &mut Needs<Claim>) {
        let reader = &self.subschemas[id].assertions;
        if let Some(min) = reader.get(keywords[0]).filter(|min| least < size(min)) {
            refute_keyword(keywords[0], min, needs);
        }
        if let Some(max) = reader.get(keywords[1]).filter(|max| most > size(max)) {
            refute_keyword(keywords[1], max, needs);
        }
    }
}

pub(super) fn refute_keyword(keyword: &str, argument: &Value, needs: &mut Needs<Claim>) {
    needs.refute(Step::Here, format_args!("the reader's {keyword} of {argument} is stricter than the writer's schema"));
}

fn parsed_constant(values: &Values) -> Option<Value> {
    serde_json::from_str(values.constant.as_ref()?).ok()
}

fn size(bound: &Value) -> u64 {
    bound.as_u64().unwrap_or_else(|| bound.as_f64().unwrap_or(0.0) as u64)
}

/// The first integer inside a bound.
fn nearest_integer(bound: &Number, end: End, is_exclusive: bool) -> Option<Number> {
    let (floor, fraction) = parts(bound);
    let integer = match end.inside {
        Ordering::Greater => floor.checked_add(i128::from(is_exclusive || fraction > 0.0))?,
        _ => floor.checked_sub(i128::from(is_exclusive && fraction == 0.0))?,
    };
    Number::from_i128(integer)
}

/// Compares exactly, where converting a 64-bit integer to a float would round it.
fn compare(one: &Number, other: &Number) -> Ordering {
    let as_float = |number: &Number| number.as_f64().unwrap_or(0.0);
    let by_float = as_float(one).partial_cmp(&as_float(other)).unwrap_or(Ordering::Equal);
    by_float.then(parts(one).0.cmp(&parts(other).0))
}

/// The greatest integer that is not above the number, and the rest.
fn parts(number: &Number) -> (i128, f64) {
    let float = number.as_f64().unwrap_or(0.0);
    number.as_i128().map_or((float.floor() as i128, float - float.floor()), |integer| (integer, 0.0))
}

//! Proves that the reader's JSON Schema accepts every value that the writer's does. What cannot be proved is reported.
//!
//! There is one exception. The branches of a `oneOf` are taken to exclude each other for objects, as they are meant to,
//! because otherwise no kind of event could ever be added to a topic's `oneOf`.

mod arrays;
mod bounds;
mod objects;
mod subschemas;
#[cfg(test)]
mod tests;
mod values;

use std::rc::Rc;

use serde_json::Value;

use super::Schema;
use super::graph::{ANYTHING, Id, NOTHING};
use crate::comparison::{self, Incompatibility, Needs, Rules, Step};
use subschemas::Subschemas;
use values::{Types, Values};

pub(crate) fn incompatibilities(reader: &Schema, writer: &Schema) -> Vec<Incompatibility> {
    let (subschemas, writer_root) = Subschemas::of_both(&reader.graph, &writer.graph);
    comparison::incompatibilities(&Inclusion { subschemas }, Claim::Includes(reader.graph.root, vec![writer_root]), "")
}

struct Inclusion {
    subschemas: Subschemas,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Claim {
    /// The two subschemas are written alike.
    Same(Id, Id),
    /// The subschema accepts whatever all of the others do.
    Includes(Id, Vec<Id>),
    /// The subschema accepts all the values, for any of the three reasons below or because it is among their own.
    Accepts(Id, Rc<Values>),
    /// Each keyword of the subschema accepts all the values.
    KeywordsAccept(Id, Rc<Values>),
    /// The subschema accepts the values in each of the cases that they can be split into.
    AcceptsCases(Id, Rc<Values>),
    /// The branch at this position of an `anyOf` or a `oneOf` accepts the values, and no other stands in the way.
    BranchAccepts(Id, usize, Rc<Values>),
    /// The subschema accepts none of the values.
    Rejects(Id, Rc<Values>),
    /// No branch of an `anyOf` or a `oneOf` accepts any of the values.
    BranchesReject(Id, Rc<Values>),
}

impl Rules for Inclusion {
    type Claim = Claim;

    fn examine(&self, claim: &Claim, needs: &mut Needs<Claim>) {
        match claim {
            Claim::Same(one, other) => self.same(*one, *other, needs),
            Claim::Includes(reader, writers) => self.accepts(*reader, &self.values_of(writers), needs),
            Claim::Accepts(reader, values) => self.accepts(*reader, values, needs),
            Claim::KeywordsAccept(reader, values) => self.keywords_accept(*reader, values, needs),
            Claim::AcceptsCases(reader, values) => {
                for case in self.cases(values, needs) {
                    needs.require(Step::Here, Claim::Accepts(*reader, case));
                }
            }
            Claim::BranchAccepts(choice, position, values) => self.branch_accepts(*choice, *position, values, needs),
            Claim::Rejects(reader, values) => self.rejects(*reader, values, needs),
            Claim::BranchesReject(choice, values) => {
                for &branch in self.subschemas[*choice].branches().unwrap_or_default() {
                    needs.require(Step::Here, Claim::Rejects(branch, values.clone()));
                }
            }
        }
        needs.spend(self.subschemas.take_steps());
    }
}

impl Inclusion {
    fn same(&self, one: Id, other: Id, needs: &mut Needs<Claim>) {
        if !self.subschemas.have_same_keywords(one, other) {
            return needs.refute(Step::Here, format_args!("the subschemas differ"));
        }
        let children = self.subschemas[one].children().zip(self.subschemas[other].children());
        for (one, other) in children.filter(|(one, other)| one != other) {
            needs.require(Step::Here, Claim::Same(one, other));
        }
    }

    fn accepts(&self, reader: Id, values: &Rc<Values>, needs: &mut Needs<Claim>) {
        if reader == ANYTHING || values.types.is_empty() {
            return;
        }
        needs.spend(values.accepted_by.len());
        let alike = values.accepted_by.iter().filter(|&&writer| self.subschemas.have_same_keywords(reader, writer));
        let mut options: Vec<Claim> = alike.map(|&writer| Claim::Same(reader, writer)).collect();
        // Cases multiply, so they are tried last.
        options.push(Claim::KeywordsAccept(reader, values.clone()));
        if self.has_cases(values) {
            options.push(Claim::AcceptsCases(reader, values.clone()));
        }
        needs.require_any(Step::Here, options);
    }

    fn keywords_accept(&self, id: Id, values: &Rc<Values>, needs: &mut Needs<Claim>) {
        let reader = &self.subschemas[id];
        let refused = values.types.without(self.subschemas.types(id));
        if id == NOTHING {
            return needs.refute(Step::Here, format_args!("the writer allows a value here, and the reader does not"));
        } else if !refused.is_empty() {
            return needs.refute(Step::Here, format_args!("the writer allows {refused}, and the reader does not"));
        }
        self.assertions_accept(id, values, needs);
        if values.types.has(Types::OBJECT) {
            self.objects_accept(id, values, needs);
        }
        if values.types.has(Types::ARRAY) {
            self.arrays_accept(id, values, needs);
        }
        for &part in reader.list("allOf") {
            needs.require(Step::Here, Claim::Accepts(part, values.clone()));
        }
        if let Some(branches) = reader.branches() {
            values.types.each().for_each(|only| self.some_branch_accepts(id, branches, &values.only(only), needs));
        }
        if let Some(forbidden) = reader.single("not") {
            let reason = format_args!("the reader's \"not\" may refuse values that the writer allows");
            needs.require_or(Step::Here, vec![Claim::Rejects(forbidden, values.clone())], reason);
        }
        if let Some(condition) = reader.single("if") {
            let outcome = |keyword| Claim::Accepts(reader.single(keyword).unwrap_or(ANYTHING), values.clone());
            needs.require_any(Step::Here, vec![Claim::Rejects(condition, values.clone()), outcome("then")]);
            needs.require_any(Step::Here, vec![Claim::Accepts(condition, values.clone()), outcome("else")]);
        }
    }

    fn some_branch_accepts(&self, choice: Id, branches: &[Id], values: &Rc<Values>, needs: &mut Needs<Claim>) {
        needs.spend(branches.len());
        let mut candidates: Vec<usize> =
            (0..branches.len()).filter(|&at| self.subschemas.types(branches[at]).has(values.types)).collect();
        // The likeliest branch is tried first to save work, and last to explain a failure.
        let likeliest = candidates.iter().copied().max_by_key(|&at| self.resemblance(branches[at], values));
        candidates.splice(0..0, likeliest);
        candidates.extend(likeliest);
        let options = candidates.into_iter().map(|at| Claim::BranchAccepts(choice, at, values.clone()));
        needs.require_any(Step::Here, options.collect());
    }

    fn branch_accepts(&self, choice: Id, position: usize, values: &Rc<Values>, needs: &mut Needs<Claim>) {
        let choice = &self.subschemas[choice];
        needs.require(Step::Here, Claim::Accepts(choice.branches().unwrap_or_default()[position], values.clone()));
        if values.types == Types::OBJECT {
            return;
        }
        for (other, &branch) in choice.list("oneOf").iter().enumerate().filter(|(other, _)| *other != position) {
            let reason =
                format_args!("a value may match both branch {position} and branch {other} of the reader's oneOf");
            needs.require_or(Step::Here, vec![Claim::Rejects(branch, values.clone())], reason);
        }
    }

    fn rejects(&self, id: Id, values: &Rc<Values>, needs: &mut Needs<Claim>) {
        let shared = values.types.and(self.subschemas.types(id));
        if shared.is_empty() || self.assertions_reject(id, &values.only(shared)) {
            return;
        }
        let reader = &self.subschemas[id];
        let mut options: Vec<Claim> =
            values.rejected_by.iter().map(|&wider| Claim::Includes(wider, vec![id])).collect();
        options.extend(reader.list("allOf").iter().map(|&part| Claim::Rejects(part, values.clone())));
        options.extend(reader.branches().map(|_| Claim::BranchesReject(id, values.clone())));
        options.extend(reader.single("not").map(|forbidden| Claim::Accepts(forbidden, values.clone())));
        needs.require_or(Step::Here, options, format_args!("the subschemas may overlap"));
    }

    /// The writer's values for a keyword. All of them hold.
    fn written<'a>(&'a self, values: &'a Values, keyword: &'a str) -> impl Iterator<Item = &'a Value> {
        self.subschemas.spend(values.accepted_by.len() / 8);
        values.accepted_by.iter().filter_map(move |&id| self.subschemas[id].assertions.get(keyword))
    }
}

//! JSON Schemas of drafts 4 to 2020-12. A schema that does not name one of these drafts is read as draft 7.
//!
//! A schema and its references are translated into one graph of subschemas in the terms of draft 2020-12. Validation
//! and comparison both work from that graph, so the validator never sees a `$ref` that could lead anywhere else.

mod compatibility;
mod documents;
mod graph;
#[cfg(test)]
mod tests;
mod translate;
mod validator;

use serde_json::Value;

pub(crate) use compatibility::incompatibilities;
pub use documents::DocumentId;

use crate::{Dependency, InvalidSchema, check_size, json_text};
use documents::Documents;
use graph::Graph;
use validator::Validator;

#[derive(Debug)]
pub struct Schema {
    documents: Documents,
    graph: Graph,
    validator: Validator,
    /// The schema's text, if `documents` has rounded one of its numbers. A client must get back the numbers that it gave.
    exact_text: Option<String>,
}

impl Schema {
    pub(crate) fn parse(text: &str, dependencies: &[Dependency]) -> Result<Self, InvalidSchema> {
        let documents = Documents::parse(text, dependencies)?;
        let graph = translate::translate(&documents)?;
        graph.check_combinators()?;
        let validator = Validator::new(&graph)?;
        let schema = Self { documents, graph, validator, exact_text: json_text::compact_if_inexact(text) };
        check_size(&schema.canonical_text())?;
        Ok(schema)
    }

    pub fn root(&self) -> &Value {
        self.documents.contents(DocumentId::ROOT)
    }

    /// What a `$ref` in the document `from` refers to, and the document that this is in.
    pub fn resolve(&self, from: DocumentId, reference: &str) -> Option<(DocumentId, &Value)> {
        self.documents.resolve(from, reference)
    }

    /// Says which part of `value` the schema does not accept, and why. `format` is not checked.
    pub fn validate(&self, value: &Value) -> Result<(), String> {
        self.validator.validate(&self.graph, value)
    }

    pub(crate) fn canonical_text(&self) -> String {
        self.exact_text.clone().unwrap_or_else(|| self.root().to_string())
    }

    pub(crate) fn normalized_text(&self) -> String {
        self.exact_text.clone().unwrap_or_else(|| json_text::sorted(self.root()).to_string())
    }
}

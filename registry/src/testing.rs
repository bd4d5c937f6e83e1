//! What the tests of all three formats share. They run on threads of 2 MiB, which is the stack that the limits are for.

use crate::{Dependency, InvalidSchema, ParsedSchema, SchemaType};

impl SchemaType {
    pub(crate) fn parse_with(self, text: &str, references: &[(&str, &str)]) -> Result<ParsedSchema, InvalidSchema> {
        let dependency = |(name, text): &(&str, &str)| Dependency { name: name.to_string(), text: text.to_string() };
        ParsedSchema::parse(self, text, &references.iter().map(dependency).collect::<Vec<_>>())
    }

    /// Parses a valid schema, and checks that its canonical text is a fixed point.
    #[track_caller]
    pub(crate) fn accept(self, text: &str) -> ParsedSchema {
        let schema = self.parse_with(text, &[]).unwrap();
        for again in [schema.canonical_text()].into_iter().chain(schema.serialized()) {
            assert_eq!(self.parse_with(&again, &[]).unwrap().canonical_text(), schema.canonical_text());
        }
        schema
    }

    #[track_caller]
    pub(crate) fn refuse(self, text: &str, reason: &str) {
        let error = self.parse_with(text, &[]).map(|schema| schema.canonical_text()).unwrap_err().to_string();
        assert!(error.contains(reason), "{error:?} lacks {reason:?}");
    }

    /// The incompatibilities, one to a line.
    #[track_caller]
    pub(crate) fn compare(self, reader: &str, writer: &str) -> String {
        let found = self.accept(reader).incompatibilities(&self.accept(writer));
        found.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
    }
}

#[test]
fn schemas_of_different_formats_are_incompatible() {
    let found = SchemaType::Avro.accept("\"int\"").incompatibilities(&SchemaType::Json.accept("{}"));
    assert_eq!(found[0].to_string(), "the reader's schema is Avro, and the writer's is JSON Schema");
}

#[test]
fn a_text_that_is_empty_or_too_large_is_refused() {
    for kind in [SchemaType::Avro, SchemaType::Protobuf, SchemaType::Json] {
        kind.refuse(" \n", "empty");
        kind.refuse(&"x".repeat(crate::limits::MAX_SCHEMA_BYTES + 1), "the limit is 1048576");
        kind.refuse(&"[".repeat(10_000), "levels deep");
    }
}

//! The limits on a schema, and on the work of comparing two. Within them, everything fits a stack of 2 MiB.

/// The size of a schema's text, both as it is given and in its canonical form.
pub const MAX_SCHEMA_BYTES: usize = 1 << 20;

/// How many schemas one may depend on, directly or through others.
pub const MAX_DEPENDENCIES: usize = 1000;

/// The size of all the schemas that one depends on.
pub const MAX_DEPENDENCY_BYTES: usize = 8 << 20;

/// The length of a type's full name, or of a JSON Schema's `$id`. Everything inside a type repeats its name.
pub const MAX_NAME_BYTES: usize = 1024;

/// How deeply the arrays and objects in an Avro or JSON schema may nest. An Avro record takes three levels.
pub const MAX_JSON_NESTING: usize = 127;

/// How deeply the brackets of a Protobuf schema may nest, and how many parts a dotted name may have. Messages
/// themselves nest at most 31 levels deep, as they do for `protoc`.
pub const MAX_PROTOBUF_NESTING: usize = 40;

/// The length of a chain of Protobuf files that each import the next.
pub const MAX_IMPORT_DEPTH: usize = 64;

/// By how many routes a Protobuf file may reach others through `import public`.
pub const MAX_PUBLIC_IMPORT_ROUTES: usize = 10_000;

/// How many ranges of reserved or extension numbers a Protobuf message or enum may have.
pub const MAX_NUMBER_RANGES: usize = 1000;

/// How deeply `$ref`, `allOf`, `oneOf` and the like may nest without descending into a property or an item.
pub const MAX_COMBINATOR_DEPTH: usize = 64;

/// How many subschemas those keywords may apply to one value, counting a subschema each time that it is reached.
pub const MAX_COMBINED_SUBSCHEMAS: usize = 100_000;

/// How deeply subschemas may be applied within each other to validate a value. Each level of the value takes a few.
pub const MAX_VALIDATION_DEPTH: usize = 640;

/// The work of validating one value, where a step is about one subschema applied to one part of it.
pub const MAX_VALIDATION_STEPS: usize = 20_000_000;

/// The memory that a JSON Schema's compiled patterns share.
pub const MAX_PATTERN_BYTES: usize = 256 << 20;

/// The work of one comparison, where a step is about one field or branch. Beyond it, schemas count as incompatible.
pub const MAX_COMPARISON_STEPS: usize = 2_000_000;

/// How many incompatibilities one comparison reports.
pub const MAX_INCOMPATIBILITIES: usize = 50;

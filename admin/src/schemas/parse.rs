//! Parses a schema together with what it refers to, and finds the version that has it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;
use siltlog_metadata::access::{AclOperation, Authorizer, Denied, Resource};
use siltlog_metadata::schemas::{Schema, SchemaReference, SchemaType, Schemas, SubjectVersion};
use siltlog_metadata::{SchemaFingerprint, State};
use siltlog_records::decode::schema_language;
use siltlog_registry::limits::{MAX_DEPENDENCIES, MAX_DEPENDENCY_BYTES, MAX_SCHEMA_BYTES};
use siltlog_registry::{Dependency, ParsedSchema};

use super::fingerprint::{NormalizedHashes, fingerprint, normalized_hash};
use super::{SchemaError, VersionSpec, find_version};
use crate::Admin;

/// A schema as a client or a file gives it.
#[derive(Debug, Clone)]
pub struct NewSchema {
    pub kind: SchemaType,
    /// Protobuf may be text or a descriptor in base64.
    pub text: String,
    pub references: Vec<NewReference>,
    /// Whether the schema is stored and looked up in its normalized form.
    pub normalize: bool,
}

#[derive(Debug, Clone)]
pub struct NewReference {
    pub name: String,
    pub subject: String,
    pub version: VersionSpec,
}

/// A schema that has been parsed, and the form in which it would be stored. That has no id yet.
pub(super) struct Candidate {
    pub parsed: ParsedSchema,
    pub schema: Schema,
    /// If the schema was normalized, this is the fingerprint that it would otherwise have.
    plain_fingerprint: Option<SchemaFingerprint>,
}

const MAX_REFERENCE_NAME_BYTES: usize = 1024;

impl Admin {
    /// A Protobuf schema of `state` as a descriptor in base64. Other types have no such form, and neither has an
    /// imported schema that cannot be parsed. Its error is not given, because that may quote the subjects it refers to.
    pub async fn serialized_schema(
        &self,
        state: Arc<State>,
        schema: Arc<Schema>,
    ) -> Result<Option<String>, SchemaError> {
        if schema.kind() != SchemaType::Protobuf {
            return Ok(None);
        }
        self.parsing(move || Ok(parse_stored(state.schemas(), &schema).ok().and_then(|parsed| parsed.serialized())))
            .await
    }
}

impl Candidate {
    /// Parses `new`, whose references may lead to soft-deleted versions. `authorizer` must allow reading all that they
    /// lead to, because errors quote it.
    pub fn parse(schemas: &Schemas, new: &NewSchema, authorizer: &Authorizer) -> Result<Self, SchemaError> {
        if new.text.len() > MAX_SCHEMA_BYTES {
            return Err(SchemaError::TooLarge);
        }
        let mut references = resolve_versions(schemas, &new.references, authorizer)?;
        let resolved = schemas.resolve(&references);
        check_readable(&resolved, authorizer)?;
        let referenced = |to: &SchemaReference| Some(schemas.version(&to.subject, to.version())?.schema.fingerprint);
        let dependencies = dependencies(&resolved)?;
        let mut parsed = parse(new.kind, &new.text, &dependencies)?;
        let (mut text, mut plain_fingerprint) = (parsed.canonical_text(), None);
        if new.normalize {
            plain_fingerprint = Some(fingerprint(new.kind, &text, &references, referenced));
            // It is parsed again, so that a client which sends the stored text back gets the same fingerprint.
            parsed = parse(new.kind, &parsed.normalized_text(), &dependencies)?;
            text = parsed.canonical_text();
            references.sort_by(|a, b| a.name.cmp(&b.name));
        }
        let fingerprint = fingerprint(new.kind, &text, &references, referenced);
        let guid = u128::from(fingerprint).into();
        let schema = Schema { id: 0, guid, fingerprint, kind: new.kind.into(), text, references };
        Ok(Self { parsed, schema, plain_fingerprint })
    }

    /// The subject's version that has this schema. One that is not deleted is preferred.
    pub fn find_in<'a>(
        &self,
        schemas: &'a Schemas,
        subject: &str,
        with_deleted: bool,
        hashes: &NormalizedHashes,
    ) -> Option<SubjectVersion<'a>> {
        let find = |is_deleted: bool| {
            let fingerprints = [self.schema.fingerprint].into_iter().chain(self.plain_fingerprint);
            let mut found = fingerprints.filter_map(|fingerprint| schemas.find(subject, fingerprint));
            found.find(|version| version.is_deleted == is_deleted).or_else(|| {
                // A version that was stored without being normalized has another fingerprint.
                let (_, normalized) = (self.plain_fingerprint?, normalized_hash(&self.parsed));
                let mut versions = schemas.versions(subject).rev().filter(|version| version.is_deleted == is_deleted);
                versions.find(|version| {
                    self.has_same_references(version.schema) && hashes.of(schemas, version.schema) == Some(normalized)
                })
            })
        };
        find(false).or_else(|| with_deleted.then(|| find(true))?)
    }

    fn has_same_references(&self, other: &Schema) -> bool {
        let (ours, theirs) = (&self.schema.references, &other.references);
        self.schema.kind == other.kind && ours.len() == theirs.len() && ours.iter().all(|to| theirs.contains(to))
    }
}

/// Whether a member of Confluent's API that we do not implement, such as `metadata` or `ruleSet`, is as good as absent.
pub fn asks_for_nothing(member: &Value) -> bool {
    match member {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(asks_for_nothing),
        Value::Bool(true) | Value::Number(_) => false,
    }
}

/// Checks the references, and gives each the number of its version.
fn resolve_versions(
    schemas: &Schemas,
    references: &[NewReference],
    authorizer: &Authorizer,
) -> Result<Vec<SchemaReference>, SchemaError> {
    let mut names = BTreeSet::new();
    let resolve = |NewReference { name, subject, version }: &NewReference| {
        if !(1..=MAX_REFERENCE_NAME_BYTES).contains(&name.len()) {
            return Err(SchemaError::InvalidSchema("a reference's name must be from 1 to 1,024 bytes long".into()));
        }
        if !names.insert(name.clone()) {
            return Err(SchemaError::InvalidSchema(format!("two references have the name {name:?}")));
        }
        authorizer.check(AclOperation::Read, Resource::Subject(subject))?;
        let found = find_version(schemas, subject, *version, *version != VersionSpec::Latest)
            .map_err(|error| SchemaError::InvalidSchema(format!("the reference {name:?} leads nowhere: {error}")))?;
        Ok(SchemaReference { name: name.clone(), subject: subject.clone(), version: found.version.0 })
    };
    references.iter().map(resolve).collect()
}

/// Fails unless the user may read every version that some references have led to.
pub(super) fn check_readable(resolved: &[(&str, SubjectVersion<'_>)], authorizer: &Authorizer) -> Result<(), Denied> {
    resolved
        .iter()
        .try_for_each(|(_, version)| authorizer.check(AclOperation::Read, Resource::Subject(version.subject)))
}

pub(super) fn parse_stored(schemas: &Schemas, schema: &Schema) -> Result<ParsedSchema, SchemaError> {
    parse(schema.kind(), &schema.text, &dependencies(&schemas.resolve(&schema.references))?)
}

/// The parser checks the same, but here the texts have not been copied yet, and an error can name the versions.
fn dependencies(resolved: &[(&str, SubjectVersion<'_>)]) -> Result<Vec<Dependency>, SchemaError> {
    let size_bytes: usize = resolved.iter().map(|(_, version)| version.schema.text.len()).sum();
    if resolved.len() > MAX_DEPENDENCIES || size_bytes > MAX_DEPENDENCY_BYTES {
        return Err(SchemaError::InvalidSchema(format!(
            "a schema may refer to at most {MAX_DEPENDENCIES} others, directly or not, of {} MiB in all",
            MAX_DEPENDENCY_BYTES >> 20
        )));
    }
    let mut by_name = BTreeMap::new();
    for (name, second) in resolved {
        if let Some(first) = by_name.insert(name, second).filter(|first| first.schema.text != second.schema.text) {
            return Err(SchemaError::InvalidSchema(format!(
                "the reference {name:?} leads to two different schemas, version {} of {:?} and version {} of {:?}",
                first.version, first.subject, second.version, second.subject
            )));
        }
    }
    let dependency = |(name, version): &(&str, SubjectVersion<'_>)| Dependency {
        name: (*name).to_owned(),
        text: version.schema.text.clone(),
    };
    Ok(resolved.iter().map(dependency).collect())
}

fn parse(kind: SchemaType, text: &str, dependencies: &[Dependency]) -> Result<ParsedSchema, SchemaError> {
    let language = schema_language(kind);
    ParsedSchema::parse(language, text, dependencies)
        .map_err(|error| SchemaError::InvalidSchema(format!("the schema is not valid {language}: {error}")))
}

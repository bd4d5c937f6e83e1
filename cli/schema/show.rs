//! Prints subjects, versions, schemas and settings. The reports' field names are part of the product's interface.

use std::io::{Write, stdout};

use anyhow::{Context, Result};
use serde::Serialize;
use siltlog_admin::schemas::{VersionSpec, find_subject, find_version};
use siltlog_metadata::schemas::{Schema, SchemaReference, Schemas, SubjectVersion, WHOLE_REGISTRY};
use siltlog_metadata::{SchemaGuid, SchemaId, SchemaVersion};

use crate::terminal::{escape_name, print_json, table};

/// A subject, with the number, the id and the type of its latest version.
#[derive(Serialize)]
struct SubjectReport<'a> {
    subject: &'a str,
    versions: usize,
    latest_version: SchemaVersion,
    id: SchemaId,
    #[serde(rename = "type")]
    kind: &'static str,
    level: &'static str,
    mode: &'static str,
    deleted: bool,
}

#[derive(Serialize)]
struct VersionReport<'a> {
    subject: &'a str,
    version: SchemaVersion,
    deleted: bool,
    #[serde(flatten)]
    schema: SchemaReport<'a>,
}

#[derive(Serialize)]
struct SchemaReport<'a> {
    id: SchemaId,
    guid: SchemaGuid,
    #[serde(rename = "type")]
    kind: &'static str,
    references: &'a [SchemaReference],
    schema: &'a str,
}

/// The settings that apply to a subject or to the registry, and whether each is set on it or only inherited.
#[derive(Serialize)]
struct SettingsReport {
    level: &'static str,
    level_is_set: bool,
    mode: &'static str,
    mode_is_set: bool,
}

pub(super) fn subjects(schemas: &Schemas, with_deleted: bool, json: bool) -> Result<()> {
    let report = |subject| {
        let latest = schemas.latest(subject).or(schemas.versions(subject).next_back().filter(|_| with_deleted))?;
        Some(SubjectReport {
            subject,
            versions: schemas.versions(subject).filter(|version| with_deleted || !version.is_deleted).count(),
            latest_version: latest.version,
            id: latest.id(),
            kind: latest.schema.kind().name(),
            level: schemas.level(subject).name(),
            mode: schemas.mode(subject).name(),
            deleted: latest.is_deleted,
        })
    };
    let reports = Vec::from_iter(schemas.subjects().filter_map(report));
    if json {
        return print_json(&reports);
    }
    let rows =
        reports.iter().map(|SubjectReport { subject, versions, latest_version, id, kind, level, mode, deleted }| {
            format!(
                "{}\t{kind}\t{versions}\t{latest_version}\t{id}\t{level}\t{mode}{}",
                escape_name(subject),
                mark(*deleted)
            )
        });
    Ok(table(stdout(), ["SUBJECT\tTYPE\tVERSIONS\tLATEST\tID\tLEVEL\tMODE".to_owned()].into_iter().chain(rows))?)
}

pub(super) fn versions(schemas: &Schemas, subject: &str, with_deleted: bool, json: bool) -> Result<()> {
    let reports = Vec::from_iter(find_subject(schemas, subject, with_deleted)?.map(VersionReport::new));
    if json {
        return print_json(&reports);
    }
    let rows = reports.iter().map(|VersionReport { version, deleted, schema, .. }| {
        format!("{version}\t{}\t{}\t{}{}", schema.id, schema.kind, schema.guid, mark(*deleted))
    });
    Ok(table(stdout(), ["VERSION\tID\tTYPE\tGUID".to_owned()].into_iter().chain(rows))?)
}

pub(super) fn version(schemas: &Schemas, subject: &str, spec: Option<VersionSpec>, json: bool) -> Result<()> {
    let spec = spec.unwrap_or(VersionSpec::Latest);
    let found = find_version(schemas, subject, spec, spec != VersionSpec::Latest)?;
    if json { print_json(&VersionReport::new(found)) } else { print_text(found.schema) }
}

pub(super) fn schema_with_id(schemas: &Schemas, id: i32, json: bool) -> Result<()> {
    let schema = schemas.by_id(SchemaId(id)).with_context(|| format!("there is no schema with the id {id}"))?;
    if json { print_json(&SchemaReport::new(schema)) } else { print_text(schema) }
}

pub(super) fn settings(schemas: &Schemas, subject: Option<&str>, json: bool) -> Result<()> {
    let owner = subject.unwrap_or(WHOLE_REGISTRY);
    let report = SettingsReport {
        level: schemas.level(owner).name(),
        level_is_set: schemas.own_level(owner).is_some(),
        mode: schemas.mode(owner).name(),
        mode_is_set: schemas.own_mode(owner).is_some(),
    };
    if json {
        return print_json(&report);
    }
    let inherited = if subject.is_some() { " (from the registry)" } else { " (default)" };
    let row = |name, value, is_set| format!("{name}\t{value}{}", if is_set { "" } else { inherited });
    Ok(table(
        stdout(),
        [row("Level", report.level, report.level_is_set), row("Mode", report.mode, report.mode_is_set)],
    )?)
}

fn print_text(schema: &Schema) -> Result<()> {
    Ok(writeln!(stdout(), "{}", schema.text.trim_end())?)
}

fn mark(is_deleted: bool) -> &'static str {
    if is_deleted { "\t(deleted)" } else { "" }
}

impl<'a> VersionReport<'a> {
    fn new(SubjectVersion { subject, version, is_deleted, schema }: SubjectVersion<'a>) -> Self {
        Self { subject, version, deleted: is_deleted, schema: SchemaReport::new(schema) }
    }
}

impl<'a> SchemaReport<'a> {
    fn new(schema: &'a Schema) -> Self {
        let (id, kind) = (schema.id(), schema.kind().name());
        Self { id, guid: schema.guid, kind, references: &schema.references, schema: &schema.text }
    }
}

//! Reads a schema from a file as an editor may have saved it, and works out its type.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use siltlog_admin::schemas::{MAX_SCHEMA_BYTES, NewReference, NewSchema, SchemaError, VersionSpec};
use siltlog_metadata::schemas::SchemaType;

use crate::terminal::BadUsage;

#[derive(clap::Args)]
pub struct SchemaFile {
    /// The schema's file, or - for stdin
    file: PathBuf,
    /// avro, protobuf or json [default: from the file's extension and contents, or else the subject's type]
    #[arg(long = "type", value_name = "TYPE", value_parser = schema_type)]
    kind: Option<SchemaType>,
    /// A schema that this one refers to by NAME, which is an Avro type's full name, a Protobuf import's path or a JSON
    /// Schema's $ref. May be repeated. The version is the latest unless one is given
    #[arg(long = "reference", value_name = "NAME=SUBJECT[:VERSION]", value_parser = reference)]
    references: Vec<NewReference>,
    /// Take schemas that differ only in the order of their properties and the like for the same
    #[arg(long)]
    normalize: bool,
}

/// UTF-16 with CRLF can take four times the bytes of the text that it holds.
const MAX_FILE_BYTES: usize = 4 * MAX_SCHEMA_BYTES;

impl SchemaFile {
    /// The file's text, without a byte order mark and with plain line ends.
    pub fn read(&self) -> Result<String> {
        let text = crate::text_file::read(&self.file, MAX_FILE_BYTES)?.ok_or(SchemaError::TooLarge)?;
        ensure!(!text.trim().is_empty(), "{} is empty", self.file.display());
        Ok(text)
    }

    /// The schema that `text` is. `subject_kind` is the type of the subject's latest version.
    pub fn schema(&self, text: String, subject_kind: Option<SchemaType>) -> Result<NewSchema> {
        let kind = self.kind.map_or_else(|| self.infer_type(&text, subject_kind), Ok)?;
        Ok(NewSchema { kind, text, references: self.references.clone(), normalize: self.normalize })
    }

    fn infer_type(&self, text: &str, subject_kind: Option<SchemaType>) -> Result<SchemaType> {
        let extension = self.file.extension().unwrap_or_default().to_ascii_lowercase();
        let json = serde_json::from_str::<Value>(text).unwrap_or_default();
        // JSON Schema allows any member, so it would take each of these mistakes for a schema that accepts everything.
        if json["schema"].is_string() && json["type"].is_null() {
            bail!("the file is a request to a registry, not a schema; `jq -r .schema` takes the schema out of it");
        }
        let is_avro = json.is_array()
            || json.is_string()
            || json["type"].as_str().is_some_and(|name| ["record", "enum", "fixed", "map"].contains(&name));
        Ok(match (extension.to_str(), subject_kind) {
            (Some("avsc"), _) => SchemaType::Avro,
            (Some("proto"), _) => SchemaType::Protobuf,
            _ if json["$schema"].is_string() => SchemaType::Json,
            _ if is_avro => SchemaType::Avro,
            (Some("json"), Some(SchemaType::Avro)) if json["properties"].is_null() => SchemaType::Avro,
            (Some("json"), _) => SchemaType::Json,
            (_, Some(kind)) => kind,
            _ => bail!(BadUsage("cannot tell the schema's type; pass --type avro, protobuf or json".into())),
        })
    }
}

fn schema_type(text: &str) -> Result<SchemaType, &'static str> {
    SchemaType::from_name(text).ok_or("the types are avro, protobuf and json")
}

fn reference(text: &str) -> Result<NewReference, &'static str> {
    let (name, target) = text.split_once('=').ok_or("give NAME=SUBJECT or NAME=SUBJECT:VERSION")?;
    // A subject may have a colon too, so only a version after the last one is split off.
    let versioned = target.rsplit_once(':').and_then(|(subject, version)| Some((subject, version.parse().ok()?)));
    let (subject, version) = versioned.unwrap_or((target, VersionSpec::Latest));
    Ok(NewReference { name: name.to_owned(), subject: subject.to_owned(), version })
}

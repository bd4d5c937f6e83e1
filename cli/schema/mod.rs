//! `siltlog schema`: works on the schema registry, whether or not a server is running.

mod change;
mod file;
mod import;
mod show;

use anyhow::Result;
use siltlog_admin::schemas::{SchemaError, VersionSpec};
use siltlog_metadata::schemas::{CompatibilityLevel, RegistryMode};
use siltlog_store::Access;

use self::file::SchemaFile;
use crate::store::StoreArgs;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the subjects, or one subject's versions
    List {
        subject: Option<String>,
        /// Also list what is soft-deleted
        #[arg(long)]
        deleted: bool,
        #[arg(long)]
        json: bool,
    },
    /// Print a schema
    #[command(after_help = "Examples:
  siltlog schema get orders-value
  siltlog schema get orders-value --version 2 --json
  siltlog schema get --id 17")]
    Get {
        #[arg(required_unless_present = "id")]
        subject: Option<String>,
        /// A number, which may be that of a soft-deleted version, or latest [default: latest]
        #[arg(long, value_name = "VERSION")]
        version: Option<VersionSpec>,
        /// Print the schema that has this id
        #[arg(long, conflicts_with_all = ["subject", "version"])]
        id: Option<i32>,
        /// Also print the schema's id, GUID, type and references
        #[arg(long)]
        json: bool,
    },
    /// Make a schema the next version of a subject, if it is compatible
    #[command(after_help = "Examples:
  siltlog schema add orders-value order.avsc
  siltlog schema add orders-value order.proto --reference common/money.proto=money")]
    Add {
        subject: String,
        #[command(flatten)]
        file: SchemaFile,
        #[arg(long)]
        json: bool,
    },
    /// Say whether a schema is compatible with a subject, and fail if it is not
    Check {
        subject: String,
        #[command(flatten)]
        file: SchemaFile,
        /// Compare with only this version [default: those that the subject's level names]
        #[arg(long, value_name = "VERSION")]
        version: Option<VersionSpec>,
        #[arg(long)]
        json: bool,
    },
    /// Delete a subject, or one of its versions. Records can still be decoded, unless you pass --permanent
    Delete {
        subject: String,
        /// Delete only this version, which is a number or latest
        #[arg(long, value_name = "VERSION")]
        version: Option<VersionSpec>,
        /// Also forget the schemas that no other subject has, so that records which use them cannot be decoded
        #[arg(long)]
        permanent: bool,
        /// Do not ask before a permanent delete
        #[arg(long, short)]
        yes: bool,
    },
    /// Show or set the compatibility level and the mode, of a subject or of the whole registry
    #[command(after_help = "Examples:
  siltlog schema config
  siltlog schema config orders-value --level full-transitive
  siltlog schema config --mode readonly")]
    Config(ConfigArgs),
    Import(import::Args),
}

#[derive(clap::Args)]
pub struct ConfigArgs {
    subject: Option<String>,
    /// backward, forward or full, each also with -transitive; none; or default, which removes the setting
    #[arg(long, value_parser = level)]
    level: Option<Setting<CompatibilityLevel>>,
    /// readwrite, readonly or import; or default, which removes the setting
    #[arg(long, value_parser = mode)]
    mode: Option<Setting<RegistryMode>>,
    /// Allow mode import although there are schemas already
    #[arg(long, requires = "mode")]
    force: bool,
    #[arg(long)]
    json: bool,
}

/// A setting's new value. `None` removes the setting.
#[derive(Clone, Copy)]
struct Setting<T>(Option<T>);

pub async fn run(store: &StoreArgs, command: Command) -> Result<()> {
    let read = async || Ok::<_, anyhow::Error>(store.manifest(Access::Read).await?.snapshot());
    let outcome = match command {
        Command::List { subject: None, deleted, json } => show::subjects(read().await?.schemas(), deleted, json),
        Command::List { subject: Some(subject), deleted, json } => {
            show::versions(read().await?.schemas(), &subject, deleted, json)
        }
        Command::Get { id: Some(id), json, .. } => show::schema_with_id(read().await?.schemas(), id, json),
        Command::Get { subject, version, json, .. } => {
            show::version(read().await?.schemas(), &subject.unwrap_or_default(), version, json)
        }
        Command::Add { subject, file, json } => change::add(store, &subject, &file, json).await,
        Command::Check { subject, file, version, json } => change::check(store, &subject, &file, version, json).await,
        Command::Delete { subject, version, permanent, yes } => {
            change::delete(store, &subject, version, permanent, yes).await
        }
        Command::Config(args) => change::config(store, args).await,
        Command::Import(args) => import::run(store, args).await,
    };
    outcome.map_err(with_help)
}

/// Adds to an error the command that would help.
fn with_help(error: anyhow::Error) -> anyhow::Error {
    let help = match error.downcast_ref() {
        Some(SchemaError::NoSuchSubject(_)) => "see `siltlog schema list --deleted`",
        Some(SchemaError::NoSuchVersion(..)) => "see `siltlog schema list SUBJECT`",
        Some(SchemaError::SubjectDeleted(_) | SchemaError::VersionDeleted(..)) => "--permanent deletes it for good",
        Some(SchemaError::WrongMode { .. }) => "see `siltlog schema config --help`",
        Some(SchemaError::SubjectsExist) => "pass --force",
        _ => return error,
    };
    anyhow::anyhow!("{error}; {help}")
}

fn level(text: &str) -> Result<Setting<CompatibilityLevel>, &'static str> {
    setting(text, CompatibilityLevel::from_name(&text.replace('-', "_")))
        .ok_or("the levels are backward, forward and full, each also with -transitive, and none")
}

fn mode(text: &str) -> Result<Setting<RegistryMode>, &'static str> {
    setting(text, RegistryMode::from_name(&text.replace(['-', '_'], "")))
        .ok_or("the modes are readwrite, readonly and import")
}

fn setting<T>(text: &str, value: Option<T>) -> Option<Setting<T>> {
    (value.is_some() || text.eq_ignore_ascii_case("default")).then_some(Setting(value))
}

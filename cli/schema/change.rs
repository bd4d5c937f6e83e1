//! Adds, checks and deletes schemas, and changes settings.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow};
use serde_json::json;
use siltlog_admin::schemas::{
    Deletion, GivenIds, Incompatibilities, Registration, SchemaDeletion, SchemaError, VersionSpec, check_subject,
};
use siltlog_admin::{ExecutionMode, TopicReport};
use siltlog_metadata::State;
use siltlog_metadata::access::Authorizer;
use siltlog_metadata::schemas::{RegistryMode, SchemaType};
use siltlog_metadata::settings::{KEY_SCHEMA_VALIDATION, VALUE_SCHEMA_VALIDATION};
use siltlog_store::Access;

use super::file::SchemaFile;
use super::{ConfigArgs, Setting, show};
use crate::store::{StoreArgs, admin};
use crate::terminal::{confirm, count, escape_name, note, note_table, print_json};

pub(super) async fn add(store: &StoreArgs, subject: &str, file: &SchemaFile, json: bool) -> Result<()> {
    check_subject(subject)?;
    let text = file.read()?;
    let manifest = store.manifest(Access::Create).await?;
    let new = file.schema(text, latest_type(&manifest.snapshot(), subject))?;
    let (admin, given) = (admin(&manifest), GivenIds::default());
    let outcome = admin.register_schema(subject, new, given, &Authorizer::UNLIMITED, ExecutionMode::Commit).await;
    manifest.finish_background_writes().await;
    let registration @ Registration { id, version, created, .. } = match outcome {
        Err(SchemaError::Incompatible(found)) => return Err(incompatible(subject, &found)),
        outcome => outcome?.context("the schema was not registered")?,
    };
    if json {
        return print_json(&registration);
    }
    note(match created {
        true => format!("added version {version} of {subject:?}, with the id {id}"),
        false => format!("this schema is already version {version} of {subject:?}, with the id {id}"),
    });
    Ok(())
}

pub(super) async fn check(
    store: &StoreArgs,
    subject: &str,
    file: &SchemaFile,
    version: Option<VersionSpec>,
    json: bool,
) -> Result<()> {
    let text = file.read()?;
    let manifest = store.manifest(Access::Read).await?;
    let state = manifest.snapshot();
    let kind = latest_type(&state, subject);
    let new = file.schema(text, kind)?;
    let found = admin(&manifest).check_compatibility(state, subject, version, new, &Authorizer::UNLIMITED).await?;
    let (is_compatible, level) = (found.messages.is_empty(), found.level.name());
    if json {
        print_json(&json!({"compatible": is_compatible, "level": level, "messages": found.messages}))?;
    }
    match (is_compatible, kind) {
        (false, _) => return Err(incompatible(subject, &found)),
        (true, None) => {
            note(format_args!("warning: there is no subject {subject:?} yet, so any valid schema would do"))
        }
        (true, Some(_)) if json => {}
        (true, Some(_)) => note(format_args!("the schema is compatible with {subject:?} at level {level}")),
    }
    Ok(())
}

fn latest_type(state: &State, subject: &str) -> Option<SchemaType> {
    state.schemas().latest(subject).map(|latest| latest.schema.kind())
}

fn incompatible(subject: &str, found: &Incompatibilities) -> anyhow::Error {
    let lines = String::from_iter(found.messages.iter().map(|message| format!("\n  {}", escape_name(message))));
    anyhow!("the schema is incompatible with {subject:?} at level {}:{lines}", found.level.name())
}

pub(super) async fn delete(
    store: &StoreArgs,
    subject: &str,
    version: Option<VersionSpec>,
    permanent: bool,
    yes: bool,
) -> Result<()> {
    let manifest = store.manifest(Access::Write).await?;
    let (state, deletion) =
        (manifest.sync().await?, if permanent { Deletion::SoftThenPermanent } else { Deletion::Soft });
    let planned = SchemaDeletion::plan(state.schemas(), subject, version, deletion, &Authorizer::UNLIMITED)?;
    warn_of_validation(&state, subject, &planned);
    if permanent {
        show_losses(&state, subject, &planned);
        confirm("Delete them for good?", yes)?;
    }
    let outcome = admin(&manifest).perform_schema_deletion(&state, &planned).await;
    manifest.finish_background_writes().await;
    outcome?;
    let versions = match (version, planned.versions()) {
        (Some(_), [only]) => format!("version {}", only.version),
        (_, all) => count(all.len(), "version"),
    };
    note(match permanent {
        true => format!("deleted {versions} of {subject:?} permanently"),
        false => format!("soft-deleted {versions} of {subject:?}; stored records can still be decoded"),
    });
    Ok(())
}

/// Warns if a topic accepts records today that it will refuse after the deletion.
fn warn_of_validation(state: &State, subject: &str, planned: &SchemaDeletion) {
    let Some((name, part)) = subject.rsplit_once('-') else { return };
    let setting = match (state.topic_named(name), part) {
        (Some(topic), "key") if topic.config.validates_keys => KEY_SCHEMA_VALIDATION,
        (Some(topic), "value") if topic.config.validates_values => VALUE_SCHEMA_VALIDATION,
        _ => return,
    };
    let going = BTreeSet::from_iter(planned.versions().iter().map(|going| going.version()));
    let goes = Vec::from_iter(state.schemas().live_versions(subject).map(|live| going.contains(&live.version)));
    let refused = match (goes.contains(&true), goes.contains(&false)) {
        (false, _) => return,
        (true, true) => "records that are written with this version".to_owned(),
        (true, false) => format!("every record that has a {part}, until the subject has a version again"),
    };
    note(format_args!("warning: topic {name} has {setting}=true, so it will refuse {refused}"));
}

/// Shows which schemas a permanent delete forgets, and the topic whose records are likely to need them.
fn show_losses(state: &State, subject: &str, planned: &SchemaDeletion) {
    let lost_ids = planned.lost_ids(state.schemas());
    let rows = planned.versions().iter().map(|going| {
        let fate = if lost_ids.contains(&going.id()) { "is forgotten" } else { "stays, as another version has it" };
        format!("{}\t{}\t{fate}", going.version, going.id)
    });
    note_table(["VERSION\tID\tSCHEMA".to_owned()].into_iter().chain(rows));
    if lost_ids.is_empty() {
        return;
    }
    note(format_args!(
        "warning: records that were written with {} can never be decoded again, in any topic",
        if lost_ids.len() == 1 { "the forgotten schema" } else { "the forgotten schemas" }
    ));
    let name = subject.strip_suffix("-value").or(subject.strip_suffix("-key"));
    if let Some(topic) = name.and_then(|name| state.topic_named(name)).map(|topic| TopicReport::new(state, topic)) {
        note(format_args!("topic {} has {}", topic.name, count(topic.record_count(), "record")));
    }
}

pub(super) async fn config(
    store: &StoreArgs,
    ConfigArgs { subject, level, mode, force, json }: ConfigArgs,
) -> Result<()> {
    let (subject, changes) = (subject.as_deref(), level.is_some() || mode.is_some());
    subject.map(check_subject).transpose()?;
    let manifest = store.manifest(if changes { Access::Create } else { Access::Read }).await?;
    let admin = admin(&manifest);
    let set_level = async || match level {
        Some(Setting(level)) => admin.set_compatibility_level(subject, level).await.map(drop),
        None => Ok(()),
    };
    let set_mode = async || match mode {
        Some(Setting(mode)) => admin.set_registry_mode(subject, mode, force).await.map(drop),
        None => Ok(()),
    };
    // Mode READONLY forbids a change of level, so the level is set before that mode begins, and after it ends.
    let outcome = match mode {
        Some(Setting(Some(RegistryMode::ReadOnly))) => {
            async {
                set_level().await?;
                set_mode().await
            }
            .await
        }
        _ => {
            async {
                set_mode().await?;
                set_level().await
            }
            .await
        }
    };
    manifest.finish_background_writes().await;
    outcome?;
    let state = manifest.snapshot();
    if let Some(subject) = subject.filter(|subject| state.schemas().latest(subject).is_none()) {
        note(format_args!("warning: there is no subject {subject:?} yet"));
    }
    show::settings(state.schemas(), subject, json)
}

//! Clients of the schema registry, which register and delete through any writer.

use std::sync::Arc;

use siltlog_admin::schemas::{Deletion, GivenIds, NewReference, NewSchema, SchemaError, VersionSpec};
use siltlog_admin::{AdminError, ExecutionMode};
use siltlog_metadata::FormatLevel;
use siltlog_metadata::access::Authorizer;
use siltlog_metadata::schemas::SchemaType;

use crate::checkers::schemas::{ENUM_SUBJECTS, SYMBOLS, Symbols, symbols_of};
use crate::process::Process;
use crate::world::World;

/// The subject whose schemas refer to a version of the first of the [`ENUM_SUBJECTS`].
const REFERRING_SUBJECT: &str = "referring";

/// Makes one change after another during the fault phase. It does not wait for them, so they race.
pub async fn run(world: Arc<World>) {
    while world.faults_enabled() {
        world.sleep_ms(0..400).await;
        let subject = world.pick(ENUM_SUBJECTS).unwrap();
        for _ in 0..world.draw(1..=2) {
            if let Some(process) = world.any_writer() {
                process.pid.spawn(change_once(world.clone(), process.clone(), subject));
            }
        }
    }
}

async fn change_once(world: Arc<World>, process: Process, subject: &'static str) {
    let outcome = match world.draw(0..10) {
        0..=5 => {
            let state = process.manifest.snapshot();
            let known = state.schemas().latest(subject).map_or(0, |latest| symbols_of(&latest.schema.text));
            register(&world, &process, subject, known | 1 << world.draw(0..SYMBOLS)).await
        }
        6 => {
            let (name, subject, version) = ("E".into(), ENUM_SUBJECTS[0].into(), VersionSpec::Latest);
            let text = r#"{"type": "record", "name": "R", "fields": [{"name": "e", "type": "E"}]}"#;
            let new = NewSchema { references: vec![NewReference { name, subject, version }], ..avro(text.into()) };
            let (admin, given) = (&process.node().admin, GivenIds::default());
            admin
                .register_schema(REFERRING_SUBJECT, new, given, &Authorizer::UNLIMITED, ExecutionMode::Commit)
                .await
                .map(drop)
        }
        _ => {
            let subject = if world.chance(0.4) { REFERRING_SUBJECT } else { subject };
            let version = world.chance(0.3).then_some(VersionSpec::Latest);
            let deletion = world.pick([Deletion::Soft, Deletion::Permanent, Deletion::SoftThenPermanent]).unwrap();
            process.node().admin.delete_schemas(subject, version, deletion, &Authorizer::UNLIMITED).await.map(drop)
        }
    };
    world.trace(("schema change", subject, format!("{outcome:?}")));
    let is_unexpected =
        matches!(outcome, Err(SchemaError::Conflict(_) | SchemaError::Full | SchemaError::WrongMode { .. }));
    assert!(!is_unexpected, "a change of schemas was refused for no good reason: {outcome:?}");
}

fn avro(text: String) -> NewSchema {
    NewSchema { kind: SchemaType::Avro, text, references: Vec::new(), normalize: false }
}

/// Registers an enum with these symbols, and reports what it was told to the checker.
async fn register(world: &World, process: &Process, subject: &str, symbols: Symbols) -> Result<(), SchemaError> {
    let names = Vec::from_iter((0..SYMBOLS).filter(|bit| symbols >> bit & 1 == 1).map(|bit| format!("S{bit}")));
    let new = avro(format!(r#"{{"type": "enum", "name": "E", "symbols": {names:?}}}"#));
    let (admin, given) = (&process.node().admin, GivenIds::default());
    let registered = admin.register_schema(subject, new, given, &Authorizer::UNLIMITED, ExecutionMode::Commit).await?;
    world.chain.lock().schemas.on_registered(subject, symbols, registered.expect("it was no dry run"));
    Ok(())
}

/// Registers a schema that is compatible with every other. It must run in `process`, after the faults.
pub async fn register_one(world: Arc<World>, process: Process) {
    // While the peer channel is cut, the store may never be upgraded.
    while world.chain.lock().head.format_level() >= FormatLevel::SECOND {
        match register(&world, &process, ENUM_SUBJECTS[0], Symbols::MAX).await {
            // A compactor with no grace period can make any single outcome unknown.
            Err(SchemaError::Admin(AdminError::OutcomeUnknown(_))) => {}
            outcome => return outcome.expect("a schema cannot be registered after the faults"),
        }
    }
}

//! The schema registry.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::*;
use crate::access::{AccessChange, Acl, Acls, ResourceType};
use crate::schemas::*;

fn schema(text: &str, references: &[(&str, i32)]) -> Schema {
    let mut hasher = DefaultHasher::new();
    (text, references).hash(&mut hasher);
    let hash = u128::from(hasher.finish());
    let reference =
        |&(subject, version): &(&str, i32)| SchemaReference { name: subject.into(), subject: subject.into(), version };
    let references = references.iter().map(reference).collect();
    Schema { guid: hash.into(), fingerprint: hash.into(), text: text.into(), references, ..Schema::default() }
}

fn imported(subject: &str, version: i32, id: i32, text: &str) -> ImportedVersion {
    ImportedVersion { subject: subject.into(), version, is_deleted: false, schema: Schema { id, ..schema(text, &[]) } }
}

fn import(versions: Vec<ImportedVersion>) -> SchemaChange {
    SchemaChange::Import(ImportSchemas { versions, ..ImportSchemas::default() })
}

fn set_mode(subject: &str, mode: RegistryMode, force: bool) -> SchemaChange {
    SchemaChange::SetMode(SetMode { subject: subject.into(), mode: Some(mode.into()), force })
}

fn set_level(subject: &str, level: CompatibilityLevel) -> SchemaChange {
    SchemaChange::SetLevel(SetLevel { subject: subject.into(), level: Some(level.into()) })
}

impl Log {
    fn with_registry() -> Self {
        let mut log = Self { volume_commits: 1000, ..Self::default() };
        log.run(Request::CreateCluster(1.into()));
        log
    }

    /// Commits a change, and checks that a checkpoint gives the same state back.
    fn change(&mut self, change: SchemaChange) -> Result<Option<VersionAndId>, Refusal> {
        let outcome = self.run(change.into());
        assert_eq!(State::try_from(Checkpoint::from(&self.state)).unwrap(), self.state);
        outcome.refusal().map_or(Ok(outcome.registered), Err)
    }

    fn registration(&self, subject: &str, schema: Schema) -> SchemaChange {
        SchemaChange::Register(RegisterSchema::checked_against(self.state.schemas(), subject, schema))
    }

    /// Returns the version and the id.
    fn register(&mut self, subject: &str, schema: Schema) -> Result<(i32, i32), Refusal> {
        let registered = self.change(self.registration(subject, schema))?.unwrap();
        Ok((registered.version, registered.id))
    }

    fn deletion(&self, subject: &str, is_permanent: bool) -> SchemaChange {
        let versions = self.state.schemas().versions(subject).filter(|version| version.is_deleted == is_permanent);
        let versions = versions.map(VersionAndId::from).collect();
        SchemaChange::Delete(DeleteVersions { subject: subject.into(), versions, is_permanent, is_whole_subject: true })
    }

    fn delete_subject(&mut self, subject: &str, is_permanent: bool) -> Result<(), Refusal> {
        self.change(self.deletion(subject, is_permanent)).map(drop)
    }
}

#[test]
fn a_schema_has_one_id_under_every_subject() {
    let mut log = Log::with_registry();
    assert_eq!(log.register("a", schema("x", &[])), Ok((1, 1)));
    assert_eq!(log.register("a", schema("y", &[])), Ok((2, 2)));
    assert_eq!(log.register("b", schema("y", &[])), Ok((1, 2)));
    assert_eq!(log.register("a", schema("x", &[])), Ok((1, 1)));
    let schemas = log.state.schemas();
    assert_eq!(schemas.by_guid(schema("y", &[]).guid.to_bytes()).unwrap().id, 2);
    assert_eq!([1, 2].map(|id| schemas.has_schema("b", SchemaId(id))), [false, true]);
    assert_eq!(log.state.effects(&log.registration("a", schema("x", &[])).into()), Ok(Vec::new()));
}

#[test]
fn a_registration_is_refused_if_what_it_was_checked_against_has_changed() {
    let rivals: [fn(&Log) -> SchemaChange; 4] = [
        |log| log.registration("a", schema("rival", &[])),
        |log| log.deletion("a", false),
        |log| log.deletion("base", false),
        |_| set_level(WHOLE_REGISTRY, CompatibilityLevel::Full),
    ];
    for rival in rivals {
        let mut log = Log::with_registry();
        log.register("base", schema("base", &[])).unwrap();
        log.register("a", schema("x", &[])).unwrap();
        let checked = log.registration("a", schema("y", &[("base", 1)]));
        log.change(rival(&log)).unwrap();
        assert_eq!(log.change(checked), Err(Refusal::Changed));
    }
}

#[test]
fn racing_registrations_of_one_schema_get_one_version() {
    let mut log = Log::with_registry();
    let racers = [1, 2].map(|session| submission(session, 0, 0, log.registration("a", schema("x", &[])).into()));
    let registered = Vec::from_iter(log.commit(&racers).iter().map(|outcome| outcome.registered));
    assert_eq!(registered, [Some(VersionAndId { version: 1, id: 1 }); 2]);
}

#[test]
fn an_id_outlives_a_soft_delete_and_is_not_given_again_after_a_permanent_one() {
    let mut log = Log::with_registry();
    log.register("a", schema("x", &[])).unwrap();
    log.change(set_level("a", CompatibilityLevel::Full)).unwrap();
    log.delete_subject("a", false).unwrap();
    assert!(log.state.schemas().latest("a").is_none() && log.state.schemas().by_id(SchemaId(1)).is_some());
    assert_eq!(log.register("a", schema("x", &[])), Ok((2, 1)));
    assert_eq!(log.delete_subject("a", true), Err(Refusal::Changed), "version 2 would stay");

    log.delete_subject("a", false).unwrap();
    log.delete_subject("a", true).unwrap();
    assert!(log.state.schemas().by_id(SchemaId(1)).is_none() && log.state.schemas().own_level("a").is_none());
    assert_eq!(log.register("a", schema("y", &[])), Ok((1, 2)));
    assert_eq!(log.change(import(vec![imported("b", 1, 1, "z")])), Err(Refusal::SchemaConflict));
    assert_eq!(log.change(import(vec![imported("b", 1, 1, "x")])), Ok(None), "the id still means the same schema");
}

#[test]
fn a_version_stays_while_another_refers_to_it() {
    let mut log = Log::with_registry();
    log.register("base", schema("base", &[])).unwrap();
    log.register("left", schema("left", &[("base", 1)])).unwrap();
    log.register("top", schema("top", &[("left", 1), ("base", 1)])).unwrap();
    let schemas = log.state.schemas();
    assert_eq!(schemas.dependencies(schemas.latest("top").unwrap().schema), [("base", "base"), ("left", "left")]);

    assert_eq!(log.delete_subject("left", false), Err(Refusal::SchemaReferenced));
    log.delete_subject("top", false).unwrap();
    log.delete_subject("left", false).unwrap();
    assert_eq!(log.delete_subject("left", true), Err(Refusal::SchemaReferenced), "top can still be read by id");
    log.delete_subject("top", true).unwrap();
    log.delete_subject("left", true).unwrap();
    assert_eq!(log.register("other", schema("other", &[("left", 1)])), Err(Refusal::Changed));
}

#[test]
fn modes_bind_clients_but_not_an_operators_import() {
    let mut log = Log::with_registry();
    log.register("a", schema("x", &[])).unwrap();
    log.change(set_mode(WHOLE_REGISTRY, RegistryMode::ReadOnly, false)).unwrap();
    assert_eq!(log.register("a", schema("x", &[])), Ok((1, 1)));
    assert_eq!(log.register("a", schema("y", &[])), Err(Refusal::WrongMode));
    assert_eq!(log.delete_subject("a", false), Err(Refusal::WrongMode));
    assert_eq!(log.change(set_level("a", CompatibilityLevel::None)), Err(Refusal::WrongMode));
    assert_eq!(log.change(import(vec![imported("b", 1, 7, "z")])), Ok(None));

    let versions = vec![imported("a", 5, 9, "y")];
    let by_client = SchemaChange::Import(ImportSchemas { versions, needs_import_mode: true, ..Default::default() });
    assert_eq!(log.change(by_client.clone()), Err(Refusal::WrongMode));
    assert_eq!(log.change(set_mode("a", RegistryMode::Import, false)), Err(Refusal::SubjectsExist));
    log.change(set_mode("a", RegistryMode::Import, true)).unwrap();
    assert_eq!(log.change(by_client), Ok(None));
    log.change(set_mode("a", RegistryMode::ReadWrite, false)).unwrap();
    assert_eq!(log.register("a", schema("w", &[])), Ok((6, 10)));
}

#[test]
fn an_import_lands_whole_or_not_at_all_and_can_be_repeated() {
    let mut log = Log::with_registry();
    log.register("a", schema("x", &[])).unwrap();
    for (rival, conflict) in [
        (imported("b", 1, 1, "y"), ImportConflict::IdTaken(SchemaId(1))),
        (imported("a", 1, 2, "y"), ImportConflict::VersionTaken(SchemaId(1))),
        (imported("c", 1, 5, "y"), ImportConflict::IdTaken(SchemaId(5))),
    ] {
        let versions = vec![imported("fine", 1, 5, "fine"), rival.clone()];
        assert_eq!(log.state.schemas().with_imported(&versions), Err(vec![(&rival, conflict)]));
        assert_eq!(log.change(import(versions)), Err(Refusal::SchemaConflict));
        assert_eq!(log.state.schemas().version_count(), 1);
    }
    let versions = vec![ImportedVersion { is_deleted: true, ..imported("b", 3, 5, "y") }];
    let change = SchemaChange::Import(ImportSchemas { versions, reserve_through: 50, ..Default::default() });
    log.change(change.clone()).unwrap();
    assert_eq!(log.state.effects(&change.into()), Ok(Vec::new()));
    assert_eq!(log.register("b", schema("z", &[])), Ok((4, 51)));
}

#[test]
fn a_full_registry_refuses_growth_and_allows_deletes() {
    let mut log = Log::with_registry();
    let versions = (1..=MAX_SCHEMA_VERSIONS as i32).map(|version| imported("a", version, 1, "x"));
    let versions = versions.skip(1).chain([imported("b", 1, 1, "x")]).collect();
    assert_eq!(log.run(import(versions).into()).refusal(), None);
    let one_more = Request::from(log.registration("c", schema("x", &[])));
    assert_eq!(log.state.effects(&one_more), Err(Refusal::SchemasFull));
    for is_permanent in [false, true] {
        assert_eq!(log.run(log.deletion("b", is_permanent).into()).refusal(), None);
    }
    assert!(log.state.effects(&one_more).is_ok());

    let huge = log.registration("c", Schema { text: " ".repeat(MAX_REGISTRY_BYTES), ..schema("huge", &[]) });
    assert_eq!(log.state.effects(&huge.into()), Err(Refusal::SchemasFull));
}

#[test]
fn a_salvage_never_gives_an_id_that_a_lost_commit_may_have_given() {
    let mut log = Log::with_registry();
    log.register("a", schema("x", &[])).unwrap();
    let mut salvage = Salvage::new(log.state.clone());
    log.register("b", schema("lost", &[])).unwrap();
    let later = log.draft(&[submission(9, 0, 0, log.registration("c", schema("lost", &[])).into())]);
    salvage.skip([&later].into_iter());
    salvage.apply(&later, 0, FormatLevel::SECOND);
    log.state = salvage.finish(0, 1.into()).state;
    assert_eq!(Vec::from_iter(log.state.schemas().subjects()), ["a"]);
    assert_eq!(log.register("d", schema("new", &[])), Ok((1, 10_003)));
}

#[test]
fn schemas_and_their_acls_need_the_second_level() {
    let mut log = Log::with_topic();
    assert_eq!(log.register("a", schema("x", &[])), Err(Refusal::NeedsUpgrade));
    let acl = Acl { kind: ResourceType::Subject.into(), name: "a".into(), host: "*".into(), ..Acl::default() };
    assert_eq!(log.run(AccessChange::AddAcls(Acls { acls: vec![acl] }).into()).refusal(), Some(Refusal::NeedsUpgrade));
    assert_eq!(Checkpoint::from(&log.state).schemas, None);
}

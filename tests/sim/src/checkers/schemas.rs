//! A model of the schema registry. Its schemas are Avro enums, and at level BACKWARD an enum may follow another only if
//! it has all of that one's symbols.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_admin::schemas::Registration;
use siltlog_metadata::schemas::{Schema, StoredVersion};
use siltlog_metadata::{Fact, State};

pub const ENUM_SUBJECTS: [&str; 2] = ["first", "second"];
/// How many different symbols there are. They are called `S0`, `S1` and so on.
pub const SYMBOLS: u32 = Symbols::BITS;

/// Has a bit for each symbol of an enum.
pub type Symbols = u16;

/// Follows the facts about schemas, and checks them and what clients are told.
#[derive(Default)]
pub struct SchemaChecker {
    /// Every schema that there has ever been, by its id.
    schemas: BTreeMap<i32, Schema>,
    /// The versions that exist now, by subject and number.
    versions: BTreeMap<(String, i32), StoredVersion>,
    /// The subject, the number and the id of every version that there has ever been.
    ever_registered: BTreeSet<(String, i32, i32)>,
}

pub fn symbols_of(text: &str) -> Symbols {
    (0..SYMBOLS).filter(|bit| text.contains(&format!("\"S{bit}\""))).map(|bit| 1 << bit).sum()
}

impl SchemaChecker {
    pub fn on_fact(&mut self, fact: &Fact) {
        match fact {
            Fact::SchemaAdded(new) => {
                let mut stored = self.versions.values().map(|version| &self.schemas[&version.id]);
                let is_known = stored.any(|old| (&old.text, &old.references) == (&new.text, &new.references));
                assert!(!is_known, "a schema has two ids");
                assert!(self.schemas.insert(new.id, new.clone()).is_none(), "a schema's id was given twice");
            }
            Fact::SchemaVersionChanged(changed) => {
                if !changed.is_deleted {
                    self.check_new_version(changed);
                }
                self.versions.insert((changed.subject.clone(), changed.version), changed.clone());
            }
            Fact::SchemaVersionPurged(purged) => _ = self.versions.remove(&(purged.subject.clone(), purged.version)),
            _ => {}
        }
    }

    fn check_new_version(&mut self, new: &StoredVersion) {
        let older = || self.versions.values().filter(|version| version.subject == new.subject);
        assert!(older().all(|old| old.version < new.version), "a version is not its subject's newest");
        assert!(older().all(|old| old.is_deleted || old.id != new.id), "a subject has one schema twice");
        if let Some(latest) = older().rfind(|old| !old.is_deleted) {
            let [old, new] = [latest.id, new.id].map(|id| symbols_of(&self.schemas[&id].text));
            assert!(old & new == old, "a version is incompatible with the one before it");
        }
        self.ever_registered.insert((new.subject.clone(), new.version, new.id));
    }

    /// Checks the response to a registration of an enum with these symbols.
    pub fn on_registered(&self, subject: &str, symbols: Symbols, Registration { id, version, guid, .. }: Registration) {
        let is_stored = self.ever_registered.contains(&(subject.to_owned(), version.0, id.0));
        assert!(is_stored, "a client was told of a version that is not in the chain");
        let schema = &self.schemas[&id.0];
        assert!(symbols_of(&schema.text) == symbols && schema.guid == guid, "a client was told another schema's id");
    }

    /// Asserts that the state has exactly the model's versions, and that each can be read with all that it refers to.
    pub fn assert_agrees_with(&self, state: &State) {
        assert_eq!(state.schemas().version_count(), self.versions.len(), "the state has other versions than its facts");
        for version in self.versions.values() {
            let found = state.schemas().version(&version.subject, version.version()).expect("a version has gone");
            assert!(**found.schema == self.schemas[&version.id] && found.is_deleted == version.is_deleted);
            for reference in &found.schema.references {
                let target = self.versions.get(&(reference.subject.clone(), reference.version));
                let is_usable = target.is_some_and(|target| version.is_deleted || !target.is_deleted);
                assert!(is_usable, "a version refers to one that has been deleted");
            }
        }
    }
}

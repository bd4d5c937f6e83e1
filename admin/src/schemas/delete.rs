//! Deletes a subject or one of its versions, softly or permanently.

use std::collections::BTreeSet;

use siltlog_metadata::access::{AclOperation, Authorizer, Resource};
use siltlog_metadata::schemas::{DeleteVersions, RegistryMode, SchemaChange, Schemas, SubjectVersion, VersionAndId};
use siltlog_metadata::{SchemaId, SchemaVersion, State};

use super::{MAX_ATTEMPTS, SchemaError, VersionSpec, check_mode, find_subject, find_version};
use crate::Admin;

/// How versions are deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Deletion {
    /// Their schemas can still be read by id.
    Soft,
    /// They must be soft-deleted already.
    Permanent,
    /// Those that are not soft-deleted yet are soft-deleted first.
    SoftThenPermanent,
}

/// The versions that a deletion takes. A caller can show this and then perform the same value, so that what is done is
/// what was shown.
#[derive(Debug, Clone)]
pub struct SchemaDeletion {
    /// The last step names every version.
    steps: Vec<DeleteVersions>,
}

impl SchemaDeletion {
    /// Plans to delete one version, or else the whole subject. `authorizer` limits what an error reveals.
    pub fn plan(
        schemas: &Schemas,
        subject: &str,
        version: Option<VersionSpec>,
        deletion: Deletion,
        authorizer: &Authorizer,
    ) -> Result<Self, SchemaError> {
        let named = match version {
            None => Vec::from_iter(find_subject(schemas, subject, true)?),
            Some(spec) => {
                let with_deleted = spec != VersionSpec::Latest || deletion != Deletion::Soft;
                vec![find_version(schemas, subject, spec, with_deleted)?]
            }
        };
        let live = Vec::from_iter(named.iter().copied().filter(|version| !version.is_deleted));
        match (deletion, live.is_empty(), version.map(|_| named[0].version)) {
            (Deletion::Soft, true, None) => return Err(SchemaError::SubjectDeleted(subject.into())),
            (Deletion::Soft, true, Some(number)) => return Err(SchemaError::VersionDeleted(subject.into(), number)),
            (Deletion::Permanent, false, None) => return Err(SchemaError::SubjectNotDeleted(subject.into())),
            (Deletion::Permanent, false, Some(number)) => {
                return Err(SchemaError::VersionNotDeleted(subject.into(), number));
            }
            _ => check_mode(schemas, subject, &[RegistryMode::ReadWrite, RegistryMode::Import])?,
        }
        let step = |versions: Vec<SubjectVersion<'_>>, is_permanent| DeleteVersions {
            subject: subject.to_owned(),
            versions: versions.into_iter().map(VersionAndId::from).collect(),
            is_permanent,
            is_whole_subject: version.is_none(),
        };
        let soft = (!live.is_empty()).then(|| step(live, false));
        let steps = Vec::from_iter(soft.into_iter().chain((deletion != Deletion::Soft).then(|| step(named, true))));
        if let Some(referrer) = steps.iter().find_map(|step| schemas.blocking_referrer(step)) {
            let is_visible = authorizer.may(AclOperation::Describe, Resource::Subject(referrer.subject));
            return Err(SchemaError::Referenced(is_visible.then(|| (referrer.subject.to_owned(), referrer.version))));
        }
        Ok(Self { steps })
    }

    /// The versions that go, oldest first.
    pub fn versions(&self) -> &[VersionAndId] {
        &self.last_step().versions
    }

    /// The ids that will no longer be found, so that records which carry them cannot be decoded.
    pub fn lost_ids(&self, schemas: &Schemas) -> BTreeSet<SchemaId> {
        let step = self.last_step();
        let going = BTreeSet::<SchemaVersion>::from_iter(step.versions.iter().map(VersionAndId::version));
        let goes = |version: SubjectVersion<'_>| version.subject == step.subject && going.contains(&version.version);
        let ids = BTreeSet::from_iter(step.versions.iter().map(VersionAndId::id));
        ids.into_iter().filter(|id| step.is_permanent && schemas.uses(*id).all(goes)).collect()
    }

    fn last_step(&self) -> &DeleteVersions {
        self.steps.last().expect("a deletion has a step")
    }
}

impl Admin {
    /// Plans a deletion against the head and performs it. It starts again if a rival changes the subject in between.
    pub async fn delete_schemas(
        &self,
        subject: &str,
        version: Option<VersionSpec>,
        deletion: Deletion,
        authorizer: &Authorizer,
    ) -> Result<SchemaDeletion, SchemaError> {
        for _ in 0..MAX_ATTEMPTS {
            let head = self.manifest.sync().await?;
            let planned = SchemaDeletion::plan(head.schemas(), subject, version, deletion, authorizer)?;
            match self.perform_schema_deletion(&head, &planned).await {
                Err(SchemaError::Contended) => {}
                outcome => return outcome.map(|()| planned),
            }
        }
        Err(SchemaError::Contended)
    }

    /// Deletes exactly the versions that were planned against `head`. It fails if the subject has changed since.
    pub async fn perform_schema_deletion(&self, head: &State, planned: &SchemaDeletion) -> Result<(), SchemaError> {
        let mut latest = None;
        for step in &planned.steps {
            self.commit_schemas(latest.as_deref().unwrap_or(head), SchemaChange::Delete(step.clone())).await??;
            latest = Some(self.manifest.snapshot());
        }
        Ok(())
    }
}

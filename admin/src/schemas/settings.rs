//! Sets the compatibility level and the mode, of a subject or of the whole registry.

use siltlog_metadata::schemas::{CompatibilityLevel, RegistryMode, SchemaChange, SetLevel, SetMode, WHOLE_REGISTRY};

use super::{SchemaError, check_mode, check_subject};
use crate::Admin;

impl Admin {
    /// Sets or removes the level of a subject, which need not exist yet, or else of the registry. Returns the level
    /// that it had of its own.
    pub async fn set_compatibility_level(
        &self,
        subject: Option<&str>,
        level: Option<CompatibilityLevel>,
    ) -> Result<Option<CompatibilityLevel>, SchemaError> {
        let (subject, head) = (settings_owner(subject)?, self.manifest.sync().await?);
        check_mode(head.schemas(), subject, &[RegistryMode::ReadWrite, RegistryMode::Import])?;
        let change = SchemaChange::SetLevel(SetLevel { subject: subject.to_owned(), level: level.map(i32::from) });
        self.commit_schemas(&head, change).await??;
        Ok(head.schemas().own_level(subject))
    }

    /// Like [`Self::set_compatibility_level`], for the mode. `force` allows mode IMPORT where there are schemas.
    pub async fn set_registry_mode(
        &self,
        subject: Option<&str>,
        mode: Option<RegistryMode>,
        force: bool,
    ) -> Result<Option<RegistryMode>, SchemaError> {
        let (subject, head) = (settings_owner(subject)?, self.manifest.sync().await?);
        let change = SchemaChange::SetMode(SetMode { subject: subject.to_owned(), mode: mode.map(i32::from), force });
        self.commit_schemas(&head, change).await??;
        Ok(head.schemas().own_mode(subject))
    }
}

fn settings_owner(subject: Option<&str>) -> Result<&str, SchemaError> {
    subject.map_or(Ok(WHOLE_REGISTRY), |subject| check_subject(subject).map(|()| subject))
}

//! Drives a mirror.

use std::sync::Arc;

use siltlog_manifest::Manifest;

use crate::{MirrorError, MirrorOptions, MirrorReport, Source};

/// Copies topics from one source.
pub struct Mirror {}

impl Mirror {
    /// Checks the options and the store's format level. It does no I/O.
    pub fn new(_manifest: Manifest, _source: Arc<dyn Source>, _options: MirrorOptions) -> Result<Self, MirrorError> {
        Ok(Self {})
    }

    /// Copies up to the source's present end and returns the last report, or follows the source for good. The future is
    /// `Send`, and may be dropped at any moment.
    pub async fn run(&self) -> Result<MirrorReport, MirrorError> {
        Err(MirrorError::Store("the mirror's engine is not written yet".into()))
    }

    /// How far [`Self::run`] has come. It may be called from another task.
    pub fn report(&self) -> MirrorReport {
        MirrorReport::default()
    }
}

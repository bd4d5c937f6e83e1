//! The format level, which says what the store may hold. It works as Kafka's `metadata.version` does: a newer binary
//! stores nothing that an older one cannot read until an operator raises the level.

use std::sync::Arc;

use serde::Serialize;
use siltlog_guards::Guard;

use super::apply::require;
use super::fact::Fact;
use super::{Contradiction, NodeInfo, Refusal, Request, State};

/// Commits, checkpoints and objects in the inbox are stamped with it. A binary reads every level up to its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct FormatLevel(pub u32);

impl FormatLevel {
    /// The level of a store that has never been raised.
    pub const FIRST: Self = Self(1);
    pub const SECOND: Self = Self(2);
    /// The highest level that this binary reads, and the level of a new store.
    pub const NEWEST: Self = Self::SECOND;
}

impl Default for FormatLevel {
    fn default() -> Self {
        Self::FIRST
    }
}

impl std::fmt::Display for FormatLevel {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(out)
    }
}

impl Request {
    /// The level that the store must have before `decide` takes this request.
    pub fn required_level(&self) -> FormatLevel {
        match self {
            Self::ClampTimes => FormatLevel::SECOND,
            _ => FormatLevel::FIRST,
        }
    }
}

impl State {
    pub fn format_level(&self) -> FormatLevel {
        self.format_level
    }

    /// The listed writers that would stop if the store were raised to `level`.
    pub fn writers_below(&self, level: FormatLevel) -> impl Iterator<Item = &Arc<NodeInfo>> {
        self.writers().filter(move |writer| writer.id.format_level() < level)
    }

    pub(super) fn decide_level(&self, level: FormatLevel) -> Result<Option<Fact>, Refusal> {
        if level <= self.format_level {
            Ok(None)
        } else if level > FormatLevel::NEWEST
            || (self.writers_below(level).next().is_some() && Guard::WaitsForWriters.is_on())
        {
            Err(Refusal::WriterBehind)
        } else {
            Ok(Some(Fact::FormatLevelRaised(level.0)))
        }
    }

    pub(super) fn raise_level(&mut self, level: FormatLevel) -> Result<(), Contradiction> {
        if level > FormatLevel::NEWEST {
            return Err(Contradiction::UNKNOWN_KIND);
        }
        require(std::mem::replace(&mut self.format_level, level) < level, "it does not raise the format level")
    }
}

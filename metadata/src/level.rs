//! The format level, which says what the store may hold. It works as Kafka's `metadata.version` does: a newer binary
//! stores nothing that an older one cannot read until an operator raises the level.

use std::sync::Arc;

use serde::Serialize;
use siltlog_guards::Guard;

use crate::apply::require;
use crate::feature::{FEATURES, Feature};
use crate::{Checkpoint, Contradiction, Fact, NodeId, NodeInfo, Refusal, Request, State};

/// A version of the stored format. Commits, checkpoints and inbox objects are stamped with it, and a binary reads every
/// level up to its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct FormatLevel(pub u32);

impl FormatLevel {
    /// The level of a store that has never been raised.
    pub const FIRST: Self = Self(1);
    /// This level adds the clamping of future times, the schema registry with its ACLs, topics that validate
    /// schemas, tables, repacked segments, erasures, mirrors, and the list of backups.
    pub const SECOND: Self = Self(2);
    /// The highest level that this binary reads, and the level of a new store.
    pub const NEWEST: Self = Self::SECOND;

    pub(crate) fn raise_to(&mut self, level: Self) -> Result<(), Contradiction> {
        if level > Self::NEWEST {
            return Err(Contradiction::UNKNOWN_KIND);
        }
        require(std::mem::replace(self, level) < level, "it does not raise the format level")
    }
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

impl State {
    pub fn format_level(&self) -> FormatLevel {
        self.format_level
    }

    /// The listed writers that would stop if the store were raised to `level`.
    pub fn writers_below(&self, level: FormatLevel) -> impl Iterator<Item = &Arc<NodeInfo>> {
        self.writers().filter(move |writer| writer.id.format_level() < level)
    }
}

impl Request {
    /// The level that the store must have before `decide` accepts this request.
    pub fn required_level(&self) -> FormatLevel {
        FEATURES.iter().map(|feature| feature.required_level(self)).max().unwrap_or_default()
    }
}

impl NodeId {
    /// This bit is set in the first byte of an id if the rest of that byte is a format level. No random id has it.
    const HAS_LEVEL: u8 = 0x80;

    /// A new id for a node that reads the format up to `level`.
    ///
    /// The id carries the level because a binary of level 1 drops every field that it does not know when it lists a
    /// writer or writes a checkpoint, but passes ids on unchanged.
    pub fn announcing(level: FormatLevel, random: u128) -> Self {
        let mut bytes = random.to_be_bytes();
        bytes[0] = Self::HAS_LEVEL | level.0 as u8;
        u128::from_be_bytes(bytes).into()
    }

    /// The highest level that the node reads. A node whose id announces no level reads only the first.
    pub fn format_level(self) -> FormatLevel {
        let announced = self.high.to_be_bytes()[0].checked_sub(Self::HAS_LEVEL);
        announced.map_or(FormatLevel::FIRST, |level| FormatLevel(level.into()))
    }
}

pub(crate) fn decide_raise(state: &State, level: FormatLevel) -> Result<Vec<Fact>, Refusal> {
    if level <= state.format_level {
        Ok(Vec::new())
    } else if level > FormatLevel::NEWEST
        || (state.writers_below(level).next().is_some() && Guard::WaitsForWriters.is_on())
    {
        Err(Refusal::WriterBehind)
    } else {
        Ok(vec![Fact::FormatLevelRaised(level.0)])
    }
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        checkpoint.format_level = (state.format_level > FormatLevel::FIRST).then_some(state.format_level.0);
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        checkpoint.format_level.map_or(Ok(()), |level| state.format_level.raise_to(FormatLevel(level)))
    }

    fn required_level(&self, request: &Request) -> FormatLevel {
        // Clamping works on the whole state, so it has no feature of its own to say this.
        if matches!(request, Request::ClampTimes(())) { FormatLevel::SECOND } else { FormatLevel::FIRST }
    }
}

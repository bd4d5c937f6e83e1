//! The names of a backup's objects.
//!
//! Whatever a run writes carries its **generation**, which is the number of the catalog that it means to commit.

use siltlog_manifest::chain::keys::{Object, parse_commit};
use siltlog_metadata::SegmentId;

pub(crate) const CATALOGS: &str = "catalogs";
pub(crate) const POINTS: &str = "points";
pub(crate) const OBJECTS: &str = "objects";

/// Says which of a store's objects a copy is of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CopyKey {
    pub object: Object,
    /// For a commit, one of its inline segments. A slot alone does not say which bytes it holds, since two copies of
    /// a store can each fill it.
    pub(crate) inline_segment: Option<SegmentId>,
}

impl CopyKey {
    /// The key of a segment's or a page's copy.
    pub fn of_upload(object: Object) -> Self {
        assert!(object.epoch().is_some(), "the key of a commit's copy needs one of its segments");
        Self { object, inline_segment: None }
    }

    /// The copy's key in a backup.
    pub fn in_generation(self, generation: u64) -> String {
        let suffix = self.inline_segment.map(|segment| format!("-{segment}")).unwrap_or_default();
        format!("{}{}{suffix}", objects_of(generation), self.object.key())
    }

    /// Returns the generation too, or `None` for any key that [`Self::in_generation`] does not give.
    pub fn parse(key: &str) -> Option<(u64, Self)> {
        let (generation, name) = split_generation(key, OBJECTS)?;
        let commit = || {
            let (commit, segment) = name.split_once('-')?;
            let inline_segment = Some(u128::from_str_radix(segment, 16).ok()?.into());
            Some(Self { object: Object::Commit(parse_commit(commit)?), inline_segment })
        };
        let upload = || Object::parse(name).filter(|object| object.epoch().is_some()).map(Self::of_upload);
        let parsed = commit().or_else(upload).filter(|parsed| parsed.in_generation(generation) == key)?;
        Some((generation, parsed))
    }
}

/// What the key of each copy of a generation begins with.
pub(crate) fn objects_of(generation: u64) -> String {
    format!("{OBJECTS}/{generation:010}/")
}

pub(crate) fn catalog(number: u64) -> String {
    format!("{CATALOGS}/{number:010}")
}

pub(crate) fn parse_catalog(key: &str) -> Option<u64> {
    key.rsplit_once('/')?.1.parse().ok().filter(|number| catalog(*number) == key)
}

/// The keys of a point's state and of its list of copies. The id tells the points of two runs apart.
pub(crate) fn point(generation: u64, id: u64) -> [String; 2] {
    ["state", "objects"].map(|part| format!("{POINTS}/{generation:010}/{id:016x}.{part}"))
}

/// The generation of a copy or of a part of a point, or `None` for any other key.
pub(crate) fn generation(key: &str) -> Option<u64> {
    let of_point = || {
        let (generation, name) = split_generation(key, POINTS)?;
        let id = u64::from_str_radix(name.split_once('.')?.0, 16).ok()?;
        point(generation, id).iter().any(|part| part == key).then_some(generation)
    };
    CopyKey::parse(key).map(|(generation, _)| generation).or_else(of_point)
}

/// Splits a key in `folder` into its generation and the rest, which is empty for the generation's own folder.
pub(crate) fn split_generation<'a>(key: &'a str, folder: &str) -> Option<(u64, &'a str)> {
    let path = key.strip_prefix(folder)?.strip_prefix('/')?;
    let (generation, rest) = path.split_once('/').unwrap_or((path, ""));
    Some((generation.parse().ok()?, rest))
}

//! What a mirror copies, and how.

use std::collections::BTreeMap;
use std::time::Duration;

use regex_lite::Regex;

use crate::MirrorError;
use crate::source::SourceTopic;

/// What a mirror copies, and its budget and pace.
#[derive(Debug, Clone)]
pub struct MirrorOptions {
    pub topics: TopicPatterns,
    /// Settings that the copies get in place of the source's. [`crate::Mirror::new`] checks them.
    pub config: BTreeMap<String, String>,
    /// Whether to keep copying for good. Otherwise the mirror stops at the offsets that the source had when it began.
    pub follows: bool,
    /// Whether the groups' offsets are copied.
    pub copies_groups: bool,
    /// Whether to go on past records that the source has removed before they were copied. They become a gap.
    pub accepts_loss: bool,
    /// The budget for records on their way from the source to the store.
    pub memory_bytes: usize,
    /// How often a mirror that has caught up fetches, and so how often it writes a segment at most.
    pub flush_interval: Duration,
    /// How often topics, partitions, settings, start offsets and groups' offsets are looked up.
    pub refresh_interval: Duration,
    /// How long a mirror that does not follow keeps trying something that fails. One that follows never gives up.
    pub retry_timeout: Duration,
}

/// Chooses topics by regular expressions, each of which must match a whole name. The default chooses all.
#[derive(Debug, Clone, Default)]
pub struct TopicPatterns {
    included: Vec<(String, Regex)>,
    excluded: Vec<(String, Regex)>,
}

impl Default for MirrorOptions {
    fn default() -> Self {
        Self {
            topics: TopicPatterns::default(),
            config: BTreeMap::new(),
            follows: false,
            copies_groups: true,
            accepts_loss: false,
            memory_bytes: 512 << 20,
            flush_interval: Duration::from_secs(1),
            refresh_interval: Duration::from_secs(10),
            retry_timeout: Duration::from_secs(60),
        }
    }
}

impl TopicPatterns {
    /// Chooses the topics that match one of `included`, or all if that is empty, and none of `excluded`.
    pub fn new(included: &[String], excluded: &[String]) -> Result<Self, MirrorError> {
        let compile = |pattern: &String| {
            // The pattern is compiled by itself first, or `a)|(b` would become valid once it is in parentheses.
            let regex = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
            let invalid = |error: regex_lite::Error| MirrorError::InvalidPattern {
                pattern: pattern.clone(),
                why: error.to_string(),
            };
            Ok((pattern.clone(), regex.map_err(invalid)?))
        };
        let compile_all = |patterns: &[String]| patterns.iter().map(compile).collect::<Result<_, MirrorError>>();
        Ok(Self { included: compile_all(included)?, excluded: compile_all(excluded)? })
    }

    /// Whether the topic is chosen. An internal topic never is, since it means nothing outside its own cluster.
    pub fn chooses(&self, topic: &SourceTopic) -> bool {
        !topic.is_internal && !topic.name.starts_with("__") && self.matches(&topic.name)
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        let is_in = |patterns: &[(String, Regex)]| patterns.iter().any(|(_, regex)| regex.is_match(name));
        (self.included.is_empty() || is_in(&self.included)) && !is_in(&self.excluded)
    }

    /// The including patterns that match none of `names`.
    pub fn unmatched<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Vec<String> {
        let unmatched = self.included.iter().filter(|(_, regex)| !names.clone().any(|name| regex.is_match(name)));
        unmatched.map(|(pattern, _)| pattern.clone()).collect()
    }
}

//! Finds the subjects and the versions that people name.

use std::str::FromStr;

use siltlog_metadata::SchemaVersion;
use siltlog_metadata::schemas::{Schemas, SubjectVersion};

use super::SchemaError;

/// Names one version of a subject.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VersionSpec {
    Latest,
    Number(SchemaVersion),
}

/// It is the longest name that an ACL can have too.
const MAX_SUBJECT_BYTES: usize = 1024;

impl FromStr for VersionSpec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            _ if text.eq_ignore_ascii_case("latest") => Ok(Self::Latest),
            Ok(-1) => Ok(Self::Latest),
            Ok(number @ 1..) => Ok(Self::Number(SchemaVersion(number))),
            _ => Err("a version is a number from 1 to 2147483647, or latest"),
        }
    }
}

/// Checks that a subject could have this name.
pub fn check_subject(name: &str) -> Result<(), SchemaError> {
    Err(SchemaError::InvalidSubject(match name {
        _ if !(1..=MAX_SUBJECT_BYTES).contains(&name.len()) => "a subject's name must be from 1 to 1,024 bytes long",
        _ if name.contains(char::is_control) => "a subject's name has no control character",
        "." | ".." => "a subject cannot be named . or .., because no URL could name it",
        "*" => "* stands for every subject, and cannot be the name of one",
        _ if name.starts_with(":.") || name.starts_with(":*:") => {
            "a subject's name that begins with :. or :*: names a context, and contexts are not supported"
        }
        _ => return Ok(()),
    }))
}

/// The subject's versions, oldest first. It fails if there are none.
pub fn find_subject<'a>(
    schemas: &'a Schemas,
    subject: &str,
    with_deleted: bool,
) -> Result<impl DoubleEndedIterator<Item = SubjectVersion<'a>> + use<'a>, SchemaError> {
    let versions = || schemas.versions(subject).filter(move |version| with_deleted || !version.is_deleted);
    versions().next_back().map(|_| versions()).ok_or_else(|| SchemaError::NoSuchSubject(subject.to_owned()))
}

pub fn find_version<'a>(
    schemas: &'a Schemas,
    subject: &str,
    spec: VersionSpec,
    with_deleted: bool,
) -> Result<SubjectVersion<'a>, SchemaError> {
    let latest = find_subject(schemas, subject, with_deleted)?.next_back().expect("a subject has a version");
    let VersionSpec::Number(number) = spec else { return Ok(latest) };
    let found = schemas.version(subject, number).filter(|version| with_deleted || !version.is_deleted);
    found.ok_or_else(|| SchemaError::NoSuchVersion(subject.to_owned(), number))
}

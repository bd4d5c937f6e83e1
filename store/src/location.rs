//! Parses and prints the location of a store: a directory, or `s3://bucket/prefix`.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use crate::OpenError;

/// Where a store is, as the user names it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Location {
    Directory(PathBuf),
    S3 { bucket: String, prefix: String },
}

impl Location {
    /// Returns a directory's absolute path with no links or `..` in it, even if its last folders do not exist yet.
    pub fn resolved(&self) -> Self {
        let Self::Directory(path) = self else { return self.clone() };
        let mut real = PathBuf::new();
        for part in std::path::absolute(path).unwrap_or_else(|_| path.clone()).components() {
            match part {
                Component::ParentDir => drop(real.pop()),
                _ => real.push(part),
            }
            real = real.canonicalize().unwrap_or(real);
        }
        Self::Directory(real)
    }

    /// Whether `inner` is this location or lies under it. Both must be [resolved](Self::resolved).
    pub fn contains(&self, inner: &Self) -> bool {
        match (self, inner) {
            (Self::Directory(outer), Self::Directory(inner)) => inner.starts_with(outer),
            (Self::S3 { bucket, prefix: outer }, Self::S3 { bucket: inner_bucket, prefix: inner }) => {
                bucket == inner_bucket && Path::new(inner).starts_with(outer)
            }
            _ => false,
        }
    }

    /// The folder that holds this one, or `None` at the top of the file system or the bucket.
    pub fn parent(&self) -> Option<Self> {
        match self {
            Self::Directory(path) => path.parent().map(|parent| Self::Directory(parent.into())),
            Self::S3 { prefix, .. } if prefix.is_empty() => None,
            Self::S3 { bucket, prefix } => {
                let prefix = prefix.rsplit_once('/').map_or("", |(parent, _)| parent);
                Some(Self::S3 { bucket: bucket.clone(), prefix: prefix.to_owned() })
            }
        }
    }
}

impl FromStr for Location {
    type Err = OpenError;

    fn from_str(url: &str) -> Result<Self, OpenError> {
        let bad = |why| Err(OpenError::BadUrl { url: url.to_owned(), why });
        match url.split_once("://") {
            None if url.is_empty() => bad("it is empty"),
            // If this typo were taken for a directory, the user's records would be kept on the local disk.
            None if url.to_ascii_lowercase().starts_with("s3:") => bad("s3: must be followed by two slashes"),
            None => Ok(Self::Directory(url.into())),
            Some(("file", path)) if path.starts_with('/') => Ok(Self::Directory(path.into())),
            Some(("file", _)) => bad("a file:// URL needs an absolute path"),
            Some(("s3", path)) => {
                let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
                let prefix = prefix.trim_matches('/');
                if bucket.is_empty() || !bucket.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c)) {
                    return bad("a bucket's name has only letters, digits, '-', '.' and '_'");
                }
                if object_store::path::Path::parse(prefix).is_err() {
                    return bad("its prefix has an empty part, '.', '..' or a control character");
                }
                Ok(Self::S3 { bucket: bucket.to_owned(), prefix: prefix.to_owned() })
            }
            Some(("http" | "https", _)) => bad("an endpoint belongs in AWS_ENDPOINT_URL"),
            Some(_) => bad("its scheme is not supported"),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(path) => write!(out, "{}", path.display()),
            Self::S3 { bucket, prefix } if prefix.is_empty() => write!(out, "s3://{bucket}"),
            Self::S3 { bucket, prefix } => write!(out, "s3://{bucket}/{prefix}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_name_a_directory_or_a_bucket_and_typos_are_refused() {
        let parse = |url: &str| url.parse::<Location>();
        assert_eq!(parse("./my data").unwrap(), Location::Directory("./my data".into()));
        assert_eq!(parse("file:///var/log").unwrap(), Location::Directory("/var/log".into()));
        assert_eq!(parse("s3://b/a/c/").unwrap(), Location::S3 { bucket: "b".into(), prefix: "a/c".into() });
        assert_eq!(parse("s3://b/").unwrap().to_string(), "s3://b");
        for typo in ["", "s3:/b", "s3://", "s3://b/../x", "s3://b?x/y", "gs://b", "http://127.0.0.1:9000/b"] {
            assert!(parse(typo).is_err(), "{typo}");
        }
    }
}

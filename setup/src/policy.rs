//! Writes the IAM policy with the least permissions that each role needs.

use serde_json::{Value, json};
use siltlog_manifest::chain::keys::{CHECKPOINTS, COMMITS, INBOX, PAGES, RETIRED, SEGMENTS, SPARES};
use siltlog_metadata::tables::TABLES_FOLDER;
use siltlog_store::{PROBES, UPLOADS};

/// Whose policy is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Whoever queries the tables that lie in the store. It can read nothing of the log.
    Analyst,
    Reader,
    Writer,
    /// The compactor's policy includes the reader's and the writer's, so it also serves a node with several roles.
    Compactor,
    /// Whoever runs `init`.
    Init,
}

const WRITTEN_BY_ALL: [&str; 5] = [COMMITS, CHECKPOINTS, INBOX, SEGMENTS, PROBES];
const WRITTEN_BY_COMPACTORS: [&str; 5] = [PAGES, RETIRED, SPARES, UPLOADS, TABLES_FOLDER];
const DELETED_BY_ALL: [&str; 2] = [INBOX, PROBES];
/// No role may delete the `retired` markers. Without its marker, a paused writer could acknowledge a commit that nobody
/// reads.
const DELETED_BY_COMPACTORS: [&str; 7] = [COMMITS, CHECKPOINTS, SEGMENTS, PAGES, SPARES, UPLOADS, TABLES_FOLDER];
/// Tables have `retired` markers too, whose names are ten digits.
const TABLE_MARKERS: &str = "*/retired/??????????";
const UPLOADED_IN_PARTS: [&str; 3] = [SEGMENTS, PAGES, TABLES_FOLDER];

const SETTINGS_ACTIONS: [&str; 5] = [
    "s3:CreateBucket",
    "s3:GetBucketPolicy",
    "s3:GetBucketVersioning",
    "s3:GetLifecycleConfiguration",
    "s3:PutLifecycleConfiguration",
];
/// Only AWS gets these actions. MinIO lacks them, and refuses a policy that names an action it does not know.
const AWS_SETTINGS_ACTIONS: [&str; 4] = [
    "s3:GetBucketAcl",
    "s3:GetBucketPublicAccessBlock",
    "s3:GetIntelligentTieringConfiguration",
    "s3:PutBucketPublicAccessBlock",
];

/// IAM would read these as wildcards and variables, and so grant more than the one prefix.
pub(crate) const RESERVED: [char; 3] = ['*', '?', '$'];

/// The IAM policy for a log under `prefix`, which has no slash at its ends. `endpoint` is `None` for AWS itself.
pub fn policy(role: Role, region: &str, endpoint: Option<&str>, bucket: &str, prefix: &str) -> Value {
    let is_aws = endpoint.is_none_or(|endpoint| endpoint.contains(".amazonaws."));
    let bucket = format!("arn:{}:s3:::{bucket}", if is_aws { aws_partition(region) } else { "aws" });
    let root = if prefix.is_empty() { bucket.clone() } else { format!("{bucket}/{}", escape(prefix)) };
    let under = |lists: &[&[&str]]| Vec::from_iter(lists.concat().iter().map(|folder| format!("{root}/{folder}/*")));
    let allow = |name: &str, actions: &[&str], resources: Vec<String>| json!({"Sid": name, "Effect": "Allow", "Action": actions, "Resource": resources});
    let mut statements = vec![
        // This has no condition on the prefix, because the permission also decides whether a missing key gives 404 or
        // 403.
        allow("List", &["s3:ListBucket"], vec![bucket.clone()]),
        allow(
            "Read",
            &["s3:GetObject"],
            if role == Role::Analyst { under(&[&[TABLES_FOLDER]]) } else { vec![format!("{root}/*")] },
        ),
    ];
    let (written, deleted): (&[&str], &[&str]) =
        if role == Role::Compactor { (&WRITTEN_BY_COMPACTORS, &DELETED_BY_COMPACTORS) } else { (&[], &[]) };
    if !matches!(role, Role::Analyst | Role::Reader) {
        // A bucket's policy may deny uploads that do not name its encryption, so a writer must be able to look that up.
        statements.push(allow("Encryption", &["s3:GetEncryptionConfiguration"], vec![bucket.clone()]));
        statements.push(allow("Write", &["s3:PutObject"], under(&[&WRITTEN_BY_ALL, written])));
        statements.push(allow("Delete", &["s3:DeleteObject"], under(&[&DELETED_BY_ALL, deleted])));
    }
    if matches!(role, Role::Compactor | Role::Init) {
        statements.push(allow("Abort", &["s3:AbortMultipartUpload"], under(&[&UPLOADED_IN_PARTS])));
    }
    if role == Role::Compactor {
        let markers = vec![format!("{root}/{TABLES_FOLDER}/{TABLE_MARKERS}")];
        statements
            .push(json!({"Sid": "KeepMarkers", "Effect": "Deny", "Action": ["s3:DeleteObject"], "Resource": markers}));
    }
    if role == Role::Init {
        let actions = [&SETTINGS_ACTIONS[..], if is_aws { &AWS_SETTINGS_ACTIONS } else { &[] }].concat();
        statements.push(allow("Settings", &actions, vec![bucket]));
    }
    json!({"Version": "2012-10-17", "Statement": statements})
}

/// The AWS partition that a region belongs to, as ARNs name it.
fn aws_partition(region: &str) -> &'static str {
    let partitions = [
        ("cn-", "aws-cn"),
        ("us-gov-", "aws-us-gov"),
        ("eusc-", "aws-eusc"),
        ("us-iso-", "aws-iso"),
        ("us-isob-", "aws-iso-b"),
        ("us-isof-", "aws-iso-f"),
        ("eu-isoe-", "aws-iso-e"),
    ];
    partitions
        .into_iter()
        .find(|(start, _)| region.starts_with(start))
        .map_or("aws", |(_, aws_partition)| aws_partition)
}

/// Escapes the characters that IAM would read as wildcards or variables.
fn escape(prefix: &str) -> String {
    prefix.chars().map(|c| if RESERVED.contains(&c) { format!("${{{c}}}") } else { c.to_string() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_never_read_as_a_pattern() {
        let resource =
            |region, prefix| policy(Role::Reader, region, None, "b", prefix)["Statement"][1]["Resource"][0].take();
        assert_eq!(resource("eu-west-1", "a*/${b}?"), "arn:aws:s3:::b/a${*}/${$}{b}${?}/*");
        assert_eq!(resource("cn-north-1", ""), "arn:aws-cn:s3:::b/*");
    }
}

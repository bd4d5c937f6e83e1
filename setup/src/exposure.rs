//! Reviews who else can read the bucket and how it is encrypted, and blocks public access.

use aws_sdk_s3::types::{
    Grant, Permission, PublicAccessBlockConfiguration, ServerSideEncryption, ServerSideEncryptionRule,
};
use serde_json::Value;

use crate::bucket::{Bucket, RequestError};
use crate::grants::{PublicAccess, PublicGrants};
use crate::{CheckStatus, Finding};

const PUBLIC: &str = "public-access";
const POLICY: &str = "bucket-policy";
const ACL: &str = "bucket-acl";
const ENCRYPTION: &str = "encryption";
const SERVES_OTHERS: &str = "the bucket serves other objects to anyone; give the log a bucket of its own";
const MAY_SERVE_OTHERS: &str = "the bucket's policy or ACL could not be read, and it may serve other objects to anyone";

/// What is known about public access to a bucket, before anything is changed.
pub(crate) struct Exposure {
    is_blocked: Result<bool, RequestError>,
    /// Why blocking public access might shut out others who use the bucket, such as a web site's visitors.
    reason_not_to_block: Option<&'static str>,
}

fn all_blocks() -> PublicAccessBlockConfiguration {
    PublicAccessBlockConfiguration::builder()
        .block_public_acls(true)
        .ignore_public_acls(true)
        .block_public_policy(true)
        .restrict_public_buckets(true)
        .build()
}

impl Exposure {
    /// Reads the bucket's public access block, policy, ACL and encryption, and adds to `findings`. It changes nothing.
    pub async fn review(bucket: &Bucket, findings: &mut Vec<Finding>) -> Self {
        let present = bucket.client.get_public_access_block().bucket(&bucket.name).send().await;
        let is_blocked = match present.map_err(RequestError::from) {
            Ok(present) => Ok(present.public_access_block_configuration == Some(all_blocks())),
            Err(RequestError::Absent) => Ok(false),
            Err(failure) => Err(failure),
        };
        let mut reason_not_to_block = None;
        if !matches!(is_blocked, Ok(true)) {
            let (finding, reason) = review_policy(bucket).await;
            findings.push(finding);
            reason_not_to_block = reason;
        }
        // The ACL matters only if public access could be blocked and is not. A store without that feature has no real
        // ACLs.
        if !matches!(is_blocked, Ok(true) | Err(RequestError::Unsupported)) {
            let (finding, reason) = review_acl(bucket).await;
            findings.extend(finding);
            reason_not_to_block = reason_not_to_block.or(reason);
        }
        findings.extend(review_encryption(bucket).await);
        Self { is_blocked, reason_not_to_block }
    }

    /// Blocks public access, unless others rely on it or there is a `read_only_reason` for which nothing may be
    /// changed.
    pub async fn block(self, bucket: &Bucket, read_only_reason: Option<&str>) -> Finding {
        match (self.is_blocked, read_only_reason, self.reason_not_to_block) {
            (Ok(true), ..) => CheckStatus::Ok.finding(PUBLIC, "blocked"),
            (Err(RequestError::Unsupported), ..) => {
                let product = if bucket.is_minio() { "MinIO" } else { "this store" };
                CheckStatus::Unsupported
                    .finding(PUBLIC, format!("{product} cannot block public access; only the bucket's policy decides"))
            }
            (Err(failure), Some(_), _) | (Err(failure), _, Some(_)) => {
                failure.unchecked(PUBLIC, "s3:GetBucketPublicAccessBlock")
            }
            (Ok(false), _, Some(reason)) => {
                CheckStatus::Warning.finding(PUBLIC, format!("not blocked, since {reason}"))
            }
            (Ok(false), Some(read_only_reason), None) => {
                CheckStatus::Warning.finding(PUBLIC, format!("not blocked, and left so {read_only_reason}"))
            }
            (_, None, None) => {
                let block = bucket.client.put_public_access_block().bucket(&bucket.name);
                match block.public_access_block_configuration(all_blocks()).send().await.map_err(RequestError::from) {
                    Ok(_) => CheckStatus::Changed.finding(PUBLIC, "blocked, for the whole bucket"),
                    Err(failure) => CheckStatus::Warning.finding(
                        PUBLIC,
                        format!("could not block it: {}", failure.explain("s3:PutBucketPublicAccessBlock")),
                    ),
                }
            }
        }
    }
}

/// Returns what the bucket's policy means for the log, and the reason, if there is one, why public access must not be
/// blocked.
async fn review_policy(bucket: &Bucket) -> (Finding, Option<&'static str>) {
    let text = match bucket.client.get_bucket_policy().bucket(&bucket.name).send().await.map_err(RequestError::from) {
        Ok(found) => found.policy.unwrap_or_default(),
        Err(RequestError::Absent) => return (CheckStatus::Ok.finding(POLICY, "there is none"), None),
        Err(failure) => {
            let may_have_one = !matches!(failure, RequestError::Unsupported);
            return (failure.unchecked(POLICY, "s3:GetBucketPolicy"), may_have_one.then_some(MAY_SERVE_OTHERS));
        }
    };
    let Ok(policy) = serde_json::from_str::<Value>(&text) else {
        return (CheckStatus::Warning.finding(POLICY, "not checked: it is not JSON"), Some(MAY_SERVE_OTHERS));
    };
    let grants = PublicGrants::from_policy(&policy, &bucket.root, &bucket.folders());
    let grant = format!("it allows anyone, with no login, {} on the log", grants.actions.join(", "));
    let finding = match grants.log {
        PublicAccess::Closed => CheckStatus::Ok.finding(POLICY, "it opens nothing of the log to strangers"),
        PublicAccess::Conditional => {
            CheckStatus::Warning.finding(POLICY, format!("{grant}, under conditions or denials; check them"))
        }
        PublicAccess::Open => CheckStatus::Danger.finding(POLICY, format!("{grant}; take that out of it")),
    };
    (finding, grants.serves_others.then_some(SERVES_OTHERS))
}

/// Like [`review_policy`], for the bucket's ACL. There, the permission to read allows only listing.
async fn review_acl(bucket: &Bucket) -> (Option<Finding>, Option<&'static str>) {
    let acl = match bucket.client.get_bucket_acl().bucket(&bucket.name).send().await.map_err(RequestError::from) {
        Ok(acl) => acl,
        Err(RequestError::Absent | RequestError::Unsupported) => return (None, None),
        Err(failure) => return (Some(failure.unchecked(ACL, "s3:GetBucketAcl")), Some(MAY_SERVE_OTHERS)),
    };
    let is_public =
        |grant: &&Grant| grant.grantee().and_then(|who| who.uri()).is_some_and(|uri| uri.contains("/groups/global/"));
    let public = Vec::from_iter(acl.grants().iter().filter(is_public).filter_map(Grant::permission));
    let danger = public.iter().find(|permission| !matches!(permission, Permission::Read | Permission::ReadAcp));
    let finding = danger.map(|permission| {
        CheckStatus::Danger
            .finding(ACL, format!("it grants anyone {permission}, so anyone can delete the log; take that out of it"))
    });
    (finding, (!public.is_empty()).then_some(SERVES_OTHERS))
}

/// Returns a finding only if the user has to do something about the encryption, or if it could not be read.
async fn review_encryption(bucket: &Bucket) -> Option<Finding> {
    let rules =
        match bucket.client.get_bucket_encryption().bucket(&bucket.name).send().await.map_err(RequestError::from) {
            Ok(found) => found.server_side_encryption_configuration?.rules,
            Err(RequestError::Absent | RequestError::Unsupported) => return None,
            Err(failure) => return Some(failure.unchecked(ENCRYPTION, "s3:GetEncryptionConfiguration")),
        };
    let uses_kms = |rule: &&ServerSideEncryptionRule| {
        let default = rule.apply_server_side_encryption_by_default();
        default.is_some_and(|default| *default.sse_algorithm() != ServerSideEncryption::Aes256)
    };
    let rule = rules.iter().find(uses_kms).filter(|_| !bucket.is_minio())?;
    let advice =
        "with a KMS key of your own, add kms:Decrypt on it to every role, and kms:GenerateDataKey to those that write";
    Some(match rule.bucket_key_enabled() {
        Some(true) => CheckStatus::Ok.finding(ENCRYPTION, advice),
        _ => CheckStatus::Warning
            .finding(ENCRYPTION, format!("KMS bills every request; turn on the bucket key, and {advice}")),
    })
}

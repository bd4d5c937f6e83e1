//! Who else can read the bucket, and how it is encrypted.

use aws_sdk_s3::types::{
    Grant, Permission, PublicAccessBlockConfiguration, ServerSideEncryption, ServerSideEncryptionRule,
};
use serde_json::Value;

use crate::bucket::{Bucket, Refusal};
use crate::grants::{Grants, Openness};
use crate::{Finding, Verdict};

const PUBLIC: &str = "public-access";
const POLICY: &str = "bucket-policy";
const ACL: &str = "bucket-acl";
const ENCRYPTION: &str = "encryption";
const SERVES_OTHERS: &str = "the bucket serves other objects to anyone; give the log a bucket of its own";
const UNKNOWN: &str = "the bucket's policy or ACL could not be read, and it may serve other objects to anyone";

/// What is known of a bucket before anything is changed.
pub(crate) struct Exposure {
    is_blocked: Result<bool, Refusal>,
    /// Why a block might shut out others who use the bucket, as a web site's visitors do.
    reason_to_spare: Option<&'static str>,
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
    pub async fn review(bucket: &Bucket, findings: &mut Vec<Finding>) -> Self {
        let present = bucket.client.get_public_access_block().bucket(&bucket.name).send().await;
        let is_blocked = match present.map_err(Refusal::from) {
            Ok(present) => Ok(present.public_access_block_configuration == Some(all_blocks())),
            Err(Refusal::Absent) => Ok(false),
            Err(refusal) => Err(refusal),
        };
        let mut reason_to_spare = None;
        if !matches!(is_blocked, Ok(true)) {
            let (finding, reason) = review_policy(bucket).await;
            findings.push(finding);
            reason_to_spare = reason;
        }
        // A store that cannot block public access has no ACLs to speak of.
        if !matches!(is_blocked, Ok(true) | Err(Refusal::Unsupported)) {
            let (finding, reason) = review_acl(bucket).await;
            findings.extend(finding);
            reason_to_spare = reason_to_spare.or(reason);
        }
        findings.extend(review_encryption(bucket).await);
        Self { is_blocked, reason_to_spare }
    }

    /// `obstacle` says why nothing may be changed.
    pub async fn block(self, bucket: &Bucket, obstacle: Option<&str>) -> Finding {
        match (self.is_blocked, obstacle, self.reason_to_spare) {
            (Ok(true), ..) => Verdict::Ok.of(PUBLIC, "blocked"),
            (Err(Refusal::Unsupported), ..) => {
                let maker = if bucket.is_minio() { "MinIO" } else { "this store" };
                Verdict::Unsupported
                    .of(PUBLIC, format!("{maker} cannot block public access; only the bucket's policy decides"))
            }
            (Err(refusal), Some(_), _) | (Err(refusal), _, Some(_)) => {
                refusal.unchecked(PUBLIC, "s3:GetBucketPublicAccessBlock")
            }
            (Ok(false), _, Some(reason)) => Verdict::Warning.of(PUBLIC, format!("not blocked, since {reason}")),
            (Ok(false), Some(obstacle), None) => {
                Verdict::Warning.of(PUBLIC, format!("not blocked, and left so {obstacle}"))
            }
            (_, None, None) => {
                let block = bucket.client.put_public_access_block().bucket(&bucket.name);
                match block.public_access_block_configuration(all_blocks()).send().await.map_err(Refusal::from) {
                    Ok(_) => Verdict::Changed.of(PUBLIC, "blocked, for the whole bucket"),
                    Err(refusal) => Verdict::Warning.of(
                        PUBLIC,
                        format!("could not block it: {}", refusal.explain("s3:PutBucketPublicAccessBlock")),
                    ),
                }
            }
        }
    }
}

/// What the policy means for the log, and why public access must be left as it is, if it must.
async fn review_policy(bucket: &Bucket) -> (Finding, Option<&'static str>) {
    let text = match bucket.client.get_bucket_policy().bucket(&bucket.name).send().await.map_err(Refusal::from) {
        Ok(found) => found.policy.unwrap_or_default(),
        Err(Refusal::Absent) => return (Verdict::Ok.of(POLICY, "there is none"), None),
        Err(refusal) => {
            let may_have_one = !matches!(refusal, Refusal::Unsupported);
            return (refusal.unchecked(POLICY, "s3:GetBucketPolicy"), may_have_one.then_some(UNKNOWN));
        }
    };
    let Ok(policy) = serde_json::from_str::<Value>(&text) else {
        return (Verdict::Warning.of(POLICY, "not checked: it is not JSON"), Some(UNKNOWN));
    };
    let grants = Grants::of(&policy, &bucket.root, &bucket.folders());
    let grant = format!("it allows anyone, with no login, {} on the log", grants.actions.join(", "));
    let finding = match grants.log {
        Openness::Closed => Verdict::Ok.of(POLICY, "it opens nothing of the log to strangers"),
        Openness::Qualified => Verdict::Warning.of(POLICY, format!("{grant}, under conditions or denials; check them")),
        Openness::Open => Verdict::Danger.of(POLICY, format!("{grant}; take that out of it")),
    };
    (finding, grants.serves_others.then_some(SERVES_OTHERS))
}

/// The same for the bucket's ACL, in which the right to read is only the right to list.
async fn review_acl(bucket: &Bucket) -> (Option<Finding>, Option<&'static str>) {
    let acl = match bucket.client.get_bucket_acl().bucket(&bucket.name).send().await.map_err(Refusal::from) {
        Ok(acl) => acl,
        Err(Refusal::Absent | Refusal::Unsupported) => return (None, None),
        Err(refusal) => return (Some(refusal.unchecked(ACL, "s3:GetBucketAcl")), Some(UNKNOWN)),
    };
    let is_public =
        |grant: &&Grant| grant.grantee().and_then(|who| who.uri()).is_some_and(|uri| uri.contains("/groups/global/"));
    let public = Vec::from_iter(acl.grants().iter().filter(is_public).filter_map(Grant::permission));
    let danger = public.iter().find(|right| !matches!(right, Permission::Read | Permission::ReadAcp));
    let finding = danger.map(|right| {
        Verdict::Danger.of(ACL, format!("it grants anyone {right}, so anyone can delete the log; take that out of it"))
    });
    (finding, (!public.is_empty()).then_some(SERVES_OTHERS))
}

/// Says nothing unless it asks something of the user.
async fn review_encryption(bucket: &Bucket) -> Option<Finding> {
    let rules = match bucket.client.get_bucket_encryption().bucket(&bucket.name).send().await.map_err(Refusal::from) {
        Ok(found) => found.server_side_encryption_configuration?.rules,
        Err(Refusal::Absent | Refusal::Unsupported) => return None,
        Err(refusal) => return Some(refusal.unchecked(ENCRYPTION, "s3:GetEncryptionConfiguration")),
    };
    let uses_kms = |rule: &&ServerSideEncryptionRule| {
        let default = rule.apply_server_side_encryption_by_default();
        default.is_some_and(|default| *default.sse_algorithm() != ServerSideEncryption::Aes256)
    };
    let rule = rules.iter().find(uses_kms).filter(|_| !bucket.is_minio())?;
    let rights =
        "with a KMS key of your own, add kms:Decrypt on it to every role, and kms:GenerateDataKey to those that write";
    Some(match rule.bucket_key_enabled() {
        Some(true) => Verdict::Ok.of(ENCRYPTION, rights),
        _ => Verdict::Warning.of(ENCRYPTION, format!("KMS bills every request; turn on the bucket key, and {rights}")),
    })
}

//! Who else can read the bucket, and how it is encrypted.

use aws_sdk_s3::types::{PublicAccessBlockConfiguration, ServerSideEncryption, ServerSideEncryptionRule};
use serde_json::Value;

use crate::bucket::{Bucket, Refusal};
use crate::{Finding, Verdict};

const PUBLIC: &str = "public-access";
const POLICY: &str = "bucket-policy";
const ENCRYPTION: &str = "encryption";
const SERVES_OTHERS: &str = "the bucket's policy serves other objects to anyone; give the log a bucket of its own";
const UNKNOWN: &str = "the bucket's policy could not be read, and may serve other objects to anyone";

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
    let is_anyone = |principal: &Value| principal == "*" || each(&principal["AWS"]).iter().any(|who| who == "*");
    let public =
        each(&policy["Statement"]).iter().filter(|one| one["Effect"] == "Allow" && is_anyone(&one["Principal"]));
    let touches_log = |statement: &&Value| key_prefixes(statement).any(|prefix| bucket.is_touched_by(prefix));
    let is_wider = |prefix: &str| !(prefix.starts_with(&bucket.root) && bucket.is_touched_by(prefix));
    let serves_others = public.clone().any(|one| !touches_log(&one) || key_prefixes(one).any(is_wider));
    let open = public.filter(touches_log);
    let actions = open.clone().flat_map(|statement| each(&statement["Action"])).filter_map(Value::as_str);
    let grant = format!("it allows anyone, with no login, {} on the log", Vec::from_iter(actions).join(", "));
    let finding = match open.map(|statement| statement["Condition"].is_null()).max() {
        None => Verdict::Ok.of(POLICY, "it opens nothing of the log to strangers"),
        Some(false) => Verdict::Warning.of(POLICY, format!("{grant}, under conditions; check them")),
        Some(true) => Verdict::Danger.of(POLICY, format!("{grant}; take that out of it")),
    };
    (finding, serves_others.then_some(SERVES_OTHERS))
}

/// What the keys that a resource names begin with, or `None` for the bucket itself.
fn key_prefix(resource: &Value) -> Option<&str> {
    let keys = resource.as_str().and_then(|resource| resource.split_once(":::")).map_or("*", |(_, keys)| keys);
    // A pattern is taken to match all that begins as it does.
    let (start, is_pattern) = keys.split_once(['*', '?']).map_or((keys, false), |(start, _)| (start, true));
    start.split_once('/').map(|(_, prefix)| prefix).or(is_pattern.then_some(""))
}

/// The same for each resource of a statement.
fn key_prefixes(statement: &Value) -> impl Iterator<Item = &str> {
    each(&statement["Resource"]).iter().filter_map(key_prefix)
}

/// A policy writes one value either bare or as a list.
fn each(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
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

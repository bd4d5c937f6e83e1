//! Who else can read the bucket, and how it is encrypted.

use aws_sdk_s3::types::{PublicAccessBlockConfiguration, ServerSideEncryption, ServerSideEncryptionRule};
use serde_json::Value;

use crate::bucket::{Bucket, Refusal};
use crate::{Finding, Verdict};

const PUBLIC: &str = "public-access";
const ENCRYPTION: &str = "encryption";

/// What is known of a bucket before anything is changed.
pub(crate) struct Exposure {
    is_blocked: Result<bool, Refusal>,
    /// Its policy opens other objects than the log's to anyone, as a web site's does.
    serves_others: bool,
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
        let mut serves_others = false;
        if !matches!(is_blocked, Ok(true)) {
            findings.push(review_policy(bucket, &mut serves_others).await);
        }
        findings.extend(review_encryption(bucket).await);
        Self { is_blocked, serves_others }
    }

    /// `obstacle` says why nothing may be changed.
    pub async fn block(self, bucket: &Bucket, obstacle: Option<&str>) -> Finding {
        match (self.is_blocked, obstacle) {
            (Ok(true), _) => Verdict::Ok.of(PUBLIC, "blocked"),
            (Err(Refusal::Unsupported), _) => Verdict::Unsupported
                .of(PUBLIC, format!("{} cannot block public access; only the bucket's policy decides", bucket.maker())),
            _ if self.serves_others => Verdict::Warning
                .of(PUBLIC, "not blocked, since the bucket's policy serves other objects to anyone; give the log a bucket of its own"),
            (Err(refusal), Some(_)) => refusal.unchecked(PUBLIC, "s3:GetBucketPublicAccessBlock"),
            (Ok(false), Some(obstacle)) => Verdict::Warning.of(PUBLIC, format!("not blocked, and left so {obstacle}")),
            (_, None) => {
                let block = bucket.client.put_public_access_block().bucket(&bucket.name);
                match block.public_access_block_configuration(all_blocks()).send().await.map_err(Refusal::from) {
                    Ok(_) => Verdict::Changed.of(PUBLIC, "blocked, for the whole bucket"),
                    Err(refusal) => Verdict::Warning
                        .of(PUBLIC, format!("could not block it: {}", refusal.explain("s3:PutBucketPublicAccessBlock"))),
                }
            }
        }
    }
}

async fn review_policy(bucket: &Bucket, serves_others: &mut bool) -> Finding {
    const CHECK: &str = "bucket-policy";
    let text = match bucket.client.get_bucket_policy().bucket(&bucket.name).send().await.map_err(Refusal::from) {
        Ok(found) => found.policy.unwrap_or_default(),
        Err(Refusal::Absent) => return Verdict::Ok.of(CHECK, "there is none"),
        Err(refusal) => return refusal.unchecked(CHECK, "s3:GetBucketPolicy"),
    };
    let Ok(policy) = serde_json::from_str::<Value>(&text) else {
        return Verdict::Warning.of(CHECK, "not checked: it is not JSON");
    };
    let is_ours = |resource: &Value| {
        let keys = resource.as_str().and_then(|resource| resource.split_once(":::")).map_or("*", |(_, keys)| keys);
        // A pattern is taken to match all that begins as it does.
        let (start, is_pattern) = keys.split_once(['*', '?']).map_or((keys, false), |(start, _)| (start, true));
        start.split_once('/').map_or(is_pattern, |(_, prefix)| bucket.is_touched_by(prefix))
    };
    let is_anyone = |principal: &Value| principal == "*" || each(&principal["AWS"]).iter().any(|who| who == "*");
    let public =
        each(&policy["Statement"]).iter().filter(|one| one["Effect"] == "Allow" && is_anyone(&one["Principal"]));
    let (open, others): (Vec<_>, Vec<_>) = public.partition(|one| each(&one["Resource"]).iter().any(is_ours));
    *serves_others = !others.is_empty();
    let actions = open.iter().flat_map(|statement| each(&statement["Action"])).filter_map(Value::as_str);
    let grant = format!("it allows anyone, with no login, {} on the log", Vec::from_iter(actions).join(", "));
    match open.iter().map(|statement| statement["Condition"].is_null()).max() {
        None => Verdict::Ok.of(CHECK, "it opens nothing of the log to strangers"),
        Some(false) => Verdict::Warning.of(CHECK, format!("{grant}, under conditions; check them")),
        Some(true) => Verdict::Danger.of(CHECK, format!("{grant}; take that out of it")),
    }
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

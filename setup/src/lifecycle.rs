//! Reviews what the bucket does to objects by itself: expiry, archiving, keeping old versions, and aborting unfinished
//! uploads.

use aws_sdk_s3::types::{
    AbortIncompleteMultipartUpload, BucketLifecycleConfiguration, BucketVersioningStatus, ExpirationStatus,
    IntelligentTieringConfiguration, IntelligentTieringStatus, LifecycleRule, LifecycleRuleFilter,
    TransitionDefaultMinimumObjectSize, TransitionStorageClass,
};
use siltlog_manifest::chain::keys::{MANIFEST, SEGMENTS};

use crate::bucket::{Bucket, RequestError};
use crate::{CheckStatus, Finding, Versioning};

const RULES: &str = "lifecycle";
const UPLOADS: &str = "unfinished-uploads";
const VERSIONING: &str = "versioning";

const ABORT_AFTER_DAYS: i32 = 7;
const MAX_ID_BYTES: usize = 255;

/// A bucket's lifecycle configuration.
#[derive(Default)]
struct Lifecycle {
    rules: Vec<LifecycleRule>,
    /// This setting is not a rule, but it is written together with the rules, and S3 resets it if it is left out.
    min_transition_size: Option<TransitionDefaultMinimumObjectSize>,
}

/// Reviews the lifecycle rules, the archive tiers and versioning. It changes nothing.
pub(crate) async fn review(bucket: &Bucket) -> Vec<Finding> {
    let (rules, mut findings) = match read(bucket).await {
        Ok(Lifecycle { rules, .. }) => {
            let findings = Vec::from_iter(rules.iter().flat_map(|rule| review_rule(bucket, rule)));
            (rules, findings)
        }
        Err(failure) => (Vec::new(), vec![failure.unchecked(RULES, "s3:GetLifecycleConfiguration")]),
    };
    if findings.is_empty() {
        findings.push(CheckStatus::Ok.finding(RULES, "no rule expires or archives the log's objects"));
    }
    findings.extend(review_archive_tiers(bucket).await);
    findings.push(review_versioning(bucket, &rules).await);
    findings
}

async fn read(bucket: &Bucket) -> Result<Lifecycle, RequestError> {
    match bucket
        .client
        .get_bucket_lifecycle_configuration()
        .bucket(&bucket.name)
        .send()
        .await
        .map_err(RequestError::from)
    {
        Ok(found) => Ok(Lifecycle {
            rules: found.rules.unwrap_or_default(),
            min_transition_size: found.transition_default_minimum_object_size,
        }),
        Err(RequestError::Absent) => Ok(Lifecycle::default()),
        Err(failure) => Err(failure),
    }
}

/// The prefix that a rule applies to. It is `None` if the rule is disabled or needs tags, which the log's objects never
/// have.
fn rule_prefix(rule: &LifecycleRule) -> Option<&str> {
    let (filter, and) = (rule.filter(), rule.filter().and_then(LifecycleRuleFilter::and));
    let needs_tags =
        filter.is_some_and(|filter| filter.tag().is_some()) || and.is_some_and(|and| !and.tags().is_empty());
    #[expect(deprecated, reason = "old buckets still have rules in the old form")]
    let prefix = and.and_then(|and| and.prefix()).or(filter.and_then(LifecycleRuleFilter::prefix)).or(rule.prefix());
    (*rule.status() == ExpirationStatus::Enabled && !needs_tags).then_some(prefix.unwrap_or_default())
}

/// Whether the rule applies to all of the log's objects, whatever their size.
fn covers(bucket: &Bucket, rule: &LifecycleRule) -> bool {
    let has_sizes = rule.filter().is_some_and(|filter| {
        let and = filter.and().and_then(|and| and.object_size_greater_than().or(and.object_size_less_than()));
        and.or(filter.object_size_greater_than()).or(filter.object_size_less_than()).is_some()
    });
    let covers_prefix =
        |prefix| [MANIFEST, SEGMENTS].iter().all(|folder| format!("{}{folder}/", bucket.root).starts_with(prefix));
    !has_sizes && rule_prefix(rule).is_some_and(covers_prefix)
}

/// Returns a finding for each way in which the rule deletes the log's objects or moves them to another storage class.
fn review_rule(bucket: &Bucket, rule: &LifecycleRule) -> Vec<Finding> {
    if !rule_prefix(rule).is_some_and(|prefix| bucket.is_touched_by(prefix)) {
        return Vec::new();
    }
    let name = format!("rule {:?}", rule.id().unwrap_or_default());
    let expiry = rule.expiration().and_then(|expiry| match (expiry.days(), expiry.date()) {
        (Some(days @ 1..), _) => Some(format!("after {}", format_days(days))),
        (_, date) => date.map(|date| format!("from {date}")),
    });
    let expiry = expiry.map(|when| {
        let advice = "take the prefix out of the rule, and set retention.ms on topics";
        CheckStatus::Danger
            .finding(RULES, format!("{name} deletes the log's objects {when}, which loses records; {advice}"))
    });
    let moves = rule.transitions().iter().filter_map(|transition| transition.storage_class()).map(|class| {
        let (status, effect) = match class {
            TransitionStorageClass::Glacier | TransitionStorageClass::DeepArchive => {
                (CheckStatus::Danger, "where they cannot be read")
            }
            _ => (CheckStatus::Warning, "the index too, at a fee for each move and each read"),
        };
        let advice = "take the prefix out of the rule, and set siltlog.storage.class on topics";
        status.finding(RULES, format!("{name} moves the log's objects to {}, {effect}; {advice}", class.as_str()))
    });
    expiry.into_iter().chain(moves).collect()
}

/// Makes sure that a rule aborts unfinished uploads. None is added if there is a `read_only_reason` for which nothing
/// may be changed.
pub(crate) async fn abort_uploads(bucket: &Bucket, read_only_reason: Option<&str>) -> Finding {
    // The rules can only be written as a whole. So they are read just before, and if they cannot be read, none is
    // added.
    let lifecycle = match read(bucket).await {
        Ok(lifecycle) => lifecycle,
        Err(failure) => return failure.unchecked(UPLOADS, "s3:GetLifecycleConfiguration"),
    };
    let aborting = lifecycle.rules.iter().filter(|rule| covers(bucket, rule));
    let mut aborting = aborting.filter_map(|rule| {
        Some((rule.id().unwrap_or_default(), rule.abort_incomplete_multipart_upload()?.days_after_initiation()?))
    });
    let describe_rule = |id: &str, days| format!("rule {id:?} aborts them after {}", format_days(days));
    if let Some((id, days)) = aborting.next() {
        return CheckStatus::Ok.finding(UPLOADS, describe_rule(id, days));
    }
    // MinIO's rules also have fields that S3's lack, which writing them back would drop.
    if bucket.is_minio() {
        return CheckStatus::Unsupported
            .finding(UPLOADS, "MinIO takes no rule to abort them, and does so itself after a day");
    }
    if let Some(read_only_reason) = read_only_reason {
        return CheckStatus::Warning
            .finding(UPLOADS, format!("no rule aborts them, and none is added {read_only_reason}"));
    }
    let rule = abort_rule(&bucket.root, &lifecycle.rules);
    let added = format!("new {}", describe_rule(rule.id().unwrap_or_default(), ABORT_AFTER_DAYS));
    let rules = lifecycle.rules.iter().cloned().chain([rule]).collect();
    let rules = BucketLifecycleConfiguration::builder().set_rules(Some(rules)).build().expect("it has its rules");
    let write = bucket.client.put_bucket_lifecycle_configuration().bucket(&bucket.name).lifecycle_configuration(rules);
    let write = write.set_transition_default_minimum_object_size(lifecycle.min_transition_size.clone());
    match write.send().await.map_err(RequestError::from) {
        Ok(_) => CheckStatus::Changed.finding(UPLOADS, added),
        Err(RequestError::Unsupported) => CheckStatus::Unsupported
            .finding(UPLOADS, "this store takes no rule to abort them; the compactor aborts its own"),
        Err(failure) => CheckStatus::Warning
            .finding(UPLOADS, format!("could not add a rule: {}", failure.explain("s3:PutLifecycleConfiguration"))),
    }
}

/// Builds a rule that aborts unfinished uploads under `root`, with an id that none of `others` has.
#[expect(deprecated, reason = "S3 refuses a mix of the old form of rule and the new")]
fn abort_rule(root: &str, others: &[LifecycleRule]) -> LifecycleRule {
    let ids = (1..).map(|number| {
        let id = format!("siltlog-abort-uploads-{number} {root}");
        id[..id.floor_char_boundary(MAX_ID_BYTES)].trim_end().to_owned()
    });
    let id = ids.into_iter().find(|id| others.iter().all(|rule| rule.id() != Some(id)));
    let abort = AbortIncompleteMultipartUpload::builder().days_after_initiation(ABORT_AFTER_DAYS).build();
    let rule = LifecycleRule::builder().set_id(id).status(ExpirationStatus::Enabled);
    let rule = match others.iter().any(|rule| rule.prefix().is_some()) {
        true => rule.prefix(root),
        false => rule.filter(LifecycleRuleFilter::builder().prefix(root).build()),
    };
    rule.abort_incomplete_multipart_upload(abort).build().expect("it has its status")
}

/// Reviews the Intelligent-Tiering configurations. That storage class archives objects only where one of them asks for
/// it, and they are separate from the lifecycle rules.
async fn review_archive_tiers(bucket: &Bucket) -> Vec<Finding> {
    const CHECK: &str = "archive-tiers";
    let applies = |tiering: &&IntelligentTieringConfiguration| {
        let (filter, and) = (tiering.filter(), tiering.filter().and_then(|filter| filter.and()));
        let needs_tags =
            filter.is_some_and(|filter| filter.tag().is_some()) || and.is_some_and(|and| !and.tags().is_empty());
        let prefix = and.and_then(|and| and.prefix()).or(filter.and_then(|filter| filter.prefix()));
        *tiering.status() == IntelligentTieringStatus::Enabled
            && !needs_tags
            && bucket.is_touched_by(prefix.unwrap_or_default())
    };
    let (mut findings, mut token) = (Vec::new(), None);
    loop {
        let list = bucket.client.list_bucket_intelligent_tiering_configurations().bucket(&bucket.name);
        let page = match list.set_continuation_token(token).send().await.map_err(RequestError::from) {
            Ok(page) => page,
            Err(RequestError::Denied) if !bucket.is_minio() => {
                return vec![RequestError::Denied.unchecked(CHECK, "s3:GetIntelligentTieringConfiguration")];
            }
            // Only AWS has these configurations, and other stores refuse the request in many different ways.
            Err(_) => return findings,
        };
        findings.extend(page.intelligent_tiering_configuration_list().iter().filter(applies).map(|tiering| {
            let effect = "archives objects of the class INTELLIGENT_TIERING, which then cannot be read";
            CheckStatus::Danger.finding(CHECK, format!("{:?} {effect}; take the prefix out of it", tiering.id()))
        }));
        token = page.next_continuation_token;
        if token.is_none() {
            return findings;
        }
    }
}

/// The bucket's rules, or none if they cannot be read.
pub(crate) async fn rules(bucket: &Bucket) -> Vec<LifecycleRule> {
    read(bucket).await.unwrap_or_default().rules
}

/// Reads whether the bucket keeps old versions, and finds how soon `rules` expire the log's.
pub(crate) async fn versioning(bucket: &Bucket, rules: &[LifecycleRule]) -> Result<Versioning, RequestError> {
    let status = bucket.client.get_bucket_versioning().bucket(&bucket.name).send().await?.status;
    let expiries =
        rules.iter().filter(|rule| covers(bucket, rule)).filter_map(|rule| rule.noncurrent_version_expiration());
    // Each of the log's objects has one version, so a rule that keeps the newest few versions keeps them all.
    let expiries = expiries.filter(|expiry| expiry.newer_noncurrent_versions().unwrap_or(0) == 0);
    let expiry_days = expiries.filter_map(|expiry| expiry.noncurrent_days()).min();
    Ok(match status {
        None => Versioning::Off,
        Some(BucketVersioningStatus::Suspended) => Versioning::Suspended { expiry_days },
        Some(_) => Versioning::Enabled { expiry_days },
    })
}

/// Warns if versioning keeps deleted objects and none of `rules` expires them.
async fn review_versioning(bucket: &Bucket, rules: &[LifecycleRule]) -> Finding {
    let advice = "add a rule that expires noncurrent versions and their delete markers";
    match versioning(bucket, rules).await {
        Err(error) => error.unchecked(VERSIONING, "s3:GetBucketVersioning"),
        Ok(Versioning::Off) => CheckStatus::Ok.finding(VERSIONING, "off"),
        Ok(Versioning::Enabled { expiry_days: Some(days) } | Versioning::Suspended { expiry_days: Some(days) }) => {
            CheckStatus::Ok
                .finding(VERSIONING, format!("deleted objects are kept, and billed, for {}", format_days(days)))
        }
        Ok(Versioning::Suspended { expiry_days: None }) => CheckStatus::Warning
            .finding(VERSIONING, format!("suspended, but what was written while it was on is kept for ever; {advice}")),
        Ok(Versioning::Enabled { expiry_days: None }) => CheckStatus::Warning
            .finding(VERSIONING, format!("all that the compactor deletes is kept, and billed, for ever; {advice}")),
    }
}

fn format_days(days: i32) -> String {
    format!("{days} day{}", if days == 1 { "" } else { "s" })
}

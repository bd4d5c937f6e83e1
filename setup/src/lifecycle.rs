//! What the bucket does to objects by itself: expiry, archiving, old versions and unfinished uploads.

use aws_sdk_s3::types::{
    AbortIncompleteMultipartUpload, BucketLifecycleConfiguration, BucketVersioningStatus, ExpirationStatus,
    IntelligentTieringConfiguration, IntelligentTieringStatus, LifecycleRule, LifecycleRuleFilter,
    TransitionDefaultMinimumObjectSize, TransitionStorageClass,
};
use siltlog_manifest::chain::keys::{MANIFEST, SEGMENTS};

use crate::bucket::{Bucket, Refusal};
use crate::{Finding, Verdict};

const RULES: &str = "lifecycle";
const UPLOADS: &str = "unfinished-uploads";
const VERSIONING: &str = "versioning";

const ABORT_AFTER_DAYS: i32 = 7;
const MAX_ID_BYTES: usize = 255;

#[derive(Default)]
struct Lifecycle {
    rules: Vec<LifecycleRule>,
    /// Not a rule, but written with them, and reset if it is left out.
    least_moved_size: Option<TransitionDefaultMinimumObjectSize>,
}

pub(crate) async fn review(bucket: &Bucket) -> Vec<Finding> {
    let (rules, mut findings) = match read(bucket).await {
        Ok(Lifecycle { rules, .. }) => {
            let findings = Vec::from_iter(rules.iter().flat_map(|rule| harms(bucket, rule)));
            (rules, findings)
        }
        Err(refusal) => (Vec::new(), vec![refusal.unchecked(RULES, "s3:GetLifecycleConfiguration")]),
    };
    if findings.is_empty() {
        findings.push(Verdict::Ok.of(RULES, "no rule expires or archives the log's objects"));
    }
    findings.extend(review_archive_tiers(bucket).await);
    findings.push(review_versioning(bucket, &rules).await);
    findings
}

async fn read(bucket: &Bucket) -> Result<Lifecycle, Refusal> {
    match bucket.client.get_bucket_lifecycle_configuration().bucket(&bucket.name).send().await.map_err(Refusal::from) {
        Ok(found) => Ok(Lifecycle {
            rules: found.rules.unwrap_or_default(),
            least_moved_size: found.transition_default_minimum_object_size,
        }),
        Err(Refusal::Absent) => Ok(Lifecycle::default()),
        Err(refusal) => Err(refusal),
    }
}

/// The prefix of a rule that is in force for objects without tags, as all of the log's are.
fn scope(rule: &LifecycleRule) -> Option<&str> {
    let (filter, and) = (rule.filter(), rule.filter().and_then(LifecycleRuleFilter::and));
    let needs_tags =
        filter.is_some_and(|filter| filter.tag().is_some()) || and.is_some_and(|and| !and.tags().is_empty());
    #[expect(deprecated, reason = "old buckets still have rules in the old form")]
    let prefix = and.and_then(|and| and.prefix()).or(filter.and_then(LifecycleRuleFilter::prefix)).or(rule.prefix());
    (*rule.status() == ExpirationStatus::Enabled && !needs_tags).then_some(prefix.unwrap_or_default())
}

/// Whether it applies to all of the log's objects, whatever their size.
fn covers(bucket: &Bucket, rule: &LifecycleRule) -> bool {
    let has_sizes = rule.filter().is_some_and(|filter| {
        let and = filter.and().and_then(|and| and.object_size_greater_than().or(and.object_size_less_than()));
        and.or(filter.object_size_greater_than()).or(filter.object_size_less_than()).is_some()
    });
    let is_over = |prefix| [MANIFEST, SEGMENTS].iter().all(|one| format!("{}{one}/", bucket.root).starts_with(prefix));
    !has_sizes && scope(rule).is_some_and(is_over)
}

fn harms(bucket: &Bucket, rule: &LifecycleRule) -> Vec<Finding> {
    if !scope(rule).is_some_and(|prefix| bucket.is_touched_by(prefix)) {
        return Vec::new();
    }
    let name = format!("rule {:?}", rule.id().unwrap_or_default());
    let expiry = rule.expiration().and_then(|expiry| match (expiry.days(), expiry.date()) {
        (Some(days @ 1..), _) => Some(format!("after {}", count_days(days))),
        (_, date) => date.map(|date| format!("from {date}")),
    });
    let expiry = expiry.map(|when| {
        let advice = "take the prefix out of the rule, and set retention.ms on topics";
        Verdict::Danger.of(RULES, format!("{name} deletes the log's objects {when}, which loses records; {advice}"))
    });
    let moves = rule.transitions().iter().filter_map(|transition| transition.storage_class()).map(|class| {
        let (verdict, effect) = match class {
            TransitionStorageClass::Glacier | TransitionStorageClass::DeepArchive => {
                (Verdict::Danger, "where they cannot be read")
            }
            _ => (Verdict::Warning, "the index too, at a fee for each move and each read"),
        };
        let advice = "take the prefix out of the rule, and set siltlog.storage.class on topics";
        verdict.of(RULES, format!("{name} moves the log's objects to {}, {effect}; {advice}", class.as_str()))
    });
    expiry.into_iter().chain(moves).collect()
}

/// `obstacle` says why nothing may be changed.
pub(crate) async fn abort_uploads(bucket: &Bucket, obstacle: Option<&str>) -> Finding {
    // Rules are written as a whole, so they are read just before, and none is added to those that cannot be.
    let lifecycle = match read(bucket).await {
        Ok(lifecycle) => lifecycle,
        Err(refusal) => return refusal.unchecked(UPLOADS, "s3:GetLifecycleConfiguration"),
    };
    let aborting = lifecycle.rules.iter().filter(|rule| covers(bucket, rule));
    let mut aborting = aborting.filter_map(|rule| {
        Some((rule.id().unwrap_or_default(), rule.abort_incomplete_multipart_upload()?.days_after_initiation()?))
    });
    let says = |id: &str, days| format!("rule {id:?} aborts them after {}", count_days(days));
    if let Some((id, days)) = aborting.next() {
        return Verdict::Ok.of(UPLOADS, says(id, days));
    }
    // Its rules also have parts that S3's lack, which writing them back would drop.
    if bucket.is_minio() {
        return Verdict::Unsupported.of(UPLOADS, "MinIO takes no rule to abort them, and does so itself after a day");
    }
    if let Some(obstacle) = obstacle {
        return Verdict::Warning.of(UPLOADS, format!("no rule aborts them, and none is added {obstacle}"));
    }
    let rule = abort_rule(&bucket.root, &lifecycle.rules);
    let added = format!("new {}", says(rule.id().unwrap_or_default(), ABORT_AFTER_DAYS));
    let rules = lifecycle.rules.iter().cloned().chain([rule]).collect();
    let rules = BucketLifecycleConfiguration::builder().set_rules(Some(rules)).build().expect("it has its rules");
    let write = bucket.client.put_bucket_lifecycle_configuration().bucket(&bucket.name).lifecycle_configuration(rules);
    let write = write.set_transition_default_minimum_object_size(lifecycle.least_moved_size.clone());
    match write.send().await.map_err(Refusal::from) {
        Ok(_) => Verdict::Changed.of(UPLOADS, added),
        Err(Refusal::Unsupported) => {
            Verdict::Unsupported.of(UPLOADS, "this store takes no rule to abort them; the compactor aborts its own")
        }
        Err(refusal) => Verdict::Warning
            .of(UPLOADS, format!("could not add a rule: {}", refusal.explain("s3:PutLifecycleConfiguration"))),
    }
}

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

/// Intelligent-Tiering archives only where the bucket asks for it, in settings apart from the rules.
async fn review_archive_tiers(bucket: &Bucket) -> Vec<Finding> {
    const CHECK: &str = "archive-tiers";
    let applies = |tiering: &&IntelligentTieringConfiguration| {
        let (filter, and) = (tiering.filter(), tiering.filter().and_then(|filter| filter.and()));
        let needs_tags = filter.is_some_and(|one| one.tag().is_some()) || and.is_some_and(|and| !and.tags().is_empty());
        let prefix = and.and_then(|and| and.prefix()).or(filter.and_then(|filter| filter.prefix()));
        *tiering.status() == IntelligentTieringStatus::Enabled
            && !needs_tags
            && bucket.is_touched_by(prefix.unwrap_or_default())
    };
    let (mut findings, mut token) = (Vec::new(), None);
    loop {
        let list = bucket.client.list_bucket_intelligent_tiering_configurations().bucket(&bucket.name);
        let page = match list.set_continuation_token(token).send().await.map_err(Refusal::from) {
            Ok(page) => page,
            Err(Refusal::Denied) if !bucket.is_minio() => {
                return vec![Refusal::Denied.unchecked(CHECK, "s3:GetIntelligentTieringConfiguration")];
            }
            // Only AWS has them, and other stores refuse the question in many ways.
            Err(_) => return findings,
        };
        findings.extend(page.intelligent_tiering_configuration_list().iter().filter(applies).map(|tiering| {
            let effect = "archives objects of the class INTELLIGENT_TIERING, which then cannot be read";
            Verdict::Danger.of(CHECK, format!("{:?} {effect}; take the prefix out of it", tiering.id()))
        }));
        token = page.next_continuation_token;
        if token.is_none() {
            return findings;
        }
    }
}

async fn review_versioning(bucket: &Bucket, rules: &[LifecycleRule]) -> Finding {
    let status = match bucket.client.get_bucket_versioning().bucket(&bucket.name).send().await {
        Ok(found) => found.status,
        Err(error) => return Refusal::from(error).unchecked(VERSIONING, "s3:GetBucketVersioning"),
    };
    let expiries =
        rules.iter().filter(|rule| covers(bucket, rule)).filter_map(|rule| rule.noncurrent_version_expiration());
    // An object has one version, so a rule that spares the newest few spares them all.
    let expiries = expiries.filter(|expiry| expiry.newer_noncurrent_versions().unwrap_or(0) == 0);
    let advice = "add a rule that expires noncurrent versions and their delete markers";
    match (status, expiries.filter_map(|expiry| expiry.noncurrent_days()).min()) {
        (None, _) => Verdict::Ok.of(VERSIONING, "off"),
        (Some(_), Some(days)) => {
            Verdict::Ok.of(VERSIONING, format!("deleted objects are kept, and billed, for {}", count_days(days)))
        }
        (Some(BucketVersioningStatus::Suspended), None) => Verdict::Warning
            .of(VERSIONING, format!("suspended, but what was written while it was on is kept for ever; {advice}")),
        (Some(_), None) => Verdict::Warning
            .of(VERSIONING, format!("all that the compactor deletes is kept, and billed, for ever; {advice}")),
    }
}

fn count_days(days: i32) -> String {
    format!("{days} day{}", if days == 1 { "" } else { "s" })
}

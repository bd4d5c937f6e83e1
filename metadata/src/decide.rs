//! Works out the facts of the next commit, passing each request to its feature.

use std::collections::BTreeMap;

use siltlog_guards::Guard;

use crate::apply::CommitInfo;
use crate::feature::FEATURES;
use crate::mirrors;
use crate::{
    Epoch, Fact, FormatLevel, MAX_PRODUCERS, Refusal, Request, SequencerClaim, SessionId, State, StoredFact,
    Submission, SubmissionOutcome,
};
use crate::{
    access, backups, claims, clamp, cluster, collection, erasures, groups, level, log, schemas, sessions, tables,
    topics, transactions,
};

/// What the committer brings to a decision, since `decide` reads no clock and no configuration.
#[derive(Debug, Clone, Copy)]
pub struct CommitContext<'a> {
    /// The commit's time.
    pub now_ms: i64,
    /// The time by which idempotency keys and producers expire. It is before `now_ms` while the committer's clocks
    /// disagree.
    pub removal_ms: i64,
    /// The least number of commits in a volume.
    pub volume_commits: u64,
    /// Once [`State::producer_count`] reaches this, a partition accepts no producer that it does not know.
    pub max_producers: u64,
    pub claim: Option<SequencerClaim<'a>>,
}

/// The contents of the next commit.
#[derive(Debug, Clone, PartialEq)]
pub struct CommitPlan {
    /// It is empty if there is nothing to commit.
    pub facts: Vec<StoredFact>,
    pub closes_volume: bool,
}

impl CommitContext<'_> {
    pub fn new(now_ms: i64, volume_commits: u64) -> Self {
        Self { now_ms, removal_ms: now_ms, volume_commits, max_producers: MAX_PRODUCERS, claim: None }
    }
}

/// Works out the next commit. Each submission sees the effects of those before it.
pub fn decide(state: &State, submissions: &[Submission], context: CommitContext<'_>) -> CommitPlan {
    let mut facts = context.claim.map(|claim| claim.facts(state)).unwrap_or_default();
    decide_submissions(state, submissions, context, &mut facts);
    if facts.is_empty() {
        return CommitPlan { facts: Vec::new(), closes_volume: false };
    }
    let volume_commits = context.volume_commits.max(state.commits_per_checkpoint());
    let closes_volume = sessions::begins_epoch(&facts) || state.next_slot.index + 1 >= volume_commits;
    for feature in FEATURES {
        feature.housekeep(state, context.removal_ms, closes_volume, &mut facts);
    }
    CommitPlan { facts: facts.into_iter().map(|fact| StoredFact { fact: Some(fact) }).collect(), closes_volume }
}

/// Adds to `facts` the effects and the outcome of each submission that is next in its session.
fn decide_submissions(state: &State, submissions: &[Submission], context: CommitContext<'_>, facts: &mut Vec<Fact>) {
    let commit = CommitInfo { slot: state.next_slot, time_ms: context.now_ms, records_position: 0 };
    let mut draft = state.clone();
    // Consecutive appends see each other through these two, which is much cheaper than applying each one to the draft.
    let (mut partitions, mut next_numbers) = (log::PartitionDrafts::default(), BTreeMap::<SessionId, u64>::new());
    let (mut applied_count, mut follows_plain_append) = (0, true);
    for submission in submissions {
        let is_append = matches!(*submission.request, Request::AppendSegment(_));
        if !(is_append && follows_plain_append) {
            drop(partitions);
            for fact in &facts[applied_count..] {
                draft.apply_fact(fact, commit).expect("about to commit a fact that contradicts the state");
            }
            (applied_count, partitions, next_numbers) = (facts.len(), log::PartitionDrafts::default(), BTreeMap::new());
        }
        // The partition drafts do not hold idempotency keys, so an append that has any must be applied before the next.
        follows_plain_append =
            matches!(&*submission.request, Request::AppendSegment(segment) if segment.keyed_appends.is_empty());
        let Submission { session, number, .. } = *submission;
        let next_number = next_numbers.entry(session.id).or_insert_with(|| draft.next_number(session.id));
        // Below the floor, the session's objects may have been collected. Out of order, the submission is a repeat or
        // has overtaken an earlier one.
        if draft.has_forgotten(session) || (number != *next_number && Guard::DecidesInOrder.is_on()) {
            continue;
        }
        *next_number = number + 1;
        let mut decided =
            SubmissionOutcome { session: session.id, epoch: session.epoch.0, number, ..SubmissionOutcome::default() };
        // The requests that are named here need the commit's context, or report more than a refusal.
        let effects = match &*submission.request {
            request if request.required_level() > draft.format_level => Err(Refusal::NeedsUpgrade),
            Request::AppendSegment(segment) => {
                Ok(log::decide_append(&draft, &mut partitions, submission, segment, context, &mut decided.batches))
            }
            _ if submission.in_doubt => Err(Refusal::OutcomeUnknown),
            Request::ClampTimes(()) => Ok(clamp::decide(&draft, context)),
            Request::EraseKeys(erase) => erasures::decide_erase(&draft, erase, context.now_ms),
            Request::Swap(swap) => log::decide_swap(&draft, swap, &mut decided.left_out),
            Request::AppendMirrored(append) => mirrors::decide_append(&draft, append, context),
            Request::Transaction(request) => draft.decide_transaction(request).map(|decision| {
                decided.producer = Some(decision.producer);
                decision.facts
            }),
            Request::Schema(request) => schemas::decide(&draft, request).map(|decision| {
                decided.registered = decision.registered;
                decision.facts
            }),
            request => draft.effects(request),
        };
        match effects {
            Ok(effects) => facts.extend(effects),
            Err(refusal) => decided.refused = Some(refusal.into()),
        }
        facts.push(Fact::Decided(decided));
    }
}

impl State {
    /// The facts that `request` would give in this state, which may be none. Appends, swaps and clamps give none here,
    /// because only [`decide`] can judge them.
    pub fn effects(&self, request: &Request) -> Result<Vec<Fact>, Refusal> {
        if request.required_level() > self.format_level {
            return Err(Refusal::NeedsUpgrade);
        }
        match request {
            Request::AppendSegment(_) | Request::Swap(_) | Request::ClampTimes(()) => Ok(Vec::new()),

            Request::CreateCluster(id) => Ok(cluster::decide_create(self, *id)),
            Request::Join(writer) => Ok(cluster::decide_join(self, writer)),
            Request::Leave(leave) => Ok(cluster::decide_leave(self, leave)),

            Request::AdvanceEpoch(()) => Ok(sessions::decide_advance_epoch(self)),
            Request::RaiseFloor(floor) => sessions::decide_raise_floor(self, Epoch(*floor)),
            Request::RecordSweep(sweep) => collection::decide_sweep(self, sweep),

            Request::CreateTopic(create) => topics::decide_create(self, create),
            Request::AlterTopic(alter) => topics::decide_alter(self, alter),
            Request::DeleteTopic(delete) => topics::decide_delete(self, delete),
            Request::RestoreTopic(restore) => topics::decide_restore(self, restore),
            Request::PurgeTopic(purge) => topics::decide_purge(self, purge),

            Request::Trim(trim) => log::decide_trim(self, trim),
            Request::Expire(expire) => log::decide_expire(self, expire),

            Request::EraseKeys(erase) => erasures::decide_erase(self, erase, self.last_commit_ms),
            Request::AdvanceErasures(advance) => erasures::decide_advance(self, advance),
            Request::FenceErasures(fence) => erasures::decide_fence(self, fence),

            Request::UpdateMirror(update) => mirrors::decide_update(self, update),
            Request::AppendMirrored(_) => Ok(Vec::new()),
            Request::ReportMirror(report) => mirrors::decide_report(self, report),
            Request::MirrorOffsets(offsets) => mirrors::decide_offsets(self, offsets),
            Request::PromoteMirror(promote) => mirrors::decide_promote(self, promote),

            Request::Group(request) => groups::decide(self, request),

            Request::Transaction(request) => Ok(self.decide_transaction(request)?.facts),
            Request::ExpireTransactionalIds(before_ms) => Ok(transactions::decide_expiry(self, *before_ms)),

            Request::Access(request) => access::decide(self, request),

            Request::Schema(request) => Ok(schemas::decide(self, request)?.facts),

            Request::CreateTable(create) => tables::decide_create(self, create),
            Request::AlterTable(alter) => tables::decide_alter(self, alter),
            Request::RebuildTable(rebuild) => tables::decide_rebuild(self, rebuild),
            Request::DeleteTable(delete) => tables::decide_delete(self, delete),
            Request::PurgeTable(purge) => tables::decide_purge(self, purge),
            Request::ReportTable(report) => tables::decide_report(self, report),
            Request::AssignTable(assign) => Ok(tables::decide_assign(self, assign)),

            Request::UpdateClaims(update) => Ok(claims::decide(self, update)),

            Request::PinBackup(pin) => backups::decide_pin(self, pin),
            Request::EndBackup(end) => backups::decide_end(self, end),
            Request::ForgetBackup(url) => Ok(backups::decide_forget(self, url)),

            Request::RaiseFormatLevel(level) => level::decide_raise(self, FormatLevel(*level)),
        }
    }

    /// The state that the [effects](Self::effects) of `request` would leave. Nothing is committed.
    pub fn preview(&self, request: &Request, now_ms: i64) -> Result<Self, Refusal> {
        let commit = CommitInfo { slot: self.next_slot, time_ms: now_ms, records_position: 0 };
        let mut after = self.clone();
        for fact in self.effects(request)? {
            after.apply_fact(&fact, commit).expect("a request's effects fit the state that they come from");
        }
        Ok(after)
    }
}

//! Fuzzes a commit, a checkpoint or an inbox object, as the first byte says. The second byte chooses the state to which
//! a commit is applied.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use siltlog_compactor::{Compactor, CompactorOptions};
use siltlog_manifest::chain::{Chain, envelope};
use siltlog_metadata::{
    Checkpoint, Commit, Epoch, ForwardedSubmission, Request, Session, State, Submission, SubmissionBatch,
};
use siltlog_store::Store;

use crate::{kafka, node};

/// The chain that results from a request of every kind and then a pass of the compactor.
pub struct History {
    /// Each commit, with the state before it.
    commits: Vec<(State, Commit)>,
    pub last: Arc<State>,
    pub store: Store,
}

const COMMIT: u8 = 0;
const CHECKPOINT: u8 = 1;
const INBOX_OBJECT: u8 = 2;

pub static HISTORY: LazyLock<History> = LazyLock::new(|| {
    node::block_on(async {
        let frontend = node::start(node::bucket(), false).await;
        // DeleteTopics is left out, because it would remove the records that the compactor is to seal.
        let deletes_topic = |frame: &Vec<u8>| frame[5] == 20;
        for frame in kafka::requests(1).iter().chain(&kafka::requests(0)).filter(|frame| !deletes_topic(frame)) {
            kafka::send(&frontend, frame).await;
        }
        kafka::send(&frontend, &kafka::requests(1)[..8].concat()).await;
        let compactor =
            Compactor::new(frontend.node.manifest.clone(), CompactorOptions::new(16 << 20, Duration::from_secs(3600)));
        compactor.run_once().await.expect("compact");
        let store = frontend.node.manifest.store().clone();
        let (chain, mut state, mut commits) = (Chain::new(store.clone()), State::default(), Vec::new());
        while let Some(stored) = chain.read_commit(state.next_slot()).await.expect("read a commit") {
            commits.push((state.clone(), stored.commit.clone()));
            stored.apply_to(&mut state).expect("apply a commit");
        }
        History { commits, last: Arc::new(state), store }
    })
});

pub fn run(input: &[u8]) -> bool {
    let [kind, state_index, message @ ..] = input else { return false };
    let _ = envelope::decode::<Commit>("key", envelope::COMMIT_MAGIC, input);
    let state = match kind % 3 {
        COMMIT => Commit::decode(message).ok().and_then(|commit| {
            let mut state = HISTORY.commits[usize::from(*state_index) % HISTORY.commits.len()].0.clone();
            let commit = Commit { slot: state.next_slot(), parent: state.last_commit(), ..commit };
            state.apply(&commit, 0).ok().map(|()| state)
        }),
        CHECKPOINT => Checkpoint::decode(message).ok().and_then(|checkpoint| State::try_from(checkpoint).ok()),
        _ => return SubmissionBatch::decode(message).is_ok_and(|batch| batch.unpack().is_ok()),
    };
    let is_small = |state: &&State| state.all_topics().all(|topic| topic.partition_count() < 100);
    state.iter().filter(is_small).for_each(|state| drop(State::try_from(Checkpoint::from(state))));
    state.is_some()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |kind: u8, state_index: usize, message: Vec<u8>| [&[kind, state_index as u8], &message[..]].concat();
    let commits = HISTORY
        .commits
        .iter()
        .enumerate()
        .map(|(state_index, (_, commit))| seed(COMMIT, state_index, commit.encode_to_vec()));
    let states = HISTORY.commits.iter().step_by(8).map(|(state, _)| state).chain([&*HISTORY.last]);
    let checkpoints = states.map(|state| seed(CHECKPOINT, 0, Checkpoint::from(state).encode_to_vec()));
    let (session, request) = (Session { id: 1.into(), epoch: Epoch::ZERO }, Arc::new(Request::RaiseFloor(1)));
    let submission = Submission { session, number: 0, request, inline_at: None, in_doubt: false };
    let batch = SubmissionBatch::pack(&[ForwardedSubmission { submission, records: Bytes::new() }]);
    commits.chain(checkpoints).chain([seed(INBOX_OBJECT, 0, batch.encode_to_vec())]).collect()
}

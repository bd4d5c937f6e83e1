//! Membership. Every writer and reader greets every other once a second, and keeps the chain's list of writers true.
//! A compactor alone greets them too, to learn which of them have its store. It has no port, so nobody greets it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use siltlog_metadata::{NodeInfo, Request, State};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::contacts::BucketTest;
use super::message::{Card, Mark, Speech, StoreMatch};
use super::{CALL_TIMEOUT, PeerError, Peers, not_understood, other_store, probes};
use crate::sequencer::Pending;
use crate::sequencer::head::Head;
use crate::sequencer::route::Route;

const ROUND_SPACING: Duration = Duration::from_secs(1);

/// `settled` hears when the others know of this node, and it of them.
pub async fn run(head: Arc<Head>, peers: Arc<Peers>, settled: oneshot::Sender<()>) {
    let is_listed = |state: &State| !peers.me.is_writer || state.lists(peers.me.id);
    let (mut states, mut settled) = (head.state.subscribe(), Some(settled));
    let mut change = None::<Pending>;
    loop {
        let (began_at, was_listed) = (Instant::now(), is_listed(&head.snapshot()));
        greet_all(&head, &peers).await;
        probes::expire(&head, &peers);
        let is_known = was_listed && !peers.contacts.lock().has_newcomer();
        // The others hold their Metadata answers until they hear this, so it does not wait for the next round.
        let has_joined = is_known && peers.is_joining.swap(false, SeqCst) && peers.me.is_writer;
        peers.is_joining.fetch_or(!was_listed, SeqCst);
        if is_known && let Some(settled) = settled.take() {
            let _ = settled.send(());
        }
        if change.as_mut().is_none_or(|pending| pending.now_or_never().is_some()) {
            change = correction(&head, &peers, settled.is_some()).map(|request| head.submit(request));
        }
        loop {
            let has_news = {
                let state = states.borrow_and_update().clone();
                let mut contacts = peers.contacts.lock();
                contacts.review(&state);
                has_joined || contacts.has_newcomer() || (is_listed(&state) && !was_listed)
            };
            tokio::select! {
                biased;
                () = std::future::ready(()), if has_news => break,
                () = tokio::time::sleep_until(began_at + ROUND_SPACING) => break,
                () = peers.introduced.notified() => {}
                _ = states.changed() => {}
            }
        }
    }
}

/// What this node should have changed in the list of writers.
fn correction(head: &Head, peers: &Peers, is_new: bool) -> Option<Request> {
    let state = head.snapshot();
    let route = head.route(&state);
    let contacts = peers.contacts.lock();
    if route == Route::Sequence {
        return contacts
            .dead_writers()
            .find(|id| state.lists(*id))
            .map(|writer| Request::Leave { writer, successor: None });
    }
    let is_missing = peers.me.is_writer && !peers.is_leaving() && !state.lists(peers.me.id);
    // One that the sequencer cannot hear would only be found dead again, and an idle cluster would write for ever.
    let is_heard = state.sequencer().is_some_and(|sequencer| contacts.answers(sequencer.id));
    let joins = is_missing && (is_new || is_heard) && !matches!(route, Route::Claim { .. });
    joins.then(|| Request::Join(NodeInfo::clone(&peers.me)))
}

async fn greet_all(head: &Head, peers: &Peers) {
    let members = {
        let mut contacts = peers.contacts.lock();
        contacts.review(&head.snapshot());
        contacts.begin_round()
    };
    join_all(members.iter().map(|member| greet(head, peers, member))).await;
}

async fn greet(head: &Head, peers: &Peers, member: &NodeInfo) {
    let greeting = async {
        if peers.contacts.lock().store_match(member.id) == StoreMatch::Different {
            return Err(other_store());
        }
        let asked_at = Instant::now();
        let Some(probe) = exchange(head, peers, member, None).await?.probe else { return Ok(()) };
        let verdict = probes::look_for(head, &probe, asked_at).await;
        if verdict != StoreMatch::Untested {
            peers.contacts.lock().tested(member.id, verdict);
            exchange(head, peers, member, Some(probe)).await?;
        }
        Ok(())
    };
    match greeting.await {
        Ok(()) => {
            peers.contacts.lock().answered(member.id);
            head.stir();
        }
        Err(error) => {
            peers.missed(head, member, &error);
            test_through_bucket(head, peers, member).await;
        }
    }
}

/// Sends our card, and notes and returns the peer's.
async fn exchange(head: &Head, peers: &Peers, member: &NodeInfo, probe: Option<String>) -> Result<Card, PeerError> {
    let answer = peers.call(member, Speech::Card(card(head, peers, member, probe)), CALL_TIMEOUT).await?;
    let Speech::Card(card) = answer else { return Err(not_understood()) };
    meet(head, peers, &card).await.map(|_| card)
}

/// Fails if the card's sender has another store.
async fn meet(head: &Head, peers: &Peers, card: &Card) -> Result<StoreMatch, PeerError> {
    peers.vet(head, card.mark).await?;
    let store_match = peers.contacts.lock().met(card, &head.snapshot());
    if store_match == StoreMatch::Different { Err(other_store()) } else { Ok(store_match) }
}

async fn test_through_bucket(head: &Head, peers: &Peers, member: &NodeInfo) {
    let due = peers.contacts.lock().due_bucket_test(member.id, &head.snapshot());
    match due {
        Some(BucketTest::LeaveProbe) => probes::leave_for(head, peers, member.id),
        Some(BucketTest::LookForProbe) => {
            if let Some(is_found) = probes::was_left_by(head, peers, member.id).await {
                peers.contacts.lock().looked_for_probe(member.id, is_found);
            }
        }
        None => {}
    }
}

pub(super) async fn receive(head: &Head, peers: &Peers, theirs: Card) -> Result<Card, PeerError> {
    if let Some(probe) = &theirs.probe {
        probes::withdraw(head, peers, probe);
        if theirs.verdict() == StoreMatch::Different {
            tracing::warn!("cannot work with the node at {}: {}", theirs.member.kafka_address(), other_store());
        }
    }
    let store_match = meet(head, peers, &theirs).await?;
    peers.contacts.lock().heard(theirs.member.id);
    peers.introduced.notify_one();
    if theirs.is_leaving {
        head.rhythm.lock().hurry();
    }
    if theirs.is_leaving || theirs.probe.is_some() {
        head.stir();
    }
    let needs_probe = store_match == StoreMatch::Untested && peers.me.is_writer;
    let probe = if needs_probe { probes::offer(head, peers, theirs.member.id).await } else { None };
    Ok(card(head, peers, &theirs.member, probe))
}

fn card(head: &Head, peers: &Peers, to: &NodeInfo, probe: Option<String>) -> Card {
    let (state, contacts) = (head.snapshot(), peers.contacts.lock());
    Card {
        member: NodeInfo::clone(&peers.me),
        mark: Mark::of(&state),
        is_closed: peers.is_closed(),
        is_leaving: peers.is_leaving(),
        is_joining: peers.is_joining.load(SeqCst),
        lists_you: state.lists(to.id),
        store_match: Some(contacts.store_match(to.id).into()),
        probe,
        readers: contacts
            .reachable()
            .filter(|member| !member.is_writer)
            .map(|member| NodeInfo::clone(member))
            .collect(),
    }
}

pub async fn announce_closed(head: &Head, peers: &Peers) {
    peers.is_closed.store(true, SeqCst);
    announce_leaving(head, peers).await;
}

pub async fn announce_leaving(head: &Head, peers: &Peers) {
    peers.is_leaving.store(true, SeqCst);
    head.rhythm.lock().hurry();
    head.stir();
    greet_all(head, peers).await;
}

/// The request that takes this node off the list, and passes the role on if it has it.
pub fn departure(head: &Head, peers: &Peers) -> Option<Request> {
    let state = head.snapshot();
    let contacts = peers.contacts.lock();
    let successor = contacts.reachable().map(|member| member.id).find(|id| state.lists(*id));
    state.lists(peers.me.id).then_some(Request::Leave { writer: peers.me.id, successor })
}

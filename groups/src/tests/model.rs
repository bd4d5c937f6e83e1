//! Members of both protocols join, leave, die and miss responses, while coordinators change.

use std::collections::BTreeSet;

use rand::prelude::*;
use siltlog_store::faulty::seeds;

use super::*;

/// A consumer that follows its protocol. A classic one is cooperative, or else gives up all that it has before it
/// joins.
#[derive(Default)]
struct Client {
    is_classic: bool,
    is_cooperative: bool,
    by: MemberIdentity,
    owned: Vec<TopicIdPartition>,
    must_join: bool,
    waits_for: Option<RequestId>,
}

impl Client {
    /// Sends the client's next request, or checks on the one that is waiting.
    fn act(&mut self, harness: &mut Harness, loses_response: bool) {
        let call = match self.waits_for {
            Some(_) => None,
            None if !self.is_classic => Some(MembershipRequest::ConsumerHeartbeat(full_heartbeat(
                &self.by.member_id,
                self.by.generation_or_member_epoch,
                &self.owned,
            ))),
            None if self.must_join => {
                self.owned.retain(|_| self.is_cooperative);
                let protocols = vec![Protocol { name: "range".into(), metadata: subscription(&self.owned) }];
                Some(MembershipRequest::Join(JoinGroup {
                    protocols,
                    requires_known_member_id: true,
                    ..join(&self.by.member_id)
                }))
            }
            None => Some(MembershipRequest::Heartbeat(self.by.clone())),
        };
        let request_id = self.waits_for.take().or(call.map(|call| harness.send(call))).unwrap();
        match harness.responses.remove(&request_id) {
            None => self.waits_for = Some(request_id),
            Some(_) if loses_response => {}
            Some(Ok(MembershipResponse::ConsumerHeartbeat(result))) => {
                (self.by.generation_or_member_epoch, self.owned) = (result.epoch, result.assignment.unwrap())
            }
            Some(Ok(MembershipResponse::Joined(joined))) => {
                self.by.generation_or_member_epoch = joined.generation;
                let sync = SyncGroup {
                    identity: self.by.clone(),
                    assignments: leader_assignment(&joined, &harness.state),
                    ..SyncGroup::default()
                };
                self.waits_for = Some(harness.send(MembershipRequest::Sync(sync)));
            }
            Some(Ok(MembershipResponse::Synced(synced))) => {
                let partitions = Assignment::decode(&synced.assignment, &harness.state).unwrap().partitions;
                self.must_join = self.owned.iter().any(|partition| !partitions.contains(partition));
                self.owned = partitions;
            }
            Some(Ok(_)) => {}
            Some(Err(GroupError::Rebalancing)) => self.must_join = true,
            Some(Err(GroupError::MemberIdRequired(id))) => self.by.member_id = id,
            Some(Err(error)) => {
                assert!(error.depends_on_membership(), "{error}");
                if self.is_classic && error == GroupError::UnknownMember {
                    self.by.member_id.clear();
                }
                (self.owned, self.by.generation_or_member_epoch, self.must_join) = (Vec::new(), 0, true);
            }
        }
    }
}

/// The leader's assignment: round robin, without the partitions that another member still reports as its own.
fn leader_assignment(joined: &JoinGroupResult, state: &State) -> Vec<(String, Vec<u8>)> {
    let owned = |member: &Arc<siltlog_metadata::groups::GroupMember>| {
        crate::embedded::Subscription::decode(&member.protocols[0].metadata, state).unwrap().owned
    };
    let share = |(index, member): (usize, &Arc<siltlog_metadata::groups::GroupMember>)| {
        let taken = BTreeSet::from_iter(joined.members.iter().filter(|other| other.id != member.id).flat_map(owned));
        let all = (0..state.topic_named("t").unwrap().partition_count()).map(topic_partition);
        let partitions = Vec::from_iter(
            all.skip(index).step_by(joined.members.len()).filter(|partition| !taken.contains(partition)),
        );
        (member.id.clone(), encode_assignment(0, &partitions, state))
    };
    joined.members.iter().enumerate().map(share).collect()
}

/// Of the clients that believe that they have a partition, at most one can commit for it.
fn assert_exclusive(harness: &mut Harness, clients: &[Client], seed: u64) {
    let mut committers = BTreeSet::new();
    for client in clients {
        for partition in &client.owned {
            let is_accepted = harness.commit(&client.by, partition.partition).is_ok();
            assert!(
                !is_accepted || committers.insert(*partition),
                "seed {seed}: two members can commit for {partition:?}"
            );
        }
    }
}

#[test]
fn no_two_members_can_commit_for_one_partition_and_the_group_settles_when_left_alone() {
    for seed in seeds(0..60) {
        let (mut rng, mut harness, mut clients) = (StdRng::seed_from_u64(seed), Harness::new(6), Vec::<Client>::new());
        let classic_share = *[0.0, 0.5, 0.8, 1.0].choose(&mut rng).unwrap();
        for number in 0..400 {
            let chosen = rng.random_range(0..clients.len().max(1));
            match rng.random_range(0..40) {
                choice if clients.is_empty() || (choice < 2 && clients.len() < 5) => {
                    let (is_classic, is_cooperative) = (rng.random_bool(classic_share), rng.random());
                    let by = identity(&if is_classic { String::new() } else { format!("m{number}") }, 0);
                    clients.push(Client { is_classic, is_cooperative, by, must_join: true, ..Client::default() });
                }
                2 => drop(clients.remove(chosen)),
                3 => drop(harness.send(MembershipRequest::Leave(vec![clients.remove(chosen).by]))),
                4 => {
                    harness.fail_over();
                    clients.iter_mut().for_each(|client| client.waits_for = None);
                }
                5 => harness.wait(seconds(rng.random_range(0..20))),
                6..12 => harness.wait(seconds(1)),
                _ => clients[chosen].act(&mut harness, rng.random_bool(0.05)),
            }
            assert_exclusive(&mut harness, &clients, seed);
        }
        for _ in 0..150 {
            clients.iter_mut().for_each(|client| client.act(&mut harness, false));
            harness.wait(seconds(1));
        }
        let owned = Vec::from_iter(clients.iter().flat_map(|client| &client.owned));
        assert!(clients.is_empty() || (owned.len(), BTreeSet::from_iter(owned).len()) == (6, 6), "seed {seed}");
        assert_eq!(harness.membership().len(), clients.len(), "seed {seed}");
        assert!([GroupState::Stable, GroupState::Empty].contains(&harness.membership().state()), "seed {seed}");
    }
}

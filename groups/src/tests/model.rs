//! Members of both protocols come, go, die and miss answers, while coordinators change.

use std::collections::BTreeSet;

use rand::prelude::*;
use siltlog_store::faulty::seeds;

use super::*;

/// A consumer that follows its protocol. A classic one is cooperative, or else gives up all that it has before it joins.
#[derive(Default)]
struct Client {
    is_classic: bool,
    is_cooperative: bool,
    by: MemberIdentity,
    owned: Vec<TopicIdPartition>,
    must_join: bool,
    waits_for: Option<Ticket>,
}

impl Client {
    fn act(&mut self, scene: &mut Scene, is_deaf: bool) {
        let call = match self.waits_for {
            Some(_) => None,
            None if !self.is_classic => Some(Call::Beat(beat(&self.by.member_id, self.by.generation, &self.owned))),
            None if self.must_join => {
                self.owned.retain(|_| self.is_cooperative);
                let protocols = vec![Protocol { name: "range".into(), metadata: subscription(&self.owned) }];
                Some(Call::Join(Join { protocols, takes_id_first: true, ..join(&self.by.member_id) }))
            }
            None => Some(Call::Heartbeat(self.by.clone())),
        };
        let ticket = self.waits_for.take().or(call.map(|call| scene.send(call))).unwrap();
        match scene.answers.remove(&ticket) {
            None => self.waits_for = Some(ticket),
            Some(_) if is_deaf => {}
            Some(Ok(Answer::Beaten(beaten))) => {
                (self.by.generation, self.owned) = (beaten.epoch, beaten.assignment.unwrap())
            }
            Some(Ok(Answer::Joined(joined))) => {
                self.by.generation = joined.generation;
                let sync = Sync { by: self.by.clone(), assignments: lead(&joined, &scene.state), ..Sync::default() };
                self.waits_for = Some(scene.send(Call::Sync(sync)));
            }
            Some(Ok(Answer::Synced(synced))) => {
                let parts = Assignment::decode(&synced.assignment, &scene.state).unwrap().parts;
                self.must_join = self.owned.iter().any(|part| !parts.contains(part));
                self.owned = parts;
            }
            Some(Ok(_)) => {}
            Some(Err(GroupError::Rebalancing)) => self.must_join = true,
            Some(Err(GroupError::MemberIdRequired(id))) => self.by.member_id = id,
            Some(Err(error)) => {
                assert!(error.is_verdict(), "{error}");
                if self.is_classic && error == GroupError::UnknownMember {
                    self.by.member_id.clear();
                }
                (self.owned, self.by.generation, self.must_join) = (Vec::new(), 0, true);
            }
        }
    }
}

/// Round robin, less what another member still says that it has.
fn lead(joined: &Joined, state: &State) -> Vec<(String, Vec<u8>)> {
    let owned = |member: &Arc<siltlog_metadata::groups::GroupMember>| {
        crate::embedded::Subscription::decode(&member.protocols[0].metadata, state).unwrap().owned
    };
    let share = |(place, member): (usize, &Arc<siltlog_metadata::groups::GroupMember>)| {
        let taken = BTreeSet::from_iter(joined.members.iter().filter(|other| other.id != member.id).flat_map(owned));
        let all = (0..state.topic_named("t").unwrap().partition_count()).map(part);
        let parts = Vec::from_iter(all.skip(place).step_by(joined.members.len()).filter(|part| !taken.contains(part)));
        (member.id.clone(), encode_assignment(0, &parts, state))
    };
    joined.members.iter().enumerate().map(share).collect()
}

/// Of the clients that believe that they have a partition, at most one can commit for it.
fn assert_exclusive(scene: &mut Scene, clients: &[Client], seed: u64) {
    let mut committers = BTreeSet::new();
    for client in clients {
        for part in &client.owned {
            let is_accepted = scene.commit(&client.by, part.partition).is_ok();
            assert!(!is_accepted || committers.insert(*part), "seed {seed}: two members can commit for {part:?}");
        }
    }
}

#[test]
fn no_two_members_can_commit_for_one_partition_and_the_group_settles_when_left_alone() {
    for seed in seeds(0..60) {
        let (mut rng, mut scene, mut clients) = (StdRng::seed_from_u64(seed), Scene::new(6), Vec::<Client>::new());
        let classic_share = *[0.0, 0.5, 0.8, 1.0].choose(&mut rng).unwrap();
        for number in 0..400 {
            let chosen = rng.random_range(0..clients.len().max(1));
            match rng.random_range(0..40) {
                fate if clients.is_empty() || (fate < 2 && clients.len() < 5) => {
                    let (is_classic, is_cooperative) = (rng.random_bool(classic_share), rng.random());
                    let by = by(&if is_classic { String::new() } else { format!("m{number}") }, 0);
                    clients.push(Client { is_classic, is_cooperative, by, must_join: true, ..Client::default() });
                }
                2 => drop(clients.remove(chosen)),
                3 => drop(scene.send(Call::Leave(vec![clients.remove(chosen).by]))),
                4 => {
                    scene.fail_over();
                    clients.iter_mut().for_each(|client| client.waits_for = None);
                }
                5 => scene.wait(seconds(rng.random_range(0..20))),
                6..12 => scene.wait(seconds(1)),
                _ => clients[chosen].act(&mut scene, rng.random_bool(0.05)),
            }
            assert_exclusive(&mut scene, &clients, seed);
        }
        for _ in 0..150 {
            clients.iter_mut().for_each(|client| client.act(&mut scene, false));
            scene.wait(seconds(1));
        }
        let owned = Vec::from_iter(clients.iter().flat_map(|client| &client.owned));
        assert!(clients.is_empty() || (owned.len(), BTreeSet::from_iter(owned).len()) == (6, 6), "seed {seed}");
        assert_eq!(scene.roster().len(), clients.len(), "seed {seed}");
        assert!([GroupState::Stable, GroupState::Empty].contains(&scene.roster().phase()), "seed {seed}");
    }
}

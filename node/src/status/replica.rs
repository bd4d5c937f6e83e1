//! Works out what two nodes must send each other so that their tables of statuses agree. Nothing here does I/O.

use siltlog_cluster::protocol::status::StatusExchange;
use siltlog_metadata::NodeId;

use super::table::StatusTable;

/// A node's table, and how far its last exchange got.
#[derive(Default)]
pub(super) struct Replica {
    pub table: StatusTable,
    /// The last node with which an exchange succeeded.
    partner: Option<Partner>,
}

/// The versions of the two tables at their last exchange. The next one carries only what has changed since.
#[derive(Clone, Copy)]
pub(super) struct Partner {
    id: NodeId,
    our_version: u64,
    their_version: u64,
}

impl Replica {
    /// Returns the call to the node `id`, and what [`Self::finish`] needs to know of it.
    pub fn call(&self, id: NodeId) -> (StatusExchange, Partner) {
        let last =
            self.partner.filter(|partner| partner.id == id).unwrap_or(Partner { id, our_version: 0, their_version: 0 });
        let call = StatusExchange { version: last.their_version, statuses: self.table.changed_since(last.our_version) };
        (call, Partner { our_version: self.table.version(), ..last })
    }

    /// Merges the statuses in another node's call, and returns those that it has not been sent yet.
    pub fn answer(&mut self, call: StatusExchange) -> StatusExchange {
        let statuses = self.table.changed_since(call.version);
        call.statuses.into_iter().for_each(|status| self.table.merge(status));
        StatusExchange { version: self.table.version(), statuses }
    }

    /// Merges the answer to a call, and remembers how far the exchange got.
    pub fn finish(&mut self, called: Partner, answer: StatusExchange) {
        let is_unchanged = self.table.version() == called.our_version;
        answer.statuses.into_iter().for_each(|status| self.table.merge(status));
        // What the partner has just sent need not go back to it, unless that would also skip news that came meanwhile.
        let our_version = if is_unchanged { self.table.version() } else { called.our_version };
        self.partner = Some(Partner { id: called.id, our_version, their_version: answer.version });
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use siltlog_cluster::protocol::status::NodeStatus;
    use siltlog_metadata::NodeInfo;

    use super::*;

    const NODES: usize = 5;

    fn id(node: usize) -> NodeId {
        (node as u128).into()
    }

    #[tokio::test(start_paused = true)]
    async fn every_table_ends_with_every_nodes_last_status_whatever_is_lost_or_delayed() {
        for seed in 0..300 {
            let (mut rng, mut sequences) = (StdRng::seed_from_u64(seed), [0; NODES]);
            let mut replicas: [Replica; NODES] = Default::default();
            let mut answers: [Option<(Partner, StatusExchange)>; NODES] = Default::default();
            for _ in 0..100 {
                let (node, callee) = (rng.random_range(0..NODES), rng.random_range(0..2));
                if rng.random_bool(0.3) {
                    sequences[node] += 1;
                    let info = NodeInfo { id: id(node), ..NodeInfo::default() };
                    replicas[node].table.merge(NodeStatus {
                        node: info,
                        sequence: sequences[node],
                        ..Default::default()
                    });
                } else if let Some((called, answer)) = answers[node].take() {
                    replicas[node].finish(called, answer);
                } else if callee != node {
                    let (call, called) = replicas[node].call(id(callee));
                    answers[node] = Some((called, replicas[callee].answer(call))).filter(|_| rng.random_bool(0.8));
                }
            }
            for node in (1..NODES).chain(1..NODES) {
                let (call, called) = replicas[node].call(id(0));
                let answer = replicas[0].answer(call);
                replicas[node].finish(called, answer);
            }
            for Replica { table, .. } in &replicas {
                let known = std::array::from_fn(|node| table.get(id(node)).map_or(0, |status| status.sequence));
                assert_eq!(known, sequences, "seed {seed}");
            }
        }
    }
}

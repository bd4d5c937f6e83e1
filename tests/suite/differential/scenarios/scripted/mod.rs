//! Scripted scenarios. Each causes a difference that a seeded scenario would seldom meet, or could not continue after.
//! They run only with the first seed.

mod cluster;
mod groups;
mod records;
mod transactions;

use crate::differential::harness::Scenario;

pub const SCRIPTED: &[(&str, Scenario)] = &[
    ("rehearsals", records::requests_that_change_nothing),
    ("producers", records::producers),
    ("reassignments", cluster::reassignments),
    ("acls", cluster::acls_without_an_authorizer),
    ("unborn", groups::a_group_has_only_a_pending_member),
    ("invited", groups::a_pending_member_leaves),
    ("successor", groups::a_static_member_rejoins_with_another_topic),
    ("assigned", groups::a_member_is_assigned_what_it_does_not_subscribe_to),
    ("protocols", groups::an_empty_group_changes_protocol),
    ("again", groups::a_static_member_joins_again),
    ("fenced", groups::a_member_commits_from_before_it_joined_again),
    ("instance", groups::a_member_commits_as_another_instance),
    ("missed", groups::a_member_misses_its_epoch_twice),
    ("pattern", groups::a_member_subscribes_to_a_pattern),
    ("refused", transactions::a_first_write_is_refused),
    ("repeated", transactions::a_batch_of_the_last_transaction_is_repeated),
    ("empty", transactions::an_empty_transaction_is_aborted),
    ("overtaken", transactions::a_plain_commit_overtakes_a_transaction),
    ("impostor", transactions::a_write_names_another_transactional_id),
    ("zombie", transactions::a_zombie_asks_for_a_new_epoch),
    ("trimmed", transactions::an_open_transaction_is_trimmed),
    ("operator", transactions::an_operator_aborts),
];

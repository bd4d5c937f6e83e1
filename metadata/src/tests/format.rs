//! The parts of the stored format that build.rs adds to plain proto3, and what happens to unknown kinds.

use super::*;
use crate::access::{Acl, AclOperation, ResourceType};

#[test]
fn a_required_message_is_written_even_when_empty_and_a_zero_is_not() {
    assert_eq!(TopicIdPartition::default().encode_to_vec(), [0x0a, 0]);
}

#[test]
fn an_enum_without_a_zero_leaves_out_its_first_value() {
    let acl = Acl { kind: ResourceType::Topic.into(), operation: AclOperation::All.into(), ..Acl::default() };
    assert_eq!(acl.encoded_len(), 0);
    assert_eq!(Acl::decode(&[][..]), Ok(acl));
}

#[test]
fn an_unknown_kind_of_fact_or_request_asks_for_an_upgrade() {
    // This is an empty message in field 2000.
    let unknown = [0x82, 0x7d, 0];
    let mut log = Log::with_topic();
    let commit = Commit { facts: vec![StoredFact::decode(&unknown[..]).unwrap()], ..log.draft(&[]) };
    assert_eq!(log.state.apply(&commit, 0), Err(Contradiction::UNKNOWN_KIND));

    // The field lies in the submission itself, and then in a request about a group, a transaction, access and schemas.
    for request_header in [&[][..], &[0x8a, 1, 3], &[0x92, 1, 3], &[0xa2, 1, 3], &[0xba, 1, 3]] {
        let submission = [request_header, &unknown].concat();
        let batch = [&[0x22, submission.len() as u8][..], &submission].concat();
        assert_eq!(SubmissionBatch::decode(&batch[..]).unwrap().unpack(), Err(Contradiction::UNKNOWN_KIND));
    }
}

//! When a topic stops, what it says, and how it goes on.

use siltlog_metadata::{CreateTopic, DeleteTopic};
use siltlog_store::RequestKind;
use siltlog_store::faulty::Fault;

use super::*;
use Producer::{Plain, Transactional};

#[tokio::test(start_paused = true)]
async fn a_truncation_shows_even_after_the_source_has_grown_again_and_stops_only_its_topic() {
    let world = World::with_topic(&[]).await;
    world.source.lock().create("other", 1, &[]);
    world.write(Plain, "a=0");
    world.write(Plain, "b=old");
    world.copy().await;
    world.source.log("t", 0).truncate(1);
    world.write(Plain, "b=new c=new");
    world.source.log("other", 0).append(Plain, vec![record("x=0")]);
    let reason = world.stop_reason().await;
    assert!(
        reason.contains("truncated partition 0 to offset 1") && reason.contains("topic promote --force"),
        "{reason}"
    );
    assert_eq!([world.stored_problem().await.unwrap(), world.stop_reason().await], [reason.clone(), reason]);
    assert_eq!(world.read().await, "0:a=0 1:b=old");
    world.assert_copied().await;
    assert_eq!(world.submit(Request::DeleteTopic(DeleteTopic { topic: world.id().await, purge: false })).await, None);
    world.copy().await;
    assert_eq!(world.read().await, "0:a=0 1:b=new 2:c=new");
}

#[tokio::test(start_paused = true)]
async fn a_change_of_leader_or_a_truncation_past_the_copy_stops_nothing() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    world.copy().await;
    world.source.log("t", 0).change_leader();
    world.write(Plain, "b=never");
    world.source.log("t", 0).truncate(1);
    world.write(Plain, "b=1");
    world.copy().await;
    assert_eq!(world.read().await, "0:a=0 1:b=1");
}

#[tokio::test(start_paused = true)]
async fn a_slow_mirror_with_truncated_records_neither_appends_them_nor_stops_a_sound_copy() {
    let world = World::with_topic(&[]).await;
    world.copy().await;
    ["a=old", "b=old"].into_iter().for_each(|text| _ = world.write(Plain, text));
    // With so little memory, the mirror fetches the second batch while it is writing the first.
    let (client, options) = (world.client(), MirrorOptions { memory_bytes: 8, ..MirrorOptions::default() });
    let slow = Mirror::new(open(&client).await, world.source.clone(), options).unwrap();
    client.inject_once(RequestKind::Put, "segments", Fault::Delay(Duration::from_secs(8)));
    let (report, _) = tokio::join!(slow.run(), async {
        sleep(Duration::from_secs(1)).await;
        world.source.log("t", 0).truncate(2);
        world.write(Plain, "a=new");
        world.copy().await
    });
    assert!(!report.unwrap().has_problem());
    assert_eq!(world.read().await, "0:a=new");
}

#[tokio::test(start_paused = true)]
async fn lost_records_stop_a_topic_until_the_loss_is_accepted() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    world.write(Transactional(1), "b=aborted");
    world.write(Transactional(2), "c=lost");
    world.end(1, false);
    world.run(with_config("retention.ms", "-1")).await;
    world.end(2, true);
    world.write(Plain, "d=lost e=6");
    world.source.log("t", 0).trim(Offset(6));
    let reason = world.stop_reason().await;
    assert!(reason.contains("offsets 2 to 5 of partition 0") && reason.contains("--accept-loss"), "{reason}");
    assert_eq!((world.stored_problem().await, world.read().await.as_str()), (Some(reason), "0:a=0"));
    let report = world.run(MirrorOptions { accepts_loss: true, ..MirrorOptions::default() }).await;
    assert!(!report.has_problem() && report.topics["t"].warnings[0].contains("removed 4 offsets"), "{report:?}");
    assert_eq!((world.stored_problem().await, world.read().await.as_str()), (None, "0:a=0 6:e=6"));
    world.assert_copied().await;
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_gone_recreated_or_of_another_cluster_is_left_as_it_is() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    world.copy().await;
    world.source.lock().id = "another".into();
    assert!(world.stop_reason().await.contains("this source is cluster another"));
    assert_eq!(world.stored_problem().await, None);
    world.source.lock().id = "model".into();
    world.source.lock().topics.clear();
    assert!(world.stop_reason().await.contains("no longer has the topic"));
    world.source.lock().create("t", 1, &[]);
    world.write(Plain, "x=0 y=1");
    assert!(world.stop_reason().await.contains("created it again"));
    assert_eq!(world.read().await, "0:a=0");
}

#[tokio::test(start_paused = true)]
async fn an_ordinary_topic_is_never_mirrored_into() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    let config = BTreeMap::from([("retention.ms".into(), "5".into())]);
    let create = CreateTopic { topic: 1.into(), name: "t".into(), partitions: 1, config };
    assert_eq!(world.submit(Request::CreateTopic(create)).await, None);
    assert!(world.stop_reason().await.contains("is not a mirror"));
    assert_eq!(world.partition().await.end_offset(), Offset::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_a_client_has_created_just_by_asking_for_it_becomes_the_copy() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    let create = CreateTopic { topic: 1.into(), name: "t".into(), partitions: 1, config: BTreeMap::new() };
    assert_eq!(world.submit(Request::CreateTopic(create)).await, None);
    world.copy().await;
    assert_eq!(world.read().await, "0:a=0");
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_fails_its_crc_is_not_stored_and_a_follower_goes_on_once_it_is_mended() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    world.write(Plain, "b=1");
    let flip = || world.source.log("t", 0).edit_last_batch(|bytes| bytes[bytes.len() - 2] ^= 1);
    flip();
    beside(&world.mirror(following()).await, async {
        settle().await;
        assert!(world.stored_problem().await.unwrap().contains("at offset 1: the record batch fails its CRC"));
        assert_eq!(world.read().await, "0:a=0");
        flip();
        settle().await;
    })
    .await;
    assert_eq!((world.stored_problem().await, world.read().await.as_str()), (None, "0:a=0 1:b=1"));
}

#[tokio::test(start_paused = true)]
async fn an_old_message_format_is_named() {
    let world = World::with_topic(&[]).await;
    world.copy().await;
    let id = siltlog_metadata::TopicIdPartition { topic: world.id().await, partition: 0 };
    let partition = source::SourcePartition { topic: "t".into(), topic_id: None, index: 0 };
    let mut cursor = cursor::Cursor::new(&*world.state().await, id, partition);
    // A message set of format 1 has an offset, a size, a CRC, the magic, attributes, a time, a key and a value.
    let message = [&[0; 8][..], &22i32.to_be_bytes(), &[0; 4], &[1, 0], &[0; 8], &[0xff; 8]].concat();
    let offsets = source::SourceOffsets { start_offset: Offset(0), stable_offset: Offset(1), end_offset: Offset(1) };
    cursor.absorb(source::SourceRecords { batches: message.into(), aborted: Vec::new(), offsets }, 0, &following());
    assert!(cursor.problem.unwrap().to_string().contains("message format 1 at offset 0"));
}

#[tokio::test(start_paused = true)]
async fn a_retention_setting_that_has_no_meaning_here_must_be_given() {
    let world = World::with_topic(&[("cleanup.policy", "tiered")]).await;
    assert!(world.stop_reason().await.contains("cleanup.policy=tiered"));
    assert!(!world.run(with_config("cleanup.policy", "compact")).await.has_problem());
}

#[tokio::test(start_paused = true)]
async fn a_run_gives_up_on_a_source_or_a_store_that_stays_down_and_a_follower_does_not() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    world.source.lock().fault_rate = 1.0;
    assert!(matches!(world.mirror(MirrorOptions::default()).await.run().await, Err(MirrorError::Source(_))));
    let client = world.client();
    let mirror = Mirror::new(open(&client).await, world.source.clone(), following()).unwrap();
    client.inject(|kind, key| (kind == RequestKind::Put && key.starts_with("segments")).then_some(Fault::Refuse));
    beside(&mirror, async {
        sleep(Duration::from_secs(100)).await;
        assert!(mirror.report().retrying.unwrap().contains("the model's broker is down"));
        world.source.lock().fault_rate = 0.0;
        let once = Mirror::new(open(&client).await, world.source.clone(), MirrorOptions::default()).unwrap();
        assert!(matches!(once.run().await, Err(MirrorError::Store(_))));
        client.heal();
        settle().await;
    })
    .await;
    assert_eq!((mirror.report().retrying, world.read().await.as_str()), (None, "0:a=0"));
}

#[tokio::test(start_paused = true)]
async fn records_are_copied_though_the_groups_are_refused_and_a_typing_error_copies_nothing() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    world.source.lock().groups_error = Some(SourceError::Refused("no ACL".into()));
    let topics = TopicPatterns::new(&["t".into(), "tt".into()], &[]).unwrap();
    let mistyped = world.mirror(MirrorOptions { topics, ..MirrorOptions::default() }).await.run().await;
    assert!(matches!(mistyped, Err(MirrorError::NoMatch(pattern)) if pattern == "tt"));
    assert_eq!(world.state().await.topics().count(), 0);
    assert!(world.run(MirrorOptions::default()).await.groups_problem.unwrap().contains("--no-groups"));
    assert_eq!(world.read().await, "0:a=0");
}

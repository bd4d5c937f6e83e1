//! Tables: their names and locations, their progress, and what becomes of them in a salvage.

use super::*;
use crate::tables::*;

fn log() -> Log {
    let mut log = Log::with_topic();
    log.run(Request::RaiseFormatLevel(FormatLevel::SECOND.0));
    log
}

fn definition(id: u128, name: &str) -> TableDefinition {
    TableDefinition {
        id: id.into(),
        name: name.into(),
        topic: topic(1),
        store_url: "s3://bucket/log".into(),
        settings: TableSettings { every_ms: MIN_EVERY_MS, ..TableSettings::default() },
        ..TableDefinition::default()
    }
}

fn create_table(definition: TableDefinition) -> Request {
    Request::CreateTable(CreateTable { definition })
}

fn delete_table(id: u128, keep_files: bool) -> Request {
    Request::DeleteTable(DeleteTable { table: id.into(), keep_files })
}

fn rebuild() -> Request {
    Request::RebuildTable(RebuildTable { table: 1.into() })
}

/// A report on table 1, which has read ten offsets for each of its versions.
fn report(generation: u64, based_on: u64, version: u64) -> Request {
    let progress = Some(TableProgress { version, offsets: vec![10 * version as i64], ..TableProgress::default() });
    Request::ReportTable(ReportTable { table: 1.into(), generation, based_on, progress, problem: None })
}

impl Log {
    /// Runs a request, and checks that a checkpoint would keep the state that it leaves.
    fn refusal_of(&mut self, request: Request) -> Option<Refusal> {
        let refusal = self.run(request).refusal();
        let stored = Checkpoint::decode(&Checkpoint::from(&self.state).encode_to_vec()[..]).unwrap();
        assert_eq!(State::try_from(stored).unwrap(), self.state);
        refusal
    }

    fn first_table(&self) -> &Table {
        self.state.any_table(1.into()).unwrap()
    }
}

#[test]
fn a_table_needs_the_second_level_and_a_live_topic() {
    let request = create_table(definition(1, "a"));
    assert_eq!(Log::with_topic().refusal_of(request.clone()), Some(Refusal::NeedsUpgrade));
    let mut log = log();
    log.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false }));
    assert_eq!(log.refusal_of(request), Some(Refusal::NoSuchTopic));
}

#[test]
fn a_name_is_taken_in_any_case_until_the_files_of_its_table_are_gone() {
    let (mut log, purge) = (log(), Request::PurgeTable(PurgeTable { table: 1.into() }));
    assert_eq!(log.refusal_of(create_table(definition(1, "Orders"))), None);
    assert!(log.state.table("Orders").is_some() && log.state.table("orders").is_none());
    assert_eq!(log.refusal_of(purge.clone()), Some(Refusal::Changed));
    assert_eq!(log.refusal_of(delete_table(1, false)), None);
    assert_eq!((log.state.tables().count(), log.state.all_tables().count()), (0, 1));
    assert_eq!(log.refusal_of(rebuild()), Some(Refusal::NoSuchTable));
    assert_eq!(log.refusal_of(create_table(definition(2, "orders"))), Some(Refusal::TableExists));
    assert_eq!(log.refusal_of(purge), None);
    assert_eq!(log.refusal_of(create_table(definition(2, "orders"))), None);

    // Keeping the files is the way out of a deletion that cannot finish.
    assert_eq!([false, true].map(|keep_files| log.refusal_of(delete_table(2, keep_files))), [None; 2]);
    assert_eq!(log.state.tables, Tables::default());
}

#[test]
fn no_table_lies_at_in_or_around_another() {
    let mut log = log();
    let at = |id, location: &str| TableDefinition { location: Some(location.into()), ..definition(id, "t") };
    log.run(create_table(definition(1, "a")));
    log.run(create_table(TableDefinition { name: "b".into(), ..at(2, "file:///lake/b") }));
    for location in ["s3://bucket/log/tables/a/", "s3://bucket/log/tables/A/data", "s3://bucket", "/lake", "/lake/b"] {
        assert_eq!(log.refusal_of(create_table(at(3, location))), Some(Refusal::TableLocationTaken), "{location}");
    }
    let after_move = TableDefinition { store_url: "s3://moved".into(), ..at(3, "s3://moved/tables/a") };
    assert_eq!(log.refusal_of(create_table(after_move)), Some(Refusal::TableLocationTaken));
    assert_eq!(log.refusal_of(create_table(at(3, "s3://bucket/log/tables/ab"))), None);
    assert_eq!(log.refusal_of(create_table(definition(4, "ab"))), Some(Refusal::TableLocationTaken));
}

#[test]
fn a_definition_that_could_not_be_used_is_refused() {
    let faults: [fn(&mut TableDefinition); 9] = [
        |table| table.name = "../manifest".into(),
        |table| table.name = "..".into(),
        |table| table.location = Some(String::new()),
        |table| table.registry = Some("https://ann:secret@registry".into()),
        |table| table.is_ordered_by_time = true,
        |table| table.settings.every_ms = MIN_EVERY_MS - 1,
        |table| table.settings.retention_ms = Some(0),
        |table| table.settings.snapshot_retention_ms = i64::MAX,
        |table| table.settings.pins = " ".repeat(MAX_PINS_BYTES + 1),
    ];
    for fault in faults {
        let mut table = definition(1, "a");
        fault(&mut table);
        assert_eq!(log().refusal_of(create_table(table.clone())), Some(Refusal::Invalid), "{table:?}");
    }
    let unknown = submission(1, 0, 0, create_table(TableDefinition { partitioning: 99, ..definition(1, "a") }));
    let forwarded = SubmissionBatch::pack(&[ForwardedSubmission { submission: unknown, records: Default::default() }]);
    assert_eq!(forwarded.unpack(), Err(Contradiction::UNKNOWN_KIND));
}

#[test]
fn the_tables_are_limited_in_number_and_in_size() {
    for (pins_bytes, expected) in [(0, MAX_TABLES..MAX_TABLES + 1), (MAX_PINS_BYTES, 450..512)] {
        let mut log = log();
        let refusal = (0..).find_map(|number| {
            let mut table = definition(number, &number.to_string());
            table.settings.pins = " ".repeat(pins_bytes);
            log.run(create_table(table)).refusal()
        });
        assert_eq!(refusal, Some(Refusal::TablesFull));
        assert!(expected.contains(&log.state.tables().count()));
    }
}

#[test]
fn a_late_report_never_moves_a_table_back_or_past_a_rebuild() {
    let mut log = log();
    log.run(create_table(definition(1, "a")));
    let steps = [
        (report(0, 0, 5), 50),
        (report(0, 0, 4), 50),
        // This submitter knew of version 5 and found only version 3, as in a restored store.
        (report(0, 5, 3), 30),
        (rebuild(), 0),
        (report(0, 3, 4), 0),
        (report(1, 3, 5), 50),
    ];
    for (request, next_offset) in steps {
        assert_eq!(log.refusal_of(request), None);
        assert_eq!([0, 1].map(|index| log.first_table().next_offset(index).0), [next_offset, 0]);
    }
    assert_eq!(log.state.effects(&report(1, 5, 5)), Ok(Vec::new()));

    let problem = Some(format!("x{}", "é".repeat(MAX_PROBLEM_BYTES)));
    log.run(Request::ReportTable(ReportTable { table: 1.into(), generation: 1, problem, ..ReportTable::default() }));
    assert_eq!(log.first_table().problem.as_ref().map(String::len), Some(MAX_PROBLEM_BYTES - 1));
    log.run(report(1, 5, 5));
    assert_eq!(log.first_table().problem, None);
}

#[test]
fn a_table_stops_retention_but_not_a_trim_and_outlives_its_topic() {
    let mut log = log();
    log.run(create_table(definition(1, "a")));
    log.send(batch(30, None)).unwrap();
    log.run(report(0, 0, 1));
    let cuts = vec![Cut::from((0, Offset(20)))];
    let start_offset = |log: &Log| log.state.any_partition(topic(1), 0).unwrap().start_offset().0;
    let expiries = vec![Expiry { topic: topic(1), config: BTreeMap::new(), cuts: cuts.clone() }];
    log.run(Request::Expire(Expire { expiries }));
    assert_eq!(start_offset(&log), 10);
    log.run(Request::Trim(Trim { topic: topic(1), cuts }));
    assert_eq!(start_offset(&log), 20);

    log.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false }));
    log.run(Request::RestoreTopic(RestoreTopic { topic: topic(1), name: "renamed".into() }));
    log.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: true }));
    assert_eq!(log.refusal_of(rebuild()), Some(Refusal::NoSuchTopic));
    assert_eq!(log.state.table("a").unwrap().topic_name, "renamed");
}

#[test]
fn a_salvage_infers_what_a_lost_commit_did_to_tables() {
    let salvage = |lost: Request, later: Request| {
        let mut log = log();
        log.run(create_table(definition(1, "a")));
        let mut salvage = Salvage::new(log.state.clone());
        log.run(lost);
        let commit = log.draft(&[submission(9, 0, 0, later)]);
        log.state.apply(&commit, 0).unwrap();
        salvage.skip([&commit].into_iter());
        salvage.apply(&commit, 0, FormatLevel::SECOND);
        (salvage.finish(0, 1.into()), log.state)
    };
    for (lost, later) in [
        (rebuild(), report(1, 0, 1)),
        (delete_table(1, true), create_table(definition(2, "A"))),
        (delete_table(1, false), Request::PurgeTable(PurgeTable { table: 1.into() })),
    ] {
        let (salvaged, truth) = salvage(lost, later);
        assert_eq!((salvaged.state.tables, salvaged.notes), (truth.tables, Vec::new()));
    }
    let (salvaged, _) =
        salvage(create_table(definition(2, "b")), Request::RebuildTable(RebuildTable { table: 2.into() }));
    assert!(salvaged.notes[0].contains("`siltlog table create`"), "{:?}", salvaged.notes);
}

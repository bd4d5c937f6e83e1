//! Tests the rules by which fields get columns. The integration suite shows, with another reader, that every record can
//! be rebuilt.

use arrow_array::types::Float64Type;
use arrow_schema::DataType;
use siltlog_records::json::Parser;

use super::*;
use crate::table::{ColumnType, Field, FieldStats, TableLayout, count_columns};

fn describe(fields: &[Field]) -> String {
    fn kind(of: &ColumnType) -> String {
        match of {
            ColumnType::List(element) => format!("[{}]", kind(element)),
            ColumnType::Struct(fields) => format!("{{{}}}", describe(fields)),
            plain => plain.to_string(),
        }
    }
    Vec::from_iter(fields.iter().map(|field| format!("{}:{}", field.column, kind(&field.kind)))).join(" ")
}

/// Chooses columns for `values`. Their statistics are gathered in parts and merged, as a pass does.
fn infer(values: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Field> {
    let (mut whole, mut parser) = (FieldStats::default(), Parser::default());
    for values in Vec::from_iter((0..).zip(values)).chunks(2) {
        let mut part = FieldStats::default();
        values
            .iter()
            .for_each(|(offset, value)| part.add(0, Offset(*offset), parser.parse(value.as_ref().as_bytes()).unwrap()));
        whole.merge(part);
    }
    whole.choose_fields(Vec::new(), &TableLayout::default())
}

impl World {
    /// Returns the first batch of the newest file.
    async fn table(&self) -> RecordBatch {
        self.files().await.pop_last().unwrap().1.remove(0)
    }

    async fn rests(&self) -> Vec<String> {
        self.table().await["_rest"].as_string::<i32>().iter().map(|rest| rest.unwrap_or_default().into()).collect()
    }
}

#[test]
fn a_field_takes_the_narrowest_type_that_holds_all_its_values_but_an_outlier() {
    let cases: [(&[&str], &str); 26] = [
        (&["1", "null", "-2"], "a:int64"),
        (&["1", "2", "2.5"], "a:double"),
        (&["1e3"], "a:double"),
        (&["1", "18446744073709551615"], "a:decimal(38,0)"),
        (&["0.5", "9007199254740993"], "a:decimal(38,1)"),
        (&["1.000000000000000001"], "a:decimal(38,18)"),
        (&["1", "2", "1e999"], "a:int64"),
        (&["1.5", "1e300", "9007199254740993"], "a:double"),
        (&["1", "\"x\"", "\"2026-01-01T00:00:00Z\""], "a:string"),
        (&["true", "1"], "a:string"),
        (&["1", "2", "\"n/a\""], "a:int64"),
        (&["1", "2", "\"a-3\"", "\"a-4\""], "a:string"),
        (&["1", "\"2\"", "\"19.99\""], "a:double"),
        (&["1", "\"007\"", "\"12e3\""], "a:string"),
        (&["\"1\"", "\"2\""], "a:string"),
        (&["true", "\"false\""], "a:boolean"),
        (&["1", "NaN", "-Infinity"], "a:double"),
        (&["1", "1e999", "2e999"], "a:string"),
        (&["{\"b\":1}", "\"x\""], "a:string"),
        (&["{\"b\":1}", "[]", "[]"], "a:{b:int64}"),
        (&["[1]", "[\"x\"]"], "a:[string]"),
        (&["[1]", "[]", "[null,2.5]"], "a:[double]"),
        (&["{\"b\":[{\"c\":true}]}", "7", "{\"d\":1}"], "a:{b:[{c:boolean}] d:int64}"),
        (&["null"], ""),
        (&["[]", "[null]"], ""),
        (&["{}", "{\"\":1}"], ""),
    ];
    for (values, expected) in cases {
        assert_eq!(describe(&infer(values.iter().map(|value| format!("{{\"a\":{value}}}")))), expected, "{values:?}");
    }
}

#[test]
fn outliers_are_few_both_in_number_and_in_spellings() {
    let among_numbers = |count: usize, outlier: fn(usize) -> String| {
        describe(&infer(
            (0..10_000).map(|at| format!(r#"{{"a":{}}}"#, if at < count { outlier(at) } else { at.to_string() })),
        ))
    };
    assert_eq!(among_numbers(100, |_| r#""free""#.into()), "a:int64");
    assert_eq!(among_numbers(101, |_| r#""free""#.into()), "a:string");
    assert_eq!(among_numbers(1000, |_| r#""N/A""#.into()), "a:int64");
    assert_eq!(among_numbers(2000, |_| r#""n/a""#.into()), "a:string");
    assert_eq!(among_numbers(20, |at| format!(r#""id-{at}""#)), "a:string");
    assert_eq!(among_numbers(9_999, |at| format!(r#""{at}""#)), "a:string");
}

#[tokio::test(start_paused = true)]
async fn a_column_holds_values_of_other_kinds_and_what_python_javascript_and_dotnet_write() {
    let world = World::new(1, &[]).await;
    let values =
        [r#"{"id":1,"n":NaN}"#, "\u{feff}{\"id\":{\"x\":1.50},\"n\":\"2.5\"}", r#"{"id":"cut \ud83d","n":3}"#, "text"];
    world.write_json(&values).await;
    let summary = world.export(&typed("{}")).await.unwrap();
    assert_eq!((summary.rest.len(), summary.raw_records, summary.records_without_columns), (0, 2, 1));
    let table = world.table().await;
    assert!(table["id"].as_string::<i32>().iter().eq([Some("1"), Some(r#"{"x":1.5}"#), Some("cut \u{fffd}"), None]));
    let numbers = Vec::from_iter(table["n"].as_primitive::<Float64Type>());
    assert_eq!(format!("{numbers:?}"), "[Some(NaN), Some(2.5), Some(3.0), None]");
    assert_eq!(world.rests().await, [r#"{"id":1}"#, r#"{"id":{"x":1.5},"n":"2.5"}"#, "", ""]);
}

#[tokio::test(start_paused = true)]
async fn a_pin_stays_until_it_is_taken_back_and_one_that_fits_almost_nothing_changes_nothing() {
    let world = World::new(1, &[]).await;
    let type_after = async |pins| {
        world.export(&typed(pins)).await.map(drop)?;
        Ok::<_, ExportError>(world.table().await["a"].data_type().to_string())
    };
    world
        .write_json(
            &["1234", "B9A=", "AQ==", "Ag==", "Aw=="]
                .map(|b| format!(r#"{{"a":1,"b":"{b}"}}"#))
                .each_ref()
                .map(String::as_str),
        )
        .await;
    for is_first in [true, false] {
        let keys = world.keys("").await;
        let error = type_after(r#"{"b":"decimal(10,2)"}"#).await.unwrap_err().to_string();
        assert!(error.contains(r#""b" fits only 1 of its 5 values; one that it does not fit is "B9A=""#), "{error}");
        assert!(world.keys("").await == keys && keys.is_empty() == is_first);
        assert_eq!(type_after("{}").await.unwrap(), "Int64");
    }
    for (pins, kind) in
        [(r#"{"a":"int32"}"#, "Int32"), (r#"{"b":"json"}"#, "Int32"), ("{}", "Int32"), (r#"{"a":"auto"}"#, "Int64")]
    {
        assert_eq!(type_after(pins).await.unwrap(), kind, "{pins}");
    }
}

#[test]
fn a_name_that_an_engine_would_take_for_another_column_is_altered() {
    let fields = infer([r#"{"date":1,"date_":1,"_Offset":1,"id":1,"ID":1,"a.b c":{"date":1,"x":1,"X":1},"\u0000":1}"#]);
    let expected = "date__:int64 date_:int64 _Offset_:int64 id:int64 ID_:int64 a.b c:{date:int64 x:int64 X_:int64}";
    assert_eq!(describe(&fields), expected);
    assert_eq!(describe(&infer([r#"{"N":1}"#, r#"{"n":1}"#, r#"{"n":1}"#])), "N_:int64 n:int64");
}

#[tokio::test(start_paused = true)]
async fn a_run_warns_once_of_a_column_that_has_become_text_and_of_a_pin_that_no_record_has() {
    let (world, options) = (World::new(1, &[]).await, typed(r#"{"amuont":"int64","until":"timestamp"}"#));
    world.write_json(&[r#"{"s":[{"id":1}],"until":"2026-01-01"}"#]).await;
    assert_eq!(
        world.export(&options).await.unwrap().warnings,
        [r#"--schema pins "amuont", which no record has a value for"#]
    );
    for expected in [1, 0] {
        world.write_json(&[r#"{"s":[{"id":"x"}],"until":""}"#; 9]).await;
        let warnings = world.export(&options).await.unwrap().warnings;
        assert!(
            warnings.len() == expected
                && warnings.iter().all(|warning| warning.starts_with(r#""s.id" has values of several"#))
        );
    }
}

#[test]
fn the_most_common_fields_get_the_columns_and_names_that_are_ids_get_none() {
    let wide = |from: usize| format!("{{{}}}", Vec::from_iter((from..1500).map(|at| format!("\"f{at}\":1"))).join(","));
    let fields = infer([wide(0), wide(0), wide(1400)]);
    let names = Vec::from_iter((0..900).chain(1400..1500).map(|at| format!("f{at}")));
    assert!(count_columns(&fields) == MAX_COLUMNS && fields.iter().map(|field| &field.name).eq(&names));

    let maps = (0..12_000).map(|at| format!(r#"{{"seen":{{"all":1,"u{at}":1}},"f{}":1}}"#, at.min(1)));
    assert_eq!(describe(&infer(maps)), "seen:{all:int64} f0:int64 f1:int64");

    let nested = |depth| infer([format!("{{\"a\":{}1{}}}", "[".repeat(depth), "]".repeat(depth))]).len();
    assert_eq!((nested(16), nested(17)), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn alternating_shapes_and_tombstones_share_one_file_and_a_changed_type_goes_to_rest() {
    let world = World::new(1, &[]).await;
    world.write_json(&[r#"{"n":1,"ok":true}"#, r#"{"v2":{"x":1,"y":null}}"#, r#"{"n":2,"ok":false}"#]).await;
    world.write(0, &[row(PAST_MS, "k", None)]).await;
    world.write_json(&[r#"{"n":[3], "ok":0, "v2":{"x":2}}"#, r#"{"n":4,"ok":true}"#, "[5]"]).await;
    let summary = world.export(&typed("{}")).await.unwrap();
    assert_eq!((summary.files, summary.columns, summary.raw_records), (1, 3, 1));
    assert_eq!(Vec::from_iter(summary.rest.iter().map(|rest| (&*rest.field, rest.values))), [("n", 1), ("ok", 1)]);
    assert_eq!(world.rests().await, ["", r#"{"v2":{"y":null}}"#, "", "", r#"{"n":[3],"ok":0}"#, "", ""]);
    let table = world.table().await;
    let numbers = table["n"].as_primitive::<Int64Type>();
    assert_eq!(Vec::from_iter(numbers), [Some(1), None, Some(2), None, None, Some(4), None]);
    assert_eq!(Vec::from_iter(table["_tombstone"].as_boolean().values().set_indices()), [3]);
}

#[tokio::test(start_paused = true)]
async fn runs_that_keep_or_add_columns_rewrite_nothing_and_a_usual_run_then_catches_up() {
    let world = World::new(1, &[]).await;
    world.export(&typed("{}")).await.unwrap();
    world.write_json(&[r#"{"a":1,"s":{"x":1}}"#]).await;
    world.export(&typed("{}")).await.unwrap();
    let first = world.table().await.schema();
    let drifted = [r#"{"b":1,"a":1.5,"s":{"y":1}}"#, r#"{"a":2.0}"#];
    world.write_json(&drifted).await;
    let keeping = |pins| ExportOptions { drift: DriftPolicy::KeepColumns, ..typed(pins) };
    let first_file = world.files().await.pop_first().unwrap();
    assert!(world.export(&keeping(r#"{"a":"int64"}"#)).await.unwrap().kept_columns);
    assert_eq!(world.table().await.schema(), first);
    assert_eq!(world.rests().await, [r#"{"a":1.5,"b":1,"s":{"y":1}}"#, ""]);

    world.write_json(&drifted).await;
    for (pins, why) in [(r#"{"s":{"x":"double"}}"#, r#""s.x" is already int64"#), (r#"{"c":"date"}"#, "cannot add")] {
        assert!(world.export(&keeping(pins)).await.unwrap_err().to_string().contains(why));
    }
    assert_eq!(
        world
            .export(&ExportOptions { drift: DriftPolicy::AddColumns, ..typed(r#"{"c":"date"}"#) })
            .await
            .unwrap()
            .columns,
        5
    );
    assert_eq!(world.rests().await, [r#"{"a":1.5}"#, ""]);
    assert_eq!(world.table().await["c"].data_type(), &DataType::Date32);
    assert_eq!(world.files().await.pop_first().unwrap(), first_file);

    let summary = world.export(&typed(r#"{"a":"auto"}"#)).await.unwrap();
    assert_eq!((summary.records, summary.rewritten_files, summary.columns, summary.rest.len()), (0, 3, 5, 0));
    assert_eq!(world.export(&typed("{}")).await.unwrap(), ExportSummary { columns: 5, ..ExportSummary::default() });
}

#[tokio::test(start_paused = true)]
async fn a_pinned_column_takes_a_value_only_exactly_and_rest_keeps_an_unusual_spelling() {
    // Each case has the type, the value, whether the column has the value, and whether `_rest` has it.
    let cases = [
        ("timestamp", r#""2026-01-01T00:00:00.120Z""#, true, false),
        ("timestamp", r#""2026-01-01T01:00:00+01:00""#, true, true),
        ("timestamp", r#""2026-01-01 00:00:00""#, true, true),
        ("timestamp", r#""2026-01-01T00:00:00.1234567Z""#, false, true),
        ("timestamp", r#""2016-12-31T23:59:60Z""#, false, true),
        ("timestamp", "1767225600", false, true),
        ("timestamp_ns", r#""2026-01-01T00:00:00.123456789Z""#, true, true),
        ("timestamp_ns", r#""2026-01-01T00:00:00.123456Z""#, true, false),
        ("timestamp", r#""2026-01-01T02:00:00+0200""#, true, true),
        ("epoch_ns", "1767225600123456789", true, true),
        ("timestamp_ns", r#""2026-01-01T00:00:00.1234567891Z""#, false, true),
        ("epoch_s", "1767225600.25", true, false),
        ("epoch_s", "1767225600000000", false, true),
        ("date", r#""2026-02-28""#, true, false),
        ("date", r#""2026-2-28""#, false, true),
        ("decimal(4,2)", "99.990", true, false),
        ("decimal(4,2)", r#""12.50""#, true, true),
        ("decimal(4,2)", "100", false, true),
        ("decimal(4,2)", "0.125", false, true),
        ("int32", "2147483648", false, true),
        ("double", "0.10000000000000001", true, true),
        ("json", "[1, {}]", true, false),
    ];
    for (kind, value, is_in_column, is_in_rest) in cases {
        let world = World::new(1, &[]).await;
        world.write_json(&[&format!(r#"{{"a":{value}}}"#)]).await;
        world.export(&typed(&format!(r#"{{"a":"{kind}"}}"#))).await.unwrap();
        let table = world.table().await;
        assert_eq!(["a", "_rest"].map(|name| table[name].is_valid(0)), [is_in_column, is_in_rest], "{kind} {value}");
    }
}

#[test]
fn a_bad_schema_file_names_the_field_and_the_cause() {
    let deep = format!("{{\"a\":{}\"int64\"{}}}", "[".repeat(17), "]".repeat(17));
    for (text, why) in [
        ("a: int64", "it must be JSON"),
        ("[]", "it must be a JSON object"),
        (r#"{"a":{"b":"bigint"}}"#, r#""a.b": there is no type "bigint"; use boolean"#),
        (r#"{"a":"decimal(39,2)"}"#, "P <= 38"),
        (r#"{"a":["int64","string"]}"#, "a list of one type"),
        (r#"{"":"int64"}"#, "1 to 255 bytes"),
        (&deep, "16 levels"),
    ] {
        assert!(text.parse::<Pins>().unwrap_err().to_string().contains(why), "{text}");
    }
}

#[test]
fn a_struct_that_is_in_files_already_gains_any_field_but_a_struct() {
    let (mut later, mut parser) = (FieldStats::default(), Parser::default());
    later.add(0, Offset(1), parser.parse(br#"{"s":{"b":{"c":1},"d":[{"e":1}]},"t":{"u":{"v":1}}}"#).unwrap());
    let fields = later.choose_fields(infer([r#"{"s":{"a":1}}"#]), &TableLayout::default());
    assert_eq!(describe(&fields), "s:{a:int64 d:[{e:int64}]} t:{u:{v:int64}}");
}

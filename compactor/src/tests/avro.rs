//! Avro values are repacked by field if the store's registry has their schema.

use siltlog_metadata::schemas::{RegisterSchema, Schema, SchemaChange, SchemaType};

use super::*;

const READING: &str = r#"{"type": "record", "name": "Reading", "fields": [
    {"name": "minute", "type": "int"},
    {"name": "level", "type": "double"},
    {"name": "site", "type": ["null", "string"]},
    {"name": "ok", "type": "boolean"},
    {"name": "codes", "type": {"type": "array", "items": "long"}},
    {"name": "limits", "type": {"type": "map", "values": "float"}}
]}"#;

/// A reading in Confluent's frame for the schema with the id 1. All its bytes are ASCII, so that it can be text.
fn reading(number: u32) -> Row {
    let pick =
        |index: u32| char::from((number.wrapping_mul(number).wrapping_mul(0x9e37_79b9) >> (29 - 3 * index)) as u8 & 7);
    let (minute, [level, site, code, limit]) = (char::from((number % 60 * 2) as u8), [0, 1, 2, 3].map(pick));
    set(
        "k",
        &format!("\0\0\0\0\x01{minute}\0\0\0\0\0\0{level}@\x02\x0asite{site}\x01\x02{code}\0\x02\x02t\0\0{limit}A\0"),
    )
}

#[tokio::test(start_paused = true)]
async fn avro_values_take_less_room_if_their_schema_is_registered() {
    let readings: Vec<Row> = (0..5000).map(reading).collect();
    let mut stored_bytes = Vec::new();
    for is_registered in [false, true] {
        let (cluster, process) = Cluster::with_topic(SizeTargets { block_bytes: 1 << 20, ..TINY }, &[]).await;
        if is_registered {
            let schema = Schema { kind: SchemaType::Avro.into(), text: READING.into(), ..Schema::default() };
            let request = RegisterSchema::checked_against(process.manifest.snapshot().schemas(), "t1-value", schema);
            process.run(SchemaChange::Register(request).into()).await;
        }
        process.write(&readings).await;
        process.compact_thoroughly().await;
        assert!(cluster.replay().await == as_text(&readings));
        let partition = process.partition(1, 0).await;
        stored_bytes.push(partition.extents().map(|extent| extent.totals.stored_bytes).sum::<u64>());
    }
    assert!(stored_bytes[1] < stored_bytes[0] * 2 / 3, "{stored_bytes:?}");
}

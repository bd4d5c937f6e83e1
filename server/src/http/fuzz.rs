//! Lets the fuzzer parse a body of records with no request around it.

use siltlog_records::record::RecordForm;

use super::{body, record_body};

/// Calls `visit` with each record, and returns whether the body was valid to its end.
pub fn read_records(bytes: Vec<u8>, mut visit: impl FnMut(RecordForm<'_>)) -> bool {
    let mut accept = |form: RecordForm<'_>| {
        visit(form);
        Ok(())
    };
    body::decode(bytes).is_ok_and(|text| record_body::for_each_record(&text, &mut accept).is_ok())
}

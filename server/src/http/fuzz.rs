//! A body of records with no request around it, for the fuzzer.

use siltlog_records::record::RecordForm;

use super::{body, forms};

/// Shows `visit` each record, and says whether the body was sound to its end.
pub fn read_records(bytes: Vec<u8>, mut visit: impl FnMut(RecordForm<'_>)) -> bool {
    let mut show = |form: RecordForm<'_>| {
        visit(form);
        Ok(())
    };
    body::decode(bytes).is_ok_and(|text| forms::each(&text, &mut show).is_ok())
}

//! Tests of the parts of an erasure that need no store. `preview/tests.rs` has those that do.

use rand::prelude::*;
use siltlog_metadata::erasures::{EraseKeys, PartitionRange};

use super::ranges::coarsen;
use super::*;

#[test]
fn coarser_ranges_fit_the_limit_and_cover_every_offset_that_was_covered() {
    for seed in 0..200 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (count, limit) = (rng.random_range(0..40), rng.random_range(1..30));
        let range = |_| {
            let (partition, from_offset) = (rng.random_range(0..5), rng.random_range(0..990));
            PartitionRange { partition, from_offset, until_offset: from_offset + rng.random_range(1..10) }
        };
        let found = Vec::from_iter((0..count).map(range));
        let mut request = EraseKeys { ranges: found.clone(), searched_offsets: vec![1000; 5], ..EraseKeys::default() };

        coarsen(&mut request, limit);

        assert!(request.ranges.len() <= limit);
        let covers = |ranges: &[PartitionRange], partition, offset| {
            ranges.iter().any(|it| it.partition == partition && (it.from_offset..it.until_offset).contains(&offset))
        };
        for (partition, offset) in (0..5).flat_map(|partition| (0..1000).map(move |offset| (partition, offset))) {
            let before = covers(&found, partition, offset);
            let after =
                covers(&request.ranges, partition, offset) || offset >= request.searched_offsets[partition as usize];
            assert!(if count <= limit { before == after } else { after || !before }, "seed {seed}");
        }
    }
}

#[test]
fn a_bad_key_is_named_by_its_position_and_never_quoted() {
    let check = |texts: &[&str], is_hex| {
        let keys = KeysToErase::new(texts.iter().copied(), is_hex, |index| format!("key {}", index + 1));
        keys.map(|keys| keys.0).map_err(|error| error.to_string())
    };
    assert_eq!(check(&["41", "ff 00"], true), Ok(vec![b"A".to_vec(), vec![0xff, 0]]));
    assert_eq!(check(&["41"], false), Ok(vec![b"41".to_vec()]));
    assert_eq!(check(&["41", "alice"], true).unwrap_err(), "key 2 is not hex, in which two digits make a byte");
    assert!(check(&["a", ""], false).unwrap_err().starts_with("key 2 is empty"));
    assert_eq!(check(&[], false).unwrap_err(), "no key was given");
    assert!(check(&vec!["a"; MAX_ERASED_KEYS], false).is_ok());
    assert!(check(&vec!["a"; MAX_ERASED_KEYS + 1], false).unwrap_err().contains("at most 100000 keys"));
}

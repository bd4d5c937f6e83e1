//! Tests of processes that meet only in the bucket, in virtual time.

mod commits;
mod damage;
mod following;
mod harness;
mod ordering;
mod random_faults;
mod retirement;

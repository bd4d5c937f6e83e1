//! The memory budget for decompressed records, and for the output that is made from them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use siltlog_store::{Budget, Grant};
use tokio::sync::{Semaphore, watch};

use crate::ReadError;

/// Limits the memory and the cores that scans use.
#[derive(Clone)]
pub(crate) struct DecompressionBudget {
    budget: Budget,
    /// Admits one scan at a time that needs more than the whole budget. Such a scan therefore delays only other
    /// oversized scans.
    oversized: Budget,
    /// Whether the holder of `oversized` has ended its scan, and waits for a client to take the output.
    is_sending: watch::Sender<bool>,
    /// One permit for each core, so that scans and fetches do not take all the blocking threads, which the store's file
    /// I/O needs too.
    pub(crate) core_permits: Arc<Semaphore>,
}

/// The memory granted to one scan. Hold it until the sink's output is counted in another budget.
#[derive(Debug)]
pub struct ScanGrant {
    grant: Grant,
    size_bytes: usize,
    /// The flag [`DecompressionBudget::is_sending`], which only an oversized grant has.
    is_sending: Option<watch::Sender<bool>>,
}

/// An output that holds its scan's grant until the last reference to its bytes is dropped.
struct GrantedOutput {
    bytes: Bytes,
    is_sending: watch::Sender<bool>,
    _grant: Grant,
}

/// A scan ends once its sink holds this much.
pub(super) const OUTPUT_BYTES: usize = 4 << 20;
/// What a scan asks for at first. It covers the output, a usual decoder, and records of up to 256 KiB.
pub(super) const FIRST_GRANT_BYTES: usize = OUTPUT_BYTES + (4 << 20);
/// A record is held once as it is, and again in the output at up to one and a half times its size. A filter's copy has
/// been dropped by then.
const COPIES_PER_RECORD: usize = 3;
/// How long a scan waits behind one client's download. The wait is short because the scan holds fetched blocks
/// meanwhile, and perhaps a permit to search.
const SEND_TIMEOUT: Duration = Duration::from_secs(2);

/// The grant that a scan needs to read one record with a given decoder. It is rounded up so that it grows in few steps,
/// since each step may restart a batch.
pub(super) fn needed_bytes(decoder_bytes: usize, record_bytes: usize) -> usize {
    OUTPUT_BYTES + decoder_bytes.next_multiple_of(1 << 20) + COPIES_PER_RECORD * record_bytes.next_power_of_two()
}

impl DecompressionBudget {
    pub fn new(memory_bytes: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            budget: Budget::new(memory_bytes.max(2 * FIRST_GRANT_BYTES)),
            oversized: Budget::new(1),
            is_sending: watch::Sender::new(false),
            core_permits: Arc::new(Semaphore::new(cores)),
        }
    }

    /// Waits for a grant. The caller must hold no other [`ScanGrant`], or two scans could wait for each other.
    pub(super) async fn take(&self, size_bytes: usize) -> Result<ScanGrant, ReadError> {
        let (budget, is_sending) = self.budget_for(size_bytes);
        tokio::select! {
            biased;
            grant = budget.take(size_bytes) => Ok(ScanGrant { grant, size_bytes, is_sending }),
            () = self.slow_send(), if is_sending.is_some() => {
                let why = "this node holds one very large record at a time, and is still sending one to a slow client";
                Err(ReadError::Unavailable(why.to_owned()))
            }
        }
    }

    /// Resolves once one output has been waiting for its client for [`SEND_TIMEOUT`].
    async fn slow_send(&self) {
        let mut is_sending = self.is_sending.subscribe();
        while is_sending.wait_for(|is_sending| *is_sending).await.is_ok()
            && tokio::time::timeout(SEND_TIMEOUT, is_sending.changed()).await.is_ok()
        {}
    }

    /// Makes `memory` cover `size_bytes` if that needs no wait. Returns whether it now covers them.
    pub(super) fn try_grow(&self, memory: &mut ScanGrant, size_bytes: usize) -> bool {
        if size_bytes <= memory.size_bytes || memory.is_sending.is_some() {
            return true;
        }
        let (budget, is_sending) = self.budget_for(size_bytes);
        budget.try_take(size_bytes).map(|grant| *memory = ScanGrant { grant, size_bytes, is_sending }).is_some()
    }

    fn budget_for(&self, size_bytes: usize) -> (&Budget, Option<watch::Sender<bool>>) {
        if size_bytes <= self.budget.total_bytes() {
            (&self.budget, None)
        } else {
            (&self.oversized, Some(self.is_sending.clone()))
        }
    }
}

impl ScanGrant {
    /// Gives the grant back, unless `output` has a record that is too large for any budget to count. Then the grant
    /// lasts as long as `output`, so that there is only one such record in memory at a time.
    pub fn release_with(self, output: Bytes) -> Bytes {
        let Some(is_sending) = self.is_sending.filter(|_| output.len() > 2 * OUTPUT_BYTES) else { return output };
        is_sending.send_replace(true);
        Bytes::from_owner(GrantedOutput { bytes: output, is_sending, _grant: self.grant })
    }
}

impl Drop for GrantedOutput {
    fn drop(&mut self) {
        self.is_sending.send_replace(false);
    }
}

impl AsRef<[u8]> for GrantedOutput {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_oversized_scan_waits_for_other_scans_but_not_for_a_slow_client() {
        let (decompression, size_bytes) = (DecompressionBudget::new(0), 100 << 20);
        let first = decompression.take(size_bytes).await.unwrap();
        let mut second = Box::pin(decompression.take(size_bytes));
        assert!(tokio::time::timeout(100 * SEND_TIMEOUT, &mut second).await.is_err());

        let output = first.release_with(vec![0; 3 * OUTPUT_BYTES].into());
        assert!(matches!(second.await, Err(ReadError::Unavailable(_))));
        assert!(decompression.take(FIRST_GRANT_BYTES).now_or_never().unwrap().is_ok());
        drop(output);
        assert!(decompression.take(size_bytes).now_or_never().unwrap().is_ok());
    }
}

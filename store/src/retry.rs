use std::time::Duration;

use crate::Host;

/// Growing, jittered pauses between attempts. The cap is low so that the end of an outage is noticed soon.
#[derive(Debug, Default)]
pub struct Backoff {
    attempts: u32,
}

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Backoff {
    /// How many pauses there have been.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    pub async fn pause(&mut self, host: &Host) {
        let full = (FIRST_PAUSE * (1 << self.attempts.min(10))).min(LONGEST_PAUSE);
        self.attempts = self.attempts.saturating_add(1);
        tokio::time::sleep(full / 2 + full * u32::from(host.random() as u8) / 512).await;
    }
}

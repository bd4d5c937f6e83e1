//! The limits within which a clock is trusted. The checked clock and the rules that remove records by age must use the
//! same limits, so both take them from here.

/// Two clocks agree if they are at most this far apart.
pub const CLOCK_TOLERANCE_MS: i64 = 10_000;

/// A machine may have been switched off for this long. A longer gap is treated as a jump of its clock.
pub const LONGEST_SHUTDOWN_MS: i64 = 30 * 24 * 3_600_000;

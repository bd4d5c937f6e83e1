use std::time::Duration;

/// A place in a partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Start,
    End,
    Offset(i64),
    Time(i64),
    Ago(Duration),
}

impl Place {
    pub fn time_ms(self, now_ms: i64) -> Option<i64> {
        match self {
            Self::Time(time_ms) => Some(time_ms),
            Self::Ago(span) => Some(now_ms.saturating_sub(i64::try_from(span.as_millis()).unwrap_or(i64::MAX))),
            Self::Start | Self::End | Self::Offset(_) => None,
        }
    }
}

//! The S3 model: log-normal request times, shaped after published measurements of S3 Standard.

use std::f64::consts::TAU;
use std::time::Duration;

use rand::Rng;

use super::{Request, RequestKind};

/// Draws how long a completed request takes, from its first byte to its last.
pub(super) fn draw(request: &Request, rng: &mut impl Rng) -> Duration {
    let mebibytes = request.bytes as f64 / f64::from(1 << 20);
    let milliseconds = match (request.kind, request.status) {
        (RequestKind::Head, _) | (_, Some(404)) => log_normal(10.0, 0.4, rng),
        (RequestKind::Put, _) => log_normal(60.0 + 20.0 * mebibytes, 0.29, rng),
        (RequestKind::Get | RequestKind::List | RequestKind::Delete, _) => {
            log_normal(27.0, 0.62, rng) + 12.0 * mebibytes
        }
    };
    Duration::from_secs_f64(milliseconds / 1000.0)
}

fn log_normal(median: f64, sigma: f64, rng: &mut impl Rng) -> f64 {
    // This is the Box-Muller transform. The first draw is subtracted from 1 so that it is never 0, whose logarithm is
    // infinite.
    let normal = (-2.0 * (1.0 - rng.random::<f64>()).ln()).sqrt() * (TAU * rng.random::<f64>()).cos();
    median * (sigma * normal).exp()
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    #[test]
    fn draws_have_the_models_median_and_spread() {
        // The 84th percentile lies one sigma above the median.
        let cases = [
            (RequestKind::Put, 200, 0, 60.0, 80.2),
            (RequestKind::Put, 200, 8, 220.0, 294.0),
            (RequestKind::Get, 206, 4, 75.0, 98.2),
            (RequestKind::Get, 404, 0, 10.0, 14.9),
            (RequestKind::Head, 200, 0, 10.0, 14.9),
        ];
        let mut rng = StdRng::seed_from_u64(1);
        for (kind, status, mebibytes, p50_ms, p84_ms) in cases {
            let (status, bytes) = (Some(status), mebibytes << 20);
            let request = Request {
                kind,
                key: String::new(),
                query: String::new(),
                range: None,
                if_none_match: false,
                storage_class: None,
                multipart: None,
                status,
                bytes,
                fault: None,
            };
            let mut draws: Vec<_> = (0..20_000).map(|_| draw(&request, &mut rng)).collect();
            draws.sort();
            for (drawn, expected_ms) in [(draws[10_000], p50_ms), (draws[16_827], p84_ms)] {
                assert!((drawn.as_secs_f64() * 1000.0 / expected_ms - 1.0).abs() < 0.02, "{request:?} drew {drawn:?}");
            }
        }
    }
}

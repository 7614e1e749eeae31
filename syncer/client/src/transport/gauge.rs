//! What ordinary answers have shown of the link.

use std::time::Duration;

use parking_lot::Mutex;
use reqwest::{
    Response,
    header::{CONTENT_LENGTH, TRANSFER_ENCODING, VARY},
};

/// A shorter body may arrive in one burst, on any link.
const SAMPLE_BYTES: usize = 128 << 10;
/// About what the Go server compresses, in bytes a second. On a faster link, that is the longer wait.
const FAST: f64 = 40e6;
/// An answer this prompt has crossed no wide-area network.
const NEARBY: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Gauge(Mutex<Readings>);

#[derive(Debug, Clone, Copy, Default)]
pub struct Readings {
    compresses: bool,
    is_nearby: bool,
    /// Over all samples.
    bytes: usize,
    time: Duration,
}

impl Gauge {
    pub fn read(&self) -> Readings {
        *self.0.lock()
    }

    pub fn note_head(&self, waited: Duration) {
        self.0.lock().is_nearby |= waited < NEARBY;
    }

    /// A successful JSON answer's `bytes` took `time` to follow its head.
    pub fn note_body(&self, response: &Response, bytes: usize, time: Duration) {
        let mut readings = self.0.lock();
        if was_compressed(response) {
            readings.compresses = true;
        } else if bytes >= SAMPLE_BYTES {
            // A front may skip short answers, but one that skips this compresses nothing.
            readings.compresses = false;
            readings.bytes += bytes;
            readings.time += time;
        }
    }
}

impl Readings {
    /// Whether JSON arrives compressed.
    pub fn compresses(self) -> bool {
        self.compresses
    }

    pub fn is_timed(self) -> bool {
        self.bytes > 0
    }

    /// Whether plain bytes beat compressed ones. Without a sample, only a nearby service is taken
    /// for fast: that mistake costs three times the bytes, and the other far less.
    pub fn is_fast(self) -> bool {
        match self.bytes {
            0 => self.is_nearby,
            bytes => bytes as f64 >= FAST * self.time.as_secs_f64(),
        }
    }
}

/// The HTTP library removes the coding and the length from an answer that it decodes. What is left
/// then either has no framing at all, or says that it depends on what the client accepts.
fn was_compressed(response: &Response) -> bool {
    let headers = response.headers();
    let mut varies_by = headers.get_all(VARY).iter().filter_map(|names| names.to_str().ok());
    !headers.contains_key(CONTENT_LENGTH)
        && (!headers.contains_key(TRANSFER_ENCODING)
            || varies_by.any(|names| names.to_ascii_lowercase().contains("accept-encoding")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_outweighs_being_nearby() {
        let is_fast = |is_nearby, bytes, millis| {
            Readings { compresses: false, is_nearby, bytes, time: Duration::from_millis(millis) }
                .is_fast()
        };
        assert!(is_fast(true, 0, 0) && !is_fast(false, 0, 0));
        assert!(is_fast(false, 250_000, 2) && !is_fast(true, 250_000, 20));
    }
}

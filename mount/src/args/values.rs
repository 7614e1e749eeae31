//! The spellings of single values. Each error says what would have been accepted.

use std::{convert::Infallible, fmt, net::SocketAddr, str::FromStr, time::Duration};

use relayfile_state::RemoteRoot;
use relayfile_syncer::local::Rules;

/// Go's own limit, about 292 years. Below it, adding a duration to the present cannot overflow.
const MAX_SECONDS: f64 = 9.2e9;

/// A bearer token, which debug output never shows.
#[derive(Clone, PartialEq)]
pub struct Secret(pub String);

impl FromStr for Secret {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.trim().to_owned()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err("expected true or false"),
    }
}

/// A duration as Go spells it. A negative one is zero, which callers read as "unset".
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    const EXPECTED: &str = "expected a number with a unit, such as 5s, 250ms or 1h30m";
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let mut seconds = 0.0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c)).ok_or(EXPECTED)?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        seconds +=
            number.parse::<f64>().map_err(|_| EXPECTED)? * unit_seconds(unit).ok_or(EXPECTED)?;
        rest = tail;
        if rest.is_empty() {
            break;
        }
    }
    if seconds > MAX_SECONDS {
        return Err("the duration is too long");
    }
    Ok(if text.starts_with('-') { Duration::ZERO } else { Duration::from_secs_f64(seconds) })
}

fn unit_seconds(unit: &str) -> Option<f64> {
    Some(match unit {
        "ns" => 1e-9,
        "us" | "µs" | "μs" => 1e-6,
        "ms" => 1e-3,
        "s" => 1.0,
        "m" => 60.0,
        "h" => 3600.0,
        _ => return None,
    })
}

/// The least gap between audits.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AuditGap {
    AtLeast(Duration),
    /// `-1`: only the count of cycles spaces them.
    Unguarded,
}

pub fn audit_gap(text: &str) -> Result<AuditGap, &'static str> {
    match text.trim() {
        "-1" => Ok(AuditGap::Unguarded),
        text => duration(text).map(AuditGap::AtLeast),
    }
}

/// Out of range, it is the nearest of 0 and 1.
pub fn ratio(text: &str) -> Result<f64, &'static str> {
    let ratio = text.parse::<f64>().ok().filter(|ratio| !ratio.is_nan());
    ratio.map(|ratio| ratio.clamp(0.0, 1.0)).ok_or("expected a number from 0 to 1")
}

/// A fraction or a percentage. A bare `50` is refused, since it could be a count of files.
pub fn share(text: &str) -> Result<f64, &'static str> {
    let share = match text.strip_suffix('%') {
        Some(percent) => percent.parse::<f64>().map(|percent| percent / 100.0),
        None => text.parse(),
    };
    share
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("expected a share of the tree, such as 50% or 0.5")
}

pub fn remote_root(text: &str) -> Result<RemoteRoot, String> {
    RemoteRoot::new(text.trim()).map_err(|why| why.to_string())
}

pub fn ignore_pattern(text: &str) -> Result<String, String> {
    let pattern = [text.to_owned()];
    Rules::new(&pattern, false).map(|_| text.to_owned())
}

pub fn umask(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|mask| *mask <= 0o777)
        .ok_or("expected an octal mask, such as 002")
}

/// Metrics name the workspace and its roots, and are served without authentication.
pub fn loopback_address(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.replacen("localhost", "127.0.0.1", 1).parse::<SocketAddr>().ok();
    address
        .filter(|address| address.ip().is_loopback())
        .ok_or("expected a loopback address, such as 127.0.0.1:9464")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_go_reads_them() {
        for (text, micros) in
            [("0", 0), ("250ms", 250_000), ("1.5s", 1_500_000), ("1m.5s", 60_500_000), ("+2µs", 2)]
        {
            assert_eq!(duration(text), Ok(Duration::from_micros(micros)), "{text}");
        }
        assert_eq!(duration("24h0m0s"), Ok(Duration::from_secs(86_400)));
        assert_eq!(duration("-5s"), Ok(Duration::ZERO));
        for text in ["", "5", "s", "1d", "1 s", "1s5", ".s", "1e3s", "--1s", "9999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_share_is_never_mistaken_for_a_count() {
        assert_eq!((share("25%"), share("1")), (Ok(0.25), Ok(1.0)));
        for text in ["50", "101%", "-0.1", "NaN"] {
            assert!(share(text).is_err(), "{text}");
        }
    }
}

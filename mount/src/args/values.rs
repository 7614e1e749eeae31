//! The spellings of single values. Each error says what would have been accepted.

use std::{convert::Infallible, fmt, net::SocketAddr, str::FromStr, time::Duration};

use jiff::Timestamp;
use relayfile_state::RemoteRoot;
use relayfile_syncer::history::Point;
use relayfile_syncer::patterns::Patterns;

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
    ByIntervals,
}

pub fn audit_gap(text: &str) -> Result<AuditGap, &'static str> {
    match text.trim() {
        "-1" => Ok(AuditGap::ByIntervals),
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

pub fn branch(text: &str) -> Result<String, &'static str> {
    let is_name = relayfile_syncer::branch::is_branch_name(text);
    is_name.then(|| text.to_owned()).ok_or("a name has 1 to 64 letters, digits, `.`, `_` or `-`")
}

pub fn pattern(text: &str) -> Result<String, String> {
    Patterns::new(&[text.to_owned()]).map(|_| text.to_owned())
}

/// In RFC 3339, or as a duration ago.
pub fn time(text: &str) -> Result<Timestamp, &'static str> {
    let span = text.trim().trim_end_matches("ago").trim_end();
    let days =
        || duration(&format!("{}h", span.strip_suffix('d')?.parse::<f64>().ok()? * 24.0)).ok();
    let ago = || Timestamp::now().checked_sub(duration(span).ok().or_else(days)?).ok();
    let time = text.trim().parse().ok().or_else(ago).filter(|_| !span.starts_with('-'));
    time.ok_or("expected a time such as 2026-01-31T09:30:00Z, or how long ago, such as 10m or 2d")
}

/// A local time that is marked `Z` can lie hours ahead, and would restore nothing without a word.
pub fn past_time(text: &str) -> Result<Timestamp, &'static str> {
    let time = time(text)?;
    let is_past = time.duration_since(Timestamp::now()).as_mins() < 1;
    is_past.then_some(time).ok_or("that is in the future; check its time zone")
}

/// What `restore` goes back to.
pub fn point(text: &str) -> Result<Point, &'static str> {
    mark_name(text).map(Point::Mark).or_else(|_| past_time(text).map(Point::Time))
}

pub fn mark_name(text: &str) -> Result<String, &'static str> {
    branch(text)?;
    time(text).err().map(|_| text.into()).ok_or("`restore --to` would take that name for a time")
}

/// In bytes. `K`, `M`, `G` and `T` count in 1024s, as does `MiB`; `MB` counts in 1000s.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = unit.chars().next().and_then(|prefix| "KMGT".find(prefix)).map_or(0, |at| at + 1);
    let step = match (power, &unit[power.min(1)..]) {
        (_, "") | (1.., "I" | "IB") => Some(1024_f64),
        (_, "B") => Some(1000.0),
        _ => None,
    };
    let bytes = number.trim().parse::<f64>().ok().zip(step);
    let bytes = bytes.map(|(number, step)| number * step.powi(power as i32));
    let bytes = bytes.filter(|bytes| (0.0..u64::MAX as f64).contains(bytes));
    bytes.map(|bytes| bytes as u64).ok_or("expected a size, such as 512MiB or 2G")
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
    fn a_size_has_binary_or_decimal_units() {
        let sizes = ["0", "12B", "1.5k", "512MiB", "2G", "3 MB"].map(size);
        assert_eq!(sizes, [0, 12, 1536, 512 << 20, 2 << 30, 3_000_000].map(Ok));
        for text in ["", "MiB", "-1", "1X", "1iB", "1é", "1e3", "inf", "99999999T"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_is_absolute_or_a_duration_ago() {
        assert_eq!(time("1970-01-01T01:00:00+01:00"), Ok(Timestamp::UNIX_EPOCH));
        for text in ["10m", "10m ago"] {
            assert_eq!(time(text).unwrap().duration_until(Timestamp::now()).as_mins(), 10);
        }
        for text in ["yesterday", "10", "-5m", "2026-01-31T09:30:00"] {
            assert!(time(text).is_err(), "{text}");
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

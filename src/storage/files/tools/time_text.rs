//! Moments as operators read and write them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// Another machine's clock may be ahead by this much.
const MAX_SKEW: Duration = Duration::from_secs(60);

/// The text is in UTC, with every digit that a row's time has, so that it can be given back as a bound.
pub fn format(time: SystemTime) -> Option<String> {
    let nanos = time.duration_since(UNIX_EPOCH).ok()?.as_nanos();
    OffsetDateTime::from_unix_timestamp_nanos(nanos.try_into().ok()?).ok()?.format(&Rfc3339).ok()
}

/// RFC 3339, or seconds since 1970.
pub fn parse(text: &str) -> Result<SystemTime, &'static str> {
    let seconds = text
        .trim()
        .parse()
        .ok()
        .and_then(|seconds| UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?));
    let written = || {
        OffsetDateTime::parse(&text.trim().replacen(' ', "T", 1), &Rfc3339)
            .ok()
            .map(SystemTime::from)
    };
    let is_past = |time: &SystemTime| {
        time.elapsed().map_or_else(|ahead| ahead.duration() < MAX_SKEW, |_| true)
    };
    if seconds.or_else(written).is_some_and(|time| !is_past(&time)) {
        return Err(
            "that is in the future; write it with its time zone, as in 2026-03-01T02:59:00Z",
        );
    }
    seconds.or_else(written).ok_or(
        "write it with its time zone, as in 2026-03-01T02:59:00Z or 2026-03-01T03:59:00+01:00",
    )
}

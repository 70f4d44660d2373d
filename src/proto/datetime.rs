//! Tarantool's datetime: MessagePack extension 4, and its text.

use time::format_description::well_known::Rfc3339;
use time::{OffsetDateTime, UtcOffset};

use super::msgpack::{EXT_DATETIME, Encode};

/// RFC 3339 has no place for a zone's name, so its number follows in brackets, as RFC 9557 allows.
const ZONE_TAG: &str = "[tzindex=";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Datetime {
    /// Since 1970, in UTC.
    pub seconds: i64,
    pub nanos: u32,
    pub offset_minutes: i16,
    /// Tarantool's number for the zone's name, or 0.
    pub zone: i16,
}

impl Datetime {
    /// `payload` is the content of the extension.
    pub fn decode(payload: &[u8]) -> Option<Self> {
        let (seconds, rest) = payload.split_first_chunk()?;
        let [a, b, c, d, e, f, g, h] =
            if rest.is_empty() { [0; 8] } else { rest.try_into().ok()? };
        Some(Self {
            seconds: i64::from_le_bytes(*seconds),
            nanos: u32::from_le_bytes([a, b, c, d]),
            offset_minutes: i16::from_le_bytes([e, f]),
            zone: i16::from_le_bytes([g, h]),
        })
    }

    pub fn encode(self, out: &mut Vec<u8>) {
        let mut payload = Vec::from(self.seconds.to_le_bytes());
        if (self.nanos, self.offset_minutes, self.zone) != (0, 0, 0) {
            payload.extend(self.nanos.to_le_bytes());
            payload.extend([self.offset_minutes, self.zone].map(i16::to_le_bytes).as_flattened());
        }
        out.ext(EXT_DATETIME, &payload);
    }

    /// Gives `None` for what RFC 3339 cannot say, such as a year past 9999.
    pub fn to_text(self) -> Option<String> {
        let offset = UtcOffset::from_whole_seconds(60 * i32::from(self.offset_minutes)).ok()?;
        let time = OffsetDateTime::from_unix_timestamp(self.seconds).ok()?;
        let time = time.replace_nanosecond(self.nanos).ok()?.checked_to_offset(offset)?;
        let text = time.format(&Rfc3339).ok()?;
        Some(if self.zone == 0 { text } else { format!("{text}{ZONE_TAG}{}]", self.zone) })
    }

    /// Reads what [`to_text`](Self::to_text) writes.
    pub fn parse(text: &str) -> Option<Self> {
        let (text, zone) = match text.split_once(ZONE_TAG) {
            Some((text, zone)) => (text, zone.strip_suffix(']')?.parse().ok()?),
            None => (text, 0),
        };
        let time = OffsetDateTime::parse(text, &Rfc3339).ok()?;
        let (seconds, offset_minutes) = (time.unix_timestamp(), time.offset().whole_minutes());
        Some(Self { seconds, nanos: time.nanosecond(), offset_minutes, zone })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::msgpack::{Reader, Token};

    #[test]
    fn its_text_keeps_the_nanoseconds_the_offset_and_the_zone() {
        for (seconds, nanos, offset_minutes, zone, text) in [
            (0, 0, 0, 0, "1970-01-01T00:00:00Z"),
            (-1, 750_000_001, 0, 0, "1969-12-31T23:59:59.750000001Z"),
            (1_700_000_000, 0, -210, 0, "2023-11-14T18:43:20-03:30"),
            (1_700_000_000, 0, 180, 947, "2023-11-15T01:13:20+03:00[tzindex=947]"),
        ] {
            let (datetime, mut bytes) = (Datetime { seconds, nanos, offset_minutes, zone }, vec![]);
            assert_eq!(datetime.to_text().as_deref(), Some(text));
            Datetime::parse(text).unwrap().encode(&mut bytes);
            let Ok(Token::Ext(_, payload)) = Reader::new(&bytes).token() else { panic!() };
            assert_eq!(Datetime::decode(payload), Some(datetime));
        }
        let far = Datetime { seconds: 1 << 40, nanos: 0, offset_minutes: 0, zone: 0 };
        assert_eq!(far.to_text(), None);
    }
}

//! Tarantool's own field types, for use in rows and keys.
//!
//! In a tuple each is a MessagePack extension. In a format for people, such as JSON, it is text, or
//! for a [`Datetime`] a number of seconds.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize, Serializer};
use serde_bytes::ByteBuf;

use super::{Error, ErrorKind};
use crate::proto;
use crate::proto::msgpack::{EXT_DATETIME, EXT_DECIMAL, EXT_UUID, Reader, Token};

/// The form in which `rmp-serde` passes an extension.
#[derive(Serialize, Deserialize)]
#[serde(rename = "_ExtStruct")]
struct Extension((i8, ByteBuf));

impl Extension {
    fn write<S: Serializer>(kind: i8, payload: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        Self((kind, ByteBuf::from(payload))).serialize(serializer)
    }

    fn read<'de, D: Deserializer<'de>, T>(
        (expected, name): (i8, &str),
        parse: impl FnOnce(&[u8]) -> Option<T>,
        deserializer: D,
    ) -> Result<T, D::Error> {
        let Self((kind, payload)) = Self::deserialize(deserializer)?;
        let value = (kind == expected).then(|| parse(&payload)).flatten();
        value.ok_or_else(|| {
            de::Error::custom(format_args!("extension {kind} is not a valid {name}"))
        })
    }
}

fn parse_text<'de, D: Deserializer<'de>, T: FromStr<Err: fmt::Display>>(
    deserializer: D,
) -> Result<T, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
}

/// A value of the type `uuid`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uuid(pub uuid::Uuid);

impl Uuid {
    /// A random one.
    pub fn random() -> Self {
        Self(uuid::Uuid::new_v4())
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Uuid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.parse()
            .map(Self)
            .map_err(|problem| Error::new(ErrorKind::Invalid, format!("not a UUID: {problem}")))
    }
}

impl Serialize for Uuid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.collect_str(self),
            false => Extension::write(EXT_UUID, self.0.as_bytes(), serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Uuid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => parse_text(deserializer),
            false => Extension::read(
                (EXT_UUID, "uuid"),
                |bytes| uuid::Uuid::from_slice(bytes).ok().map(Self),
                deserializer,
            ),
        }
    }
}

/// A value of the type `decimal`, of up to 38 digits. It converts through its text, and keeps its scale.
#[derive(Clone, Copy)]
pub struct Decimal(proto::Decimal);

impl PartialEq for Decimal {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Decimal {}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.compare(&other.0)
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Decimal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let decimal = proto::Decimal::parse(text).filter(proto::Decimal::is_portable);
        decimal.map(Self).ok_or_else(|| {
            Error::new(ErrorKind::Invalid, "not a decimal number of at most 38 digits")
        })
    }
}

impl Serialize for Decimal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return serializer.collect_str(self);
        }
        let mut encoded = Vec::new();
        self.0.encode(&mut encoded);
        let Ok(Token::Ext(kind, payload)) = Reader::new(&encoded).token() else {
            unreachable!("it is one")
        };
        Extension::write(kind, payload, serializer)
    }
}

impl<'de> Deserialize<'de> for Decimal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => parse_text(deserializer),
            false => Extension::read(
                (EXT_DECIMAL, "decimal"),
                |bytes| proto::Decimal::decode(bytes).map(Self),
                deserializer,
            ),
        }
    }
}

/// A value of the type `datetime`, as a moment. A time zone is dropped on reading, and written as UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Datetime(pub SystemTime);

impl Datetime {
    const NANOS_PER_SECOND: i128 = 1_000_000_000;

    fn nanos(self) -> i128 {
        match self.0.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        }
    }

    fn from_nanos(nanos: i128) -> Option<Self> {
        let (size, per_second) = (nanos.unsigned_abs(), Self::NANOS_PER_SECOND as u128);
        let distance =
            Duration::new((size / per_second).try_into().ok()?, (size % per_second) as u32);
        if nanos < 0 { UNIX_EPOCH.checked_sub(distance) } else { UNIX_EPOCH.checked_add(distance) }
            .map(Self)
    }

    /// Seconds, and then optionally nanoseconds and the zone, all little-endian.
    fn from_payload(payload: &[u8]) -> Option<Self> {
        let (seconds, rest) = payload.split_first_chunk()?;
        let nanos = rest.first_chunk().map_or(0, |nanos| i32::from_le_bytes(*nanos));
        Self::from_nanos(
            i128::from(i64::from_le_bytes(*seconds)) * Self::NANOS_PER_SECOND + i128::from(nanos),
        )
    }
}

impl Serialize for Datetime {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return serializer.serialize_f64(self.nanos() as f64 / Self::NANOS_PER_SECOND as f64);
        }
        let seconds = self.nanos().div_euclid(Self::NANOS_PER_SECOND) as i64;
        let nanos = self.nanos().rem_euclid(Self::NANOS_PER_SECOND) as u64;
        let payload = [seconds.to_le_bytes(), nanos.to_le_bytes()];
        Extension::write(
            EXT_DATETIME,
            payload[..1 + usize::from(nanos > 0)].as_flattened(),
            serializer,
        )
    }
}

impl<'de> Deserialize<'de> for Datetime {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return Extension::read((EXT_DATETIME, "datetime"), Self::from_payload, deserializer);
        }
        let nanos = f64::deserialize(deserializer)? * Self::NANOS_PER_SECOND as f64;
        Self::from_nanos(nanos as i128).ok_or_else(|| de::Error::custom("the time is out of range"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::typed::Tuple;

    #[test]
    fn each_is_an_extension_in_a_tuple_and_plain_in_json() {
        const ID: &str = "aaaaaaaa-0000-4000-8000-000000000001";
        let row: (Uuid, Decimal, Datetime, Datetime) = (
            ID.parse().unwrap(),
            "-2.70".parse().unwrap(),
            Datetime(UNIX_EPOCH + Duration::from_secs(1)),
            Datetime(UNIX_EPOCH - Duration::from_millis(250)),
        );
        let tuple = Tuple::encode(&row).unwrap();
        let times = r#"{"$ext": [4, "0100000000000000"]}, {"$ext": [4, "ffffffffffffffff8017b42c00000000"]}"#;
        assert_eq!(
            tuple.to_string(),
            format!(r#"[{{"$uuid": "{ID}"}}, {{"$dec": "-2.70"}}, {times}]"#)
        );
        assert_eq!(tuple.decode().ok(), Some(row));
        assert!(tuple.decode::<(Decimal,)>().is_err());

        let json = serde_json::to_string(&row).unwrap();
        assert_eq!(json, format!(r#"["{ID}","-2.70",1.0,-0.25]"#));
        assert_eq!(serde_json::from_str(&json).ok(), Some(row));
        for text in ["", "NaN", "inf", "1e99", "1,5", &"9".repeat(100)] {
            assert!(text.parse::<Decimal>().is_err(), "{text}");
        }
    }
}

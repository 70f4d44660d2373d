//! UUIDs, times and decimals, which Tarantool has types of its own for.
//!
//! A field, a key or an update's value of one of these Rust types is stored as Tarantool's, if the space's format says so.
//! The other crates need their `serde` features.
//!
//! | The field's type | Rust types |
//! |---|---|
//! | `uuid` | `uuid::Uuid`, [`Uuid`] |
//! | `datetime` | `SystemTime`, `chrono::DateTime`, `time::OffsetDateTime`, `time::UtcDateTime`, `jiff::Timestamp`, [`Datetime`] |
//! | `decimal` | `rust_decimal::Decimal`, [`Decimal`] |
//!
//! A time keeps its moment to the nanosecond, and its offset to the minute. One with an offset outside −12:00 to +14:00,
//! which Tarantool refuses, is stored as UTC. A date alone and a time in a named zone stay as serde writes them. Reading a
//! decimal that `rust_decimal` would round is an error.
//!
//! The types of this module are Tarantool's anywhere: within an array or a map, and in a space without a format too. In a
//! format for people, such as JSON, they are text.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::{self, Deserializer};
use serde::ser::Error as _;
use serde::{Deserialize, Serialize, Serializer};
use serde_bytes::ByteBuf;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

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
}

/// One of these types, in each form that it may come in.
trait Value: Sized {
    const KIND: i8;
    const NAME: &str;

    fn from_payload(payload: &[u8]) -> Option<Self>;

    fn from_text(text: &str) -> Result<Self, Error>;

    fn from_number(_: f64) -> Option<Self> {
        None
    }

    fn from_extension<E: de::Error>((kind, payload): (i8, ByteBuf)) -> Result<Self, E> {
        let value = (kind == Self::KIND).then(|| Self::from_payload(&payload)).flatten();
        value.ok_or_else(|| {
            E::custom(format_args!("extension {kind} is not a valid {}", Self::NAME))
        })
    }

    /// Within a tagged or untagged enum serde calls every format one for people, so that may hold an extension too.
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => deserializer.deserialize_any(AnyForm(PhantomData)),
            false => Self::from_extension(Extension::deserialize(deserializer)?.0),
        }
    }
}

struct AnyForm<T>(PhantomData<T>);

impl<'de, T: Value> de::Visitor<'de> for AnyForm<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a {}", T::NAME)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        T::from_text(text).map_err(E::custom)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        T::from_number(number).ok_or_else(|| E::invalid_value(de::Unexpected::Float(number), &self))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_f64(number as f64)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_f64(number as f64)
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<T, D::Error> {
        T::from_extension(Deserialize::deserialize(inner)?)
    }
}

macro_rules! deserialize {
    ($($value:ty),*) => {$(
        impl<'de> Deserialize<'de> for $value {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::read(deserializer)
            }
        }
    )*};
}
deserialize!(Uuid, Decimal, Datetime);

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

impl Value for Uuid {
    const KIND: i8 = EXT_UUID;
    const NAME: &str = "uuid";

    fn from_payload(payload: &[u8]) -> Option<Self> {
        uuid::Uuid::from_slice(payload).ok().map(Self)
    }

    fn from_text(text: &str) -> Result<Self, Error> {
        text.parse()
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
        let decimal = proto::Decimal::parse(text).filter(|it| it.fits(proto::Precision::Narrow));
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

impl Value for Decimal {
    const KIND: i8 = EXT_DECIMAL;
    const NAME: &str = "decimal";

    fn from_payload(payload: &[u8]) -> Option<Self> {
        proto::Decimal::decode(payload).map(Self)
    }

    fn from_text(text: &str) -> Result<Self, Error> {
        text.parse()
    }
}

/// A value of the type `datetime`, as a moment. A time zone is dropped on reading, and written as UTC.
///
/// Its text is that of RFC 3339. From JSON it also reads a number of seconds since 1970.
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
}

impl Value for Datetime {
    const KIND: i8 = EXT_DATETIME;
    const NAME: &str = "datetime";

    fn from_text(text: &str) -> Result<Self, Error> {
        let time = OffsetDateTime::parse(text, &Rfc3339).map_err(|problem| {
            Error::new(
                ErrorKind::Invalid,
                format!("not a time such as 2026-03-01T02:59:00Z: {problem}"),
            )
        })?;
        Ok(Self(time.into()))
    }

    /// Seconds, by the digits that were written, which the float only comes close to.
    fn from_number(seconds: f64) -> Option<Self> {
        let text = seconds.to_string();
        let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
        Self::from_nanos(format!("{whole}{fraction:0<9.9}").parse().ok()?)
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
            let time = OffsetDateTime::from_unix_timestamp_nanos(self.nanos())
                .map_err(S::Error::custom)?;
            return serializer.serialize_str(&time.format(&Rfc3339).map_err(S::Error::custom)?);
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
        let times =
            r#"{"$datetime": "1970-01-01T00:00:01Z"}, {"$datetime": "1969-12-31T23:59:59.75Z"}"#;
        assert_eq!(
            tuple.to_string(),
            format!(r#"[{{"$uuid": "{ID}"}}, {{"$dec": "-2.70"}}, {times}]"#)
        );
        assert_eq!(tuple.decode().ok(), Some(row));
        assert!(tuple.decode::<(Decimal,)>().is_err());

        let json = serde_json::to_string(&row).unwrap();
        assert_eq!(
            json,
            format!(r#"["{ID}","-2.70","1970-01-01T00:00:01Z","1969-12-31T23:59:59.75Z"]"#)
        );
        assert_eq!(serde_json::from_str("[1, -0.25]").ok(), Some((row.2, row.3)));
        assert_eq!(serde_json::from_str(&json).ok(), Some(row));
        for text in ["", "NaN", "inf", "1e99", "1,5", &"9".repeat(100)] {
            assert!(text.parse::<Decimal>().is_err(), "{text}");
        }
    }
}

//! Other crates' UUIDs, times and decimals as Tarantool's own types.
//!
//! serde shows such a value only as bytes, text or numbers. So it is written as its field's type says, and read as its
//! Rust type asks. In a field of another type it keeps serde's form.

use std::borrow::Cow;

use rmp_serde::decode::Error;
use serde::de::value::SeqDeserializer;
use serde::de::{Error as _, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use time::format_description::well_known::Rfc3339;
use time::{Date, OffsetDateTime, Time, UtcOffset};

use super::name_of;
use crate::proto::msgpack::{
    self, EXT_DATETIME, EXT_DECIMAL, EXT_UUID, Encode, Reader, Token, encoded,
};
use crate::proto::{Decimal, Precision};
use crate::storage::schema::FieldDef;
use crate::storage::{FieldType, Part};

/// The `time` crate writes a moment as so many numbers, and one in UTC as the first six of them.
const TIME_LEN: usize = 9;
const UTC_TIME_LEN: usize = 6;
/// Tarantool refuses other offsets, in minutes.
const OFFSETS: std::ops::RangeInclusive<i16> = -12 * 60..=14 * 60;

/// Gives `value` as a field of this type holds it. One that does not convert is left for the format to refuse.
#[inline]
pub fn native(value: &[u8], kind: FieldType) -> Cow<'_, [u8]> {
    let converted = match kind.unsized_form() {
        FieldType::Uuid => {
            uuid_of(value).map(|uuid| encoded(|out| out.ext(EXT_UUID, uuid.as_bytes())))
        }
        FieldType::Decimal => decimal_of(value).map(|decimal| {
            let mut out = Vec::new();
            decimal.encode(&mut out);
            out
        }),
        FieldType::Datetime => time_of(value).map(encode_time),
        _ => None,
    };
    converted.map_or(value.into(), Cow::Owned)
}

/// Does the same for each part of a key.
#[inline]
pub fn native_key<'a>(key: &'a [u8], parts: &[Part]) -> Cow<'a, [u8]> {
    let converts = |part: &Part| {
        matches!(
            part.kind.unsized_form(),
            FieldType::Uuid | FieldType::Decimal | FieldType::Datetime
        )
    };
    if !parts.iter().any(converts) {
        return key.into();
    }
    // A lone value of the `time` crate looks like a key of several parts.
    if parts[0].kind == FieldType::Datetime
        && let Some(time) = time_of(key)
    {
        return encoded(|out| out.array(1).raw(&encode_time(time)));
    }
    let kinds = parts.iter().map(|part| part.kind).chain(std::iter::repeat(FieldType::Any));
    let values = Vec::from_iter(msgpack::items(key).zip(kinds).map(|(it, kind)| native(it, kind)));
    encoded(|out| out.array(values.len()).raw(&values.concat()))
}

/// Does the same for the operations of an update that assign or add to a whole field.
pub fn native_operations<'a>(list: &'a [u8], format: &[FieldDef]) -> Cow<'a, [u8]> {
    let converted = |operation: &[u8]| {
        let mut reader = Reader::new(operation);
        reader.array().ok()?;
        matches!(reader.text().ok()?, "=" | "!" | "+" | "-").then_some(())?;
        let field = match reader.token().ok()? {
            Token::Uint(at) => format.get(usize::try_from(at).ok()?),
            Token::Str(name) => format.iter().find(|field| field.name.as_bytes() == name),
            _ => None,
        };
        let Cow::Owned(value) = native(reader.rest(), field?.kind) else { return None };
        Some([&operation[..operation.len() - reader.rest().len()], &value].concat())
    };
    if msgpack::items(list).all(|operation| converted(operation).is_none()) {
        return list.into();
    }
    let list =
        Vec::from_iter(msgpack::items(list).map(|it| converted(it).unwrap_or_else(|| it.into())));
    encoded(|out| out.array(list.len()).raw(&list.concat()))
}

fn uuid_of(value: &[u8]) -> Option<uuid::Uuid> {
    match Reader::new(value).token().ok()? {
        Token::Bin(bytes) => uuid::Uuid::from_slice(bytes).ok(),
        Token::Str(text) => uuid::Uuid::try_parse_ascii(text).ok(),
        _ => None,
    }
}

fn decimal_of(value: &[u8]) -> Option<Decimal> {
    let decimal = match Reader::new(value).token().ok()? {
        Token::Str(text) => Decimal::parse(str::from_utf8(text).ok()?),
        Token::Uint(number) => Decimal::parse(&number.to_string()),
        Token::Int(number) => Decimal::parse(&number.to_string()),
        Token::F64(number) => Decimal::parse(&number.to_string()),
        _ => None,
    };
    decimal.filter(|decimal| decimal.fits(Precision::Narrow))
}

/// `rust_decimal` holds 96 bits and 28 places, and silently rounds a text that has more.
fn would_be_rounded(decimal: Decimal) -> bool {
    let text = decimal.to_string();
    let digits =
        String::from_iter(text.chars().take_while(|c| *c != 'E').filter(char::is_ascii_digit));
    let significand = format!("0{}", digits.trim_end_matches('0')).parse::<u128>();
    !(significand.is_ok_and(|it| it < 1 << 96) && decimal.fits_fixed_point(u8::MAX, 28))
}

fn time_of(value: &[u8]) -> Option<OffsetDateTime> {
    let of_numbers = |(year, day, hour, minute, second, nanosecond)| {
        let time = Time::from_hms_nano(hour, minute, second, nanosecond).ok()?;
        Some(Date::from_ordinal_date(year, day).ok()?.with_time(time))
    };
    match Reader::new(value).token().ok()? {
        Token::Str(text) => OffsetDateTime::parse(str::from_utf8(text).ok()?, &Rfc3339).ok(),
        Token::Map(_) => {
            let time: std::time::SystemTime = msgpack::deserialize(value).ok()?;
            let age = time.duration_since(std::time::UNIX_EPOCH).ok()?;
            OffsetDateTime::UNIX_EPOCH.checked_add(age.try_into().ok()?)
        }
        Token::Array(len) if len as usize == UTC_TIME_LEN => {
            Some(of_numbers(msgpack::deserialize(value).ok()?)?.assume_utc())
        }
        Token::Array(len) if len as usize == TIME_LEN => {
            let (year, day, hour, minute, second, nanosecond, hours, minutes, seconds) =
                msgpack::deserialize(value).ok()?;
            let offset = UtcOffset::from_hms(hours, minutes, seconds).ok()?;
            Some(of_numbers((year, day, hour, minute, second, nanosecond))?.assume_offset(offset))
        }
        _ => None,
    }
}

/// The payload is seconds, and unless they are zero, nanoseconds, the offset and the zone. All are little-endian.
fn encode_time(time: OffsetDateTime) -> Vec<u8> {
    let offset = Some(time.offset().whole_minutes()).filter(|it| OFFSETS.contains(it)).unwrap_or(0);
    let mut payload = time.unix_timestamp().to_le_bytes().to_vec();
    if time.nanosecond() != 0 || offset != 0 {
        payload.extend(
            [&time.nanosecond().to_le_bytes()[..], &offset.to_le_bytes(), &[0; 2]].concat(),
        );
    }
    encoded(|out| out.ext(EXT_DATETIME, &payload))
}

fn decode_time(payload: &[u8]) -> Option<OffsetDateTime> {
    let (seconds, rest) = payload.split_first_chunk()?;
    let [a, b, c, d, e, f] = rest.first_chunk().copied().unwrap_or_default();
    let offset = UtcOffset::from_whole_seconds(60 * i32::from(i16::from_le_bytes([e, f]))).ok()?;
    let time = OffsetDateTime::from_unix_timestamp(i64::from_le_bytes(*seconds)).ok()?;
    time.replace_nanosecond(u32::from_le_bytes([a, b, c, d])).ok()?.checked_to_offset(offset)
}

/// A whole value that is an extension, for serde to read.
#[derive(Clone, Copy)]
pub struct Extension<'a> {
    value: &'a [u8],
    kind: i8,
    payload: &'a [u8],
}

impl<'a> Extension<'a> {
    #[inline]
    pub fn of(value: &'a [u8]) -> Option<Self> {
        let [0xc7..=0xc9 | 0xd4..=0xd8, ..] = value else { return None };
        let Ok(Token::Ext(kind, payload)) = Reader::new(value).token() else { return None };
        Some(Self { value, kind, payload })
    }

    /// The visitor gets the form that `rmp-serde` gives an extension.
    fn plain<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        msgpack::deserializer(self.value).deserialize_any(visitor)
    }

    fn time(self) -> Result<OffsetDateTime, Error> {
        decode_time(self.payload).ok_or_else(|| Error::custom("the time is beyond the year 9999"))
    }

    fn decimal(self) -> Option<Decimal> {
        (self.kind == EXT_DECIMAL).then(|| Decimal::decode(self.payload))?
    }
}

fn visit_numbers<'de, V: Visitor<'de>>(numbers: &[i64], visitor: V) -> Result<V::Value, Error> {
    visitor.visit_seq(SeqDeserializer::new(numbers.iter().copied()))
}

impl<'de> Deserializer<'de> for Extension<'de> {
    type Error = Error;

    /// The decimal crates do not say which form they want.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.kind == EXT_DECIMAL && name_of::<V::Value>().1.ends_with("Decimal") {
            true => self.deserialize_str(visitor),
            false => self.plain(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let text = match self.kind {
            EXT_UUID => uuid::Uuid::from_slice(self.payload).ok().map(|uuid| uuid.to_string()),
            EXT_DATETIME => Some(self.time()?.format(&Rfc3339).map_err(Error::custom)?),
            _ => match self.decimal() {
                Some(decimal)
                    if name_of::<V::Value>().0 == "rust_decimal" && would_be_rounded(decimal) =>
                {
                    return Err(Error::custom(format_args!(
                        "rust_decimal would round {decimal}; read it as lycosa::values::Decimal"
                    )));
                }
                decimal => decimal.map(|decimal| decimal.to_string()),
            },
        };
        match text {
            Some(text) => visitor.visit_string(text),
            None => self.plain(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.kind == EXT_UUID {
            visitor.visit_borrowed_bytes(self.payload)
        } else {
            self.plain(visitor)
        }
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.decimal().and_then(|decimal| decimal.to_string().parse().ok()) {
            Some(number) => visitor.visit_f64(number),
            None => self.plain(visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        let time = match (self.kind, len) {
            (EXT_DATETIME, TIME_LEN) => self.time()?,
            (EXT_DATETIME, UTC_TIME_LEN) => self.time()?.to_offset(UtcOffset::UTC),
            _ => return self.plain(visitor),
        };
        let (hours, minutes, seconds) = time.offset().as_hms();
        let numbers: [i64; TIME_LEN] = [
            time.year().into(),
            time.ordinal().into(),
            time.hour().into(),
            time.minute().into(),
            time.second().into(),
            time.nanosecond().into(),
            hours.into(),
            minutes.into(),
            seconds.into(),
        ];
        visit_numbers(&numbers[..len], visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if (self.kind, name) != (EXT_DATETIME, "SystemTime") {
            return self.plain(visitor);
        }
        let time = self.time()?;
        visit_numbers(&[time.unix_timestamp(), time.nanosecond().into()], visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match name {
            rmp_serde::MSGPACK_EXT_STRUCT_NAME => {
                msgpack::deserializer(self.value).deserialize_newtype_struct(name, visitor)
            }
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 char byte_buf unit unit_struct seq tuple_struct map enum identifier
    }
}

//! From the JSON that `lycosa export` writes back to MessagePack.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::proto::msgpack::{self, EXT_UUID, Encode, NIL, Preview, Reader, encoded};
use crate::proto::{Datetime, Decimal, Precision, check_values_of};

/// A JSON value, as MessagePack. The entries of an object keep their order, which a `serde_json::Value` would not.
pub struct Encoded(pub Vec<u8>);

/// Reads one JSON value, with the tags of `lycosa export`.
pub fn encode_json(text: &str) -> Result<Vec<u8>, serde_json::Error> {
    serde_json::from_str(&with_exact_integers(text)).map(|Encoded(value)| value)
}

/// The parser's position counts from the start of the value, which the caller names instead.
pub fn cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause).to_owned()
}

/// `text` with a `$dec` for each number whose whole part the parser would round, and that has no exponent.
pub fn with_exact_integers(text: &str) -> Cow<'_, str> {
    const FEWEST_DIGITS: usize = 16;
    if !text.split(|c: char| !c.is_ascii_digit()).any(|digits| digits.len() >= FEWEST_DIGITS) {
        return text.into();
    }
    let (mut exact, mut rest) = (String::new(), text);
    while let Some(start) = rest.find(|c: char| c == '"' || c == '-' || c.is_ascii_digit()) {
        exact += &rest[..start];
        rest = &rest[start..];
        let Ok((value, after)) = split_value(rest) else { break };
        rest = after;
        let is_rounded = match value.split_once('.') {
            _ if value.contains(['"', 'e', 'E']) => false,
            None => value.parse::<i64>().is_err() && value.parse::<u64>().is_err(),
            Some((whole, _)) => {
                let float = value.parse::<f64>().unwrap_or_default();
                whole.len() >= FEWEST_DIGITS && float.trunc().to_string() != whole
            }
        };
        match is_rounded {
            true => exact += &format!(r#"{{"$dec": "{value}"}}"#),
            false => exact += value,
        }
    }
    (exact + rest).into()
}

/// The text of the first value in `text`, and all that follows it.
pub fn split_value(text: &str) -> Result<(&str, &str), serde_json::Error> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<de::IgnoredAny>();
    values.next().transpose()?;
    let (value, rest) = text.split_at(values.byte_offset());
    Ok((value.trim_start(), rest))
}

/// The text of each item of a valid array, or of each key and value of an object. A number so keeps all its digits.
pub fn members(container: &str) -> impl Iterator<Item = &str> {
    let mut rest = container;
    std::iter::from_fn(move || {
        let member;
        (member, rest) = split_value(rest.trim_start().strip_prefix(['[', '{', ',', ':'])?).ok()?;
        Some(member)
    })
}

impl<'a> Deserialize<'a> for Encoded {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Transcoder).map(Self)
    }
}

struct Transcoder;

impl<'a> Visitor<'a> for Transcoder {
    type Value = Vec<u8>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Vec<u8>, E> {
        Ok(NIL.into())
    }

    fn visit_bool<E>(self, value: bool) -> Result<Vec<u8>, E> {
        Ok(encoded(|out| out.bool(value)))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Vec<u8>, E> {
        Ok(encoded(|out| out.uint(value)))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Vec<u8>, E> {
        Ok(encoded(|out| out.int(value)))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Vec<u8>, E> {
        Ok(encoded(|out| out.f64(value)))
    }

    fn visit_str<E>(self, value: &str) -> Result<Vec<u8>, E> {
        Ok(encoded(|out| out.str(value)))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<Vec<u8>, A::Error> {
        let (mut count, mut content) = (0, Vec::new());
        while let Some(Encoded(item)) = items.next_element()? {
            count += 1;
            content.extend(item);
        }
        Ok(encoded(|out| out.array(count).raw(&content)))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut entries: A) -> Result<Vec<u8>, A::Error> {
        let entries: Vec<(String, Encoded)> =
            std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>()?;
        match &entries[..] {
            [(tag, Encoded(value))] if tag.starts_with('$') => untagged(tag, value).ok_or_else(|| {
                de::Error::custom(format_args!("{} cannot be read as {tag:?}; the tags are $dec, $uuid, $datetime, $bin, $ext, $f64, $map and $raw", Preview(value)))
            }),
            _ => Ok(encoded(|out| entries.iter().fold(out.map(entries.len()), |out, (key, value)| out.str(key).raw(&value.0)))),
        }
    }
}

fn untagged(tag: &str, value: &[u8]) -> Option<Vec<u8>> {
    let (text, mut out) = (Reader::new(value).text().ok(), Vec::new());
    match tag {
        "$dec" => Decimal::parse(text?)?.encode(&mut out),
        "$uuid" => _ = out.ext(EXT_UUID, text?.parse::<uuid::Uuid>().ok()?.as_bytes()),
        "$datetime" => Datetime::parse(text?)?.encode(&mut out),
        "$bin" => _ = out.bin(&hex::decode(text?).ok()?),
        "$f64" => _ = out.f64(text?.parse().ok()?),
        "$raw" => out = from_hex(text?)?,
        "$ext" => {
            let (kind, payload): (i8, &str) = msgpack::deserialize(value).ok()?;
            out.ext(kind, &hex::decode(payload).ok()?);
        }
        "$map" => {
            out.map(Reader::new(value).array().ok()? as usize);
            for pair in msgpack::items(value) {
                let mut pair = Reader::new(pair);
                pair.array().ok().filter(|len| *len == 2)?;
                out.raw(pair.rest());
            }
        }
        _ => return None,
    }
    Some(out)
}

/// Returns `None` unless it is exactly one value.
pub fn from_hex(text: &str) -> Option<Vec<u8>> {
    let bytes = hex::decode(text).ok()?;
    (Reader::new(&bytes).value().ok()?.len() == bytes.len()
        && check_values_of(&bytes, Precision::Wide).is_ok())
    .then_some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_export_writes_is_read_back_as_the_same_value() {
        let text = r#"[1, -2, 2.0, 0.1, 2.2250738585072011e-308, "a\n", null, true, {"z": 1, "a": []}, {"$dec": "1.50"}, {"$uuid": "00000000-0000-4000-8000-000000000001"}, {"$datetime": "2026-03-01T03:59:00.5+01:00"}, {"$bin": "00ff"}, {"$ext": [9, "01"]}, {"$f64": "-inf"}, {"$map": [[1, 2], ["$x", 3]]}, {"$raw": "a1ff"}]"#;
        assert_eq!(
            crate::admin::show(&encode_json(text).unwrap()),
            text.replace("072011e", "07201e")
        );
        let long = r#"[123456789012345678901234, -9223372036854775809, 18446744073709551615, "a\" 123456789012345678901234", 1.0000000000000000000001, 12345678901234567890123.45]"#;
        assert_eq!(
            crate::admin::show(&encode_json(long).unwrap()),
            r#"[{"$dec": "123456789012345678901234"}, {"$dec": "-9223372036854775809"}, 18446744073709551615, "a\" 123456789012345678901234", 1.0, {"$dec": "12345678901234567890123.45"}]"#
        );
        for bad in [
            r#"{"$dec": "x"}"#,
            r#"{"$raw": "92"}"#,
            r#"{"$raw": "0101"}"#,
            r#"{"$map": [[1]]}"#,
            r#"{"$nope": 1}"#,
        ] {
            assert!(encode_json(bad).is_err(), "{bad}");
        }
    }
}

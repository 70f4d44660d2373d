//! From a key to its bucket. vshard hashes a key as Lua sees it, so the inputs are Lua's forms of it.

use std::io::Write;

use time::{Duration, OffsetDateTime};

use crate::proto::msgpack::{
    self, EXT_DATETIME, EXT_DECIMAL, EXT_UUID, Encode, NIL, Preview, Reader, Token,
};
use crate::proto::vshard::{BucketId, misuse};
use crate::proto::{Decimal, Result};

/// The digits that Lua prints of a number.
const PRECISION: usize = 14;
/// From here on it decodes an integer as one of C's, which it prints with a suffix.
const WIDE: u64 = 10u64.pow(PRECISION as u32);

#[derive(Debug, Clone, Copy)]
pub enum Hash {
    /// `bucket_id_strcrc32`.
    OfText,
    /// `bucket_id_mpcrc32`.
    OfMessagePack,
}

impl Hash {
    pub fn bucket(self, key: &[u8], bucket_count: u32) -> Result<BucketId> {
        // vshard leaves out the CRC's final inversion.
        Ok(BucketId(!crc32c::crc32c(&self.input(key)?) % bucket_count + 1))
    }

    /// An index takes some values for equal whose texts differ. This is true of just one of them.
    pub fn is_sole_form(value: &[u8]) -> bool {
        let is_narrow = |number: f64| {
            number.fract() != 0.0 || !(WIDE as f64..2f64.powi(64)).contains(&number.abs())
        };
        match Reader::new(value).token() {
            Ok(Token::F32(number)) => is_narrow(number.into()),
            Ok(Token::F64(number)) => is_narrow(number),
            Ok(Token::Ext(EXT_DECIMAL, bytes)) => {
                let text = Decimal::decode(bytes).map(|it| it.to_plain_text()).unwrap_or_default();
                !(text.contains('.') && text.ends_with('0')) && text != "-0"
            }
            // Its offset and its zone are in the last four bytes of the long form.
            Ok(Token::Ext(EXT_DATETIME, bytes)) => bytes.iter().skip(12).all(|byte| *byte == 0),
            _ => true,
        }
    }

    fn input(self, key: &[u8]) -> Result<Vec<u8>> {
        let parts: smallvec::SmallVec<[_; 4]> = match Reader::new(key).token()? {
            Token::Nil => return Err(misuse("a sharding key cannot be nil")),
            Token::Array(_) => msgpack::items(key).collect(),
            Token::Map(_) => numbered(key).into(),
            _ => smallvec::smallvec![key],
        };
        let mut input = Vec::with_capacity(key.len() + 20);
        for part in parts {
            match (self, Reader::new(part).token()?) {
                (_, Token::Str(text)) => input.extend(text),
                (Self::OfMessagePack, _) => put_shortest(part, &mut input)?,
                (Self::OfText, token) => put_text(token, &mut input).ok_or_else(|| {
                    misuse(format_args!(
                        "{} has no stable text; use bucket_id_mpcrc32",
                        Preview(part)
                    ))
                })?,
            }
        }
        Ok(input)
    }
}

/// The values under the keys 1, 2 and so on, up to the first that is missing.
fn numbered(map: &[u8]) -> Vec<&[u8]> {
    let pairs = msgpack::pairs(map)
        .filter_map(|(key, value)| Some((Reader::new(key).uint::<u64>().ok()?, value)));
    let values: std::collections::HashMap<_, _> = pairs.collect();
    (1..).map_while(|number| values.get(&number).copied()).collect()
}

fn put_shortest(value: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let mut reader = Reader::new(value);
    while !reader.rest().is_empty() {
        match reader.token()? {
            Token::Nil => out.raw(NIL),
            Token::Bool(flag) => out.bool(flag),
            Token::Uint(number) => out.uint(number),
            Token::Int(number) => out.int(number),
            Token::F32(number) => put_number(number.into(), out),
            Token::F64(number) => put_number(number, out),
            Token::Str(text) => out.str(text),
            Token::Bin(bytes) => out.bin(bytes),
            Token::Ext(kind, payload) => out.ext(kind, payload),
            Token::Array(len) => out.array(len as usize),
            Token::Map(len) => out.map(len as usize),
        };
    }
    Ok(())
}

fn put_number(number: f64, out: &mut Vec<u8>) -> &mut Vec<u8> {
    match number {
        _ if number.is_nan() => out.f64(f64::from_bits(0xfff8 << 48)),
        _ if number.fract() != 0.0 || !(-2f64.powi(63)..2f64.powi(64)).contains(&number) => {
            out.f64(number)
        }
        0.0.. => out.uint(number as u64),
        _ => out.int(number as i64),
    }
}

fn put_text(token: Token, out: &mut Vec<u8>) -> Option<()> {
    match token {
        Token::Str(bytes) | Token::Bin(bytes) => out.write_all(bytes),
        Token::Nil => write!(out, "cdata<void *>: NULL"),
        Token::Bool(flag) => write!(out, "{flag}"),
        Token::Uint(number) => write!(out, "{number}{}", if number < WIDE { "" } else { "ULL" }),
        Token::Int(number) => {
            write!(out, "{number}{}", if number.unsigned_abs() < WIDE { "" } else { "LL" })
        }
        Token::F32(number) => write!(out, "{}", number_text(number.into())),
        Token::F64(number) => write!(out, "{}", number_text(number)),
        Token::Ext(EXT_UUID, bytes) => write!(out, "{}", uuid::Uuid::from_slice(bytes).ok()?),
        Token::Ext(EXT_DECIMAL, bytes) => {
            write!(out, "{}", Decimal::decode(bytes)?.to_plain_text())
        }
        Token::Ext(EXT_DATETIME, bytes) => write!(out, "{}", datetime_text(bytes)?),
        Token::Ext(..) | Token::Array(_) | Token::Map(_) => return None,
    }
    .ok()
}

/// Prints as C's `%.14g` does, but rounds a tie away from zero.
fn number_text(number: f64) -> String {
    if !number.is_finite() || number == 0.0 {
        return number.to_string().to_lowercase();
    }
    // No double has more digits than this, so nothing is rounded yet.
    let exact = format!("{:.767e}", number.abs()).replace('.', "");
    let (digits, exponent) = exact.split_once('e').expect("it was formatted with one");
    let leading =
        digits.bytes().take(PRECISION + 1).fold(0, |sum, digit| 10 * sum + u64::from(digit - b'0'));
    let digits = ((leading + 5) / 10).to_string();
    let exponent =
        exponent.parse::<i32>().expect("it is a number") + i32::from(digits.len() > PRECISION);
    let (sign, digits) = (if number < 0.0 { "-" } else { "" }, digits.trim_end_matches('0'));
    let with_point = |whole: usize| match digits.split_at_checked(whole) {
        Some((whole, fraction)) if !fraction.is_empty() => format!("{whole}.{fraction}"),
        _ => format!("{digits:0<whole$}"),
    };
    match exponent {
        -4..0 => format!("{sign}0.{}{digits}", "0".repeat(exponent.unsigned_abs() as usize - 1)),
        0.. if exponent < PRECISION as i32 => {
            format!("{sign}{}", with_point(exponent as usize + 1))
        }
        _ => format!("{sign}{}e{exponent:+03}", with_point(1)),
    }
}

/// Returns `None` for one with a named zone, or a year of five digits.
fn datetime_text(payload: &[u8]) -> Option<String> {
    let (seconds, rest) = payload.split_first_chunk()?;
    let [a, b, c, d, e, f, 0, 0] = rest.try_into().unwrap_or([0; 8]) else { return None };
    let (nanos, offset) = (u32::from_le_bytes([a, b, c, d]), i16::from_le_bytes([e, f]));
    let local = OffsetDateTime::from_unix_timestamp(i64::from_le_bytes(*seconds)).ok()?;
    let local = local.checked_add(Duration::minutes(offset.into()))?;
    let ((year, month, day), (hour, minute, second)) = (local.to_calendar_date(), local.to_hms());
    let fraction = format!(".{nanos:09}");
    let fraction = fraction.trim_end_matches("000").trim_end_matches('.');
    let zone = match (offset.signum(), offset.unsigned_abs()) {
        (0, _) => "Z".into(),
        (sign, minutes) => {
            format!("{}{:02}{:02}", if sign < 0 { '-' } else { '+' }, minutes / 60, minutes % 60)
        }
    };
    Some(format!(
        "{year:04}-{:02}-{day:02}T{hour:02}:{minute:02}:{second:02}{fraction}{zone}",
        month as u8
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::Value as Json;

    use super::*;

    fn text_of(key: &str) -> Option<String> {
        Hash::OfText
            .input(&hex::decode(key).unwrap())
            .ok()
            .map(|text| String::from_utf8(text).unwrap())
    }

    #[test]
    fn the_crc_has_no_final_inversion() {
        assert_eq!(Hash::OfText.bucket(b"\xa9123456789", 3000), Ok(BucketId(541)));
    }

    #[test]
    fn numbers_and_times_have_the_text_that_tarantool_gives_them() {
        let numbers = [-1234567890123.25, 99999999999999.5, 0.00012, 1e-5, 1200.0, -0.0, f64::NAN];
        let texts = ["-1234567890123.3", "1e+14", "0.00012", "1e-05", "1200", "-0", "nan"];
        assert_eq!(numbers.map(number_text), texts);
        for (key, text) in [
            ("d80400e10b5e00000000000e270700000000", Some("2020-01-01T00:00:00.120Z")),
            ("d80418f60b5e0000000000000000a6ff0000", Some("2020-01-01T00:00:00-0130")),
            ("d7040031247df1ffffff", Some("-005-01-01T00:00:00Z")),
            ("d804d0b60b5e0000000000000000b400b303", None),
            ("919101", None),
            ("c0", None),
        ] {
            assert_eq!(text_of(key).as_deref(), text);
        }
    }

    #[test]
    #[ignore = "needs ../shared"]
    fn every_recorded_key_falls_into_the_bucket_that_vshard_gave_it() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/fixtures/sharding/hashes.jsonl");
        let vectors = std::fs::read_to_string(path).unwrap();
        for vector in vectors.lines().map(|line| line.parse::<Json>().unwrap()) {
            let key = hex::decode(vector["key"].as_str().unwrap()).unwrap();
            for (hash, name) in [(Hash::OfText, "strcrc32"), (Hash::OfMessagePack, "mpcrc32")] {
                let bucket = hash.bucket(&key, 3000).ok().map(|bucket| bucket.0.into());
                assert_eq!(bucket, vector[name].as_u64(), "{name} of {vector}");
            }
        }
        assert_eq!(vectors.lines().count(), 300);
    }
}

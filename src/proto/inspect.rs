//! The checks on a client's request that rows from a log are spared.

use super::msgpack::{
    self, EXT_DATETIME, EXT_DECIMAL, EXT_ERROR, EXT_INTERVAL, EXT_TUPLE, EXT_UUID, Malformed,
    Reader, Token,
};
use super::{Code, Decimal, Error, Precision, Result};

/// Tarantool counts the days from the year 1 in 32 bits.
const SECONDS: std::ops::RangeInclusive<i64> =
    (i32::MIN as i64 - 719_163) * 86_400..=(i32::MAX as i64 - 719_163) * 86_400;

/// How deep arrays and maps may nest in a request.
pub const MAX_DEPTH: usize = 1000;

/// The bytes of the next value, if it and the extensions in it are well formed. For a body that is too
/// short to nest deeply, reading each value so spares it a pass through [`check_values`].
#[inline(always)]
pub fn checked_value<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8], Malformed> {
    reader.value_with(|kind, payload| is_well_formed(kind, payload, Precision::Narrow))
}

/// Checks the nesting of `body`, and the content of every extension that Tarantool knows. A peer
/// of that kind would refuse a row with a malformed one.
pub fn check_values(body: &[u8]) -> Result<()> {
    check_values_of(body, Precision::Narrow)
}

pub fn check_values_of(body: &[u8], precision: Precision) -> Result<()> {
    let mut reader = Reader::new(body);
    // How many values each enclosing container still has, but for the innermost.
    let (mut outer, mut left) = (Vec::new(), u64::from(!body.is_empty()));
    loop {
        while left == 0 {
            let Some(rest) = outer.pop() else { return Ok(()) };
            left = rest;
        }
        left -= 1;
        let inner = match reader.token()? {
            Token::Array(len) => u64::from(len),
            Token::Map(len) => 2 * u64::from(len),
            Token::Ext(kind, payload) if !is_well_formed(kind, payload, precision) => {
                return Err(bad_extension(kind));
            }
            _ => continue,
        };
        if outer.len() < MAX_DEPTH {
            outer.push(std::mem::replace(&mut left, inner));
        } else {
            return Err(Code::INVALID_MSGPACK.error(format!(
                "Invalid MsgPack - values nest deeper than the limit of {MAX_DEPTH}"
            )));
        }
    }
}

#[cold]
fn bad_extension(kind: i8) -> Error {
    let problem = match kind {
        EXT_DECIMAL => "a decimal is malformed, or has more digits than any Tarantool takes",
        EXT_DATETIME => {
            "a datetime is malformed or out of range; it has 8 or 16 bytes, and its epoch must be in seconds"
        }
        _ => "an extension is malformed",
    };
    Error::invalid_msgpack(&format!("packet body: {problem}"))
}

fn is_well_formed(kind: i8, payload: &[u8], precision: Precision) -> bool {
    match kind {
        EXT_DECIMAL => Decimal::decode(payload).is_some_and(|decimal| decimal.fits(precision)),
        EXT_UUID => payload.len() == 16,
        EXT_DATETIME => is_datetime(payload),
        EXT_INTERVAL => is_interval(payload),
        EXT_ERROR | EXT_TUPLE => is_container(kind, payload, precision),
        _ => true,
    }
}

/// The seconds, and maybe the nanoseconds, the offset in minutes and the number of a time zone.
fn is_datetime(payload: &[u8]) -> bool {
    let Some((seconds, rest)) = payload.split_first_chunk() else { return false };
    SECONDS.contains(&i64::from_le_bytes(*seconds))
        && match *rest {
            [] => true,
            [a, b, c, d, e, f, g, h] => {
                (0..2_000_000_000).contains(&i32::from_le_bytes([a, b, c, d]))
                    && (-12 * 60..=14 * 60).contains(&i16::from_le_bytes([e, f]))
                    && (0..=1024).contains(&i16::from_le_bytes([g, h]))
            }
            _ => false,
        }
}

/// An error or a tuple. Neither may hold another such extension, which bounds the depth.
#[cold]
fn is_container(kind: i8, payload: &[u8], precision: Precision) -> bool {
    let mut reader = Reader::new(payload);
    let has_format = kind == EXT_ERROR || reader.uint::<u32>().is_ok();
    let is_plain = |kind, payload: &[u8]| {
        !matches!(kind, EXT_ERROR | EXT_TUPLE) && is_well_formed(kind, payload, precision)
    };
    let Ok(value) = reader.value_with(is_plain) else { return false };
    has_format
        && reader.rest().is_empty()
        && if kind == EXT_ERROR { is_error(value) } else { Reader::new(value).array().is_ok() }
}

/// An error has a stack of maps under key 0, each with at least a type, a file and a message.
fn is_error(error: &[u8]) -> bool {
    let number = |key| Reader::new(key).uint::<u64>().ok();
    let is_entry = |entry| {
        let is_typed = |(key, value)| match (number(key), Reader::new(value).token()) {
            (Some(0 | 1 | 3), token) => matches!(token, Ok(Token::Str(_))),
            (Some(2 | 4 | 5), token) => matches!(token, Ok(Token::Uint(_))),
            (Some(6), token) => {
                matches!(token, Ok(Token::Map(_)))
                    && msgpack::pairs(value).all(|(name, _)| Reader::new(name).text().is_ok())
            }
            (key, _) => key.is_some(),
        };
        let has = |wanted| msgpack::pairs(entry).any(|(key, _)| number(key) == Some(wanted));
        msgpack::pairs(entry).all(is_typed) && [0, 1, 3].into_iter().all(has)
    };
    let mut pairs = msgpack::pairs(error);
    let is_stack = |(key, stack)| {
        number(key) == Some(0)
            && msgpack::items(stack).next().is_some()
            && msgpack::items(stack).all(is_entry)
    };
    pairs.next().is_some_and(is_stack) && pairs.next().is_none()
}

/// A count, then that many pairs of a field from 0 to 8 and an integer.
fn is_interval(payload: &[u8]) -> bool {
    let Some((count, pairs)) = payload.split_first() else { return false };
    let mut reader = Reader::new(pairs);
    let mut is_pair = |_| {
        // Tarantool reads the field as one byte, and the last is one of three ways to end a month.
        let is_short = reader.rest().first().is_some_and(|field| *field <= 8);
        match (reader.token(), reader.token()) {
            (Ok(Token::Uint(8)), Ok(Token::Uint(way))) => is_short && way <= 2,
            (_, Ok(Token::Uint(value))) => is_short && i64::try_from(value).is_ok(),
            (_, value) => is_short && matches!(value, Ok(Token::Int(_))),
        }
    };
    (0..*count).all(&mut is_pair) && reader.rest().is_empty()
}

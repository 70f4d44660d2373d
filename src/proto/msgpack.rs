//! A MessagePack cursor that borrows from its input, and an encoder for `Vec<u8>`.
//!
//! Tuples are kept as the bytes that arrived, so the hot paths step over values instead of
//! building them. Nothing here recurses without a bound, whatever the nesting of the input.

use std::fmt;

use rmp_serde::decode::ReadRefReader;

/// The input ended early, held a reserved byte, or held another type than the one asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Malformed;

type Result<T> = std::result::Result<T, Malformed>;

/// A scalar value, or the head of an array or map whose items follow.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Token<'a> {
    Nil,
    Bool(bool),
    Uint(u64),
    /// A signed encoding. Tarantool goes by the encoding, so this is not `unsigned` even if positive.
    Int(i64),
    F32(f32),
    F64(f64),
    /// The bytes need not be UTF-8.
    Str(&'a [u8]),
    Bin(&'a [u8]),
    Ext(i8, &'a [u8]),
    Array(u32),
    Map(u32),
}

pub const EXT_DECIMAL: i8 = 1;
pub const EXT_UUID: i8 = 2;
pub const EXT_ERROR: i8 = 3;
pub const EXT_DATETIME: i8 = 4;
pub const EXT_INTERVAL: i8 = 6;
/// Two Tarantool 3 nodes exchange this. It has the id of a format, and then the array.
pub const EXT_TUPLE: i8 = 7;

/// MessagePack that is usually part of a request or a row.
pub type Encoded<'a> = std::borrow::Cow<'a, [u8]>;

pub const NIL: &[u8] = &[0xc0];
pub const TRUE: &[u8] = &[0xc3];
pub const EMPTY_ARRAY: &[u8] = &[0x90];

#[derive(Debug, Clone)]
pub struct Reader<'a> {
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline]
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or(Malformed)
    }

    #[inline]
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (head, rest) = self.rest.split_first_chunk().ok_or(Malformed)?;
        self.rest = rest;
        Ok(*head)
    }

    /// A big-endian unsigned integer of `1 << width` bytes.
    #[inline(always)]
    fn sized(&mut self, width: u8) -> Result<u64> {
        Ok(match width {
            0 => u8::from_be_bytes(self.fixed()?).into(),
            1 => u16::from_be_bytes(self.fixed()?).into(),
            2 => u32::from_be_bytes(self.fixed()?).into(),
            _ => u64::from_be_bytes(self.fixed()?),
        })
    }

    #[inline]
    fn prefixed(&mut self, width: u8) -> Result<&'a [u8]> {
        let len = self.sized(width)?;
        self.take(len as usize)
    }

    fn extension(&mut self, len: u64) -> Result<Token<'a>> {
        Ok(Token::Ext(i8::from_be_bytes(self.fixed()?), self.take(len as usize)?))
    }

    #[inline(always)]
    pub fn token(&mut self) -> Result<Token<'a>> {
        let [marker] = self.fixed()?;
        Ok(match marker {
            0x00..=0x7f => Token::Uint(marker.into()),
            0x80..=0x8f => Token::Map((marker & 0x0f).into()),
            0x90..=0x9f => Token::Array((marker & 0x0f).into()),
            0xa0..=0xbf => Token::Str(self.take((marker & 0x1f).into())?),
            0xc0 => Token::Nil,
            0xc1 => return Err(Malformed),
            0xc2 | 0xc3 => Token::Bool(marker == 0xc3),
            0xc4..=0xc6 => Token::Bin(self.prefixed(marker - 0xc4)?),
            0xc7..=0xc9 => {
                let len = self.sized(marker - 0xc7)?;
                self.extension(len)?
            }
            0xca => Token::F32(f32::from_be_bytes(self.fixed()?)),
            0xcb => Token::F64(f64::from_be_bytes(self.fixed()?)),
            0xcc..=0xcf => Token::Uint(self.sized(marker - 0xcc)?),
            0xd0 => Token::Int(i8::from_be_bytes(self.fixed()?).into()),
            0xd1 => Token::Int(i16::from_be_bytes(self.fixed()?).into()),
            0xd2 => Token::Int(i32::from_be_bytes(self.fixed()?).into()),
            0xd3 => Token::Int(i64::from_be_bytes(self.fixed()?)),
            0xd4..=0xd8 => self.extension(1 << (marker - 0xd4))?,
            0xd9..=0xdb => Token::Str(self.prefixed(marker - 0xd9)?),
            0xdc | 0xdd => Token::Array(self.sized(marker - 0xdb)? as u32),
            0xde | 0xdf => Token::Map(self.sized(marker - 0xdd)? as u32),
            0xe0..=0xff => Token::Int((marker as i8).into()),
        })
    }

    /// The next token, without moving.
    #[inline]
    pub fn peek(&self) -> Result<Token<'a>> {
        self.clone().token()
    }

    /// Steps over `count` whole values, checking that they are well formed.
    #[inline]
    pub fn skip(&mut self, count: u64) -> Result<()> {
        self.skip_with(count, |_, _| true)
    }

    #[inline]
    fn skip_with(&mut self, mut count: u64, is_valid: impl Fn(i8, &[u8]) -> bool) -> Result<()> {
        // A copy, so that it stays in registers.
        let mut reader = self.clone();
        while count > 0 {
            count -= 1;
            let inner = match *reader.rest {
                [0x00..=0x7f, ..] => reader.take(1).map(|_| 0)?,
                [marker @ 0x90..=0x9f, ..] => reader.take(1).map(|_| u64::from(marker & 0x0f))?,
                [marker @ 0xa0..=0xbf, ..] => {
                    reader.take(1 + usize::from(marker & 0x1f)).map(|_| 0)?
                }
                [marker @ 0xcc..=0xd3, ..] => reader.take(1 + (1 << (marker & 3))).map(|_| 0)?,
                [marker @ 0x80..=0x8f, ..] => {
                    reader.take(1).map(|_| 2 * u64::from(marker & 0x0f))?
                }
                [0xd9, len, ..] => reader.take(2 + usize::from(len)).map(|_| 0)?,
                _ => match reader.token()? {
                    Token::Array(len) => u64::from(len),
                    Token::Map(len) => 2 * u64::from(len),
                    Token::Ext(kind, payload) if !is_valid(kind, payload) => return Err(Malformed),
                    _ => 0,
                },
            };
            count += inner;
            // Each value takes at least a byte. This also keeps `count` from overflowing.
            if count > reader.rest.len() as u64 {
                return Err(Malformed);
            }
        }
        *self = reader;
        Ok(())
    }

    /// The bytes of the next whole value.
    #[inline]
    pub fn value(&mut self) -> Result<&'a [u8]> {
        self.value_with(|_, _| true)
    }

    /// This is like [`value`](Self::value), and each extension in it must pass `is_valid`.
    #[inline]
    pub fn value_with(&mut self, is_valid: impl Fn(i8, &[u8]) -> bool) -> Result<&'a [u8]> {
        let start = self.rest;
        self.skip_with(1, is_valid)?;
        Ok(&start[..start.len() - self.rest.len()])
    }

    /// The bytes of the next whole value, which must be an array.
    #[inline]
    pub fn array_value(&mut self) -> Result<&'a [u8]> {
        self.clone().array()?;
        self.value()
    }

    #[inline(always)]
    pub fn uint<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let value = match self.fixed()? {
            [small @ 0x00..=0x7f] => small.into(),
            [marker @ 0xcc..=0xcf] => self.sized(marker - 0xcc)?,
            _ => return Err(Malformed),
        };
        T::try_from(value).map_err(|_| Malformed)
    }

    pub fn bool(&mut self) -> Result<bool> {
        match self.token()? {
            Token::Bool(value) => Ok(value),
            _ => Err(Malformed),
        }
    }

    pub fn text(&mut self) -> Result<&'a str> {
        match self.token()? {
            Token::Str(bytes) => str::from_utf8(bytes).map_err(|_| Malformed),
            _ => Err(Malformed),
        }
    }

    /// The bytes of a string or a binary value.
    pub fn blob(&mut self) -> Result<&'a [u8]> {
        match self.token()? {
            Token::Str(bytes) | Token::Bin(bytes) => Ok(bytes),
            _ => Err(Malformed),
        }
    }

    #[inline(always)]
    pub fn array(&mut self) -> Result<u32> {
        match self.fixed()? {
            [marker @ 0x90..=0x9f] => Ok((marker & 0x0f).into()),
            [marker @ (0xdc | 0xdd)] => Ok(self.sized(marker - 0xdb)? as u32),
            _ => Err(Malformed),
        }
    }

    #[inline(always)]
    pub fn map(&mut self) -> Result<u32> {
        match self.fixed()? {
            [marker @ 0x80..=0x8f] => Ok((marker & 0x0f).into()),
            [marker @ (0xde | 0xdf)] => Ok(self.sized(marker - 0xdd)? as u32),
            _ => Err(Malformed),
        }
    }

    /// Walks a map with integer keys. `visit` must consume each value.
    #[inline(always)]
    pub fn entries(&mut self, mut visit: impl FnMut(u64, &mut Self) -> Result<()>) -> Result<()> {
        for _ in 0..self.map()? {
            visit(self.uint()?, self)?;
        }
        Ok(())
    }
}

/// Walks a packet's body, which is absent or exactly one map with integer keys.
#[inline(always)]
pub fn body_entries<'a>(
    body: &'a [u8],
    visit: impl FnMut(u64, &mut Reader<'a>) -> Result<()>,
) -> Result<()> {
    let mut reader = Reader::new(body);
    if !body.is_empty() {
        reader.entries(visit)?;
    }
    if reader.rest.is_empty() { Ok(()) } else { Err(Malformed) }
}

/// The encoded items of an array that has been checked already.
pub fn items(array: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let mut reader = Reader::new(array);
    let len = reader.array().unwrap_or(0);
    (0..len).map_while(move |_| reader.value().ok())
}

/// The encoded keys and values of a map that has been checked already. Anything else has none.
pub fn pairs(map: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut reader = Reader::new(map);
    let len = reader.map().unwrap_or(0);
    (0..len).map_while(move |_| Some((reader.value().ok()?, reader.value().ok()?)))
}

/// A reader at item `position` of an array, if the array is that long.
#[inline(always)]
pub fn seek(array: &[u8], position: u32) -> Option<Reader<'_>> {
    let mut reader = Reader::new(array);
    if position >= reader.array().ok()? {
        return None;
    }
    if position > 0 {
        reader.skip(position.into()).ok()?;
    }
    Some(reader)
}

/// The first token of item `position` of an array, if the array is that long.
#[inline]
pub fn item(array: &[u8], position: u32) -> Option<Token<'_>> {
    seek(array, position)?.token().ok()
}

/// The bytes that `encode` appends to an empty buffer.
pub fn encoded<T: From<Vec<u8>>>(encode: impl FnOnce(&mut Vec<u8>) -> &mut Vec<u8>) -> T {
    std::mem::take(encode(&mut Vec::new())).into()
}

/// Appends values in their shortest encoding. Calls chain.
pub trait Encode {
    fn uint(&mut self, value: impl Into<u64>) -> &mut Self;
    fn int(&mut self, value: i64) -> &mut Self;
    fn bool(&mut self, value: bool) -> &mut Self;
    fn f32(&mut self, value: f32) -> &mut Self;
    fn f64(&mut self, value: f64) -> &mut Self;
    fn str(&mut self, value: impl AsRef<[u8]>) -> &mut Self;
    /// The head of a string, whose bytes must follow.
    fn str_len(&mut self, len: usize) -> &mut Self;
    fn bin(&mut self, value: &[u8]) -> &mut Self;
    fn ext(&mut self, kind: i8, payload: &[u8]) -> &mut Self;
    fn array(&mut self, len: usize) -> &mut Self;
    fn map(&mut self, len: usize) -> &mut Self;
    /// Appends bytes that are MessagePack already.
    fn raw(&mut self, encoded: &[u8]) -> &mut Self;
}

/// `rmp` reports its writer's errors, and a `Vec` has none.
macro_rules! append {
    ($out:ident, $write:ident, $value:expr) => {{
        let _ = rmp::encode::$write($out, $value);
        $out
    }};
}

impl Encode for Vec<u8> {
    /// This is written out, since `rmp` makes a call and two checks of capacity for each of a row's many small numbers.
    #[inline(always)]
    fn uint(&mut self, value: impl Into<u64>) -> &mut Self {
        let value = value.into();
        let [a, b, c, d, e, f, g, h] = value.to_be_bytes();
        match value {
            0..0x80 => self.raw(&[h]),
            0x80..0x100 => self.raw(&[0xcc, h]),
            0x100..0x1_0000 => self.raw(&[0xcd, g, h]),
            0x1_0000..0x1_0000_0000 => self.raw(&[0xce, e, f, g, h]),
            _ => self.raw(&[0xcf, a, b, c, d, e, f, g, h]),
        }
    }
    fn int(&mut self, value: i64) -> &mut Self {
        append!(self, write_sint, value)
    }
    fn bool(&mut self, value: bool) -> &mut Self {
        append!(self, write_bool, value)
    }
    fn f32(&mut self, value: f32) -> &mut Self {
        append!(self, write_f32, value)
    }
    #[inline]
    fn f64(&mut self, value: f64) -> &mut Self {
        self.raw(&[0xcb]).raw(&value.to_be_bytes())
    }
    fn str(&mut self, value: impl AsRef<[u8]>) -> &mut Self {
        self.str_len(value.as_ref().len()).raw(value.as_ref())
    }
    #[inline]
    fn str_len(&mut self, len: usize) -> &mut Self {
        append!(self, write_str_len, len as u32)
    }
    fn bin(&mut self, value: &[u8]) -> &mut Self {
        append!(self, write_bin, value)
    }
    fn ext(&mut self, kind: i8, payload: &[u8]) -> &mut Self {
        _ = rmp::encode::write_ext_meta(self, payload.len() as u32, kind);
        self.raw(payload)
    }
    #[inline]
    fn array(&mut self, len: usize) -> &mut Self {
        if len < 16 {
            self.raw(&[0x90 | len as u8])
        } else {
            append!(self, write_array_len, len as u32)
        }
    }
    #[inline]
    fn map(&mut self, len: usize) -> &mut Self {
        if len < 16 {
            self.raw(&[0x80 | len as u8])
        } else {
            append!(self, write_map_len, len as u32)
        }
    }
    #[inline(always)]
    fn raw(&mut self, encoded: &[u8]) -> &mut Self {
        self.extend_from_slice(encoded);
        self
    }
}

/// A map of fewer than 16 entries whose length is counted as they are written.
pub struct SmallMap<'a> {
    out: &'a mut Vec<u8>,
    marker: usize,
}

impl<'a> SmallMap<'a> {
    #[inline]
    pub fn begin(out: &'a mut Vec<u8>) -> Self {
        let marker = out.len();
        Self { out: out.map(0), marker }
    }

    /// Writes a key, and returns the buffer for its value.
    #[inline(always)]
    pub fn key(&mut self, key: u64) -> &mut Vec<u8> {
        debug_assert!(self.out[self.marker] < 0x8f);
        self.out[self.marker] += 1;
        self.out.uint(key)
    }

    #[inline(always)]
    pub fn uint_unless_zero(&mut self, key: u64, value: u64) {
        if value != 0 {
            self.key(key).uint(value);
        }
    }
}

/// Counts one more entry in the [`SmallMap`] that starts at `start` and ends `out`. Its key and value must follow.
pub fn extend_map(start: usize, out: &mut Vec<u8>) -> &mut Vec<u8> {
    debug_assert!((0x80..0x8f).contains(&out[start]));
    out[start] += 1;
    out
}

/// Gives a reader for serde. It refuses nesting that would endanger the stack.
#[inline]
pub fn deserializer(bytes: &[u8]) -> rmp_serde::Deserializer<ReadRefReader<'_, [u8]>> {
    const MAX_DEPTH: usize = 64;
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(bytes);
    deserializer.set_max_depth(MAX_DEPTH);
    deserializer
}

pub fn deserialize<'a, T: serde::Deserialize<'a>>(
    bytes: &'a [u8],
) -> std::result::Result<T, rmp_serde::decode::Error> {
    T::deserialize(&mut deserializer(bytes))
}

/// Encodes a cold record with serde: structs as maps with string keys.
pub fn serialize(value: &impl serde::Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("our own records have a MessagePack form")
}

/// The text of a decimal, a UUID or a datetime.
pub fn extension_text(kind: i8, payload: &[u8]) -> Option<String> {
    match kind {
        EXT_DECIMAL => super::Decimal::decode(payload).map(|decimal| decimal.to_string()),
        EXT_UUID => uuid::Uuid::from_slice(payload).ok().map(|uuid| uuid.to_string()),
        EXT_DATETIME => super::Datetime::decode(payload)?.to_text(),
        _ => None,
    }
}

/// Shows a value in an error message, cut short when it is long or deep.
pub struct Preview<'a>(pub &'a [u8]);

impl fmt::Display for Preview<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_TOKENS: u32 = 48;
        preview(&mut Reader::new(self.0), &mut { MAX_TOKENS }, f)
    }
}

/// Every level of recursion spends one of `budget`, which so bounds the depth.
fn preview(reader: &mut Reader, budget: &mut u32, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    const MAX_TEXT: usize = 80;
    let (Some(left), Ok(token)) = (budget.checked_sub(1), reader.token()) else {
        return f.write_str("...");
    };
    *budget = left;
    let (count, brackets) = match token {
        Token::Nil => return f.write_str("null"),
        Token::Bool(value) => return write!(f, "{value}"),
        Token::Uint(value) => return write!(f, "{value}"),
        Token::Int(value) => return write!(f, "{value}"),
        Token::F32(value) => return write!(f, "{value}"),
        Token::F64(value) => return write!(f, "{value}"),
        Token::Str(text) | Token::Bin(text) => {
            let shown = String::from_utf8_lossy(&text[..text.len().min(MAX_TEXT)]);
            return write!(f, "{shown:?}{}", if text.len() > MAX_TEXT { "..." } else { "" });
        }
        Token::Ext(kind, payload) => {
            return match extension_text(kind, payload) {
                Some(text) => f.write_str(&text),
                None => write!(f, "(extension {kind})"),
            };
        }
        Token::Array(len) => (u64::from(len), ["[", "]"]),
        Token::Map(len) => (2 * u64::from(len), ["{", "}"]),
    };
    f.write_str(brackets[0])?;
    for position in 0..count {
        if position > 0 {
            let is_value = matches!(token, Token::Map(_)) && position % 2 == 1;
            f.write_str(if is_value { ": " } else { ", " })?;
        }
        let is_cut = *budget == 0;
        preview(reader, budget, f)?;
        if is_cut {
            break;
        }
    }
    f.write_str(brackets[1])
}

#[cfg(test)]
mod tests {
    use super::*;
    use rmpv::Value;

    fn encoded(value: &Value) -> Vec<u8> {
        let mut bytes = Vec::new();
        rmpv::encode::write_value(&mut bytes, value).unwrap();
        bytes
    }

    #[test]
    fn a_value_of_any_type_and_width_is_stepped_over_whole_and_refused_when_cut() {
        let mut values = vec![Value::Nil, true.into(), 1.5f32.into(), 1.5f64.into()];
        values.extend((0..64).flat_map(|bit| [(1u64 << bit).into(), (i64::MIN >> bit).into()]));
        for len in [0, 1, 2, 3, 4, 8, 15, 16, 31, 32, 255, 256, 65_536] {
            values.extend(["x".repeat(len).into(), vec![7u8; len].into()]);
            values.push(Value::Ext(9, vec![7; len]));
            values.push(Value::Array(vec![Value::Array(vec![1.into()]); len]));
            values.push(Value::Map(vec![(1.into(), "v".into()); len]));
        }
        for value in values {
            let bytes = encoded(&value);
            assert_eq!(Reader::new(&[&bytes, NIL].concat()).value(), Ok(&bytes[..]));
            assert_eq!(Reader::new(&bytes[..bytes.len() - 1]).value(), Err(Malformed));
        }
    }

    #[test]
    fn deep_nesting_costs_no_stack() {
        let deep = [vec![0x91; 1_000_000], vec![0x01]].concat();
        assert_eq!(Reader::new(&deep).value().map(<[u8]>::len), Ok(deep.len()));
        assert!(Preview(&deep).to_string().len() < 200);
        assert!(deserialize::<serde::de::IgnoredAny>(&deep).is_err());
    }

    #[test]
    fn a_preview_escapes_control_characters() {
        let map = Value::Map(vec![("k".into(), (-2).into())]);
        let tuple = encoded(&Value::Array(vec![1.into(), "a\nb".into(), map]));
        assert_eq!(Preview(&tuple).to_string(), r#"[1, "a\nb", {"k": -2}]"#);
    }
}

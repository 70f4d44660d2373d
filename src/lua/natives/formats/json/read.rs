//! From JSON to MessagePack.

use std::borrow::Cow;

use rmp::Marker;

use crate::lua::failure::{Failure, Result};
use crate::lua::natives::formats::MAX_TEXT_LEN;
use crate::proto::msgpack::{Encode, NIL};

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub max_depth: u32,
    pub allows_invalid_numbers: bool,
}

#[derive(Debug, PartialEq)]
enum Token<'a> {
    /// This is a bracket, a comma or a colon.
    Mark(u8),
    Text(Cow<'a, [u8]>),
    Int(i64),
    Uint(u64),
    Float(f64),
    Bool(bool),
    Null,
    End,
    Invalid(&'static str),
}

const INVALID: Token<'static> = Token::Invalid("invalid token");

impl Token<'_> {
    fn name(&self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::Mark(b',') => "comma",
            Self::Mark(b':') => "colon",
            Self::Mark(bracket) => return format!("'{}'", char::from(*bracket)).into(),
            Self::Text(_) => "string",
            Self::Int(_) => "int",
            Self::Uint(_) => "unsigned int",
            Self::Float(_) => "number",
            Self::Bool(_) => "boolean",
            Self::Null => "null",
            Self::End => "end",
            Self::Invalid(problem) => problem,
        })
    }
}

struct Parser<'a> {
    text: &'a [u8],
    position: usize,
    /// This is where the last token starts, or where it has gone wrong.
    start: usize,
    limits: Limits,
}

pub fn to_msgpack(text: &[u8], limits: Limits, out: &mut Vec<u8>) -> Result<()> {
    if matches!(text, [0, _, ..] | [_, 0, ..]) {
        return Err("JSON parser does not support UTF-16 or UTF-32".into());
    } else if text.len() > MAX_TEXT_LEN {
        return Err(format!("json.decode takes at most {MAX_TEXT_LEN} bytes").into());
    }
    let mut parser = Parser { text, position: 0, start: 0, limits };
    let first = parser.token();
    parser.value(first, 0, out)?;
    match parser.token() {
        Token::End => Ok(()),
        other => Err(parser.unexpected("the end", &other)),
    }
}

impl<'a> Parser<'a> {
    fn value(&mut self, first: Token<'a>, depth: u32, out: &mut Vec<u8>) -> Result<()> {
        match first {
            Token::Text(text) => out.str(text),
            // The signed form makes a wide one signed cdata.
            Token::Int(number) if i32::try_from(number).is_err() => {
                out.raw(&[Marker::I64.to_u8()]).raw(&number.to_be_bytes())
            }
            Token::Int(number) => out.int(number),
            Token::Uint(number) => out.uint(number),
            Token::Float(number) if number.is_finite() || self.limits.allows_invalid_numbers => {
                out.f64(number)
            }
            Token::Float(_) => return Err("number must not be NaN or Inf".into()),
            Token::Bool(flag) => out.bool(flag),
            Token::Null => out.raw(NIL),
            Token::Mark(bracket @ (b'[' | b'{')) => {
                return self.container(bracket == b'{', depth + 1, out);
            }
            other => return Err(self.unexpected("value", &other)),
        };
        Ok(())
    }

    fn container(&mut self, is_object: bool, depth: u32, out: &mut Vec<u8>) -> Result<()> {
        if depth > self.limits.max_depth {
            return Err(self.failure(&format!("Found too many nested data structures ({depth})")));
        }
        let (marker, close, follower) = match is_object {
            true => (Marker::Map32, Token::Mark(b'}'), "comma or '}'"),
            false => (Marker::Array32, Token::Mark(b']'), "comma or ']'"),
        };
        // The length is filled in once it is known.
        let header = out.raw(&[marker.to_u8(), 0, 0, 0, 0]).len();
        let mut token = self.token();
        if token == close {
            return Ok(());
        }
        let mut len = 0u32;
        loop {
            if is_object {
                self.key(token, out)?;
                token = self.token();
            }
            self.value(token, depth, out)?;
            len += 1;
            match self.token() {
                Token::Mark(b',') => token = self.token(),
                other if other == close => break,
                other => return Err(self.unexpected(follower, &other)),
            }
        }
        out[header - 4..header].copy_from_slice(&len.to_be_bytes());
        Ok(())
    }

    fn key(&mut self, token: Token<'a>, out: &mut Vec<u8>) -> Result<()> {
        let Token::Text(key) = &token else {
            return Err(self.unexpected("object key string", &token));
        };
        out.str(key);
        match self.token() {
            Token::Mark(b':') => Ok(()),
            other => Err(self.unexpected("colon", &other)),
        }
    }

    fn rest(&self) -> &'a [u8] {
        &self.text[self.position..]
    }

    fn skip_while(&mut self, is_skipped: impl Fn(&u8) -> bool) -> &'a [u8] {
        let rest = self.rest();
        let len = rest.iter().position(|byte| !is_skipped(byte)).unwrap_or(rest.len());
        self.position += len;
        &rest[..len]
    }

    fn token(&mut self) -> Token<'a> {
        self.skip_while(|byte| matches!(byte, b' ' | b'\t' | b'\r' | b'\n'));
        self.start = self.position;
        let (rest, is_lenient) = (self.rest(), self.limits.allows_invalid_numbers);
        let (len, token) = match rest {
            [] | [0, ..] => (0, Token::End),
            [mark @ (b'[' | b']' | b'{' | b'}' | b',' | b':'), ..] => (1, Token::Mark(*mark)),
            [b'"', ..] => return self.string(),
            [b'0'..=b'9', ..] | [b'-', b'0'..=b'9', ..] => return self.number(),
            _ if rest.starts_with(b"true") => (4, Token::Bool(true)),
            _ if rest.starts_with(b"false") => (5, Token::Bool(false)),
            _ if rest.starts_with(b"null") => (4, Token::Null),
            _ if is_lenient && rest.starts_with(b"inf") => (3, Token::Float(f64::INFINITY)),
            _ if is_lenient && rest.starts_with(b"-inf") => (4, Token::Float(f64::NEG_INFINITY)),
            _ if is_lenient && rest.starts_with(b"nan") => (3, Token::Float(f64::NAN)),
            _ if is_lenient && rest.starts_with(b"-nan") => (4, Token::Float(f64::NAN)),
            _ => (0, INVALID),
        };
        self.position += len;
        token
    }

    /// An integer that is out of range becomes the nearest that is not.
    fn number(&mut self) -> Token<'a> {
        let is_negative = self.rest().starts_with(b"-");
        self.position += usize::from(is_negative);
        if matches!(self.rest(), [b'0', b'0'..=b'9' | b'x' | b'X', ..]) {
            return INVALID;
        }
        self.skip_while(u8::is_ascii_digit);
        let is_whole = !matches!(self.rest(), [b'.' | b'e' | b'E', ..]);
        if self.rest().starts_with(b".") {
            self.position += 1;
            self.skip_while(u8::is_ascii_digit);
        }
        if let [b'e' | b'E', b'0'..=b'9', ..] | [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] =
            self.rest()
        {
            self.position += 2;
            self.skip_while(u8::is_ascii_digit);
        }
        let text = str::from_utf8(&self.text[self.start..self.position]).unwrap_or_default();
        match (is_whole, is_negative) {
            (false, _) => text.parse().map_or(INVALID, Token::Float),
            (true, true) => Token::Int(text.parse().unwrap_or(i64::MIN)),
            (true, false) => match text.parse().unwrap_or(u64::MAX) {
                number if number < i64::MAX as u64 => Token::Int(number as i64),
                number => Token::Uint(number),
            },
        }
    }

    fn string(&mut self) -> Token<'a> {
        let is_plain = |byte: &u8| !matches!(byte, b'"' | b'\\' | 0);
        self.position += 1;
        let mut text = Cow::Borrowed(self.skip_while(is_plain));
        let problem = loop {
            let (len, character) = match self.rest() {
                [b'"', ..] => {
                    self.position += 1;
                    return Token::Text(text);
                }
                [b'\\', byte @ (b'"' | b'\\' | b'/'), ..] => (2, char::from(*byte)),
                [b'\\', b'b', ..] => (2, '\x08'),
                [b'\\', b'f', ..] => (2, '\x0c'),
                [b'\\', b'n', ..] => (2, '\n'),
                [b'\\', b'r', ..] => (2, '\r'),
                [b'\\', b't', ..] => (2, '\t'),
                escape @ [b'\\', b'u', ..] => match unicode_escape(escape) {
                    Some(character) => (6 * character.len_utf16(), character),
                    None => break "invalid unicode escape code",
                },
                [b'\\', ..] => break "invalid escape code",
                _ => break "unexpected end of string",
            };
            self.position += len;
            text.to_mut().extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
            text.to_mut().extend_from_slice(self.skip_while(is_plain));
        };
        self.start = self.position;
        Token::Invalid(problem)
    }

    fn unexpected(&self, expected: &str, found: &Token) -> Failure {
        self.failure(&format!("Expected {expected} but found {}", found.name()))
    }

    fn failure(&self, problem: &str) -> Failure {
        const CONTEXT: usize = 8;
        let (before, after) = self.text.split_at(self.start);
        let line = before.split(|byte| *byte == b'\n').count();
        let before = before.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
        let after = after.split(|byte| matches!(byte, b'\n' | 0)).next().unwrap_or_default();
        let column = before.len() + 1;
        let before = String::from_utf8_lossy(&before[before.len().saturating_sub(CONTEXT)..]);
        let after = String::from_utf8_lossy(&after[..after.len().min(CONTEXT)]);
        format!("{problem} on line {line} at character {column} here '{before} >> {after}'").into()
    }
}

/// Reads one `\uXXXX`, or the two of a surrogate pair.
fn unicode_escape(text: &[u8]) -> Option<char> {
    let units = text.chunks(6).map_while(|escape| {
        let mut unit = [0; 2];
        hex::decode_to_slice(escape.strip_prefix(b"\\u")?, &mut unit).ok()?;
        Some(u16::from_be_bytes(unit))
    });
    char::decode_utf16(units).next()?.ok()
}

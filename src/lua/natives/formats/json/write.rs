//! From MessagePack to JSON.

use super::MAX_DEPTH;
use crate::lua::Runtime;
use crate::lua::codec::{Decoder, Options};
use crate::lua::failure::Result;
use crate::lua::natives::formats::{MAX_TEXT_LEN, text_is_too_long};
use crate::lua::vm::{Lua, Value};
use crate::proto::msgpack::{Reader, Token};

const INVALID: &str = "json.encode: invalid MsgPack";

pub struct Writer<'a> {
    pub runtime: &'a Runtime,
    pub lua: &'a Lua<'a>,
    pub precision: usize,
    pub out: &'a mut Vec<u8>,
}

impl Writer<'_> {
    pub fn value(&mut self, reader: &mut Reader, depth: u32) -> Result<()> {
        let mut start = reader.clone();
        match reader.token().map_err(|_| INVALID)? {
            Token::Nil => self.put("null"),
            Token::Bool(flag) => self.put(if flag { "true" } else { "false" }),
            Token::Uint(number) => self.put(number.to_string()),
            Token::Int(number) => self.put(number.to_string()),
            Token::F32(number) => self.float(number.into()),
            Token::F64(number) => self.float(number),
            Token::Str(text) | Token::Bin(text) => self.string(text),
            Token::Ext(..) => self.extension(&mut start),
            Token::Array(_) | Token::Map(_) if depth >= MAX_DEPTH => {
                Err("Too high nest level".into())
            }
            Token::Array(len) => {
                self.list(["[", "]"], len, |writer| writer.value(reader, depth + 1))
            }
            Token::Map(len) => self.list(["{", "}"], len, |writer| {
                writer.key(reader)?;
                writer.put(":")?;
                writer.value(reader, depth + 1)
            }),
        }
    }

    fn put(&mut self, text: impl AsRef<[u8]>) -> Result<()> {
        if self.out.len() + text.as_ref().len() > MAX_TEXT_LEN {
            return Err(text_is_too_long());
        }
        self.out.extend_from_slice(text.as_ref());
        Ok(())
    }

    fn list(
        &mut self,
        [open, close]: [&str; 2],
        len: u32,
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.put(open)?;
        for position in 0..len {
            if position > 0 {
                self.put(",")?;
            }
            item(self)?;
        }
        self.put(close)
    }

    fn key(&mut self, reader: &mut Reader) -> Result<()> {
        match reader.token().map_err(|_| INVALID)? {
            Token::Str(text) => self.string(text),
            Token::Uint(number) => self.put(format!("\"{number}\"")),
            Token::Int(number) => self.put(format!("\"{number}\"")),
            _ => Err("table key must be a number or string".into()),
        }
    }

    /// A tuple's whole double is written as the Lua number that it would become.
    fn float(&mut self, number: f64) -> Result<()> {
        match number.fract() == 0.0 && (i64::MIN as f64..u64::MAX as f64).contains(&number) {
            true => self.put((number as i128).to_string()),
            false => self.put(number_text(number, self.precision)),
        }
    }

    fn string(&mut self, mut text: &[u8]) -> Result<()> {
        self.put("\"")?;
        while let Some(position) =
            text.iter().position(|byte| matches!(byte, ..0x20 | 0x7f | b'"' | b'\\'))
        {
            self.put(&text[..position])?;
            match text[position] {
                0x08 => self.put("\\b"),
                0x0c => self.put("\\f"),
                b'\n' => self.put("\\n"),
                b'\r' => self.put("\\r"),
                b'\t' => self.put("\\t"),
                byte @ (b'"' | b'\\') => self.put([b'\\', byte]),
                byte => self.put(format!("\\u{byte:04x}")),
            }?;
            text = &text[position + 1..];
        }
        self.put(text)?;
        self.put("\"")
    }

    /// An extension is written as its text. One within a tuple is first seen here, so the codec cannot do that.
    #[cold]
    fn extension(&mut self, reader: &mut Reader) -> Result<()> {
        let (runtime, lua) = (self.runtime, self.lua);
        let mut lua = lua.above();
        let function = runtime.push_hook(&lua, "tostring")?;
        Decoder { runtime, options: &Options::DEFAULT }.value(&lua, reader)?;
        lua.call(function, Some(1));
        let Value::Str(text) = lua.last() else {
            return Err("'tostring' must return a string".into());
        };
        self.string(text)?;
        lua.pop();
        Ok(())
    }
}

/// Prints as C's `%.*g` does. Any precision that is not from 1 to 14 means 14.
pub fn number_text(number: f64, precision: usize) -> String {
    let precision = if (1..14).contains(&precision) { precision } else { 14 };
    let scientific = format!("{number:.*e}", precision - 1);
    let Some((digits, exponent)) = scientific.split_once('e') else {
        return scientific.to_lowercase();
    };
    let trimmed = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => digits.to_owned(),
    };
    let exponent: isize = exponent.parse().expect("an exponent is a number");
    match (precision - 1).checked_add_signed(-exponent).filter(|_| exponent >= -4) {
        Some(decimals) => trimmed(&format!("{number:.decimals$}")),
        None => format!("{}e{exponent:+03}", trimmed(digits)),
    }
}

//! From MessagePack to Lua.

use super::{FormatId, Kind, Options};
use crate::lua::Runtime;
use crate::lua::failure::{Failure, Result};
use crate::lua::vm::Lua;
use crate::proto::msgpack::{EXT_ERROR, EXT_TUPLE, Malformed, Reader, Token};

/// From here on an integer is 64-bit cdata, since a Lua number would be printed with an exponent.
const MAX_NUMBER: u64 = 100_000_000_000_000;

pub struct Decoder<'a> {
    pub runtime: &'a Runtime,
    pub options: &'a Options,
}

fn invalid(_: Malformed) -> Failure {
    "msgpack.decode: invalid MsgPack".into()
}

impl Decoder<'_> {
    /// Pushes the next value. Its extensions must have been checked.
    #[inline]
    pub fn value(&self, lua: &Lua, reader: &mut Reader) -> Result<()> {
        self.nested(lua, reader, 0)
    }

    /// Pushes the items of an array, and returns how many they are.
    #[inline]
    pub fn items(&self, lua: &Lua, array: &[u8]) -> Result<usize> {
        let mut reader = Reader::new(array);
        let count = reader.array().map_err(invalid)?;
        (0..count).try_for_each(|_| self.value(lua, &mut reader)).map(|()| count as usize)
    }

    #[inline]
    fn nested(&self, lua: &Lua, reader: &mut Reader, depth: u32) -> Result<()> {
        let (start, types) = (reader.rest(), &self.runtime.types);
        match reader.token().map_err(invalid)? {
            Token::Uint(number @ ..MAX_NUMBER) => lua.push_number(number as f64),
            Token::Int(number) if number.unsigned_abs() < MAX_NUMBER => {
                lua.push_number(number as f64)
            }
            Token::Str(text) => lua.push_str(text),
            Token::Uint(number) => lua.push_wide(number, false),
            Token::Int(number) => lua.push_wide(number as u64, true),
            Token::F32(number) => lua.push_number(number),
            Token::F64(number) => lua.push_number(number),
            Token::Bool(flag) => lua.push_bool(flag),
            Token::Nil => match types.constants.get().filter(|_| !self.options.is_plain) {
                Some(constants) => lua.push_ref(&constants.null),
                None => lua.push_nil(),
            },
            Token::Bin(bytes) if self.options.is_plain => lua.push_str(bytes),
            Token::Bin(bytes) => types.push(lua, Kind::Varbinary, bytes),
            Token::Array(len) => return self.table(&mut lua.above(), reader, (len, true), depth),
            Token::Map(len) => return self.table(&mut lua.above(), reader, (len, false), depth),
            Token::Ext(kind, content) => {
                return self.extension(
                    &mut lua.above(),
                    kind,
                    content,
                    &start[..start.len() - reader.rest().len()],
                );
            }
        }
        Ok(())
    }

    fn table(
        &self,
        lua: &mut Lua,
        reader: &mut Reader,
        (len, is_array): (u32, bool),
        depth: u32,
    ) -> Result<()> {
        if depth >= Options::MAX_DEPTH {
            return Err(format!(
                "a value that Lua gets may be nested {} levels deep",
                Options::MAX_DEPTH
            )
            .into());
        }
        let room = len.min(reader.rest().len() as u32);
        let table = if is_array { lua.push_table(room, 0) } else { lua.push_table(0, room) };
        for position in 1..=len {
            self.nested(lua, reader, depth + 1)?;
            if is_array {
                lua.set_item(table, position);
            } else {
                self.nested(lua, reader, depth + 1)?;
                lua.set_pair(table);
            }
        }
        if let Some(constants) =
            self.runtime.types.constants.get().filter(|_| self.options.save_metatables)
        {
            lua.set_metatable(table, if is_array { &constants.array } else { &constants.map });
        }
        Ok(())
    }

    #[cold]
    fn extension(&self, lua: &mut Lua, kind: i8, content: &[u8], whole: &[u8]) -> Result<()> {
        let types = &self.runtime.types;
        match (kind, Kind::EXTENSIONS.iter().find(|(own, _)| *own == kind)) {
            (_, Some((_, kind))) => types.push(lua, *kind, content),
            (EXT_ERROR, _) => {
                let function = self.runtime.push_hook(lua, "decode_error")?;
                lua.push_str(content);
                lua.call(function, Some(1));
            }
            (EXT_TUPLE, _) => {
                let mut reader = Reader::new(content);
                let array = reader.skip(1).and_then(|()| reader.array_value()).map_err(invalid)?;
                types.push_tuple(lua, FormatId::default(), array);
            }
            // It can still be stored and sent on.
            _ => types.push(lua, Kind::Object, whole),
        }
        Ok(())
    }
}

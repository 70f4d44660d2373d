//! From Lua to MessagePack.

use super::{EMPTY_DATETIME_TAIL, Kind, Options};
use crate::lua::Runtime;
use crate::lua::failure::{Failure, Result};
use crate::lua::vm::{Interrupts, Lua, Slot, Table, Value};
use crate::proto::msgpack::{EMPTY_ARRAY, EXT_DATETIME, EXT_ERROR, Encode, NIL, Reader};
use crate::proto::{Code, check_values};

/// A small value can name one long string many times, so Lua's own limit does not bound this.
const MAX_SIZE: usize = 512 << 20;

pub struct Encoder<'a> {
    pub runtime: &'a Runtime,
    pub options: &'a Options,
    pub out: &'a mut Vec<u8>,
}

enum Shape {
    Array(u64),
    Map,
}

impl Encoder<'_> {
    #[inline]
    pub fn value(&mut self, lua: &Lua, slot: Slot) -> Result<()> {
        self.nested(lua, slot, 0)
    }

    /// Encodes the values from `first` on as an array.
    pub fn rest(&mut self, lua: &Lua, first: Slot) -> Result<()> {
        let slots = first.0..lua.top().0 + 1;
        self.out.array(slots.len());
        slots.map(Slot).try_for_each(|slot| self.value(lua, slot))
    }

    /// The value must give an array.
    #[inline]
    pub fn tuple(&mut self, lua: &Lua, slot: Slot) -> Result<()> {
        let start = self.out.len();
        if !matches!(lua.get(slot), Value::Table(_) | Value::Cdata(_)) {
            return Err(not_array());
        }
        self.value(lua, slot)?;
        Reader::new(&self.out[start..]).array().map(drop).map_err(|_| not_array())
    }

    /// A lone value is a key of one part, and nil the empty key.
    #[inline]
    pub fn key(&mut self, lua: &Lua, slot: Slot) -> Result<()> {
        match lua.get(slot) {
            Value::Nil | Value::Null => _ = self.out.raw(EMPTY_ARRAY),
            Value::Table(_) => return self.tuple(lua, slot),
            value if self.runtime.types.tuple(value).is_some() => return self.tuple(lua, slot),
            _ => {
                self.out.array(1);
                return self.value(lua, slot);
            }
        }
        Ok(())
    }

    #[inline]
    fn nested(&mut self, lua: &Lua, slot: Slot, depth: u32) -> Result<()> {
        let out = &mut *self.out;
        match lua.get(slot) {
            Value::Number(number) => return self.number(number),
            Value::Str(text) => out.str(text),
            Value::Table(table) => return self.table(&mut lua.above(), table, depth),
            Value::Nil | Value::Null => out.raw(NIL),
            Value::Bool(flag) => out.bool(flag),
            Value::Uint(number) => out.uint(number),
            Value::Int(number) => out.int(number),
            Value::F32(number) => out.f32(number),
            Value::F64(number) => out.f64(number),
            Value::Cdata(_) | Value::Other(_) => return self.object(lua, slot, depth),
        };
        self.check_size()
    }

    #[inline]
    fn check_size(&self) -> Result<()> {
        match self.out.len() > MAX_SIZE {
            true => Err(format!(
                "a value may take {MAX_SIZE} bytes once it is encoded; send it in parts"
            )
            .into()),
            false => Ok(()),
        }
    }

    #[inline]
    fn number(&mut self, number: f64) -> Result<()> {
        const TWO_TO_63: f64 = (1u64 << 63) as f64;
        match () {
            () if number as i64 as f64 == number && number < TWO_TO_63 => {
                self.out.int(number as i64)
            }
            () if (TWO_TO_63..2.0 * TWO_TO_63).contains(&number) => self.out.uint(number as u64),
            () if number.is_finite() || self.options.invalid_numbers => self.out.f64(number),
            () if self.options.invalid_as_nil => self.out.raw(NIL),
            () => return Err("number must not be NaN or Inf".into()),
        };
        Ok(())
    }

    fn table(&mut self, lua: &mut Lua, table: Table, depth: u32) -> Result<()> {
        if depth >= self.options.max_depth {
            self.out.raw(NIL);
            return if self.options.deep_as_nil {
                Ok(())
            } else {
                Err(format!("Too high nest level - {}", depth + 1).into())
            };
        }
        // Tables that share their parts can take exponential time.
        if self.runtime.vm.interrupts.is_expired() {
            return Err(Interrupts::message().into());
        }
        if let Some(len) = lua.plain_length(table) {
            return self.array(lua, table, len, depth);
        }
        let top = lua.top();
        let mut forced = None;
        if self.options.load_metatables && lua.push_metafield(table.slot(), c"__serialize") {
            match lua.last() {
                Value::Str(b"seq" | b"sequence" | b"array") => forced = Some(true),
                Value::Str(b"map" | b"mapping") => forced = Some(false),
                Value::Other("function") => return self.serialized(lua, table.slot(), depth),
                _ => return Err("invalid __serialize value".into()),
            }
            lua.pop();
        }
        let (count, shape) = self.inspect(lua, table, forced)?;
        match shape {
            Shape::Array(len) => return self.array(lua, table, len as u32, depth),
            Shape::Map => {
                self.out.map(count as usize);
                lua.push_nil();
                let mut written = 0;
                while lua.next(table) {
                    self.nested(lua, Slot(top.0 + 1), depth + 1)?;
                    self.nested(lua, Slot(top.0 + 2), depth + 1)?;
                    lua.pop();
                    written += 1;
                }
                if written != count {
                    return Err("a table has been changed while it was being encoded".into());
                }
            }
        }
        self.check_size()
    }

    #[inline]
    fn array(&mut self, lua: &mut Lua, table: Table, len: u32, depth: u32) -> Result<()> {
        let item = Slot(lua.top().0 + 1);
        self.out.array(len as usize);
        for position in 1..=len {
            lua.push_item(table, position);
            self.nested(lua, item, depth + 1)?;
            lua.pop();
        }
        self.check_size()
    }

    /// Also gives the number of its pairs. `is_array` is what its metatable says.
    #[inline]
    fn inspect(&self, lua: &mut Lua, table: Table, is_array: Option<bool>) -> Result<(u64, Shape)> {
        let (mut count, mut max, mut has_other_keys) = (0u64, 0, false);
        let key = Slot(lua.top().0 + 1);
        lua.push_nil();
        while lua.next(table) {
            lua.pop();
            count += 1;
            match lua.get(key) {
                number @ Value::Number(1.0..) => {
                    match number.count().filter(|it| *it <= i32::MAX as u64) {
                        Some(position) => max = max.max(position),
                        None => has_other_keys = true,
                    }
                }
                _ => has_other_keys = true,
            }
        }
        let Options { sparse_ratio, sparse_safe, sparse_convert, .. } = *self.options;
        let is_sparse =
            sparse_ratio > 0 && max > count.saturating_mul(sparse_ratio) && max > sparse_safe;
        Ok((
            count,
            match is_array {
                Some(true) => Shape::Array(max),
                Some(false) => Shape::Map,
                None if has_other_keys || is_sparse && sparse_convert => Shape::Map,
                None if is_sparse => return Err("excessively sparse array".into()),
                None => Shape::Array(max),
            },
        ))
    }

    /// Encodes what the function on the top makes of the value.
    fn serialized(&mut self, lua: &mut Lua, slot: Slot, depth: u32) -> Result<()> {
        let function = lua.top();
        lua.push_copy(slot);
        lua.call(function, Some(1));
        // What comes back may have the function again.
        let outcome = match lua.last() {
            Value::Table(table) => {
                let (is_function, top) =
                    (lua.push_metafield(table.slot(), c"__serialize"), lua.top());
                let is_function = is_function && matches!(lua.get(top), Value::Other("function"));
                lua.set_top(function);
                self.table(lua, table, depth + u32::from(is_function))
            }
            _ => self.nested(lua, function, depth + 1),
        };
        lua.pop();
        outcome
    }

    #[cold]
    fn object(&mut self, lua: &Lua, slot: Slot, depth: u32) -> Result<()> {
        let (value, types) = (lua.get(slot), &self.runtime.types);
        let known = if let Value::Cdata(cdata) = value {
            types.kind_of(cdata).zip(Some(cdata.bytes))
        } else {
            None
        };
        let as_text = self.options.extensions_as_text;
        let (mut lua, name) =
            (lua.above(), if let Value::Other(name) = value { name } else { "cdata" });
        match known {
            Some((Kind::Tuple, _)) => {
                _ = self.out.raw(types.tuple(value).ok_or("the tuple is empty")?.1)
            }
            Some((Kind::Object, bytes @ [_, ..])) => _ = self.out.raw(bytes),
            Some((Kind::Varbinary, bytes)) => _ = self.out.bin(bytes),
            Some((Kind::Datetime, bytes @ [_, ..])) if !as_text => {
                _ = self
                    .out
                    .ext(EXT_DATETIME, bytes.strip_suffix(EMPTY_DATETIME_TAIL).unwrap_or(bytes))
            }
            Some((Kind::Error, _)) if self.options.error_as_ext && !as_text => {
                let start = self.out.len();
                self.through("encode_error", &mut lua, slot, |out, stack| {
                    _ = out.ext(EXT_ERROR, stack)
                })?;
                check_values(&self.out[start..])?
            }
            Some((kind, bytes)) => match kind.extension() {
                Some(extension) if !as_text => _ = self.out.ext(extension, bytes),
                _ => self.through("tostring", &mut lua, slot, |out, text| _ = out.str(text))?,
            },
            None if depth < self.options.max_depth && self.options.load_metatables && {
                let function = self.runtime.push_hook(&lua, "serializer_of")?;
                lua.push_copy(slot);
                lua.call(function, Some(1));
                lua.last().is_true() || {
                    lua.pop();
                    false
                }
            } =>
            {
                self.serialized(&mut lua, slot, depth)?
            }
            None if self.options.use_tostring => {
                self.through("tostring", &mut lua, slot, |out, text| _ = out.str(text))?
            }
            None if self.options.invalid_as_nil => _ = self.out.raw(NIL),
            None => return Err(format!("unsupported Lua type '{name}'").into()),
        }
        self.check_size()
    }

    /// Gives `put` the string that a hook makes of the value.
    fn through(
        &mut self,
        hook: &str,
        lua: &mut Lua,
        slot: Slot,
        put: impl FnOnce(&mut Vec<u8>, &[u8]),
    ) -> Result<()> {
        let function = self.runtime.push_hook(lua, hook)?;
        lua.push_copy(slot);
        lua.call(function, Some(1));
        let Value::Str(text) = lua.last() else {
            return Err("'tostring' must return a string".into());
        };
        put(self.out, text);
        lua.pop();
        Ok(())
    }
}

fn not_array() -> Failure {
    Code::TUPLE_NOT_ARRAY.error("Tuple/Key must be MsgPack array").into()
}

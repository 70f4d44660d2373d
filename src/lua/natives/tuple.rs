//! Tuples. One holds a copy of its bytes, so it counts towards Lua's memory and keeps nothing of the Store's alive.

use std::sync::Arc;

use super::{Natives, count};
use crate::lua::Runtime;
use crate::lua::codec::FormatId;
use crate::lua::failure::Result;
use crate::lua::vm::{Lua, Slot, Value};
use crate::proto::Operations;
use crate::proto::msgpack::{self, Reader, Token};
use crate::storage::{Format, OnFailure, updated};

fn tuple<'a>(runtime: &Runtime, lua: &'a Lua) -> Result<(FormatId, &'a [u8])> {
    runtime
        .types
        .tuple(lua.get(Slot(1)))
        .ok_or_else(|| "Invalid argument #1 (box.tuple expected)".into())
}

/// This is `__index`.
fn member(runtime: &Runtime, lua: &mut Lua) -> Result<usize> {
    let (format, array) = tuple(runtime, lua)?;
    let position = match lua.get(Slot(2)) {
        Value::Str(name) => {
            runtime.schema.format(format).and_then(|format| format.positions.get(name).copied())
        }
        key => {
            match key.count().and_then(|position| u32::try_from(position).ok()?.checked_sub(1)) {
                None => return Ok(0),
                position => position,
            }
        }
    };
    let Some(position) = position else {
        let function = runtime.push_hook(lua, "tuple_member")?;
        lua.push_copy(Slot(1));
        lua.push_copy(Slot(2));
        lua.call(function, Some(1));
        return Ok(1);
    };
    // A nil field is `box.NULL` by its number, and Lua's nil by its name.
    let is_named = matches!(lua.get(Slot(2)), Value::Str(_));
    match msgpack::seek(array, position).filter(|field| !is_named || field.peek() != Ok(Token::Nil))
    {
        Some(mut field) => runtime.decoder().value(lua, &mut field)?,
        None => lua.push_nil(),
    }
    Ok(1)
}

pub fn register(natives: &mut Natives) {
    natives.raw("tuple_member", member);
    natives.raw("tuple_new", |runtime, lua| {
        let format = FormatId(count(lua, 2).unwrap_or_default());
        runtime.with_buffer(|array| {
            runtime.encoder(array).tuple(lua, Slot(1))?;
            runtime.schema.format(format).map_or(Ok(()), |format| format.rules.check(array))?;
            runtime.types.push_tuple(lua, format, array);
            Ok(1)
        })
    });
    natives.raw("tuple_len", |runtime, lua| {
        lua.push_number(Reader::new(tuple(runtime, lua)?.1).array().unwrap_or_default());
        Ok(1)
    });
    natives.raw("tuple_size", |runtime, lua| {
        lua.push_number(tuple(runtime, lua)?.1.len() as f64);
        Ok(1)
    });
    natives.raw("tuple_fields", |runtime, lua| {
        runtime.decoder().value(lua, &mut Reader::new(tuple(runtime, lua)?.1)).map(|()| 1)
    });
    natives.raw("tuple_format", |runtime, lua| {
        lua.push_number(tuple(runtime, lua)?.0.0);
        Ok(1)
    });
    // Two reads of one row are equal, as in Tarantool, where they are one object.
    natives.raw("tuple_is_same", |runtime, lua| {
        let [a, b] = [1, 2].map(|slot| runtime.types.tuple(lua.get(Slot(slot))));
        lua.push_bool(a.is_some_and(|(format, _)| format != FormatId::default()) && a == b);
        Ok(1)
    });
    natives.raw("tuple_update", |runtime, lua| {
        let ((id, array), mut list) = (tuple(runtime, lua)?, Vec::new());
        runtime.encoder(&mut list).tuple(lua, Slot(2))?;
        let on_failure = if lua.get(Slot(3)).is_true() { OnFailure::Skip } else { OnFailure::Fail };
        let format = runtime.schema.format(id).unwrap_or_default();
        let result = updated(
            array,
            &Operations { list: list.into(), index_base: 1 },
            &format.rules,
            on_failure,
        )?;
        runtime.types.push_tuple(lua, id, &result);
        Ok(1)
    });
    natives.plain("format_names", |id: u32| {
        Ok(Runtime::current()?
            .schema
            .format(FormatId(id))
            .map(|format| format.names.clone())
            .unwrap_or_default())
    });
    // This makes a format that demands nothing.
    natives.plain("format_of_names", |names: Vec<String>| {
        let rules = Arc::new(Format::of_names(&names));
        Ok(Runtime::current()?.schema.intern(names, rules).0)
    });
}

//! What ties the Lua side to the runtime: its sources, its hooks, its types of cdata, and the codec.

use super::{Natives, count, text};
use crate::lua::codec::{Constants, Decoder, Encoder, Kind, Options};
use crate::lua::failure::Result;
use crate::lua::library;
use crate::lua::vm::{Lua, Slot, Value};
use crate::proto::check_values;
use crate::proto::msgpack::{Encode, Reader};

fn kind(lua: &Lua, slot: u32) -> Result<Kind> {
    Kind::named(text(lua, slot)?).ok_or_else(|| "there is no such kind of cdata".into())
}

/// Gives the value that starts at a position of the string, counted from 1.
fn checked_value<'a>(lua: &'a Lua) -> Result<(&'a [u8], usize)> {
    let start = count::<usize>(lua, 2).unwrap_or(1).saturating_sub(1);
    let rest = text(lua, 1)?.get(start..).ok_or("msgpack.decode: offset is out of bounds")?;
    let value = Reader::new(rest).value().map_err(|_| "msgpack.decode: invalid MsgPack")?;
    check_values(value)?;
    Ok((value, start + value.len() + 1))
}

pub fn register(natives: &mut Natives) {
    natives.raw("source", |_, lua| {
        let name = text(lua, 1)?.to_vec();
        Ok(library::push_source(lua, &name).into())
    });
    natives.raw("set_hook", |runtime, lua| {
        let name = String::from_utf8_lossy(text(lua, 1)?).into_owned();
        lua.set_top(Slot(2));
        let function = runtime.vm.keep(lua);
        runtime.hooks.borrow_mut().insert(name, function);
        Ok(0)
    });
    natives.raw("set_constants", |runtime, lua| {
        lua.set_top(Slot(3));
        let [map, array, null] = [(); 3].map(|()| runtime.vm.keep(lua));
        _ = runtime.types.constants.set(Constants { null, array, map });
        Ok(0)
    });
    natives.raw("define_type", |runtime, lua| {
        runtime.types.define(kind(lua, 1)?, count(lua, 2)?);
        Ok(0)
    });
    // Every native checks the stack, so this has nothing left to do.
    natives.raw("check_stack", |_, _| Ok(0));

    // Such a value may be stored as it is, and a script can tamper with the string methods that have made its bytes.
    natives.raw("new_cdata", |runtime, lua| {
        let (kind, bytes) = (kind(lua, 1)?, text(lua, 2)?);
        if let Some(extension) = kind.extension() {
            runtime.with_buffer(|value| check_values(value.ext(extension, bytes)))?;
        }
        runtime.types.push(lua, kind, bytes);
        Ok(1)
    });
    natives.raw("kind_of", |runtime, lua| {
        let Value::Cdata(cdata) = lua.get(Slot(1)) else { return Ok(0) };
        Ok(runtime.types.kind_of(cdata).map(|kind| lua.push_str(kind.name())).iter().len())
    });
    natives.raw("bytes_of", |_, lua| {
        let Value::Cdata(cdata) = lua.get(Slot(1)) else { return Err("it is not cdata".into()) };
        lua.push_str(cdata.bytes);
        Ok(1)
    });

    natives.raw("encode", |runtime, lua| {
        runtime.with_buffer(|out| {
            Encoder { runtime, options: &Options::read(lua, Slot(2)), out }.value(lua, Slot(1))?;
            lua.push_str(out);
            Ok(1)
        })
    });
    // Both give the position after the value too.
    natives.raw("decode", |runtime, lua| {
        let (value, next) = checked_value(lua)?;
        Decoder { runtime, options: &Options::read(lua, Slot(3)) }
            .value(lua, &mut Reader::new(value))?;
        lua.push_number(next as f64);
        Ok(2)
    });
    natives.raw("decode_object", |runtime, lua| {
        let (value, next) = checked_value(lua)?;
        runtime.types.push(lua, Kind::Object, value);
        lua.push_number(next as f64);
        Ok(2)
    });
}

//! JSON, by way of MessagePack, so that the codec alone knows what a Lua value stands for.
//!
//! Tarantool's JSON has `nan`, `inf` and strings that are not UTF-8, and `serde_json` has none of them.

mod read;
mod write;

use crate::lua::codec::{Decoder, Encoder, Options};
use crate::lua::natives::{Natives, count, text};
use crate::lua::vm::Slot;
use crate::proto::msgpack::Reader;

/// Both directions recurse, so no option goes beyond this.
const MAX_DEPTH: u32 = 1000;

pub fn register(natives: &mut Natives) {
    // It takes the value, the options, and the digits of a number.
    natives.raw("json_encode", |runtime, lua| {
        let options = &Options { error_as_ext: false, ..Options::read(lua, Slot(2)) };
        let precision = count(lua, 3)?;
        runtime.with_buffer(|value| {
            Encoder { runtime, options, out: value }.value(lua, Slot(1))?;
            runtime.with_buffer(|out| {
                write::Writer { runtime, lua, precision, out }.value(&mut Reader::new(value), 0)?;
                lua.push_str(out);
                Ok(1)
            })
        })
    });
    // It takes the text, the options, the greatest depth, and whether a number may be NaN or infinite.
    natives.raw("json_decode", |runtime, lua| {
        let limits = read::Limits {
            max_depth: count::<u32>(lua, 3)?.min(MAX_DEPTH),
            allows_invalid_numbers: lua.get(Slot(4)).is_true(),
        };
        runtime.with_buffer(|value| {
            read::to_msgpack(text(lua, 1)?, limits, value)?;
            Decoder { runtime, options: &Options::read(lua, Slot(2)) }
                .value(lua, &mut Reader::new(value))?;
            Ok(1)
        })
    });
    natives.plain("number_text", |number: f64, precision: usize| {
        Ok(write::number_text(number, precision))
    });
}

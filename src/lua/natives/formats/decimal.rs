//! Decimals. An operand may also be a number, a 64-bit integer or a string.

use crate::lua::Runtime;
use crate::lua::codec::{Decoder, Kind, Options};
use crate::lua::failure::Result;
use crate::lua::natives::Natives;
use crate::lua::vm::{Lua, Slot, Value};
use crate::proto::msgpack::Reader;
use crate::proto::{Decimal, Precision};

pub fn register(natives: &mut Natives) {
    natives.raw("decimal_new", |runtime, lua| unary(runtime, lua, Some));
    natives.raw("decimal_negated", |runtime, lua| unary(runtime, lua, Decimal::negated));
    natives.raw("decimal_abs", |runtime, lua| unary(runtime, lua, Decimal::abs));
    natives.raw("decimal_exp", |runtime, lua| unary(runtime, lua, Decimal::exp));
    natives.raw("decimal_ln", |runtime, lua| unary(runtime, lua, Decimal::ln));
    natives.raw("decimal_log10", |runtime, lua| unary(runtime, lua, Decimal::log10));
    natives.raw("decimal_sqrt", |runtime, lua| unary(runtime, lua, Decimal::sqrt));
    natives.raw("decimal_trim", |runtime, lua| unary(runtime, lua, |own| Some(own.trimmed())));

    natives.raw("decimal_sum", |runtime, lua| {
        binary(runtime, lua, |left, right| left.sum(right, false, Precision::Narrow))
    });
    natives.raw("decimal_difference", |runtime, lua| {
        binary(runtime, lua, |left, right| left.sum(right, true, Precision::Narrow))
    });
    natives.raw("decimal_product", |runtime, lua| binary(runtime, lua, Decimal::product));
    natives.raw("decimal_quotient", |runtime, lua| binary(runtime, lua, Decimal::quotient));
    natives.raw("decimal_remainder", |runtime, lua| binary(runtime, lua, Decimal::remainder));
    natives.raw("decimal_power", |runtime, lua| binary(runtime, lua, Decimal::power));

    natives.raw("decimal_round", |runtime, lua| scaled(runtime, lua, Decimal::rounded));
    natives.raw("decimal_rescale", |runtime, lua| scaled(runtime, lua, Decimal::rescaled));

    natives.raw("decimal_compare", |runtime, lua| {
        lua.push_number(operand(runtime, lua, 1)?.compare(&operand(runtime, lua, 2)?) as i8);
        Ok(1)
    });
    natives.raw("decimal_precision", |runtime, lua| {
        lua.push_number(operand(runtime, lua, 1)?.precision() as f64);
        Ok(1)
    });
    natives.raw("decimal_scale", |runtime, lua| {
        lua.push_number(operand(runtime, lua, 1)?.scale() as f64);
        Ok(1)
    });
    natives.raw("decimal_text", |runtime, lua| {
        lua.push_str(operand(runtime, lua, 1)?.to_plain_text());
        Ok(1)
    });
}

fn operand(runtime: &Runtime, lua: &Lua, slot: u32) -> Result<Decimal> {
    let decimal = match lua.get(Slot(slot)) {
        Value::Cdata(cdata) if runtime.types.kind_of(cdata) == Some(Kind::Decimal) => {
            Decimal::decode(cdata.bytes).filter(|decimal| decimal.fits(Precision::Narrow))
        }
        Value::Number(number) | Value::F64(number) => {
            Decimal::operand_from(number, Precision::Narrow)
        }
        Value::Int(number) => Some(Decimal::from_integer(number.into())),
        Value::Uint(number) => Some(Decimal::from_integer(number.into())),
        Value::Str(text) => Decimal::parse_rounded(text),
        _ => return Err(format!("expected decimal, number or string as {slot} argument").into()),
    };
    decimal
        .ok_or_else(|| format!("incorrect value to convert to decimal as {slot} argument").into())
}

fn unary(
    runtime: &Runtime,
    lua: &Lua,
    operation: impl FnOnce(Decimal) -> Option<Decimal>,
) -> Result<usize> {
    let result =
        operation(operand(runtime, lua, 1)?).filter(|result| result.fits(Precision::Narrow));
    let result = result.ok_or("decimal operation failed")?;
    runtime.with_buffer(|encoded| {
        result.encode(encoded);
        Decoder { runtime, options: &Options::DEFAULT }
            .value(lua, &mut Reader::new(encoded))
            .map(|()| 1)
    })
}

fn binary(
    runtime: &Runtime,
    lua: &Lua,
    operation: fn(Decimal, Decimal) -> Option<Decimal>,
) -> Result<usize> {
    let right = operand(runtime, lua, 2)?;
    unary(runtime, lua, |left| operation(left, right))
}

fn scaled(
    runtime: &Runtime,
    lua: &Lua,
    operation: fn(Decimal, i64) -> Option<Decimal>,
) -> Result<usize> {
    let Value::Number(scale) = lua.get(Slot(2)) else {
        return Err("the scale must be a number".into());
    };
    unary(runtime, lua, |decimal| operation(decimal, scale as i64))
}

//! The operators that derive a value from the old one: arithmetic, bits and splice.

use super::parse::{Action, Operation};
use crate::proto::msgpack::{Encode, Token};
use crate::proto::{Decimal, Precision, Result};
use crate::storage::field::Number;

/// The decimals among the operands of an addition.
pub fn decimals(operation: &Operation, old: Token) -> impl Iterator<Item = Decimal> {
    let operands = match operation.action {
        Action::Add(argument) => [Some(argument), operation.number(old).ok()],
        _ => [None, None],
    };
    let decode = |number| {
        if let Some(Number::Decimal(bytes)) = number { Decimal::decode(bytes) } else { None }
    };
    operands.map(decode).into_iter().flatten()
}

/// The encoded new value.
pub fn compute(operation: &Operation, old: Token, precision: Precision) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    match (operation.action, old) {
        (Action::Add(argument), _) => {
            add(operation, operation.number(old)?, argument, precision, &mut out)?
        }
        (Action::Bitwise(combine, argument), Token::Uint(old)) => {
            _ = out.uint(combine(old, argument))
        }
        (Action::Bitwise(..), _) => return Err(operation.wrong_type("a positive integer")),
        (Action::Splice { offset, length, text, .. }, Token::Str(bytes) | Token::Bin(bytes)) => {
            let new =
                splice(bytes, offset, length, text).ok_or_else(|| operation.out_of_bound())?;
            if matches!(old, Token::Str(_)) {
                out.str(new)
            } else {
                out.bin(&new)
            };
        }
        _ => return Err(operation.wrong_type("a string or varbinary")),
    }
    Ok(out)
}

fn add(
    operation: &Operation,
    old: Number,
    argument: Number,
    precision: Precision,
    out: &mut Vec<u8>,
) -> Result<()> {
    let is_subtraction = operation.symbol == '-';
    match (old, argument) {
        (Number::Integer(a), Number::Integer(b)) => {
            let sum = if is_subtraction { a - b } else { a + b };
            match (u64::try_from(sum), i64::try_from(sum)) {
                (Ok(sum), _) => out.uint(sum),
                (_, Ok(sum)) => out.int(sum),
                _ => return Err(operation.overflow()),
            };
        }
        (Number::Decimal(_), _) | (_, Number::Decimal(_)) => {
            let operand = |number| match number {
                Number::Float(value) => Decimal::operand_from(value, precision),
                number => number.to_decimal(),
            };
            let (a, b) = operand(old)
                .zip(operand(argument))
                .ok_or_else(|| operation.wrong_type("a number convertible to decimal"))?;
            a.sum(b, is_subtraction, precision)
                .ok_or_else(|| operation.decimal_overflow())?
                .encode(out);
        }
        _ => {
            let (a, b) = (old.to_f64(), argument.to_f64());
            let sum = if is_subtraction { a - b } else { a + b };
            // Tarantool keeps the narrow form whenever it loses nothing.
            if sum.is_finite() && f64::from(sum as f32) == sum {
                out.f32(sum as f32)
            } else {
                out.f64(sum)
            };
        }
    }
    Ok(())
}

/// A negative `offset` counts from the end, which is -1; a negative `length` spares that many bytes.
fn splice(old: &[u8], offset: i64, length: i64, text: &[u8]) -> Option<Vec<u8>> {
    let start = match usize::try_from(offset) {
        Ok(start) => start.min(old.len()),
        Err(_) => (old.len() + 1).checked_add_signed(offset as isize)?,
    };
    let (head, tail) = old.split_at(start);
    let cut = match usize::try_from(length) {
        Ok(cut) => cut.min(tail.len()),
        Err(_) => tail.len().saturating_add_signed(length as isize),
    };
    Some([head, text, &tail[cut..]].concat())
}

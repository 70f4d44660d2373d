//! The checks on a client's request that rows from a log are spared.

use super::msgpack::{EXT_DATETIME, EXT_DECIMAL, EXT_INTERVAL, EXT_UUID, Malformed, Reader, Token};
use super::{Code, Decimal, Result};

/// How deep arrays and maps may nest in a request.
pub const MAX_DEPTH: usize = 1000;

/// The bytes of the next value, if it and the extensions in it are well formed. For a body that is too
/// short to nest deeply, reading each value so spares it a pass through [`check_values`].
#[inline(always)]
pub fn checked_value<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8], Malformed> {
    reader.value_with(is_well_formed)
}

/// Checks the nesting of `body`, and the content of every extension that Tarantool knows. A peer
/// of that kind would refuse a row with a malformed one.
pub fn check_values(body: &[u8]) -> Result<()> {
    let mut reader = Reader::new(body);
    // How many values each enclosing container still has, but for the innermost.
    let (mut outer, mut left) = (Vec::new(), u64::from(!body.is_empty()));
    loop {
        while left == 0 {
            let Some(rest) = outer.pop() else { return Ok(()) };
            left = rest;
        }
        left -= 1;
        let inner = match reader.token()? {
            Token::Array(len) => u64::from(len),
            Token::Map(len) => 2 * u64::from(len),
            Token::Ext(kind, payload) if !is_well_formed(kind, payload) => {
                return Err(Malformed.into());
            }
            _ => continue,
        };
        if outer.len() < MAX_DEPTH {
            outer.push(std::mem::replace(&mut left, inner));
        } else {
            return Err(Code::INVALID_MSGPACK.error(format!(
                "Invalid MsgPack - values nest deeper than the limit of {MAX_DEPTH}"
            )));
        }
    }
}

fn is_well_formed(kind: i8, payload: &[u8]) -> bool {
    match kind {
        EXT_DECIMAL => Decimal::decode(payload).is_some_and(|decimal| decimal.is_portable()),
        EXT_UUID => payload.len() == 16,
        EXT_DATETIME => matches!(payload.len(), 8 | 16),
        EXT_INTERVAL => is_interval(payload),
        _ => true,
    }
}

/// A count, then that many pairs of a field from 0 to 8 and an integer.
fn is_interval(payload: &[u8]) -> bool {
    let Some((count, pairs)) = payload.split_first() else { return false };
    let mut reader = Reader::new(pairs);
    let mut is_pair = |_| {
        matches!(
            (reader.token(), reader.token()),
            (Ok(Token::Uint(0..=8)), Ok(Token::Uint(_) | Token::Int(_)))
        )
    };
    (0..*count).all(&mut is_pair) && reader.rest().is_empty()
}

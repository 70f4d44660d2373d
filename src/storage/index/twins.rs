//! Keys that Tarantool takes for one, though they sort apart here.
//!
//! It rounds a float to 15 digits to compare it with a decimal, which gives no order to sort by. Such
//! *twins* lie close together, so a unique index finds them by a look at the neighbours.

use super::{Index, Range};
use crate::proto::msgpack::{self, EXT_DECIMAL, Encode, NIL, Reader, Token};
use crate::storage::field::Number;
use crate::storage::tuple::Tuple;

fn inexact(value: &[u8]) -> Option<Number<'_>> {
    match Reader::new(value).token().ok()? {
        Token::F32(value) => Some(Number::Float(value.into())),
        Token::F64(value) => Some(Number::Float(value)),
        Token::Ext(EXT_DECIMAL, bytes) => Some(Number::Decimal(bytes)),
        _ => None,
    }
}

/// Whether a twin of `own` may lie at `value`, or beyond it.
fn is_close(own: Number, value: &[u8]) -> bool {
    let other = match Reader::new(value).token() {
        Ok(Token::Uint(value)) => value as f64,
        Ok(Token::Int(value)) => value as f64,
        _ => inexact(value).map_or(f64::NAN, Number::to_f64),
    };
    (own.to_f64() - other).abs() <= own.to_f64().abs() * 1e-14
}

fn array(parts: &[Vec<u8>]) -> Vec<u8> {
    msgpack::encoded(|out| out.array(parts.len()).raw(&parts.concat()))
}

impl Index {
    /// A tuple, other than one that `is_known`, whose key equals `key` in Tarantool. `key` has at least
    /// the index's own parts.
    pub fn twin_of(&self, key: &[u8], is_known: &impl Fn(&Tuple) -> bool) -> Option<&Tuple> {
        let parts: Vec<_> = msgpack::items(key).take(self.def.parts.len()).collect();
        let may_have_one = self.order.may_have_twins()
            && !parts.contains(&NIL)
            && parts.iter().any(|part| inexact(part).is_some());
        let mut prefixes = vec![Vec::new()];
        for part in parts.iter().filter(|_| may_have_one) {
            let extended = |prefix: Vec<Vec<u8>>| {
                let values = self.twin_values(&prefix, part).into_iter().chain([part.to_vec()]);
                values.map(move |value| [&prefix[..], &[value]].concat())
            };
            prefixes = prefixes.into_iter().flat_map(extended).collect();
        }
        let found = prefixes
            .iter()
            .filter(|_| may_have_one)
            .filter_map(|parts| self.get(&self.order.exact(&array(parts)).ok()?));
        found.into_iter().find(|tuple| !is_known(tuple))
    }

    /// The twins of `value` that stand after `prefix` in some key.
    fn twin_values(&self, prefix: &[Vec<u8>], value: &[u8]) -> Vec<Vec<u8>> {
        let (Some(own), mut twins) = (inexact(value), Vec::new()) else { return Vec::new() };
        for range in [Range::Lt, Range::Gt] {
            let mut at = value.to_vec();
            while let Some(next) = self.neighbour(prefix, at, range).filter(|it| is_close(own, it))
            {
                if inexact(&next).is_some_and(|other| own.is_like(other)) {
                    twins.push(next.clone());
                }
                at = next;
            }
        }
        twins
    }

    /// The next other value after `prefix`, in the direction of `range`.
    fn neighbour(&self, prefix: &[Vec<u8>], value: Vec<u8>, range: Range) -> Option<Vec<u8>> {
        let (shared, longer) = (array(prefix), array(&[prefix, &[value]].concat()));
        let (shared, longer) = (self.order.prefix(&shared).ok()?, self.order.prefix(&longer).ok()?);
        let entry = self.scan(&self.entries, range, &longer, None).next()?;
        let key = self
            .order
            .compare_with_key(entry, &shared)
            .is_eq()
            .then(|| self.order.position_of(entry))?;
        msgpack::items(&key).nth(prefix.len()).map(<[u8]>::to_vec)
    }

    /// This is like [`twin_of`](Self::twin_of), for each key of `tuple`.
    pub fn twin_of_tuple(
        &self,
        tuple: &Tuple,
        is_known: &impl Fn(&Tuple) -> bool,
    ) -> Option<&Tuple> {
        let mut entries = self.order.may_have_twins().then(|| self.order.entries(tuple))?;
        entries.find_map(|entry| self.twin_of(&self.order.position_of(entry), is_known))
    }
}

//! A name for a key that is the same for each of its spellings.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{KeyDef, Part, Value};
use crate::proto::msgpack::Encode;
use crate::storage::field::{Number, Scalar};

/// With a known seed, a client could choose two keys that have one hash.
static SEED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

/// A hash that is wide enough to stand for its key. It means nothing outside this process.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId([u64; 2]);

impl KeyDef {
    /// Returns `None` unless `key` names one tuple.
    pub fn identify(&self, key: &[u8]) -> Option<KeyId> {
        let key = self.exact(key).ok()?;
        if self.is_decided_by_hint {
            return Some(KeyId([key.hint, 0]));
        }
        let mut canonical = Vec::with_capacity(64);
        self.values(&key)
            .zip(&self.parts)
            .for_each(|(value, part)| put(part, value, &mut canonical));
        let hash = xxh3_128_with_seed(&canonical, *SEED);
        Some(KeyId([hash as u64, (hash >> 64) as u64]))
    }
}

fn put(part: &Part, value: Value, out: &mut Vec<u8>) {
    match (value.scalar, &part.collation) {
        (Scalar::Nil, _) => out.array(0),
        (Scalar::Bool(value), _) => out.bool(value),
        (Scalar::Number(number), _) => put_number(number, out),
        (Scalar::Str(text), Some(collation)) => out.str(collation.sort_key(text)),
        (Scalar::Str(text), None) => out.str(text),
        (Scalar::Bin(bytes), _) => out.bin(bytes),
        (Scalar::Uuid(bytes), _) => out.ext(0, bytes),
        (Scalar::Datetime { seconds, nanoseconds }, _) => {
            out.array(2).int(seconds).int(nanoseconds.into())
        }
    };
    if part.is_hashed {
        let (is_narrow, decimal) = value.hashed_form();
        out.bool(is_narrow).bin(decimal.unwrap_or_default());
    }
}

fn put_number<'a>(number: Number, out: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
    let integer = |value: i128, out: &'a mut Vec<u8>| out.ext(1, &value.to_le_bytes());
    if let Number::Integer(value) = number {
        return integer(value, out);
    }
    let Some(decimal) = number.to_decimal() else {
        return out.ext(2, number.to_f64().to_string().as_bytes());
    };
    // The plain text of a huge exponent would be as long as that.
    let plain = (number.to_f64().abs() < 1e20 && number.to_f64().fract() == 0.0)
        .then(|| decimal.to_plain_text());
    let whole = plain.as_deref().and_then(|text| {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        fraction.bytes().all(|digit| digit == b'0').then(|| whole.parse().ok())?
    });
    match whole {
        Some(value) => integer(value, out),
        None => out.ext(2, decimal.to_shortest_text().as_bytes()),
    }
}

#[cfg(test)]
mod tests {
    use itertools::iproduct;

    use super::*;
    use crate::proto::Decimal;
    use crate::storage::field::FieldType;

    #[test]
    fn two_keys_have_one_id_just_if_their_index_holds_them_equal() {
        let part = Part {
            field: 0,
            path: Vec::new(),
            kind: FieldType::Scalar,
            collation: None,
            is_nullable: false,
            excludes_null: false,
            is_descending: false,
            is_hashed: false,
        };
        let key = |put: &dyn Fn(&mut Vec<u8>)| {
            let mut key = vec![0x91];
            put(&mut key);
            key
        };
        let decimals = ["100", "1E+2", "100.00", "0.5", "0.50", "-0.0", "100.000000000000000001"];
        let keys: Vec<_> = (decimals.iter())
            .map(|text| key(&|out| Decimal::parse(text).unwrap().encode(out)))
            .chain([0.0, 0.5, 100.0, 1e30, f64::INFINITY].map(|it| key(&|out| _ = out.f64(it))))
            .chain([0u64, 100, u64::MAX].map(|it| key(&|out| _ = out.uint(it))))
            .chain([vec![0x91, 0xd0, 100], key(&|out| _ = out.str("100")), vec![0x91, 0xc3]])
            .chain([key(&|out| _ = out.bin(b"100"))])
            .collect();
        let order = KeyDef::new(&[part], true, &[]);
        for (a, b) in iproduct!(&keys, &keys) {
            let is_equal = order.compare_keys(&order.exact(a).unwrap(), &order.exact(b).unwrap());
            assert_eq!(order.identify(a) == order.identify(b), is_equal.is_eq(), "{a:x?} {b:x?}");
        }
    }
}

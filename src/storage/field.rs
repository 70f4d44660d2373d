//! Field types, and the order of the values that an index can hold.

use std::cmp::Ordering;
use std::fmt;
use std::ops::RangeInclusive;

use crate::proto::msgpack::{EXT_DATETIME, EXT_DECIMAL, EXT_INTERVAL, EXT_UUID, Token};
use crate::proto::{Decimal, Precision};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FieldType {
    Any,
    Unsigned,
    Integer,
    Number,
    Double,
    String,
    Varbinary,
    Boolean,
    Scalar,
    Decimal,
    Uuid,
    Datetime,
    Interval,
    Array,
    Map,
    /// `int8` to `uint64`.
    Sized {
        bits: u8,
        is_signed: bool,
    },
    /// `decimal32` to `decimal256`, by their digits. The field has the scale.
    FixedDecimal {
        digits: u8,
    },
    /// `float32` and `float64`, which take no other encoding.
    Float {
        bits: u8,
    },
}

/// Each type's own name comes before its aliases.
const NAMES: &[(&str, FieldType)] = &[
    ("any", FieldType::Any),
    ("unsigned", FieldType::Unsigned),
    ("integer", FieldType::Integer),
    ("number", FieldType::Number),
    ("double", FieldType::Double),
    ("string", FieldType::String),
    ("varbinary", FieldType::Varbinary),
    ("boolean", FieldType::Boolean),
    ("scalar", FieldType::Scalar),
    ("decimal", FieldType::Decimal),
    ("uuid", FieldType::Uuid),
    ("datetime", FieldType::Datetime),
    ("interval", FieldType::Interval),
    ("array", FieldType::Array),
    ("map", FieldType::Map),
    ("int8", FieldType::Sized { bits: 8, is_signed: true }),
    ("uint8", FieldType::Sized { bits: 8, is_signed: false }),
    ("int16", FieldType::Sized { bits: 16, is_signed: true }),
    ("uint16", FieldType::Sized { bits: 16, is_signed: false }),
    ("int32", FieldType::Sized { bits: 32, is_signed: true }),
    ("uint32", FieldType::Sized { bits: 32, is_signed: false }),
    ("int64", FieldType::Sized { bits: 64, is_signed: true }),
    ("uint64", FieldType::Sized { bits: 64, is_signed: false }),
    ("float32", FieldType::Float { bits: 32 }),
    ("float64", FieldType::Float { bits: 64 }),
    ("decimal32", FieldType::FixedDecimal { digits: 9 }),
    ("decimal64", FieldType::FixedDecimal { digits: 18 }),
    ("decimal128", FieldType::FixedDecimal { digits: 38 }),
    ("decimal256", FieldType::FixedDecimal { digits: 76 }),
    ("*", FieldType::Any),
    ("num", FieldType::Unsigned),
    ("str", FieldType::String),
];

impl FieldType {
    /// Whether its values are all datetimes, or all numbers that can count the seconds since 1970.
    pub fn can_hold_time(self) -> bool {
        use FieldType::*;
        matches!(self.unsized_form(), Datetime | Unsigned | Integer | Number | Double | Decimal)
    }

    pub fn named(name: &str) -> Option<Self> {
        NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, kind)| *kind)
    }

    #[inline]
    pub fn accepts(self, token: &Token) -> bool {
        let own = match *token {
            Token::Nil => return self == Self::Any,
            Token::Uint(_) | Token::Int(_) if self == Self::Double => return true,
            Token::Uint(value)
                if self.range().is_some_and(|range| range.contains(&value.into())) =>
            {
                return true;
            }
            Token::Int(value)
                if self
                    .range()
                    .is_some_and(|range| *range.start() < 0 && range.contains(&value.into())) =>
            {
                return true;
            }
            Token::Uint(_) => Self::Unsigned,
            Token::Int(_) => Self::Integer,
            Token::F32(_) => Self::Float { bits: 32 },
            Token::F64(_) => Self::Float { bits: 64 },
            Token::Bool(_) => Self::Boolean,
            Token::Str(_) => Self::String,
            Token::Bin(_) => Self::Varbinary,
            Token::Array(_) => Self::Array,
            Token::Map(_) => Self::Map,
            Token::Ext(EXT_DECIMAL, bytes) if Decimal::decode(bytes).is_some() => match self {
                Self::FixedDecimal { .. } => self,
                _ => Self::Decimal,
            },
            Token::Ext(EXT_UUID, bytes) if bytes.len() == 16 => Self::Uuid,
            Token::Ext(EXT_DATETIME, bytes) if matches!(bytes.len(), 8 | 16) => Self::Datetime,
            Token::Ext(EXT_INTERVAL, _) => Self::Interval,
            Token::Ext(..) => Self::Any,
        };
        self.contains(own)
    }

    /// Whether every value of type `other` is one of this type too.
    #[inline]
    pub fn contains(self, other: Self) -> bool {
        match self {
            _ if self == other => true,
            Self::Any => true,
            Self::Scalar => other.is_indexable(),
            Self::Number => matches!(
                other.unsized_form(),
                Self::Unsigned | Self::Integer | Self::Double | Self::Decimal
            ),
            Self::Integer => matches!(other.unsized_form(), Self::Unsigned | Self::Integer),
            Self::Double => other.unsized_form() == self || Self::Integer.contains(other),
            Self::Unsigned | Self::Decimal => other.unsized_form() == self,
            Self::FixedDecimal { digits } => {
                matches!(other, Self::FixedDecimal { digits: fewer } if fewer <= digits)
            }
            _ => self.range().zip(other.range()).is_some_and(|(ours, theirs)| {
                ours.start() <= theirs.start() && theirs.end() <= ours.end()
            }),
        }
    }

    /// The type that has the same order and no limit on width.
    #[inline]
    pub fn unsized_form(self) -> Self {
        match self {
            Self::Sized { is_signed: true, .. } => Self::Integer,
            Self::Sized { is_signed: false, .. } => Self::Unsigned,
            Self::Float { .. } => Self::Double,
            Self::FixedDecimal { .. } => Self::Decimal,
            other => other,
        }
    }

    /// The values of a sized integer type.
    #[inline]
    pub fn range(self) -> Option<RangeInclusive<i128>> {
        match self {
            Self::Sized { bits, is_signed: true } => {
                Some(-(1 << (bits - 1))..=(1 << (bits - 1)) - 1)
            }
            Self::Sized { bits, is_signed: false } => Some(0..=(1 << bits) - 1),
            _ => None,
        }
    }

    pub fn is_indexable(self) -> bool {
        !matches!(self, Self::Any | Self::Interval | Self::Array | Self::Map)
    }
}

impl fmt::Display for FieldType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES.iter().find(|(_, kind)| kind == self).map_or("", |(name, _)| name))
    }
}

/// What Tarantool's errors call a value's encoding.
pub fn encoding_name(token: &Token) -> &'static str {
    match token {
        Token::Nil => "nil",
        Token::Bool(_) => "boolean",
        Token::Uint(_) => "unsigned",
        Token::Int(_) => "integer",
        Token::F32(_) => "float",
        Token::F64(_) => "double",
        Token::Str(_) => "string",
        Token::Bin(_) => "blob",
        Token::Ext(..) => "extension",
        Token::Array(_) => "array",
        Token::Map(_) => "map",
    }
}

/// One part of a key. The variants stand in the order in which `scalar` sorts them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scalar<'a> {
    Nil,
    Bool(bool),
    Number(Number<'a>),
    Str(&'a [u8]),
    Bin(&'a [u8]),
    Uuid(&'a [u8]),
    Datetime { seconds: i64, nanoseconds: i32 },
}

impl<'a> Scalar<'a> {
    /// Values that no index accepts were refused before they got here.
    #[inline]
    pub fn new(token: Token<'a>, kind: FieldType) -> Self {
        let integer = |value: i128| match kind.unsized_form() {
            FieldType::Double => Self::Number(Number::Float(value as f64)),
            _ => Self::Number(Number::Integer(value)),
        };
        match token {
            Token::Bool(value) => Self::Bool(value),
            Token::Uint(value) => integer(value.into()),
            Token::Int(value) => integer(value.into()),
            Token::F32(value) => Self::Number(Number::Float(value.into())),
            Token::F64(value) => Self::Number(Number::Float(value)),
            Token::Str(bytes) => Self::Str(bytes),
            Token::Bin(bytes) => Self::Bin(bytes),
            Token::Ext(EXT_DECIMAL, bytes) => Self::Number(Number::Decimal(bytes)),
            Token::Ext(EXT_UUID, bytes) => Self::Uuid(bytes),
            Token::Ext(EXT_DATETIME, bytes) => Self::Datetime {
                seconds: i64::from_le_bytes(padded(bytes)),
                nanoseconds: i32::from_le_bytes(padded(bytes.get(8..).unwrap_or_default())),
            },
            Token::Nil | Token::Ext(..) | Token::Array(_) | Token::Map(_) => Self::Nil,
        }
    }

    /// 64 bits that never contradict the order of values of type `kind`.
    #[inline]
    pub fn hint(self, kind: FieldType) -> u64 {
        let kind = kind.unsized_form();
        let signed = |value: i128| (value - i128::from(i64::MIN)).min(u64::MAX.into()) as u64;
        let (class, bits) = match self {
            Self::Nil => (0, 0),
            Self::Bool(value) => (1, u64::from(value) << 63),
            Self::Number(Number::Integer(value)) if kind == FieldType::Unsigned => {
                (2, value as u64)
            }
            Self::Number(Number::Integer(value)) if kind == FieldType::Integer => {
                (2, signed(value))
            }
            Self::Number(number) if kind == FieldType::Double => (2, number.ordered_bits()),
            Self::Number(number) => (2, number.rounded().ordered_bits()),
            Self::Str(bytes) => (3, u64::from_be_bytes(padded(bytes))),
            Self::Bin(bytes) => (4, u64::from_be_bytes(padded(bytes))),
            Self::Uuid(bytes) => (5, u64::from_be_bytes(padded(bytes))),
            Self::Datetime { seconds, .. } => (6, signed(seconds.into())),
        };
        if kind == FieldType::Scalar { class << 61 | bits >> 3 } else { bits }
    }
}

/// The first `N` bytes, with zeros for those that are missing.
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut prefix = [0; N];
    let len = bytes.len().min(N);
    prefix[..len].copy_from_slice(&bytes[..len]);
    prefix
}

/// Numbers compare by value, whatever their encoding. NaN is below them all.
///
/// Against a decimal, Tarantool rounds a float to 15 digits. Two floats can then both equal one
/// decimal, which is no order to sort by, so here the rest of the digits break the tie.
#[derive(Debug, Clone, Copy)]
pub enum Number<'a> {
    Integer(i128),
    Float(f64),
    /// The content of the extension.
    Decimal(&'a [u8]),
}

impl Number<'_> {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
            Self::Decimal(bytes) => Decimal::decode(bytes).map_or(0.0, Decimal::to_f64),
        }
    }

    /// Returns `None` for an infinity or NaN.
    pub fn to_decimal(self) -> Option<Decimal> {
        match self {
            Self::Integer(value) => Some(Decimal::from_integer(value)),
            // Where integers are, a float must count as exactly what it counts as against them.
            Self::Float(value) if value.fract() == 0.0 && value.abs() <= u64::MAX as f64 => {
                Some(Decimal::from_integer(value as i128))
            }
            Self::Float(value) => Decimal::nearest_to(value),
            Self::Decimal(bytes) => Decimal::decode(bytes),
        }
    }

    /// A float with a fraction as it counts against a decimal; any other number as it is.
    fn rounded(self) -> Self {
        match self {
            Self::Float(value) if value.fract() != 0.0 && value.abs() < 1e15 => {
                Self::Float(format!("{value:.14e}").parse().unwrap_or(value))
            }
            other => other,
        }
    }

    /// Whether Tarantool takes a float and a decimal for equal.
    pub fn is_like(self, other: Self) -> bool {
        match (self, other) {
            (Self::Float(float), Self::Decimal(bytes))
            | (Self::Decimal(bytes), Self::Float(float)) => {
                let pair =
                    Decimal::operand_from(float, Precision::Wide).zip(Decimal::decode(bytes));
                pair.is_some_and(|(a, b)| a.compare(&b).is_eq())
            }
            _ => false,
        }
    }

    fn cmp_as_decimals(self, other: Self) -> Ordering {
        match (self.to_decimal(), other.to_decimal()) {
            (Some(a), Some(b)) => a.compare(&b),
            (None, _) if self.to_f64() > 0.0 => Ordering::Greater,
            (None, _) => Ordering::Less,
            (_, None) => other.cmp_as_decimals(self).reverse(),
        }
    }

    /// The nearest double, as an integer of the same order.
    fn ordered_bits(self) -> u64 {
        // Adding zero turns -0.0 into 0.0.
        match self.to_f64() + 0.0 {
            value if value.is_nan() => 0,
            value if value < 0.0 => !value.to_bits(),
            value => value.to_bits() | 1 << 63,
        }
    }
}

impl Ord for Number<'_> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let rounded = || self.ordered_bits().cmp(&other.ordered_bits());
        // A double that equals an integer's rounding is whole, so converting it back is exact.
        match (*self, *other) {
            (Self::Integer(a), Self::Integer(b)) => a.cmp(&b),
            (Self::Float(_), Self::Float(_)) => rounded(),
            (Self::Integer(a), Self::Float(b)) => rounded().then(a.cmp(&(b as i128))),
            (Self::Float(a), Self::Integer(b)) => rounded().then((a as i128).cmp(&b)),
            _ => self
                .rounded()
                .cmp_as_decimals(other.rounded())
                .then_with(|| self.cmp_as_decimals(*other)),
        }
    }
}

impl PartialOrd for Number<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Number<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Number<'_> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_sort_as_in_tarantool_and_hints_never_disagree() {
        const BIG: u64 = 1 << 53;
        let rising: &[&[Token]] = &[
            &[Token::Nil],
            &[Token::Bool(false)],
            &[Token::Bool(true)],
            &[Token::F64(f64::NAN)],
            &[Token::F64(f64::NEG_INFINITY)],
            &[Token::Int(i64::MIN)],
            &[Token::F32(-1.5)],
            &[Token::Uint(0), Token::F64(-0.0), Token::F32(0.0)],
            &[Token::F64(0.1), Token::Ext(EXT_DECIMAL, &[1, 0x1c])],
            &[Token::Ext(EXT_DECIMAL, &[1, 0x3c])],
            &[Token::F64(0.1 + 0.2)],
            &[
                Token::Uint(2),
                Token::Int(2),
                Token::F64(2.0),
                Token::Ext(EXT_DECIMAL, &[2, 0x20, 0x0c]),
            ],
            &[Token::Uint(BIG), Token::F64(BIG as f64)],
            &[Token::Uint(BIG + 1)],
            &[Token::Uint(u64::MAX - 1)],
            &[Token::Uint(u64::MAX)],
            &[Token::F64(u64::MAX as f64)],
            &[Token::Str(b"")],
            &[Token::Str(b"abcdefgh")],
            &[Token::Str(b"abcdefgh\0")],
            &[Token::Str(b"\xff")],
            &[Token::Bin(b"a")],
            &[Token::Ext(EXT_UUID, &[0; 16])],
            &[Token::Ext(EXT_DATETIME, &[0xff; 8])],
            &[Token::Ext(EXT_DATETIME, &[0; 8]), Token::Ext(EXT_DATETIME, &[0; 16])],
        ];
        let ranked = rising
            .iter()
            .enumerate()
            .flat_map(|(rank, equal)| equal.iter().map(move |token| (rank, token)));
        for kind in NAMES.iter().map(|(_, kind)| *kind).filter(|kind| {
            kind.is_indexable() && *kind != FieldType::Double && *kind == kind.unsized_form()
        }) {
            let values =
                ranked.clone().filter(|(_, token)| **token == Token::Nil || kind.accepts(token));
            for ((rank_a, a), (rank_b, b)) in itertools::iproduct!(values.clone(), values) {
                let (a, b) = (Scalar::new(*a, kind), Scalar::new(*b, kind));
                assert_eq!(a.cmp(&b), rank_a.cmp(&rank_b), "{kind}: {a:?} and {b:?}");
                assert_eq!(
                    a.hint(kind).cmp(&b.hint(kind)).then(a.cmp(&b)),
                    a.cmp(&b),
                    "{kind}: {a:?} and {b:?}"
                );
            }
        }
    }
}

//! Tarantool's decimal: MessagePack extension 1, a scale and then packed digits.

#[cfg(feature = "lua")]
mod math;

use std::cmp::Ordering;
use std::fmt;

use dec::{Context, Rounding};

use super::Version;
use super::msgpack::{EXT_DECIMAL, Encode, Reader, Token};

/// Room for 78 digits.
type Wide = dec::Decimal<26>;
const MAX_PACKED_LEN: usize = 39;
/// Beyond any release's, and far within what the library allows.
const MAX_SCALE: i64 = 2_000_000;

#[derive(Debug, Clone, Copy)]
pub struct Decimal(Wide);

/// What a release computes with, and can read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// 38 digits in all, around the point.
    Narrow,
    /// 76 significant digits, and an exponent of up to six.
    Wide,
}

impl Precision {
    pub const WIDE_SINCE: Version = Version::new(3, 5, 0);

    fn context(self) -> Context<Wide> {
        let (digits, lowest, highest) = match self {
            Self::Narrow => (38, -1, 37),
            Self::Wide => (76, -999_999, 999_999),
        };
        let mut context = Context::<Wide>::default();
        context.set_rounding(Rounding::HalfUp);
        context.set_precision(digits).expect("the precision fits");
        context.set_max_exponent(highest).expect("the exponent fits");
        context.set_min_exponent(lowest).expect("the exponent fits");
        context
    }
}

impl Decimal {
    /// `payload` is the content of the extension.
    pub fn decode(payload: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(payload);
        let scale = match reader.token().ok()? {
            Token::Uint(scale) => i64::try_from(scale).ok()?,
            Token::Int(scale) => scale,
            _ => return None,
        };
        // The library trusts its caller with the length.
        let is_sane = (1..=MAX_PACKED_LEN).contains(&reader.rest().len())
            && (-MAX_SCALE..=MAX_SCALE).contains(&scale);
        is_sane.then(|| Wide::from_packed_bcd(reader.rest(), scale as i32).ok().map(Self))?
    }

    /// Returns `None` unless `text` is a finite number that needs no rounding.
    pub fn parse(text: &str) -> Option<Self> {
        let mut context = Context::<Wide>::default();
        let decimal = context.parse(text).ok()?;
        (decimal.is_finite() && !context.status().inexact()).then_some(Self(decimal))
    }

    /// Whether a release of this precision can read it.
    pub fn fits(&self, precision: Precision) -> bool {
        let (digits, exponent) = (i64::from(self.0.digits()), i64::from(self.0.exponent()));
        match precision {
            Precision::Narrow => {
                digits.max(digits + exponent).max(-exponent) <= 38 && exponent < 38
            }
            Precision::Wide => digits <= 76 && (digits + exponent - 1).abs() <= 999_999,
        }
    }

    /// Whether it has at most `digits` digits, once the point is `scale` digits from its end.
    pub fn fits_fixed_point(mut self, digits: u8, scale: i64) -> bool {
        Context::<Wide>::default().reduce(&mut self.0);
        let zeros = i64::from(self.0.exponent()).saturating_add(scale);
        self.0.is_zero() || (0..=i64::from(digits) - i64::from(self.0.digits())).contains(&zeros)
    }

    pub fn encode(mut self, out: &mut Vec<u8>) {
        let (digits, scale) = self.0.to_packed_bcd().expect("a decimal is finite");
        out.ext(EXT_DECIMAL, Vec::new().int(scale.into()).raw(&digits));
    }

    pub fn from_integer(value: i128) -> Self {
        Self(Context::<Wide>::default().from_i128(value))
    }

    /// The shortest decimal that rounds to `value`. `None` unless it is finite.
    pub fn nearest_to(value: f64) -> Option<Self> {
        let text =
            Some(value).filter(|value| value.is_finite()).map(|value| format!("{value:e}"))?;
        Context::<Wide>::default().parse(text).ok().map(Self)
    }

    /// A float as an operand: rounded to 15 digits. `None` if it is out of range.
    pub fn operand_from(value: f64, precision: Precision) -> Option<Self> {
        let rounded: f64 =
            format!("{value:.14e}").parse().ok().filter(|value: &f64| value.is_finite())?;
        // The notation decides the scale: 100.0 is 100, but 1e20 keeps its exponent.
        let is_plain = rounded == 0.0 || (1e-4..1e15).contains(&rounded.abs());
        let text = if is_plain { format!("{rounded}") } else { format!("{rounded:e}") };
        let mut context = precision.context();
        let decimal = context.parse(text).ok()?;
        (decimal.is_finite() && !context.status().overflow()).then_some(Self(decimal))
    }

    /// Returns `None` on overflow.
    pub fn sum(mut self, other: Self, is_subtraction: bool, precision: Precision) -> Option<Self> {
        let mut context = precision.context();
        if is_subtraction {
            context.sub(&mut self.0, &other.0)
        } else {
            context.add(&mut self.0, &other.0)
        }
        (self.0.is_finite() && !context.status().overflow()).then_some(self)
    }

    /// Equal values give the same text, whatever their scale.
    pub fn to_shortest_text(mut self) -> String {
        Context::<Wide>::default().reduce(&mut self.0);
        if self.0.is_zero() { "0".into() } else { self.0.to_string() }
    }

    /// The text never has an exponent.
    pub fn to_plain_text(self) -> String {
        self.0.to_standard_notation_string()
    }

    /// Correctly rounded, so it keeps the order.
    pub fn to_f64(self) -> f64 {
        self.0.to_string().parse().unwrap_or_default()
    }

    pub fn compare(&self, other: &Self) -> Ordering {
        self.0.partial_cmp(&other.0).unwrap_or(Ordering::Equal)
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_keeps_its_scale_through_decoding_arithmetic_and_encoding() {
        let bytes = [0xd6, 0x01, 0x03, 0x12, 0x34, 0x0d];
        let decimal = Decimal::decode(&bytes[2..]).unwrap();
        assert_eq!(decimal.to_string(), "-12.340");
        let mut encoded = Vec::new();
        decimal
            .sum(Decimal::from_integer(0), false, Precision::Narrow)
            .unwrap()
            .encode(&mut encoded);
        assert_eq!(encoded, bytes);
        let float = Decimal::operand_from(0.1 + 0.2, Precision::Narrow).unwrap();
        assert_eq!(decimal.sum(float, true, Precision::Narrow).unwrap().to_string(), "-12.640");
    }

    #[test]
    fn a_malformed_or_oversized_decimal_is_refused() {
        let long = [&[0][..], &[0x11; 60], &[0x1c]].concat();
        for payload in [&[][..], &[0], &[0, 0x12], &[0, 0xaa, 0x1c], &[0xa1, b'x', 0x1c], &long] {
            assert!(Decimal::decode(payload).is_none(), "{payload:x?}");
        }
    }
}

//! What Lua's module `decimal` computes. An operation gives `None` if its result is undefined or out of range.

use dec::Context;

use super::{Decimal, Precision, Wide};

const DIGITS: i64 = 38;

impl Decimal {
    /// This is like [`parse`](Self::parse), but it rounds what has too many digits.
    pub fn parse_rounded(text: &[u8]) -> Option<Self> {
        let mut context = Precision::Narrow.context();
        let decimal = Self(context.parse(text).ok()?);
        decimal.checked(&context)
    }

    fn checked(self, context: &Context<Wide>) -> Option<Self> {
        let is_valid = self.0.is_finite() && !context.status().overflow();
        (is_valid && self.fits(Precision::Narrow)).then_some(self)
    }

    fn narrow(mut self, operation: impl FnOnce(&mut Context<Wide>, &mut Wide)) -> Option<Self> {
        let mut context = Precision::Narrow.context();
        operation(&mut context, &mut self.0);
        self.checked(&context)
    }

    /// The library's iterations may never converge on a subnormal result, so they run where there is none.
    fn iterated(mut self, operation: impl FnOnce(&mut Context<Wide>, &mut Wide)) -> Option<Self> {
        operation(&mut Precision::Wide.context(), &mut self.0);
        self.narrow(Context::<Wide>::plus)
    }

    pub fn product(self, other: Self) -> Option<Self> {
        self.narrow(|context, own| context.mul(own, &other.0))
    }

    pub fn quotient(self, other: Self) -> Option<Self> {
        self.narrow(|context, own| context.div(own, &other.0))
    }

    pub fn remainder(self, other: Self) -> Option<Self> {
        self.narrow(|context, own| context.rem(own, &other.0))
    }

    pub fn power(self, other: Self) -> Option<Self> {
        self.iterated(|context, own| context.pow(own, &other.0))
    }

    pub fn negated(self) -> Option<Self> {
        self.narrow(Context::<Wide>::minus)
    }

    pub fn abs(self) -> Option<Self> {
        self.narrow(Context::<Wide>::abs)
    }

    pub fn exp(self) -> Option<Self> {
        self.iterated(Context::<Wide>::exp)
    }

    /// Tarantool keeps one digit less of this than of other results.
    pub fn ln(self) -> Option<Self> {
        self.iterated(Context::<Wide>::ln)?.rounded(DIGITS - 1)
    }

    pub fn log10(self) -> Option<Self> {
        self.iterated(Context::<Wide>::log10)
    }

    pub fn sqrt(self) -> Option<Self> {
        self.iterated(|context, own| context.sqrt(own))
    }

    /// The number of digits after the point.
    pub fn scale(self) -> i64 {
        (-i64::from(self.0.exponent())).max(0)
    }

    /// The number of digits that it is written with, but for a lone zero before the point.
    pub fn precision(self) -> i64 {
        (i64::from(self.0.digits()) + i64::from(self.0.exponent().max(0))).max(self.scale())
    }

    /// Drops the zeros that end its fraction.
    pub fn trimmed(mut self) -> Self {
        self.0.trim();
        self
    }

    fn with_scale(self, scale: i64) -> Option<Self> {
        self.narrow(|context, own| context.rescale(own, &Self::from_integer((-scale).into()).0))
    }

    /// A scale that is negative, or not below its own, changes nothing.
    pub fn rounded(self, scale: i64) -> Option<Self> {
        if !(0..self.scale()).contains(&scale) {
            return Some(self);
        }
        // A carry adds no digit: 9.99 becomes 10, and not 10.0.
        let digits = (i64::from(self.0.digits()) - (self.scale() - scale)).max(1);
        let rounded = self.with_scale(scale)?;
        match i64::from(rounded.0.digits()) > digits {
            true => rounded.with_scale(scale - 1),
            false => Some(rounded),
        }
    }

    /// Rounds it, or appends zeros if they all fit.
    pub fn rescaled(self, scale: i64) -> Option<Self> {
        match scale {
            _ if scale <= self.scale() => self.rounded(scale),
            ..=DIGITS => self.with_scale(scale).or(Some(self)),
            _ => Some(self),
        }
    }
}

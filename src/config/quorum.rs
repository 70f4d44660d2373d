//! `replication_synchro_quorum`: a number, or a formula in N, the number of members.

use std::iter::Peekable;
use std::str::{Chars, FromStr};

use crate::proto::ReplicaId;

const MAX: usize = ReplicaId::COUNT - 1;
/// This also bounds the depth of the parser.
const MAX_LEN: usize = 256;

/// Its value for each number of members, from 1 on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct QuorumFormula([u8; MAX]);

impl QuorumFormula {
    pub fn of(&self, members: usize) -> usize {
        self.0[members.clamp(1, MAX) - 1].into()
    }
}

impl FromStr for QuorumFormula {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text: String = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let mut values = [0; MAX];
        for (members, slot) in (1..).zip(&mut values) {
            let mut formula =
                Formula { rest: text.chars().peekable(), members: f64::from(members) };
            let value = (text.len() <= MAX_LEN).then(|| formula.sum()).flatten();
            let value = value.filter(|_| formula.rest.next().is_none()).ok_or(
                "it must be a number, or a formula such as \"N / 2 + 1\" of N, numbers, + - * / %, \
                 brackets, and math.floor, ceil, min and max",
            )?;
            if !(1.0..=MAX as f64).contains(&value.floor()) {
                return Err(format!(
                    "it must be from 1 to {MAX}, and is {value} for N = {members}"
                ));
            }
            *slot = value as u8;
        }
        Ok(Self(values))
    }
}

/// The part of Lua that such formulas are written in. Its division does not round.
struct Formula<'a> {
    rest: Peekable<Chars<'a>>,
    members: f64,
}

impl Formula<'_> {
    fn sign(&mut self, signs: &str) -> Option<char> {
        self.rest.next_if_eq(&' ');
        self.rest.next_if(|next| signs.contains(*next))
    }

    fn sum(&mut self) -> Option<f64> {
        let mut value = self.product()?;
        while let Some(sign) = self.sign("+-") {
            value += self.product()? * if sign == '+' { 1.0 } else { -1.0 };
        }
        Some(value)
    }

    fn product(&mut self) -> Option<f64> {
        let mut value = self.operand()?;
        while let Some(sign) = self.sign("*/%") {
            let operand = self.operand()?;
            value = match sign {
                '*' => value * operand,
                '/' => value / operand,
                _ => value - (value / operand).floor() * operand,
            };
        }
        Some(value)
    }

    fn operand(&mut self) -> Option<f64> {
        if self.sign("-").is_some() {
            return self.operand().map(|value| -value);
        }
        let letters =
            std::iter::from_fn(|| self.rest.next_if(|c| c.is_alphanumeric() || *c == '.'));
        let word: String = letters.collect();
        if self.sign("(").is_none() {
            return if word == "N" { Some(self.members) } else { word.parse().ok() };
        }
        let mut arguments = vec![self.sum()?];
        while self.sign(",").is_some() {
            arguments.push(self.sum()?);
        }
        self.sign(")")?;
        match (word.strip_prefix("math.").unwrap_or(&word), &arguments[..]) {
            ("", [value]) => Some(*value),
            ("floor", [value]) => Some(value.floor()),
            ("ceil", [value]) => Some(value.ceil()),
            ("min", _) => arguments.into_iter().reduce(f64::min),
            ("max", _) => arguments.into_iter().reduce(f64::max),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_formula_is_rounded_down_only_at_the_end() {
        let values =
            |text: &str| [1, 2, 3, 4, 5].map(|n| text.parse::<QuorumFormula>().unwrap().of(n));
        assert_eq!(values("N / 2 + 1"), [1, 2, 2, 3, 3]);
        assert_eq!(values(" 2 "), [2; 5]);
        assert_eq!(values("N/2+N/2"), [1, 2, 3, 4, 5]);
        assert_eq!(values("math.min(N, 2 * (1 + 0.5))"), [1, 2, 3, 3, 3]);
        assert_eq!(values("max(1, -1 + N - N % 2)"), [1, 1, 1, 3, 3]);
    }

    #[test]
    fn a_formula_must_parse_and_fit_every_number_of_members() {
        let deep = "(".repeat(100_000);
        for text in [
            "",
            "0",
            "32",
            "N - 1",
            "N + 1",
            "N / 0",
            "n",
            "N N",
            "1 1",
            "(N",
            "os.exit(1)",
            "nan",
            &deep,
        ] {
            assert!(text.parse::<QuorumFormula>().is_err(), "{text:.20}");
        }
    }
}

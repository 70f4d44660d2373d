//! Numbers as spreadsheets and people write them: `1.234,50 €`, `(1,234.50)`, `1 234`.

const CURRENCIES: [char; 9] = ['$', '€', '£', '¥', '₽', '₹', '₩', '₴', '₺'];
/// These separate thousands, and never a fraction.
const GAPS: [char; 6] = [' ', '\u{a0}', '\u{2009}', '\u{202f}', '\'', '’'];
const MINUS_SIGNS: [char; 2] = ['-', '\u{2212}'];

/// What stands before a number's fraction. The other one may separate its thousands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DecimalMark {
    /// As in 1,234.5.
    Point,
    /// As in 1.234,5.
    Comma,
}

/// A number whose decimal mark is not known yet.
pub struct Spelling<'a> {
    pub currency: Option<char>,
    is_negative: bool,
    digits: &'a str,
    exponent: Option<i32>,
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

impl<'a> Spelling<'a> {
    pub fn of(text: &'a str) -> Option<Self> {
        let start = text.find(|it: char| it.is_ascii_digit() || ".,".contains(it))?;
        let end = 1 + text.rfind(|it: char| it.is_ascii_digit() || ".,".contains(it))?;
        let (mut currency, mut sign) = (None, String::new());
        for symbol in text[..start].chars().chain(['0']).chain(text[end..].chars()) {
            match symbol {
                _ if symbol.is_whitespace() => {}
                _ if CURRENCIES.contains(&symbol) && currency.is_none() => currency = Some(symbol),
                _ if MINUS_SIGNS.contains(&symbol) => sign.push('-'),
                _ => sign.push(symbol),
            }
        }
        let is_negative = match &*sign {
            "0" | "+0" => false,
            "-0" | "0-" | "(0)" => true,
            _ => return None,
        };
        let (digits, exponent) = match text[start..end].split_once(['e', 'E']) {
            Some((digits, exponent)) => (digits, Some(exponent.parse().ok()?)),
            None => (&text[start..end], None),
        };
        Some(Self { currency, is_negative, digits, exponent })
    }

    /// Gives it in the form of JSON, unless it is no number with this mark.
    pub fn read(&self, mark: DecimalMark) -> Option<String> {
        let (mark, other) = if mark == DecimalMark::Point { ('.', ',') } else { (',', '.') };
        let (whole, fraction) = self.digits.split_once(mark).unwrap_or((self.digits, ""));
        let groups: Vec<_> = whole.split(|it| it == other || GAPS.contains(&it)).collect();
        let is_grouped_well = match groups[..] {
            // India has groups of two before the last.
            [first, ref middle @ .., last] => {
                (1..=3).contains(&first.len())
                    && !first.starts_with('0')
                    && last.len() == 3
                    && [2, 3].iter().any(|len| middle.iter().all(|group| group.len() == *len))
                    && self.exponent.is_none()
            }
            _ => whole.len() + fraction.len() > 0,
        };
        let whole = groups.concat();
        if !(is_grouped_well && is_digits(&whole) && is_digits(fraction)) {
            return None;
        }
        let mut plain = String::from(if self.is_negative { "-" } else { "" });
        plain += Some(whole.trim_start_matches('0')).filter(|it| !it.is_empty()).unwrap_or("0");
        plain.extend([".", fraction].into_iter().filter(|_| !fraction.is_empty()));
        plain.extend(self.exponent.map(|exponent| format!("e{exponent}")));
        Some(plain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spelling_has_a_reading_for_each_mark_that_fits_it() {
        for (text, point, comma) in [
            ("007", "7", "7"),
            ("1.234", "1.234", "1234"),
            ("0.234", "0.234", ""),
            ("-1,5", "", "-1.5"),
            (".5", "0.5", ""),
            ("1.234,50 €", "", "1234.50"),
            ("($1,234.50)", "-1234.50", ""),
            ("\u{2212}1\u{202f}234", "-1234", "-1234"),
            ("12,34,567", "1234567", ""),
            ("1,5E+03", "", "1.5e3"),
            ("1.2.3", "", ""),
            ("12 34", "", ""),
            ("5%", "", ""),
            ("--5", "", ""),
            (".", "", ""),
        ] {
            let read = |mark| Spelling::of(text).and_then(|it| it.read(mark)).unwrap_or_default();
            assert_eq!([read(DecimalMark::Point), read(DecimalMark::Comma)], [point, comma]);
        }
    }
}

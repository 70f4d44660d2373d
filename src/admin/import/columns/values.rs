//! From a plain value to its field's type. Where one could be read in two ways, the others of the file decide.

use super::{Columns, Outcome, quoted};
use crate::admin::cells::{self, TAG_START};
use crate::admin::import::dates::{self, DateOrder, Zone};
use crate::admin::import::numbers::{self, DecimalMark};
use crate::admin::json::{cause, encode_json};
use crate::proto::msgpack::{EXT_UUID, Encode, NIL, Reader, encoded};
use crate::proto::{Datetime, Decimal, Precision};
use crate::storage::FieldType;

const MARKS: [DecimalMark; 2] = [DecimalMark::Point, DecimalMark::Comma];
const ORDERS: [DateOrder; 2] = [DateOrder::DayFirst, DateOrder::MonthFirst];
/// Where no text can be meant, these stand for no value.
const NULL_WORDS: [&str; 5] = ["", "null", "\\n", "na", "n/a"];

/// Which of two ways of writing the values have shown: those that can be read in only one.
#[derive(Default, Clone, Copy)]
struct Evidence([bool; 2]);

impl Evidence {
    fn note<T>(&mut self, readings: &[Option<T>; 2]) {
        match readings {
            [Some(_), None] => self.0[0] = true,
            [None, Some(_)] => self.0[1] = true,
            _ => {}
        }
    }

    fn is_empty(self) -> bool {
        self.0 == [false; 2]
    }

    /// Gives the way that has been seen, unless both have.
    fn choose<T: Copy>(self, ways: [T; 2]) -> Option<T> {
        (self.0[0] != self.0[1]).then(|| ways[usize::from(self.0[1])])
    }
}

#[derive(Default, Clone, Copy)]
pub struct Conventions {
    mark: Evidence,
    order: Evidence,
    currency: Option<char>,
}

impl Columns<'_> {
    /// Learns from one value how the ambiguous ones are meant.
    pub fn observe(&mut self, field: usize, text: &str) {
        let (kind, text) = (self.kind(field), text.trim());
        if kind == FieldType::Datetime
            && let Some(date) = dates::Spelling::of(text).filter(|it| !it.has_short_year)
        {
            let readings = ORDERS.map(|order| date.read(order));
            self.own[field].order.note(&readings);
            self.shared.order.note(&readings);
        } else if FieldType::Number.contains(kind)
            && text.contains(['.', ','])
            && let Some(number) = numbers::Spelling::of(text)
        {
            let readings = MARKS.map(|mark| number.read(mark));
            self.own[field].mark.note(&readings);
            self.shared.mark.note(&readings);
        }
    }

    /// Reads a cell of a table.
    pub fn cell(&mut self, field: usize, cell: &str) -> Outcome<Vec<u8>> {
        let kind = self.kind(field);
        let tagged = Some(cell).filter(|it| it.starts_with(TAG_START)).map(encode_json);
        if let Some(value) = tagged.and_then(Result::ok).filter(|value| accepts(kind, value)) {
            return Ok(value);
        }
        let text = cells::unguarded(cell);
        match kind {
            FieldType::String if cell.is_empty() && self.may_omit(field) => Ok(NIL.into()),
            FieldType::Any | FieldType::Scalar if !cell.is_empty() => {
                let value = encode_json(&text).ok().filter(|it| it == NIL || accepts(kind, it));
                Ok(value.unwrap_or_else(|| encoded(|out| out.str(&*text))))
            }
            _ => self.text(field, &text),
        }
    }

    /// Reads the text of a valid JSON value.
    pub fn json(&mut self, field: usize, json: &str) -> Outcome<Vec<u8>> {
        let (kind, value) = (self.kind(field), encode_json(json));
        let value =
            value.map_err(|it| self.about(field, json, &format!("is bad: {}", cause(&it))))?;
        let is_number = json.starts_with(|it: char| it == '-' || it.is_ascii_digit());
        match Reader::new(&value).text() {
            _ if value == NIL && !self.may_omit(field) && kind != FieldType::Any => {
                Err(self.lack(field))
            }
            // Tarantool 2.6 takes no integer for a double.
            _ if is_number && kind == FieldType::Double => self.typed_number(field, json, json),
            _ if value == NIL || accepts(kind, &value) => Ok(value),
            Ok(text) => self.text(field, text),
            _ if is_number && FieldType::Number.contains(kind) => {
                self.typed_number(field, json, json)
            }
            _ if json.starts_with(['[', '{']) => {
                Err(self.about(field, json, &format!("is not of the type {kind}")))
            }
            _ => self.text(field, json),
        }
    }

    fn about(&self, field: usize, text: &str, problem: &str) -> String {
        format!("{} in {:?} {problem}", quoted(text), cells::name_of(&self.space.def, field))
    }

    fn text(&mut self, field: usize, text: &str) -> Outcome<Vec<u8>> {
        let kind = self.kind(field);
        if kind == FieldType::String {
            return Ok(encoded(|out| out.str(text)));
        }
        let text = text.trim();
        let is_among = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
        if is_among(&NULL_WORDS) {
            return match self.may_omit(field) {
                true => Ok(NIL.into()),
                false if text.is_empty() => Err(self.lack(field)),
                false => Err(format!("{} is no value, and {}", quoted(text), self.lack(field))),
            };
        }
        let (value, example) = match kind {
            FieldType::Datetime => return self.datetime(field, text),
            _ if FieldType::Number.contains(kind) => return self.number(field, text),
            FieldType::Boolean => {
                let is_true = is_among(&["true", "t", "yes", "y", "1"]);
                let is_known = is_true || is_among(&["false", "f", "no", "n", "0"]);
                (is_known.then(|| encoded(|out| out.bool(is_true))), "true or false")
            }
            FieldType::Uuid => (
                uuid::Uuid::parse_str(text)
                    .ok()
                    .map(|uuid| encoded(|out| out.ext(EXT_UUID, uuid.as_bytes()))),
                "32 hex digits",
            ),
            FieldType::Varbinary => {
                let digits = text.strip_prefix("0x").or(text.strip_prefix("\\x"));
                let bytes = digits.and_then(|digits| hex::decode(digits).ok());
                (bytes.map(|bytes| encoded(|out| out.bin(&bytes))), "0x and hex digits")
            }
            _ => (encode_json(text).ok().filter(|value| accepts(kind, value)), "JSON"),
        };
        value.ok_or_else(|| {
            self.about(field, text, &format!("is not of the type {kind}; write it as {example}"))
        })
    }

    fn number(&mut self, field: usize, text: &str) -> Outcome<Vec<u8>> {
        let kind = self.kind(field);
        let spelling = numbers::Spelling::of(text);
        if let Some(currency) = spelling.as_ref().and_then(|it| it.currency)
            && *self.own[field].currency.get_or_insert(currency) != currency
        {
            let problem = "has another currency than the values before it; convert it, or give the currency a column";
            return Err(self.about(field, text, problem));
        }
        let read = |mark| spelling.as_ref()?.read(mark);
        let plain = match (self.options.decimal_mark, MARKS.map(read)) {
            (_, [None, None]) => {
                let float = text.parse().ok().filter(|_| accepts(kind, &float_as(kind, 0.0)));
                return float.map(|float| float_as(kind, float)).ok_or_else(|| {
                    self.about(field, text, "is not a number; write it as 1234.5, without a unit")
                });
            }
            (Some(mark), _) => read(mark).ok_or_else(|| {
                self.about(field, text, "has another decimal mark than --decimal-mark says")
            })?,
            (None, [Some(point), Some(comma)]) if point != comma => {
                self.mark_for(field, text).and_then(read).ok_or_else(|| {
                    let problem = format!(
                        "may be {point} or {comma}; correct it, or import with --decimal-mark point for the first, or comma"
                    );
                    self.about(field, text, &problem)
                })?
            }
            (None, [Some(plain), _] | [_, Some(plain)]) => plain,
        };
        self.typed_number(field, text, &plain)
    }

    /// Decides on a value such as 1.234. Only its own column can show that a mark separates the thousands of
    /// what could be a fraction.
    fn mark_for(&self, field: usize, text: &str) -> Option<DecimalMark> {
        let (own, shared) = (self.own[field].mark, self.shared.mark);
        if !own.is_empty() {
            return own.choose(MARKS);
        }
        let is_whole = is_whole(self.kind(field));
        let is_fraction = |mark: &_| text.contains('.') == (*mark == DecimalMark::Point);
        // A count of 1.000 is as likely a thousand, which some spreadsheets write between commas too.
        let usual = Some(DecimalMark::Point)
            .filter(|it| shared.is_empty() && self.expects_point && is_fraction(it) != is_whole);
        shared.choose(MARKS).filter(|it| is_fraction(it) || is_whole).or(usual)
    }

    /// `plain` is `text` in the form of JSON.
    fn typed_number(&self, field: usize, text: &str, plain: &str) -> Outcome<Vec<u8>> {
        let kind = self.kind(field);
        let value = match kind.unsized_form() {
            FieldType::Number => encode_json(plain).ok(),
            FieldType::Double => {
                let value = plain.parse().ok().map(|float| float_as(kind, float));
                value.filter(|value| crate::proto::loosely(value).is_number())
            }
            FieldType::Decimal => Decimal::parse(plain)
                .filter(|decimal| decimal.fits(Precision::Wide))
                .map(|decimal| {
                    let mut value = Vec::new();
                    decimal.encode(&mut value);
                    value
                }),
            _ => {
                let whole = integer(plain).map_err(|problem| self.about(field, text, problem))?;
                let positive = u64::try_from(whole).map(|it| encoded(|out| out.uint(it)));
                positive.or(i64::try_from(whole).map(|it| encoded(|out| out.int(it)))).ok()
            }
        };
        value.filter(|value| accepts(kind, value)).ok_or_else(|| {
            let problem =
                format!("is out of the range of {kind}; correct it, or change the field's type");
            self.about(field, text, &problem)
        })
    }

    fn datetime(&mut self, field: usize, text: &str) -> Outcome<Vec<u8>> {
        let datetime = match Datetime::parse(text).or_else(|| dates::since_1970(text)) {
            Some(datetime) => datetime,
            None => self.spelt_date(field, text).map_err(|it| self.about(field, text, &it))?,
        };
        let mut value = Vec::new();
        datetime.encode(&mut value);
        Ok(value)
    }

    fn spelt_date(&mut self, field: usize, text: &str) -> Outcome<Datetime> {
        let unknown = "is not a date; write it as 2026-03-01 or 2026-03-01T14:30:00Z";
        let spelling = dates::Spelling::of(text).ok_or(unknown)?;
        if spelling.has_short_year {
            let doubt = "is ambiguous; write the year with four digits, or if it comes last, import with --date-order dmy or mdy";
            self.options.date_order.ok_or(doubt)?;
            self.assumed_century.get_or_insert_with(|| quoted(text));
        }
        let date = match (self.options.date_order, ORDERS.map(|order| spelling.read(order))) {
            (_, [None, None]) => return Err("is no day of the calendar; correct it".into()),
            (Some(order), _) => {
                spelling.read(order).ok_or("has another order than --date-order says")?
            }
            (None, [Some(first), Some(second)]) if first != second => {
                let own = self.own[field].order;
                let order = match (own.is_empty(), spelling.has_points) {
                    (true, true) => Some(DateOrder::DayFirst),
                    (true, false) => self.shared.order.choose(ORDERS),
                    // The points contradict a column that has the month first.
                    (false, true) => own.choose(ORDERS).filter(|it| *it == DateOrder::DayFirst),
                    (false, false) => own.choose(ORDERS),
                };
                order.and_then(|order| spelling.read(order)).ok_or_else(|| {
                    format!(
                        "is ambiguous: it may be {first} or {second}; write it so, or import with --date-order dmy for the first, or mdy"
                    )
                })?
            }
            (None, [Some(date), _] | [_, Some(date)]) => date,
        };
        if !spelling.has_zone() && self.options.zone.is_none() {
            self.assumed_utc.get_or_insert_with(|| quoted(text));
        }
        Ok(spelling.on(date, self.options.zone.as_ref().unwrap_or(&Zone::UTC))?)
    }
}

fn is_whole(kind: FieldType) -> bool {
    FieldType::Integer.contains(kind)
}

fn accepts(kind: FieldType, value: &[u8]) -> bool {
    Reader::new(value).token().is_ok_and(|token| kind.accepts(&token))
}

fn float_as(kind: FieldType, float: f64) -> Vec<u8> {
    match kind {
        FieldType::Float { bits: 32 } => encoded(|out| out.f32(float as f32)),
        _ => encoded(|out| out.f64(float)),
    }
}

/// One that is too large for any field gives `i128::MAX`.
fn integer(plain: &str) -> Result<i128, &'static str> {
    let (digits, exponent) = plain.split_once(['e', 'E']).unwrap_or((plain, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let not_whole = "is not a whole number; correct it, or import with another --decimal-mark";
    let (moved, rest) = fraction.split_at_checked(exponent.parse().map_err(|_| not_whole)?).ok_or(
        "may have lost its last digits to a spreadsheet; save the column with all its digits",
    )?;
    match rest.bytes().all(|digit| digit == b'0') {
        true => Ok([whole, moved].concat().parse().unwrap_or(i128::MAX)),
        false => Err(not_whole),
    }
}

//! Dates and times as spreadsheets and people write them: `1.3.2026 14:30`, `Mar 1, 2026 2:30 PM`.

use jiff::civil::{Date, Time};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};

use crate::proto::Datetime;

const MONTHS: &str =
    "january february march april may june july august september october november december";
const WEEKDAYS: &str = "monday tuesday wednesday thursday friday saturday sunday";

/// How a date such as 01/02/2026 is meant.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DateOrder {
    /// It is the first of February.
    DayFirst,
    /// It is the second of January.
    MonthFirst,
}

/// The zone of the times that name none.
#[derive(Debug, Clone)]
pub struct Zone(TimeZone);

impl Zone {
    pub(super) const UTC: Self = Self(TimeZone::UTC);

    /// Takes a name such as Europe/Berlin, or an offset.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let zone = offset_of(&text.to_lowercase()).map(TimeZone::fixed);
        zone.or_else(|| TimeZone::get(text).ok())
            .map(Self)
            .ok_or("write it as UTC, +01:00 or Europe/Berlin; a name needs the host's tzdata")
    }
}

/// A date and time whose order of day and month may not be known yet.
pub struct Spelling {
    year: i16,
    /// These are the day and the month, if the day comes first.
    numbers: [i8; 2],
    /// The spelling itself fixes the order.
    is_settled: bool,
    /// The year has two digits, which could be the day as well, and of any century.
    pub has_short_year: bool,
    /// No country puts the month first in a date with points.
    pub has_points: bool,
    time: Time,
    offset: Option<Offset>,
}

fn number<T: std::str::FromStr>(text: &str, lengths: std::ops::RangeInclusive<usize>) -> Option<T> {
    let is_plain = lengths.contains(&text.len()) && text.bytes().all(|it| it.is_ascii_digit());
    text.parse().ok().filter(|_| is_plain)
}

/// The place among `names` of the one that `word` is, or abbreviates.
fn place_in(names: &str, word: &str) -> Option<usize> {
    names.split(' ').position(|name| word.len() >= 3 && name.starts_with(word))
}

fn offset_of(text: &str) -> Option<Offset> {
    let named = ["utc", "gmt", "z"].iter().find_map(|name| text.strip_prefix(name));
    if named == Some("") {
        return Some(Offset::UTC);
    }
    let (sign, size) = named.unwrap_or(text).split_at_checked(1)?;
    let sign = [("+", 1), ("-", -1)].into_iter().find(|(known, _)| *known == sign)?.1;
    let packed = size.split_at_checked(2).filter(|_| size.len() == 4);
    let (hours, minutes) = size.split_once(':').or(packed).unwrap_or((size, "00"));
    let minutes = number::<i32>(minutes, 2..=2).filter(|minutes| *minutes < 60)?;
    Offset::from_seconds(sign * 60 * (60 * number::<i32>(hours, 1..=2)? + minutes)).ok()
}

/// Reads such as `2:30:05.25 pm +01:00`.
fn time_of(text: &str) -> Option<(Time, Option<Offset>)> {
    let end = text.find(|it: char| !it.is_ascii_digit() && !":.,".contains(it));
    let (clock, rest) = text.split_at(end.unwrap_or(text.len()));
    let (clock, fraction) = clock.split_once(['.', ',']).unwrap_or((clock, ""));
    let (hour, minute, second) = match clock.split(':').collect::<Vec<_>>()[..] {
        [hour, minute] if fraction.is_empty() => (hour, minute, "00"),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    let (mut hour, mut rest) = (number::<i8>(hour, 1..=2)?, rest.trim());
    for (word, added) in [("am", 0), ("pm", 12)] {
        if let Some(after) = rest.strip_prefix(word) {
            hour = Some(hour % 12 + added).filter(|_| (1..=12).contains(&hour))?;
            rest = after.trim();
        }
    }
    let nanos = number(&format!("{fraction:0<9}"), 9..=9)?;
    let time = Time::new(hour, number(minute, 2..=2)?, number(second, 2..=2)?, nanos).ok()?;
    Some((time, if rest.is_empty() { None } else { Some(offset_of(rest)?) }))
}

/// Puts the separators into `20260301` and `20260301t143000`.
fn extended(text: String) -> String {
    let is_number = |range| text.get(range).is_some_and(|it| number::<u32>(it, 6..=8).is_some());
    let places: &[(usize, char)] = match text.get(8..9) {
        None if is_number(0..8) => &[(6, '-'), (4, '-')],
        Some("t") if is_number(0..8) && is_number(9..15) => {
            &[(13, ':'), (11, ':'), (6, '-'), (4, '-')]
        }
        _ => &[],
    };
    places.iter().fold(text, |mut text, (at, separator)| {
        text.insert(*at, *separator);
        text
    })
}

impl Spelling {
    pub fn of(text: &str) -> Option<Self> {
        let text = extended(text.to_lowercase());
        let (date, (time, offset)) = match text.split_once(':') {
            None => (&*text, (Time::midnight(), None)),
            Some((before, _)) => {
                let date = before.trim_end_matches(|it: char| it.is_ascii_digit());
                let is_between = |it: char| it == 't' || it.is_whitespace();
                (date.strip_suffix(is_between)?, time_of(&text[date.len()..])?)
            }
        };
        let words = date.split(|it: char| it.is_whitespace() || ",./-".contains(it));
        let words = words.filter(|word| !word.is_empty() && place_in(WEEKDAYS, word).is_none());
        let [a, b, c] = words.collect::<Vec<_>>()[..] else { return None };
        let named = |word| place_in(MONTHS, word).map(|month| month as i8 + 1);
        let small = |word: &str| {
            let bare = ["st", "nd", "rd", "th"].iter().find_map(|end| word.strip_suffix(end));
            number(bare.unwrap_or(word), 1..=2)
        };
        // The centuries are those of POSIX.
        let short = number::<i16>(c, 2..=2).map(|year| year + if year < 69 { 2000 } else { 1900 });
        let last = number(c, 4..=4).or(short);
        let (year, numbers, is_settled) = match (number(a, 4..=4), named(a), named(b)) {
            (Some(year), _, month) => (year, [small(c)?, month.or_else(|| small(b))?], true),
            (_, Some(month), _) => (last?, [small(b)?, month], true),
            (_, _, Some(month)) => (last?, [small(a)?, month], true),
            _ => (last?, [small(a)?, small(b)?], false),
        };
        let has_short_year = short.is_some() && number::<i16>(a, 4..=4).is_none();
        let has_points = date.contains('.');
        Some(Self { year, numbers, is_settled, has_short_year, has_points, time, offset })
    }

    /// Gives `None` if there is no such day in this order.
    pub fn read(&self, order: DateOrder) -> Option<Date> {
        let [first, second] = self.numbers;
        match order == DateOrder::DayFirst || self.is_settled {
            true => Date::new(self.year, second, first).ok(),
            false => Date::new(self.year, first, second).ok(),
        }
    }

    pub fn has_zone(&self) -> bool {
        self.offset.is_some()
    }

    pub fn on(&self, date: Date, Zone(zone): &Zone) -> Result<Datetime, &'static str> {
        let clock = date.to_datetime(self.time);
        let offset = match (self.offset, zone.to_ambiguous_timestamp(clock).offset()) {
            (Some(offset), _) | (None, AmbiguousOffset::Unambiguous { offset }) => offset,
            _ => return Err("is skipped or repeated when the clocks change; add its offset"),
        };
        let wall = clock.duration_since(Date::constant(1970, 1, 1).to_datetime(Time::midnight()));
        let nanos = self.time.subsec_nanosecond();
        let seconds = (wall.as_nanos() - i128::from(nanos)) / 1_000_000_000;
        Ok(Datetime {
            seconds: seconds as i64 - i64::from(offset.seconds()),
            nanos: nanos as u32,
            offset_minutes: (offset.seconds() / 60) as i16,
            zone: 0,
        })
    }
}

/// Reads a count of seconds or milliseconds since 1970. Only their lengths tell the two apart, and from a
/// spreadsheet's count of days, so it must lie between the years 2001 and 2286.
pub fn since_1970(text: &str) -> Option<Datetime> {
    let (seconds, fraction) = match text.split_at_checked(10)? {
        (seconds, milliseconds) if number::<u32>(milliseconds, 3..=3).is_some() => {
            (seconds, milliseconds)
        }
        (seconds, "") => (seconds, ""),
        (seconds, rest) => (seconds, rest.strip_prefix(['.', ','])?),
    };
    let (seconds, nanos) = (number(seconds, 10..=10)?, number(&format!("{fraction:0<9}"), 9..=9)?);
    Some(Datetime { seconds, nanos, offset_minutes: 0, zone: 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, order: DateOrder) -> Option<String> {
        let spelling = Spelling::of(text)?;
        spelling.on(spelling.read(order)?, &Zone::parse("-05:00").unwrap()).ok()?.to_text()
    }

    #[test]
    fn the_usual_spellings_give_one_moment() {
        for (text, moment) in [
            ("2026/3/1", "2026-03-01T00:00:00-05:00"),
            ("20260301T143005Z", "2026-03-01T14:30:05Z"),
            ("2026-03-01 14:30:05,25+01", "2026-03-01T14:30:05.25+01:00"),
            ("1969-12-31 23:59:59.75 UTC", "1969-12-31T23:59:59.75Z"),
            ("Sun, 01 Mar 2026 14:30:05 -0330", "2026-03-01T14:30:05-03:30"),
            ("March 1st, 2026 12:30 AM", "2026-03-01T00:30:00-05:00"),
            ("01-Oct-2026 2:30\u{202f}pm GMT+2", "2026-10-01T14:30:00+02:00"),
        ] {
            for order in [DateOrder::DayFirst, DateOrder::MonthFirst] {
                assert_eq!(read(text, order).as_deref(), Some(moment), "{text}");
            }
        }
        assert_eq!(read("1/2/2026 0:00Z", DateOrder::DayFirst).unwrap(), "2026-02-01T00:00:00Z");
        assert_eq!(read("1/2/2026 0:00Z", DateOrder::MonthFirst).unwrap(), "2026-01-02T00:00:00Z");
        for text in [
            "1/2/026",
            "2026-02-30",
            "2026-03-01 13:00 pm",
            "2026-03-01 9:00 CST",
            "2026-03-01-05:00",
        ] {
            assert_eq!(read(text, DateOrder::DayFirst), None, "{text}");
        }
        let counts = ["1700000000.5", "1700000000500", "46082"].map(since_1970);
        let half = Datetime::parse("2023-11-14T22:13:20.5Z");
        assert_eq!(counts, [half, half, None]);
    }
}

//! A tuple of `_collation`: an order of strings, from ICU.

mod marks;
mod tables;

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;

use icu_collator::options::{AlternateHandling, CaseLevel, CollatorOptions, Strength};
use icu_collator::preferences::{CollationCaseFirst, CollationNumericOrdering};
use icu_collator::{Collator, CollatorBorrowed, CollatorPreferences};
use icu_locale_core::Locale;

use super::schema::{Options, identifier};
use crate::proto::msgpack::Reader;
use crate::proto::{Code, Result};
use crate::storage::tuple::Tuple;
use tables::Tables;

/// Whether it came with Unicode 15.0, and is neither an ideograph nor an emoji, which equal nothing else. To
/// ICU 71, which Tarantool's own builds bundle, such a character equals only itself.
pub fn is_new_in_icu_72(character: char) -> bool {
    matches!(
        u32::from(character),
        0xcf3 | 0xece | 0x10efd..=0x10eff | 0x1123f..=0x11241 | 0x11b00..=0x11b09 | 0x11f00..=0x11f59
            | 0x1342f | 0x13439..=0x13455 | 0x1b132 | 0x1b155 | 0x1d2c0..=0x1d2d3 | 0x1df25..=0x1df2a
            | 0x1e030..=0x1e06d | 0x1e08f | 0x1e4d0..=0x1e4f9
    )
}

pub struct Collation {
    pub id: u32,
    collator: Collator,
    normalises: bool,
    /// This has the crate's own tables, for the logs of lycosa's first release.
    first_release: CollatorBorrowed<'static>,
}

impl Collation {
    /// Returns `None` for a collation that compares bytes.
    pub fn parse(tuple: &Tuple) -> Result<Option<Self>> {
        let mut reader = Reader::new(tuple.bytes());
        reader.array()?;
        let id = reader.uint()?;
        identifier(&mut reader)?;
        reader.skip(1)?;
        let cannot = |problem: &str| {
            Code::CANT_CREATE_COLLATION.error(format!("Failed to initialize collation: {problem}."))
        };
        match reader.text()?.to_ascii_uppercase().as_str() {
            "BINARY" => return Ok(None),
            "ICU" => {}
            _ => return Err(cannot("unknown collation type")),
        }
        let (locale, options) = (locale(reader.text()?), Options::read(&mut reader)?);
        let (mut tables, switch) = (Tables::of(&locale), [("on", true), ("off", false)]);
        tables.has_backward_accents = choice(options, "french_collation", &switch)?;
        let normalises =
            choice(options, "normalization_mode", &switch)?.unwrap_or(tables.normalises);
        let mut preferences = CollatorPreferences::from(locale);
        let case_first = [
            ("off", CollationCaseFirst::False),
            ("upper_first", CollationCaseFirst::Upper),
            ("lower_first", CollationCaseFirst::Lower),
        ];
        let numeric =
            [("on", CollationNumericOrdering::True), ("off", CollationNumericOrdering::False)];
        preferences.case_first =
            choice(options, "case_first", &case_first)?.or(preferences.case_first);
        preferences.numeric_ordering =
            choice(options, "numeric_collation", &numeric)?.or(preferences.numeric_ordering);

        let strengths = [
            ("primary", Strength::Primary),
            ("secondary", Strength::Secondary),
            ("tertiary", Strength::Tertiary),
            ("quaternary", Strength::Quaternary),
            ("identical", Strength::Identical),
        ];
        let alternates = [
            ("non_ignorable", AlternateHandling::NonIgnorable),
            ("shifted", AlternateHandling::Shifted),
        ];
        let mut settings = CollatorOptions::default();
        settings.strength = choice(options, "strength", &strengths)?;
        settings.alternate_handling = choice(options, "alternate_handling", &alternates)?;
        settings.case_level =
            choice(options, "case_level", &[("on", CaseLevel::On), ("off", CaseLevel::Off)])?;
        let cannot = |error: icu_provider::DataError| cannot(&error.to_string());
        Ok(Some(Self {
            id,
            collator: Collator::try_new_unstable(&tables, preferences, settings).map_err(cannot)?,
            normalises,
            first_release: Collator::try_new(preferences, settings).map_err(cannot)?,
        }))
    }

    fn prepared<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        match marks::keep_composed(text) {
            composed if self.normalises => composed,
            Cow::Borrowed(text) => marks::pin(text),
            Cow::Owned(text) => marks::pin(&text).into_owned().into(),
        }
    }

    pub fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        self.collator.as_borrowed().compare_utf8(&self.prepared(a), &self.prepared(b))
    }

    /// Its bytes sort as the text does. It differs between ICU versions, so it is never stored.
    pub fn sort_key(&self, text: &[u8]) -> Vec<u8> {
        sort_key(&self.collator.as_borrowed(), &self.prepared(text))
    }

    pub fn first_release_sort_key(&self, text: &[u8]) -> Vec<u8> {
        sort_key(&self.first_release, text)
    }
}

fn sort_key(collator: &CollatorBorrowed, text: &[u8]) -> Vec<u8> {
    let mut key = Vec::new();
    let Ok(()) = collator.write_sort_key_utf8_to(text, &mut key);
    key
}

/// ICU's C library also takes its own older spellings.
fn locale(name: &str) -> Locale {
    let name = name.replace('_', "-").replace("@collation=", "-u-co-");
    let name = name
        .replace("phonebook", "phonebk")
        .replace("traditional", "trad")
        .replace("dictionary", "dict")
        .replace("gb2312han", "gb2312");
    name.parse().unwrap_or(Locale::UNKNOWN)
}

fn choice<T: Copy>(options: Options, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let wrong = |problem| {
        Code::WRONG_COLLATION_OPTIONS.error(format!("Wrong collation options: {problem}"))
    };
    let Some(text) =
        options.text(name).map_err(wrong)?.filter(|text| !text.eq_ignore_ascii_case("default"))
    else {
        return Ok(None);
    };
    let found = choices.iter().find(|(known, _)| known.eq_ignore_ascii_case(text));
    found
        .map(|(_, choice)| Some(*choice))
        .ok_or_else(|| wrong(format!("'{name}' cannot be '{text}'")))
}

/// A collation cannot be altered while it is in use, so its id says all.
impl PartialEq for Collation {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Collation {}

impl fmt::Debug for Collation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "collation {}", self.id)
    }
}

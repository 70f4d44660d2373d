//! What a space demands of its tuples: its declared fields, and those that its indexes need.

use std::collections::HashSet;

use super::field::{FieldType, encoding_name};
use super::key::Part;
use super::path::Step;
use super::schema::SpaceDef;
use crate::proto::msgpack::{self, Encode, NIL, Preview, Reader, Token};
use crate::proto::{Code, Decimal, Error, Result};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Format {
    /// These are by rising field number. Fields of which nothing is demanded have no rule.
    fields: Vec<(u32, Rule)>,
    exact_field_count: Option<u32>,
    /// Encoded values, by rising field number.
    defaults: Vec<(u32, Vec<u8>)>,
}

/// The demands on one value, and on those inside it that indexes reach.
#[derive(Debug, PartialEq, Eq)]
pub struct Rule {
    /// Errors name the field by this.
    label: String,
    /// A field that the space declares has this.
    name: Option<String>,
    pub kind: FieldType,
    is_nullable: bool,
    scale: Option<i64>,
    inner: Vec<(Step, Rule)>,
}

impl Rule {
    fn lax(label: String) -> Self {
        Self {
            label,
            name: None,
            kind: FieldType::Any,
            is_nullable: true,
            scale: None,
            inner: Vec::new(),
        }
    }

    pub fn inner(&self, step: &Step) -> Option<&Self> {
        self.inner.iter().find(|(own, _)| own == step || *own == Step::Each).map(|(_, rule)| rule)
    }

    /// Where the format and the indexes disagree, the stricter demand holds.
    fn narrow(&mut self, new: FieldType, is_indexed: bool) -> Result<()> {
        let (label, old) = (&self.label, self.kind);
        if old.contains(new) {
            self.kind = new;
        } else if new.contains(old) {
        } else if self.name.is_some() && !is_indexed {
            let text = format!(
                "Field {label} has type '{old}' in space format, but type '{new}' in index definition"
            );
            return Err(Code::FORMAT_MISMATCH_INDEX_PART.error(text));
        } else {
            let text =
                format!("Field {label} has type '{old}' in one index, but type '{new}' in another");
            return Err(Code::INDEX_PART_TYPE_MISMATCH.error(text));
        }
        Ok(())
    }

    /// `is_indexed` says that an earlier part has this field.
    fn add(&mut self, part: &Part, is_indexed: bool) -> Result<()> {
        let (mut rule, mut label) = (self, Step::Index(part.field).to_string());
        for step in &part.path {
            rule.narrow(
                if matches!(step, Step::Key(_)) { FieldType::Map } else { FieldType::Array },
                true,
            )?;
            if rule.inner.iter().any(|(other, _)| (*other == Step::Each) != (*step == Step::Each)) {
                let text = format!(
                    "Field {} is used as multikey in one index and as single key in another",
                    rule.label
                );
                return Err(Code::MULTIKEY_INDEX_MISMATCH.error(text));
            }
            label += &step.to_string();
            let at = rule.inner.iter().position(|(other, _)| other == step).unwrap_or_else(|| {
                rule.inner.push((step.clone(), Self::lax(label.clone())));
                rule.inner.len() - 1
            });
            rule = &mut rule.inner[at].1;
        }
        // On a path, Tarantool lets the last index have its way.
        rule.is_nullable = part.is_nullable && (rule.is_nullable || !part.path.is_empty());
        rule.narrow(part.kind, is_indexed)
    }

    fn missing(&self) -> Error {
        Code::FIELD_MISSING
            .error(format!("Tuple field {} required by space format is missing", self.label))
    }

    /// A wrong type is an error at once. A missing value is only noted, since in a format with
    /// paths Tarantool reports any wrong type first.
    fn check<'a>(&'a self, value: Option<Reader>, missing: &mut Option<&'a Self>) -> Result<()> {
        match value.as_ref().map(Reader::peek).transpose()? {
            None if self.inner.is_empty() && !self.is_nullable => _ = missing.get_or_insert(self),
            Some(token)
                if !(self.kind.accepts(&token) || self.is_nullable && token == Token::Nil) =>
            {
                return Err(self.mismatch(&token, value.map_or(NIL, |value| value.rest())));
            }
            Some(Token::Ext(_, bytes)) => self.check_scale(bytes)?,
            _ => {}
        }
        for (step, rule) in &self.inner {
            if *step == Step::Each {
                for item in msgpack::items(value.as_ref().map_or(NIL, Reader::rest)) {
                    // Tarantool demands nothing inside an item that is nil.
                    if item == NIL && !rule.inner.is_empty() && rule.is_nullable {
                        continue;
                    }
                    let mut missing = None;
                    rule.check(Some(Reader::new(item)), &mut missing)?;
                    missing.map_or(Ok(()), |rule| Err(rule.missing()))?;
                }
            } else {
                rule.check(value.clone().and_then(|value| step.descend(value)), missing)?;
            }
        }
        Ok(())
    }

    fn check_scale(&self, decimal: &[u8]) -> Result<()> {
        let (FieldType::FixedDecimal { digits }, Some(scale)) = (self.kind, self.scale) else {
            return Ok(());
        };
        match Decimal::decode(decimal).is_some_and(|it| it.fits_fixed_point(digits, scale)) {
            true => Ok(()),
            false => Err(Code::FIELD_IRREPRESENTABLE_VALUE.error(format!(
                "The value does not fit in field type: field {} has {digits} digits, {scale} of them after the point",
                self.label
            ))),
        }
    }

    fn visit(&self, value: Reader, visit: &mut impl FnMut(FieldType, Token)) {
        if let Some(token) = value.peek().ok().filter(|it| !(self.is_nullable && *it == Token::Nil))
        {
            visit(self.kind, token);
        }
        for (step, rule) in &self.inner {
            let items =
                (*step == Step::Each).then(|| msgpack::items(value.rest()).map(Reader::new));
            let one = (*step != Step::Each).then(|| step.descend(value.clone())).flatten();
            for inner in items.into_iter().flatten().chain(one) {
                rule.visit(inner, visit);
            }
        }
    }

    /// A reader past the value, if it is plain to see that it fits.
    #[inline(always)]
    fn past_common_value<'a>(&self, mut value: Reader<'a>) -> Option<Reader<'a>> {
        let fits = match self.kind {
            FieldType::Unsigned | FieldType::Integer | FieldType::Number => {
                value.uint::<u64>().is_ok()
            }
            FieldType::String => matches!(value.token(), Ok(Token::Str(_))),
            _ => false,
        };
        fits.then_some(value)
    }

    fn mismatch(&self, token: &Token, value: &[u8]) -> Error {
        let Self { label, kind, .. } = self;
        match kind.range().filter(|_| kind.unsized_form().accepts(token)) {
            Some(range) => Code::FIELD_VALUE_OUT_OF_RANGE.error(format!(
                "The value of field {label} exceeds the supported range for type '{kind}': expected [{}..{}], got {}",
                range.start(),
                range.end(),
                Preview(value)
            )),
            None => Code::FIELD_TYPE.error(format!(
                "Tuple field {label} type does not match one required by operation: expected {kind}, got {}",
                encoding_name(token)
            )),
        }
    }
}

pub fn is_unset(tuple: &[u8], field: u32) -> bool {
    msgpack::item(tuple, field).is_none_or(|value| value == Token::Nil)
}

/// Gives `tuple` with these values in those of their fields that are unset, if there are any.
pub fn filled_in(tuple: &[u8], defaults: &[(u32, Vec<u8>)]) -> Option<Vec<u8>> {
    let mut needed = defaults.iter().filter(|(number, _)| is_unset(tuple, *number)).peekable();
    needed.peek()?;
    let mut fields: Vec<_> = msgpack::items(tuple).collect();
    for (number, default) in needed {
        fields.resize(fields.len().max(*number as usize + 1), NIL);
        fields[*number as usize] = default;
    }
    let mut filled = Vec::new();
    filled.array(fields.len()).raw(&fields.concat());
    Some(filled)
}

impl Format {
    pub fn new<'a>(def: &SpaceDef, parts: impl Iterator<Item = &'a Part>) -> Result<Self> {
        let mut format = Self {
            fields: Vec::new(),
            exact_field_count: def.exact_field_count,
            defaults: Vec::new(),
        };
        for (number, field) in (0..).zip(&def.fields) {
            let (label, name) =
                (format!("{} ({})", number + 1, field.name), Some(field.name.clone()));
            format.defaults.extend(field.default.clone().map(|default| (number, default)));
            format.fields.push((
                number,
                Rule {
                    name,
                    kind: field.kind,
                    is_nullable: field.is_nullable,
                    scale: field.scale,
                    ..Rule::lax(label)
                },
            ));
        }
        let mut indexed = HashSet::new();
        for part in parts {
            let at = format
                .fields
                .binary_search_by_key(&part.field, |(number, _)| *number)
                .unwrap_or_else(|at| {
                    format.fields.insert(
                        at,
                        (part.field, Rule::lax((u64::from(part.field) + 1).to_string())),
                    );
                    at
                });
            format.fields[at].1.add(part, part.path.is_empty() && !indexed.insert(part.field))?;
        }
        Ok(format)
    }

    /// Gives a format that only names the fields.
    pub fn of_names(names: &[String]) -> Self {
        let rule = |name: &String| Rule { name: Some(name.clone()), ..Rule::lax(name.clone()) };
        Self { fields: (0..).zip(names.iter().map(rule)).collect(), ..Self::default() }
    }

    pub fn field_named(&self, name: &[u8]) -> Option<u32> {
        let is_named = |rule: &Rule| rule.name.as_ref().is_some_and(|own| own.as_bytes() == name);
        self.fields.iter().find(|(_, rule)| is_named(rule)).map(|(number, _)| *number)
    }

    pub fn rule(&self, field: u32) -> Option<&Rule> {
        self.fields
            .binary_search_by_key(&field, |(number, _)| *number)
            .ok()
            .map(|at| &self.fields[at].1)
    }

    /// Shows each value of `tuple` that has a rule, with its type, unless it is a permitted nil.
    pub fn visit(&self, tuple: &[u8], visit: &mut impl FnMut(FieldType, Token)) {
        for (number, value) in (0..).zip(msgpack::items(tuple)) {
            if let Some(rule) = self.rule(number) {
                rule.visit(Reader::new(value), visit);
            }
        }
    }

    /// `tuple` with defaults in place of its nil and absent fields, if that changes it.
    #[inline]
    pub fn with_defaults(&self, tuple: &[u8]) -> Option<Vec<u8>> {
        if self.defaults.is_empty() { None } else { filled_in(tuple, &self.defaults) }
    }

    pub fn check(&self, tuple: &[u8]) -> Result<()> {
        let mut reader = Reader::new(tuple);
        let count = reader.array()?;
        if let Some(expected) = self.exact_field_count.filter(|expected| *expected != count) {
            let text =
                format!("Tuple field count {count} does not match space field count {expected}");
            return Err(Code::EXACT_FIELD_COUNT.error(text));
        }
        let mut absent =
            self.fields.iter().rev().take_while(|(number, _)| *number >= count).peekable();
        if absent.peek().is_some()
            && self.fields.iter().all(|(_, rule)| rule.inner.is_empty())
            && let Some((_, rule)) = absent.filter(|(_, rule)| !rule.is_nullable).last()
        {
            return Err(rule.missing());
        }
        let (mut position, mut missing) = (0, None);
        for (number, rule) in &self.fields {
            if *number < count {
                reader.skip((number - position).into())?;
                position = *number;
                if let Some(next) = rule.past_common_value(reader.clone()) {
                    (reader, position) = (next, number + 1);
                    continue;
                }
            }
            rule.check((*number < count).then(|| reader.clone()), &mut missing)?;
        }
        missing.map_or(Ok(()), |rule| Err(rule.missing()))
    }
}

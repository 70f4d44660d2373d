//! What a space demands of its tuples: its declared fields, and those that its indexes need.

use std::collections::BTreeMap;

use super::field::{FieldType, encoding_name};
use super::key::{Part, check_comparable};
use super::schema::SpaceDef;
use crate::proto::msgpack::{Reader, Token};
use crate::proto::{Code, Result};

#[derive(Debug, PartialEq, Eq)]
pub struct Format {
    /// By rising field number. Fields of which nothing is demanded have no rule.
    rules: Vec<Rule>,
    exact_field_count: Option<u32>,
}

#[derive(Debug, PartialEq, Eq)]
struct Rule {
    field: u32,
    name: Option<String>,
    kind: FieldType,
    is_nullable: bool,
    is_indexed: bool,
}

impl Rule {
    fn label(&self) -> String {
        let number = u64::from(self.field) + 1;
        self.name.as_ref().map_or_else(|| number.to_string(), |name| format!("{number} ({name})"))
    }

    /// Where the format and the indexes disagree, the stricter demand holds.
    fn tighten(&mut self, part: &Part) -> Result<()> {
        if self.kind.contains(part.kind) {
            self.kind = part.kind;
        } else if !part.kind.contains(self.kind) {
            let (label, old, new) = (self.label(), self.kind, part.kind);
            return Err(if self.name.is_some() {
                Code::FORMAT_MISMATCH_INDEX_PART.error(format!(
                    "Field {label} has type '{old}' in space format, but type '{new}' in index definition"
                ))
            } else {
                Code::INDEX_PART_TYPE_MISMATCH.error(format!(
                    "Field {label} has type '{old}' in one index, but type '{new}' in another"
                ))
            });
        }
        self.is_nullable &= part.is_nullable;
        self.is_indexed = true;
        Ok(())
    }
}

impl Format {
    pub fn new<'a>(def: &SpaceDef, parts: impl Iterator<Item = &'a Part>) -> Result<Self> {
        let mut rules = BTreeMap::new();
        for (field, declared) in (0..).zip(&def.fields) {
            let (name, kind, is_nullable) =
                (Some(declared.name.clone()), declared.kind, declared.is_nullable);
            rules.insert(field, Rule { field, name, kind, is_nullable, is_indexed: false });
        }
        for part in parts {
            let field = part.field;
            let lax = Rule {
                field,
                name: None,
                kind: FieldType::Any,
                is_nullable: true,
                is_indexed: false,
            };
            rules.entry(field).or_insert(lax).tighten(part)?;
        }
        Ok(Self { rules: rules.into_values().collect(), exact_field_count: def.exact_field_count })
    }

    pub fn field_named(&self, name: &[u8]) -> Option<u32> {
        let is_named = |rule: &&Rule| rule.name.as_ref().is_some_and(|own| own.as_bytes() == name);
        self.rules.iter().find(is_named).map(|rule| rule.field)
    }

    pub fn type_of(&self, field: u32) -> FieldType {
        let rule = self.rules.binary_search_by_key(&field, |rule| rule.field);
        rule.map_or(FieldType::Any, |at| self.rules[at].kind)
    }

    pub fn check(&self, tuple: &[u8]) -> Result<()> {
        let mut fields = Reader::new(tuple);
        let count = fields.array()?;
        if let Some(expected) = self.exact_field_count.filter(|expected| *expected != count) {
            let text =
                format!("Tuple field count {count} does not match space field count {expected}");
            return Err(Code::EXACT_FIELD_COUNT.error(text));
        }
        let mut position = 0;
        for rule in &self.rules {
            if rule.field >= count {
                if rule.is_nullable {
                    continue;
                }
                let text =
                    format!("Tuple field {} required by space format is missing", rule.label());
                return Err(Code::FIELD_MISSING.error(text));
            }
            fields.skip((rule.field - position).into())?;
            position = rule.field;
            let value = fields.peek()?;
            if !(rule.kind.accepts(&value) || rule.is_nullable && value == Token::Nil) {
                return Err(Code::FIELD_TYPE.error(format!(
                    "Tuple field {} type does not match one required by operation: expected {}, got {}",
                    rule.label(),
                    rule.kind,
                    encoding_name(&value)
                )));
            }
            if rule.is_indexed {
                check_comparable(&value)?;
            }
        }
        Ok(())
    }
}

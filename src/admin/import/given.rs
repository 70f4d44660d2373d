//! A tuple or a key on the command line, whose plain values are read as those of a file are.

use super::columns::Columns;
use super::{Import, objects};
use crate::admin::definition::Definition;
use crate::admin::json::{cause, encode_json};
use crate::admin::{Place, Session, invalid};
use crate::storage::FieldType;
use crate::typed::Result;

/// A float keeps no more significant digits than these.
const FLOAT_DIGITS: usize = 17;

/// A tuple or a key that has been read.
#[derive(Debug)]
pub struct Given {
    /// It is an array.
    pub encoded: Vec<u8>,
    /// What has been assumed or left out.
    pub notes: Vec<String>,
}

fn read(json: &str, space: &Definition, what: &str) -> Result<Given> {
    encode_json(json).map_err(|it| invalid(format!("the {what} is not JSON: {}", cause(&it))))?;
    let options = Import::default();
    let mut columns = Columns::new(space, &options);
    let (_, encoded) = objects::tuple(json, Some(&mut columns)).map_err(invalid)?;
    Ok(Given { encoded, notes: columns.notes().collect() })
}

/// A bare word is read as the index would have it, so that 007 finds the string "007".
fn json_of(word: &str, kind: FieldType) -> String {
    let text = serde_json::Value::from(word);
    match kind.unsized_form() {
        FieldType::String | FieldType::Uuid | FieldType::Decimal | FieldType::Datetime => {
            text.to_string()
        }
        FieldType::Double => format!(r#"{{"$f64": {text}}}"#),
        _ => match serde_json::from_str::<serde_json::Value>(word) {
            Ok(number) if number.is_f64() && significant_digits(word) > FLOAT_DIGITS => {
                format!(r#"{{"$dec": {text}}}"#)
            }
            parsed => parsed.unwrap_or(text).to_string(),
        },
    }
}

fn significant_digits(number: &str) -> usize {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.trim_start_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count()
}

impl Session {
    /// Takes an array, or an object with the fields' names.
    pub async fn read_tuple(&mut self, space: &str, text: &str) -> Result<Given> {
        let text =
            Some(text.trim()).filter(|text| text.starts_with(['[', '{'])).ok_or_else(|| {
                invalid(r#"the tuple must be a JSON array or object, such as '[7, "Lycosa"]'"#)
            })?;
        read(text, &self.definition(space).await?, "tuple")
    }

    /// Takes an array of the parts, or only the first, which may be a bare word.
    pub async fn read_key(&mut self, place: Place<'_>, text: &str) -> Result<Given> {
        let (_, index) = self.locate(place).await?;
        let key = self.definition(place.0).await?.of_key(index)?;
        let kind = key.def.fields.first().map_or(FieldType::Any, |part| part.kind);
        let json = match text.chars().next() {
            Some('[') => text.to_owned(),
            Some('{' | '"') => format!("[{text}]"),
            _ => format!("[{}]", json_of(text, kind)),
        };
        read(&json, &key, "key")
    }
}

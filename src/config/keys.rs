//! Reading an option that is a table of tables, with the path to any mistake in it.

use std::collections::BTreeMap;

use itertools::Itertools;
use toml::{Table, Value};

use super::values::Parsed;

const MAX_ID_LEN: usize = 64;

/// A table, or text that has one as inline TOML or as JSON.
pub fn table(value: &Value) -> Parsed<Table> {
    let table = match value {
        Value::Table(table) => Some(table.clone()),
        Value::Array(items) if items.is_empty() => Some(Table::new()),
        Value::String(text) if text.trim().is_empty() => Some(Table::new()),
        Value::String(text) => serde_json::from_str(text)
            .ok()
            .or_else(|| text.trim().parse::<Value>().ok()?.as_table().cloned()),
        _ => None,
    };
    table.ok_or_else(|| "it must be a table".into())
}

/// What is wrong, and under which keys.
pub struct Mistake {
    pub path: Vec<String>,
    problem: String,
}

pub type Found<T> = Result<T, Mistake>;

impl<T: Into<String>> From<T> for Mistake {
    fn from(problem: T) -> Self {
        Self { path: Vec::new(), problem: problem.into() }
    }
}

impl Mistake {
    pub fn under(mut self, key: &str) -> Self {
        self.path.insert(0, key.to_owned());
        self
    }

    pub fn describe(self) -> String {
        match self.path.iter().map(|key| key.escape_debug()).join(".") {
            path if path.is_empty() => self.problem,
            path => format!("{path}: {}", self.problem),
        }
    }
}

pub fn by_id<K: for<'a> From<&'a str> + Ord, T>(
    value: &Value,
    parse: fn(Keys) -> Found<T>,
) -> Found<BTreeMap<K, T>> {
    let entry = |(id, value): (String, Value)| {
        if id.is_empty()
            || id.len() > MAX_ID_LEN
            || id.contains(|c: char| c.is_control() || c == '@')
        {
            return Err(
                format!("each key must be a name or a UUID, of up to {MAX_ID_LEN} bytes").into()
            );
        }
        let parsed = table(&value)
            .map_err(|problem| misplaced(&id).unwrap_or(problem).into())
            .and_then(|table| parse(Keys { table, known: Vec::new() }));
        Ok((id.as_str().into(), parsed.map_err(|mistake| mistake.under(&id))?))
    };
    table(value)?.into_iter().map(entry).collect()
}

/// In TOML, what is added at the end of a file belongs to its last section.
fn misplaced(key: &str) -> Option<String> {
    let is_option = super::Config::OPTIONS.iter().any(|option| option.name == key);
    is_option.then(|| "it is a top-level option; move it above the first [section]".into())
}

/// A table whose every key must be asked for.
pub struct Keys {
    table: Table,
    known: Vec<&'static str>,
}

impl Keys {
    pub fn of(value: &Value) -> Found<Self> {
        Ok(Self { table: table(value)?, known: Vec::new() })
    }

    pub fn take<T, E: Into<Mistake>>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(&Value) -> Result<T, E>,
    ) -> Found<Option<T>> {
        self.known.push(key);
        self.table
            .remove(key)
            .as_ref()
            .map(parse)
            .transpose()
            .map_err(|mistake| mistake.into().under(key))
    }

    pub fn finish(self) -> Found<()> {
        let Some(key) = self.table.keys().next() else { return Ok(()) };
        let problem = misplaced(key)
            .unwrap_or_else(|| format!("unknown key; the keys are {}", self.known.join(", ")));
        Err(Mistake::from(problem).under(key))
    }
}

//! Setting options from a file, from variables, from text and from CALL `box.cfg`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use toml::de::DeTable;
use toml::{Spanned, Value};

use super::{Config, MIB, credentials, inapplicable, topology};

const VARIABLE_PREFIX: &str = "LYCOSA_";
const PASSWORD_VARIABLE: &str = "admin_password";
const MAX_FILE_SIZE: u64 = MIB as u64;
/// An unknown variable this few edits away from a known one is taken for a slip of the hand,
/// unless they are over a third of its letters.
const TYPO_DISTANCE: usize = 2;

/// Why options could not be set. The text never holds an option's value, which may be a password.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// There is no such option.
    #[error("{}", describe_unknown(.name, .nearest))]
    #[non_exhaustive]
    Unknown {
        /// The name that was given.
        name: String,
        /// The option with the most similar name.
        nearest: &'static str,
    },
    /// The option does not take this value.
    #[error("Incorrect value for option '{name}': {problem}")]
    #[non_exhaustive]
    Invalid {
        /// The option.
        name: String,
        /// What its value must be.
        problem: String,
    },
    /// A configuration file cannot be read, or has a mistake in it.
    #[error("{path}{}: {problem}", .line.map(|line| format!(", line {line}")).unwrap_or_default())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// Counted from 1.
        line: Option<usize>,
        /// What is wrong there.
        problem: String,
    },
    /// An environment variable has a mistake in its name or value.
    #[error("{name}: {problem}")]
    #[non_exhaustive]
    Variable {
        /// The variable.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
}

/// This is what a `main` that returns the error prints.
impl std::fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

fn describe_unknown(name: &str, nearest: &str) -> String {
    let shown = name.escape_debug();
    match inapplicable::reason(name) {
        Some(reason) => {
            format!("Tarantool's option '{shown}' does not apply here: {reason}; remove it")
        }
        None => format!("unknown option '{shown}'; did you mean '{nearest}'?"),
    }
}

fn distance(a: &str, b: &str) -> usize {
    strsim::damerau_levenshtein(a, b)
}

fn nearest(name: &str) -> &'static str {
    let name: String = name.chars().take(64).collect::<String>().to_lowercase();
    let likeness =
        |known: &&str| (strsim::normalized_damerau_levenshtein(&name, known) * 1e6) as u32;
    Config::OPTIONS.iter().map(|option| option.name).max_by_key(likeness).unwrap_or_default()
}

/// Finds the last of these nested keys in a TOML document.
fn offset_of<'a>(text: &str, path: impl Iterator<Item = &'a String>) -> Option<usize> {
    let (root, mut offset) = (DeTable::parse(text).ok()?, None);
    let mut table = Some(root.get_ref());
    for name in path {
        let (key, value) = table?.iter().find(|(key, _)| key.get_ref() == name)?;
        (offset, table) = (Some(key.span().start), value.get_ref().as_table());
    }
    offset
}

pub(super) fn read_text(path: &Path) -> Result<String, ConfigError> {
    let error = |problem| ConfigError::File { path: path.to_owned(), line: None, problem };
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes))
        .map_err(|cause| error(format!("cannot read the configuration file: {cause}")))?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Err(error(format!("a configuration file may have at most {MAX_FILE_SIZE} bytes")));
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| error("it is not UTF-8 text; save it as UTF-8".into()))
}

impl Config {
    /// Sets one option from text, as a flag gives it. A list has commas between its items.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), ConfigError> {
        self.set_value(name, Some(&value.into())).map(drop)
    }

    /// Sets a list option from its items.
    pub fn set_list<T: AsRef<str>>(
        &mut self,
        name: &str,
        items: impl IntoIterator<Item = T>,
    ) -> Result<(), ConfigError> {
        let items = items.into_iter().map(|item| item.as_ref().into()).collect();
        self.set_value(name, Some(&Value::Array(items))).map(drop)
    }

    pub(super) fn set_value(
        &mut self,
        name: &str,
        value: Option<&Value>,
    ) -> Result<bool, ConfigError> {
        self.assign(name, value)
            .ok_or_else(|| ConfigError::Unknown { name: name.to_owned(), nearest: nearest(name) })?
            .map_err(|problem| ConfigError::Invalid { name: name.to_owned(), problem })
    }

    /// Sets the options that a TOML file gives as top-level keys.
    pub fn read_file(&mut self, path: &Path) -> Result<(), ConfigError> {
        let error = |line, problem| ConfigError::File { path: path.to_owned(), line, problem };
        let text = &read_text(path)?;
        let line_of = |offset: usize| {
            Some(1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count())
        };
        // The parser's own display quotes the line, which may hold a password.
        let entries: BTreeMap<String, Spanned<Value>> = toml::from_str(text).map_err(|cause| {
            let number = cause.span().and_then(|span| line_of(span.start));
            let line = number.and_then(|number| text.lines().nth(number - 1)).unwrap_or_default();
            let (remedy, others) =
                (inapplicable::syntax_remedy(line), inapplicable::others_in(text, ""));
            error(number, format!("{}; {remedy}{others}", cause.message().trim_end()))
        })?;
        entries.iter().sorted_by_key(|(_, value)| value.span().start).try_for_each(
            |(name, value)| {
                let problem = match value.get_ref() {
                    Value::Table(none) if none.is_empty() && name == "replication" => {
                        return self.set(name, "");
                    }
                    Value::Table(table)
                        if !["credentials", "sharding", "weights"].contains(&name.as_str())
                            && !table.contains_key("uri") =>
                    {
                        format!(
                            "options are top-level keys; remove the section '{}'",
                            name.escape_debug()
                        )
                    }
                    value => match self.set_value(name, Some(value)) {
                        Ok(_) => return Ok(()),
                        Err(cause) => cause.to_string(),
                    },
                };
                let path = match &**name {
                    "sharding" => topology::path_to_mistake(value.get_ref()),
                    "credentials" => credentials::parse(value.get_ref())
                        .err()
                        .map(|it| it.path)
                        .unwrap_or_default(),
                    _ => Vec::new(),
                };
                let offset = offset_of(text, [name].into_iter().chain(&path));
                Err(error(
                    line_of(offset.unwrap_or(value.span().start)),
                    problem + &inapplicable::others_in(text, name),
                ))
            },
        )
    }

    /// Sets the options that `LYCOSA_*` variables give, and `LYCOSA_ADMIN_PASSWORD`.
    ///
    /// A misspelt name is an error. Other names with the prefix are returned, not refused, since
    /// tools such as Kubernetes set their own.
    pub fn read_variables(
        &mut self,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Vec<String>, ConfigError> {
        let mut ignored = Vec::new();
        for (variable, value) in variables {
            let Some(name) = variable.strip_prefix(VARIABLE_PREFIX).map(str::to_lowercase) else {
                continue;
            };
            let misspelt = |known: &str| {
                format!("unknown variable; did you mean {VARIABLE_PREFIX}{}?", known.to_uppercase())
            };
            let problem = match self.set(&name, &value) {
                Ok(()) => continue,
                _ if name == PASSWORD_VARIABLE && value.is_empty() => {
                    "it is empty; give a password or unset it".into()
                }
                _ if name == PASSWORD_VARIABLE => {
                    self.set_admin_password(value);
                    continue;
                }
                Err(ConfigError::Unknown { nearest, .. }) => {
                    match [nearest, PASSWORD_VARIABLE]
                        .into_iter()
                        .find(|known| distance(&name, known) <= TYPO_DISTANCE.min(known.len() / 3))
                    {
                        Some(known) => misspelt(known),
                        None => {
                            ignored.push(variable);
                            continue;
                        }
                    }
                }
                Err(error) => error.to_string(),
            };
            return Err(ConfigError::Variable { name: variable, problem });
        }
        Ok(ignored)
    }
}

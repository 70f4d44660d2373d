//! The small TOML files beside the log.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Directory, FileError};

/// Returns `None` if there is no such file. `remedy` is for one that does not parse.
pub fn load<T: DeserializeOwned>(
    directory: &Directory,
    name: &str,
    remedy: &str,
) -> Result<Option<T>, FileError> {
    let damaged = |_| {
        let problem = io::Error::other(format!("it is damaged; {remedy}"));
        FileError::io("read", &directory.path().join(name))(problem)
    };
    directory.load_text(name)?.map(|text| toml::from_str(&text).map_err(damaged)).transpose()
}

/// If `record` is `None`, this removes the file.
pub fn store(
    directory: &Directory,
    name: &str,
    record: Option<&impl Serialize>,
) -> Result<(), FileError> {
    let text = record.map(|record| toml::to_string(record).expect("each record is a table"));
    directory.store_text(name, text.as_deref())
}

/// This keeps a field in its text form.
pub mod text {
    use std::fmt::Display;
    use std::str::FromStr;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(value: &impl Display, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(value)
    }

    pub fn deserialize<'a, T: FromStr, D: Deserializer<'a>>(input: D) -> Result<T, D::Error> {
        String::deserialize(input)?.parse().map_err(|_| de::Error::custom("malformed"))
    }
}

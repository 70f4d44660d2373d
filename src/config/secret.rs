//! Passwords, and the small files that hold secrets.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use rustix::fs::OFlags;

/// A bundle of all public authorities has a quarter of this.
const MAX_FILE_SIZE: u64 = 1 << 20;

/// Text that must reach no log and no status.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// The first line of a file, which the option or parameter `name` gives.
    pub fn read(name: &str, path: &Path) -> Result<Self, String> {
        let text = String::from_utf8(read_small_file(name, path)?).unwrap_or_default();
        match text.trim_start_matches('\u{feff}').lines().next() {
            Some(line) if !line.is_empty() => Ok(Self::new(line)),
            _ => Err(format!(
                "the first line of the {name} {} must be the password, in UTF-8",
                path.display()
            )),
        }
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Password {
    Given(Secret),
    /// Read at each login, so that it can change while the node runs.
    InFile(PathBuf),
}

impl Password {
    pub fn get(&self) -> Result<Secret, String> {
        match self {
            Self::Given(secret) => Ok(secret.clone()),
            Self::InFile(path) => Secret::read("password_file", path),
        }
    }
}

/// A pipe is refused, since it could be read only once, or never end.
pub fn read_small_file(name: &str, path: &Path) -> Result<Vec<u8>, String> {
    let read = || {
        let file =
            File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
        let (about, mut bytes) = (file.metadata()?, Vec::new());
        if !about.is_file() || about.len() > MAX_FILE_SIZE {
            return Err(io::Error::other(format!(
                "it must be a regular file of at most {MAX_FILE_SIZE} bytes"
            )));
        }
        file.take(MAX_FILE_SIZE).read_to_end(&mut bytes).map(|_| bytes)
    };
    read().map_err(|cause| format!("cannot read the {name} {}: {cause}", path.display()))
}

//! Where a node listens or is found, and as whom to log in there.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

const UNIX_PREFIX: &str = "unix/:";
const FORMS: &str =
    "write port, host:port, [::1]:port or unix/:/path, after user:password@ if needed";

/// Text that must reach no log and no status.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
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
pub enum Endpoint {
    /// Without a host: every interface to a listener, this machine to a client.
    Tcp {
        host: Option<String>,
        port: u16,
    },
    Unix(PathBuf),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    pub endpoint: Endpoint,
    pub login: Option<(String, Secret)>,
}

impl Address {
    pub fn user(&self) -> &str {
        self.login.as_ref().map_or("guest", |(user, _)| user)
    }
}

/// An error never quotes the text: in a mistyped address any part may be the password.
impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // Both a password and a socket's path may hold an `@`.
        let at = match text.starts_with(UNIX_PREFIX) || text.starts_with(['/', '.']) {
            true => None,
            false => text.find("@unix/:").or_else(|| text.rfind('@')),
        };
        let (login, endpoint) = at.map_or((None, text), |at| (Some(&text[..at]), &text[at + 1..]));
        let login = login.map(|login| login.split_once(':').unwrap_or((login, "")));
        if login.is_some_and(|(user, _)| user.is_empty()) {
            return Err(format!("the user name is empty; {FORMS}"));
        }
        let login = login.map(|(user, password)| (user.to_owned(), Secret::new(password)));
        Ok(Self {
            endpoint: parse_endpoint(endpoint).map_err(|problem| format!("{problem}; {FORMS}"))?,
            login,
        })
    }
}

fn parse_endpoint(text: &str) -> Result<Endpoint, &'static str> {
    if let Some(path) =
        text.strip_prefix(UNIX_PREFIX).or(text.starts_with(['/', '.']).then_some(text))
    {
        return if path.is_empty() {
            Err("the socket path is empty")
        } else {
            Ok(Endpoint::Unix(path.into()))
        };
    }
    let (host, port) =
        text.rsplit_once(':').map_or((None, text), |(host, port)| (Some(host), port));
    let port = port.parse().map_err(|_| "it does not end in a port from 0 to 65535")?;
    let is_name = |host: &str| {
        !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c))
    };
    let host = match host
        .map(|host| (host, host.strip_prefix('[').and_then(|host| host.strip_suffix(']'))))
    {
        None => None,
        Some((_, Some(ip))) if ip.parse::<std::net::Ipv6Addr>().is_ok() => Some(ip),
        Some((host, None)) if is_name(host) => Some(host),
        Some(_) => return Err("the host is neither a name nor an IP address"),
    };
    Ok(Endpoint::Tcp { host: host.map(str::to_owned), port })
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host: None, port } => write!(f, "{port}"),
            Self::Tcp { host: Some(host), port } if host.contains(':') => {
                write!(f, "[{host}]:{port}")
            }
            Self::Tcp { host: Some(host), port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "{UNIX_PREFIX}{}", path.display()),
        }
    }
}

/// Without the password.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((user, _)) = &self.login {
            write!(f, "{}@", user.escape_debug())?;
        }
        self.endpoint.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_parses_and_is_shown_without_its_password() {
        for (text, shown, password) in [
            ("3301", "3301", None),
            (" db-1.example:3301 ", "db-1.example:3301", None),
            ("[::1]:3301", "[::1]:3301", None),
            ("unix/:/run/a@b.sock", "unix/:/run/a@b.sock", None),
            ("./a.sock", "unix/:./a.sock", None),
            ("bob@host:1", "bob@host:1", Some("")),
            ("bob:p:w@d@[::1]:1", "bob@[::1]:1", Some("p:w@d")),
            ("bob:p@ss@unix/:/a@b", "bob@unix/:/a@b", Some("p@ss")),
            ("bob:pw@3301", "bob@3301", Some("pw")),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.to_string(), shown);
            assert_eq!(address.login.as_ref().map(|(_, secret)| secret.expose()), password);
        }
    }

    #[test]
    fn a_bad_address_is_refused_without_being_quoted() {
        for text in [
            "",
            "host",
            "host:65536",
            "::1:3301",
            ":3301",
            "unix/:",
            ":hunter2@h:1",
            "bob:hunter2",
            "bob:hunter2:h:1",
        ] {
            let error = text.parse::<Address>().unwrap_err();
            assert!(error.contains(FORMS) && !error.contains("hunter2"), "{text}: {error}");
        }
    }
}

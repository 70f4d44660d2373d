//! Where a node listens or is found, and as whom to log in there.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use super::{Password, Secret, Tls};
use crate::proto::{Code, Error, Login, Salt};

/// The control socket has this name in a data directory.
pub const CONTROL_SOCKET: &str = "control.sock";
const UNIX_PREFIX: &str = "unix/:";
const FORMS: &str =
    "write port, host:port, [::1]:port or unix/:/path, after user:password@ if needed";
/// All but the first and the last have these names in Tarantool's clients too.
const PARAMETERS: [&str; 6] = [
    "password_file",
    "transport",
    "ssl_ca_file",
    "ssl_cert_file",
    "ssl_key_file",
    "ssl_server_name",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Endpoint {
    /// No host means every interface to a listener, and this machine to a client.
    Tcp {
        host: Option<String>,
        port: u16,
    },
    Unix(PathBuf),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    pub endpoint: Endpoint,
    pub login: Option<(String, Password)>,
    pub tls: Option<Arc<Tls>>,
}

impl From<Endpoint> for Address {
    fn from(endpoint: Endpoint) -> Self {
        Self { endpoint, login: None, tls: None }
    }
}

impl Address {
    /// Gives the AUTH request, if the address names a user.
    pub fn encode_login(&self, salt: &Salt) -> Result<Option<Vec<u8>>, Error> {
        let Some((user, password)) = &self.login else { return Ok(None) };
        let password = password.get().map_err(|problem| Code::SYSTEM.error(problem))?;
        let mut request = Vec::new();
        Login::encode(user, password.expose(), salt, &mut request);
        Ok(Some(request))
    }

    /// A server with TLS waits for the client to speak first.
    pub fn no_greeting(&self, time_limit: Duration) -> Error {
        let hint = if self.tls.is_none() { " (if it uses TLS, add ?transport=ssl)" } else { "" };
        Code::TIMEOUT
            .error(format!("{}{hint}", Error::timed_out("waiting for the greeting", time_limit)))
    }

    pub fn user(&self) -> &str {
        match (&self.login, &self.endpoint) {
            (Some((user, _)), _) => user,
            (None, Endpoint::Unix(path)) if path.ends_with(CONTROL_SOCKET) => "admin",
            (None, _) => "guest",
        }
    }

    /// The address that the server here has `named` for another member, with the same login and TLS.
    /// Only the place is taken from the name, since a peer must not choose which files are read.
    pub fn neighbour(&self, named: &str) -> Option<Self> {
        let endpoint = match (named.parse::<Self>().ok()?.endpoint, &self.endpoint) {
            (Endpoint::Tcp { host: None, port }, Endpoint::Tcp { host, .. }) => {
                Endpoint::Tcp { host: host.clone(), port }
            }
            (endpoint, _) => endpoint,
        };
        Some(Self { endpoint, ..self.clone() })
    }

    /// Whether the files that connecting takes can be used.
    pub fn check_files(&self) -> Result<(), String> {
        if let Some((_, password)) = &self.login {
            password.get()?;
        }
        if let Some(tls) = &self.tls {
            tls.for_client(&self.endpoint)?;
        }
        Ok(())
    }

    pub(super) fn with_parameters<'a>(
        mut self,
        parameters: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, String> {
        let (mut tls, mut is_encrypted) = (Tls::default(), false);
        for (name, value) in parameters {
            match (name, value) {
                ("password_file", path) if !path.is_empty() => match &mut self.login {
                    Some((_, password)) if *password == Password::Given(Secret::new("")) => {
                        *password = Password::InFile(path.into())
                    }
                    _ => return Err("password_file goes with user@ and no password".into()),
                },
                ("transport", "ssl" | "tls" | "plain") => is_encrypted = value != "plain",
                ("transport", _) => return Err("transport must be ssl or plain".into()),
                ("ssl_ca_file", path) if !path.is_empty() => tls.ca_file = Some(path.into()),
                ("ssl_cert_file", path) if !path.is_empty() => tls.cert_file = Some(path.into()),
                ("ssl_key_file", path) if !path.is_empty() => tls.key_file = Some(path.into()),
                ("ssl_server_name", name) if !name.is_empty() => {
                    tls.server_name = Some(name.into())
                }
                _ => {
                    return Err(format!(
                        "write its parameters as ?NAME=VALUE&NAME=VALUE; the names are {}",
                        PARAMETERS.join(", ")
                    ));
                }
            }
        }
        match () {
            () if !is_encrypted && tls != Tls::default() => {
                Err("its ssl_ parameters need transport=ssl".into())
            }
            () if tls.cert_file.is_some() != tls.key_file.is_some() => {
                Err("ssl_cert_file and ssl_key_file go together".into())
            }
            () => Ok(Self { tls: is_encrypted.then(|| tls.into()).or(self.tls), ..self }),
        }
    }
}

/// A password may hold a `?`, and a parameter an `@`.
fn split_parameters(text: &str) -> (&str, &str) {
    let starts_them = |at: &usize| {
        let rest = &text[at + 1..];
        rest.split_once('=')
            .is_some_and(|(name, _)| PARAMETERS.contains(&name) || !rest.contains('@'))
    };
    let at = text.match_indices('?').map(|(at, _)| at).find(starts_them);
    at.map_or((text, ""), |at| (&text[..at], &text[at + 1..]))
}

/// An error never quotes the text: in a mistyped address any part may be the password.
impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, parameters) = split_parameters(text.trim());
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
        let login =
            login.map(|(user, password)| (user.to_owned(), Password::Given(Secret::new(password))));
        let endpoint = parse_endpoint(endpoint).map_err(|problem| format!("{problem}; {FORMS}"))?;
        let parameters =
            parameters.split_terminator('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        Self { endpoint, login, tls: None }.with_parameters(parameters)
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

/// The password and the parameters are left out.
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
            ("bob:w?a=t@3301?transport=ssl&ssl_ca_file=/a@b", "bob@3301", Some("w?a=t")),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.to_string(), shown);
            assert_eq!(
                address.login.map(|(_, password)| password.get().unwrap()),
                password.map(Secret::new)
            );
        }
    }

    #[test]
    fn parameters_that_would_not_do_what_they_say_are_refused() {
        for (text, complaint) in [
            ("3301?ssl_ca_file=ca", "need transport=ssl"),
            ("3301?transport=plain&ssl_ca_file=ca", "need transport=ssl"),
            ("3301?trasnport=ssl", "the names are"),
            ("unix/:/a?trasnport=ssl", "the names are"),
            ("3301?transport=ssl&ssl_ca_file=", "the names are"),
            ("3301?transport=yes", "ssl or plain"),
            ("3301?transport=ssl&ssl_key_file=k", "go together"),
            ("3301?password_file=p", "user@"),
            ("bob:pw@3301?password_file=p", "user@"),
        ] {
            assert!(text.parse::<Address>().unwrap_err().contains(complaint), "{text}");
        }
    }

    #[test]
    fn a_neighbour_is_reached_with_this_login_and_these_files_whatever_its_name_says() {
        let here: Address = "bob:pw@db1:1?transport=ssl".parse().unwrap();
        for (named, expected) in [("eve@db2:2?password_file=/etc/shadow", "db2:2"), ("3", "db1:3")]
        {
            assert_eq!(
                here.neighbour(named),
                format!("bob:pw@{expected}?transport=ssl").parse().ok()
            );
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

//! What the operator's commands do over a socket, with a lycosa or a Tarantool node.

mod alteration;
mod backup;
mod batches;
mod cells;
mod check;
mod cluster;
mod console;
mod definition;
mod export;
mod freshness;
mod import;
mod json;
mod members;
mod printer;
mod repair;
mod roles;
mod spaces;
mod status;
mod switchover;
mod tuples;
mod users;

use std::path::Path;
use std::time::Duration;

use serde_json::Value as Json;

use crate::client::Remote;
use crate::config::{Address, CONTROL_SOCKET, Endpoint};
use crate::proto::msgpack::{self, NIL};
use crate::proto::status::{Status, Text};
use crate::proto::{self, Code, Kind};
use crate::storage::export::write_json;
use crate::typed::{Error, ErrorKind, Result};

pub use alteration::{Alteration, FieldSpec, NO_TIME};
pub use backup::{Backup, parse_position, parse_row, restore};
pub use check::Findings;
pub use cluster::{RestoredSet, restore_cluster, sets_in};
pub use definition::{FieldReport, IndexReport, SpaceReport};
pub use export::Export;
pub use import::{DateOrder, DecimalMark, Given, Import, Imported, InputFormat, Zone};
pub use json::encode_json;
pub use printer::OutputFormat;
pub use repair::{Repair, RepairReport};
pub use spaces::SpaceChange;
pub use tuples::{ITERATORS, Place};
pub use users::{GrantReport, UserReport};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A checkpoint of a large node takes its time.
const CALL_TIMEOUT: Duration = Duration::from_secs(3600);

const READ_ONLY_REMEDY: &str = "`lycosa status` shows which node takes writes";
const LOGIN_REMEDY: &str = "give user:password@ before the address, or the data directory";

fn invalid(problem: impl Into<Box<str>>) -> Error {
    Error::new(ErrorKind::Invalid, problem)
}

/// A node, by its address or by its data directory.
#[derive(Debug, Clone)]
pub struct Target {
    address: Address,
    /// This is kept open, so that the control socket has a path that is short enough to connect to.
    directory: Option<std::sync::Arc<std::fs::File>>,
    label: String,
}

impl Target {
    /// An existing directory is never taken for an address.
    pub fn parse(text: &str) -> Result<Self> {
        if !Path::new(text).is_dir() {
            let address: Address = text.parse().map_err(|problem| {
                invalid(format!("it is neither a directory nor an address: {problem}"))
            })?;
            return Ok(Self { label: address.to_string(), address, directory: None });
        }
        let directory = std::fs::File::open(text)
            .map_err(|error| invalid(format!("cannot open {text}: {error}")))?;
        let socket = format!(
            "/proc/self/fd/{}/{CONTROL_SOCKET}",
            std::os::fd::AsRawFd::as_raw_fd(&directory)
        );
        let address = Endpoint::Unix(socket.into()).into();
        Ok(Self { address, directory: Some(directory.into()), label: text.to_owned() })
    }

    async fn connect(&self) -> Result<Remote> {
        let connected = Remote::logged_in(&self.address, CONNECT_TIMEOUT).await;
        connected.map_err(|error| match (&self.directory, error.code.refuses_user()) {
            (Some(_), _) => Error::new(
                ErrorKind::Unavailable,
                format!("no node of this user runs in {}: {error}", self.label),
            ),
            (None, true) => Error::from(error).within(&self.label),
            (None, false) => {
                Error::new(ErrorKind::Unavailable, format!("cannot reach {}: {error}", self.label))
            }
        })
    }

    /// Connects and logs in.
    pub async fn open(&self) -> Result<Session> {
        Ok(Session {
            remote: self.connect().await?.with_time_limit(CALL_TIMEOUT),
            is_guest: self.address.user() == "guest",
        })
    }

    /// Gives a client that can declare a schema. It fails at once on a node that is read-only, where a `Client` would
    /// look for a leader.
    pub async fn writer(&self) -> Result<crate::Client> {
        let info = self.open().await?.status().await?;
        if info.ro {
            let reason = info
                .ro_details
                .or(info.ro_reason.map(Text::of))
                .unwrap_or(Text::of("it is configured so"));
            return Err(Error::new(
                ErrorKind::ReadOnly,
                format!("{} is read-only: {reason}. {READ_ONLY_REMEDY}", self.label),
            ));
        }
        Ok(crate::Client::of(vec![self.address.clone()]).with_timeout(CALL_TIMEOUT))
    }
}

/// One connection.
pub struct Session {
    remote: Remote,
    is_guest: bool,
}

impl Session {
    /// Gives a note for a list, if it has only what is visible without a login.
    pub fn note_for_guest(&self) -> Option<String> {
        self.is_guest.then(|| format!("this is only what guest may see; {LOGIN_REMEDY}"))
    }

    fn explain(&self, error: proto::Error) -> Error {
        let text = match error.code {
            code if self.is_guest && code.refuses_user() => format!("{error}; {LOGIN_REMEDY}"),
            Code::READONLY => format!("{error}. {READ_ONLY_REMEDY}"),
            _ => return error.into(),
        };
        error.code.error(text).into()
    }

    pub(crate) async fn status(&mut self) -> Result<Status> {
        self.call_json("box.info", &[]).await.map(Status::of_reply)
    }

    /// Gives the first result. A map's keys become text.
    pub async fn call_json(&mut self, function: &str, arguments: &[Json]) -> Result<Json> {
        let arguments = msgpack::serialize(&arguments);
        let results =
            self.ask(Kind::CALL, |out| proto::encode_call(function, &arguments, out)).await?;
        Ok(proto::loosely(results.first().map_or(NIL, Vec::as_slice)))
    }
}

/// Gives the value in the form of `lycosa export`.
pub fn show(value: &[u8]) -> String {
    let mut text = Vec::new();
    write_json(value, &mut text).expect("a vector takes any bytes");
    String::from_utf8_lossy(&text).into()
}

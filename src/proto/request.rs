//! What a client asks for.

use std::time::Duration;

use super::msgpack::{self, Encode, Malformed, Reader, Token};
use super::replication::Attach;
use super::{
    Code, Dml, Error, Header, Kind, Precision, Result, Salt, Select, SpaceId, StreamId, SyncId,
};
use super::{auth, frame, inspect, key, method};

#[derive(Debug)]
pub struct Request<'a> {
    pub sync: SyncId,
    /// The schema that the client believes in; 0 if it does not say.
    pub schema_version: u64,
    pub stream: Option<StreamId>,
    /// What the command calls by name instead of by id, if anything.
    pub names: Option<Box<Names>>,
    /// A request that does not parse is still answered, in its turn.
    pub command: Result<Command<'a>>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Names {
    pub space: Option<Box<str>>,
    pub index: Option<Box<str>>,
    /// The function that was called, if the command stands for a method of a space.
    pub method: Option<String>,
    /// The request holds a decimal that only [`Precision::Wide`] can. That is noted here since this is rarely allocated.
    pub has_wide_decimal: bool,
    /// The request is a call that only a node which takes writes may begin.
    pub needs_writable: bool,
}

impl Names {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        matches!(
            self,
            Self {
                space: None,
                index: None,
                method: None,
                has_wide_decimal: false,
                needs_writable: false
            }
        )
    }

    /// Takes the value of a body key that its request has no other use for.
    pub(super) fn read(&mut self, key: u64, value: &[u8]) -> Result<(), Malformed> {
        let slot = match key {
            key::SPACE_NAME => &mut self.space,
            key::INDEX_NAME => &mut self.index,
            _ => return Ok(()),
        };
        *slot = Some(String::from_utf8_lossy(Reader::new(value).blob()?).into());
        Ok(())
    }

    /// With a name, any id will do until the name is looked up.
    pub(super) fn space_or(&self, id: Option<SpaceId>) -> Result<SpaceId> {
        id.or(self.space.as_ref().map(|_| SpaceId::default()))
            .ok_or_else(|| Error::missing_field("SPACE_ID"))
    }
}

#[derive(Debug)]
pub enum Command<'a> {
    Ping,
    Id {
        /// The client can decode an error as a value.
        takes_errors: bool,
    },
    Vote,
    Login(Login),
    Select(Select<'a>),
    Write(Dml<'a>),
    Truncate(SpaceId),
    Call {
        function: String,
        arguments: &'a [u8],
    },
    Eval {
        code: &'a [u8],
        arguments: &'a [u8],
    },
    /// Without a timeout, the node's own applies.
    Begin {
        timeout: Option<Duration>,
        is_synchronous: bool,
        is_linearizable: bool,
    },
    Commit {
        is_synchronous: bool,
    },
    Rollback,
    Watch(Watch, String),
    /// Turns the connection into a replication stream.
    Attach(Box<Attach>),
}

/// What to do about the value of an event key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Watch {
    /// Send it now or, if it has been sent, when it next differs. This has no reply.
    Next,
    /// This has no reply.
    Stop,
    Once,
}

impl<'a> Request<'a> {
    #[inline(always)]
    pub fn decode_body(kind: Kind, body: &'a [u8]) -> (Result<Command<'a>>, Option<Box<Names>>) {
        let mut names = Names::default();
        // These check their values as they decode them, which leaves only the depth of a long body.
        let checks_itself =
            (kind == Kind::SELECT || kind.is_dml()) && body.len() <= inspect::MAX_DEPTH;
        let mut command = match kind {
            _ if !checks_itself => inspect::check_values(body)
                .and_then(|()| Command::decode_checked(kind, body, &mut names)),
            Kind::SELECT => {
                Select::decode_with(body, &mut names, inspect::checked_value).map(Command::Select)
            }
            _ => Dml::decode_named(kind, body, &mut names, inspect::checked_value)
                .map(Command::Write),
        };
        if command.is_err() {
            command = Command::decode_again(kind, body, &mut names);
        }
        (command, (!names.is_empty()).then(|| Box::new(names)))
    }
}

impl<'a> Command<'a> {
    /// Returns `None` unless `function` is a method of a space or an index.
    pub fn of_method(function: &str, arguments: &'a [u8]) -> Option<Result<(Self, Names)>> {
        let mut names = Names::default();
        Some(method::decode(function, arguments, &mut names)?.map(|command| (command, names)))
    }

    /// Decodes a body that has failed once. The full check names the value at fault, and may find it merely wide.
    #[cold]
    fn decode_again(kind: Kind, body: &'a [u8], names: &mut Names) -> Result<Self> {
        inspect::check_values_of(body, Precision::Wide)?;
        names.has_wide_decimal = inspect::check_values(body).is_err();
        Self::decode_checked(kind, body, names)
    }

    fn decode_checked(kind: Kind, body: &'a [u8], names: &mut Names) -> Result<Self> {
        match kind {
            Kind::SELECT => Select::decode_with(body, names, Reader::value).map(Self::Select),
            _ if kind.is_dml() => {
                Dml::decode_named(kind, body, names, Reader::value).map(Self::Write)
            }
            Kind::PING => Ok(Self::Ping),
            Kind::ID => Ok(decode_id(body)),
            Kind::VOTE => Ok(Self::Vote),
            Kind::AUTH => Login::decode(body).map(Self::Login),
            Kind::CALL | Kind::CALL_16 => decode_call(body, names),
            Kind::BEGIN | Kind::COMMIT => decode_transaction_border(kind, body),
            Kind::ROLLBACK => Ok(Self::Rollback),
            Kind::WATCH => decode_watch(Watch::Next, body),
            Kind::UNWATCH => decode_watch(Watch::Stop, body),
            Kind::WATCH_ONCE => decode_watch(Watch::Once, body),
            _ if kind.attaches() => Ok(Self::Attach(Box::new(Attach::decode(kind, body)?))),
            Kind::EVAL => decode_eval(body),
            Kind::EXECUTE | Kind::PREPARE => Err(Error::unsupported("SQL: use the data requests")),
            kind => Err(kind.unknown()),
        }
    }
}

fn decode_id(body: &[u8]) -> Command<'static> {
    const ERROR_EXTENSION: &[u8] = &[2];
    let features =
        msgpack::pairs(body).find(|(name, _)| Reader::new(name).uint() == Ok(key::FEATURES));
    let takes_errors =
        features.is_some_and(|(_, list)| msgpack::items(list).any(|it| it == ERROR_EXTENSION));
    Command::Id { takes_errors }
}

fn decode_eval(body: &[u8]) -> Result<Command<'_>> {
    let (mut code, mut arguments) = (None, msgpack::EMPTY_ARRAY);
    msgpack::body_entries(body, |key, reader| {
        match key {
            key::EXPRESSION => code = Some(reader.blob()?),
            key::TUPLE => arguments = reader.array_value()?,
            _ => reader.skip(1)?,
        }
        Ok(())
    })?;
    Ok(Command::Eval { code: code.ok_or_else(|| Error::missing_field("EXPR"))?, arguments })
}

const LINEARIZABLE: u64 = 4;

/// The body of a BEGIN whose reads are linearizable.
pub fn encode_linearizable(out: &mut Vec<u8>) {
    out.map(1).uint(key::ISOLATION).uint(LINEARIZABLE);
}

fn decode_transaction_border(kind: Kind, body: &[u8]) -> Result<Command<'static>> {
    let (mut seconds, mut is_synchronous, mut is_linearizable) = (0.0, false, false);
    msgpack::body_entries(body, |key, reader| {
        match (key, Reader::new(reader.value()?).token()?) {
            (key::TIMEOUT, Token::F64(value)) => seconds = value,
            (key::TIMEOUT, Token::F32(value)) => seconds = value.into(),
            (key::TIMEOUT, Token::Uint(value)) => seconds = value as f64,
            (key::TIMEOUT, _) => return Err(Malformed),
            (key::ISOLATION, Token::Uint(level)) => is_linearizable = level == LINEARIZABLE,
            (key::IS_SYNC, Token::Bool(flag)) => is_synchronous = flag,
            _ => {}
        }
        Ok(())
    })?;
    match kind {
        Kind::COMMIT => Ok(Command::Commit { is_synchronous }),
        _ if seconds < 0.0 || seconds.is_nan() => {
            Err(Code::ILLEGAL_PARAMS.error("timeout must be a number greater than 0"))
        }
        _ => Ok(Command::Begin {
            is_synchronous,
            is_linearizable,
            timeout: (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(u32::MAX.into()))),
        }),
    }
}

fn decode_watch(watch: Watch, body: &[u8]) -> Result<Command<'static>> {
    let (name, _) = name_and_array(body, key::EVENT_KEY)?;
    Ok(Command::Watch(watch, name.ok_or_else(|| Error::missing_field("EVENT_KEY"))?))
}

/// Asks for the value of `name` now, or if that has been sent, when it next differs.
pub fn encode_watch(name: &str, out: &mut Vec<u8>) {
    frame::put(out, &Header::of(Kind::WATCH), |out| _ = out.map(1).uint(key::EVENT_KEY).str(name));
}

/// Gives the name and the value in the body of an EVENT.
pub fn decode_event(body: &[u8]) -> Result<(&str, &[u8])> {
    let (mut name, mut value) = ("", msgpack::NIL);
    msgpack::body_entries(body, |key, reader| {
        match key {
            key::EVENT_KEY => name = reader.text()?,
            key::EVENT_DATA => value = reader.value()?,
            _ => reader.skip(1)?,
        }
        Ok(())
    })?;
    Ok((name, value))
}

#[derive(Debug)]
pub struct Login {
    pub user: String,
    /// The method's name and the scramble. `guest` may give neither.
    pub proof: Option<(String, Vec<u8>)>,
}

impl Login {
    fn decode(body: &[u8]) -> Result<Self> {
        let (user, proof) = name_and_array(body, key::USER_NAME)?;
        let user = user.ok_or_else(|| Error::missing_field("USER_NAME"))?;
        let mut proof = Reader::new(proof.ok_or_else(|| Error::missing_field("TUPLE"))?);
        let proof = match proof.array()? {
            0 => None,
            _ => Some((proof.text()?.to_owned(), proof.blob()?.to_owned())),
        };
        Ok(Self { user, proof })
    }

    pub fn encode(user: &str, password: &str, salt: &Salt, out: &mut Vec<u8>) {
        frame::put(out, &Header::of(Kind::AUTH), |out| {
            out.map(2).uint(key::USER_NAME).str(user).uint(key::TUPLE);
            out.array(2).str(auth::METHOD).str(auth::scramble(password, salt));
        });
    }
}

fn decode_call<'a>(body: &'a [u8], names: &mut Names) -> Result<Command<'a>> {
    let (function, arguments) = name_and_array(body, key::FUNCTION_NAME)?;
    let (function, arguments) = (
        function.ok_or_else(|| Error::missing_field("FUNCTION_NAME"))?,
        arguments.unwrap_or(msgpack::EMPTY_ARRAY),
    );
    let command = match method::decode(&function, arguments, names) {
        Some(command) => command.inspect(|_| names.method = Some(function)),
        None => {
            *names = Names::default();
            Ok(Command::Call { function, arguments })
        }
    };
    // Most calls have only a name and arguments, and are spared a second pass.
    names.needs_writable = Reader::new(body).map().is_ok_and(|len| len > 2)
        && msgpack::pairs(body)
            .any(|(name, _)| Reader::new(name).uint() == Ok(key::NEEDS_WRITABLE));
    command
}

pub fn encode_call(function: &str, arguments: &[u8], out: &mut Vec<u8>) {
    out.map(2).uint(key::FUNCTION_NAME).str(function).uint(key::TUPLE).raw(arguments);
}

/// A read-only lycosa node refuses such a call before it runs.
pub fn encode_call_for_writable(function: &str, arguments: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    encode_call(function, arguments, out);
    msgpack::extend_map(start, out).uint(key::NEEDS_WRITABLE).bool(true);
}

#[cfg(feature = "cli")]
pub fn encode_eval(code: &str, arguments: &[u8], out: &mut Vec<u8>) {
    out.map(2).uint(key::EXPRESSION).str(code).uint(key::TUPLE).raw(arguments);
}

/// The shape that AUTH and CALL share.
fn name_and_array(body: &[u8], name_key: u64) -> Result<(Option<String>, Option<&[u8]>)> {
    let (mut name, mut array) = (None, None);
    msgpack::body_entries(body, |key, reader| {
        match key {
            key if key == name_key => {
                name = Some(String::from_utf8_lossy(reader.blob()?).into_owned())
            }
            key::TUPLE => array = Some(reader.array_value()?),
            _ => reader.skip(1)?,
        }
        Ok(())
    })?;
    Ok((name, array))
}

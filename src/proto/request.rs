//! What a client asks for.

use bytes::Bytes;

use super::msgpack::{self, Encode, Reader};
use super::replication::{Attach, Join, Subscribe};
use super::{Dml, Error, Header, IndexId, Kind, Result, Row, Salt, SpaceId, SyncId};
use super::{auth, frame, key};

#[derive(Debug)]
pub struct Request {
    pub sync: SyncId,
    /// The schema that the client believes in; 0 if it does not say.
    pub schema_version: u64,
    /// A request that does not parse is still answered, in its turn.
    pub command: Result<Command>,
}

#[derive(Debug)]
pub enum Command {
    Ping,
    Id,
    Vote,
    Login(Login),
    Select(Select),
    Write(Dml),
    Call {
        function: String,
        arguments: Bytes,
    },
    /// Turns the connection into a replication stream.
    Attach(Box<Attach>),
}

impl Request {
    pub fn decode(frame: Bytes) -> Self {
        match Row::from_frame(frame) {
            Ok(Row { header, body }) => Self {
                sync: header.sync,
                schema_version: header.schema_version,
                command: Command::decode(header.kind, &body),
            },
            Err(error) => Self::unreadable(error),
        }
    }

    /// Stands for bytes in which not even a sync could be found.
    pub fn unreadable(error: Error) -> Self {
        Self { sync: SyncId(0), schema_version: 0, command: Err(error) }
    }
}

impl Command {
    fn decode(kind: Kind, body: &Bytes) -> Result<Self> {
        let unsupported = |what| Err(Error::unsupported(what));
        match kind {
            kind if kind.is_dml() => Dml::decode(kind, body).map(Self::Write),
            Kind::SELECT => Select::decode(body).map(Self::Select),
            Kind::PING => Ok(Self::Ping),
            Kind::ID => Ok(Self::Id),
            Kind::VOTE => Ok(Self::Vote),
            Kind::AUTH => Login::decode(body).map(Self::Login),
            Kind::CALL => decode_call(body),
            Kind::JOIN => Ok(Self::Attach(Box::new(Attach::Join(Join::decode(body)?)))),
            Kind::SUBSCRIBE => {
                Ok(Self::Attach(Box::new(Attach::Subscribe(Subscribe::decode(body)?))))
            }
            Kind::EVAL => unsupported("EVAL: it has no Lua; use CALL or the data requests"),
            Kind::EXECUTE | Kind::PREPARE => unsupported("SQL: use the data requests"),
            Kind::CALL_16 => {
                unsupported("the CALL of Tarantool 1.6: turn off the client's call_16")
            }
            Kind::BEGIN | Kind::COMMIT | Kind::ROLLBACK => unsupported("interactive transactions"),
            Kind::FETCH_SNAPSHOT | Kind::REGISTER => unsupported("anonymous replicas"),
            kind => Err(kind.unknown()),
        }
    }
}

#[derive(Debug)]
pub struct Select {
    pub space: SpaceId,
    pub index: IndexId,
    /// Checked by the index, since each index type allows other iterators.
    pub iterator: u64,
    pub key: Bytes,
    pub offset: u64,
    pub limit: u64,
}

impl Select {
    /// Asks for every tuple whose primary key starts with `key`.
    pub fn encode_by_key(space: SpaceId, key: &[u8], out: &mut Vec<u8>) {
        frame::put(out, &Header::of(Kind::SELECT), |out| {
            out.map(3)
                .uint(key::SPACE_ID)
                .uint(space.0)
                .uint(key::LIMIT)
                .uint(u32::MAX)
                .uint(key::KEY)
                .raw(key);
        });
    }

    fn decode(body: &Bytes) -> Result<Self> {
        let (mut space, mut key, mut limit) = (None, None, None);
        let (mut index, mut iterator, mut offset, mut is_paged) = (0, 0, 0, false);
        msgpack::body_entries(body, |name, reader| {
            match name {
                key::SPACE_ID => space = Some(SpaceId(reader.uint()?)),
                key::INDEX_ID => index = reader.uint()?,
                key::ITERATOR => iterator = reader.uint()?,
                key::KEY => key = Some(reader.array_value()?),
                key::OFFSET => offset = reader.uint()?,
                key::LIMIT => limit = Some(reader.uint()?),
                key::FETCH_POSITION => is_paged |= reader.bool()?,
                key::AFTER_POSITION => is_paged |= !reader.blob()?.is_empty(),
                key::AFTER_TUPLE => is_paged |= !reader.array_value()?.is_empty(),
                _ => reader.skip(1)?,
            }
            Ok(())
        })?;
        if is_paged {
            return Err(Error::unsupported("pagination: continue with a GT or LT iterator"));
        }
        Ok(Self {
            space: space.ok_or_else(|| Error::missing_field("SPACE_ID"))?,
            limit: limit.ok_or_else(|| Error::missing_field("LIMIT"))?,
            key: body.slice_ref(key.ok_or_else(|| Error::missing_field("KEY"))?),
            index: IndexId(index),
            iterator,
            offset,
        })
    }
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

fn decode_call(body: &Bytes) -> Result<Command> {
    let (function, arguments) = name_and_array(body, key::FUNCTION_NAME)?;
    Ok(Command::Call {
        function: function.ok_or_else(|| Error::missing_field("FUNCTION_NAME"))?,
        arguments: arguments.map(|arguments| body.slice_ref(arguments)).unwrap_or_default(),
    })
}

pub fn encode_call(function: &str, arguments: &[u8], out: &mut Vec<u8>) {
    frame::put(out, &Header::of(Kind::CALL), |out| {
        out.map(2).uint(key::FUNCTION_NAME).str(function).uint(key::TUPLE).raw(arguments);
    });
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

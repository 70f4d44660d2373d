//! Errors as they travel over IPROTO. Codes and texts are Tarantool's, since clients match on them.

use std::fmt;

use super::msgpack::{self, Encode, Malformed, Reader};
use super::{ForkPoint, Lsn, ReplicaId, ReplicasetUuid, Vclock, key};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub u16);

macro_rules! codes {
    ($($name:ident = $number:literal,)*) => {
        impl Code {
            $(pub const $name: Self = Self($number);)*
        }

        /// Operators search their logs for Tarantool's name of a code.
        impl fmt::Display for Code {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($number => f.write_str(concat!("ER_", stringify!($name))),)*
                    number => write!(f, "{number}"),
                }
            }
        }
    };
}

codes! {
    ILLEGAL_PARAMS = 1,
    MEMORY_ISSUE = 2,
    TUPLE_FOUND = 3,
    UNSUPPORTED = 5,
    READONLY = 7,
    CREATE_SPACE = 9,
    DROP_SPACE = 11,
    ALTER_SPACE = 12,
    INDEX_TYPE = 13,
    MODIFY_INDEX = 14,
    LAST_DROP = 15,
    DROP_PRIMARY_KEY = 17,
    KEY_PART_TYPE = 18,
    EXACT_MATCH = 19,
    INVALID_MSGPACK = 20,
    TUPLE_NOT_ARRAY = 22,
    FIELD_TYPE = 23,
    INDEX_PART_TYPE_MISMATCH = 24,
    UPDATE_SPLICE = 25,
    UPDATE_ARG_TYPE = 26,
    FORMAT_MISMATCH_INDEX_PART = 27,
    UNKNOWN_UPDATE_OP = 28,
    UPDATE_FIELD = 29,
    FUNCTION_TX_ACTIVE = 30,
    KEY_PART_COUNT = 31,
    PROC_LUA = 32,
    NO_SUCH_PROC = 33,
    NO_SUCH_INDEX_ID = 35,
    NO_SUCH_SPACE = 36,
    NO_SUCH_FIELD_NO = 37,
    EXACT_FIELD_COUNT = 38,
    FIELD_MISSING = 39,
    WAL_IO = 40,
    MORE_THAN_ONE_TUPLE = 41,
    ACCESS_DENIED = 42,
    CREATE_USER = 43,
    DROP_USER = 44,
    NO_SUCH_USER = 45,
    CREDS_MISMATCH = 47,
    UNKNOWN_REQUEST_TYPE = 48,
    UNKNOWN_SCHEMA_OBJECT = 49,
    NO_SUCH_FUNCTION = 51,
    USER_MAX = 56,
    NO_SUCH_ENGINE = 57,
    RELOAD_CFG = 58,
    CFG = 59,
    NO_SUCH_SAVEPOINT = 61,
    UNKNOWN_REPLICA = 62,
    REPLICASET_UUID_MISMATCH = 63,
    INVALID_UUID = 64,
    REPLICASET_UUID_IS_RO = 65,
    MISSING_REQUEST_FIELD = 69,
    IDENTIFIER = 70,
    DROP_FUNCTION = 71,
    ITERATOR_TYPE = 72,
    REPLICA_MAX = 73,
    NO_CONNECTION = 77,
    TIMEOUT = 78,
    ACTIVE_TRANSACTION = 79,
    NO_SUCH_ROLE = 82,
    CREATE_ROLE = 84,
    ROLE_LOOP = 87,
    GRANT = 88,
    CANT_UPDATE_PRIMARY_KEY = 94,
    UPDATE_INTEGER_OVERFLOW = 95,
    TRANSACTION_CONFLICT = 97,
    FUNCTION_LANGUAGE = 100,
    RTREE_RECT = 101,
    PROC_C = 102,
    PROTOCOL = 104,
    WRONG_INDEX_RECORD = 106,
    WRONG_INDEX_PARTS = 107,
    WRONG_INDEX_OPTIONS = 108,
    WRONG_SCHEMA_VERSION = 109,
    MEMTX_MAX_TUPLE_SIZE = 110,
    WRONG_SPACE_OPTIONS = 111,
    UNSUPPORTED_INDEX_FEATURE = 112,
    VIEW_IS_RO = 113,
    NO_TRANSACTION = 114,
    SYSTEM = 115,
    LOADING = 116,
    CONNECTION_TO_SELF = 117,
    SUB_STMT_MAX = 121,
    COMMIT_IN_SUB_STMT = 122,
    ROLLBACK_IN_SUB_STMT = 123,
    LOCAL_INSTANCE_ID_IS_READ_ONLY = 128,
    PARTIAL_KEY = 136,
    TRUNCATE_SYSTEM_SPACE = 137,
    WRONG_SPACE_FORMAT = 141,
    CREATE_SEQUENCE = 142,
    DROP_SEQUENCE = 144,
    NO_SUCH_SEQUENCE = 145,
    SEQUENCE_OVERFLOW = 147,
    NO_SUCH_INDEX_NAME = 148,
    SPACE_FIELD_IS_DUPLICATE = 149,
    CANT_CREATE_COLLATION = 150,
    WRONG_COLLATION_OPTIONS = 151,
    NULLABLE_PRIMARY = 152,
    TRANSACTION_YIELD = 154,
    NO_SUCH_GROUP = 155,
    UPDATE_DECIMAL_OVERFLOW = 160,
    ACTION_MISMATCH = 162,
    VIEW_MISSING_SQL = 163,
    DROP_COLLATION = 173,
    MULTIKEY_INDEX_MISMATCH = 194,
    FUNC_INDEX_FUNC = 198,
    FUNC_INDEX_FORMAT = 199,
    FUNC_INDEX_PARTS = 200,
    NO_SUCH_FIELD_NAME = 201,
    REPLICA_NOT_ANON = 207,
    UNCOMMITTED_FOREIGN_SYNC_TXNS = 214,
    SYNC_QUORUM_TIMEOUT = 216,
    SYNC_ROLLBACK = 217,
    XLOG_GAP = 219,
    TOO_EARLY_SUBSCRIBE = 220,
    QUORUM_WAIT = 222,
    INTERFERING_PROMOTE = 223,
    NOT_LEADER = 226,
    SYNC_QUEUE_UNCLAIMED = 227,
    SYNC_QUEUE_FOREIGN = 228,
    UNABLE_TO_PROCESS_OUT_OF_STREAM = 230,
    TRANSACTION_TIMEOUT = 231,
    CREATE_CONSTRAINT = 234,
    FIELD_CONSTRAINT_FAILED = 235,
    TUPLE_CONSTRAINT_FAILED = 236,
    CREATE_FOREIGN_KEY = 237,
    FOREIGN_KEY_INTEGRITY = 238,
    FIELD_FOREIGN_KEY_FAILED = 239,
    COMPLEX_FOREIGN_KEY_FAILED = 240,
    NO_ELECTION_QUORUM = 242,
    SPLIT_BRAIN = 244,
    OLD_TERM = 245,
    ITERATOR_POSITION = 247,
    DEFAULT_VALUE_TYPE = 248,
    UNKNOWN_AUTH_METHOD = 249,
    INSTANCE_NAME_DUPLICATE = 269,
    UNCONFIGURED = 274,
    CREATE_DEFAULT_FUNC = 275,
    DEFAULT_FUNC_FAILED = 276,
    FIELD_VALUE_OUT_OF_RANGE = 280,
    KEY_PART_VALUE_OUT_OF_RANGE = 290,
    FIELD_IRREPRESENTABLE_VALUE = 296,
}

impl Code {
    /// lycosa's own, which no client is sent: the statement has changed nothing, and is to be run again later.
    pub const SUSPENDED: Self = Self(u16::MAX);

    /// For a row that its author has accepted: it is whole, and has a feature that lycosa lacks.
    pub fn is_beyond_lycosa(self) -> bool {
        matches!(
            self,
            Self::UNSUPPORTED
                | Self::UNKNOWN_REQUEST_TYPE
                | Self::UNKNOWN_UPDATE_OP
                | Self::UNKNOWN_SCHEMA_OBJECT
                | Self::NO_SUCH_ENGINE
                | Self::NO_SUCH_GROUP
                | Self::WRONG_SPACE_FORMAT
                | Self::WRONG_SPACE_OPTIONS
                | Self::INDEX_TYPE
                | Self::WRONG_INDEX_OPTIONS
                | Self::WRONG_INDEX_PARTS
                | Self::MODIFY_INDEX
                | Self::CANT_CREATE_COLLATION
                | Self::WRONG_COLLATION_OPTIONS
                | Self::CREATE_USER
                | Self::USER_MAX
        )
    }

    /// The login failed, or its user lacks a right.
    pub fn refuses_user(self) -> bool {
        matches!(self, Self::CREDS_MISMATCH | Self::ACCESS_DENIED | Self::NO_SUCH_USER)
    }

    pub fn error(self, message: impl Into<Box<str>>) -> Error {
        Error { code: self, message: message.into(), detail: None }
    }

    /// The class in the error stack. A Tarantool 3 replica retries a gap only under this name.
    fn class(self) -> &'static str {
        match self {
            Self::ACCESS_DENIED => "AccessDeniedError",
            Self::XLOG_GAP => GAP_CLASS,
            _ => "ClientError",
        }
    }
}

const GAP_CLASS: &str = "XlogGapError";

// The keys of one entry in an error stack.
const CLASS: u64 = 0;
const FILE: u64 = 1;
const LINE: u64 = 2;
const MESSAGE: u64 = 3;
const ERRNO: u64 = 4;
const CODE: u64 = 5;
const FIELDS: u64 = 6;
/// lycosa's own field, which holds a member's id and an LSN.
const FORK: &str = "fork";
const IN_DOUBT: &str = "in_doubt";
const NOT_RUN: &str = "not_run";
const CAUSE: &str = "cause";

/// An error that a client or a peer is told, or that one of them reported.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    pub(crate) code: Code,
    pub(crate) message: Box<str>,
    detail: Option<Box<Detail>>,
}

/// What a program needs to know of an error beyond its code. Nothing reads that out of the message.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Detail {
    /// Access is denied. The names are those of the fields in Tarantool's error stack.
    Denial { access_type: String, object_type: String, object_name: String },
    /// Two nodes have diverged here.
    Fork(ForkPoint),
    /// A write has failed in such a way that the next start may find it all the same.
    InDoubt,
    /// The request was refused before any of it ran, so it may be sent again.
    NotRun,
    /// A procedure has aborted. This is the encoded pair of its cause's type and value.
    Cause(Vec<u8>),
    /// A request is larger than this connection may send.
    OverLimit,
    /// The message quotes tuples. This is what it says before them.
    QuotesTuples(Box<str>),
    /// A script has raised it, and this is its encoded stack.
    Stack(Vec<u8>),
}

impl Error {
    pub(crate) fn with(self, detail: Detail) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }

    pub(crate) fn detail(&self) -> Option<&Detail> {
        self.detail.as_deref()
    }

    /// Gives the content of [`Detail::Cause`], even if a script has passed the error on.
    pub(crate) fn abort_cause(&self) -> Option<Vec<u8>> {
        match detail_in(in_top_entry(&self.stack(), FIELDS)?.rest())? {
            Detail::Cause(cause) => Some(cause),
            _ => None,
        }
    }

    /// Gives the text for a reader who may not see the data.
    pub(crate) fn without_tuples(&self) -> String {
        match self.detail() {
            Some(Detail::QuotesTuples(start)) => format!("{start} (tuples are hidden here)"),
            None if self.code == Code::TUPLE_FOUND => {
                "Duplicate key exists in a unique index".into()
            }
            // A trigger may say anything of the row.
            _ if matches!(self.code, Code::PROC_LUA | Code::FIELD_VALUE_OUT_OF_RANGE) => {
                "A trigger or a field's range has refused a row (its values are hidden here)".into()
            }
            _ => self.to_string(),
        }
    }

    /// `what` completes "timed out ...".
    pub(crate) fn timed_out(what: &str, time_limit: std::time::Duration) -> Self {
        Code::TIMEOUT.error(format!("timed out {what} after {time_limit:?}"))
    }

    pub(crate) fn denied(access: &str, kind: &str, name: &str, user: &str) -> Self {
        let text = format!("{access} access to {kind} '{name}' is denied for user '{user}'");
        let (access_type, object_type, object_name) = (access.into(), kind.into(), name.into());
        Code::ACCESS_DENIED.error(text).with(Detail::Denial {
            access_type,
            object_type,
            object_name,
        })
    }

    pub(crate) fn unsupported(what: impl fmt::Display) -> Self {
        Code::UNSUPPORTED.error(format!("lycosa does not support {what}"))
    }

    pub(crate) fn no_such_procedure(name: &str) -> Self {
        Code::NO_SUCH_PROC.error(format!("Procedure '{name}' is not defined"))
    }

    pub(crate) fn invalid_msgpack(place: &str) -> Self {
        Code::INVALID_MSGPACK.error(format!("Invalid MsgPack - {place}"))
    }

    pub(crate) fn missing_field(name: &str) -> Self {
        Code::MISSING_REQUEST_FIELD.error(format!("Missing mandatory field '{name}' in request"))
    }

    pub(crate) fn other_replicaset(expected: ReplicasetUuid, got: ReplicasetUuid) -> Self {
        Code::REPLICASET_UUID_MISMATCH
            .error(format!("Replica set UUID mismatch: expected {expected}, got {got}"))
    }

    /// The rows after `from`, up to `to`, are in no file.
    pub(crate) fn gap(from: &Vclock, to: &Vclock) -> Self {
        let (first, last) = (from.signature(), to.signature());
        Code::XLOG_GAP
            .error(format!("Missing .xlog file between LSN {first} {from} and {last} {to}"))
    }

    /// The row `found` of `origin` turned up at position `at`, which lacks the one before it.
    pub(crate) fn hole(at: &Vclock, origin: ReplicaId, found: Lsn) -> Self {
        let mut needed = at.clone();
        needed.set(origin, Lsn(found.0 - 1));
        Self::gap(at, &needed)
    }

    pub(super) fn encode_body(&self, out: &mut Vec<u8>) {
        out.map(2).uint(key::ERROR_TEXT).str(&*self.message);
        if let Some(Detail::Stack(stack)) = self.detail() {
            out.uint(key::ERROR_STACK).raw(stack);
            return;
        }
        out.uint(key::ERROR_STACK);
        self.encode_own_stack(out);
    }

    /// Gives the content of the extension that holds it as a value.
    pub(crate) fn stack(&self) -> Vec<u8> {
        if let Some(Detail::Stack(stack)) = self.detail() {
            return stack.clone();
        }
        let mut stack = Vec::new();
        self.encode_own_stack(&mut stack);
        stack
    }

    fn encode_own_stack(&self, out: &mut Vec<u8>) {
        // Without the fields of a denial, the net.box of 2.6 closes its connection for good.
        let has_fields = self.code == Code::ACCESS_DENIED
            || matches!(
                self.detail(),
                Some(Detail::Fork(_) | Detail::InDoubt | Detail::NotRun | Detail::Cause(_))
            );
        out.map(1).uint(0u8).array(1).map(if has_fields { 7 } else { 6 });
        out.uint(CLASS).str(self.code.class()).uint(FILE).str("lycosa").uint(LINE).uint(0u8);
        out.uint(MESSAGE).str(&*self.message).uint(ERRNO).uint(0u8).uint(CODE).uint(self.code.0);
        let [access, kind, name] = match self.detail() {
            _ if !has_fields => return,
            Some(Detail::Fork(ForkPoint { origin, lsn })) => {
                out.uint(FIELDS).map(1).str(FORK).array(2).uint(origin.get()).uint(lsn.0);
                return;
            }
            Some(Detail::InDoubt) => {
                out.uint(FIELDS).map(1).str(IN_DOUBT).bool(true);
                return;
            }
            Some(Detail::NotRun) => {
                out.uint(FIELDS).map(1).str(NOT_RUN).bool(true);
                return;
            }
            Some(Detail::Cause(cause)) => {
                out.uint(FIELDS).map(1).str(CAUSE).raw(cause);
                return;
            }
            Some(Detail::Denial { access_type, object_type, object_name }) => {
                [access_type, object_type, object_name].map(String::as_str)
            }
            _ => [""; 3],
        };
        out.uint(FIELDS).map(3).str("object_type").str(kind).str("object_name").str(name);
        out.str("access_type").str(access);
    }

    /// Reads what can be read: a reply that is marked as an error stays one, however malformed.
    pub(super) fn decode_body(mut code: Code, body: &[u8]) -> Self {
        let (mut message, mut detail) = (String::new(), None);
        let _ = msgpack::body_entries(body, |key, reader| {
            match key {
                key::ERROR_TEXT => message = String::from_utf8_lossy(reader.blob()?).into_owned(),
                key::ERROR_STACK => {
                    let stack = reader.value()?;
                    if in_top_entry(stack, CLASS)
                        .is_some_and(|mut class| class.text() == Ok(GAP_CLASS))
                    {
                        code = Code::XLOG_GAP;
                    }
                    detail = in_top_entry(stack, FIELDS)
                        .and_then(|fields| detail_in(fields.rest()))
                        .map(Into::into);
                }
                _ => reader.skip(1)?,
            }
            Ok(())
        });
        Self { detail, ..code.error(message) }
    }
}

/// A reader at the value of `key` in the first entry of an error stack.
fn in_top_entry(stack: &[u8], key: u64) -> Option<Reader<'_>> {
    let entry = msgpack::items(msgpack::pairs(stack).next()?.1).next()?;
    let (_, value) =
        msgpack::pairs(entry).find(|(found, _)| Reader::new(found).uint() == Ok(key))?;
    Some(Reader::new(value))
}

fn detail_in(fields: &[u8]) -> Option<Detail> {
    msgpack::pairs(fields).find_map(|(name, value)| match Reader::new(name).text() {
        Ok(IN_DOUBT) => Some(Detail::InDoubt),
        Ok(NOT_RUN) => Some(Detail::NotRun),
        Ok(CAUSE) => Some(Detail::Cause(value.into())),
        Ok(FORK) => {
            let (origin, lsn) = msgpack::deserialize(value).ok()?;
            Some(Detail::Fork(ForkPoint { origin, lsn }))
        }
        _ => None,
    })
}

/// Control characters are escaped: the text can hold names that a user or a peer chose, and it is logged.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_escaped(&self.message, f)
    }
}

pub(super) fn write_escaped(text: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    text.chars().try_for_each(|c| {
        if c.is_control() { write!(f, "{}", c.escape_default()) } else { write!(f, "{c}") }
    })
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Code::SYSTEM.error(error.to_string())
    }
}

/// A body that does not parse is the commonest reason to meet [`Malformed`].
impl From<Malformed> for Error {
    fn from(_: Malformed) -> Self {
        Self::invalid_msgpack("packet body")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_is_recognised_by_its_class_whatever_the_code() {
        let gap = Error::gap(&"{1: 3}".parse().unwrap(), &"{1: 4}".parse().unwrap());
        assert_eq!(gap.to_string(), "Missing .xlog file between LSN 3 {1: 3} and 4 {1: 4}");
        let mut body = Vec::new();
        gap.encode_body(&mut body);
        assert_eq!(Error::decode_body(Code(32), &body), gap);
    }

    #[test]
    fn a_fork_reaches_the_peer_whatever_its_message_says() {
        let fork = ForkPoint { origin: ReplicaId::new(2).unwrap(), lsn: Lsn(7) };
        let mut body = Vec::new();
        Code::SPLIT_BRAIN.error("other words").with(Detail::Fork(fork)).encode_body(&mut body);
        assert_eq!(ForkPoint::named_by(&Error::decode_body(Code::SPLIT_BRAIN, &body)), Some(fork));
    }

    #[test]
    fn an_error_cannot_forge_a_log_line() {
        assert_eq!(Code::PROTOCOL.error("a\nb\x1b").to_string(), r"a\nb\u{1b}");
    }
}

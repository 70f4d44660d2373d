//! The one error type of reads, writes and streams.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec;
use crate::proto::{self, Code, Detail, msgpack};

/// A node words its errors for an operator, since most go to a socket. These are the words that a host has a method for.
const HOST_REMEDIES: &[(&str, &str)] = &[
    ("run 'lycosa promote'", "call Handle::promote"),
    ("run 'lycosa resume'", "call Handle::resume"),
    ("run 'lycosa rejoin'", "call Handle::rejoin"),
    ("or 'lycosa rejoin'", "or call Handle::rejoin"),
    (
        "run 'lycosa switchover', or for two masters 'lycosa set NODE read_only=false'",
        "for two masters call Handle::configure(\"read_only\", false)",
    ),
    ("box.cfg.read_only is true", "the option read_only is true, which Handle::configure changes"),
    ("or migrate what exists", "or migrate what exists with Handle::once"),
    ("filled by a migration", "filled in Handle::once"),
    ("in its row of _space", "by declaring the space in a migration, with Handle::once"),
    (
        "write of the same transaction",
        "write of the same transaction; use Handle::declare or Handle::once",
    ),
];
const ROUTER_REMEDIES: &[(&str, &str)] = &[
    ("with 'lycosa create-space' through a router", "with Router::declare"),
    (
        "See 'lycosa shards'; a new cluster needs its --bootstrap",
        "A new cluster needs Router::bootstrap",
    ),
];

/// The result of a read, a write or a wait.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a read, a write, a wait or a stream failed. Match on its [`kind`](Self::kind); its text names
/// the cause and, where there is one, the remedy.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    wire: proto::Error,
    cause: Option<Arc<dyn StdError + Send + Sync>>,
}

/// What went wrong. After a failed write nothing of it has happened, but for [`OutcomeUnknown`](Self::OutcomeUnknown).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A unique index has that key already.
    DuplicateKey,
    /// There is no such space, or this replica does not hold it.
    NoSuchSpace,
    /// The space has no such index.
    NoSuchIndex,
    /// There is no such procedure.
    NoSuchProcedure,
    /// A row, key, update, definition, option or position breaks a rule, such as the space's format.
    Invalid,
    /// A Rust value has no form as a tuple, or a tuple does not fit the Rust type.
    Encoding,
    /// A declaration contradicts what exists.
    SchemaMismatch,
    /// The login failed, or the user lacks a right.
    AccessDenied,
    /// The node takes no writes now, and no leader has taken this one for it.
    ReadOnly,
    /// Another write got in a client's transaction's way. Running it again may succeed.
    Conflict,
    /// A limit on memory or size has been reached.
    Limit,
    /// The log could not be written or read.
    Disk,
    /// The application ended the transaction or procedure with [`Error::abort`].
    Aborted,
    /// The transaction or procedure panicked.
    Panicked,
    /// The node is still loading, or no server could be reached in time.
    Unavailable,
    /// The node has stopped, for good.
    Stopped,
    /// A write or call was sent, and no answer came, or no quorum. It may or may not have happened.
    OutcomeUnknown,
    /// The changes after a stream's position can no longer be had. Start again from the content.
    PositionGone,
    /// A position is of another replica set, or of rows that their own author does not have.
    ForeignPosition,
    /// The server or this node does not do that.
    Unsupported,
    /// Anything else; see [`Error::code`].
    Other,
    /// A bucket is active on two replica sets, so a [`Router`](crate::Router) refuses to write to it.
    BucketDoubled,
}

impl Error {
    /// An error of the application's own, with which to undo a transaction or fail a procedure.
    ///
    /// The caller of a transaction gets it back from [`cause`](Self::cause). The caller of a procedure gets its text
    /// alone, so use [`abort_with`](Self::abort_with) there.
    pub fn abort(cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        let cause = Arc::<dyn StdError + Send + Sync>::from(cause.into());
        Self { cause: Some(cause.clone()), ..Self::new(ErrorKind::Aborted, cause.to_string()) }
    }

    /// This is like [`abort`](Self::abort), with a cause that reaches a caller in any process.
    ///
    /// ```
    /// #[derive(Debug, PartialEq, thiserror::Error, serde::Serialize, serde::Deserialize)]
    /// #[error("only {left} are left")]
    /// struct SoldOut {
    ///     left: u32,
    /// }
    ///
    /// let error = lycosa::Error::abort_with(SoldOut { left: 2 });
    /// assert_eq!(error.cause_as(), Some(SoldOut { left: 2 }));
    /// ```
    pub fn abort_with<E: StdError + Serialize + Send + Sync + 'static>(cause: E) -> Self {
        match codec::encode_value(&(codec::name_of::<E>().1, &cause)) {
            Ok(encoded) => Self::abort(cause).with(Detail::Cause(encoded)),
            Err(error) => error.within(format_args!("the abort's cause, {cause}")),
        }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The number that Tarantool has for it, and that a client of a procedure is told.
    pub fn code(&self) -> u32 {
        self.wire.code.0.into()
    }

    /// What was given to [`abort`](Self::abort), if it is an `E`.
    pub fn cause<E: StdError + 'static>(&self) -> Option<&E> {
        self.cause.as_deref()?.downcast_ref()
    }

    /// What was given to [`abort_with`](Self::abort_with), here or on a server, if its type has the name of `E`.
    pub fn cause_as<E: DeserializeOwned>(&self) -> Option<E> {
        let (name, cause): (String, E) = msgpack::deserialize(&self.wire.abort_cause()?).ok()?;
        (name == codec::name_of::<E>().1).then_some(cause)
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<Box<str>>) -> Self {
        let code = match kind {
            ErrorKind::NoSuchSpace => Code::NO_SUCH_SPACE,
            ErrorKind::Invalid | ErrorKind::Encoding | ErrorKind::SchemaMismatch => {
                Code::ILLEGAL_PARAMS
            }
            ErrorKind::ReadOnly => Code::READONLY,
            ErrorKind::Limit => Code::MEMORY_ISSUE,
            ErrorKind::Aborted => Code::PROC_LUA,
            ErrorKind::Panicked => Code::PROC_C,
            ErrorKind::Unavailable | ErrorKind::OutcomeUnknown => Code::NO_CONNECTION,
            ErrorKind::PositionGone => Code::XLOG_GAP,
            ErrorKind::Unsupported => Code::UNSUPPORTED,
            _ => Code::SYSTEM,
        };
        Self { kind, wire: code.error(message), cause: None }
    }

    pub(crate) fn is(&self, code: Code) -> bool {
        self.wire.code == code
    }

    fn with(self, detail: Detail) -> Self {
        Self { wire: self.wire.with(detail), ..self }
    }

    /// Notes that nothing of the request has run, so that it may be sent again.
    pub(crate) fn not_run(self) -> Self {
        self.with(Detail::NotRun)
    }

    pub(crate) fn has_not_run(&self) -> bool {
        self.wire.detail() == Some(&Detail::NotRun)
    }

    pub(crate) fn stopped() -> Self {
        Self::new(ErrorKind::Stopped, "the node has stopped")
    }

    /// The same error, after a few words on where it arose.
    pub(crate) fn within(mut self, place: impl fmt::Display) -> Self {
        self.wire.message = format!("{place}: {}", self.wire.message).into();
        self
    }

    /// The same error, before a few words on what to do.
    pub(crate) fn advising(mut self, remedy: impl fmt::Display) -> Self {
        self.wire.message = format!("{}; {remedy}", self.wire.message).into();
        self
    }

    /// The same error, with the library's methods where the node's text names a command.
    pub(crate) fn for_host(self) -> Self {
        self.reworded(HOST_REMEDIES)
    }

    pub(crate) fn for_router(self) -> Self {
        self.reworded(ROUTER_REMEDIES)
    }

    fn reworded(mut self, remedies: &[(&str, &str)]) -> Self {
        // These two quote the application's own text.
        if matches!(self.kind, ErrorKind::Aborted | ErrorKind::DuplicateKey) {
            return self;
        }
        for (old, new) in remedies {
            if self.wire.message.contains(old) && !self.wire.message.contains(new) {
                self.wire.message = self.wire.message.replace(old, new).into();
            }
        }
        self
    }

    pub(crate) fn into_wire(self) -> proto::Error {
        self.wire
    }
}

impl From<proto::Error> for Error {
    fn from(wire: proto::Error) -> Self {
        let kind = match wire.code {
            Code::TUPLE_FOUND => ErrorKind::DuplicateKey,
            Code::NO_SUCH_SPACE => ErrorKind::NoSuchSpace,
            Code::NO_SUCH_INDEX_ID | Code::NO_SUCH_INDEX_NAME => ErrorKind::NoSuchIndex,
            Code::NO_SUCH_PROC => ErrorKind::NoSuchProcedure,
            Code::ACCESS_DENIED | Code::CREDS_MISMATCH | Code::NO_SUCH_USER => {
                ErrorKind::AccessDenied
            }
            Code::READONLY | Code::SYNC_QUEUE_FOREIGN => ErrorKind::ReadOnly,
            Code::SYNC_QUORUM_TIMEOUT | Code::SYNC_ROLLBACK => ErrorKind::OutcomeUnknown,
            Code::QUORUM_WAIT | Code::NO_ELECTION_QUORUM => ErrorKind::Unavailable,
            Code::TRANSACTION_CONFLICT => ErrorKind::Conflict,
            Code::MEMORY_ISSUE
            | Code::MEMTX_MAX_TUPLE_SIZE
            | Code::USER_MAX
            | Code::REPLICA_MAX
            | Code::SEQUENCE_OVERFLOW
            | Code::TRANSACTION_TIMEOUT => ErrorKind::Limit,
            Code::WAL_IO if wire.detail() == Some(&proto::Detail::InDoubt) => {
                ErrorKind::OutcomeUnknown
            }
            Code::WAL_IO => ErrorKind::Disk,
            Code::PROC_LUA => ErrorKind::Aborted,
            Code::PROC_C => ErrorKind::Panicked,
            Code::LOADING | Code::NO_CONNECTION | Code::TIMEOUT => ErrorKind::Unavailable,
            Code::XLOG_GAP => ErrorKind::PositionGone,
            Code::REPLICASET_UUID_MISMATCH => ErrorKind::ForeignPosition,
            Code::UNSUPPORTED | Code::UNSUPPORTED_INDEX_FEATURE | Code::UNKNOWN_REQUEST_TYPE => {
                ErrorKind::Unsupported
            }
            Code::ILLEGAL_PARAMS
            | Code::CREATE_SPACE
            | Code::DROP_SPACE
            | Code::ALTER_SPACE
            | Code::MODIFY_INDEX
            | Code::DROP_PRIMARY_KEY
            | Code::KEY_PART_TYPE
            | Code::EXACT_MATCH
            | Code::INVALID_MSGPACK
            | Code::TUPLE_NOT_ARRAY
            | Code::FIELD_TYPE
            | Code::INDEX_PART_TYPE_MISMATCH
            | Code::UPDATE_SPLICE
            | Code::UPDATE_ARG_TYPE
            | Code::FORMAT_MISMATCH_INDEX_PART
            | Code::UNKNOWN_UPDATE_OP
            | Code::UPDATE_FIELD
            | Code::KEY_PART_COUNT
            | Code::NO_SUCH_FIELD_NO
            | Code::EXACT_FIELD_COUNT
            | Code::FIELD_MISSING
            | Code::MORE_THAN_ONE_TUPLE
            | Code::RELOAD_CFG
            | Code::CFG
            | Code::IDENTIFIER
            | Code::NO_SUCH_ROLE
            | Code::CANT_UPDATE_PRIMARY_KEY
            | Code::UPDATE_INTEGER_OVERFLOW
            | Code::WRONG_INDEX_PARTS
            | Code::PARTIAL_KEY
            | Code::WRONG_SPACE_FORMAT
            | Code::SPACE_FIELD_IS_DUPLICATE
            | Code::NULLABLE_PRIMARY
            | Code::UPDATE_DECIMAL_OVERFLOW
            | Code::MULTIKEY_INDEX_MISMATCH
            | Code::NO_SUCH_FIELD_NAME
            | Code::FIELD_VALUE_OUT_OF_RANGE
            | Code::KEY_PART_VALUE_OUT_OF_RANGE => ErrorKind::Invalid,
            _ => ErrorKind::Other,
        };
        Self { kind, wire, cause: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.wire.fmt(f)
    }
}

/// This is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind)
    }
}

/// An abort has its cause's text, and so its cause's source.
impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.cause.as_deref()?.source()
    }
}

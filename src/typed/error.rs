//! The one error type of reads, writes and streams.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use crate::proto::{self, Code};

/// The result of a read, a write or a wait.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a read, a write, a wait or a stream failed. Match on its [`kind`](Self::kind); its text names
/// the cause and, where there is one, the remedy.
#[derive(Debug, Clone)]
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
    /// The node takes no writes now.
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
    /// In the same process, [`cause`](Self::cause) gives it back.
    pub fn abort(cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        let cause = Arc::<dyn StdError + Send + Sync>::from(cause.into());
        Self { cause: Some(cause.clone()), ..Self::new(ErrorKind::Aborted, cause.to_string()) }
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

    pub(crate) fn stopped() -> Self {
        Self::new(ErrorKind::Stopped, "the node has stopped")
    }

    /// The same error, after a few words on where it arose.
    pub(crate) fn within(mut self, place: impl fmt::Display) -> Self {
        self.wire.message = format!("{place}: {}", self.wire.message).into();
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

/// An abort has its cause's text, and so its cause's source.
impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.cause.as_deref()?.source()
    }
}

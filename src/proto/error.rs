//! Errors as they travel over IPROTO. Codes and texts are Tarantool's, since clients match on them.

use std::fmt;

use super::msgpack::{self, Encode, Malformed, Reader};
use super::{ForkPoint, Lsn, ReplicaId, ReplicasetUuid, Vclock, key};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub u16);

impl Code {
    pub const ILLEGAL_PARAMS: Self = Self(1);
    pub const MEMORY_ISSUE: Self = Self(2);
    pub const TUPLE_FOUND: Self = Self(3);
    pub const UNSUPPORTED: Self = Self(5);
    pub const READONLY: Self = Self(7);
    pub const CREATE_SPACE: Self = Self(9);
    pub const DROP_SPACE: Self = Self(11);
    pub const ALTER_SPACE: Self = Self(12);
    pub const INDEX_TYPE: Self = Self(13);
    pub const MODIFY_INDEX: Self = Self(14);
    pub const LAST_DROP: Self = Self(15);
    pub const DROP_PRIMARY_KEY: Self = Self(17);
    pub const KEY_PART_TYPE: Self = Self(18);
    pub const EXACT_MATCH: Self = Self(19);
    pub const INVALID_MSGPACK: Self = Self(20);
    pub const TUPLE_NOT_ARRAY: Self = Self(22);
    pub const FIELD_TYPE: Self = Self(23);
    pub const INDEX_PART_TYPE_MISMATCH: Self = Self(24);
    pub const UPDATE_SPLICE: Self = Self(25);
    pub const UPDATE_ARG_TYPE: Self = Self(26);
    pub const FORMAT_MISMATCH_INDEX_PART: Self = Self(27);
    pub const UNKNOWN_UPDATE_OP: Self = Self(28);
    pub const UPDATE_FIELD: Self = Self(29);
    pub const FUNCTION_TX_ACTIVE: Self = Self(30);
    pub const KEY_PART_COUNT: Self = Self(31);
    pub const PROC_LUA: Self = Self(32);
    pub const NO_SUCH_PROC: Self = Self(33);
    pub const NO_SUCH_INDEX_ID: Self = Self(35);
    pub const NO_SUCH_SPACE: Self = Self(36);
    pub const NO_SUCH_FIELD_NO: Self = Self(37);
    pub const EXACT_FIELD_COUNT: Self = Self(38);
    pub const FIELD_MISSING: Self = Self(39);
    pub const WAL_IO: Self = Self(40);
    pub const MORE_THAN_ONE_TUPLE: Self = Self(41);
    pub const ACCESS_DENIED: Self = Self(42);
    pub const CREATE_USER: Self = Self(43);
    pub const DROP_USER: Self = Self(44);
    pub const NO_SUCH_USER: Self = Self(45);
    pub const CREDS_MISMATCH: Self = Self(47);
    pub const UNKNOWN_REQUEST_TYPE: Self = Self(48);
    pub const UNKNOWN_SCHEMA_OBJECT: Self = Self(49);
    pub const NO_SUCH_FUNCTION: Self = Self(51);
    pub const USER_MAX: Self = Self(56);
    pub const NO_SUCH_ENGINE: Self = Self(57);
    pub const RELOAD_CFG: Self = Self(58);
    pub const CFG: Self = Self(59);
    pub const NO_SUCH_SAVEPOINT: Self = Self(61);
    pub const UNKNOWN_REPLICA: Self = Self(62);
    pub const REPLICASET_UUID_MISMATCH: Self = Self(63);
    pub const INVALID_UUID: Self = Self(64);
    pub const REPLICASET_UUID_IS_RO: Self = Self(65);
    pub const MISSING_REQUEST_FIELD: Self = Self(69);
    pub const IDENTIFIER: Self = Self(70);
    pub const DROP_FUNCTION: Self = Self(71);
    pub const ITERATOR_TYPE: Self = Self(72);
    pub const REPLICA_MAX: Self = Self(73);
    pub const NO_CONNECTION: Self = Self(77);
    pub const TIMEOUT: Self = Self(78);
    pub const ACTIVE_TRANSACTION: Self = Self(79);
    pub const NO_SUCH_ROLE: Self = Self(82);
    pub const CREATE_ROLE: Self = Self(84);
    pub const ROLE_LOOP: Self = Self(87);
    pub const GRANT: Self = Self(88);
    pub const CANT_UPDATE_PRIMARY_KEY: Self = Self(94);
    pub const UPDATE_INTEGER_OVERFLOW: Self = Self(95);
    pub const TRANSACTION_CONFLICT: Self = Self(97);
    pub const FUNCTION_LANGUAGE: Self = Self(100);
    pub const RTREE_RECT: Self = Self(101);
    pub const PROC_C: Self = Self(102);
    pub const PROTOCOL: Self = Self(104);
    pub const WRONG_INDEX_RECORD: Self = Self(106);
    pub const WRONG_INDEX_PARTS: Self = Self(107);
    pub const WRONG_INDEX_OPTIONS: Self = Self(108);
    pub const WRONG_SCHEMA_VERSION: Self = Self(109);
    pub const MEMTX_MAX_TUPLE_SIZE: Self = Self(110);
    pub const WRONG_SPACE_OPTIONS: Self = Self(111);
    pub const UNSUPPORTED_INDEX_FEATURE: Self = Self(112);
    pub const VIEW_IS_RO: Self = Self(113);
    pub const NO_TRANSACTION: Self = Self(114);
    pub const SYSTEM: Self = Self(115);
    pub const LOADING: Self = Self(116);
    pub const CONNECTION_TO_SELF: Self = Self(117);
    pub const SUB_STMT_MAX: Self = Self(121);
    pub const COMMIT_IN_SUB_STMT: Self = Self(122);
    pub const ROLLBACK_IN_SUB_STMT: Self = Self(123);
    pub const LOCAL_INSTANCE_ID_IS_READ_ONLY: Self = Self(128);
    pub const PARTIAL_KEY: Self = Self(136);
    pub const TRUNCATE_SYSTEM_SPACE: Self = Self(137);
    pub const WRONG_SPACE_FORMAT: Self = Self(141);
    pub const CREATE_SEQUENCE: Self = Self(142);
    pub const DROP_SEQUENCE: Self = Self(144);
    pub const NO_SUCH_SEQUENCE: Self = Self(145);
    pub const SEQUENCE_OVERFLOW: Self = Self(147);
    pub const NO_SUCH_INDEX_NAME: Self = Self(148);
    pub const SPACE_FIELD_IS_DUPLICATE: Self = Self(149);
    pub const CANT_CREATE_COLLATION: Self = Self(150);
    pub const WRONG_COLLATION_OPTIONS: Self = Self(151);
    pub const NULLABLE_PRIMARY: Self = Self(152);
    pub const TRANSACTION_YIELD: Self = Self(154);
    pub const NO_SUCH_GROUP: Self = Self(155);
    pub const UPDATE_DECIMAL_OVERFLOW: Self = Self(160);
    pub const ACTION_MISMATCH: Self = Self(162);
    pub const VIEW_MISSING_SQL: Self = Self(163);
    pub const DROP_COLLATION: Self = Self(173);
    pub const MULTIKEY_INDEX_MISMATCH: Self = Self(194);
    pub const FUNC_INDEX_FUNC: Self = Self(198);
    pub const FUNC_INDEX_FORMAT: Self = Self(199);
    pub const FUNC_INDEX_PARTS: Self = Self(200);
    pub const NO_SUCH_FIELD_NAME: Self = Self(201);
    pub const REPLICA_NOT_ANON: Self = Self(207);
    pub const UNCOMMITTED_FOREIGN_SYNC_TXNS: Self = Self(214);
    pub const SYNC_QUORUM_TIMEOUT: Self = Self(216);
    pub const SYNC_ROLLBACK: Self = Self(217);
    pub const XLOG_GAP: Self = Self(219);
    pub const TOO_EARLY_SUBSCRIBE: Self = Self(220);
    pub const QUORUM_WAIT: Self = Self(222);
    pub const INTERFERING_PROMOTE: Self = Self(223);
    pub const NOT_LEADER: Self = Self(226);
    pub const SYNC_QUEUE_UNCLAIMED: Self = Self(227);
    pub const SYNC_QUEUE_FOREIGN: Self = Self(228);
    pub const UNABLE_TO_PROCESS_OUT_OF_STREAM: Self = Self(230);
    pub const TRANSACTION_TIMEOUT: Self = Self(231);
    pub const CREATE_CONSTRAINT: Self = Self(234);
    pub const FIELD_CONSTRAINT_FAILED: Self = Self(235);
    pub const TUPLE_CONSTRAINT_FAILED: Self = Self(236);
    pub const CREATE_FOREIGN_KEY: Self = Self(237);
    pub const FOREIGN_KEY_INTEGRITY: Self = Self(238);
    pub const FIELD_FOREIGN_KEY_FAILED: Self = Self(239);
    pub const COMPLEX_FOREIGN_KEY_FAILED: Self = Self(240);
    pub const NO_ELECTION_QUORUM: Self = Self(242);
    pub const SPLIT_BRAIN: Self = Self(244);
    pub const OLD_TERM: Self = Self(245);
    pub const ITERATOR_POSITION: Self = Self(247);
    pub const DEFAULT_VALUE_TYPE: Self = Self(248);
    pub const UNKNOWN_AUTH_METHOD: Self = Self(249);
    pub const INSTANCE_NAME_DUPLICATE: Self = Self(269);
    pub const UNCONFIGURED: Self = Self(274);
    pub const CREATE_DEFAULT_FUNC: Self = Self(275);
    pub const DEFAULT_FUNC_FAILED: Self = Self(276);
    pub const FIELD_VALUE_OUT_OF_RANGE: Self = Self(280);
    pub const KEY_PART_VALUE_OUT_OF_RANGE: Self = Self(290);
    pub const FIELD_IRREPRESENTABLE_VALUE: Self = Self(296);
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

    /// Gives the text for a reader who may not see the data.
    pub(crate) fn without_tuples(&self) -> String {
        match self.detail() {
            Some(Detail::QuotesTuples(start)) => format!("{start} (tuples are hidden here)"),
            None if self.code == Code::TUPLE_FOUND => {
                "Duplicate key exists in a unique index".into()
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
            || matches!(self.detail(), Some(Detail::Fork(_) | Detail::InDoubt));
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

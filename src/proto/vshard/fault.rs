//! The errors that vshard's functions return. Codes, names, fields and texts are vshard's.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::{BucketId, MemberId, SetId, Values};
use crate::proto::Detail;
use crate::proto::msgpack::{self, Preview, Reader};
use crate::proto::{Code, Error};

const SHARDING: &str = "ShardingError";
const CLIENT: &str = "ClientError";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FaultKind {
    code: u16,
    pub name: &'static str,
}

macro_rules! kinds {
    ($($name:ident = $code:literal,)*) => {
        impl FaultKind {
            $(pub const $name: Self = Self { code: $code, name: stringify!($name) };)*
        }
    };
}

kinds! {
    WRONG_BUCKET = 1,
    NON_MASTER = 2,
    NO_SUCH_REPLICASET = 4,
    MOVE_TO_SELF = 5,
    MISSING_MASTER = 6,
    TRANSFER_IS_IN_PROGRESS = 7,
    UNREACHABLE_REPLICASET = 8,
    NO_ROUTE_TO_BUCKET = 9,
    NON_EMPTY = 10,
    UNREACHABLE_MASTER = 11,
    UNKNOWN_BUCKETS = 18,
    REPLICASET_IS_LOCKED = 19,
    BUCKET_IS_LOCKED = 22,
    BUCKET_IS_PINNED = 24,
    TOO_MANY_RECEIVING = 25,
    STORAGE_REF_ADD = 27,
    STORAGE_REF_USE = 28,
    STORAGE_REF_DEL = 29,
    BUCKET_RECV_DATA_ERROR = 30,
    STORAGE_IS_DISABLED = 33,
    BUCKET_IS_CORRUPTED = 34,
    ROUTER_IS_DISABLED = 35,
    BUCKET_INVALID_UPDATE = 39,
    INSTANCE_NAME_MISMATCH = 41,
    MASTER_NOT_SYNCED = 42,
}

/// A sharding error, or any other in the form that vshard gives it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault(Box<Fields>);

/// What has become of the request, as its sender sees it.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum Delivery {
    #[default]
    Answered,
    Failed,
    InDoubt,
}

macro_rules! fields {
    ($($name:ident: $type:ty,)*) => {
        #[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        struct Fields {
            #[serde(rename = "type")]
            class: String,
            code: u16,
            message: String,
            $(#[serde(skip_serializing_if = "Option::is_none")] $name: Option<$type>,)*
            #[serde(skip)]
            delivery: Delivery,
        }
    };
}

fields! {
    base_type: String,
    name: String,
    bucket_id: BucketId,
    reason: String,
    destination: SetId,
    replicaset: SetId,
    replica: MemberId,
    master: MemberId,
    space: String,
    not_discovered_cnt: i64,
    // Only lycosa sends this. It is the code that a function failed with, which `code` must hide.
    original_code: u16,
    // Only lycosa sends this. It is true if the storage's disk has left the outcome of a write unknown.
    in_doubt: bool,
}

impl Fault {
    fn new(kind: FaultKind, message: impl Into<String>, fields: Fields) -> Self {
        let (class, name) = (SHARDING.into(), Some(kind.name.into()));
        Self(Fields { class, name, code: kind.code, message: message.into(), ..fields }.into())
    }

    fn of_bucket(kind: FaultKind, bucket: BucketId, message: String, fields: Fields) -> Self {
        Self::new(kind, message, Fields { bucket_id: Some(bucket), ..fields })
    }

    fn of_set(kind: FaultKind, set: &SetId, message: String, fields: Fields) -> Self {
        Self::new(kind, message, Fields { replicaset: Some(set.clone()), ..fields })
    }

    pub fn wrong_bucket(
        bucket: BucketId,
        reason: impl Display,
        destination: Option<&SetId>,
    ) -> Self {
        let message = format!("Cannot perform action with bucket {bucket}, reason: {reason}");
        let fields = Fields { destination: destination.cloned(), ..because(reason) };
        Self::of_bucket(FaultKind::WRONG_BUCKET, bucket, message, fields)
    }

    pub fn non_master(member: &MemberId, set: &SetId, master: Option<&MemberId>) -> Self {
        let message = format!("Replica {member} is not a master for replicaset {set} anymore");
        let fields =
            Fields { replica: Some(member.clone()), master: master.cloned(), ..Fields::default() };
        Self::of_set(FaultKind::NON_MASTER, set, message, fields)
    }

    pub fn not_synced(member: &MemberId, set: &SetId) -> Self {
        let message = format!("Master {member} of replicaset {set} has not synchronized yet");
        let fields = Fields { replica: Some(member.clone()), ..Fields::default() };
        Self::of_set(FaultKind::MASTER_NOT_SYNCED, set, message, fields)
    }

    pub fn no_such_set(set: &SetId) -> Self {
        Self::of_set(
            FaultKind::NO_SUCH_REPLICASET,
            set,
            format!("Replicaset {set} not found"),
            Fields::default(),
        )
    }

    pub fn move_to_self(bucket: BucketId, set: &SetId) -> Self {
        let message = format!("Cannot move: bucket {bucket} is already on replicaset {set}");
        Self::of_set(
            FaultKind::MOVE_TO_SELF,
            set,
            message,
            Fields { bucket_id: Some(bucket), ..Fields::default() },
        )
    }

    pub fn missing_master(set: &SetId) -> Self {
        let message = format!("Master is not configured for replicaset {set}");
        Self::of_set(FaultKind::MISSING_MASTER, set, message, Fields::default())
    }

    pub fn unreachable_master(set: &SetId, reason: impl Display) -> Self {
        let message = format!("Master of replicaset {set} is unreachable: {reason}");
        Self::of_set(FaultKind::UNREACHABLE_MASTER, set, message, because(reason))
    }

    pub fn unreachable_set(set: &SetId) -> Self {
        let message = format!("There is no active replicas in replicaset {set}");
        Self::of_set(FaultKind::UNREACHABLE_REPLICASET, set, message, Fields::default())
    }

    pub fn in_transfer(bucket: BucketId, peer: Option<&SetId>) -> Self {
        let to = peer.map_or("nil".into(), ToString::to_string);
        let message = format!("Bucket {bucket} is transferring to replicaset {to}");
        let fields = Fields { destination: peer.cloned(), ..Fields::default() };
        Self::of_bucket(FaultKind::TRANSFER_IS_IN_PROGRESS, bucket, message, fields)
    }

    pub fn no_route(bucket: BucketId) -> Self {
        let message = format!("Bucket {bucket} cannot be found. Is rebalancing in progress?");
        Self::of_bucket(FaultKind::NO_ROUTE_TO_BUCKET, bucket, message, Fields::default())
    }

    pub fn pinned(bucket: BucketId) -> Self {
        Self::of_bucket(
            FaultKind::BUCKET_IS_PINNED,
            bucket,
            format!("Bucket {bucket} is pinned"),
            Fields::default(),
        )
    }

    pub fn corrupted(bucket: BucketId, reason: impl Display) -> Self {
        let message = format!("Bucket {bucket} is corrupted: {reason}");
        Self::of_bucket(FaultKind::BUCKET_IS_CORRUPTED, bucket, message, because(reason))
    }

    pub fn invalid_update(bucket: BucketId, reason: impl Display) -> Self {
        let message = format!("Bucket {bucket} update is invalid: {reason}");
        Self::of_bucket(FaultKind::BUCKET_INVALID_UPDATE, bucket, message, because(reason))
    }

    pub fn unfit_tuple(bucket: BucketId, space: &str, tuple: &[u8], reason: &Error) -> Self {
        let tuple = Preview(tuple);
        let message = format!(
            "Can not receive the bucket {bucket} data in space \"{space}\" at tuple {tuple}: {reason}"
        );
        let fields = Fields { space: Some(space.into()), ..because(reason) };
        Self::of_bucket(FaultKind::BUCKET_RECV_DATA_ERROR, bucket, message, fields)
    }

    pub fn non_empty() -> Self {
        Self::new(FaultKind::NON_EMPTY, "Cluster is already bootstrapped", Fields::default())
    }

    pub fn unknown_buckets(count: i64) -> Self {
        let fields = Fields { not_discovered_cnt: Some(count), ..Fields::default() };
        let message = match count {
            0.. => format!("{count} buckets are not discovered"),
            _ => format!(
                "The storages have {} more buckets than bucket_count; see `lycosa shards`",
                -count
            ),
        };
        Self::new(FaultKind::UNKNOWN_BUCKETS, message, fields)
    }

    pub fn set_is_locked() -> Self {
        Self::new(FaultKind::REPLICASET_IS_LOCKED, "Replicaset is locked", Fields::default())
    }

    pub fn too_many_receiving() -> Self {
        let message = "Too many receiving buckets at once, please, throttle";
        Self::new(FaultKind::TOO_MANY_RECEIVING, message, Fields::default())
    }

    /// `kind` is one of the three about map refs.
    pub fn of_ref(kind: FaultKind, reason: &str) -> Self {
        let verb = match kind {
            FaultKind::STORAGE_REF_ADD => "add",
            FaultKind::STORAGE_REF_USE => "use",
            _ => "delete",
        };
        Self::new(kind, format!("Can not {verb} a storage ref: {reason}"), because(reason))
    }

    pub fn storage_disabled(reason: &str) -> Self {
        Self::new(
            FaultKind::STORAGE_IS_DISABLED,
            format!("Storage is disabled: {reason}"),
            because(reason),
        )
    }

    pub fn router_disabled(reason: &str) -> Self {
        Self::new(
            FaultKind::ROUTER_IS_DISABLED,
            format!("Router is disabled: {reason}"),
            because(reason),
        )
    }

    pub fn other_instance(expected: impl Display, found: impl Display) -> Self {
        let message = format!("Mismatch server name: expected \"{expected}\", but got \"{found}\"");
        Self::new(FaultKind::INSTANCE_NAME_MISMATCH, message, Fields::default())
    }

    /// `reason` says what was awaited.
    pub fn timeout(reason: impl Display) -> Self {
        let mut fault = Self::from(Code::TIMEOUT.error("Timeout exceeded"));
        fault.0.reason = Some(reason.to_string());
        fault
    }

    /// Makes a fault that has no code.
    pub fn plain(message: impl Into<Box<str>>) -> Self {
        Code::PROC_LUA.error(message).into()
    }

    /// How a called function's failure is passed on. Lua's router would act on a low code as on a sharding error.
    pub fn thrown(error: Error) -> Self {
        let mut fault = Self::from(error);
        if fault.0.code != Code::NO_SUCH_PROC.0 && fault.0.code != Code::PROC_LUA.0 {
            fault.0.original_code = Some(std::mem::replace(&mut fault.0.code, Code::PROC_LUA.0));
        }
        fault
    }

    /// Marks the fault of a request that may have been carried out.
    pub fn in_doubt(mut self) -> Self {
        self.0.delivery = Delivery::InDoubt;
        self
    }

    pub fn is_in_doubt(&self) -> bool {
        self.0.delivery == Delivery::InDoubt
    }

    /// For a request that has had no effect, and may be sent again.
    pub fn undelivered(mut self) -> Self {
        self.0.delivery = Delivery::Failed;
        self
    }

    /// For a request whose effect does not matter, such as a read.
    pub fn harmless(self) -> Self {
        if self.is_in_doubt() { self.undelivered() } else { self }
    }

    /// No storage has refused the request itself.
    pub fn is_of_delivery(&self) -> bool {
        self.0.delivery != Delivery::Answered || self.is_of_sharding()
    }

    /// Gives the fault for a client that knows nothing of vshard.
    pub fn to_client_error(&self) -> Error {
        let error = self.to_error();
        match () {
            () if self.is_in_doubt() => {
                let text = format!("The write may or may not have been made: {}", error.message);
                error.code.error(text).with(Detail::InDoubt)
            }
            () if self.is(FaultKind::NO_ROUTE_TO_BUCKET) => Code::NO_CONNECTION.error(format!(
                "{} See 'lycosa shards'; a new cluster needs its --bootstrap",
                error.message
            )),
            // A client would take the storage's code for one about the router, and send the request again.
            () if self.is_of_delivery()
                || matches!(error.code, Code::READONLY | Code::WRONG_SCHEMA_VERSION) =>
            {
                Code::NO_CONNECTION.error(error.message)
            }
            () => error,
        }
    }

    pub fn bucket(&self) -> Option<BucketId> {
        self.0.bucket_id
    }

    pub fn is_undelivered(&self) -> bool {
        self.0.delivery == Delivery::Failed
    }

    pub fn is(&self, kind: FaultKind) -> bool {
        self.is_of_sharding() && self.0.code == kind.code
    }

    pub fn is_of_sharding(&self) -> bool {
        self.0.class == SHARDING
    }

    /// Only lycosa says so, and its functions are transactions.
    pub fn is_undone_as_read_only(&self) -> bool {
        self.0.original_code == Some(Code::READONLY.0)
    }

    /// It is just a text, as a storage's answer that it is busy is.
    pub fn is_plain(&self) -> bool {
        self.0.class == CLIENT && self.0.code == Code::PROC_LUA.0
    }

    /// The caller's own mistake, which vshard raises instead of returning it.
    pub fn is_misuse(&self) -> bool {
        self.0.class == CLIENT && self.0.code == Code::ILLEGAL_PARAMS.0
    }

    pub fn name(&self) -> &str {
        self.0.name.as_deref().unwrap_or(&self.0.class)
    }

    pub fn destination(&self) -> Option<&SetId> {
        self.0.destination.as_ref()
    }

    pub fn master(&self) -> Option<&MemberId> {
        self.0.master.as_ref()
    }

    pub fn encode(&self) -> Vec<u8> {
        msgpack::serialize(&self.0)
    }

    /// Gives the fault as a function's results: nil, and then the error.
    pub fn returned(&self) -> Values {
        Values::encoded([msgpack::NIL, &self.encode()])
    }

    /// Decodes whatever a function has given as its error.
    pub fn decode(value: &[u8]) -> Self {
        let fields = Reader::new(value)
            .map()
            .ok()
            .and_then(|_| msgpack::deserialize::<Box<Fields>>(value).ok());
        match (fields.filter(|fields| !fields.class.is_empty()), Reader::new(value).text()) {
            (Some(fields), _) => Self(fields),
            (_, Ok(text)) => Self::plain(text),
            _ => Self::plain(Preview(value).to_string()),
        }
    }

    /// Gives the fault as the error of a whole request. A sharding error's fields go in the text.
    pub fn raised(&self) -> Error {
        match serde_json::to_string(&self.0) {
            Ok(json) if self.is_of_sharding() => Code::PROC_LUA.error(json),
            _ => self.to_error(),
        }
    }

    pub fn to_error(&self) -> Error {
        let code = if self.is_of_sharding() {
            Code::PROC_LUA.0
        } else {
            self.0.original_code.unwrap_or(self.0.code)
        };
        let Fields { message, reason, .. } = &*self.0;
        let error =
            Code(code).error(match reason.as_ref().filter(|reason| !message.contains(*reason)) {
                Some(reason) => format!("{message}: {reason}"),
                None => message.clone(),
            });
        if self.0.in_doubt == Some(true) { error.with(Detail::InDoubt) } else { error }
    }
}

fn because(reason: impl Display) -> Fields {
    Fields { reason: Some(reason.to_string()), ..Fields::default() }
}

/// The reverse of [`Fault::raised`].
impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let in_doubt = (error.detail() == Some(&Detail::InDoubt)).then_some(true);
        let Error { code, message, .. } = error;
        let raised =
            (code == Code::PROC_LUA).then(|| serde_json::from_str::<Box<Fields>>(&message).ok());
        Self(raised.flatten().filter(|fields| fields.class == SHARDING).unwrap_or_else(|| {
            let (class, base_type) = (CLIENT.into(), Some(CLIENT.into()));
            Fields {
                class,
                base_type,
                code: code.0,
                message: message.into(),
                in_doubt,
                ..Fields::default()
            }
            .into()
        }))
    }
}

impl From<msgpack::Malformed> for Fault {
    fn from(_: msgpack::Malformed) -> Self {
        Code::PROTOCOL.error("a storage's reply is not of the form that vshard gives it").into()
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_error().fmt(f)
    }
}

impl std::error::Error for Fault {}

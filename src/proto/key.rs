//! The integer keys of IPROTO's header and body maps.

pub const TYPE: u64 = 0x00;
pub const SYNC: u64 = 0x01;
pub const REPLICA_ID: u64 = 0x02;
pub const LSN: u64 = 0x03;
pub const TIMESTAMP: u64 = 0x04;
pub const SCHEMA_VERSION: u64 = 0x05;
pub const SERVER_VERSION: u64 = 0x06;
pub const GROUP_ID: u64 = 0x07;
pub const TSN: u64 = 0x08;
pub const FLAGS: u64 = 0x09;
pub const STREAM_ID: u64 = 0x0a;

pub const SPACE_ID: u64 = 0x10;
pub const INDEX_ID: u64 = 0x11;
pub const LIMIT: u64 = 0x12;
pub const OFFSET: u64 = 0x13;
pub const ITERATOR: u64 = 0x14;
pub const INDEX_BASE: u64 = 0x15;
pub const FETCH_POSITION: u64 = 0x1f;
pub const KEY: u64 = 0x20;
pub const TUPLE: u64 = 0x21;
pub const FUNCTION_NAME: u64 = 0x22;
pub const USER_NAME: u64 = 0x23;
pub const INSTANCE_UUID: u64 = 0x24;
pub const REPLICASET_UUID: u64 = 0x25;
pub const VCLOCK: u64 = 0x26;
pub const OPS: u64 = 0x28;
pub const BALLOT: u64 = 0x29;
pub const AFTER_POSITION: u64 = 0x2e;
pub const AFTER_TUPLE: u64 = 0x2f;
pub const DATA: u64 = 0x30;
pub const ERROR_TEXT: u64 = 0x31;
pub const POSITION: u64 = 0x35;
pub const REPLICA_ANON: u64 = 0x50;
pub const ID_FILTER: u64 = 0x51;
pub const ERROR_STACK: u64 = 0x52;
pub const PROTOCOL_VERSION: u64 = 0x54;
pub const FEATURES: u64 = 0x55;
pub const TIMEOUT: u64 = 0x56;
pub const EVENT_KEY: u64 = 0x57;
pub const EVENT_DATA: u64 = 0x58;
pub const ISOLATION: u64 = 0x59;
pub const VCLOCK_SYNC: u64 = 0x5a;
pub const AUTH_TYPE: u64 = 0x5b;
pub const REPLICASET_NAME: u64 = 0x5c;
pub const INSTANCE_NAME: u64 = 0x5d;
pub const SPACE_NAME: u64 = 0x5e;
pub const INDEX_NAME: u64 = 0x5f;
pub const IS_SYNC: u64 = 0x61;

// lycosa's own, which Tarantool passes over.
pub const STAMPS: u64 = 0xe0;
pub const HEARTBEAT_PERIOD: u64 = 0xe1;
pub const HOLES: u64 = 0xe2;

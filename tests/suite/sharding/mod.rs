//! vshard's protocol: storages, routers and the moving of buckets.

mod crud;
mod growth;
mod guards;
mod manual;
mod rebalancing;
mod recordings;
mod roles;
mod router;
mod safety;
mod schema;
mod scripts;
mod tarantool_3_crud;
mod tarantool_3_vshard;
mod users;
mod whole;

use crate::support::cluster::*;
use crate::support::*;

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const A1: At = (A, 0);
const A2: At = (A, 1);
const B1: At = (B, 0);
const B2: At = (B, 1);
const C1: At = (C, 0);

/// Bytes by which a request shows the step of a transfer that it is. The first is a call to the sender's replicas.
const READONLY: &[u8] = b"bucket_test_send";
const FIRST_CHUNK: &[u8] = b"\xa8sequence\x00";
const SECOND_CHUNK: &[u8] = b"\xa8sequence\x01";
/// To the sender's replicas again, just before `sent`.
const CONFIRMATION: &[u8] = b"buckets_info\x21\x91";
const LAST_MESSAGE: &[u8] = b"is_last";
const COLLECTION: &[u8] = b"bucket_test_gc";

/// Enough for three chunks.
const MANY: u64 = 2500;

fn yes() -> client::Outcome {
    Ok(json!([true]))
}

/// All results of `vshard.router.FUNCTION`.
fn route(router: &Server, function: &str, arguments: Json) -> client::Outcome {
    router
        .client()
        .request(client::CALL, json!({"34": format!("vshard.router.{function}"), "33": arguments}))
}

fn patiently() -> Json {
    json!({"timeout": TIMEOUT.as_secs()})
}

//! Routed calls to Lua functions, which may yield while their bucket is asked to move.

use crate::support::client::CALL;
use crate::support::cluster::Cluster;
use crate::support::*;

const FUNCTIONS: &str = "
    gate = require('fiber').cond()
    function put(key, bucket) return box.space.kv:replace{key, bucket} end
    function count() return box.space.kv:len() end
    function slow(bucket)
        put('first', bucket)
        is_waiting = true
        gate:wait()
        return put('second', bucket)
    end";

fn cluster() -> Cluster {
    let cluster = Cluster::of(&[1, 1], 4).bootstrapped();
    (0..2).for_each(|set| _ = cluster.ready_master(set).client().eval(FUNCTIONS));
    cluster
}

#[test]
fn a_router_reaches_lua_functions_and_a_read_call_cannot_write() {
    let cluster = cluster();
    let router = cluster.router();
    let mut client = router.client();
    let mut call = |function: &str, arguments| {
        client
            .request(CALL, json!({"34": format!("vshard.router.{function}"), "33": arguments}))
            .unwrap()
    };
    let options = json!({"timeout": TIMEOUT.as_secs()});
    assert_eq!(call("callrw", json!([3, "put", ["a", 3], options])), json!([["a", 3]]));
    assert_eq!(call("callro", json!([3, "count", [], options])), json!([1]));
    assert_has(
        call("callro", json!([3, "put", ["b", 3], options]))[1].to_string(),
        "may not write",
    );
    assert_has(call("callrw", json!([3, "nothing", [], options]))[1].to_string(), "is not defined");
    let counts = call("map_callrw", json!(["count", [], options]));
    assert_eq!(Vec::from_iter(counts[0].as_object().unwrap().values()), [&json!([0]), &json!([1])]);
}

#[test]
fn a_transfer_waits_for_a_call_that_has_begun_and_takes_all_its_writes_along() {
    let cluster = cluster();
    let (mut caller, mut operator) = (cluster.node((0, 0)).client(), cluster.node((0, 0)).client());
    caller.queue(CALL, json!({"34": "vshard.storage.call", "33": [1, "write", "slow", [1]]}));
    caller.flush().unwrap();
    wait_until("the call to wait", || operator.eval("return is_waiting") == true);
    operator.call("vshard.storage.rebalancer_disable", json!([])).unwrap();
    cluster.call((1, 0), "rebalancer_disable", json!([])).unwrap();
    let mut sender = cluster.begin_send(1, 0, 1);
    cluster.wait_for_status((0, 0), 1, "readonly");
    operator.eval("gate:signal()");
    assert_eq!(caller.receive().unwrap().outcome(), Ok(json!([true, ["second", 1]])));
    assert_eq!(sender.receive().unwrap().outcome(), Ok(json!([true])));
    assert_eq!(cluster.tuples((1, 0), 1), [json!(["first", 1]), json!(["second", 1])]);
}

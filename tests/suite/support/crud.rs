//! A cluster that serves crud: lycosa's, or Tarantool 3 with the checkouts in `VSHARD_DIR`, `CRUD_DIR` and `ERRORS_DIR`.

use super::client::CALL;
use super::cluster::Cluster;
use super::server::Program;
use super::*;

pub const CHECKOUTS: [&str; 3] = ["VSHARD_DIR", "CRUD_DIR", "ERRORS_DIR"];

pub struct CrudCluster {
    pub cluster: Cluster,
    pub router: Server,
}

/// Both results of `crud.FUNCTION`.
#[track_caller]
pub fn crud(client: &mut Client, function: &str, arguments: Json) -> Json {
    client.request(CALL, json!({"34": format!("crud.{function}"), "33": arguments})).unwrap()
}

/// The rows of a call that must succeed.
#[track_caller]
pub fn rows(client: &mut Client, function: &str, arguments: Json) -> Json {
    let results = crud(client, function, arguments);
    assert!(results[1].is_null(), "{results}");
    results[0]["rows"].clone()
}

impl CrudCluster {
    /// It has two replica sets of one. `schema` is Lua code, which each master runs.
    pub fn start(program: &Program, schema: &str, prepare: impl Fn(&mut Server)) -> Self {
        let (mut cluster, is_lua) =
            (Cluster::of(&[1, 1], 3000), matches!(program, Program::Tarantool(_)));
        let path = |name| format!("{0}/?.lua;{0}/?/init.lua;", std::env::var(name).expect(name));
        let paths = if is_lua { CHECKOUTS.map(path).concat() } else { String::new() };
        let load = format!(
            "package.path = [[{paths}]] .. package.path rawset(_G, 'vshard', require('vshard'))"
        );
        for set in 0..2 {
            let server = cluster.node_mut((set, 0));
            server.program = program.clone();
            server.lua_cfg = format!(
                "function(options) {load} vshard.storage.cfg(options, options.instance_uuid) end"
            );
            prepare(server);
            cluster.start((set, 0));
            let mut master = cluster.ready_master(set).client();
            master.eval(schema);
            master.eval("require('crud').init_storage({async = false})");
        }
        // Without the proxies, which would take a share of the processor.
        let mut config = cluster.config();
        for at in cluster.places() {
            let member =
                &mut config["sharding"][cluster::set_id(at.0)]["replicas"][cluster::member_id(at)];
            member["uri"] = format!("storage:secret@{}", cluster.node(at).address).into();
        }
        let mut router = Server::new(if is_lua { program.clone() } else { Program::Router });
        prepare(&mut router);
        if !is_lua {
            Cluster::give(&config, &mut router);
        }
        let router = router.started();
        let mut client = router.client();
        if is_lua {
            client.eval(&format!("{load} require('crud').init_router()"));
            client.call("vshard.router.cfg", json!([config])).unwrap();
        }
        let patiently = json!({"timeout": TIMEOUT.as_secs()});
        assert_eq!(client.call("vshard.router.bootstrap", json!([patiently])), Ok(json!(true)));
        wait_until("the discovery", || {
            client.call("vshard.router.discovery_wakeup", json!([])).unwrap();
            client.call("vshard.router.info", json!([])).unwrap()["bucket"]["available_rw"] == 3000
        });
        Self { cluster, router }
    }
}

//! A Lua script in an embedded node.

use lycosa::{Error, Transaction};

use super::*;
use crate::support::{self, assert_has, json};

const SCRIPT: &str = "
    local notes = box.schema.space.create('notes', {format = {{'id', 'unsigned'}, {'text', 'string'}}})
    notes:create_index('primary')
    notes:before_replace(function(_, new) return new and new:update{{'=', 2, new.text:upper()}} end)
    function twice(id)
        return box.atomic(function() return {host.note(id), pcall(host.note, 0), host.note(id + 1)} end)
    end";

fn with_script(script: &str) -> Node {
    let note = |transaction: &mut Transaction, (id,): (u64,)| {
        transaction.insert(NOTES, &(id, "from rust".into()))?;
        if id == 0 { Err(Error::abort("no zero")) } else { Ok(id) }
    };
    let builder = Node::builder().in_memory().listen("127.0.0.1:0").admin_password(PASSWORD);
    builder.procedure("host.note", note).script("init.lua", script).start().unwrap()
}

#[test]
fn a_script_calls_the_hosts_procedures_and_its_triggers_see_the_hosts_writes() {
    let node = with_script(SCRIPT);
    run(async {
        node.loaded().await.unwrap();
        node.handle().insert(NOTES, &(9, "by the handle".into())).await.unwrap();
    });
    let mut client = support::Client::connect(&node.addresses()[0]).unwrap();
    client.log_in("admin", PASSWORD).unwrap();
    assert_eq!(client.call("twice", json!([1])), Ok(json!([1, false, 2])));
    let expected =
        [(1, "FROM RUST".to_owned()), (2, "FROM RUST".into()), (9, "BY THE HANDLE".into())];
    assert_eq!([1, 2, 9].map(|id| node.handle().get(NOTES, id).unwrap().unwrap()), expected);
    assert_eq!(node.handle().get(NOTES, 0).unwrap(), None);
}

#[test]
fn a_script_that_fails_stops_its_node_and_not_the_host() {
    assert_has(
        run(with_script("error('boom')").loaded()).unwrap_err().to_string(),
        "init.lua:1: boom",
    );
    assert_eq!(run(with_script("os.exit(4)").failure()).exit_status(), Some(4));
}

#[test]
fn a_node_that_stops_ends_its_fibers_and_closes_their_sockets() {
    let address = support::server::unused_address();
    for _ in 0..2 {
        let node = with_script(&format!("assert(require('console').listen('{address}'))"));
        run(node.loaded()).unwrap();
        support::wait_until("the console", || std::net::TcpStream::connect(&address).is_ok());
        node.shutdown().unwrap();
        assert!(std::net::TcpStream::connect(&address).is_err());
    }
}

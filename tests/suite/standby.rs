//! `hot_standby`.

use std::fs;

use rustix::process::Signal;

use crate::support::load::Load;
use crate::support::*;

/// On the owner's directory and address.
fn standby_for(owner: &Server) -> Server {
    let mut standby = Server::lycosa().with("hot_standby", true);
    standby.address = owner.address.clone();
    fs::remove_dir(standby.data_dir()).unwrap();
    std::os::unix::fs::symlink(owner.data_dir(), standby.data_dir()).unwrap();
    standby.spawn();
    standby.wait_for_log("replaying");
    standby
}

#[test]
fn a_standby_takes_over_with_every_acknowledged_row_and_the_owners_replicas() {
    for signal in [Signal::KILL, Signal::TERM] {
        let mut owner =
            Server::lycosa().with("wal_max_size", 20_000).with("checkpoint_count", 1).with_space();
        let replica = Server::lycosa().following(&[&owner]).started();
        let (mut standby, uuid) = (standby_for(&owner), owner.info()["uuid"].clone());
        let load = Load::start(&owner, 0);
        for _ in 0..3 {
            load.wait_for_more(1000);
            owner.snapshot();
        }
        assert_eq!(
            owner.operator().call("box.info", json!([])).unwrap()["pid"],
            owner.pid().as_raw_pid()
        );
        owner.signal(signal);
        owner.wait_for_exit();
        let acknowledged = load.finish();
        standby.wait_until_loaded();
        assert_eq!((&standby.info()["uuid"], &standby.info()["id"]), (&uuid, &json!(1)));
        standby.operator().fill([5_000_000]);
        assert_eq!(ids(&converged(&[&standby, &replica]))[..acknowledged.len()], acknowledged);
    }
}

#[test]
fn a_standby_changes_no_file_and_stops_on_request() {
    let owner = Server::lycosa().with_space();
    let names = || {
        Vec::from_iter(
            fs::read_dir(owner.data_dir()).unwrap().map(|entry| entry.unwrap().file_name()),
        )
    };
    let before = names();
    standby_for(&owner).stop();
    assert_eq!(names(), before);
    owner.operator().fill([1]);
}

#[test]
fn a_standby_follows_its_owner_through_a_rejoin() {
    let master = Server::lycosa().with_space();
    let mut owner = Server::lycosa().following(&[&master]).started();
    owner.wait_until_running();
    owner.client().fill([100]);
    let mut standby = standby_for(&owner);
    master.client().fill([1, 2]);
    owner.client().call("box.ctl.rejoin", json!([])).unwrap();
    owner.kill();
    standby.wait_until_loaded();
    assert_eq!(ids(&standby.tuples()), [1, 2]);
}

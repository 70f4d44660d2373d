//! Problems and remedies, from answers that are written out here.

use std::time::Duration;

use serde_json::{Value as Json, json};

use super::*;
use crate::proto::status::Status;

fn uuid(id: u64) -> String {
    uuid::Uuid::from_u128(id.into()).to_string()
}

/// A read-only member of a working mesh of `size`, as `change` leaves it.
fn member(id: u64, size: u64, change: impl FnOnce(&mut Json)) -> Answer {
    let entry = |peer: u64| {
        let link = (peer != id)
            .then(|| json!({"status": "follow", "peer": format!("host{peer}"), "lag": 0}));
        json!({"id": peer, "uuid": uuid(peer), "upstream": link, "downstream": link})
    };
    let mut info = json!({
        "id": id, "uuid": uuid(id), "status": "running", "ro": true,
        "replication": Vec::from_iter((1..=size).map(entry)), "synchro": {"quorum": size / 2 + 1},
    });
    change(&mut info);
    Answer {
        address: format!("host{id}"),
        info: Status::of_reply(info),
        vshard: Json::Null,
        age: None,
    }
}

fn reported(answer: Answer) -> Answer {
    Answer { age: Some(Duration::from_secs(1)), ..answer }
}

#[test]
fn the_remedy_for_a_set_without_a_writer_fits_its_election_mode() {
    for (mode, is_alone, remedy) in [
        ("off", false, "bring the master back, or run `lycosa set NODE read_only=false`"),
        (
            "candidate",
            true,
            "an election needs 2 members, and can count on 1. Bring the others back",
        ),
        (
            "candidate",
            false,
            "there is no leader. If that lasts, see that 2 members follow each other",
        ),
        (
            "manual",
            false,
            "election_mode is manual, so run `lycosa promote` on the member that is to lead",
        ),
        ("voter", false, "none of those that answer may lead. Give one election_mode=candidate"),
    ] {
        let answer = |id| {
            member(id, 3, |info| {
                info["election"] = json!({"mode": mode, "may_stand": mode != "voter"});
                for peer in (1..3).filter(|_| is_alone) {
                    info["replication"][peer]["upstream"]["status"] = "disconnected".into();
                    info["replication"][peer]["downstream"]["status"] = "stopped".into();
                }
            })
        };
        let answers = Vec::from_iter((1..=if is_alone { 1 } else { 3 }).map(answer));
        let problems = ReplicasetStatus::new(&answers).problems;
        assert_eq!(problems.first(), Some(&format!("no member takes writes; {remedy}")));
    }
}

#[test]
fn the_links_that_one_row_has_stopped_are_one_problem() {
    let stopped = member(1, 31, |info| {
        for peer in 1..31 {
            let link = &mut info["replication"][peer]["upstream"];
            (link["status"], link["message"]) = ("stopped".into(), "a bad row".into());
        }
    });
    let problems = ReplicasetStatus::new(&[stopped]).problems;
    assert_eq!(problems.len(), 1);
    assert!(problems[0].contains("at host4 or 27 more, each link is stopped: a bad row"));
}

#[test]
fn a_member_that_may_be_linked_to_a_silent_one_is_only_noted() {
    let replica = member(3, 3, |info| info["replication"][1] = json!({"id": 2, "uuid": uuid(2)}));
    let status = ReplicasetStatus::new(&[replica]);
    assert_eq!((status.members[1].health, status.problems), (Health::Unknown, Vec::new()));
    assert!(status.notes[0].starts_with("member 2 has no link"));
}

#[test]
fn a_master_without_links_is_told_of_the_rows_that_only_its_follower_has() {
    let master = member(1, 2, |info| {
        (info["ro"], info["replication"][1]["upstream"]) = (false.into(), Json::Null);
        info["replication"][1]["downstream"]["vclock"] = json!({"2": 3});
    });
    let problems = ReplicasetStatus::new(&[master]).problems;
    assert!(problems[0].starts_with("member 1 follows nobody, and lacks 3 rows"), "{problems:?}");
}

#[test]
fn the_age_of_a_report_is_not_taken_for_lag_and_an_old_run_is_no_twin() {
    let asked = member(2, 3, |info| {
        info["vclock"] = json!({"1": 9000});
        info["replication"][2] = json!({"id": 3, "uuid": uuid(3)});
    });
    let master = member(1, 3, |info| {
        (info["ro"], info["vclock"]) = (false.into(), json!({"1": 5000}));
        info["replication"][2]["downstream"]["vclock"] = json!({"1": 4993});
    });
    let sibling = member(3, 3, |info| info["vclock"] = json!({"1": 4000}));
    let earlier_run = member(2, 3, |info| info["run"] = "earlier".into());
    let status =
        ReplicasetStatus::new(&[reported(earlier_run), asked, reported(master), reported(sibling)]);
    let lags = Vec::from_iter(status.members.iter().map(|member| member.lag_rows));
    assert_eq!((lags, status.problems), (vec![Some(0), Some(0), Some(7)], Vec::new()));
}

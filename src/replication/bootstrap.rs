//! What an empty node does: found a replica set, join one, or wait.
//!
//! Two nodes that both found one hold two databases under one name, so a node founds only when it
//! can tell that none of its peers will.

use crate::config::Config;
use crate::planted::Bug;
use crate::proto::replication::Ballot;
use crate::proto::{Error, InstanceUuid};

/// What came of asking one address in `replication`.
pub type Answer = Result<(InstanceUuid, Ballot), Error>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Choice {
    Found,
    /// The node joins through the address at this position.
    Join(usize),
    /// The node waits for the one at this position to found the replica set.
    Defer(usize),
    /// The node waits, for this reason.
    Wait(String),
    /// Nobody else will found the replica set, and this node is read-only.
    Refuse,
}

/// `answers` are in the order of `config.replication`.
pub fn choose(
    own: InstanceUuid,
    config: &Config,
    answers: &[Answer],
    is_past_connect_timeout: bool,
) -> Choice {
    let reached = answers
        .iter()
        .enumerate()
        .filter_map(|(position, answer)| Some((position, answer.as_ref().ok()?)));
    if config.replication_anon {
        let sources = reached.filter(|(_, (uuid, ballot))| *uuid != own && ballot.is_booted);
        let problems = answers.iter().zip(&config.replication);
        let mut problems = problems
            .filter_map(|(answer, address)| Some(format!("{address}: {}", answer.as_ref().err()?)));
        // The second key differs on each replica, which spreads them over the members.
        return match sources.min_by_key(|(_, (uuid, ballot))| {
            (ballot.is_anonymous, uuid.0.as_u128() ^ own.0.as_u128())
        }) {
            Some((position, _)) => Choice::Join(position),
            None => Choice::Wait(format!(
                "waiting for {}",
                problems.next().unwrap_or(
                    "a member in 'replication', since an anonymous replica founds no replica set"
                        .into()
                )
            )),
        };
    }
    let peers = reached.clone().filter(|(_, (uuid, ballot))| *uuid != own && !ballot.is_anonymous);

    // Everyone picks the same member if they can, since two members could hand out the same id.
    let members = peers.clone().filter(|(_, (_, ballot))| ballot.is_booted);
    let cannot_register = |ballot: &Ballot| ballot.is_read_only && !ballot.members.contains(&own);
    if let Some((position, _)) =
        members.min_by_key(|(_, (uuid, ballot))| (cannot_register(ballot), *uuid))
    {
        return Choice::Join(position);
    }

    // Tarantool 3 may elect itself without the peers that are down, and then waits for the others to agree.
    if let Some((position, _)) =
        peers.clone().find(|(_, (uuid, ballot))| ballot.bootstrap_leader == Some(*uuid))
    {
        return Choice::Defer(position);
    }

    let quorum = config.replication_connect_quorum.filter(|_| is_past_connect_timeout);
    let silent = answers
        .iter()
        .zip(&config.replication)
        .find_map(|(answer, address)| Some((address, answer.as_ref().err()?)));
    if let Some((address, error)) = silent
        && !Bug::FoundWithoutPeers.is_planted()
        && quorum.is_none_or(|quorum| reached.clone().count() < quorum)
    {
        return Choice::Wait(format!("waiting for {address}: {error}"));
    }

    // A node that does not list itself was told to follow others, who may not know of it.
    let is_candidate =
        reached.clone().any(|(_, (uuid, _))| *uuid == own) || peers.clone().next().is_none();
    let writable_peers = peers.clone().filter(|(_, (_, ballot))| !ballot.is_configured_read_only);
    match writable_peers.min_by_key(|(_, (uuid, _))| *uuid) {
        rival if is_candidate && !config.never_writes() && rival.is_none_or(|(_, (uuid, _))| own < *uuid) => Choice::Found,
        Some((position, _)) if is_candidate => Choice::Defer(position),
_ if !is_candidate => Choice::Wait(
            "no peer has a replica set yet; if all the nodes are new, give each a replication list that includes itself".into(),
        ),
        _ if peers.count() > 0 => Choice::Wait("every node is new, and read_only or a voter; make one writable to found the replica set".into()),
        _ => Choice::Refuse,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Code;

    const OWN: u128 = 5;

    fn uuid(number: u128) -> InstanceUuid {
        InstanceUuid(uuid::Uuid::from_u128(number))
    }

    fn empty(number: u128) -> Answer {
        Ok((uuid(number), Ballot { is_read_only: true, ..Ballot::default() }))
    }

    fn member(number: u128, is_read_only: bool) -> Answer {
        Ok((uuid(number), Ballot { is_booted: true, is_read_only, ..Ballot::default() }))
    }

    fn down() -> Answer {
        Err(Code::SYSTEM.error("refused"))
    }

    fn choice(options: &[(&str, &str)], answers: &[Answer], is_late: bool) -> Choice {
        let mut config = Config::default();
        config.set_list("replication", (1..=answers.len()).map(|port| port.to_string())).unwrap();
        options.iter().for_each(|(name, value)| config.set(name, value).unwrap());
        choose(uuid(OWN), &config, answers, is_late)
    }

    fn waits(choice: Choice) -> bool {
        matches!(choice, Choice::Wait(_))
    }

    #[test]
    fn a_node_without_peers_founds_unless_it_is_read_only() {
        assert_eq!(choice(&[], &[], false), Choice::Found);
        assert_eq!(choice(&[], &[empty(OWN)], false), Choice::Found);
        assert_eq!(choice(&[("read_only", "true")], &[], false), Choice::Refuse);
    }

    #[test]
    fn one_reachable_member_is_enough_and_a_writable_one_is_preferred() {
        assert_eq!(choice(&[], &[down(), member(9, false)], false), Choice::Join(1));
        assert_eq!(
            choice(&[], &[member(1, true), member(9, false), member(8, false)], false),
            Choice::Join(2)
        );
    }

    #[test]
    fn a_node_never_founds_beside_an_existing_set_even_a_read_only_one() {
        assert_eq!(choice(&[], &[empty(OWN), member(9, true)], true), Choice::Join(1));
    }

    #[test]
    fn among_empty_nodes_the_writable_one_with_the_lowest_uuid_founds() {
        assert_eq!(choice(&[], &[empty(OWN), empty(6)], false), Choice::Found);
        assert_eq!(choice(&[], &[empty(OWN), empty(4)], false), Choice::Defer(1));
        assert_eq!(
            choice(&[("read_only", "true")], &[empty(OWN), empty(6)], false),
            Choice::Defer(1)
        );
        let read_only =
            Ok((uuid(4), Ballot { is_configured_read_only: true, ..Ballot::default() }));
        assert_eq!(choice(&[], &[empty(OWN), read_only], false), Choice::Found);
    }

    #[test]
    fn a_peer_that_has_elected_itself_has_no_rival() {
        let elect =
            || Ok((uuid(6), Ballot { bootstrap_leader: Some(uuid(6)), ..Ballot::default() }));
        assert_eq!(choice(&[], &[empty(OWN), elect(), down()], false), Choice::Defer(1));
        assert_eq!(choice(&[], &[empty(OWN), elect()], false), Choice::Defer(1));
    }

    #[test]
    fn an_anonymous_node_fetches_from_any_member_and_never_founds() {
        let anonymous = [("replication_anon", "true")];
        assert_eq!(choice(&anonymous, &[down(), member(9, true)], false), Choice::Join(1));
        assert!(
            waits(choice(&anonymous, &[], true))
                && waits(choice(&anonymous, &[empty(OWN), empty(6)], true))
        );
    }

    #[test]
    fn a_node_that_does_not_list_itself_never_founds_for_its_peers() {
        assert!(waits(choice(&[], &[empty(6)], true)));
    }

    #[test]
    fn a_silent_peer_is_waited_for_unless_a_quorum_was_set_and_the_timeout_has_passed() {
        let (answers, quorum) =
            ([empty(OWN), empty(6), down()], [("replication_connect_quorum", "2")]);
        assert!(waits(choice(&[], &answers, true)));
        assert!(waits(choice(&quorum, &answers, false)));
        assert_eq!(choice(&quorum, &answers, true), Choice::Found);
        assert!(waits(choice(&quorum, &[empty(OWN), down(), down()], true)));
    }
}

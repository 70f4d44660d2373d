use super::*;

const OWN: u128 = 99;

/// Links to ports, with the effects written as `open 1`, `close 1` and `move 1 to 2`, by link id.
#[derive(Default)]
struct Story {
    links: Links,
}

fn told(effects: Vec<Effect>) -> String {
    let tell = |effect| match effect {
        Effect::Open(LinkId(id), _) => format!("open {id}"),
        Effect::Readdress(LinkId(id), address) => format!("move {id} to {address}"),
        Effect::Close(LinkId(id)) => format!("close {id}"),
    };
    effects.into_iter().map(tell).collect::<Vec<_>>().join(", ")
}

impl Story {
    /// Link 1 follows instance 1 at port 1.
    fn following() -> Self {
        let mut story = Self::default();
        story.configure(&[1]);
        story.reach(1, 1);
        story.change(1, LinkState::Follow);
        story
    }

    fn configure(&mut self, ports: &[u16]) -> String {
        let addresses: Vec<Address> =
            ports.iter().map(|port| port.to_string().parse().unwrap()).collect();
        let mut effects = Vec::new();
        self.links.configure(&addresses, &mut effects);
        told(effects)
    }

    fn reach(&mut self, link: u64, instance: u128) -> String {
        let peer = Peer {
            uuid: InstanceUuid(uuid::Uuid::from_u128(instance)),
            is_own: instance == OWN,
            is_empty: instance == 0,
        };
        let mut effects = Vec::new();
        let may_subscribe = self.links.identified(LinkId(link), peer, &mut effects);
        assert_eq!(may_subscribe, effects.is_empty());
        told(effects)
    }

    fn change(&mut self, link: u64, state: LinkState) -> String {
        let mut effects = Vec::new();
        self.links.changed(LinkId(link), state, &mut effects);
        told(effects)
    }
}

fn down() -> LinkState {
    Failure::Link(Code::SYSTEM.error("refused")).into()
}

#[test]
fn adding_the_own_address_and_reordering_leave_a_working_link_alone() {
    let mut story = Story::following();
    assert_eq!(story.configure(&[7, 1]), "open 2");
    assert_eq!(story.reach(2, OWN), "close 2");
    assert_eq!(story.configure(&[1, 7, 1]), "");
}

#[test]
fn a_link_survives_a_new_spelling_of_its_address() {
    let mut story = Story::following();
    assert_eq!(story.configure(&[2]), "open 2");
    assert_eq!(story.reach(2, 1), "move 1 to 2, close 2");
    assert_eq!(story.configure(&[2]), "");
}

#[test]
fn a_removed_link_closes_once_the_new_addresses_have_been_tried() {
    let mut story = Story::following();
    assert_eq!(story.configure(&[2, 3]), "open 2, open 3");
    assert_eq!(story.reach(2, 2), "");
    assert_eq!(story.change(2, LinkState::Sync), "");
    assert_eq!(story.change(3, down()), "close 1");
    assert_eq!(story.configure(&[]), "close 3, close 2");
}

#[test]
fn a_second_address_of_one_peer_waits_and_takes_over_the_link_when_the_first_goes() {
    let mut story = Story::following();
    story.configure(&[1, 2]);
    assert_eq!(story.reach(2, 1), "close 2");
    assert!(story.links.has_quorum(Quorum::Configured, None));
    assert_eq!(story.configure(&[2]), "close 2, open 3");
    assert_eq!(story.reach(3, 1), "move 1 to 2, close 3");
}

#[test]
fn setting_the_same_list_restarts_a_stopped_link() {
    let mut story = Story::following();
    story.change(1, Failure::Row(Code::TUPLE_FOUND.error("duplicate")).into());
    assert_eq!(story.configure(&[1]), "close 1, open 2");
}

#[test]
fn a_restarted_node_waits_for_every_peer_that_could_hold_its_rows() {
    let mut story = Story::following();
    story.configure(&[1, 2, 3]);
    story.reach(2, OWN);
    story.change(3, down());
    assert!(!story.links.has_quorum(Quorum::Configured, None));
    assert!(story.links.has_quorum(Quorum::Configured, Some(2)));
    assert!(story.links.has_quorum(Quorum::AnyPeer, None));
    story.reach(3, 0);
    assert!(
        story.links.has_quorum(Quorum::Configured, None),
        "an empty peer needs a writable node to join"
    );
}

#[test]
fn a_gap_is_retried_whichever_side_finds_it_and_a_conflict_is_not() {
    let gap = Code::XLOG_GAP.error("gap");
    assert_eq!(LinkState::from(Failure::Link(gap.clone())).status().to_string(), "loading");
    assert_eq!(LinkState::from(Failure::Row(gap)).status().to_string(), "loading");
    assert_eq!(
        LinkState::from(Failure::Row(Code::TUPLE_FOUND.error(""))).status().to_string(),
        "stopped"
    );
}

#[test]
fn a_divergence_is_not_forgotten_when_its_row_leaves_the_peers_log() {
    let mut story = Story::following();
    let mut after = |state| {
        story.change(1, state);
        story.links.get(LinkId(1)).unwrap().state.status().to_string()
    };
    let failure = |code: Code| LinkState::from(Failure::Link(code.error("")));
    let states = [failure(Code::SPLIT_BRAIN), down(), failure(Code::XLOG_GAP), LinkState::Sync];
    assert_eq!(states.map(&mut after), ["diverged", "disconnected", "diverged", "sync"]);
    assert_eq!(after(failure(Code::XLOG_GAP)), "loading");
}

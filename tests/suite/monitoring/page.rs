//! The status page, as a browser shows it.

use rustix::process::Signal;

use super::browser::Browser;
use super::{HOSTILE, Site, with_a_hostile_space};
use crate::support::cluster::Cluster;
use crate::support::server::Program;
use crate::support::*;

#[test]
#[ignore = "needs Chromium"]
fn the_page_draws_every_link_with_its_state_and_names_stay_text() {
    let (mut one, site) = with_a_hostile_space();
    let replica = |name| {
        let replica = Server::lycosa().with("instance_name", name).with("read_only", true);
        replica.following(&[&one]).started()
    };
    let (mut two, mut three) = (replica("two"), replica("three"));
    mesh([&mut one, &mut two, &mut three]);
    let mut page = Browser::open(&site);
    page.wait_until("document.querySelectorAll('.arrow.good').length === 6");
    page.wait_for_text("#verdict", "No problems");
    assert_has(
        page.text("#members"),
        &format!("one {} · this node master healthy #2, #3", one.address),
    );
    assert_has(page.text("#spaces"), HOSTILE);

    three.kill();
    one.configure("replication", json!([two.uri(), three.uri(), "unix/:/`<img src=x>`"]));
    let _anonymous = Server::lycosa().with("replication_anon", true).following(&[&two]).started();
    page.wait_for_text("#verdict", "one does not follow unix/:/`<img src=x>`");
    page.wait_for_text("#members", "no link #1, #2 disconnected");
    page.wait_for_text("#members", "anonymous connected #2");
    assert_has(page.text("#members"), "3 members, 1 anonymous replica");
    assert!(!page.text("main").contains("stopped"), "{}", page.text("main"));
    assert_eq!(page.eval("document.images.length"), 0);
    page.assert_readable();
}

/// From now on the page is given `size` copies of its own member, in a mesh, of which the second is down.
fn pretend(page: &mut Browser, size: usize) {
    page.eval(&format!(
        "window.realFetch ??= fetch;
        window.fetch = async source => {{
            const report = await (await realFetch(source)).json(), [own] = report.status.members;
            const ids = Array.from({{length: {size}}}, (_, at) => at + 1);
            report.status.members = ids.map(id => ({{
                ...own, id, uuid: id === 1 ? own.uuid : `uuid-${{id}}`, health: id === 2 ? 'down' : 'good',
                name: `bookings-production-eu-central-1-storage-${{id}}-of-the-second-rack`,
                address: `replicator@bookings-storage-${{id}}.production.eu-central-1.internal.example:3301`,
                upstreams: ids.filter(from => from !== id)
                    .map(from => ({{from: String(from), status: [from, id].includes(2) ? 'disconnected' : 'follow'}})),
            }}));
            return Response.json(report);
        }}"
    ));
    page.wait_until(&format!("document.querySelectorAll('#members tbody tr').length === {size}"));
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_is_readable_from_1_to_31_members_with_long_names() {
    let (_server, site) = with_a_hostile_space();
    let mut page = Browser::open(&site);
    page.assert_readable();
    for (size, labels, links) in [(4, 4, "#1, #3"), (7, 0, "#1, #3–6"), (31, 0, "#1, #3–30")] {
        pretend(&mut page, size);
        page.assert_readable();
        let last = page.text("#members tbody tr:last-child");
        assert_has(&last, &format!("storage-{size}-of-the-second-rack"));
        assert_has(&last, &format!("healthy #2 disconnected {links}"));
        let distinct =
            "new Set([...document.querySelectorAll('svg .name')].map(it => it.textContent)).size";
        assert_eq!(page.eval(distinct), labels);
    }
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_keeps_a_selection_and_tells_the_age_of_its_figures_while_the_node_hangs() {
    let (mut server, site) = with_a_hostile_space();
    server.configure("memtx_memory", 1000);
    let mut page = Browser::open(&site);
    let select = |page: &mut Browser, selector: &str| {
        page.eval(&format!(
            "getSelection().selectAllChildren(document.querySelector({selector:?}))"
        ))
    };
    let selected = |page: &mut Browser| page.eval("String(getSelection())");

    select(&mut page, "#verdict p");
    let problem = page.text("#verdict p");
    server.configure("memtx_memory", 2000);
    wait_until("another figure in the problem", || page.text("#verdict p") != problem);
    assert_has(page.text("#verdict p"), "of its memtx_memory");
    assert_eq!(selected(&mut page), page.text("#verdict p"));
    select(&mut page, "#members small");
    server.configure("memtx_memory", 1 << 30);
    page.wait_for_text("#verdict", "No problems");
    assert_eq!(selected(&mut page), format!("{} · this node", server.address));

    server.signal(Signal::STOP);
    page.wait_for_text("#age", " s old. This node has not answered since");
    server.signal(Signal::CONT);
    page.wait_until("document.getElementById('age').hidden");
    server.kill();
    page.wait_for_text("#age", " s old. This node does not answer");
}

#[test]
#[ignore = "needs Chromium"]
fn a_routers_page_shows_the_sets_and_a_rebalance_that_a_dead_replica_holds_up() {
    let mut cluster = Cluster::of(&[1, 2], 10).bootstrapped();
    cluster.node_mut((1, 1)).kill();
    cluster.sets[0].options["weight"] = 4.into();
    cluster.options["rebalancer_mode"] = "auto".into();
    cluster.configure_all();
    let (mut router, site) = Site::with(Server::new(Program::Router));
    Cluster::give(&cluster.config(), &mut router);
    let _router = router.started();
    let mut page = Browser::open(&site);
    page.wait_for_text("#verdict", "a replica of bbbbbbbb");
    // The weight, the buckets and the target follow each other.
    for text in ["Rebalancing: 3 of 10 buckets are yet to move", "Target", " 4 5 8 "] {
        assert_has(page.text("#cluster"), text);
    }
    page.assert_readable();
}

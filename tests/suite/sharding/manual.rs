//! The commands of `docs/sharding.md`.

use super::*;
use crate::support::server::unused_address;
use crate::support::shell::{Shell, blocks};

#[test]
#[ignore = "needs Python with the package tarantool"]
fn the_manual_takes_one_replica_set_to_a_sharded_cluster() {
    let manual = include_str!("../../../docs/sharding.md");
    let output =
        Shell::new(3300, [(); 5].map(|()| unused_address())).run(&blocks(manual, "sh").concat());
    assert!(blocks(manual, "text").len() >= 2);
    blocks(manual, "text").iter().for_each(|shown| assert_has(&output, shown));
}

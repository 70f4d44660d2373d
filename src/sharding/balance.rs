//! How many buckets each replica set should have, and which should give to which.

use std::collections::BTreeMap;

use crate::config::Topology;
use crate::proto::vshard::{Holding, SetId};

/// For each donor, how many buckets it is to send to each receiver.
pub type Moves = BTreeMap<SetId, BTreeMap<SetId, u32>>;

pub type Holdings = BTreeMap<SetId, Holding>;

/// Divides `total` by weight. What rounding leaves goes to the largest fractions, and then by id.
pub fn shares<'a>(
    total: u32,
    weights: impl Iterator<Item = (&'a SetId, f64)> + Clone,
) -> BTreeMap<SetId, u32> {
    let sum: f64 = weights.clone().map(|(_, weight)| weight).sum();
    let mut exact: Vec<_> =
        weights.map(|(id, weight)| (id, weight / sum * f64::from(total))).collect();
    exact.sort_by(|(_, a), (_, b)| b.fract().total_cmp(&a.fract()));
    let left = total.saturating_sub(exact.iter().map(|(_, share)| *share as u32).sum());
    (0..)
        .zip(exact)
        .map(|(rank, (id, share))| (id.clone(), share as u32 + u32::from(rank < left)))
        .collect()
}

fn count(holding: &Holding) -> u32 {
    holding.active.saturating_add(holding.pinned)
}

pub fn total(holdings: &Holdings) -> u64 {
    holdings.values().map(|holding| u64::from(count(holding))).sum()
}

/// A locked set keeps what it has, and one with more pinned buckets than its share keeps just those.
pub fn targets(topology: &Topology, holdings: &Holdings) -> BTreeMap<SetId, u32> {
    let holding = |id| holdings.get(id).copied().unwrap_or_default();
    let locked = topology.sets.iter().filter(|(_, set)| set.is_locked);
    let mut fixed: BTreeMap<_, _> =
        locked.map(|(id, _)| (id.clone(), count(&holding(id)))).collect();
    loop {
        let free = topology.sets.iter().filter(|(id, _)| !fixed.contains_key(id));
        let left = total(holdings) - fixed.values().map(|count| u64::from(*count)).sum::<u64>();
        let mut shares = match free.clone().any(|(_, set)| set.weight > 0.0) {
            true => shares(left as u32, free.map(|(id, set)| (id, set.weight))),
            // Nobody could take them.
            false => free.map(|(id, _)| (id.clone(), count(&holding(id)))).collect(),
        };
        let pinned = holdings
            .iter()
            .filter(|(id, holding)| shares.get(id).is_some_and(|share| holding.pinned > *share));
        let pinned: Vec<_> = pinned.map(|(id, holding)| (id.clone(), holding.pinned)).collect();
        if pinned.is_empty() {
            shares.append(&mut fixed);
            return shares;
        }
        fixed.extend(pinned);
    }
}

/// None while every set is within `threshold` percent of its target.
pub fn moves(topology: &Topology, holdings: &Holdings, threshold: f64) -> Moves {
    let (mut surpluses, mut deficits, mut is_due) = (Vec::new(), Vec::new(), false);
    for (id, target) in targets(topology, holdings) {
        let count = holdings.get(&id).map_or(0, count);
        let distance = count.abs_diff(target);
        is_due |= f64::from(distance) * 100.0 > threshold * f64::from(target);
        if distance > 0 {
            if count > target { &mut surpluses } else { &mut deficits }.push((id, distance));
        }
    }
    let mut moves = Moves::new();
    for (donor, mut surplus) in surpluses.into_iter().filter(|_| is_due) {
        for (receiver, deficit) in &mut deficits {
            let count = surplus.min(*deficit);
            if count > 0 {
                (surplus, *deficit) = (surplus - count, *deficit - count);
                moves.entry(donor.clone()).or_default().insert(receiver.clone(), count);
            }
        }
    }
    moves
}

/// A donor's part of the [`Moves`], dealt round the receivers.
pub struct Dispenser {
    /// The next is first.
    debts: std::collections::VecDeque<(SetId, u32)>,
    failures: BTreeMap<SetId, u32>,
}

impl Dispenser {
    /// A receiver is left out after this many, so that one bad bucket does not hold up the others.
    const MAX_FAILURES: u32 = 3;

    pub fn new(debts: BTreeMap<SetId, u32>) -> Self {
        Self {
            debts: debts.into_iter().filter(|(_, count)| *count > 0).collect(),
            failures: BTreeMap::new(),
        }
    }

    pub fn deal(&mut self) -> Option<SetId> {
        let (receiver, count) = self.debts.pop_front()?;
        self.debts.extend((count > 1).then(|| (receiver.clone(), count - 1)));
        Some(receiver)
    }

    pub fn failed(&mut self, receiver: SetId) {
        let failures = self.failures.entry(receiver.clone()).or_default();
        *failures += 1;
        match *failures < Self::MAX_FAILURES {
            true => self.debts.push_back((receiver, 1)),
            false => self.debts.retain(|(other, _)| *other != receiver),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::SetConfig;

    /// Each set is its weight, whether it is locked, and its active and pinned buckets.
    fn cluster(sets: &[(f64, bool, u32, u32)]) -> (Topology, Holdings) {
        let (mut topology, mut holdings) = (Topology::default(), Holdings::new());
        for (name, &(weight, is_locked, active, pinned)) in ('a'..).zip(sets) {
            topology.sets.insert(
                name.to_string().into(),
                SetConfig { weight, is_locked, ..SetConfig::default() },
            );
            holdings.insert(name.to_string().into(), Holding { active, pinned });
        }
        (topology, holdings)
    }

    fn plan(sets: &[(f64, bool, u32, u32)]) -> String {
        let (topology, holdings) = cluster(sets);
        serde_json::to_string(&moves(&topology, &holdings, 1.0)).unwrap().replace('"', "")
    }

    #[test]
    fn the_plan_respects_weights_pins_locks_and_the_threshold() {
        let open = |weight, active| (weight, false, active, 0);
        assert_eq!(
            plan(&[(1.0, false, 296, 1200), open(1.0, 1504), open(1.0, 0)]),
            "{a:{c:296},b:{c:604}}"
        );
        assert_eq!(plan(&[open(1.0, 1510), open(1.0, 1490)]), "{}");
        assert_eq!(plan(&[open(1.0, 2999), open(0.0, 1)]), "{b:{a:1}}");
        assert_eq!(plan(&[(1.0, true, 2000, 0), open(3.0, 0), open(1.0, 1000)]), "{c:{b:750}}");
        assert_eq!(plan(&[(1.0, true, 2000, 0), open(0.0, 1000)]), "{}");
    }

    #[test]
    fn a_receiver_that_keeps_failing_is_left_out_and_the_others_get_their_due() {
        let (mut dealer, mut dealt) =
            (Dispenser::new([("a".into(), 9), ("b".into(), 4)].into()), String::new());
        while let Some(receiver) = dealer.deal() {
            dealt += receiver.as_str();
            if receiver.as_str() == "a" {
                dealer.failed(receiver);
            }
        }
        assert_eq!((dealt.matches('a').count(), dealt.matches('b').count()), (3, 4));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn one_plan_settles_any_cluster(
            sets in prop::collection::vec(((0..4u8).prop_map(f64::from), prop::bool::weighted(0.2), 0..500u32, 0..200u32), 1..7),
        ) {
            let (topology, mut holdings) = cluster(&sets);
            for (donor, receivers) in moves(&topology, &holdings, 0.0) {
                for (receiver, count) in receivers {
                    prop_assert!(!topology.sets[&donor].is_locked && !topology.sets[&receiver].is_locked);
                    prop_assert!(holdings[&donor].active >= count);
                    holdings.get_mut(&donor).unwrap().active -= count;
                    holdings.get_mut(&receiver).unwrap().active += count;
                }
            }
            prop_assert_eq!(moves(&topology, &holdings, 0.0), Moves::new());
        }
    }
}

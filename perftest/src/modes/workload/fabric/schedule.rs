//! Arranging pairs in rounds, in each of which a host has at most one partner.

use std::collections::HashSet;

use super::survey::Pair;

/// Every pair of `hosts` once, in as many rounds as there are hosts, or one fewer. This is the
/// circle method of round-robin tournaments.
pub(super) fn all_pairs(hosts: &[usize]) -> impl ExactSizeIterator<Item = Vec<Pair>> {
    let circle = hosts.len().next_multiple_of(2).saturating_sub(1);
    (0..circle).map(move |round| {
        let opposite = move |step| [(round + step) % circle, (round + circle - step) % circle];
        let seats = (1..=circle / 2).map(opposite).chain([[round, circle]]);
        let pairs = seats.filter_map(|[a, b]| Some([*hosts.get(a)?, *hosts.get(b)?]));
        pairs.map(|[a, b]| [a.min(b), a.max(b)]).collect()
    })
}

/// Takes up to `most` pairs that share no host out of `pairs`.
pub(super) fn take_round(pairs: &mut Vec<Pair>, most: usize) -> Vec<Pair> {
    let mut busy = HashSet::new();
    let fits = |pair: &mut Pair| {
        let is_free = busy.len() < 2 * most && pair.iter().all(|host| !busy.contains(host));
        busy.extend(is_free.then_some(*pair).into_iter().flatten());
        is_free
    };
    pairs.extract_if(.., fits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pair_meets_once_and_the_rounds_grow_with_the_hosts() {
        for count in (2..12).chain([101]) {
            let hosts: Vec<_> = (0..count).map(|index| 3 * index).collect();
            let rounds: Vec<_> = all_pairs(&hosts).collect();
            assert_eq!(rounds.len(), count - 1 + count % 2);
            for round in &rounds {
                assert_eq!(
                    HashSet::<&usize>::from_iter(round.iter().flatten()).len(),
                    count / 2 * 2
                );
            }
            let pairs = rounds.concat();
            assert!(pairs.iter().all(|[a, b]| a < b && hosts.contains(a) && hosts.contains(b)));
            assert_eq!(
                [pairs.len(), HashSet::<&Pair>::from_iter(&pairs).len()],
                [count * (count - 1) / 2; 2]
            );
        }
    }

    #[test]
    fn a_round_of_suspects_shares_no_host() {
        let mut pairs = vec![[0, 1], [0, 2], [2, 3], [4, 5]];
        assert_eq!(take_round(&mut pairs, 2), [[0, 1], [2, 3]]);
        assert_eq!(pairs, [[0, 2], [4, 5]]);
    }
}

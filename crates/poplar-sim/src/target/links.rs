//! The links between IPUs.
//!
//! IPUs form a ladder. Those on one card are joined by a rung, and each is joined to its counterpart on the next card.
//! A message takes the rung first, and then goes from card to card; the IPUs that it passes do not stop for it.

use std::collections::BTreeMap;

use crate::Target;

impl Target {
    /// The links that a message crosses, each as the IPU that it leaves and the one that it reaches.
    fn route(&self, from: usize, to: usize) -> impl Iterator<Item = (usize, usize)> {
        let step = self.ipus_per_card;
        let next = move |&at: &usize| match at {
            _ if at == to => None,
            _ if at % step != to % step => Some(at - at % step + to % step),
            _ => Some(if at < to { at + step } else { at - step }),
        };
        let stops = std::iter::successors(Some(from), next);
        stops.clone().zip(stops.skip(1))
    }

    /// The cycles until all `messages` have arrived. Each is the IPU that sends, the one that receives, and the bytes.
    /// No tile sends or receives more than `tile_bytes`.
    pub fn link_cycles(
        &self,
        messages: impl IntoIterator<Item = (usize, usize, u64)>,
        tile_bytes: u64,
    ) -> u64 {
        let (mut loads, mut most_hops) = (BTreeMap::<_, u64>::new(), 1);
        for (from, to, bytes) in messages {
            most_hops = most_hops.max(self.route(from, to).count());
            self.route(from, to).for_each(|link| *loads.entry(link).or_default() += bytes);
        }
        let nanoseconds = |((from, to), bytes): ((usize, usize), u64)| {
            let is_rung = from / self.ipus_per_card == to / self.ipus_per_card;
            bytes as f64
                / if is_rung { self.card_gigabytes_per_second } else { self.link_gigabytes_per_second }
        };
        let latency = self.link_latency_ns + (most_hops - 1) as f64 * self.link_hop_ns;
        self.off_chip_cycles(latency, loads.into_iter().map(nanoseconds).fold(0.0, f64::max), tile_bytes)
    }
}

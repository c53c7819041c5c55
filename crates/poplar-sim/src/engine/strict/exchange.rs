//! A step's planned transfers, carried out in two halves: all tiles send, and then each receives.

use rayon::prelude::*;

use super::tile::Store;
use crate::Result;
use crate::compile::{Address, Direction, Plan, StepView, Transfer, for_each_transfer};
use crate::view::Piece;

/// Elements of `size` bytes that are collected from their senders, and reach every receiver alike.
struct Message {
    size: usize,
    /// `index` counts from the address, and `at` within the message.
    parts: Vec<(Address, Piece)>,
    /// `index` counts within the message, and `at` from a receiver's address.
    delivery: Piece,
}

/// What a tile does when it receives.
enum Receipt {
    Message(usize),
    /// Repeats elements of this size that it has received.
    Echo(Box<Piece>, usize),
}

#[derive(Default)]
pub(super) struct Exchange {
    messages: Vec<Message>,
    /// In the order of their tiles, and on each tile as planned.
    receipts: Vec<(Address, Receipt)>,
    /// What tiles receive from other tiles.
    pub bytes: u64,
}

impl Exchange {
    pub(super) fn new(plan: &Plan, view: StepView<'_>, direction: Direction, leaves_replica: bool) -> Self {
        let mut exchange = Self::default();
        // Consecutive transfers to the same receivers.
        let mut receivers = Vec::new();
        let mut parts = Vec::new();
        let mut part_size = 0;
        let add = |Transfer { from, to, piece, size, is_echo }: Transfer<'_>| {
            if is_echo || (to, size) != (&receivers, part_size) {
                exchange.add_messages(std::mem::take(&mut parts), part_size, &receivers);
                (receivers, part_size) = (to.to_vec(), size);
            }
            if is_echo {
                return exchange.receipts.push((from, Receipt::Echo(piece.clone().into(), size)));
            }
            let others = to.iter().filter(|end| leaves_replica || end.tile != from.tile).count();
            exchange.bytes += (others * size) as u64 * piece.len() as u64;
            parts.push((from, piece.clone()));
        };
        for_each_transfer(&plan.operands, &plan.placement, view, direction, add);
        exchange.add_messages(parts, part_size, &receivers);
        exchange.receipts.sort_by_key(|(address, _)| address.tile);
        exchange
    }

    /// Parts that fill a receiver's memory without gaps make one message. Otherwise each is its own.
    fn add_messages(&mut self, mut parts: Vec<(Address, Piece)>, size: usize, receivers: &[Address]) {
        let bounds = parts.iter().map(|(_, piece)| piece.clone().swapped().bounds());
        let Some((start, end)) = bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))) else { return };
        let first = self.messages.len();
        if parts.iter().map(|(_, piece)| piece.len()).sum::<i64>() == end - start {
            parts.iter_mut().for_each(|(_, piece)| piece.at -= start);
            self.messages.push(Message { size, parts, delivery: Piece::run(start, 0, end - start) });
        } else {
            let packed = |piece: &Piece| {
                Piece::dense(piece.index, piece.loops.iter().map(|each| (each.count, each.index)))
            };
            self.messages.extend(parts.into_iter().map(|(from, piece)| Message {
                size,
                parts: vec![(from, packed(&piece))],
                delivery: packed(&piece.swapped()).swapped(),
            }));
        }
        for number in first..self.messages.len() {
            self.receipts.extend(receivers.iter().map(|&to| (to, Receipt::Message(number))));
        }
    }

    /// Both halves.
    pub(super) fn carry_out(
        &self,
        tiles: &mut [Store],
        sent: &mut Vec<Store>,
        resolve: impl Fn(Address) -> usize + Sync,
    ) -> Result<()> {
        if !self.receipts.is_empty() {
            self.send(tiles, sent, &resolve)?;
            let receive = |(number, tile)| self.receive(sent, number as u32, tile, &resolve);
            tiles.par_iter_mut().enumerate().for_each(receive);
        }
        Ok(())
    }

    /// Reads every message from its senders' memory into `sent`. `resolve` gives the allocated address.
    pub(super) fn send(
        &self,
        tiles: &[Store],
        sent: &mut Vec<Store>,
        resolve: impl Fn(Address) -> usize + Sync,
    ) -> Result<()> {
        sent.resize_with(sent.len().max(self.messages.len()), Store::default);
        self.messages.par_iter().zip(sent).try_for_each(|(Message { size, parts, delivery }, message)| {
            message.grow(delivery.len() as usize * size)?;
            for (from, piece) in parts {
                message.copy(0, &tiles[from.tile as usize], resolve(*from), piece, *size);
            }
            Ok(())
        })
    }

    /// Writes what was `sent` to the tile with this number into its memory.
    pub(super) fn receive(
        &self,
        sent: &[Store],
        number: u32,
        tile: &mut Store,
        resolve: impl Fn(Address) -> usize,
    ) {
        let first = self.receipts.partition_point(|(to, _)| to.tile < number);
        for (to, receipt) in self.receipts[first..].iter().take_while(|(to, _)| to.tile == number) {
            match receipt {
                Receipt::Message(message) => {
                    let Message { size, delivery, .. } = &self.messages[*message];
                    tile.copy(resolve(*to), &sent[*message], 0, delivery, *size);
                }
                Receipt::Echo(piece, size) => tile.copy_within(resolve(*to), piece, *size),
            }
        }
    }
}

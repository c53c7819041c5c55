//! The counters on the device, and the masks and positions that each step makes of them.
//!
//! Time counts the tokens of the longest prompt from 0. A shorter prompt starts later, so that all end together.

use poplar_sim::Data;
use popops::arg;

use super::{DECODE, inputs};
use crate::Result;
use crate::generation::Plan;
use crate::ir::{Ir, Output, Sink, ValueId};
use crate::ops::{Assign, Emit, Gather};

/// What the host tells the device before a batch of prompts.
pub(crate) struct Counters {
    /// That of the next token.
    pub time: i64,
    pub seed: u64,
    /// For each sequence, the time of its first token, and how many tokens its encoder reads.
    pub starts: Vec<i64>,
    pub source_lengths: Vec<i64>,
}

impl Counters {
    /// The time and the seed come before the lists.
    const SCALARS: usize = 2;

    pub(super) fn len(batch: usize) -> usize {
        Self::SCALARS + 2 * batch
    }

    pub(crate) fn to_data(&self) -> Data {
        [&[self.time, self.seed as i64], &self.starts[..], &self.source_lengths].concat().into()
    }
}

/// One run of the decoder.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub plan: &'a Plan,
    pub entry: usize,
    /// The tokens that it adds to each sequence.
    pub new: usize,
    /// The counters, with the time after those.
    counters: ValueId,
}

impl<'a> Step<'a> {
    /// Moves the time on. Everything reads the result, so nothing can come before that.
    pub(super) fn begin(ir: &mut Ir, plan: &'a Plan, entry: usize) -> Result<Self> {
        let new = if entry == DECODE { 1 } else { plan.chunk() };
        let state = ir.counters.expect("the counters are made first");
        let mut increments = vec![0; Counters::len(plan.batch)];
        increments[0] = new as i64;
        let emit = &mut inputs(ir);
        let increments = emit.constant(increments);
        let counters = emit.add(Assign { kind: "Count", expr: arg(0) + arg(1) }, &[state, increments])?;
        ir.add_output(Output { entry, ..Output::new("counters", counters, Sink::Keep) });
        Ok(Self { plan, entry, new, counters })
    }

    /// The time after the new tokens.
    fn end(self, emit: &mut impl Emit) -> Result<ValueId> {
        emit.picked(self.counters, 0, 0)
    }

    /// `[batch, 1]`: the starts, or the lengths of the sources.
    fn list(self, emit: &mut impl Emit, number: usize) -> Result<ValueId> {
        let batch = self.plan.batch;
        let first = Counters::SCALARS + number * self.plan.batch;
        let list = emit.sliced(self.counters, 0, first..first + batch)?;
        emit.reshaped(list, &[batch, 1])
    }

    /// Two integers, which differ for each seed and token.
    pub(super) fn seed(self, emit: &mut impl Emit) -> Result<ValueId> {
        emit.sliced(self.counters, 0, 0..Counters::SCALARS)
    }

    fn pads_at_end(self) -> bool {
        self.entry != DECODE && self.plan.pads_at_end()
    }

    /// `[batch]`: how many tokens of each sequence come before the new ones.
    pub(super) fn past_lengths(self, ir: &mut Ir) -> Result<ValueId> {
        let emit = &mut inputs(ir);
        let args = [self.end(emit)?, self.list(emit, 0)?];
        let lengths = emit.map(arg(0) - self.new as i64 - arg(1), &args)?;
        emit.reshaped(lengths, &[self.plan.batch])
    }

    /// `[batch, new, ...]` as it would be if short prompts were padded at their start. It keeps only the last `count` tokens.
    pub(super) fn aligned_at_end(
        self,
        emit: &mut impl Emit,
        by_token: ValueId,
        count: usize,
    ) -> Result<ValueId> {
        let shape = emit.shape(by_token);
        let skipped = self.new - count;
        if !self.pads_at_end() {
            return emit.sliced(by_token, 1, skipped..self.new);
        }
        let args = [emit.iota(shape[0], 1)?, emit.iota(count, 0)?, self.list(emit, 0)?];
        let rows = emit.map(arg(0) * self.new as i64 + (arg(1) + skipped as i64 - arg(2)).max(0), &args)?;
        let table = emit.reshaped(by_token, &[&[shape[0] * self.new], &shape[2..]].concat())?;
        emit.add(Gather::rows(0), &[table, rows])
    }

    /// `[batch, len]`: whether each of the latest `len` times has a token.
    pub(super) fn is_token(self, ir: &mut Ir, len: usize) -> Result<ValueId> {
        let emit = &mut inputs(ir);
        let args = [emit.iota(len, 0)?, self.end(emit)?, self.list(emit, 0)?];
        let is_within = (arg(0) + arg(1) - len as i64).greater_equal(arg(2));
        emit.map(if self.pads_at_end() { arg(0).less(arg(1) - arg(2)) } else { is_within }, &args)
    }

    /// `[batch, new]`: how many tokens of its own sequence come before each new one.
    pub(super) fn positions(self, ir: &mut Ir) -> Result<ValueId> {
        let emit = &mut inputs(ir);
        let args = [emit.iota(self.new, 0)?, self.end(emit)?, self.list(emit, 0)?];
        // Padding at the end moves nothing, but still gives the result its rows.
        let padding = arg(2) * i64::from(!self.pads_at_end());
        emit.map((arg(0) + arg(1) - self.new as i64 - padding).max(0), &args)
    }

    /// `[batch, len]`: whether each of the encoder's positions has a token.
    pub(super) fn source_mask(self, ir: &mut Ir, len: usize) -> Result<ValueId> {
        let emit = &mut inputs(ir);
        let args = [emit.iota(len, 0)?, self.list(emit, 1)?];
        emit.map(arg(0).less(arg(1)), &args)
    }

    /// The `len` numbers from `sign × end + offset` on, around a ring as long as the cache.
    fn around_ring(self, ir: &mut Ir, len: usize, sign: i64, offset: i64) -> Result<ValueId> {
        let emit = &mut inputs(ir);
        let capacity = self.plan.capacity as i64;
        let args = [emit.iota(len, 0)?, self.end(emit)?];
        let number = arg(0) + arg(1) * sign + offset;
        emit.map(number.clone().less(0).select(number.clone() + capacity, number), &args)
    }

    /// Where the new tokens go in the cache. A token's slot is its time, and padding before time 0 takes the last ones.
    pub(super) fn slots(self, ir: &mut Ir) -> Result<ValueId> {
        self.around_ring(ir, self.new, 1, -(self.new as i64))
    }

    /// For each slot, its place among the keys as the model sees them, which end with the new tokens.
    pub(super) fn places(self, ir: &mut Ir) -> Result<ValueId> {
        self.around_ring(ir, self.plan.capacity, -1, 0)
    }
}
